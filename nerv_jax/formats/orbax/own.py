"""Our checkpoint: a flat Orbax tree, and an index of what Orbax does not keep.

The index has the format version, each parameter's id, shape, dtype, metadata and checksum, the
network, and the caller's `extra` data. Arrays of size zero, which Orbax refuses, are in it alone.
"""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nerv_jax.formats import notes
from nerv_jax.formats.arrays import Arrays, Entry, native, raw_bytes
from nerv_jax.formats.headers import checked_shape, damaged, folder_size, reading
from nerv_jax.params.dtypes import NUMBERS

INDEX = "nerv_jax.json"
MARK = "nerv_jax"  # the key of Orbax's custom metadata by which a lost index is noticed
_PLACEHOLDER = "_no_arrays"  # Orbax refuses an empty tree
_INLINE_BYTES = 1024  # arrays up to this size lie in the nodes of a tree, which are compressed


def write(folder: Path, arrays: Arrays, sections: Mapping[str, Any] | None = None) -> None:
    """Write `arrays` at the new path `folder`, with further `sections` in the index."""
    from nerv_jax.formats.orbax import store

    arrays.check_held("Orbax", _objection)
    ids = {_key(id, n, arrays): id for n, (id, e) in enumerate(arrays.entries.items()) if e.size}
    records: dict[str, dict[str, Any]] = {
        id: {"shape": entry.shape, "dtype": entry.dtype.name, "metadata": entry.metadata}
        for id, entry in arrays.entries.items()
    }
    index = {"arrays": records, **(sections or {})}
    notes.to_json(index)  # refuse before the arrays are written

    def read(keys: Sequence[str]) -> list[np.ndarray]:
        values = arrays.read([ids[key] for key in keys])
        for key, value in zip(keys, values, strict=True):
            records[ids[key]].update(key=key, crc32=_checksum(value))
        return values

    stored = Arrays({key: arrays.entries[id] for key, id in ids.items()}, read)
    if not ids:
        zero = np.zeros((), np.uint8)
        stored = Arrays.one_by_one({_PLACEHOLDER: Entry((), zero.dtype)}, lambda _: zero)
    store.save(folder, stored, {MARK: {"version": notes.VERSION, "index": INDEX}})
    (folder / INDEX).write_text(notes.to_json(index), encoding="ascii")


def read_index(folder: Path) -> dict[str, Any]:
    """The index of one of our checkpoints."""
    with reading(folder, FileNotFoundError, place=INDEX):
        return notes.from_json((folder / INDEX).read_bytes(), folder)


def open_arrays(folder: Path, index: Mapping[str, Any]) -> Arrays:
    """The parameters of one of our checkpoints."""
    with reading(folder, KeyError, TypeError, AttributeError, place=INDEX):
        records = index["arrays"]
        entries = {
            id: Entry(checked_shape(r["shape"]), NUMBERS[r["dtype"]], dict(r["metadata"]))
            for id, r in records.items()
        }
        stored = {id: (r["key"], r["crc32"]) for id, r in records.items() if entries[id].size}
    claimed = sum(entry.nbytes for entry in entries.values() if entry.nbytes > _INLINE_BYTES)
    if claimed > (held := folder_size(folder)):
        raise damaged(folder, f"it lists {claimed} bytes of arrays and holds {held}")

    def checked(id: str, value: np.ndarray) -> np.ndarray:
        value, entry = native(value), entries[id]
        if (value.shape, value.dtype) != (entry.shape, entry.dtype):
            raise damaged(folder, f"{id!r} is not the {entry} that {INDEX} lists")
        if _checksum(value) != stored[id][1]:
            raise damaged(folder, f"the checksum of {id!r} is wrong")
        return value

    def read(ids: Sequence[str]) -> list[np.ndarray]:
        from nerv_jax.formats.orbax import flat

        full = [id for id in ids if id in stored]
        values = flat.restore(folder, [stored[id][0] for id in full])
        found = dict(zip(full, map(checked, full, values), strict=True))
        return [
            found[id] if id in found else np.empty(entries[id].shape, entries[id].dtype)
            for id in ids
        ]

    return Arrays(entries, read)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(raw_bytes(array).data)


def _objection(id: str, entry: Entry) -> str | None:
    if entry.dtype.name in NUMBERS:
        return None
    return f"the type {entry.dtype} is not stored. Leave these out, or write .npz."


def _key(id: str, number: int, arrays: Arrays) -> str:
    """The id itself, unless TensorStore, which takes keys for paths, could confuse it."""
    parts = id.split("/")
    if id.isprintable() and len(id) < 200 and all(part and part[0] != "." for part in parts):
        return id
    key = f"_array_{number}"
    while key in arrays.entries:
        key += "_"
    return key
