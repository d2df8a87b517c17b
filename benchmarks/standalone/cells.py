"""One small cell in C against RTNeural, at the best of its back ends."""

import ctypes
import os
import platform
import statistics
import subprocess
import zlib
from pathlib import Path

import jax
import numpy as np

import nerv_jax as nj
from benchmarks.standalone.timing import FOLDER, OPTIONS, from_library, in_c, microseconds

CELLS = [(kind, width) for kind in ("LSTM", "GRU") for width in (8, 12, 16, 20, 24, 32, 40, 48, 64)]
FRAMES, TOLERANCE = 64, 1e-5
BACK_ENDS = {
    "Eigen": ["-DRTNEURAL_USE_EIGEN=1", "-DRTNEURAL_DEFAULT_ALIGNMENT=32"],
    "xsimd": ["-DRTNEURAL_USE_XSIMD=1", "-DRTNEURAL_DEFAULT_ALIGNMENT=64"],
}
if platform.machine() == "x86_64":  # narrow cells can be faster in narrow vectors
    NARROW = ["-DRTNEURAL_DEFAULT_ALIGNMENT=32", "-mno-avx512f"]
    BACK_ENDS |= {f"{name}, AVX2": [own[0], *NARROW] for name, own in BACK_ENDS.items()}


def built(checkout: Path, back_end: str) -> Path | None:
    """It is kept, since it takes a minute. None if the back end's headers are missing."""
    source = Path(__file__).with_name("rtneural.cc")
    cells = " ".join(f"CELL({kind}, {width})" for kind, width in CELLS)
    folders = (checkout / name for name in ("", "modules/Eigen", "modules/xsimd/include"))
    command = [os.environ.get("CXX", "c++"), *OPTIONS, "-std=c++17", "-DNDEBUG", f"-DCELLS={cells}"]
    command += ["-fvisibility=hidden", *BACK_ENDS[back_end], *(f"-I{own}" for own in folders)]
    library = FOLDER / f"{zlib.crc32(str(command).encode() + source.read_bytes()):x}.so"
    if not library.exists():
        done = subprocess.run([*command, source, "-o", library], capture_output=True, text=True)
        if done.returncode:
            print(f"Without {back_end}:", next(x for x in done.stderr.split("\n") if "error" in x))
            return None
    return library


def model_of(kind: str, width: int) -> nj.Model:
    cell = getattr(nj.layers, kind)(1, width)
    network = nj.sequential(cell=cell, out=nj.layers.Affine(width, 1))
    return nj.Model(network, network.init(jax.random.key(0)))


def weights_for_peer(model: nj.Model) -> np.ndarray:
    """Its GRU has the update gate first, and two biases."""
    own = {id: np.asarray(x) for id, x in model.params.items()}
    tables = [own[f"cell.{name}"] for name in ("input_weight", "recurrent_weight", "bias")]
    if (bias := own.get("cell.candidate_bias")) is not None:
        tables.append(np.pad(bias, (2 * len(bias), 0)))
        tables = [table.reshape(-1, 3, len(bias))[:, [1, 0, 2]] for table in tables]
    return np.concatenate([x.ravel() for x in (*tables, own["out.weight"], own["out.bias"])])


def main(checkout: Path) -> None:
    libraries = {name: path for name in BACK_ENDS if (path := built(checkout, name))}
    x, ratios = np.random.default_rng(0).standard_normal((FRAMES, 1), np.float32), []
    print(f"| µs for {FRAMES} frames | C | {' | '.join(libraries)} | Ratio |")
    for kind, width in CELLS:
        model, name = model_of(kind, width), f"{kind}{width}"
        contenders = {"C": in_c(name, model, x, 1, "float32")}
        for back_end, path in libraries.items():
            getattr(ctypes.CDLL(str(path.resolve())), f"fill_{name}")(
                weights_for_peer(model).ctypes
            )
            contenders[back_end] = from_library(path, f"repeat_{name}", x, 1)
        expected = model.network.apply(model.params, [x[:, None]], tuning=nj.Tuning(reference=True))
        for own, contender in contenders.items():
            np.testing.assert_allclose(
                contender(1), expected[0][0][:, 0], 0, TOLERANCE, err_msg=own
            )
        ours, *peers = times = microseconds(contenders).values()
        ratios.append(min(peers) / ours)
        print(
            f"| {kind} {width} | {' | '.join(f'{t:.2f}' for t in (*times, ratios[-1]))} |",
            flush=True,
        )
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}.\n")
