"""Whole runs of `nerv-jax train`: overhead beyond the steps, the compilation cache, and memory.

python benchmarks/lm_scale.py [epoch] [memory] [quality]     (memory needs Linux)
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

WORDS = 10_000


def write_text(path: Path, tokens: int) -> None:
    """Lines of twenty tokens, from a chain in which a word depends on the one before."""
    rng = np.random.default_rng(tokens)
    steps = np.expm1(rng.random((min(tokens, 10**6) // 20, 19)) * np.log(WORDS)).astype(int)
    ids = np.where(rng.random(steps.shape) < 0.5, steps, (np.roll(steps, 1, axis=1) + 1) % WORDS)
    block = "".join(" ".join(f"w{id}" for id in line) + "\n" for line in ids)
    with path.open("w") as file:
        file.writelines([block] * max(tokens // 10**6, 1))


def command(text: Path, run: Path, *settings: str) -> list[str]:
    start = [sys.executable, "-m", "nerv_jax", "train", "ptb-small", "--train", str(text)]
    return [*start, "--out", str(run), *(f"--set={setting}" for setting in settings)]


def epoch(folder: Path) -> None:
    """An epoch from text beside the bare steps, taking turns; then a cold and a warm start."""
    import jax

    import nerv_jax as nj

    text, marks = folder / "text", [time.perf_counter()]
    write_text(text, 40_000)
    vocabulary = nj.Vocabulary.build(text.read_text())
    tokens = nj.Corpus.read(text, vocabulary).tokens
    print(f"reading {len(tokens):,} tokens: {time.perf_counter() - marks[0]:.2f} s")
    config = nj.TrainerConfig.from_file(Path(__file__).parents[1] / "configs/ptb-small.toml")
    trainer = nj.Trainer.from_config(config, len(vocabulary), progress=False)
    state, batches = trainer.init(jax.random.key(0)), list(nj.chunk_stream(tokens, 20, 20))
    trainer.epoch(state, batches[:8])
    bare, whole = [], []

    def take_turn(*_: object) -> None:
        whole.append(time.perf_counter() - marks[-1])
        started = time.perf_counter()
        trainer.epoch(state, batches)
        marks.append(time.perf_counter())
        bare.append(marks[-1] - started)

    marks.append(time.perf_counter())
    run = folder / "epoch"
    nj.train_language_model(text, out=run, config=config, settings=["epochs=4"], callback=take_turn)
    print(f"steps alone: {np.median(bare):.1f} s; an epoch of a run: {np.median(whole[1:]):.1f} s")
    print(f"the first epoch, with reading and compiling: {whole[0]:.1f} s")

    write_text(text, 1000)
    environment = {**os.environ, "XDG_CACHE_HOME": str(folder)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    for name in ("cold", "warm"):
        started = time.perf_counter()
        arguments = command(text, folder / name, "epochs=1")
        subprocess.run(arguments, env=environment, check=True, capture_output=True)
        print(f"a run of three steps, {name} cache: {time.perf_counter() - started:.1f} s")


def memory(folder: Path) -> None:
    """Peak anonymous memory through counting, encoding and a whole epoch of a very small model."""
    for tokens in (10**7, 10**8):
        write_text(folder / "text", tokens)
        settings = "epochs=1", "hidden=2", "num_layers=1", "max_words=20", "batch_size=512"
        arguments = command(folder / "text", folder / str(tokens), *settings)
        started, peak = time.perf_counter(), 0
        # Compiling sets the peak, so the second run must not find the first one's programs.
        environment = {**os.environ, "JAX_COMPILATION_CACHE_DIR": ""}
        process = subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = max([peak, *(int(row.split()[1]) for row in status if "RssAnon" in row)])
            time.sleep(0.05)
        if process.returncode:
            sys.exit("The run failed.")
        print(f"{tokens:,} tokens: {peak / 1024:.0f} MB, {time.perf_counter() - started:.0f} s")


def quality(folder: Path) -> None:
    """Validation perplexity with bfloat16 products beside float32, for several seeds."""
    prose = "\n".join(topics.values()).lower().split("\n")
    lines = [line + "\n" for line in dict.fromkeys(prose) if line.strip()]
    (folder / "prose").write_text("".join(lines[k] for k in range(len(lines)) if k % 10))
    (folder / "prose.valid").write_text("".join(lines[::10]))
    write_text(folder / "chain", 200_000)
    write_text(folder / "chain.valid", 20_000)
    settings = "epochs=4", "decay_after=1", "decay_divisor=4", "max_words=1000", "hidden=100"
    for text, more in (("prose", ("epochs=10", "decay_after=7")), ("chain", ())):
        for precision in ("float32", "bfloat16"):
            results = []
            for seed in range(3):
                run = folder / f"{text}-{precision}-{seed}"
                own = f"precision={precision}", f"seed={seed}"
                arguments = command(folder / text, run, *settings, *more, *own)
                arguments += ["--valid", f"{folder / text}.valid"]
                subprocess.run(arguments, check=True, capture_output=True)
                last = (run / "metrics.jsonl").read_text().splitlines()[-1]
                results.append(round(json.loads(last)["valid_perplexity"], 2))
            print(f"{text}, {precision}: {results}, mean {np.mean(results):.2f}", flush=True)


if __name__ == "__main__":
    sections = {"epoch": epoch, "memory": memory, "quality": quality}
    for section in sys.argv[1:] or sections:
        with tempfile.TemporaryDirectory() as temporary:
            sections[section](Path(temporary))
