"""How a kernel is called. Its entry is a plain C function of one structure of 64-bit words:

    struct call {
        int64_t steps;    /* 0 only packs the weights */
        int64_t flags;    /* REVERSE, PACK */
        int (*start)(void *pool, void (*task)(void *), void *data);
        void *pool;
        void *scratch, *packed;
        void *arrays[];   /* the program's arguments, and then its results */
    };

`start` runs a task on another thread, and says whether it will. It may be null. The caller's arrays
are dense, and the kernel touches nothing outside them. `scratch` and `packed` have the sizes that
the kernel names. `packed` is written under PACK, and read in any case.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nerv_jax.native.target import LINE

STEPS, FLAGS, START, POOL, SCRATCH, PACKED, ARRAYS = range(7)
REVERSE, PACK = 1, 2


def bound(
    entry: int, steps: int, flags: int, arrays: Sequence[np.ndarray | None], start: int = 0
) -> Callable[[], None]:
    """A call without the GIL on the scratch, the packed weights and the other arrays, in order."""
    addresses = (0 if array is None else array.ctypes.data for array in arrays)
    words = np.array([steps, flags, start, 0, *addresses], np.uint64)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry)
    call = functools.partial(function, ctypes.c_void_p(words.ctypes.data))
    call.__dict__["alive"] = words, arrays
    return call


def aligned(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Zeros that begin at a line of the cache."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:size].view(dtype).reshape(shape)
