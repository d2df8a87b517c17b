"""A class for each frame, from an HTK master label file (MLF) or from Kaldi's alignments."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from nerv_jax.errors import DataError, FormatError, UsageError, check_count, nearest
from nerv_jax.files import tables
from nerv_jax.files.paths import PathLike
from nerv_jax.files.text import name_of, read_lines
from nerv_jax.toolkits.speech.features import ark, reading, streams
from nerv_jax.toolkits.speech.features.lists import ListReader
from nerv_jax.toolkits.speech.features.patterns import Patterns

LabelMap = PathLike | Sequence[str]

_SEGMENT = re.compile(r"([0-9]{1,15})\s+([0-9]{1,15})\s+(\S+)")
_MOST_OVERRUN = 10  # frames, which the last analysis windows may lack
_MOST_FRAMES = 20_000_000  # of a record whose features are not given: 55 hours at 10 ms


def read_labels(
    path: PathLike,
    label_map: LabelMap | None = None,
    *,
    frames: Mapping[str, int] | None = None,
    period: int = streams.DEFAULT_PERIOD,
    allow_commands: bool = False,
) -> Iterator[tuple[str, np.ndarray]]:
    """Each utterance's key and its classes, int32 `[time]`, from an MLF or Kaldi alignments.

    Args:
        label_map: an MLF's class names in order, or a file of them.
        frames: the number of frames by feature name. Then just these are looked up, and checked;
            an MLF may be cut by 10 frames. Otherwise the key of `"*/utt1.lab"` is `utt1`.
        period: of a frame in an MLF, in units of 100 ns.
        allow_commands: run shell commands, as in `ark:ali-to-pdf ... |`.
    """
    check_count("period", period)
    labels = open_labels(path, label_map, allow_commands)
    if frames is None:
        yield from labels.everything(period)
        return
    for key, count in frames.items():
        if (classes := labels.of(key, count, period)) is None:
            raise DataError(f"{path} has no labels for {key!r}.")
        yield key, classes


class Alignments:
    """Classes by key."""

    def __init__(self, pairs: Iterable[tuple[str, Any]], name: str) -> None:
        self.name, self._classes = name, dict[str, np.ndarray]()
        for key, values in pairs:
            classes = np.asarray(values)
            if classes.ndim != 1 or (classes.size and classes.dtype.kind not in "iu"):
                raise DataError(
                    f"{name}: {key!r} is {classes.dtype}{list(classes.shape)}, but labels are one "
                    "whole number a frame, as ali-to-pdf writes them."
                )
            if key in self._classes:
                raise DataError(f"{name}: {key!r} is labelled twice. Remove one.")
            self._classes[key] = ark.as_int32(classes, f"{name}: {key!r}")

    def everything(self, period: int) -> Iterable[tuple[str, np.ndarray]]:
        """All keys with their classes."""
        return self._classes.items()

    def of(self, key: str, count: int, period: int) -> np.ndarray | None:
        """The classes of an utterance of `count` frames; None if it was not aligned."""
        classes = self._classes.get(key, self._classes.get(PurePosixPath(key).stem))
        if classes is not None and len(classes) != count:
            raise DataError(
                f"{self.name}: {key!r} has {len(classes)} labels, but {count} frames. Use the "
                "features that it was aligned with."
            )
        return classes


class _Record(NamedTuple):
    line: int
    pattern: str
    segments: list[tuple[int, int, int, int]]  # line, start, end and class


class MasterLabels:
    """The records of an MLF, found by their patterns."""

    def __init__(self, lines: Iterable[str], name: str, label_map: LabelMap) -> None:
        self.name, self._records = name, list(_records(lines, name, _classes(label_map)))
        self._patterns = Patterns([record.pattern for record in self._records])

    def everything(self, period: int) -> Iterable[tuple[str, np.ndarray]]:
        """All records with their classes, as long as their last labels."""
        for record in self._records:
            key = os.path.splitext(record.pattern.removeprefix("*/"))[0]  # noqa: PTH122
            yield key, self._frames(record, key, None, period)

    def of(self, key: str, count: int, period: int) -> np.ndarray:
        """The classes of the features called `key`, which have `count` frames."""
        names = [f"{stem}.lab" for stem in (key, os.path.splitext(key)[0])]  # noqa: PTH122
        for name in names:
            if (number := self._patterns.first(name)) is not None:
                record = self._records[number]
                return self._frames(record, key, count, period or streams.DEFAULT_PERIOD)
        raise DataError(
            f'{self.name} has no record for {key!r}. Add one that matches "{names[1]}".'
        )

    def _frames(self, record: _Record, key: str, count: int | None, period: int) -> np.ndarray:
        spans = sorted(
            ((start + period // 2) // period, (end + period // 2) // period, line, label)
            for line, start, end, label in record.segments
        )
        spans = [span for span in spans if span[0] < span[1]]
        length = max((end for _, end, *_ in spans), default=0)
        if count is None and length > _MOST_FRAMES:
            raise FormatError(
                f"{self.name}, line {record.line}: {key!r} would have {length:,} frames, and the "
                f"limit is {_MOST_FRAMES:,}. Check that its times are in units of 100 ns."
            )
        count = length if count is None else count
        if length > count + _MOST_OVERRUN:
            raise DataError(
                f"{self.name}, line {record.line}: {key!r} has labels for {length} frames of "
                f"{period / 10_000:g} ms, but {count} frames. Use the features that it was aligned "
                "with, and check their frame period."
            )
        done, runs = 0, []
        for start, end, line, label in [*spans, (count, count, record.line, 0)]:
            start, end = min(start, count), min(end, count)
            if start != done:
                fault = f"{start} is labelled twice" if start < done else f"{done} has no label"
                raise DataError(
                    f"{self.name}, line {line}: in {key!r}, of {count} frames, frame {fault}. "
                    "Each label must start where the one before it ends, in units of 100 ns."
                )
            runs.append((label, end - start))
            done = end
        labels, lengths = zip(*runs, strict=True)
        return np.repeat(np.array(labels, np.int32), lengths)


def open_labels(
    labels: PathLike | Mapping[str, Any], label_map: LabelMap | None, allow_commands: bool
) -> Alignments | MasterLabels:
    """The labels in a file of either kind, or in a mapping from key to classes."""
    if isinstance(labels, Mapping):
        return Alignments(labels.items(), "The labels")
    with reading.opened(labels, allow_commands) as (file, specifier, location):
        name = name_of(location.path)
        if re.match(rb'\s*(#!MLF!#|")', file.peek(64)):
            if label_map is None:
                raise UsageError(
                    f"{name} is an MLF: give its class names as label_map (--label-map)."
                )
            return MasterLabels(reading.text_lines(file), name, label_map)
        if label_map is not None:
            raise UsageError(f"A label map is for an MLF, and {name} does not start with #!MLF!#.")
        lists = ListReader(allow_commands=allow_commands)
        entries = reading.read_open(file, specifier, location, lists)
        return Alignments(((one.key, one.frames) for one in entries), name)


def _classes(label_map: LabelMap) -> dict[str, int]:
    is_file = isinstance(label_map, str | os.PathLike)
    names = _class_names(label_map) if isinstance(label_map, str | os.PathLike) else label_map
    classes: dict[str, int] = {}
    for number, name in enumerate(names):
        if classes.setdefault(name, number) != number:
            raise FormatError(
                f"{label_map if is_file else 'The label map'}: {name!r} is both class "
                f"{classes[name]} and class {number}. List each name once, and nothing else."
            )
    return classes


def _class_names(path: PathLike) -> list[str]:
    """Names in order, as TNet reads them; or a symbol table, with a name and an id on each line."""
    lines = list(read_lines(path))
    rows = [row for row in map(str.split, tables.column(lines)) if row]
    words = [word for row in rows for word in row]
    if all(map(str.isdecimal, words)):
        return words
    found = tables.entries(lines, path)
    if found is None and all(len(row) == 2 for row in rows):
        found = tables.entries(["\t".join(row) for row in rows], path)
    if found is None:
        return words
    if (names := tables.in_order_of_ids(found)) is None:
        raise FormatError(
            f"{path}: the numbers beside its names are not the classes 0 to {len(found) - 1}. "
            "List the names alone, in the order of the model's outputs."
        )
    return names


def _records(lines: Iterable[str], name: str, classes: Mapping[str, int]) -> Iterator[_Record]:
    record = None
    for number, line in enumerate(map(str.strip, lines), start=1):
        if not line or line.startswith("#"):
            continue
        place = f"{name}, line {number}"
        if record is None:
            if not re.fullmatch(r'"[^"]+"', line):
                raise FormatError(
                    f'{place}: expected a name such as "*/utt1.lab", found {line!r:.80}.'
                )
            record = _Record(number, line[1:-1].replace("\\", "/"), [])
        elif line == ".":
            yield record
            record = None
        elif not (found := _SEGMENT.match(line)) or int(found[1]) > int(found[2]):
            raise FormatError(
                f"{place}: expected 'start end label', with times in order, or the '.' that ends "
                f"a record; found {line!r:.80}."
            )
        elif (label := found[3]) not in classes:
            raise FormatError(
                f"{place}: {label!r} is not in the label map.{nearest(label, classes)}"
            )
        else:
            record.segments.append((number, int(found[1]), int(found[2]), classes[label]))
    if record:
        raise FormatError(
            f"{name}: the file ends inside the record of line {record.line}, before its '.'. "
            "Copy it again."
        )
