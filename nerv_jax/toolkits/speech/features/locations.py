"""One Kaldi matrix or vector at `file:offset[rows,columns]`."""

import re
import warnings
from pathlib import Path

import numpy as np

from nerv_jax.errors import FormatError, NervWarning
from nerv_jax.files.text import name_of
from nerv_jax.toolkits.speech.features import ark, streams
from nerv_jax.toolkits.speech.features.streams import Location
from nerv_jax.toolkits.speech.scanner import Scanner

_SPAN = re.compile(r"([0-9]{1,9})\s*+:\s*+([0-9]{1,9})|:?")
_ROW_TOLERANCE = 3


def read_whole(
    location: Location, what: str, may_run: bool = False, base: Path = Path()
) -> np.ndarray:
    """The object at `location`, before its range is applied."""
    with streams.opened(location, may_run, base) as file:
        return ark.read_object(Scanner(file, name_of(location.path), location.offset or 0), what)


def cut(values: np.ndarray, text: str | None, what: str) -> np.ndarray:
    """A copy of the rows and columns that a range names, with both its ends."""
    if text is None:
        return values
    spans = [_SPAN.fullmatch(part.strip()) for part in text.split(",")]
    if len(spans) > values.ndim or not all(spans) or not text.strip():
        raise FormatError(
            f"expected a range [first:last] or [first:last,first:last], found [{text:.60}]."
        )
    index = [slice(None)] * values.ndim
    for axis, span in enumerate(spans):
        if not span or span[1] is None:
            continue
        first, last, size = int(span[1]), int(span[2]), values.shape[axis]
        has = f"{what} has {size} {'columns' if axis else 'rows'}"
        if first > last or first >= size or last >= size + (0 if axis else _ROW_TOLERANCE):
            raise FormatError(
                f"{has}, so {first}:{last} is no range of it. Both ends count from 0."
            )
        if last >= size:
            warnings.warn(f"{has}, so {first}:{last} is cut to fit.", NervWarning, stacklevel=2)
        index[axis] = slice(first, last + 1)
    return values[tuple(index)].copy()
