"""Time and memory of loading, saving, inspecting and converting a large checkpoint (Linux).

    python benchmarks/checkpoints.py speed [--formats npz orbax] [--megabytes 2000]
    python benchmarks/checkpoints.py reads
    python benchmarks/checkpoints.py memory

Files are read from the page cache. Our saves end by flushing to disk, so the libraries' saves are
timed both as they are and with that flush. A time is the best of several in a row, because in a
virtual machine the first touch of fresh memory can cost more than the work.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import nerv_jax as nj
from nerv_jax.params.repo import adopt

SUFFIXES = {name: f".{name}" for name in ("orbax", "npz", "safetensors", "msgpack")}
SUFFIXES |= {"marian": ".bin", "torch": ".pt"}


def checkpoint(megabytes):
    """One table of an eighth of the size, 56 matrices and as many vectors, all float32."""
    rng, rows = np.random.default_rng(0), megabytes * 1_000_000 // (64 * 4 * 1000)
    shapes = {"table": (8 * rows, 1000)}
    for n in range(56):
        shapes |= {f"layer{n}.weight": (rows, 1000), f"layer{n}.bias": (1000,)}
    return {id: rng.random(shape, np.float32) for id, shape in shapes.items()}


def library(name):
    """The format's own `(save(path, arrays), load(path))`."""
    if name == "npz":
        return lambda path, arrays: np.savez(path, **arrays), lambda path: dict(np.load(path))
    if name == "safetensors":
        from safetensors.numpy import load_file, save_file

        return lambda path, arrays: save_file(arrays, path), load_file
    if name == "msgpack":
        from flax.serialization import msgpack_restore, msgpack_serialize

        return (
            lambda path, arrays: path.write_bytes(msgpack_serialize(arrays)),
            lambda path: msgpack_restore(path.read_bytes()),
        )
    if name == "torch":
        import torch

        return (
            lambda path, arrays: torch.save({k: torch.tensor(v) for k, v in arrays.items()}, path),
            partial(torch.load, weights_only=True),
        )
    import orbax.checkpoint as ocp

    def save(path, arrays):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, arrays)

    return save, lambda path: ocp.PyTreeCheckpointer().restore(path)


def write(name, path, arrays):
    (library(name)[0] if name == "torch" else nj.save_params)(path, arrays)


def seconds(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)  # held, so that freeing it is not timed
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def flush(path):
    for entry in [*path.rglob("*"), path]:
        descriptor = os.open(entry, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def best_times(path, save, load, arrays, repeats):
    """The least seconds of a load, of a save, and of a save with its flush."""
    saves = []
    for _ in range(repeats):
        remove(path)
        plain = seconds(save, path, arrays)
        saves.append((plain, plain + seconds(flush, path)))
    loads = [seconds(load, path) for _ in range(repeats)]
    remove(path)
    return min(loads), *map(min, zip(*saves, strict=True))


def speed(folder, arrays, formats, repeats):
    repo = adopt(dict(arrays))
    print("format: best seconds of our load, their load, our save, their save, that + flush")
    for name in (name for name in formats if name != "marian"):
        path = folder / f"x{SUFFIXES[name]}"
        theirs = best_times(path, *library(name), arrays, repeats)
        ours = best_times(path, partial(write, name), nj.load_params, repo, repeats)
        our_save = float("nan") if name == "torch" else ours[1]
        figures = ours[0], theirs[0], our_save, *theirs[1:]
        print(f"{name}:", *(f"{value:.2f}" for value in figures), flush=True)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def reads(folder, arrays, formats, _):
    wanted = "layer30.weight"
    print(
        f"format: inspect without statistics; load one id of {arrays[wanted].nbytes / 1e6:.2f} MB"
    )
    for name in formats:
        path = folder / f"x{SUFFIXES[name]}"
        write(name, path, arrays)
        figures = []
        for task in (partial(nj.inspect, statistics=False), partial(nj.load_params, ids=wanted)):
            task(path)  # imports
            before, elapsed = bytes_read(), seconds(task, path)
            figures.append(f"{(bytes_read() - before) / 1e6:.2f} MB read in {elapsed * 1e3:.0f} ms")
        print(f"{name}:", "; ".join(figures), flush=True)
        remove(path)


def peak_anonymous(command):
    """The most anonymous memory of a command in bytes, sampled every millisecond."""
    peak = 0
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("RssAnon:"):
                    peak = max(peak, 1024 * int(line.split()[1]))
            time.sleep(0.001)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return peak


def memory(folder, arrays, formats, _):
    """A chain of conversions in which each format is read once and written once."""
    bound = 2 * max(array.nbytes for array in arrays.values()) + 500e6
    print(f"conversion: seconds, peak anonymous memory (the bound is {bound / 1e6:.0f} MB)")
    chain = sorted(formats, key=lambda name: name != "torch")
    chain += [name for name in chain if name != "torch"][:1] * 2
    source = folder / f"start{SUFFIXES[chain[0]]}"
    write(chain[0], source, arrays)
    for step, name in enumerate(chain[1:]):
        target, start = folder / f"{step}{SUFFIXES[name]}", time.perf_counter()
        peak = peak_anonymous([sys.executable, "-m", "nerv_jax", "convert", source, target])
        elapsed = time.perf_counter() - start
        print(f"{chain[step]} to {name}: {elapsed:.1f} s, {peak / 1e6:.0f} MB", flush=True)
        remove(source)
        source = target
    if not nj.diff(source, arrays, progress=False).equal:
        raise SystemExit("The values changed on the way")


def main():
    parts = {"speed": speed, "reads": reads, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--formats", nargs="+", choices=SUFFIXES, default=list(SUFFIXES))
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arrays = checkpoint(options.megabytes)
        parts[options.part](Path(folder), arrays, options.formats, options.repeats)


if __name__ == "__main__":
    main()
