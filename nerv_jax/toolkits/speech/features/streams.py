"""Kaldi's specifiers, and the files and pipes that they name."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nerv_jax.errors import FormatError, UsageError, check_choice
from nerv_jax.files import text
from nerv_jax.files.atomic import Drafts
from nerv_jax.files.commands import Typed, piped
from nerv_jax.files.paths import PathLike, existing, expanded, local, os_errors

DEFAULT_PERIOD = 100_000  # 10 ms, in HTK's unit of 100 ns
_FLAGS = ("ark", "scp", "t", "b", "s", "ns", "cs", "ncs", "o", "no", "p", "np", "f", "nf", "bg")
_SPECIFIER = re.compile(r"([\w,][\w, ]*+):(.*)", re.DOTALL)


class Utterance(NamedTuple):
    """Features `[time, dim]`, with what an HTK file or list says of them.

    `extended` is true if the frames already have the context that was asked for.
    """

    key: str
    frames: np.ndarray
    period: int = DEFAULT_PERIOD
    weight: float = 1.0
    extended: bool = False


class RefusedCommand(FormatError):
    """A command that was not allowed to run. Unlike a bad entry, it is never skipped."""


class Specifier(NamedTuple):
    """`ark,t:path` in its parts; a plain path has no flags. `may_run` is for `path` alone."""

    flags: list[str]
    path: str
    may_run: bool

    @classmethod
    def parse(cls, specifier: PathLike, allow_commands: bool) -> "Specifier":
        """Only what has an `ark:` or `scp:` prefix can be a command."""
        given = os.fspath(specifier)
        found = _SPECIFIER.fullmatch(given)
        flags = found[1].replace(",", " ").split() if found else []
        if not found or {"ark", "scp"}.isdisjoint(flags):
            refuse_plain_command(given)
            parsed = cls([], given, may_run=False)
        else:
            may_run = allow_commands or isinstance(specifier, Typed)
            parsed = cls(flags, found[2].strip(), may_run)
            for flag in parsed.flags:
                check_choice(f"flag in {given!r}:", flag, _FLAGS)
            check_command(parsed.path, may_run)
        if not parsed.path:
            raise UsageError(f"{given!r} names no file. Give a path, or - for stdin or stdout.")
        return parsed

    @property
    def is_permissive(self) -> bool:
        """Kaldi's `p`: what cannot be read or has no place is left out."""
        return self._last_of("p", "np") == "p"

    @property
    def is_binary(self) -> bool:
        """Whether objects are written in binary."""
        return self._last_of("t", "b") != "t"

    def _last_of(self, *opposites: str) -> str | None:
        return next((flag for flag in reversed(self.flags) if flag in opposites), None)


class Location(NamedTuple):
    """Kaldi's `file:offset[range]`, of which the file may be a command that ends in `|`."""

    path: str
    offset: int | None = None
    range: str | None = None

    @classmethod
    def parse(cls, given: str) -> "Location":
        rest, span = split_enclosed(given, "[]")
        path, _, offset = rest.rpartition(":")
        if path and re.fullmatch("[0-9]{1,18}", offset):
            return cls(path, int(offset), span)
        return cls(rest, None, span)

    @classmethod
    def of_argument(cls, given: PathLike) -> "Location":
        """As `parse`, unless a file has just that name."""
        path = os.fspath(given)
        return cls(path) if os.path.lexists(expanded(path)) else cls.parse(path)


def split_key(line: str) -> list[str]:
    """A line of a script file, cut at its first white space. Kaldi knows only ASCII's."""
    return re.split(r"\s+", line.strip(), maxsplit=1, flags=re.ASCII)


def split_enclosed(line: str, brackets: str) -> tuple[str, str | None]:
    """`a[b]` as `a` and `b`. Brackets around a `/` are part of a path."""
    before, _, inside = line.removesuffix(brackets[1]).rpartition(brackets[0])
    if before and line.endswith(brackets[1]) and {"/", brackets[1]}.isdisjoint(inside):
        return before.rstrip(), inside
    return line, None


def is_command(path: str) -> bool:
    """Whether Kaldi or HTK would run this in a shell."""
    return path.rstrip().endswith("|") or path.lstrip().startswith("|")


def refuse_plain_command(path: PathLike) -> None:
    """Refuse what looks like a command where only a file is taken, unless it is a file."""
    if is_command(given := os.fspath(path)) and not os.path.lexists(given):
        raise RefusedCommand(
            f"{given!r:.300} is a shell command, and a plain file name is never run. Save its "
            "result in a file; or, for features and labels, put ark: or scp: before it."
        )


def check_command(path: str, may_run: bool) -> None:
    """Refuse a command unless it `may_run`."""
    if is_command(path) and not may_run:
        raise RefusedCommand(
            f"{path.strip()!r:.300} is a shell command. If you trust it, give allow_commands=True "
            "(--allow-commands); or run it yourself, and pass its result as a file."
        )


@contextmanager
def opened(location: Location, may_run: bool, base: Path = Path()) -> Iterator[Any]:
    """The bytes of a file from its offset on, of stdin for `-`, or of a command's output."""
    with ExitStack() as stack:
        name: PathLike = location.path
        raw = None
        if may_run and is_command(location.path):
            raw = stack.enter_context(_pipe(location.path, writing=False))
        elif name != "-":
            name = base / expanded(name) if base != Path() else name
            if location.offset:
                stack.enter_context(os_errors(name, "read"))
                raw = stack.enter_context(existing(name).open("rb"))
                raw.seek(location.offset)
        yield stack.enter_context(text.open_bytes(name, raw))


@contextmanager
def created(
    drafts: Drafts, path: PathLike, *, overwrite: bool, may_run: bool = False
) -> Iterator[Any]:
    """A file that appears with the other `drafts`; or stdout for `-`, a device or a command."""
    if path == "-" or str(path) == "/dev/stdout":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif may_run and is_command(str(path)):
        with _pipe(str(path), writing=True) as pipe:
            yield pipe
    else:
        with os_errors(path, "write"):
            target = local(path)
            if not target.exists() or target.is_file() or target.is_dir():
                target = drafts.add(path, overwrite=overwrite)
            with target.open("wb") as file:
                yield file


def _pipe(path: str, *, writing: bool) -> Any:
    path = path.strip()
    if path.startswith("|") != writing or path.endswith("|") == writing:
        form = "written to is '| command'" if writing else "read from is 'command |'"
        raise UsageError(f"{path!r:.300} has its | at the wrong end: a command that is {form}.")
    return piped(path.strip("|").strip(), writing=writing)
