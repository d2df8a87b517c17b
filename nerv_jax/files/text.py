"""The one place where bytes that people typed or saved become text."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from nerv_jax.errors import FormatError
from nerv_jax.files.paths import PathLike, existing, os_errors

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_GZIP = b"\x1f\x8b\x08"
_REPAIR = "Save the file as UTF-8, or as UTF-16 with a byte-order mark."


def name_of(path: PathLike) -> str:
    """What messages call an input."""
    return "stdin" if path == "-" else str(path)


def is_marked(head: bytes) -> bool:
    """Whether a file that starts with `head` is gzip, UTF-16 or UTF-32, and only looks binary."""
    return head.startswith((_GZIP, *(mark for mark, _ in _MARKS)))


def head_text(head: bytes) -> str:
    """What can be read as text of a file's first bytes, to tell its format."""
    return head.decode(_encoding_of(head), errors="ignore")


def read_lines(
    path: PathLike, *, universal_newlines: bool = True, stray_bytes: bool = False
) -> Iterator[str]:
    """The lines of a text file, or of stdin for `-`, without their ends; gzip is unpacked.

    Lines end at LF, CRLF or a lone CR. With `universal_newlines=False` a lone CR stays in
    its line, for files whose line numbers must match those of another file. With `stray_bytes`,
    bytes that are not UTF-8 come as lone surrogates, and are not refused.
    """
    name = name_of(path)
    with _unpacked(path) as raw, ExitStack() as stack:
        text = io.TextIOWrapper(
            raw,
            encoding=_encoding_of(raw.peek(4)),
            errors="surrogateescape",  # so that the error can name the line
            newline=None if universal_newlines else "\n",
        )
        stack.callback(text.detach)
        for number, line in enumerate(text, start=1):
            _check_decoded(line, name, number, stray_bytes)
            yield line.removesuffix("\n").removesuffix("\r")


def read_text(path: PathLike) -> str:
    """A whole text file by the rules of `read_lines`, with LF after each line."""
    return "".join(line + "\n" for line in read_lines(path))


@contextmanager
def open_bytes(path: PathLike, opened: Any = None) -> Iterator[Any]:
    """For formats that may be binary: a stream that can peek, with text as plain UTF-8.

    With `opened`, that stream is read, and `path` only names it.
    """
    with _unpacked(path, opened) as raw:
        head = raw.peek(4)
        if head.startswith(codecs.BOM_UTF8):
            raw.read(len(codecs.BOM_UTF8))
        elif (encoding := _encoding_of(head)) != "utf-8-sig":
            raw = io.BufferedReader(io.BytesIO(raw.read().decode(encoding).encode()))
        yield raw


@contextmanager
def _unpacked(path: PathLike, opened: Any = None) -> Iterator[Any]:
    name = name_of(path)
    with os_errors(name, "read"), ExitStack() as stack:
        raw: Any = opened or (
            sys.stdin.buffer if path == "-" else stack.enter_context(existing(path).open("rb"))
        )
        if not hasattr(raw, "peek"):
            raw = io.BufferedReader(raw)
        try:
            yield stack.enter_context(gzip.open(raw)) if raw.peek(3).startswith(_GZIP) else raw
        except UnicodeError as error:
            raise FormatError(
                f"{name}: the text is damaged or cut short ({error}). {_REPAIR}"
            ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise FormatError(
                f"{name}: the gzip data is damaged or cut short ({error}). Copy it again."
            ) from None


def _encoding_of(head: bytes) -> str:
    return next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")


def _check_decoded(line: str, name: str, number: int, stray_bytes: bool) -> None:
    if "\0" in line:
        raise FormatError(
            f"{name}, line {number}: a NUL byte, so this is binary data or UTF-16 without a "
            f"byte-order mark. {_REPAIR}"
        )
    if stray_bytes or line.isascii():
        return
    try:
        line.encode()
    except UnicodeEncodeError as error:
        byte = ord(line[error.start]) & 0xFF
        raise FormatError(
            f"{name}, line {number}, column {error.start + 1}: byte 0x{byte:02x} is not UTF-8; "
            f"the file may be in Latin-1 or a Windows code page. {_REPAIR}"
        ) from None
