"""Orbax folders: our own checkpoints, and any pytree that Orbax or Flax saved."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nerv_jax.errors import FormatError
from nerv_jax.files.atomic import recover
from nerv_jax.files.paths import PathLike, existing, os_errors
from nerv_jax.formats.arrays import Arrays
from nerv_jax.formats.headers import reading
from nerv_jax.formats.orbax import own, stock
from nerv_jax.formats.orbax.structure import Structure
from nerv_jax.formats.registry import Format, new_target, no_network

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
        if model is None:
            own.write(draft, Arrays.of(repo), {"extra": extra or {}})
        elif absent := [id for id in model.params if id not in repo]:
            raise FormatError(f"the repo lacks the model's {absent[0]!r}. Merge its parameters in.")
        else:
            write_structured(draft, Arrays.of(repo), Structure.of(model), extra)


def read_extra(path: PathLike) -> dict[str, Any]:
    """The `extra` data that `write_repo` was given."""
    with os_errors(path, "read"):
        recover(path)
        return own.read_index(existing(path)).get("extra", {})


def read_structure(folder: Path) -> Structure | None:
    """What a checkpoint keeps of its model, if it holds one."""
    root = _own_root(folder)
    saved = own.read_index(root).get("model") if root else None
    if root is None or saved is None:
        return None
    with reading(folder, KeyError, TypeError, AttributeError, place=own.INDEX):
        stored = own.open_arrays(root)
        return Structure(
            dict(saved["network"]),
            dict(saved["metadata"]),
            list(stored.select(saved["params"]).entries),
            stored.renamed(saved.get("private", {})),
            saved.get("beside_whole_file", False),
        )


def write_structured(
    folder: Path, arrays: Arrays, structure: Structure, extra: Mapping[str, Any] | None = None
) -> None:
    """Write a model at the new path `folder`, holding only a few of its arrays at a time."""
    prefix = "_model/"
    while any(id.startswith(prefix) for id in arrays.entries):
        prefix = "_" + prefix
    private = {id: prefix + id for id in structure.private.entries}
    saved = {
        "network": structure.network,
        "metadata": structure.metadata,
        "params": structure.shared,
        "private": private,
        "beside_whole_file": structure.beside_whole_file,
    }
    arrays = arrays.joined(structure.private.renamed({key: id for id, key in private.items()}))
    own.write(folder, arrays, {"model": saved, "extra": extra or {}})


def _own_root(folder: Path) -> Path | None:
    """The folder of the index, if the checkpoint is or was ours."""
    root = stock.trees(folder).get("", folder)
    step = root / stock.STEP_FILE
    is_marked = step.is_file() and f'"index": "{own.INDEX}"'.encode() in step.read_bytes()
    return root if is_marked or (root / own.INDEX).is_file() else None


def _recognise(path: Path, head: bytes) -> bool:
    if not path.is_dir() or (path / "run.json").exists():
        return False
    return (
        (path / own.INDEX).is_file()
        or (path / stock.STEP_FILE).is_file()
        or bool(stock.trees(path))
    )


def _open_arrays(folder: Path) -> AbstractContextManager[Arrays]:
    root = _own_root(folder)
    if root is None:
        return nullcontext(stock.open_arrays(folder))
    with reading(folder, TypeError, AttributeError, place=own.INDEX):
        private = set((own.read_index(root).get("model") or {}).get("private", {}).values())
    stored = own.open_arrays(root)
    return nullcontext(stored.select(id for id in stored.entries if id not in private))


def _read_model(folder: Path) -> "Model":
    structure = read_structure(folder)
    if structure is None:
        raise no_network(folder)
    with _open_arrays(folder) as arrays:
        return structure.model(arrays)


def _write_model(folder: Path, model: "Model") -> None:
    write_structured(folder, Arrays.of(model.params), Structure.of(model))


FORMAT = Format(_recognise, _open_arrays, own.write, _read_model, _write_model)
