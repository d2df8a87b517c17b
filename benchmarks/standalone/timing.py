"""Builds exported C as a library, and times contenders in turn."""

import ctypes
import functools
import os
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

import nerv_jax as nj

FOLDER = Path("build/standalone")
OPTIONS = [*os.environ.get("CFLAGS", "-O3 -march=native").split(), "-shared", "-fPIC"]
ROUNDS, TURN_SECONDS = 25, 0.003
_REPEAT = """
#include "model.h"
static model_state state;
void repeat(const void *x, int frames, float *y, int times) {
  while (times--) model_run(&state, x, frames, y);
}
"""

# Does its work so many times, and gives its last output.
Contender = Callable[[int], np.ndarray]


def from_library(library: Path, name: str, x: np.ndarray, width: int) -> Contender:
    y = np.empty((len(x), width), np.float32)
    function = getattr(ctypes.CDLL(str(library.resolve())), name)
    source, result = (array.ctypes.data_as(ctypes.c_void_p) for array in (x, y))
    repeat = functools.partial(function, source, len(x), result)
    return lambda times: (repeat(times), y)[1]


def in_c(name: str, model: nj.Model, x: np.ndarray, width: int, precision: str) -> Contender:
    folder = FOLDER / name
    nj.export(folder / "model.c", model, precision=precision, overwrite=True)
    (folder / "repeat.c").write_text(_REPEAT)
    command = [os.environ.get("CC", "cc"), *OPTIONS, "model.c", "repeat.c", "-lm", "-o", "model.so"]
    subprocess.run(command, cwd=folder, check=True)
    return from_library(folder / "model.so", "repeat", x, width)


def microseconds(contenders: Mapping[str, Contender]) -> dict[str, float]:
    """Of one call, in each contender's best turn."""

    def turn(contender: Contender, times: int) -> float:
        start = time.perf_counter()
        contender(times)
        return (time.perf_counter() - start) / times

    counts = {
        name: 1 + int(TURN_SECONDS / min(turn(own, 8), turn(own, 8)))
        for name, own in contenders.items()
    }

    def round_at(depth: int) -> dict[str, float]:
        """Where the stack lies can double a small model's time, so each round has another depth."""
        if depth:
            return next(map(round_at, [depth - 1]))  # through C, which takes stack
        return {name: turn(own, counts[name]) for name, own in contenders.items()}

    turns = list(map(round_at, range(ROUNDS)))
    return {name: 1e6 * min(own[name] for own in turns) for name in contenders}
