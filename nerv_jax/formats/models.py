"""Files that hold a network, and how the network follows the arrays from file to file."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from nerv_jax import late_names
from nerv_jax.errors import FormatError, NervError, NervWarning, listing
from nerv_jax.files.paths import PathLike, os_errors
from nerv_jax.formats import orbax, registry
from nerv_jax.formats.arrays import Arrays
from nerv_jax.formats.orbax.structure import Structure

if TYPE_CHECKING:
    from nerv_jax.model import Model
    from nerv_jax.params.repo import ParamRepo

_ARRAYS_ONLY = "convert with arrays_only=True (--arrays-only)"


class _UnreadNetwork(FormatError):
    """The file has a network, but it does not run here."""


@dataclass(frozen=True)
class Source:
    """An open file. Its structure, if any, is worked out only for a target that can hold it."""

    path: Path
    format: str
    arrays: Arrays
    structure: Callable[[], Structure | None]


@dataclass(frozen=True)
class Family:
    """Models that formats of bare arrays can hold, as their network follows from their ids.

    Attributes:
        signs: ids that only these models have.
        records: ids of what is stored beside the weights, and changes as they train.
        pickles: ids of what their trainers pickle, which no model needs.
        model_arrays: what to store of a model.
        to_rebuild: for a target of bare arrays and its format, the source's structure if a copy
            of its arrays would not be the same model.
    """

    formats: tuple[str, ...]
    signs: frozenset[str]
    records: frozenset[str]
    pickles: frozenset[str]
    read_model: Callable[[Path], "Model"]
    model_arrays: Callable[["Model"], "ParamRepo"]
    to_rebuild: Callable[[PathLike, str, Source], Structure | None]


def families() -> list[Family]:
    """Those of all toolkits."""
    return [late_names.load(target) for target in late_names.FAMILIES]


def read(path: Path, name: str) -> "Model":
    """The model in a file of the format `name`."""
    reader = registry.named(name).read_model
    reader = reader or next((f.read_model for f in families() if name in f.formats), None)
    if reader is None:
        raise registry.no_network(path)
    with os_errors(path, "read"):
        return reader(path)


def write(path: PathLike, name: str, model: "Model", overwrite: bool) -> None:
    """Write `model` atomically in the format `name`."""
    if family := _family_of(name, model.params):
        registry.write_arrays(path, name, Arrays.of(family.model_arrays(model)), overwrite)
        return
    writer = registry.named(name).write_model
    if writer is None:
        raise FormatError(
            f"Cannot write {path}: a network cannot be saved in the format {name!r}. Write an "
            "Orbax folder (a path without a suffix), or use save_params(path, model.params)."
        )
    with registry.new_target(path, overwrite=overwrite) as draft:
        writer(draft, model)


@contextmanager
def open_source(path: PathLike) -> Iterator[Source]:
    """A file in any format, as the start of a conversion or an average."""
    found, name = registry.identify(path)
    if registry.named(name).open_arrays is None:
        model = read(found, name)
        yield Source(found, name, Arrays.of(model.params), lambda: Structure.of(model))
        return
    if name == "orbax":
        with os_errors(found, "read"):
            stored = orbax.open_checkpoint(found)
        yield Source(found, name, registry.guarded(stored.arrays, found), lambda: stored.structure)
        return
    with registry.open_arrays(found) as arrays:
        structure = cache(lambda: _structure(found, name, arrays))
        yield Source(found, name, weights_of(arrays), structure)


def weights_of(arrays: Arrays) -> Arrays:
    """A family's model is whole without what its trainer pickled beside the weights."""
    is_model = any(not family.signs.isdisjoint(arrays.entries) for family in families())
    spare = {id for family in families() for id in family.pickles}
    unread = tuple(id for id in arrays.unread if not is_model and id not in spare)
    return replace(arrays, unread=unread)


def write_derived(
    path: PathLike,
    format: str | None,
    source: Source,
    arrays: Arrays,
    *,
    moved: Set[str] = frozenset(),
    same_values: bool,
    overwrite: bool,
) -> None:
    """Write `arrays`, made from those of `source`, with its network if that can go along.

    `moved` are the source's ids that were renamed or transposed.
    """
    name = registry.name_for_target(path, format)
    writer = registry.named(name)
    is_whole = not moved and arrays.entries.keys() == source.arrays.entries.keys()
    _check_keeps_metadata(path, name, arrays)
    try:
        structure = source.structure() if writer.write_model else _to_rebuild(path, name, source)
    except _UnreadNetwork as error:
        if writer.write_model and is_whole:
            raise FormatError(
                f"Cannot write {path} with the network: {error} To do without it, write .npz or "
                f".safetensors, or {_ARRAYS_ONLY}."
            ) from None
        structure = None
    unmoved = arrays.select(id for id in arrays.entries if id not in moved)
    if structure and not structure.fits(unmoved, same_values=same_values and not moved):
        problem = f"the network of {source.path} does not fit the changed parameters"
        if writer.write_arrays is None:
            raise FormatError(f"Cannot write {path}: {problem}. Convert it unchanged.")
        if is_whole:
            raise FormatError(
                f"Cannot write {path}: {problem}. Write .npz or .safetensors, or {_ARRAYS_ONLY}."
            )
        warnings.warn(f"{path} gets no network: {problem}.", NervWarning, stacklevel=3)
        structure = None
    if structure is None:
        registry.write_arrays(path, name, arrays, overwrite)
    elif name == "orbax":
        with registry.new_target(path, overwrite=overwrite) as draft:
            orbax.write_structured(draft, arrays, structure)
    else:
        name = registry.name_for_target(path, format, structure.metadata)
        write(path, name, structure.model(arrays), overwrite)


def _check_keeps_metadata(path: PathLike, name: str, arrays: Arrays) -> None:
    if registry.named(name).holds_any_metadata:
        return
    others = [registry.named(other) for other in late_names.FORMATS if other != name]
    entries = arrays.entries.items()
    needed = [id for id, entry in entries if any(own.is_vital(entry.metadata) for own in others)]
    if needed:
        raise FormatError(
            f"Cannot write {path}: the format {name!r} has no place for the metadata of "
            f"{listing(needed)}. Write .safetensors, .npz or Orbax, or {_ARRAYS_ONLY}."
        )


def _to_rebuild(path: PathLike, name: str, source: Source) -> Structure | None:
    for family in families():
        if structure := family.to_rebuild(path, name, source):
            return structure
    return None


def _structure(path: Path, name: str, arrays: Arrays) -> Structure | None:
    if registry.named(name).read_model is None and not _family_of(name, arrays.entries):
        return None
    try:
        model = read(path, name)
    except registry.NetworkElsewhere:
        return None
    except NervError as error:  # a variant that does not run here
        raise _UnreadNetwork(str(error)) from None
    return Structure.of(model, beside=arrays)


def _family_of(name: str, ids: Iterable[str]) -> Family | None:
    return next((f for f in families() if name in f.formats and not f.signs.isdisjoint(ids)), None)
