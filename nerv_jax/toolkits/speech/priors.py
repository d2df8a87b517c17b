"""The log priors of a model's classes, from how many frames each had in training."""

import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from nerv_jax.errors import DataError, FormatError
from nerv_jax.files import tables
from nerv_jax.files.paths import PathLike, existing, os_errors
from nerv_jax.files.text import read_lines
from nerv_jax.toolkits.speech.features import locations, streams
from nerv_jax.toolkits.speech.features.streams import Location
from nerv_jax.toolkits.speech.kaldi import items

LOG_FLOOR = 1e-20
_DISABLING_LOG_PRIOR = np.sqrt(np.finfo(np.float32).max)
# 1.234 and 1,234 may both be a thousand and more.
_COUNT = re.compile(r"(?![1-9][0-9]{0,2}\.[0-9]{3}$)[0-9]++(\.[0-9]*+)?([eE][-+]?[0-9]++)?")


def log_priors(source: Any, classes: int | None, floor: float) -> np.ndarray:
    """The log of each class's share of the counts in a file or a sequence."""
    is_file = isinstance(source, str | os.PathLike)
    name = str(source) if is_file else "class_frame_counts"
    counts = np.asarray(_read_counts(source) if is_file else source, np.float64).ravel()
    if classes not in (None, len(counts)):
        raise DataError(
            f"{name} has {len(counts)} counts, but the model has {classes} outputs. Use the "
            "counts that it was trained with."
        )
    if not (np.isfinite(counts).all() and (counts >= 0).all() and counts.any()):
        raise DataError(f"{name}: counts must be finite, at least 0, and not all 0.")
    shares = counts / counts.sum()
    return np.where(shares < floor, _DISABLING_LOG_PRIOR, np.log(shares + LOG_FLOOR)).astype("f4")


def _read_counts(path: PathLike) -> np.ndarray:
    streams.refuse_plain_command(path)
    location = Location.of_argument(path)
    if location.offset is not None or location.range is not None:
        whole = locations.read_whole(location, "the counts")
        return locations.cut(whole, location.range, str(path))
    with os_errors(path, "read"), existing(path).open("rb") as file:
        source = items.scanner_of(file, path)
        if not source.binary and source.next_word() != "[":
            return _counts_in_table(list(read_lines(path)), path)
        counts = items.array(source, "the counts")
        if source.next_word():
            raise source.expected("the end of the file", repair="Keep one vector of counts.")
        return counts


def _counts_in_table(lines: Sequence[str], path: PathLike) -> np.ndarray:
    """One row, one column, or each class's number beside its count."""
    rows = tables.grid(lines)
    if len(rows) == 1 or all(len(cells) == 1 for _, cells in rows):
        return np.array([_count(cell, line, path) for line, cells in rows for cell in cells])
    numbers = [(line, [cell for cell in cells if cell[0].isdigit()]) for line, cells in rows]
    for id, count in ((0, 1), (1, 0)) if all(len(cells) == 2 for _, cells in numbers) else ():
        pairs = [tables.Entry(n, str(_count(x[count], n, path)), x[id]) for n, x in numbers]
        if counts := tables.in_order_of_ids(pairs):
            return np.array(list(map(float, counts)))
    odd = next((f", line {line}" for line, cells in numbers if len(cells) != 2), "")
    raise FormatError(
        f"{path}{odd}: its rows are not the classes 0 to {len(rows) - 1}, each with its count. "
        "List the counts alone, in the order of the model's outputs."
    )


def _count(cell: str, line: int, path: PathLike) -> float:
    if not _COUNT.fullmatch(cell):
        raise FormatError(
            f"{path}, line {line}: {cell!r:.40} is no plain count. Write numbers such as 1234 or "
            "0.5, without separators of thousands."
        )
    return float(cell)
