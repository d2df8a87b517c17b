"""Kaldi's specifiers, and the files and pipes that they name."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nerv_jax.errors import FormatError, UsageError, check_choice
from nerv_jax.files.atomic import atomic_target
from nerv_jax.files.paths import PathLike, existing, os_errors
from nerv_jax.files.text import encoding_of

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


def name_of(path: PathLike) -> str:
    """What messages call an input."""
    return "stdin" if path == "-" else str(path)


@contextmanager
def opened(path: PathLike) -> Iterator[Any]:
    """A file, or stdin for `-`, as a stream that can peek: unpacked, and UTF-8 if it is text."""
    name = name_of(path)
    with os_errors(name, "read"), ExitStack() as stack:
        file: Any = (
            sys.stdin.buffer if path == "-" else stack.enter_context(existing(path).open("rb"))
        )
        try:
            if not hasattr(file, "peek"):
                file = io.BufferedReader(file)
            if file.peek(3).startswith(b"\x1f\x8b\x08"):
                file = stack.enter_context(gzip.open(file))
            head = file.peek(12)
            if head.startswith(codecs.BOM_UTF8):
                file.read(len(codecs.BOM_UTF8))
            elif encoding_of(head) != "utf-8-sig":
                file = io.BufferedReader(io.BytesIO(file.read().decode(encoding_of(head)).encode()))
            yield file
        except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeDecodeError) as error:
            raise FormatError(f"{name} is damaged or cut short ({error}). Copy it again.") from None


@contextmanager
def created(path: PathLike, *, overwrite: bool) -> Iterator[Any]:
    """A file that appears whole or not at all; or stdout for `-`, or a pipe or a device."""
    target = Path(path).expanduser()
    if path == "-" or str(path) == "/dev/stdout":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif target.exists() and not target.is_file():
        with os_errors(path, "write"), target.open("wb") as file:
            yield file
    else:
        with atomic_target(path, overwrite=overwrite) as draft, draft.open("wb") as file:
            yield file
