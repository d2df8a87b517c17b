"""Files that hold a network, and how the network follows the arrays from file to file."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nerv_jax.errors import FormatError, NervError, NervWarning
from nerv_jax.files.paths import PathLike, os_errors
from nerv_jax.formats import orbax, registry
from nerv_jax.formats.arrays import Arrays
from nerv_jax.formats.orbax.structure import Structure

if TYPE_CHECKING:
    from nerv_jax.graph.model import Model

# These hold bare arrays, but a translation model can be told from its ids.
_TRANSLATION_FORMATS = ("npz", "marian")
_TRANSLATION_IDS = {"ff_state_W", "decoder_ff_state_W"}


@dataclass(frozen=True)
class Source:
    """An open file. Its structure, if any, is worked out only for a target that can hold it."""

    path: Path
    format: str
    arrays: Arrays
    structure: Callable[[], Structure | None]


def read(path: Path, name: str) -> "Model":
    """The model in a file of the format `name`."""
    reader = registry.named(name).read_model
    if name in _TRANSLATION_FORMATS:
        reader = _translation().read_model
    if reader is None:
        raise registry.no_network(path)
    with os_errors(path, "read"):
        return reader(path)


def write(path: PathLike, name: str, model: "Model", overwrite: bool) -> None:
    """Write `model` atomically in the format `name`."""
    if name in _TRANSLATION_FORMATS and not _TRANSLATION_IDS.isdisjoint(model.params):
        registry.write_arrays(path, name, Arrays.of(_translation().model_arrays(model)), overwrite)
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
    with registry.open_arrays(found) as arrays:
        yield Source(found, name, arrays, cache(lambda: _structure(found, name, arrays)))


def write_derived(
    path: PathLike,
    format: str | None,
    source: Source,
    arrays: Arrays,
    *,
    same_layout: bool,
    same_values: bool,
    overwrite: bool,
) -> None:
    """Write `arrays`, made from those of `source`, with its network if that can go along."""
    name = registry.name_for_target(path, format)
    writer = registry.named(name)
    structure = source.structure() if writer.write_model else _to_rebuild(path, name, source)
    if structure and not (same_layout and structure.fits(arrays, same_values=same_values)):
        problem = f"the network of {source.path} does not fit the changed parameters"
        if writer.write_arrays is None:
            raise FormatError(f"Cannot write {path}: {problem}. Convert it unchanged.")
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


def _to_rebuild(path: PathLike, name: str, source: Source) -> Structure | None:
    """For a target of bare arrays: a translation model that lacks its file's other members."""
    has_options_file = source.path.with_name(f"{source.path.name}.json").exists()
    structure = source.structure() if source.format == "orbax" or has_options_file else None
    if structure is None or "translation" not in structure.metadata:
        return None
    if not structure.beside_whole_file:
        return structure if name in _TRANSLATION_FORMATS else None
    if structure.metadata["translation"].get("rescaled"):
        if name in _TRANSLATION_FORMATS:
            return structure
        warnings.warn(
            f"{path} gets the weights as stored, but {source.path} scales them when it runs. For "
            "a file that needs no options beside it, use save_model(target, load_model(source)).",
            NervWarning,
            stacklevel=4,
        )
    return None


def _structure(path: Path, name: str, arrays: Arrays) -> Structure | None:
    if name == "orbax":
        return orbax.read_structure(path)
    if name in _TRANSLATION_FORMATS:
        if _TRANSLATION_IDS.isdisjoint(arrays.entries):
            return None
    elif registry.named(name).read_model is None:
        return None
    try:
        model = read(path, name)
    except NervError as error:  # a variant that does not run here, or a lack of its config
        warnings.warn(f"Only the parameters are taken. {error}", NervWarning, stacklevel=2)
        return None
    return Structure.of(model, beside=arrays)


def _translation() -> Any:
    return import_module("nerv_jax.formats.translation")
