"""The mean of arrays that are read one at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from nerv_jax.params.blocks import blocks, widened


def mean_of(readers: Sequence[Callable[[], np.ndarray]], dtype: np.dtype) -> np.ndarray:
    """The mean of the C-order arrays that `readers` give, summed in 64 bits and rounded once."""
    # Dividing by a power of two is exact, and keeps the sum of float64 values finite.
    scale = 2.0 ** len(readers).bit_length() if dtype.name in ("float64", "complex128") else 1.0
    with np.errstate(all="ignore"):
        total = widened(readers[0]())
        total /= scale
        for read in readers[1:]:
            _add(total, read(), scale)
        total /= len(readers) / scale
        return total.astype(dtype, copy=False)


def _add(total: np.ndarray, array: np.ndarray, scale: float) -> None:
    for subtotal, block in blocks(total, array):
        subtotal += widened(block) / scale
