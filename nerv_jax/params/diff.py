"""How far apart two arrays are."""

import math

import numpy as np

from nerv_jax.params.blocks import blocks, widened
from nerv_jax.params.dtypes import is_number


def largest_error(first: np.ndarray, second: np.ndarray) -> float:
    """The largest `|first - second|` of two C-order arrays of one shape.

    NaN equals NaN, and is infinitely far from any number; so is text from other text.
    """
    if not (is_number(first.dtype) and is_number(second.dtype)):
        same = first.dtype == second.dtype and first.tobytes() == second.tobytes()
        return 0.0 if same else math.inf
    return max((_block_error(a, b) for a, b in blocks(first, second)), default=0.0)


def _block_error(a: np.ndarray, b: np.ndarray) -> float:
    if a.dtype == b.dtype and a.tobytes() == b.tobytes():
        return 0.0
    if a.dtype.kind in "iu" and b.dtype.kind in "iu":  # float64 would merge large neighbours
        return float(np.abs(a.astype(object) - b.astype(object)).max())
    a, b = widened(a), widened(b)
    with np.errstate(all="ignore"):
        errors = np.abs(a - b)
    errors[np.isnan(errors)] = np.inf
    errors[(a == b) | (np.isnan(a) & np.isnan(b))] = 0.0
    return float(errors.max())
