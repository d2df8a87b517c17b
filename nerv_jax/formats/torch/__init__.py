"""PyTorch `.pt` files, read without PyTorch: zip archives, and the layout used before 1.6.

The keys of nested dicts and lists are joined with `/`.
"""

import io
import mmap
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from nerv_jax.errors import FormatError
from nerv_jax.formats import zips
from nerv_jax.formats.arrays import Arrays, Entry, raw_bytes
from nerv_jax.formats.headers import (
    MAX_DEPTH,
    read_array,
    read_exactly,
    reading,
    size_of,
    unique_ids,
    warn_skipped,
)
from nerv_jax.formats.registry import Format
from nerv_jax.formats.torch import opcodes
from nerv_jax.formats.torch.opcodes import Tensor

_LEGACY_SIGN = bytes.fromhex("8a0a6cfc9c46")
_MAX_EXPANDED = 64 << 20  # bytes by which views may exceed the storages they repeat, in all
_MAX_ID_BYTES = 64 << 20


class _Layout(NamedTuple):
    tree: Any
    pickle_bytes: int
    spans: dict[str, tuple[int, int]]  # the offset and length in bytes of each storage
    is_big_endian: bool


@contextmanager
def _open_arrays(path: Path) -> Iterator[Arrays]:
    with path.open("rb") as file:
        try:
            with reading(path, *zips.ERRORS, LookupError, TypeError, AttributeError):
                is_zip = file.read(4) in zips.SIGNS
                layout = _zip_layout(file) if is_zip else _legacy_layout(file)
                leaves = list(_leaves(layout))
                opcodes.check_skippable([leaf for _, leaf in leaves])
                tensors = unique_ids(path, (x for x in leaves if isinstance(x[1], Tensor)))
                _check_views(tensors, layout)
        except opcodes.NotPlainData as error:
            raise FormatError(
                f"{path} holds more than tensors and plain containers ({error}), and code from a "
                "file is never run. In PyTorch, save the weights alone: "
                "torch.save(model.state_dict(), path)."
            ) from None
        warn_skipped(path, _skipped(leaves, tensors), "not plain tensors")
        entries = {id: tensor.entry for id, tensor in tensors.items()}
        unread = [id for id, leaf in leaves if opcodes.is_other_array(leaf)]
        yield Arrays.one_by_one(entries, lambda id: _read(file, layout, tensors[id]), unread)


def _zip_layout(file: IO[bytes]) -> _Layout:
    archive = zips.open_zip(file)
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "constants.pkl" in members:
        raise opcodes.NotPlainData("a TorchScript program")
    spans = {}
    for name, info in members.items():
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name!r} is compressed, which PyTorch never does")
        if name.startswith("data/"):
            spans[name.removeprefix("data/")] = zips.data_offset(file, info), info.file_size

    def content(name: str) -> bytes:
        if members[name].CRC:  # PyTorch can be told to write none
            return archive.read(members[name])
        file.seek(zips.data_offset(file, members[name]))
        return file.read(members[name].file_size)

    pickled = content("data.pkl")
    is_big_endian = "byteorder" in members and content("byteorder") == b"big"
    return _Layout(opcodes.load(io.BytesIO(pickled))[0], len(pickled), spans, is_big_endian)


def _legacy_layout(file: IO[bytes]) -> _Layout:
    """Five pickles, then each storage as a count of elements and little-endian data."""
    # A map, unlike a file, allocates no more than it holds when a length is too large.
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
        *_, (tree, storages), (keys, _) = [opcodes.load(stream) for _ in range(5)]
        pickle_bytes = stream.tell()
    file.seek(pickle_bytes)
    by_key = {storage.key: storage for storage in storages}
    spans = {}
    for key in keys:
        if not isinstance(key, str) or key not in by_key:
            raise ValueError("it lists a storage that no tensor uses")
        count = int.from_bytes(read_exactly(file, 8, "the size of a storage"), "little")
        length = by_key[key].nbytes
        if count * by_key[key].dtype.itemsize != length or file.tell() + length > size_of(file):
            raise ValueError(f"the storage {key!r} does not have its {length} bytes")
        spans[key] = file.tell(), length
        file.seek(length, 1)
    return _Layout(tree, pickle_bytes, spans, is_big_endian=False)


def _leaves(layout: _Layout) -> Iterator[tuple[str, Any]]:
    # A pickle can name one container many times over, so that a few bytes unfold without end.
    visits, id_bytes = 10 * layout.pickle_bytes, _MAX_ID_BYTES
    pending: list[tuple[str, int, Any]] = [("", 0, layout.tree)]
    while pending:
        id, depth, value = pending.pop()
        if not isinstance(value, dict | list | tuple):
            yield id if depth else "tensor", value
            continue
        children = []
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            children.append((f"{id}/{key}" if depth else str(key), depth + 1, child))
            visits, id_bytes = visits - 1, id_bytes - len(children[-1][0])
            if depth >= MAX_DEPTH or min(visits, id_bytes) < 0:
                raise ValueError("its containers nest too deep, or hold one another")
        pending += reversed(children)


def _skipped(leaves: list[tuple[str, Any]], tensors: dict[str, Tensor]) -> list[str]:
    """What is no tensor, with one name for a whole container that holds none."""

    def ancestry(id: str) -> Iterator[str]:
        return accumulate(id.split("/", MAX_DEPTH), lambda outer, key: f"{outer}/{key}")

    kept = {outer for id in tensors for outer in ancestry(id)}
    others = (id for id, leaf in leaves if not isinstance(leaf, Tensor))
    return list(
        dict.fromkeys(next((x for x in ancestry(id) if x not in kept), id) for id in others)
    )


def _reach(tensor: Tensor) -> int:
    """How many elements of the storage lie between the view's first and last, both included."""
    steps = zip(tensor.entry.shape, tensor.strides, strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _check_views(tensors: dict[str, Tensor], layout: _Layout) -> None:
    repeated = 0
    for id, tensor in tensors.items():
        if not tensor.entry.size:
            continue
        if tensor.storage.key not in layout.spans:
            raise ValueError(f"the storage of {id!r} is missing")
        length = layout.spans[tensor.storage.key][1]
        if (tensor.offset + _reach(tensor)) * tensor.entry.dtype.itemsize > length:
            raise ValueError(f"{id!r}, a {tensor.entry}, lies outside its {length} bytes")
        repeated += max(0, tensor.entry.nbytes - length)
        if repeated > _MAX_EXPANDED:
            raise ValueError(f"{id!r} claims to be {tensor.entry} and has {length} bytes")


def _read(file: IO[bytes], layout: _Layout, tensor: Tensor) -> np.ndarray:
    shape, dtype = tensor.entry.shape, tensor.entry.dtype
    if not tensor.entry.size:
        return np.empty(shape, dtype)
    start = layout.spans[tensor.storage.key][0] + tensor.offset * dtype.itemsize
    flat = read_array(file, start, Entry((_reach(tensor),), dtype))
    if layout.is_big_endian:
        flat.byteswap(inplace=True)
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    view = np.ndarray(shape, dtype, raw_bytes(flat).data, strides=strides)
    return flat.reshape(shape) if view.flags.c_contiguous else view.copy()


def _recognise(path: Path, head: bytes) -> bool:
    if not head.startswith(zips.SIGNS):
        return head[:1] == b"\x80" and _LEGACY_SIGN in head[2:17]
    first = head[30:][: int.from_bytes(head[26:28], "little")].decode("latin-1")
    return first.endswith("/data.pkl") or any(n.endswith("/data.pkl") for n in zips.names(path))


FORMAT = Format(_recognise, _open_arrays)
