"""Sentences a second in scoring and translating, beside Marian on the same cores.

    python benchmarks/translation.py [score] [translate]

The model has random weights, so no hypothesis ends by itself: each is cut at `--length-factor`
times the length of its source. Marian takes the longest source of the batch for that, so words
a second are shown too. Marian is the program `pymarian`, on the PATH or named by the variable
NERV_JAX_PYMARIAN. Neither side's time includes loading the model.
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import nerv_jax as nj
from nerv_jax.toolkits.translation.model.network import Architecture

PYMARIAN = shutil.which(os.environ.get("NERV_JAX_PYMARIAN", "pymarian"))


def write_model(folder, options):
    network = Architecture(options.words, options.words, options.embedding, options.state).network()
    rng = np.random.default_rng(0)
    params = {
        id: rng.standard_normal(shape, np.float32) * (1 if "Wemb" in id else shape[0] ** -0.5)
        for id, shape in network.param_shapes.items()
    }
    nj.save_model(folder / "model.npz", nj.Model(network, params, {"translation": {}}))
    words = ["</s>", "<unk>", *(f"w{id}" for id in range(2, options.words))]
    (folder / "vocab.yml").write_text("".join(f"{word}: {id}\n" for id, word in enumerate(words)))


def write_pairs(folder, count, words):
    """Sources of 10 to 40 words, and targets up to a fifth longer or shorter."""
    rng = np.random.default_rng(1)
    lengths = rng.integers(10, 41, count)
    sides = []
    for name, sizes in (("source", lengths), ("target", lengths * rng.uniform(0.8, 1.2, count))):
        sides.append([" ".join(f"w{id}" for id in rng.integers(2, words, round(n))) for n in sizes])
        (folder / name).write_text("".join(f"{line}\n" for line in sides[-1]))
    return sides


def run_marian(folder, arguments, batch):
    """Its output lines, and the time that it reports less the time for a single word."""
    for name in ("source", "target"):
        (folder / f"{name}.short").write_text("w2\n")
    start_up = _marian(folder, arguments.format(".short"), batch)[1]
    lines, seconds = _marian(folder, arguments.format(""), batch)
    return lines, seconds - start_up


def _marian(folder, arguments, batch):
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    common = f"-m model.npz -v vocab.yml vocab.yml --cpu-threads {threads} -w 1500"
    batching = f"--mini-batch {batch} --maxi-batch 1000"
    command = [PYMARIAN, *f"{arguments} {common} {batching}".split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return done.stdout.splitlines(), float(re.search(r"Total time: ([\d.]+)s", done.stderr)[1])


def run_ours(work):
    """The result, and a label and the time for a first and a second call."""
    compilations, timings = [], []

    def count(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            compilations.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(count)
    for call in ("first", "second"):
        compilations.clear()
        start = time.perf_counter()
        result = work()
        label = f"nerv_jax, {call} call ({len(compilations)} compilations)"
        timings.append((label, time.perf_counter() - start))
    return result, timings


def report(label, seconds, lines):
    words = sum(len(line.split()) for line in lines)
    rates = f"{len(lines) / seconds:7.2f} sentences/s {words / seconds:7.0f} words/s"
    print(f"  {label:42} {rates}", flush=True)


def score(folder, translator, options):
    sources, targets = write_pairs(folder, options.pairs, options.words)
    print(f"Scoring {len(sources)} pairs")
    scores, timings = run_ours(lambda: translator.score(sources, targets))
    for label, seconds in timings:
        report(label, seconds, targets)
    for batch in options.marian_batch:
        arguments = "score -t source{0} target{0} --maxi-batch-sort trg"
        lines, seconds = run_marian(folder, arguments, batch)
        report(f"Marian, batches of {batch}", seconds, targets)
        print(f"    largest difference: {np.abs(np.array(lines, float) - scores).max():.1e}")


def translate(folder, translator, options):
    sources, _ = write_pairs(folder, options.sentences, options.words)
    print(f"Translating {len(sources)} sentences, beam {options.beam}")
    factor = options.length_factor
    ours, timings = run_ours(
        lambda: translator.translate(sources, beam=options.beam, max_length_factor=factor)
    )
    for label, seconds in timings:
        report(label, seconds, ours)
    arguments = f"decode -i source{{0}} -b {options.beam} --max-length-factor {factor}"
    for batch in options.marian_batch:
        lines, seconds = run_marian(folder, f"{arguments} --maxi-batch-sort src", batch)
        report(f"Marian, batches of {batch}", seconds, lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="score|translate")
    sizes = {"embedding": 512, "state": 1024, "words": 30_000, "beam": 5}
    for name, default in (sizes | {"pairs": 512, "sentences": 128}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--length-factor", type=float, default=1.0)
    parser.add_argument("--marian-batch", type=int, nargs="*", default=[16, 64])
    options = parser.parse_args()
    if PYMARIAN is None:
        print("pymarian was not found, so Marian is not timed.")
        options.marian_batch = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder, options)
        translator = nj.Translator(folder / "model.npz", [folder / "vocab.yml"] * 2, progress=False)
        tasks = {"score": score, "translate": translate}
        for task in options.tasks or tasks:
            tasks[task](folder, translator, options)


if __name__ == "__main__":
    main()
