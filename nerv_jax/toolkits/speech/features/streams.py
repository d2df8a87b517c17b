"""Kaldi's specifiers, and the files and pipes that they name."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from nerv_jax.errors import FormatError, UsageError, check_choice
from nerv_jax.files.atomic import Drafts
from nerv_jax.files.paths import PathLike, local, os_errors

DEFAULT_PERIOD = 100_000  # 10 ms, in HTK's unit of 100 ns
_FLAGS = ("ark", "scp", "t", "b", "s", "ns", "cs", "ncs", "o", "no", "p", "np", "f", "nf", "bg")
_SPECIFIER = re.compile(r"((?:\w+,)*(?:ark|scp)(?:,\w+)*):(.*)", re.DOTALL)


class Utterance(NamedTuple):
    """Features `[time, dim]`, with what an HTK file or list says of them.

    `extended` is true if the frames already have the context that was asked for.
    """

    key: str
    frames: np.ndarray
    period: int = DEFAULT_PERIOD
    weight: float = 1.0
    extended: bool = False


def split_specifier(specifier: PathLike) -> tuple[list[str], str]:
    """The flags and the path of `ark,t:path`; a plain path has no flags."""
    text = os.fspath(specifier)
    found = _SPECIFIER.fullmatch(text)
    flags, path = (found[1].split(","), found[2]) if found else ([], text)
    for flag in flags:
        check_choice(f"flag in {text!r}:", flag, _FLAGS)
    refuse_command(path, repr(text))
    if not path:
        raise UsageError(f"{text!r} names no file. Give a path, or - for stdin or stdout.")
    return flags, path


def refuse_command(location: str, place: str) -> None:
    """Refuse what Kaldi or HTK would run in a shell."""
    if location.strip().endswith("|") or location.strip().startswith("|"):
        raise FormatError(
            f"{place}: {location.strip()!r} is a shell command, and those are never run. Run it "
            "yourself, and pass its result as a file, or through a pipe as ark:-."
        )


@contextmanager
def created(drafts: Drafts, path: PathLike, *, overwrite: bool) -> Iterator[Any]:
    """A file that appears with the other `drafts`; or stdout for `-`, or a pipe or a device."""
    if path == "-" or str(path) == "/dev/stdout":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    with os_errors(path, "write"):
        target = local(path)
        if not target.exists() or target.is_file() or target.is_dir():
            target = drafts.add(path, overwrite=overwrite)
        with target.open("wb") as file:
            yield file
