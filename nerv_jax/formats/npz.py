"""NumPy `.npz` archives. Pickled members are skipped, never unpickled.

What `.npy` cannot say (a type such as bfloat16, a parameter's metadata) goes in the member's zip
comment, so that NumPy, Marian and Amun see only the arrays.
"""

import io
import tokenize
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from nerv_jax.errors import FormatError
from nerv_jax.formats import notes, zips
from nerv_jax.formats.arrays import Arrays, Entry, native_dtype, raw_bytes
from nerv_jax.formats.headers import checked_shape, is_utf8, reading, warn_skipped
from nerv_jax.formats.registry import Format
from nerv_jax.params.dtypes import EXTENDED

_MAX_HEADER = 10_016  # NumPy's own limit, and the preamble
_MAX_FIELD = 0xFFFF  # of a zip member's name or comment
_BLOCK = 1 << 22
_COMMENT_SIGN = b"nerv_jax "
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


class _Member(NamedTuple):
    info: zipfile.ZipInfo
    stored_dtype: np.dtype
    entry: Entry


@contextmanager
def _open_arrays(path: Path) -> Iterator[Arrays]:
    with path.open("rb") as file:
        with reading(path, *zips.ERRORS):
            archive = zips.open_zip(file)
            infos = [info for info in archive.infolist() if not info.is_dir()]
            members = {
                info.filename.removesuffix(".npy"): _describe(path, archive, info)
                for info in infos
                if info.filename.endswith(".npy")
            }
            others = [info for info in infos if not info.filename.endswith(".npy")]
            for info in others:
                archive.open(info).close()  # fails if the name is that of an array, but damaged
        if others and not members:
            raise FormatError(f"{path} is a zip archive without arrays. Unpack it first.")
        pickled = [id for id, member in members.items() if member.stored_dtype.hasobject]
        warn_skipped(path, pickled, "pickled objects are never loaded")
        warn_skipped(path, [info.filename for info in others], "not arrays")

        def read(id: str) -> np.ndarray:
            with reading(path, *zips.ERRORS):
                return _read(archive, members[id])

        entries = {id: member.entry for id, member in members.items() if id not in pickled}
        yield Arrays.one_by_one(entries, read, pickled)


def _describe(path: Path, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> _Member:
    with archive.open(info) as stream:
        head = io.BytesIO(stream.read(_MAX_HEADER))
    try:
        with warnings.catch_warnings(action="ignore"):  # about headers that Python 2 wrote
            shape, _, stored_dtype = _HEADER_READERS[npy.read_magic(head)](head)
    except (ValueError, LookupError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise ValueError(f"{info.filename!r} has no .npy header ({error!s:.100})") from None
    noted = {}
    if info.comment.startswith(_COMMENT_SIGN):
        noted = notes.from_json(info.comment.removeprefix(_COMMENT_SIGN), path)
    dtype = native_dtype(stored_dtype)
    if "dtype" in noted:
        known = EXTENDED.get(str(noted["dtype"]))
        if known is None or stored_dtype != np.dtype(f"V{known.itemsize}"):
            raise ValueError(f"{info.filename!r} has the unknown type {noted['dtype']!r}")
        dtype = stored_dtype = known
    if dtype.subdtype or not isinstance(metadata := noted.get("metadata", {}), dict):
        raise ValueError(f"{info.filename!r} is described wrongly")
    entry = Entry(checked_shape(shape), dtype, metadata)
    if not dtype.hasobject and entry.nbytes != (held := info.file_size - head.tell()):
        raise ValueError(f"{info.filename!r} claims to be {entry} and holds {held} bytes")
    return _Member(info, stored_dtype, entry)


def _read(archive: zipfile.ZipFile, member: _Member) -> np.ndarray:
    # zipfile checks the CRC at the member's end. NumPy warns of headers that Python 2 wrote.
    with archive.open(member.info) as stream, warnings.catch_warnings(action="ignore"):
        array = npy.read_array(stream, allow_pickle=False)
    return array if array.dtype == member.stored_dtype else array.view(member.stored_dtype)


def _blocks(array: np.ndarray) -> Iterator[memoryview]:
    """The array's memory in pieces, so that zipfile never copies much of it."""
    memory = raw_bytes(array).data
    return (memory[start : start + _BLOCK] for start in range(0, array.nbytes, _BLOCK))


def _write_arrays(path: Path, arrays: Arrays) -> None:
    arrays.check_held(".npz", _objection)

    def write(id: str, array: np.ndarray) -> None:
        info = zipfile.ZipInfo(f"{id}.npy")
        info.comment = _comment(arrays.entries[id])
        info.file_size = array.nbytes  # so that zip64, which Amun lacks, is used only if needed
        stored = np.dtype(f"V{array.itemsize}") if array.dtype.name in EXTENDED else array.dtype
        header = {"descr": npy.dtype_to_descr(stored), "fortran_order": False, "shape": array.shape}
        with archive.open(info, "w") as stream:
            npy.write_array_header_1_0(stream, header)
            stream.writelines(_blocks(array))

    with zipfile.ZipFile(path, "w") as archive:
        arrays.for_each(write)


def _comment(entry: Entry) -> bytes:
    noted: dict[str, object] = {"metadata": entry.metadata} if entry.metadata else {}
    if entry.dtype.name in EXTENDED:
        noted["dtype"] = entry.dtype.name
    return _COMMENT_SIGN + notes.to_json(noted).encode() if noted else b""


def _objection(id: str, entry: Entry) -> str | None:
    if "\0" in id or not is_utf8(id) or len(id.encode()) > _MAX_FIELD - len(".npy"):
        return "a member's name is UTF-8 text without NUL, under 64 kB. Rename, or write Orbax."
    if len(_comment(entry)) > _MAX_FIELD:
        return "a member has room for 64 kB of metadata. Write Orbax or safetensors."
    if entry.dtype.isbuiltin == 2 and entry.dtype.name not in EXTENDED:
        return f"it has no type {entry.dtype}. Cast with dtype= (--dtype)."
    if len(descr := str(entry.dtype.descr)) > _MAX_HEADER // 2 or not descr.isascii():
        return "its record type has too many fields, or non-ASCII ones. Save each field alone."
    return None


FORMAT = Format(lambda path, head: head.startswith(zips.SIGNS), _open_arrays, _write_arrays)
