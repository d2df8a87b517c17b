"""Arrays that are described first and read later, which is how they pass between formats."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from nerv_jax.errors import FormatError, ParamError, listing
from nerv_jax.progress import progress_bar

if TYPE_CHECKING:
    from nerv_jax.params.repo import ParamRepo

_BATCH_BYTES = 64 << 20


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
    `unread` names the file's arrays of a kind that cannot be read, such as sparse tensors.
    """

    entries: Mapping[str, Entry]
    read: Callable[[Sequence[str]], list[np.ndarray]]
    unread: tuple[str, ...] = ()

    @classmethod
    def one_by_one(
        cls, entries: Mapping[str, Entry], read: Callable[[str], Any], unread: Iterable[str] = ()
    ) -> "Arrays":
        """For a source that reads one array a call."""
        return cls(entries, lambda ids: [native(read(id)) for id in ids], tuple(unread))

    @classmethod
    def of(cls, repo: Mapping[str, Any]) -> "Arrays":
        """The arrays of a repo or a dict; those on devices are fetched as they are asked for."""
        metadata = getattr(repo, "metadata", {})
        entries = {id: _entry_of(id, repo[id], metadata.get(id, {})) for id in repo}
        return cls.one_by_one(entries, repo.__getitem__)

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())

    def select(self, ids: Iterable[str]) -> "Arrays":
        """Only `ids`, in that order."""
        return Arrays({id: self.entries[id] for id in ids}, self.read)

    def renamed(self, old_ids: Mapping[str, str]) -> "Arrays":
        """Only the arrays in `old_ids`, which maps each new id to the present one."""
        entries = {new: self.entries[old] for new, old in old_ids.items()}
        return Arrays(entries, lambda ids: self.read([old_ids[id] for id in ids]))

    def joined(self, other: "Arrays") -> "Arrays":
        """These and those of `other`, whose ids differ."""

        def read(ids: Sequence[str]) -> list[np.ndarray]:
            mine = iter(self.read([id for id in ids if id in self.entries]))
            theirs = iter(other.read([id for id in ids if id not in self.entries]))
            return [next(mine if id in self.entries else theirs) for id in ids]

        return Arrays({**self.entries, **other.entries}, read)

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

    @contextmanager
    def with_progress(self, description: str, show: bool) -> Iterator["Arrays"]:
        """The same arrays; if reading them takes over a second, a bar on stderr follows it."""

        def read(ids: Sequence[str]) -> list[np.ndarray]:
            arrays = self.read(ids)
            bar.update(sum(array.nbytes for array in arrays))
            return arrays

        with progress_bar(description, self.nbytes, unit="B", show=show, delay=1.0) as bar:
            yield Arrays(self.entries, read)

    def to_repo(self) -> "ParamRepo":
        """Everything, read into a host repo."""
        from nerv_jax.params.repo import adopt  # JAX is slow to import, and few commands need it

        ids = list(self.entries)
        metadata = {id: entry.metadata for id, entry in self.entries.items()}
        return adopt(dict(zip(ids, self.read(ids), strict=True)), metadata)

    def check_readable(self, where: str, repair: str, among: Container[str] | None = None) -> None:
        """Refuse work that would pass over unread arrays: any, or those `among` the given ids."""
        if lost := [id for id in self.unread if among is None or id in among]:
            raise FormatError(
                f"{where} holds {listing(lost)} in a form that is not read here (sparse, "
                f"quantised, pickled or kept elsewhere). Save them as plain arrays, or {repair}."
            )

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
    return np.asarray(array, native_dtype(array.dtype), order="C")


def native_dtype(dtype: np.dtype) -> np.dtype:
    """`dtype` in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """The memory of a C-order array as uint8 `[nbytes]`, without a copy."""
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def _entry_of(id: str, value: Any, metadata: Mapping[str, Any]) -> Entry:
    if not isinstance(id, str):
        raise ParamError(f"The id {id!r} is no string. Use str(id).")
    if isinstance(value, Mapping):
        raise ParamError(f"The value of {id!r} is a mapping. Flatten it with tree_to_repo(tree).")
    if not isinstance(getattr(value, "dtype", None), np.dtype) or value.dtype.hasobject:
        raise ParamError(
            f"The value of {id!r} is no array of numbers ({type(value).__name__}), so it cannot "
            "be saved. Use np.asarray(value), or jax.random.key_data(value) for a random key."
        )
    if not (getattr(value, "is_fully_addressable", True) or value.is_fully_replicated):
        raise ParamError(
            f"{id!r} is sharded over several processes. Gather it first, with "
            "jax.experimental.multihost_utils.process_allgather."
        )
    return Entry(tuple(value.shape), native_dtype(value.dtype), metadata)
