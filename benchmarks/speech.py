"""`forward` beside Kaldi's `nnet-forward`, and loading large text models.

    python benchmarks/speech.py forward [--minutes 6 60] [--programs nerv-jax nnet-forward]
    python benchmarks/speech.py load

`forward` times whole processes, with start-up, loading and compiling, on the same files and cores.
`nnet-forward` must be on the PATH.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import nerv_jax as nj


def mlp(widths, last):
    layers = {}
    for k in range(1, len(widths)):
        layers[f"affine{k}"] = nj.layers.Affine(widths[k - 1], widths[k])
        layers[f"function{k}"] = nj.layers.Sigmoid() if k < len(widths) - 1 else last
    return nj.sequential(**layers)


def initialised(network):
    import jax

    return nj.Model(network, network.init(jax.random.key(0)))


def write_system(folder, minutes):
    """A usual nnet1 system: 40 bands, 11 spliced frames, 6 by 2048 units and 2000 classes."""
    transform = nj.sequential(
        splice=nj.layers.Splice(40, range(-5, 6)),
        shift=nj.layers.Bias(440),
        scale=nj.layers.Scale(440),
    )
    nj.save_model(folder / "transform.nnet", initialised(transform))
    network = mlp([440, *[2048] * 6, 2000], nj.layers.Softmax())
    nj.save_model(folder / "final.nnet", initialised(network))
    (folder / "counts").write_text("[ " + "100 " * 2000 + "]\n")
    for length in minutes:
        rng = np.random.default_rng(0)
        total = int(6000 * length)
        ends = np.cumsum(rng.integers(200, 1200, total // 200 + 1))
        arrays = np.split(rng.standard_normal((total, 40), np.float32), ends[ends < total])
        nj.write_features(folder / f"{length}.ark", ((f"utt{k}", x) for k, x in enumerate(arrays)))


def forward(options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own, since a child's peak memory starts from its parent's.
        context = multiprocessing.get_context("spawn")
        writer = context.Process(target=write_system, args=(folder, options.minutes))
        writer.start()
        writer.join()
        commands = {"nerv-jax": [sys.executable, "-m", "nerv_jax", "forward"]}
        flags = [
            "--feature-transform=transform.nnet",
            "--class-frame-counts=counts",
            "--no-softmax",
        ]
        for minutes in options.minutes:
            for program in options.programs:
                files = ["final.nnet", f"ark:{minutes}.ark", "ark:-"]
                started = time.perf_counter()
                process = subprocess.Popen(
                    [*commands.get(program, [program]), *flags, *files],
                    cwd=folder,
                    env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"},
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
                _, status, usage = os.wait4(process.pid, 0)
                seconds = time.perf_counter() - started
                if status:
                    sys.exit(f"{program} failed with status {status}.")
                print(
                    f"{program:<13}{minutes:>4g} minutes: {seconds:6.1f} s, "
                    f"{6000 * minutes / seconds:5.0f} frames/s, peak {usage.ru_maxrss >> 10} MiB, "
                    f"{(usage.ru_utime + usage.ru_stime) / seconds:.1f} cores busy"
                )


def load(options):
    model = initialised(mlp([440, 2048, 2048, 1200], nj.layers.Softmax()))
    with tempfile.TemporaryDirectory() as folder:
        for format in ("tnet", "kaldi-text"):
            path = Path(folder, format)
            nj.save_model(path, model, format)
            started = time.perf_counter()
            nj.load_model(path)
            seconds = time.perf_counter() - started
            print(f"{format:<11}{path.stat().st_size / 1e6:.0f} MB in {seconds:.1f} s")


if __name__ == "__main__":
    parts = {"forward": forward, "load": load}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--minutes", type=float, nargs="+", default=[6, 60])
    parser.add_argument("--programs", nargs="+", default=["nerv-jax", "nnet-forward"])
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
