"""Orbax folders: our own checkpoints, and any pytree that Orbax or Flax saved."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nerv_jax.errors import FormatError
from nerv_jax.files.atomic import recover
from nerv_jax.files.paths import PathLike, existing, os_errors
from nerv_jax.formats.arrays import Arrays
from nerv_jax.formats.orbax import own
from nerv_jax.formats.registry import Format, new_target

if TYPE_CHECKING:
    from nerv_jax.graph.model import Model
    from nerv_jax.params.repo import ParamRepo


def write_repo(
    path: PathLike,
    repo: "ParamRepo",
    *,
    extra: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    model: "Model | None" = None,
) -> None:
    """Write a checkpoint atomically, from any thread of process 0, waiting for no other process.

    `load_params` gives back all of `repo`, and `read_extra` the JSON data `extra`. With `model`,
    whose parameters must be in `repo` under the same ids, `load_model` gives that model.
    """
    with new_target(path, overwrite=overwrite) as draft:
        own.write(draft, Arrays.of(repo), model, extra)


def read_extra(path: PathLike) -> dict[str, Any]:
    """The `extra` data that `write_repo` was given."""
    with os_errors(path, "read"):
        recover(path)
        return own.read_index(existing(path)).get("extra", {})


def _recognise(path: Path, head: bytes) -> bool:
    return (path / own.INDEX).is_file() or (path / "_METADATA").is_file()


def _open_arrays(folder: Path) -> AbstractContextManager[Arrays]:
    return nullcontext(own.open_arrays(folder))


def _read_model(folder: Path) -> "Model":
    from nerv_jax.graph.model import Model
    from nerv_jax.graph.network import Network

    saved = own.read_index(folder).get("model")
    if saved is None:
        raise FormatError(f"{folder} holds parameters but no network. Use load_params.")
    params = own.open_arrays(folder).select(saved["params"]).to_repo()
    return Model(Network.from_dict(saved["network"]), params, saved["metadata"])


FORMAT = Format(
    _recognise,
    _open_arrays,
    own.write,
    _read_model,
    lambda folder, model: own.write(folder, Arrays.of(model.params), model),
)
