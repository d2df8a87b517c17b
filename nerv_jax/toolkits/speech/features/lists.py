"""Script files (scp): Kaldi's `key location`, and HTK's `logical=path[first,last]`."""

import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from nerv_jax.errors import FormatError, NervError, NervWarning
from nerv_jax.files.paths import existing, expanded, os_errors
from nerv_jax.toolkits.speech.features import ark, htk
from nerv_jax.toolkits.speech.features.streams import Utterance, refuse_command
from nerv_jax.toolkits.speech.scanner import Scanner

_HTK_LINE = re.compile(
    r"(?:(?P<key>[^=]+?)\s*=\s*)?(?P<path>.+?)\s*"
    r"(?:\[(?P<range>[^\]\[/]*)\])?\s*(?:\{(?P<weight>[^{}/]*)\})?"
)
_HTK_RANGE = re.compile(r"\s*0*([0-9]{1,8})\s*,\s*0*([0-9]{1,8})\s*")
_LOCATION = re.compile(r"(?P<path>.+?)(?::(?P<offset>[0-9]{1,18}))?(?:\[(?P<range>[^\]\[/]*)\])?")
_SPAN = re.compile(r"\s*(?:([0-9]{1,9})\s*:\s*([0-9]{1,9})|:)\s*")
_ROW_TOLERANCE = 3


def read_list(
    lines: Iterable[str], name: str, base: Path, context: tuple[int, int]
) -> Iterator[Utterance]:
    """What each line names, with relative paths starting from `base`."""
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line:
            continue
        place = f"{name}, line {number}"
        key, *rest = line.split(None, 1)
        refuse_command(rest[0] if rest else key, place)
        try:
            if rest and not _is_htk(line, base):
                utterance = Utterance(key, _kaldi_entry(key, rest[0], base))
            else:
                utterance = _htk_entry(line, base, context)
        except NervError as error:
            hint = " Relative paths start from the working directory, not from the list."
            is_missing = isinstance(error, FileNotFoundError)
            raise type(error)(f"{place}: {error}{hint if is_missing else ''}") from None
        yield utterance


def _is_htk(line: str, base: Path) -> bool:
    """For a line with white space in it, which otherwise parts Kaldi's key and location."""
    found = _HTK_LINE.fullmatch(line)
    assert found
    if re.search(r":[0-9]+(\[.*\])?$", line):  # a byte offset
        return False
    if len((found["key"] or found["path"]).split()) == 1:
        return True
    return os.path.isfile(_htk_path(found["path"], base))  # noqa: PTH113 (never raises)


def _htk_path(text: str, base: Path) -> Path:
    return base / expanded(text.strip('"').replace("\\", "/"))


def _htk_entry(line: str, base: Path, context: tuple[int, int]) -> Utterance:
    found = _HTK_LINE.fullmatch(line)
    assert found
    refuse_command(found["path"], "its file")
    span = None
    if found["range"] is not None:
        if not (ends := _HTK_RANGE.fullmatch(found["range"])):
            raise FormatError(f"expected a range [first,last], found [{found['range']}].")
        span = int(ends[1]), int(ends[2])
    try:
        weight = float(found["weight"] or 1)
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise FormatError(f"expected a weight of at least 0, found {{{found['weight']}}}.")
    path = existing(_htk_path(found["path"], base))
    key = (found["key"] or found["path"]).strip('"').replace("\\", "/")
    with os_errors(path, "read"):
        # Mapped, as many short ranges may lie in one long file.
        data = np.memmap(path, mode="r") if path.stat().st_size else b""
    return htk.read(data, str(path), key, span, context)._replace(weight=weight)


def _kaldi_entry(key: str, location: str, base: Path) -> np.ndarray:
    found = _LOCATION.fullmatch(location)
    assert found
    refuse_command(found["path"], "its location")
    path, offset = existing(base / expanded(found["path"])), int(found["offset"] or 0)
    with os_errors(path, "read"), path.open("rb") as file:
        file.seek(offset)
        values = ark.read_object(Scanner(file, str(path), offset), repr(key))
    return values if found["range"] is None else _cut(values, found["range"], key)


def _cut(values: np.ndarray, text: str, key: str) -> np.ndarray:
    spans = [_SPAN.fullmatch(part) for part in text.split(",")]
    if len(spans) > values.ndim or not all(spans):
        raise FormatError(
            f"expected a range [first:last] or [first:last,first:last], found [{text}]."
        )
    for axis, span in enumerate(spans):
        if not span or span[1] is None:
            continue
        first, last, size = int(span[1]), int(span[2]), values.shape[axis]
        what = f"{key!r} has {size} {'columns' if axis else 'rows'}"
        if first > last or first >= size or last >= size + (0 if axis else _ROW_TOLERANCE):
            raise FormatError(
                f"{what}, so {first}:{last} is no range of it. Both ends count from 0."
            )
        if last >= size:
            warnings.warn(f"{what}, so {first}:{last} is cut to fit.", NervWarning, stacklevel=2)
        values = values.take(np.arange(first, min(last + 1, size)), axis)
    return values
