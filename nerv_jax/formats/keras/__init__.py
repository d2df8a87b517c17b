"""Keras's weights, read without Keras: `.keras` archives and HDF5 files, old and new."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from nerv_jax.errors import FormatError
from nerv_jax.formats import zips
from nerv_jax.formats.arrays import Arrays, Entry, native_dtype
from nerv_jax.formats.headers import checked_shape, reading, warn_skipped
from nerv_jax.formats.keras import naming
from nerv_jax.formats.registry import Format
from nerv_jax.params.dtypes import NUMBERS

_HDF5 = b"\x89HDF\r\n\x1a\n"
_WEIGHTS, _CONFIG = "model.weights.h5", "config.json"
_MOST_COMPRESSION = 1032  # of deflate
_DAMAGE = (OSError, LookupError, TypeError, AttributeError, RecursionError, *zips.ERRORS)


@contextmanager
def open_arrays(path: Path, *more_shards: Path) -> Iterator[Arrays]:
    """The weights of a file, or of the shards over which Keras 3 spread one file's tree."""
    try:
        import h5py
    except ImportError:
        raise FormatError(
            f"{path} holds weights in HDF5, as Keras writes them, and h5py is not installed. "
            "Run: pip install 'nerv-jax[keras]'"
        ) from None
    with ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb"))
        with reading(path, *_DAMAGE):
            config = None
            if file.read(4) in zips.SIGNS:
                archive = zips.open_zip(file)
                config, file = archive.read(_CONFIG), stack.enter_context(archive.open(_WEIGHTS))
            elif path.name == _WEIGHTS and path.with_name(_CONFIG).is_file():  # an unpacked archive
                config = path.with_name(_CONFIG).read_bytes()
            root = stack.enter_context(h5py.File(file, "r"))
            members: dict[str, Any] = {}
            labels: dict[str, str] = {}

            def note(name: str, member: Any) -> None:
                members[name] = member
                if name.endswith("/vars") and "name" in member.attrs:
                    labels[name.removesuffix("/vars")] = str(member.attrs["name"])

            root.visititems(note)  # it follows no link to another file
        for shard in more_shards:
            with reading(shard, *_DAMAGE):
                stack.enter_context(
                    h5py.File(stack.enter_context(shard.open("rb")), "r")
                ).visititems(note)
        with reading(path, *_DAMAGE):
            sets = {name: x for name, x in members.items() if isinstance(x, h5py.Dataset)}
            dtypes = {name: own for name, x in sets.items() if (own := _dtype(x)) is not None}
            shapes = {name: checked_shape(sets[name].shape) for name in dtypes}
            config = json.loads(config or root.attrs.get("model_config", "{}"))
            named = naming.named_weights(root, shapes, labels, config)
            entries = {
                id: Entry(shapes[at], dtypes[at], notes) for id, (at, notes) in named.items()
            }
            held = sum(own.stat().st_size for own in (path, *more_shards))
            if sum(x.nbytes for x in entries.values()) > _MOST_COMPRESSION * held:
                raise ValueError("its arrays claim more bytes than it can hold")
        warn_skipped(path, [name for name in sets if name not in dtypes], "not arrays of numbers")

        def read(id: str) -> Any:
            with reading(path, *_DAMAGE):
                values = sets[named[id][0]][...]
            return values.view(entries[id].dtype) if values.dtype.kind == "V" else values

        unread = [name for name, x in sets.items() if x.is_virtual or x.external]
        yield Arrays.one_by_one(entries, read, unread)


def _dtype(dataset: Any) -> Any:
    if dataset.is_virtual or dataset.external or dataset.shape is None:
        return None
    if dataset.dtype.itemsize == 2 and dataset.attrs.get("dtype") == "bfloat16":
        return NUMBERS["bfloat16"]
    return native_dtype(dataset.dtype) if dataset.dtype.kind in "biufc" else None


def _recognise(path: Path, head: bytes) -> bool:
    if not head.startswith(zips.SIGNS):
        return head.startswith(_HDF5)
    return head[30:].startswith(b"metadata.json") or _WEIGHTS in zips.names(path)


FORMAT = Format(_recognise, open_arrays, is_vital=lambda metadata: "keras" in metadata)
