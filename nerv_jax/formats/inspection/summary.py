"""`inspect`: what a checkpoint holds."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from nerv_jax.formats import registry
from nerv_jax.formats.arrays import Entry
from nerv_jax.formats.inspection import text
from nerv_jax.formats.inspection.sources import Checkpoint, is_path, name_of, opened
from nerv_jax.markup import size_text
from nerv_jax.params.blocks import blocks, widened
from nerv_jax.params.dtypes import is_number
from nerv_jax.params.ids import Patterns, match_ids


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


@dataclass(frozen=True, repr=False)
class Inspection:
    """The result of `inspect`, which prints as a table.

    `params[id]` has `shape`, `dtype`, `size`, `nbytes` and `metadata`. `statistics[id]` has `min`,
    `max`, `mean`, `std`, `nan_count` and `inf_count`. `format` is None for a repo in memory.
    """

    format: str | None
    params: Mapping[str, Entry]
    statistics: Mapping[str, Statistics]

    @property
    def size(self) -> int:
        """The number of values in all the parameters."""
        return sum(entry.size for entry in self.params.values())

    @property
    def nbytes(self) -> int:
        """The bytes that all the parameters take in memory."""
        return sum(entry.nbytes for entry in self.params.values())

    def to_dict(self) -> dict[str, Any]:
        """What `nerv-jax inspect --json` prints."""
        params = {
            id: {
                "shape": entry.shape,
                "dtype": str(entry.dtype),
                "size": entry.size,
                "nbytes": entry.nbytes,
                **(asdict(self.statistics[id]) if id in self.statistics else {}),
                "metadata": entry.metadata,
            }
            for id, entry in self.params.items()
        }
        totals = {"format": self.format, "size": self.size, "nbytes": self.nbytes}
        return text.strict_json({**totals, "params": params})

    def __repr__(self) -> str:
        rows = [["id", "shape", "dtype", "size", "bytes"]]
        if self.statistics:
            rows[0] += ["min", "max", "mean", "std", "NaN", "inf"]
        for id, entry in self.params.items():
            row = [text.shown(id), str(entry.shape), str(entry.dtype), f"{entry.size:,}"]
            row += [size_text(entry.nbytes), *_figures(self.statistics.get(id))]
            rows.append(row[: len(rows[0])])
        total = f"{text.counted(len(self.params), 'array')}, {text.counted(self.size, 'value')}"
        total += f", {size_text(self.nbytes)}" + (f" ({self.format})" if self.format else "")
        return "\n".join([*(text.table(rows, left=3) if self.params else ()), total])


def inspect(
    source: Checkpoint,
    ids: Patterns | None = None,
    *,
    statistics: bool = True,
    progress: bool = True,
) -> Inspection:
    """The ids, shapes, dtypes and sizes in a file, a repo or a model, and their statistics.

    With `statistics=False`, only the index of a file is read. `ids` takes ids or globs.
    """
    figures: dict[str, Statistics] = {}

    def measure(id: str, array: np.ndarray) -> None:
        figures[id] = statistics_of(array)

    with opened(source) as arrays:
        known = sorted(arrays.entries)
        chosen = (
            known if ids is None else match_ids(ids, arrays.entries, name_of(source, "the repo"))
        )
        entries = arrays.select(chosen).entries
        if statistics:
            numbers = arrays.select(id for id in chosen if is_number(entries[id].dtype))
            with numbers.with_progress("inspect", progress) as watched:
                watched.for_each(measure)
    return Inspection(registry.identify(source)[1] if is_path(source) else None, entries, figures)


def _figures(found: Statistics | None) -> list[str]:
    if found is None:
        return ["-"] * 6
    values = (found.min, found.max, found.mean, found.std)
    counts = [f"{found.nan_count:,}", f"{found.inf_count:,}"]
    return ["-" if value is None else f"{value:.4g}" for value in values] + counts
