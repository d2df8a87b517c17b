import json
import random
import signal
import subprocess
import sys
import time

import pytest

import nerv_jax as nj

SETTINGS = ["hidden=8", "batch_size=4", "chunk_size=5", "independent_sentences=true"]


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_bit_for_bit(tmp_path):
    rng, text = random.Random(0), tmp_path / "text"
    lines = (" ".join(rng.choices("abcdefgh", k=rng.randrange(9))) for _ in range(2000))
    text.write_text("\n".join(lines))

    def start(run, *more):
        command = [sys.executable, "-m", "nerv_jax", "train", "--train", text, "--valid", text]
        command += ["--out", tmp_path / run, "--epochs", "3", "--resume"]
        return subprocess.Popen([*command, *(f"--set={s}" for s in [*SETTINGS, *more])])

    def saved_at():
        folder = tmp_path / "killed/checkpoints"
        return folder.stat().st_mtime_ns if (folder / "last").exists() else None

    for _ in range(3):
        before, process = saved_at(), start("killed", "checkpoint_minutes=0")
        # Taking the folder may itself touch it, so wait for a few changes.
        for _ in range(rng.randint(3, 6)):
            while saved_at() == before and process.poll() is None:
                time.sleep(0.002)
            before = saved_at()
        time.sleep(rng.random() / 20)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert start("killed").wait() == start("unbroken").wait() == 0

    def outcome(run):
        lines = map(json.loads, (tmp_path / run / "metrics.jsonl").read_text().splitlines())
        arrays = [
            nj.load_params(tmp_path / run / "checkpoints" / name) for name in ("last", "best")
        ]
        return arrays, [(line["train_loss"], line["valid_loss"]) for line in lines]

    assert outcome("killed") == outcome("unbroken")
