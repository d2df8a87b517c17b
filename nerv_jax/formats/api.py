"""Loading, saving and converting, whatever the format."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from importlib import import_module
from typing import TYPE_CHECKING, Any

from nerv_jax.errors import FormatError
from nerv_jax.files.paths import PathLike, os_errors
from nerv_jax.formats import registry
from nerv_jax.formats.arrays import Arrays
from nerv_jax.params.ids import Patterns, match_ids
from nerv_jax.params.repo import ParamRepo

if TYPE_CHECKING:
    from nerv_jax.graph.model import Model

_TRANSLATION_FORMATS = ("npz", "marian")


def load_params(path: PathLike | Iterable[PathLike], ids: Patterns | None = None) -> ParamRepo:
    """The parameters of one or several files, on the host."""
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    with ExitStack() as stack:
        sources = [stack.enter_context(registry.open_arrays(path)) for path in paths]
        if ids is not None:
            known = {id for source in sources for id in source.entries}
            chosen = match_ids(ids, known, " or ".join(map(str, paths)))
            sources = [s.select(id for id in chosen if id in s.entries) for s in sources]
        return ParamRepo.merge(source.to_repo() for source in sources)


def save_params(
    path: PathLike,
    repo: Mapping[str, Any],
    ids: Patterns | None = None,
    overwrite: bool = False,
    *,
    format: str | None = None,
) -> None:
    """Write parameters atomically."""
    repo = repo if isinstance(repo, ParamRepo) else ParamRepo(repo)
    name = registry.name_for_target(path, format, {})
    write = registry.named(name).write_arrays
    if write is None:
        raise FormatError(f"{path}: bare parameters cannot be written as {name}. Use save_model.")
    with registry.new_target(path, overwrite=overwrite) as draft:
        write(draft, Arrays.of(repo if ids is None else repo.select(ids)))


def load_model(path: PathLike) -> "Model":
    """The network and parameters of a file that holds both."""
    found, name = registry.identify(path)
    read = registry.named(name).read_model
    if name in _TRANSLATION_FORMATS:
        read = import_module("nerv_jax.formats.translation").read_model
    if read is None:
        raise FormatError(f"{found} holds parameters but no network. Use load_params.")
    with os_errors(found, "read"):
        return read(found)


def save_model(
    path: PathLike, model: "Model", format: str | None = None, *, overwrite: bool = False
) -> None:
    """Write a model atomically."""
    name = registry.name_for_target(path, format, model.metadata)
    if name in _TRANSLATION_FORMATS and "translation" in model.metadata:
        arrays = import_module("nerv_jax.formats.translation").model_arrays(model)
        save_params(path, arrays, overwrite=overwrite, format=name)
        return
    write = registry.named(name).write_model
    if write is None:
        raise FormatError(f"{path}: the {name} format holds no network. Use save_params.")
    with registry.new_target(path, overwrite=overwrite) as draft:
        write(draft, model)


def convert(
    source: PathLike, target: PathLike, format: str | None = None, *, overwrite: bool = False
) -> None:
    """Write the content of `source` in another format."""
    reader = registry.named(registry.identify(source)[1])
    writer = registry.named(registry.name_for_target(target, format, {}))
    if reader.read_model and writer.write_model:
        save_model(target, load_model(source), format, overwrite=overwrite)
    else:
        save_params(target, load_params(source), overwrite=overwrite, format=format)
