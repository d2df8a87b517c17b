"""`ParamRepo`: an immutable mapping from id to array, and a pytree."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from nerv_jax.errors import MissingKeyError, ParamError, listing, nearest
from nerv_jax.params.ids import Patterns, match_ids
from nerv_jax.params.metadata import Metadata, Notes, Structure
from nerv_jax.params.picture import repo_html
from nerv_jax.params.placement import Placement, Target, frozen, host_copy, move, placement_of


@jax.tree_util.register_pytree_with_keys_class
class ParamRepo(Mapping[str, Any]):
    """An immutable mapping from id to array, all on the host or all on devices.

    Ids are free text and iterate sorted. NumPy arrays are copied and become read-only. Every
    change returns a new repo. `metadata` maps an id to what a file format says about it.

    >>> repo = ParamRepo({"affine.weight": np.ones((3, 2), np.float32)})
    >>> list(repo.add("affine.bias", np.zeros(2, np.float32)))
    ['affine.bias', 'affine.weight']
    """

    __slots__ = ("_notes", "_values")
    _notes: Notes
    _values: dict[str, Any]

    def __init__(
        self,
        values: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        metadata: Metadata | None = None,
    ) -> None:
        if metadata is None and isinstance(values, ParamRepo):
            metadata = values._notes
        pairs = values.items() if isinstance(values, Mapping) else values
        self._values = dict(sorted(_unique((id, _own(id, value)) for id, value in pairs).items()))
        _common_placement(self._values)
        self._require(metadata or {})
        self._notes = Notes(self, copy.deepcopy(metadata or {}), metadata or {})

    @classmethod
    def _of(cls, values: Mapping[str, Any], metadata: Metadata, *parents: Metadata) -> "ParamRepo":
        repo = object.__new__(cls)
        repo._values = {id: values[id] for id in sorted(values)}
        repo._notes = Notes(repo._values, metadata, *parents)
        return repo

    def __getitem__(self, id: str) -> Any:
        if id not in self._values:
            raise MissingKeyError(f"No parameter {id!r}.{nearest(id, self._values)}")
        return self._values[id]

    def __contains__(self, id: object) -> bool:
        return id in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __eq__(self, other: object) -> bool:
        """Equal ids, shapes, dtypes and values (NaN equals NaN), wherever they are placed."""
        if not isinstance(other, ParamRepo):
            return NotImplemented
        return list(self) == list(other) and all(_same(self[id], other[id]) for id in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._values, dict(self._notes))

    def __repr__(self) -> str:
        rows = [f"  {id!r}: {_describe(value)},\n" for id, value in self._values.items()]
        return "ParamRepo({\n" + "".join(rows) + "})" if rows else "ParamRepo({})"

    def _repr_html_(self) -> str:
        return repo_html(self)

    @property
    def metadata(self) -> Metadata:
        """Id to a JSON-like mapping, empty if nothing is known. Not part of tree equality."""
        if any(isinstance(value, jax.core.Tracer) for value in self._values.values()):
            self._notes.mark_read()
        return self._notes

    @property
    def placement(self) -> Placement | None:
        """`HOST` or `DEVICE`, read from the leaves; None if there are no arrays."""
        return _common_placement(self._values)

    def has(self, id: str) -> bool:
        """The same as `id in repo`."""
        return id in self._values

    def add(self, id: str, value: Any, metadata: Mapping[str, Any] | None = None) -> "ParamRepo":
        """With one more parameter. An id that is already there is an error."""
        return ParamRepo.merge([self, ParamRepo({id: value}, {id: metadata or {}})])

    def remove(self, ids: Patterns) -> "ParamRepo":
        """Without the parameters that an id, a glob or a list of them names."""
        gone = set(match_ids(ids, self._values))
        return self._of({id: self[id] for id in self if id not in gone}, self._notes)

    def select(self, ids: Patterns) -> "ParamRepo":
        """Only the parameters that an id, a glob or a list of them names."""
        return self._of({id: self[id] for id in match_ids(ids, self._values)}, self._notes)

    def replace(self, values: Mapping[str, Any]) -> "ParamRepo":
        """With new values for ids that exist; their metadata stays."""
        self._require(values)
        changed = self._values | {id: _own(id, value) for id, value in values.items()}
        _common_placement(changed)
        return self._of(changed, self._notes)

    def rename(self, mapping: Mapping[str, str]) -> "ParamRepo":
        """With each id in `mapping` renamed, all at once; metadata follows."""
        self._require(mapping)
        old_ids = _unique((mapping.get(id, id), id) for id in self)
        return self._of(
            {new: self[old] for new, old in old_ids.items()},
            {new: self._notes[old] for new, old in old_ids.items()},
            self._notes,
        )

    def with_metadata(self, metadata: Metadata) -> "ParamRepo":
        """With the metadata of the given ids replaced."""
        self._require(metadata)
        changed = {id: copy.deepcopy(dict(entry)) for id, entry in metadata.items()}
        return self._of(self._values, dict(self._notes) | changed, self._notes)

    def map(self, function: Callable[[str, Any], Any]) -> "ParamRepo":
        """`function(id, value)` for each value. Any result is allowed: masks, labels, arrays."""
        results = {id: function(id, value) for id, value in self._values.items()}
        return _restore(results, self._notes)

    def to(self, target: Target) -> "ParamRepo":
        """A copy on `HOST`, on `DEVICE`, or on a JAX device or sharding.

        A 64-bit value that JAX must narrow gives a warning, or an error if it does not fit.
        """
        return self._of({id: move(id, self[id], target) for id in self}, self._notes)

    @staticmethod
    def merge(repos: Iterable["ParamRepo"]) -> "ParamRepo":
        """One repo from several. An id in two of them is an error."""
        parts = [repo if isinstance(repo, ParamRepo) else ParamRepo(repo) for repo in repos]
        values = _unique(pair for part in parts for pair in part.items())
        _common_placement(values)
        metadata = {id: part._notes[id] for part in parts for id in part}
        return ParamRepo._of(values, metadata, *(part._notes for part in parts))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Structure]:
        leaves = [(jax.tree_util.DictKey(id), value) for id, value in self._values.items()]
        return leaves, Structure(tuple(self._values), self._notes)

    @classmethod
    def tree_unflatten(cls, structure: Structure, leaves: Iterable[Any]) -> "ParamRepo":
        # No checks: JAX and Optax put placeholders, masks and scalars here.
        repo = object.__new__(cls)
        repo._values = dict(zip(structure.ids, leaves, strict=True))
        repo._notes = structure.notes_for(repo._values.values())
        return repo

    def _require(self, ids: Iterable[str]) -> None:
        for id in ids:
            self[id]


def _stored_structure(data: bytes) -> Structure:
    ids = tuple(json.loads(data))
    return Structure(ids, Notes(ids, {}))


jax.export.register_pytree_node_serialization(
    ParamRepo,
    serialized_name="nerv_jax.ParamRepo",
    serialize_auxdata=lambda structure: json.dumps(structure.ids).encode(),
    deserialize_auxdata=_stored_structure,
)


def adopt(arrays: Mapping[str, np.ndarray], metadata: Metadata | None = None) -> ParamRepo:
    """A host repo that takes over `arrays` without copying: for readers that just made them."""
    values = {id: frozen(a) if a.dtype.isnative else host_copy(a) for id, a in arrays.items()}
    return ParamRepo._of(values, metadata or {})


def _restore(values: Mapping[str, Any], metadata: Metadata) -> ParamRepo:
    owned = {id: host_copy(v) if isinstance(v, np.ndarray) else v for id, v in values.items()}
    return ParamRepo._of(owned, metadata)


def _own(id: str, value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return host_copy(value)
    kind = "array of objects" if isinstance(value, np.ndarray) else type(value).__name__
    raise ParamError(
        f"The value of {id!r} is no array of numbers ({kind}). Give a NumPy or JAX array, "
        "such as np.asarray(value, np.float32)."
    )


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    repeated = []
    for id, value in pairs:
        if not isinstance(id, str):
            raise ParamError(f"The id {id!r} is no string. Use str(id).")
        if id in values:
            repeated.append(id)
        values[id] = value
    if repeated:
        raise ParamError(
            f"Duplicate parameter id {listing(repeated)}. Rename or remove one, or use replace()."
        )
    return values


def _common_placement(values: Mapping[str, Any]) -> Placement | None:
    example = {placement_of(value): id for id, value in values.items()}
    example.pop(None, None)
    if len(example) > 1:
        raise ParamError(
            f"{example[Placement.HOST]!r} is on the host and {example[Placement.DEVICE]!r} is on "
            "a device. Move one side first, with .to(HOST) or .to(DEVICE)."
        )
    return next(iter(example), None)


def _same(first: Any, second: Any) -> bool:
    a, b = np.asarray(first), np.asarray(second)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return bool(np.all((a == b) | ((a != a) & (b != b))))


def _describe(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    return repr(value)
