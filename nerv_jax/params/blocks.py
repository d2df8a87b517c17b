"""Arithmetic on large arrays in wide types, without wide copies of them."""

from collections.abc import Iterator

import numpy as np

_BLOCK = 1 << 16


def blocks(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Matching flat pieces of C-order arrays of one size. The pieces are views."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _BLOCK):
        yield tuple(array[start : start + _BLOCK] for array in flat)


def widened(block: np.ndarray) -> np.ndarray:
    """A float64 or complex128 copy."""
    with np.errstate(all="ignore"):
        return block.astype(np.complex128 if block.dtype.kind == "c" else np.float64)


def count_finite(array: np.ndarray) -> int:
    """How many values are neither NaN nor infinite; a cast that lowers this has overflowed."""
    return sum(int(np.count_nonzero(np.isfinite(block))) for (block,) in blocks(array))
