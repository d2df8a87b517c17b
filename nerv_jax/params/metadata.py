"""A repo's metadata, and how it rides along in a pytree's structure."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from nerv_jax.errors import MissingKeyError, nearest

Metadata = Mapping[str, Mapping[str, Any]]
_CLOCK = itertools.count(1)


class _Lineage:
    """Shared by a repo and those made from it."""

    confused_at = 0  # when JAX last took one of them for a repo with other metadata
    read_at = 0  # when a function that JAX was tracing last read the metadata of one


class Notes(Metadata):
    """Metadata by id. Lookups give copies, so nothing outside can change it."""

    def __init__(self, ids: Iterable[str], entries: Metadata, *parents: Metadata) -> None:
        self._entries = {id: entries.get(id, {}) for id in ids}
        inherited = [own.lineages for own in (entries, *parents) if isinstance(own, Notes)]
        self.lineages: set[_Lineage] = set().union(*inherited) or {_Lineage()}

    def mark_read(self) -> None:
        """What is being traced depends on these, so it must not be reused for others."""
        for lineage in self.lineages:
            lineage.read_at = next(_CLOCK)

    def differ(self, other: "Notes") -> bool:
        return self is not other and self._entries != other._entries

    def __getitem__(self, id: str) -> Mapping[str, Any]:
        if id not in self._entries:
            raise MissingKeyError(f"No parameter {id!r}.{nearest(id, self._entries)}")
        return copy.deepcopy(self._entries[id])

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(self._entries)


class Structure:
    """A repo's tree structure: the ids decide equality, and the metadata only rides along.

    So `jit` reuses one trace for repos whose metadata differs, and with it the structure of its
    results. That shows here as a comparison, which voids the metadata of older structures.
    A structure whose trace read the metadata does compare it, so that `jit` traces again.
    """

    def __init__(self, ids: tuple[str, ...], notes: Notes) -> None:
        self.ids, self.notes = ids, notes
        self._made_at = self._valid_at = next(_CLOCK)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure) or self.ids != other.ids:
            return False
        if self.notes.differ(other.notes):
            if self._was_read() or other._was_read():
                return False
            now = next(_CLOCK)
            for structure in (self, other):  # these two stay true, as `jax.tree.map` needs
                structure._valid_at = now
                for lineage in structure.notes.lineages:
                    lineage.confused_at = now
        return True

    def _was_read(self) -> bool:
        return any(own.read_at > self._made_at for own in self.notes.lineages)

    def notes_for(self, leaves: Iterable[Any]) -> Notes:
        is_void = any(own.confused_at > self._valid_at for own in self.notes.lineages)
        if is_void and not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return Notes(self.ids, {})
        return self.notes

    def __hash__(self) -> int:
        return hash(self.ids)

    def __repr__(self) -> str:
        return repr(self.ids)
