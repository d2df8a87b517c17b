"""Marian's `.bin`: the members of its `.npz`, laid out to be mapped into memory."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from nerv_jax.errors import FormatError
from nerv_jax.formats.arrays import Arrays, Entry, raw_bytes
from nerv_jax.formats.headers import (
    checked_shape,
    is_utf8,
    read_array,
    read_exactly,
    reading,
    size_of,
)
from nerv_jax.formats.registry import Format

_PLAIN, _ENCRYPTED = 1, 2
_ALIGNMENT = 256
_ITEM = struct.Struct("<4Q")  # length of the name with its NUL, type, rank, length of the data
_CLASSES = {"i": (0x100, (1, 2, 4, 8)), "u": (0x200, (1, 2, 4, 8)), "f": (0x400, (2, 4, 8))}
_DTYPES = {
    bit + size: np.dtype(f"{kind}{size}")
    for kind, (bit, sizes) in _CLASSES.items()
    for size in sizes
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


@contextmanager
def _open_arrays(path: Path) -> Iterator[Arrays]:
    with path.open("rb") as file:
        with reading(path):
            entries, offsets = _read_index(path, file)
        yield Arrays.one_by_one(entries, lambda id: read_array(file, offsets[id], entries[id]))


def _read_index(path: Path, file: IO[bytes]) -> tuple[dict[str, Entry], dict[str, int]]:
    version, count = struct.unpack("<2Q", read_exactly(file, 16, "the header"))
    if version == _ENCRYPTED:
        raise FormatError(f"{path} is an encrypted Marian model. Ask for the plain one.")
    items = list(_ITEM.iter_unpack(read_exactly(file, count * _ITEM.size, "the list of items")))
    names = [read_exactly(file, item[0], "a name") for item in items]
    entries = {}
    for name, (_, code, rank, _) in zip(names, items, strict=True):
        id = name[:-1].decode()
        if not name.endswith(b"\0") or "\0" in id or id in entries:
            raise ValueError(f"the name {id!r:.60} is malformed or used twice")
        if code not in _DTYPES:
            raise FormatError(
                f"{path}: {id!r} has the type {code:#x}, which is packed, quantised or unknown. "
                "Use the float32 model that it was made from."
            )
        sizes = np.frombuffer(read_exactly(file, 4 * rank, f"the shape of {id!r}"), "<i4")
        entries[id] = Entry(checked_shape(sizes[:100].tolist()), _DTYPES[code])
    padding = int.from_bytes(read_exactly(file, 8, "the padding"), "little")
    offsets, end = {}, file.tell() + padding
    for (id, entry), (*_, length) in zip(entries.items(), items, strict=True):
        if entry.nbytes > length:
            raise ValueError(f"{id!r} claims to be {entry} and holds {length} bytes")
        offsets[id], end = end, end + length
    if end != size_of(file):
        raise ValueError(f"its items end at byte {end} and the file at byte {size_of(file)}")
    return entries, offsets


def _write_arrays(path: Path, arrays: Arrays) -> None:
    arrays.check_held("Marian's .bin", _objection)
    entries = arrays.entries.values()
    names = [id.encode() + b"\0" for id in arrays.entries]
    header = [struct.pack("<2Q", _PLAIN, len(names))]
    for name, entry in zip(names, entries, strict=True):
        length = entry.nbytes + -entry.nbytes % _ALIGNMENT
        header.append(_ITEM.pack(len(name), _CODES[entry.dtype], len(entry.shape), length))
    header += names + [np.array(entry.shape, "<i4").tobytes() for entry in entries]
    padding = -(sum(map(len, header)) + 8) % _ALIGNMENT

    def write(id: str, array: np.ndarray) -> None:
        file.write(raw_bytes(array).data)
        file.write(bytes(-array.nbytes % _ALIGNMENT))

    with path.open("wb") as file:
        file.write(b"".join(header) + struct.pack("<Q", padding) + bytes(padding))
        arrays.for_each(write)


def _objection(id: str, entry: Entry) -> str | None:
    if "\0" in id or not is_utf8(id):
        return "a name is UTF-8 text without NUL. Rename, or write Orbax."
    if entry.dtype not in _CODES:
        return f"it has no type {entry.dtype}. Cast with dtype= (--dtype), or leave these out."
    if max(entry.shape, default=0) >= 1 << 31:
        return "an axis is shorter than 2**31. Write Orbax."
    return None


def _recognise(path: Path, head: bytes) -> bool:
    return len(head) >= 8 and int.from_bytes(head[:8], "little") in (_PLAIN, _ENCRYPTED)


FORMAT = Format(_recognise, _open_arrays, _write_arrays, holds_any_metadata=False)
