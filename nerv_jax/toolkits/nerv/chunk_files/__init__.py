"""NERV's chunk files: for each parameter a length, a line of Lua and a float32 matrix as text.

A parameter's `type` and `info` are its metadata. A vector or a scalar is written as one row,
with its true shape under a further key of the Lua line.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from nerv_jax.errors import FormatError
from nerv_jax.formats.arrays import Arrays, Entry
from nerv_jax.formats.headers import checked_shape, reading, size_of
from nerv_jax.formats.registry import Format
from nerv_jax.toolkits.nerv.chunk_files import lua, matrix

WEIGHT, BIAS, MATRIX = "nerv.LinearTransParam", "nerv.BiasParam", "nerv.MatrixParam"

_TYPES = (WEIGHT, BIAS, MATRIX)
_HEADER = re.compile(rb"\[(\d{13})\]\n")
_HEADER_BYTES = 16
_DIMENSIONS = re.compile(rb"\s*\+?(\d{1,16})\s+\+?(\d{1,16})(?!\S)")
_CLASS_NAME = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", re.ASCII)
_MAX_LINE_READ = 1 << 20
_MAX_LINE_WRITTEN = 1023  # NERV reads no more
_RANK_KEY = "nerv_jax_v1_rank"


class _Chunk(NamedTuple):
    entry: Entry
    start: int  # of the values
    end: int


@contextmanager
def _open_arrays(path: Path) -> Iterator[Arrays]:
    with path.open("rb") as file:
        chunks: dict[str, _Chunk] = {}
        while (start := file.tell()) < size_of(file):
            with reading(path, place=f"the chunk at byte {start}"):
                id, chunk = _read_chunk(file)
                if id in chunks:
                    raise ValueError(f"the id {id!r} is used twice")
            chunks[id] = chunk
            file.seek(chunk.end)

        def read(id: str) -> np.ndarray:
            entry, start, end = chunks[id]
            if entry.metadata["type"] not in _TYPES:
                raise FormatError(
                    f"{path}: {id!r} is a {entry.metadata['type']}, whose content only that class "
                    "can read. Choose the other parameters with ids= (--select)."
                )
            file.seek(start)
            with reading(path, place=f"the matrix {id!r}"):
                return matrix.read_values(file, end - start, entry.size).reshape(entry.shape)

        yield Arrays.one_by_one({id: chunk.entry for id, chunk in chunks.items()}, read)


def _read_chunk(file: IO[bytes]) -> tuple[str, _Chunk]:
    start, header = file.tell(), file.read(_HEADER_BYTES)
    if header.endswith(b"]\r"):
        raise ValueError("its line ends were changed to CRLF, which breaks every length")
    if not (length := _HEADER.fullmatch(header)):
        raise ValueError(f"{header!r} is no header of the form [0000000000075]")
    if (end := start + int(length[1])) > size_of(file):
        raise ValueError(f"it ends at byte {end}, and the file at byte {size_of(file)}")
    line = file.readline(_MAX_LINE_READ)
    if not line.endswith(b"\n") or file.tell() > end:
        raise ValueError("its line of metadata is longer than the chunk, or than 1 MB")
    table = lua.loads(line)
    if not isinstance(table, dict) or not isinstance(table.get("id"), str):
        raise ValueError("its metadata is no table with a string as id")
    if not isinstance(table.get("type"), str) or not _CLASS_NAME.fullmatch(table["type"]):
        raise ValueError(f"the type of {table['id']!r} is no class name")
    metadata = {key: table[key] for key in ("type", "info") if key in table}
    start = file.tell()
    if table["type"] not in _TYPES:
        return table["id"], _Chunk(Entry((end - start,), np.dtype("uint8"), metadata), start, end)
    if not (sizes := _DIMENSIONS.match(file.read(min(end - start, 1024)))):
        raise ValueError(f"{table['id']!r} does not start with its numbers of rows and columns")
    rows, columns = shape = checked_shape(map(int, sizes.groups()))
    start += sizes.end()
    if 2 * rows * columns > end - start:
        raise ValueError(f"{table['id']!r} claims {rows} x {columns} values in {end - start} bytes")
    if rows == 1 and table.get(_RANK_KEY) in ((0, 1) if columns == 1 else (1,)):
        shape = (columns,) if table[_RANK_KEY] else ()
    return table["id"], _Chunk(Entry(shape, np.dtype("float32"), metadata), start, end)


def _write_arrays(path: Path, arrays: Arrays) -> None:
    arrays.check_held("A NERV chunk file", _objection)

    def write(id: str, array: np.ndarray) -> None:
        start, rows = file.tell(), np.atleast_2d(array)
        file.write(bytes(_HEADER_BYTES) + _line(id, arrays.entries[id]) + b"%d %d\n" % rows.shape)
        try:
            matrix.write_values(file, rows)
        except ValueError as error:
            raise FormatError(
                f"A NERV chunk file cannot hold {id!r}: {error}. Write a binary format."
            ) from None
        end = file.tell()
        file.seek(start)
        file.write(b"[%013d]\n" % (end - start))
        file.seek(end)

    with path.open("wb") as file:
        arrays.for_each(write)


def _line(id: str, entry: Entry) -> bytes:
    table: dict[str, Any] = {"id": id, "type": entry.metadata.get("type", MATRIX)}
    if table["type"] not in _TYPES:
        raise ValueError(f"its type is not one of {', '.join(_TYPES)}")
    if "info" in entry.metadata:
        table["info"] = entry.metadata["info"]
    if len(entry.shape) < 2:
        table[_RANK_KEY] = len(entry.shape)
    line = lua.dumps(table) + b"\n"
    if len(line) > _MAX_LINE_WRITTEN:
        raise ValueError(f"NERV reads only {_MAX_LINE_WRITTEN} bytes of id, type and info")
    if lua.loads(line)["id"] != id:
        raise ValueError("the id would come back as other text")
    return line


def _objection(id: str, entry: Entry) -> str | None:
    if entry.dtype != np.float32:
        return f"it stores float32, not {entry.dtype}. Cast with dtype= (--dtype), or leave out."
    if len(entry.shape) > 2:
        return "it stores at most two axes. Reshape, or write another format."
    try:
        _line(id, entry)
    except ValueError as error:
        return f"{error}. Change the id or the metadata."
    return None


def _recognise(path: Path, head: bytes) -> bool:
    if path.suffix.lower() == ".nerv" and path.is_file() and head[:1] in (b"", b"["):
        return True  # a file of no bytes holds no chunks, but only its name can say so
    return re.match(rb"\[\d{13}\]", head) is not None


def _trains_otherwise(metadata: Mapping[str, Any]) -> bool:
    return metadata.get("type") not in (None, "nerv.MatrixParam") or bool(metadata.get("info"))


FORMAT = Format(
    _recognise, _open_arrays, _write_arrays, holds_any_metadata=False, is_vital=_trains_otherwise
)
