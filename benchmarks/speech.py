"""Block arrays, `forward` beside Kaldi's `nnet-forward`, and loading large text models.

    python benchmarks/speech.py blocks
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


def blocks(options):
    import jax

    print("24 blocks                 pass      compile: loop, vmap (s)   run: loop, vmap (ms)")
    gru = nj.sequential(gru=nj.layers.GRU(16, 32), out=nj.layers.Affine(32, 16))
    for name, block, shape in (
        ("16-64-16, 16 frames", mlp([16, 64, 16], nj.layers.Sigmoid()), (1, 16, 16)),
        ("16-64-16, 256 frames", mlp([16, 64, 16], nj.layers.Sigmoid()), (16, 16, 16)),
        ("31-256-40, 1024 frames", mlp([31, 256, 40], nj.layers.Softmax()), (1024, 1, 31)),
        ("GRU 16-32-16, 50 x 16", gru, (50, 16, 16)),
    ):
        x = jax.random.normal(jax.random.key(1), (*shape[:2], 24 * shape[2]))
        # Blocks whose layers have different names are unequal, and so run one by one.
        renamed = [{f"{n}_{k}": layer for n, layer in block.layers.items()} for k in range(24)]
        arrays = [[nj.sequential(**layers) for layers in renamed], [block] * 24]
        for kind in options.passes:
            built = [compiled(nj.BlockArray(array), x, kind) for array in arrays]
            runs = [[], []]
            for _ in range(options.repeats):
                for times, (function, _) in zip(runs, built, strict=True):
                    started = time.perf_counter()
                    jax.block_until_ready(function())
                    times.append(1000 * (time.perf_counter() - started))
            print(
                f"{name:<26}{kind:<10}{built[0][1]:>13.2f} {built[1][1]:>5.2f}"
                f"{np.median(runs[0]):>17.2f} {np.median(runs[1]):>6.2f}"
            )


def compiled(array, x, kind):
    """A call without arguments, and the seconds that it took to trace and compile."""
    import jax

    network, rng = nj.sequential(array=array), np.random.default_rng(0)
    shapes = network.param_shapes.items()
    params = jax.device_put(
        {id: rng.standard_normal(shape, np.float32) / 8 for id, shape in shapes}
    )

    def outputs(params, x):
        return network.apply(params, [x])[0][0]

    function = outputs if kind == "forward" else jax.grad(lambda p, x: (outputs(p, x) ** 2).sum())
    started = time.perf_counter()
    ready = jax.jit(function).lower(params, x).compile()
    return lambda: ready(params, x), time.perf_counter() - started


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
    parts = {"blocks": blocks, "forward": forward, "load": load}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--minutes", type=float, nargs="+", default=[6, 60])
    parser.add_argument("--programs", nargs="+", default=["nerv-jax", "nnet-forward"])
    parser.add_argument("--passes", nargs="+", default=["forward", "gradient"])
    parser.add_argument("--repeats", type=int, default=30)
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
