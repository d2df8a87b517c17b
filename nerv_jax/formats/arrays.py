"""Arrays that are described first and read later, which is how they pass between formats."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from nerv_jax.errors import FormatError, ParamError, listing

if TYPE_CHECKING:
    from nerv_jax.params.repo import ParamRepo

_BATCH_BYTES = 64 << 20
_MAX_RANK = 64


@dataclass(frozen=True)
class Entry:
    """What is known of an array before it is read. The dtype is in native byte order."""

    shape: tuple[int, ...]
    dtype: np.dtype
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Arrays:
    """`entries` by id, and `read(ids)`, which gives a list of those arrays on the host.

    Arrays that are read match their entries, are in C order, and are never changed afterwards.
    """

    entries: Mapping[str, Entry]
    read: Callable[[Sequence[str]], list[np.ndarray]]

    @classmethod
    def one_by_one(cls, entries: Mapping[str, Entry], read: Callable[[str], Any]) -> "Arrays":
        """For a source that reads one array a call."""
        return cls(entries, lambda ids: [native(read(id)) for id in ids])

    @classmethod
    def of(cls, repo: "ParamRepo") -> "Arrays":
        """The arrays of a repo; those on devices are fetched as they are asked for."""
        entries = {id: _entry_of(id, repo[id], repo.metadata[id]) for id in repo}
        return cls.one_by_one(entries, repo.__getitem__)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())

    def select(self, ids: Iterable[str]) -> "Arrays":
        """Only `ids`, in that order."""
        return Arrays({id: self.entries[id] for id in ids}, self.read)

    def batches(self) -> Iterator[list[str]]:
        """The ids in order, in groups of one large array or of several small ones."""
        batch: list[str] = []
        filled = 0
        for id, entry in self.entries.items():
            if batch and filled + entry.nbytes > _BATCH_BYTES:
                yield batch
                batch, filled = [], 0
            batch.append(id)
            filled += entry.nbytes
        if batch:
            yield batch

    def for_each(self, use: Callable[[str, np.ndarray], object]) -> None:
        """Call `use(id, array)` in order. Unlike a loop, this frees each array before the next."""
        for batch in self.batches():
            arrays = self.read(batch)[::-1]
            for id in batch:
                use(id, arrays.pop())

    def to_repo(self) -> "ParamRepo":
        """Everything, read into a host repo."""
        from nerv_jax.params.repo import adopt  # JAX is slow to import, and few commands need it

        ids = list(self.entries)
        metadata = {id: entry.metadata for id, entry in self.entries.items()}
        return adopt(dict(zip(ids, self.read(ids), strict=True)), metadata)

    def check_held(self, title: str, objection: Callable[[str, Entry], str | None]) -> None:
        """Refuse the entries for which `objection(id, entry)` gives a reason and a repair."""
        refused: dict[str, list[str]] = {}
        for id, entry in self.entries.items():
            if reason := objection(id, entry):
                refused.setdefault(reason, []).append(id)
        if refused:
            reasons = " ".join(f"{listing(ids)}: {reason}" for reason, ids in refused.items())
            raise FormatError(f"{title} cannot hold {reasons}")


def native(value: Any) -> np.ndarray:
    """`value` in C order and native byte order; it is copied only if it must be."""
    array = np.asarray(value)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.asarray(array, dtype, order="C")


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """The memory of a C-order array as uint8 `[nbytes]`, without a copy."""
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def _entry_of(id: str, value: Any, metadata: Mapping[str, Any]) -> Entry:
    if not isinstance(getattr(value, "dtype", None), np.dtype):
        raise ParamError(
            f"The value of {id!r} is no array of numbers ({type(value).__name__}), so it cannot "
            "be saved. Use np.asarray(value), or jax.random.key_data(value) for a random key."
        )
    return Entry(tuple(value.shape), value.dtype, metadata)


def checked_shape(sizes: Any) -> tuple[int, ...]:
    """A shape from a file's header; a `ValueError` if no array can have it."""
    shape = tuple(sizes)
    if len(shape) > _MAX_RANK or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{list(shape[:8])} is no shape")
    if math.prod(filter(None, shape)) >= 1 << 56:  # NumPy refuses these even beside a zero
        raise ValueError(f"the shape {list(shape)} is too large")
    return shape


def to_json(data: Any) -> str:
    """Metadata as ASCII JSON, or a refusal that names the value."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return value.item()
        raise TypeError(f"{value!r:.60} is a {type(value).__name__}")

    try:
        return json.dumps(data, default=plain)
    except (TypeError, ValueError) as error:
        raise FormatError(
            f"metadata must be JSON data, but {error}. Use text, numbers, lists and dicts."
        ) from None
