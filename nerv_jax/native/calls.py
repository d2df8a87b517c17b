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

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from nerv_jax.native.target import HUGE_PAGE, LINE

STEPS, FLAGS, START, POOL, SCRATCH, PACKED, ARRAYS = range(7)
REVERSE, PACK = 1, 2


class Call:
    """A kernel on the scratch, the packed weights and the other arrays, in that order."""

    def __init__(self, entry: int, arrays: Sequence[np.ndarray | None], flags: int = 0) -> None:
        addresses = (0 if array is None else array.ctypes.data for array in arrays)
        words = np.array([0, flags, 0, 0, *addresses], np.uint64)
        self._arrays, self._words = arrays, memoryview(words.data)
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry)
        self._enter = functools.partial(function, ctypes.c_void_p(words.ctypes.data))

    def run(self, steps: int, start: int = 0, pool: int = 0) -> None:
        """Without the GIL."""
        words = self._words
        words[STEPS], words[START], words[POOL] = steps, start, pool
        self._enter()


def aligned(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Zeros that begin at a line of the cache."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:size].view(dtype).reshape(shape)


def for_weights(size: int) -> np.ndarray:
    """Bytes that are read again and again. In huge pages they fill a cache evenly."""
    if size < HUGE_PAGE // 8 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned([size], np.uint8)
    pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a system without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    return memory[-memory.ctypes.data % HUGE_PAGE :][:size]
