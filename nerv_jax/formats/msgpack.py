"""Flax's msgpack files: nested maps of arrays. An id is the keys joined with `/`.

Flax reads and writes such a file whole; here it is walked, and one array is held at a time.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgpack
import numpy as np

from nerv_jax.formats.arrays import Arrays, Entry, raw_bytes
from nerv_jax.formats.headers import (
    MAX_DEPTH,
    checked_shape,
    fill,
    is_utf8,
    read_exactly,
    reading,
    size_of,
    unique_ids,
    warn_skipped,
)
from nerv_jax.formats.registry import Format
from nerv_jax.params.dtypes import NUMBERS
from nerv_jax.params.nesting import nest

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # Flax's extension types
_CHUNKED = "__msgpack_chunked_array__"
_CHUNK_BYTES = 1 << 30
_MAX_TEXT = 1 << 20
# By the byte that starts a value: how many bytes then give its length.
_MAPS, _LISTS = {0xDE: 2, 0xDF: 4}, {0xDC: 2, 0xDD: 4}
_BINARIES, _EXTENSIONS = {0xC4: 1, 0xC5: 2, 0xC6: 4}, {0xC7: 1, 0xC8: 2, 0xC9: 4}
_FIXED_EXTENSIONS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}


class _Stored(NamedTuple):
    """An array in the file, as the offset and element count of each of its pieces."""

    entry: Entry
    pieces: list[tuple[int, int]]


class _Walker:
    """Reads the tree, stepping over the data of arrays. Lists become maps from index to item."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def value(self, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests more than {MAX_DEPTH} deep")
        sign = self._number(1)
        if sign >> 4 == 0x8 or sign in _MAPS:
            count = self._number(_MAPS[sign]) if sign in _MAPS else sign & 0xF
            tree = {str(self._plain()): self.value(depth + 1) for _ in range(count)}
            if len(tree) < count:
                raise ValueError("a key is used twice")
            return _joined(tree) if _CHUNKED in tree else tree
        if sign >> 4 == 0x9 or sign in _LISTS:
            count = self._number(_LISTS[sign]) if sign in _LISTS else sign & 0xF
            return {str(index): self.value(depth + 1) for index in range(count)}
        if sign in _EXTENSIONS or sign in _FIXED_EXTENSIONS:
            return self._extension(_FIXED_EXTENSIONS.get(sign) or self._number(_EXTENSIONS[sign]))
        self.file.seek(-1, 1)
        return self._plain()

    def _extension(self, length: int) -> Any:
        kind, end = self._number(1), self.file.tell() + length
        if end > size_of(self.file):
            raise ValueError(f"an array ends at byte {end}, after the file")
        value: Any = None
        if kind == _COMPLEX:
            value = complex(*self._plain())
        elif kind in (_ARRAY, _SCALAR):
            sign, shape, name = self._number(1), checked_shape(self._plain()), self._plain()
            if name not in NUMBERS:
                raise ValueError(f"an array has the unknown type {name!r:.40}")
            entry, width = Entry(shape, NUMBERS[name]), _BINARIES.get(self._number(1), 0)
            if sign != 0x93 or not self._number(width) == entry.nbytes == end - self.file.tell():
                raise ValueError(f"the data of an array does not make the {entry} it claims")
            value = _Stored(entry, [(self.file.tell(), entry.size)])
        self.file.seek(end)
        return value

    def _number(self, width: int) -> int:
        return int.from_bytes(read_exactly(self.file, width, "the next value"), "big")

    def _plain(self) -> Any:
        start = self.file.tell()
        unpacker = msgpack.Unpacker(
            self.file, read_size=256, max_buffer_size=_MAX_TEXT, max_array_len=MAX_DEPTH
        )
        value = unpacker.unpack()
        self.file.seek(start + unpacker.tell())
        return value


def _joined(tree: dict[str, Any]) -> _Stored:
    """The array that Flax split up because it is over 1 GB."""
    shape = checked_shape(tree["shape"][str(n)] for n in range(len(tree["shape"])))
    chunks = [tree["chunks"][str(n)] for n in range(len(tree["chunks"]))]
    dtypes = {chunk.entry.dtype for chunk in chunks}
    if len(dtypes) != 1 or sum(chunk.entry.size for chunk in chunks) != math.prod(shape):
        raise ValueError(f"the chunks of an array do not make the shape {list(shape)}")
    return _Stored(Entry(shape, dtypes.pop()), [p for chunk in chunks for p in chunk.pieces])


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}/")
        elif value is not None:
            yield (
                prefix + key,
                np.array(value) if isinstance(value, int | float | complex) else value,
            )


@contextmanager
def _open_arrays(path: Path) -> Iterator[Arrays]:
    with path.open("rb") as file:
        with reading(path, msgpack.UnpackException, KeyError, TypeError, AttributeError):
            tree = _Walker(file).value()
            if file.tell() != size_of(file) or not isinstance(tree, dict):
                raise ValueError(f"its map of arrays ends at byte {file.tell()}, before the file")
        leaves = unique_ids(path, _leaves(tree))
        entries = {
            id: leaf.entry if isinstance(leaf, _Stored) else Entry((), leaf.dtype)
            for id, leaf in leaves.items()
            if isinstance(leaf, _Stored | np.ndarray)
        }
        warn_skipped(path, [id for id in leaves if id not in entries], "not arrays")

        def read(id: str) -> np.ndarray:
            if not isinstance(leaf := leaves[id], _Stored):
                return leaf
            array, start = np.empty(leaf.entry.shape, leaf.entry.dtype), 0
            for offset, size in leaf.pieces:
                fill(file, offset, array.reshape(-1)[start : start + size])
                start += size
            return array

        yield Arrays.one_by_one(entries, read)


def _write_arrays(path: Path, arrays: Arrays) -> None:
    arrays.check_held("Flax msgpack", _objection)
    # What precedes each array in the file: the headers and keys of the maps it opens, and its key.
    preambles: dict[str, bytes] = {}
    pending: list[bytes] = []

    def lay_out(tree: dict[str, Any]) -> None:
        pending.append(msgpack.Packer().pack_map_header(len(tree)))
        for key, value in tree.items():
            pending.append(msgpack.packb(key))
            if isinstance(value, dict):
                lay_out(value)
            else:
                preambles[value] = b"".join(pending)
                pending.clear()

    def write(id: str, array: np.ndarray) -> None:
        file.write(preambles[id])
        (_write_chunked if array.nbytes > _CHUNK_BYTES else _write_whole)(file, array)

    lay_out(nest({id: id for id in arrays.entries}))
    with path.open("wb") as file:
        arrays.select(preambles).for_each(write)
        file.write(b"".join(pending))  # the empty map, if there are no arrays


def _write_whole(file: IO[bytes], array: np.ndarray) -> None:
    head = b"\x93" + msgpack.packb(array.shape) + msgpack.packb(array.dtype.name)
    head += struct.pack(">BI", 0xC6, array.nbytes)
    file.write(struct.pack(">BIB", 0xC9, len(head) + array.nbytes, _ARRAY) + head)
    file.write(raw_bytes(array).data)


def _write_chunked(file: IO[bytes], array: np.ndarray) -> None:
    step = _CHUNK_BYTES // array.itemsize
    starts = range(0, array.size, step)
    shape = {str(axis): size for axis, size in enumerate(array.shape)}
    file.write(b"\x83" + b"".join(map(msgpack.packb, (_CHUNKED, True, "shape", shape, "chunks"))))
    file.write(msgpack.Packer().pack_map_header(len(starts)))
    for number, start in enumerate(starts):
        file.write(msgpack.packb(str(number)))
        _write_whole(file, array.reshape(-1)[start : start + step])


def _objection(id: str, entry: Entry) -> str | None:
    if _CHUNKED in id.split("/") or not is_utf8(id) or len(id.encode()) > _MAX_TEXT // 2:
        return f"a key is short UTF-8 text other than {_CHUNKED!r}. Rename, or write Orbax."
    if entry.dtype.name not in NUMBERS:
        return f"it has no type {entry.dtype}. Leave these out, or write .npz."
    return None


def _recognise(path: Path, head: bytes) -> bool:
    if len(head) < 2 or head[3:8] == bytes(5):  # the latter is a 64-bit length, as in other formats
        return head == b"\x80" and path.suffix in ("", ".msgpack")
    if head[0] not in _MAPS and not 0x81 <= head[0] <= 0x8F:
        return False
    key = head[1 + _MAPS.get(head[0], 0) :][:1]
    return b"\xa0" <= key <= b"\xbf" or b"\xd9" <= key <= b"\xdb" or path.suffix == ".msgpack"


FORMAT = Format(_recognise, _open_arrays, _write_arrays, holds_any_metadata=False)
