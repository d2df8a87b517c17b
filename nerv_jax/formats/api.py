"""Loading, saving and converting, whatever the format."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from nerv_jax.errors import ParamError, UsageError
from nerv_jax.files.atomic import steadily
from nerv_jax.files.paths import PathLike
from nerv_jax.formats import models, registry
from nerv_jax.formats.arrays import Arrays, Entry
from nerv_jax.formats.edits import edited
from nerv_jax.params.ids import Patterns, match_ids

if TYPE_CHECKING:  # JAX is slow to import, and most conversions do without it
    from nerv_jax.model import Model
    from nerv_jax.params.repo import ParamRepo


def load_params(path: PathLike | Iterable[PathLike], ids: Patterns | None = None) -> "ParamRepo":
    """The parameters of a file in any format, or of several files together, on the host.

    `ids` is an id, a glob or a list of them; only those arrays are read. Each must match. An id
    that is loaded from two files is an error.
    """
    paths = list(path) if isinstance(path, Iterable) and not isinstance(path, str) else [path]
    ids = list(ids) if isinstance(ids, Iterator) else ids
    return steadily(paths, lambda: _load_params(paths, ids))


def _load_params(paths: list[PathLike], ids: Patterns | None) -> "ParamRepo":
    from nerv_jax.params.repo import ParamRepo

    with ExitStack() as stack:
        sources = [stack.enter_context(registry.open_arrays(path)) for path in paths]
        if ids is not None:
            known = {id for source in sources for id in source.entries}
            chosen = match_ids(ids, known, " or ".join(map(str, paths)))
            sources = [s.select(id for id in chosen if id in s.entries) for s in sources]
        owners: dict[str, int] = {}
        for number, source in enumerate(sources):
            for id in source.entries:
                if (owner := owners.setdefault(id, number)) != number:
                    raise ParamError(
                        f"Duplicate parameter id {id!r}: it is in {paths[owner]} and in "
                        f"{paths[number]}. Load the files apart, and rename or remove one."
                    )
        return ParamRepo.merge(source.to_repo() for source in sources)


def save_params(
    path: PathLike,
    repo: Mapping[str, Any],
    ids: Patterns | None = None,
    overwrite: bool = False,
    *,
    format: str | None = None,
) -> None:
    """Write `repo`, or its `ids`, so that an interruption leaves what was at `path` whole.

    The format is `format`, else the one that the suffix names, else Orbax. What it cannot hold
    exactly is refused, by id.
    """
    if not isinstance(repo, Mapping):
        raise UsageError(
            f"save_params(path, repo) takes a ParamRepo, not a {type(repo).__name__}. Use "
            "save_model for a model, or tree_to_repo for a pytree."
        )
    arrays = Arrays.of(repo)
    if ids is not None:
        arrays = arrays.select(match_ids(ids, arrays.entries))
    registry.write_arrays(path, registry.name_for_target(path, format), arrays, overwrite)


def load_model(path: PathLike) -> "Model":
    """The network and parameters of a file that holds both.

    These are our checkpoints and run folders, TNet, Kaldi nnet1 and PaddlePaddle v1 models,
    translation models in `.npz` or Marian's `.bin`, and ONNX files that need no options of
    `onnx_model`.
    """
    return steadily([path], lambda: models.read(*registry.identify(path)))


def save_model(
    path: PathLike, model: "Model", format: str | None = None, *, overwrite: bool = False
) -> None:
    """Write a network with its parameters. The format is chosen as by `save_params`."""
    if not hasattr(model, "network"):
        raise UsageError(
            f"save_model(path, model) takes a Model, not a {type(model).__name__}. Use "
            "Model(network, params), or save_params."
        )
    models.write(path, registry.name_for_target(path, format, model.metadata), model, overwrite)


def convert(
    source: PathLike,
    target: PathLike,
    format: str | None = None,
    *,
    select: Patterns | None = None,
    exclude: Patterns | None = None,
    rename: Mapping[str, str] | None = None,
    transpose: Patterns | None = None,
    dtype: Any = None,
    arrays_only: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> None:
    """Write what `source` holds in another format, an array at a time.

    `select`, `exclude` and `transpose` take ids or globs. `rename` maps old ids to new, with an
    optional `*` on each side (`{"encoder_*": "enc/*"}`). All four name ids as they are in
    `source`. `dtype` casts the floating-point arrays. The network goes along if the target can
    hold it and the options leave its parameters as it needs them. What else would be lost is an
    error, unless `arrays_only` asks for no network and no metadata.
    """
    with models.open_source(source) as opened:
        arrays, moved = edited(
            opened.arrays,
            str(source),
            select=select,
            exclude=exclude,
            rename=rename,
            transpose=transpose,
            dtype=dtype,
        )
        with arrays.with_progress("convert", progress) as watched:
            if arrays_only:
                bare = {id: Entry(own.shape, own.dtype) for id, own in watched.entries.items()}
                name = registry.name_for_target(target, format)
                registry.write_arrays(target, name, Arrays(bare, watched.read), overwrite)
                return
            models.write_derived(
                target,
                format,
                opened,
                watched,
                moved=moved,
                same_values=dtype is None,
                overwrite=overwrite,
            )
