"""Script files (scp): Kaldi's `key location`, and HTK's `logical=path[first,last]`."""

import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nerv_jax.errors import FormatError, MissingFileError, NervError, NervWarning
from nerv_jax.files.paths import existing, expanded, os_errors
from nerv_jax.toolkits.speech.features import htk, locations, streams
from nerv_jax.toolkits.speech.features.streams import Location, RefusedCommand, Utterance

_HTK_RANGE = re.compile(r"\s*+([0-9]{1,18})\s*+,\s*+([0-9]{1,18})\s*+")
_KALDI_OBJECT = re.compile(rb"\0B|\s*\[")


class _HtkLine(NamedTuple):
    key: str
    path: str
    range: str | None
    weight: str | None

    @classmethod
    def parse(cls, line: str) -> "_HtkLine":
        rest, weight = streams.split_enclosed(line, "{}")
        rest, span = streams.split_enclosed(rest, "[]")
        key, _, path = map(str.strip, rest.partition("="))
        return cls(key, path, span, weight) if key and path else cls(rest, rest, span, weight)


@dataclass
class ListReader:
    """Reads what lines name. Relative paths start from `base`; HTK ranges get their `context`."""

    base: Path = field(default_factory=Path)
    context: tuple[int, int] = (0, 0)
    allow_commands: bool = False
    # Many short ranges may follow each other in one long matrix.
    _last: tuple[Location, np.ndarray] | None = None

    def read(self, lines: Iterable[str], name: str, *, permissive: bool) -> Iterator[Utterance]:
        """Each line's utterance. If `permissive`, one that cannot be read gives a warning."""
        for number, line in enumerate(map(str.strip, lines), start=1):
            if not line:
                continue
            try:
                utterance = self._entry(line, permissive)
            except NervError as error:
                hint = " Relative paths start from the working directory, not from the list."
                is_missing = isinstance(error, FileNotFoundError)
                message = f"{name}, line {number}: {error}{hint if is_missing else ''}"
                if not permissive or isinstance(error, RefusedCommand):
                    raise type(error)(message) from None
                warnings.warn(f"{message} It is skipped.", NervWarning, stacklevel=2)
            else:
                yield utterance

    def _entry(self, line: str, permissive: bool) -> Utterance:
        key, *rest = streams.split_key(line)
        as_htk, location = _HtkLine.parse(line), Location.parse(rest[0]) if rest else None
        if location is None or self._is_htk(as_htk, location):
            return self._htk_entry(as_htk, permissive)
        streams.check_command(location.path, self.allow_commands)
        whole = location._replace(range=None)
        if not (self._last and self._last[0] == whole and location.range):
            if not streams.is_command(location.path) and location.path != "-":
                _check_there(self.base / expanded(location.path), permissive)
            values = locations.read_whole(whole, repr(key), self.allow_commands, self.base)
            self._last = (whole, values) if location.range else None
        else:
            values = self._last[1]
        return Utterance(key, locations.cut(values, location.range, repr(key)))

    def _is_htk(self, line: _HtkLine, location: Location) -> bool:
        """For a line with white space in it, which is Kaldi's unless only HTK's reading holds."""
        if location.path.startswith("="):
            return True
        if location.offset is not None or streams.is_command(location.path):
            return False
        if not os.path.isfile(self._htk_path(line.path)):  # noqa: PTH113 (never raises)
            return False
        if not os.path.isfile(path := self.base / expanded(location.path)):  # noqa: PTH113
            return True
        with os_errors(path, "read"), path.open("rb") as file:
            return not _KALDI_OBJECT.match(file.read(64))

    def _htk_path(self, text: str) -> Path:
        return self.base / expanded(text.strip('"').replace("\\", "/"))

    def _htk_entry(self, line: _HtkLine, permissive: bool) -> Utterance:
        span = None
        if line.range is not None:
            if not (ends := _HTK_RANGE.fullmatch(line.range)):
                raise FormatError(f"expected a range [first,last], found [{line.range:.60}].")
            span = int(ends[1]), int(ends[2])
        try:
            weight = float(line.weight or 1)
        except ValueError:
            weight = math.nan
        if not 0 <= weight < math.inf:
            raise FormatError(f"expected a weight of at least 0, found {{{line.weight:.60}}}.")
        key = line.key.strip('"').replace("\\", "/")
        data, name = self._htk_bytes(line.path, permissive)
        return htk.read(data, name, key, span, self.context)._replace(weight=weight)

    def _htk_bytes(self, given: str, permissive: bool) -> tuple[Any, str]:
        streams.check_command(given, self.allow_commands)
        if streams.is_command(given):
            with streams.opened(Location(given), may_run=True) as pipe:
                return pipe.read(), given
        _check_there(path := self._htk_path(given), permissive)
        with os_errors(path, "read"):
            # Mapped, as many short ranges may lie in one long file.
            return np.memmap(path, mode="r") if path.stat().st_size else b"", str(path)


def _check_there(path: Path, permissive: bool) -> None:
    if not permissive:
        existing(path)
    elif not os.path.lexists(path):  # `existing` would search the folder for each such line
        raise MissingFileError(f"{path}: no such file.")
