"""Our checkpoint: a flat Orbax tree, and an index of what Orbax does not keep.

The index has the format version, each parameter's id, shape, dtype, metadata and checksum, the
network, and the caller's `extra` data. Arrays of size zero, which Orbax refuses, are in it alone.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nerv_jax.errors import FormatError
from nerv_jax.formats.arrays import Arrays, Entry, checked_shape, native, raw_bytes, to_json
from nerv_jax.formats.dtypes import NUMBERS

if TYPE_CHECKING:
    from nerv_jax.graph.model import Model

INDEX = "nerv_jax.json"
VERSION = 1
_PLACEHOLDER = "_no_arrays"  # Orbax refuses an empty tree


def write(
    folder: Path,
    arrays: Arrays,
    model: "Model | None" = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write `arrays` at the new path `folder`, with the network and metadata of `model`."""
    arrays.check_held("Orbax", _objection)
    ids = {_key(id, n, arrays): id for n, (id, e) in enumerate(arrays.entries.items()) if e.size}
    records: dict[str, dict[str, Any]] = {
        id: {"shape": entry.shape, "dtype": entry.dtype.name, "metadata": entry.metadata}
        for id, entry in arrays.entries.items()
    }
    index = {"version": VERSION, "arrays": records, "extra": extra or {}}
    if model is not None:
        index["model"] = {
            "network": model.network.to_dict(),
            "metadata": model.metadata,
            "params": list(model.params),
        }
    to_json(index)  # refuse before the arrays are written

    def read(keys: Sequence[str]) -> list[np.ndarray]:
        values = arrays.read([ids[key] for key in keys])
        for key, value in zip(keys, values, strict=True):
            records[ids[key]].update(key=key, crc32=zlib.crc32(raw_bytes(value).data))
        return values

    stored = Arrays({key: arrays.entries[id] for key, id in ids.items()}, read)
    if not ids:
        zero = np.zeros((), np.uint8)
        stored = Arrays.one_by_one({_PLACEHOLDER: Entry((), zero.dtype)}, lambda _: zero)
    _store().save(folder, stored, {"nerv_jax": {"version": VERSION, "index": INDEX}})
    (folder / INDEX).write_text(to_json(index), encoding="ascii")


def read_index(folder: Path) -> dict[str, Any]:
    """The index of one of our checkpoints."""
    try:
        index = json.loads((folder / INDEX).read_bytes())
        version = index["version"]
    except (ValueError, KeyError, TypeError, RecursionError, FileNotFoundError) as error:
        raise _damaged(folder, f"{INDEX} is missing or unreadable ({error})") from None
    if version != VERSION:
        raise FormatError(
            f"{folder}: the checkpoint has format version {version!r}, and this nerv_jax reads "
            f"version {VERSION}. Upgrade nerv_jax."
        )
    return index


def open_arrays(folder: Path) -> Arrays:
    """The parameters of one of our checkpoints."""
    index = read_index(folder)
    try:
        records = index["arrays"]
        entries = {
            id: Entry(
                checked_shape(record["shape"]), NUMBERS[record["dtype"]], dict(record["metadata"])
            )
            for id, record in records.items()
        }
        stored = {
            id: (records[id]["key"], records[id]["crc32"]) for id in entries if entries[id].size
        }
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(folder, f"{INDEX} describes an array wrongly ({error!r})") from None
    on_disk = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    if (claimed := sum(entry.nbytes for entry in entries.values())) > on_disk:
        raise _damaged(folder, f"it lists {claimed} bytes of arrays and holds {on_disk}")

    def checked(id: str, value: np.ndarray) -> np.ndarray:
        value, entry = native(value), entries[id]
        if (value.shape, value.dtype) != (entry.shape, entry.dtype):
            raise _damaged(folder, f"{id!r} is not the {entry} that {INDEX} lists")
        if zlib.crc32(raw_bytes(value).data) != stored[id][1]:
            raise _damaged(folder, f"the checksum of {id!r} is wrong")
        return value

    def read(ids: Sequence[str]) -> list[np.ndarray]:
        full = [id for id in ids if id in stored]
        values = _store().restore(folder, [(stored[id][0],) for id in full])
        found = dict(zip(full, map(checked, full, values), strict=True))
        return [
            found[id] if id in found else np.empty(entries[id].shape, entries[id].dtype)
            for id in ids
        ]

    return Arrays(entries, read)


def _objection(id: str, entry: Entry) -> str | None:
    if entry.dtype.name in NUMBERS:
        return None
    return f"it stores no {entry.dtype}. Write .npz, or leave these out."


def _key(id: str, number: int, arrays: Arrays) -> str:
    """The id itself, unless TensorStore, which takes keys for paths, could confuse it."""
    parts = id.split("/")
    if id.isprintable() and len(id) < 200 and all(part and part[0] != "." for part in parts):
        return id
    key = f"_array_{number}"
    while key in arrays.entries:
        key += "_"
    return key


def _store() -> Any:
    return import_module("nerv_jax.formats.orbax.store")


def _damaged(folder: Path, cause: str) -> FormatError:
    return FormatError(
        f"{folder}: the checkpoint is damaged: {cause}. Copy the whole folder again."
    )
