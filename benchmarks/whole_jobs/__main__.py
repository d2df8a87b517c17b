"""Time whole processes: short jobs beside PyTorch, and a first streamed frame beside bare imports.

Ours runs with an empty cache, and then again with what that run left.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

import nerv_jax
from benchmarks.whole_jobs.jobs import JOBS

SAVE = """
import sys, jax, nerv_jax as nj
L = nj.layers
network = nj.sequential(low=L.LSTM(40, 128), high=L.LSTM(128, 128), out=L.Affine(128, 2))
nj.save_model(sys.argv[1], nj.Model(network, network.init(jax.random.key(0))))
"""
STREAM = """
import sys, numpy as np, nerv_jax as nj
print(nj.load_model(sys.argv[1]).stream()(np.ones((1, 40), np.float32)))
"""
IMPORT = "import jax, orbax.checkpoint"


def timed(arguments, cache):
    """The seconds of a process, and the words that it prints."""
    settings = os.environ | {"NERV_JAX_CACHE": cache}
    settings.pop("JAX_COMPILATION_CACHE_DIR", None)
    started = time.perf_counter()
    printed = subprocess.check_output([sys.executable, *arguments], env=settings, text=True)
    return time.perf_counter() - started, printed.split()


def compared(peer, ours, turns):
    """The median seconds of the peer and of our two runs, and what each printed."""
    times, printed = defaultdict(list), {}
    for _ in range(turns):
        with tempfile.TemporaryDirectory() as cache:
            for name, arguments in {"peer": peer, "first": ours, "second": ours}.items():
                seconds, printed[name] = timed(arguments, cache)
                times[name].append(seconds)
    if printed["first"] != printed["second"]:
        raise SystemExit(f"The cache changed a result: {printed}")
    return [statistics.median(own) for own in times.values()], printed


def jobs(names, turns):
    print("| Job | PyTorch, s | First run | Ratio | Second run | Ratio | Loss | PyTorch's |")
    ratios = []
    for name in names:
        commands = (["-m", f"{__package__}.{library}", name] for library in ("pytorch", "ours"))
        (peer, *runs), printed = compared(*commands, turns)
        ratios.append([peer / own for own in runs])
        cells = [name, f"{peer:.2f}", *(f"{own:.2f} | {peer / own:.2f}" for own in runs)]
        cells += [f"{float(printed[side][0]):.3g}" for side in ("first", "peer")]
        print("|", " | ".join(cells), "|", flush=True)
    first, second = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"Geometric means: {first:.2f} for a first run, and {second:.2f} for a second.")


def stream(turns):
    with tempfile.TemporaryDirectory() as folder:
        timed(["-c", SAVE, model := f"{folder}/model"], "off")
        (imports, *runs), _ = compared(["-c", IMPORT], ["-c", STREAM, model], turns)
    first, second = (f"{own:.2f} s ({own / imports:.2f} times)" for own in runs)
    print(
        f"Importing JAX and Orbax takes {imports:.2f} s. Loading a model and streaming a frame "
        f"takes {first} in a first run, and {second} in a second."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*JOBS, "stream"], default=[*JOBS, "stream"])
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    compileall.compile_dir(nerv_jax.__path__[0], quiet=1)  # as pip has done for the peer
    if names := [name for name in options.only if name in JOBS]:
        jobs(names, options.turns)
    if "stream" in options.only:
        stream(options.turns)


if __name__ == "__main__":
    main()
