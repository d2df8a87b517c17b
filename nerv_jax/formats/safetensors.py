"""safetensors files.

The library checks a file. The bytes are moved here, because it neither writes an array at a
time nor reads float8 into NumPy.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nerv_jax.errors import FormatError
from nerv_jax.formats import notes
from nerv_jax.formats.arrays import Arrays, Entry, raw_bytes
from nerv_jax.formats.headers import checked_shape, is_utf8, read_array, read_exactly, reading
from nerv_jax.formats.registry import Format
from nerv_jax.params.dtypes import NUMBERS

_CODES = {
    "bool": "BOOL", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
    "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64",
    "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64", "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ",
}  # fmt: skip
_DTYPES = {code: NUMBERS[name] for name, code in _CODES.items()}
_RESERVED = "__metadata__"
# What other programs noted about the file travels under this key, with its first array.
_FOREIGN = "safetensors"
_MAX_HEADER = 100_000_000  # the library's limit


@contextmanager
def _open_arrays(path: Path) -> Iterator[Arrays]:
    with path.open("rb") as file:
        with reading(path, SafetensorError, KeyError, TypeError, AttributeError):
            with safe_open(path, "np") as checked:
                foreign = dict(checked.metadata() or {})
            noted = foreign.pop("nerv_jax", None)
            metadata = notes.from_json(noted, path)["metadata"] if noted else {}
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(read_exactly(file, length, "the header"))
            header.pop(_RESERVED, None)
            if foreign and header:
                metadata[min(header)] = {**metadata.get(min(header), {}), _FOREIGN: foreign}
            entries = {}
            for id, item in header.items():
                if item["dtype"] not in _DTYPES:
                    raise FormatError(
                        f"{path}: {id!r} has the type {item['dtype']}, which is not read here. "
                        "Save it again in a wider type."
                    )
                shape, dtype = checked_shape(item["shape"]), _DTYPES[item["dtype"]]
                entries[id] = Entry(shape, dtype, dict(metadata.get(id, {})))
        yield Arrays.one_by_one(
            entries,
            lambda id: read_array(file, 8 + length + header[id]["data_offsets"][0], entries[id]),
        )


def _write_arrays(path: Path, arrays: Arrays) -> None:
    arrays.check_held("safetensors", _objection)
    # Wide types first, so that every array is aligned for readers that map the file.
    arrays = arrays.select(sorted(arrays.entries, key=lambda i: -arrays.entries[i].dtype.itemsize))
    header: dict[str, object] = {}
    if file_metadata := _file_metadata(arrays):
        header[_RESERVED] = file_metadata
    end = 0
    for id, entry in arrays.entries.items():
        start, end = end, end + entry.nbytes
        code = _CODES[entry.dtype.name]
        header[id] = {"dtype": code, "shape": entry.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_HEADER:
        raise FormatError("safetensors cannot hold 100 MB of ids and metadata. Write Orbax.")
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        arrays.for_each(lambda _, array: file.write(raw_bytes(array).data))


def _file_metadata(arrays: Arrays) -> dict[str, str]:
    texts: dict[str, str] = {}
    own = {}
    for id, entry in arrays.entries.items():
        rest = dict(entry.metadata)
        if isinstance(rest.get(_FOREIGN), dict):
            texts |= {str(key): str(text) for key, text in rest.pop(_FOREIGN).items()}
        if rest:
            own[id] = rest
    return texts | ({"nerv_jax": notes.to_json({"metadata": own})} if own else {})


def _objection(id: str, entry: Entry) -> str | None:
    if id == _RESERVED or not is_utf8(id):
        return f"a name is UTF-8 text other than {_RESERVED!r}. Rename, or write Orbax."
    if entry.dtype.name not in _CODES:
        return f"it has no type {entry.dtype}. Leave these out, or write .npz."
    return None


def _recognise(path: Path, head: bytes) -> bool:
    return head[8:9] == b"{" and head[6:8] == b"\0\0"


FORMAT = Format(_recognise, _open_arrays, _write_arrays)
