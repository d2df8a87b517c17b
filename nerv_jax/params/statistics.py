"""What `inspect` says of the values of an array."""

import math
from dataclasses import dataclass

import numpy as np

from nerv_jax.params.blocks import blocks, widened


@dataclass(frozen=True)
class Statistics:
    """Counts of NaN and infinite values, and figures of the finite ones (None if there are none).

    Complex values count by their magnitude.
    """

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan_count: int
    inf_count: int


def statistics_of(array: np.ndarray) -> Statistics:
    """The statistics of a C-order array of numbers, computed in float64."""
    nan_count = 0
    rows = []
    for (block,) in blocks(array):
        values = np.abs(widened(block)) if block.dtype.kind == "c" else widened(block)
        low, high = values.min(), values.max()
        if not (math.isfinite(low) and math.isfinite(high)):
            nan_count += int(np.isnan(values).sum())
            values = values[np.isfinite(values)]
            if not values.size:
                continue
            low, high = values.min(), values.max()
        scale = _scale(low, high)
        values /= scale
        rows.append((values.size, low, high, values.mean() * scale, values.std() * scale))
    if not rows:
        return Statistics(None, None, None, None, nan_count, array.size - nan_count)
    counts, lows, highs, means, spreads = np.array(rows).T
    low, high = float(lows.min()), float(highs.max())
    scale = _scale(low, high)
    means, spreads = means / scale, spreads / scale
    mean = np.average(means, weights=counts)
    variance = np.average(spreads**2 + (means - mean) ** 2, weights=counts)
    inf_count = array.size - nan_count - int(counts.sum())
    return Statistics(
        low, high, float(mean * scale), math.sqrt(variance) * scale, nan_count, inf_count
    )


def _scale(low: float, high: float) -> float:
    """A power of two near the largest magnitude, so that squares neither overflow nor vanish."""
    return math.ldexp(0.5, math.frexp(max(-low, high))[1])
