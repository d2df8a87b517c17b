"""What the readers of binary files share: no header is believed until the file backs it."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from nerv_jax.errors import FormatError, NervError, NervWarning, listing
from nerv_jax.formats.arrays import Entry, raw_bytes

MAX_DEPTH = 64  # of nested containers, and NumPy's limit on the rank of an array


@contextmanager
def reading(path: Path, *also: type[Exception], place: str = "") -> Iterator[None]:
    """Report a parser's `ValueError`, or one of `also`, as damage to `path`."""
    signs: tuple[type[Exception], ...] = (ValueError, *also)
    try:
        yield
    except NervError:
        raise
    except signs as error:
        cause = f"{error!s:.300}".rstrip(".") or type(error).__name__
        raise damaged(path, f"{place}: {cause}" if place else cause) from None


def damaged(path: Path, cause: object) -> FormatError:
    """The refusal of a file that contradicts itself or ends early."""
    return FormatError(f"{path} is damaged or cut short: {cause}. Copy or write it again.")


def warn_skipped(path: Path, names: Iterable[str], reason: str) -> None:
    """Say once what a reader left out, if anything."""
    if skipped := listing(names, 40):
        warnings.warn(f"{path}: skipped {skipped}: {reason}.", NervWarning, stacklevel=2)


def checked_shape(sizes: Any) -> tuple[int, ...]:
    """A shape from a header; a `ValueError` if no array can have it."""
    shape = tuple(sizes)
    if len(shape) > MAX_DEPTH or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("a shape is not a short list of sizes")
    if math.prod(filter(None, shape)) >= 1 << 56:  # NumPy refuses these even beside a zero
        raise ValueError("a shape is too large for any array")
    return shape


def size_of(file: IO[bytes]) -> int:
    """The length of an open file in bytes."""
    return os.fstat(file.fileno()).st_size


def read_exactly(file: IO[bytes], count: int, what: str) -> bytes:
    """The next `count` bytes; a `ValueError` that names `what` if the file has fewer."""
    if not 0 <= count <= (left := size_of(file) - file.tell()):
        raise ValueError(f"{what} needs {count} bytes and {max(left, 0)} are left")
    return file.read(count)


def read_array(file: IO[bytes], offset: int, entry: Entry) -> np.ndarray:
    """The array whose row-major bytes start at `offset`."""
    array = np.empty(entry.shape, entry.dtype)
    fill(file, offset, array)
    return array


def fill(file: Any, offset: int, array: np.ndarray) -> None:
    """Read from `offset` straight into the memory of `array`."""
    file.seek(offset)
    if file.readinto(raw_bytes(array).data) != array.nbytes:
        raise damaged(Path(file.name), "it shrank while it was being read")


def is_utf8(text: str) -> bool:
    """False for text with lone surrogates, which stand for bytes of another encoding."""
    return not any("\ud800" <= character <= "\udfff" for character in text)


def unique_ids(path: Path, leaves: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The leaves of a nested file by id, unless two paths in it spell the same id."""
    found: dict[str, Any] = {}
    for id, leaf in leaves:
        if id in found:
            raise FormatError(
                f"{path}: two of its values would both get the id {id!r}, as nested keys are "
                "joined with '/'. Rename one of them in the program that wrote the file."
            )
        found[id] = leaf
    return found


def folder_size(folder: Path) -> int:
    """The bytes in all the files under `folder`."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
