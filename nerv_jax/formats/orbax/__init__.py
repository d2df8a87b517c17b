"""Orbax folders: our own checkpoints, and any pytree that Orbax or Flax saved."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nerv_jax.errors import FormatError
from nerv_jax.files.paths import PathLike
from nerv_jax.formats import run_layout
from nerv_jax.formats.arrays import Arrays
from nerv_jax.formats.headers import reading
from nerv_jax.formats.orbax import own, stock
from nerv_jax.formats.orbax.structure import Structure
from nerv_jax.formats.registry import Format, new_target, no_network

if TYPE_CHECKING:
    from nerv_jax.model import Model
    from nerv_jax.params.repo import ParamRepo


class Checkpoint(NamedTuple):
    """An open folder: its parameters, what it keeps of a model, and `write_repo`'s `extra`."""

    arrays: Arrays
    structure: Structure | None
    extra: dict[str, Any]


def open_checkpoint(folder: Path) -> Checkpoint:
    """Read the index of a folder; its arrays are read when they are asked for."""
    root = _own_root(folder)
    if root is None:
        return Checkpoint(stock.open_arrays(folder), None, {})
    index = own.read_index(root)
    stored, saved = own.open_arrays(root, index), index.get("model")
    if saved is None:
        return Checkpoint(stored, None, index.get("extra", {}))
    with reading(folder, KeyError, TypeError, AttributeError, place=own.INDEX):
        private = saved.get("private", {})
        structure = Structure(
            dict(saved["network"]),
            dict(saved["metadata"]),
            list(stored.select(saved["params"]).entries),
            stored.renamed(private),
            saved.get("beside_whole_file", False),
        )
        hidden = set(private.values())
    listed = stored.select(id for id in stored.entries if id not in hidden)
    return Checkpoint(listed, structure, index.get("extra", {}))


def write_repo(
    path: PathLike,
    repo: "ParamRepo",
    *,
    extra: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    model: "Model | None" = None,
) -> None:
    """Write a checkpoint atomically, from any thread of process 0, waiting for no other process.

    `load_params` gives back all of `repo`, and `open_checkpoint` the JSON data `extra`. With
    `model`, whose parameters must be in `repo` under the same ids, `load_model` gives that model.
    """
    with new_target(path, overwrite=overwrite) as draft:
        if model is None:
            own.write(draft, Arrays.of(repo), {"extra": extra or {}})
        elif absent := [id for id in model.params if id not in repo]:
            raise FormatError(f"the repo lacks the model's {absent[0]!r}. Merge its parameters in.")
        else:
            write_structured(draft, Arrays.of(repo), Structure.of(model), extra)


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
    if not path.is_dir() or (path / run_layout.MARKER).exists():
        return False
    return (
        (path / own.INDEX).is_file()
        or (path / stock.STEP_FILE).is_file()
        or bool(stock.trees(path))
    )


def _open_arrays(folder: Path) -> AbstractContextManager[Arrays]:
    return nullcontext(open_checkpoint(folder).arrays)


def read_model(folder: Path) -> "Model":
    """The model of a checkpoint that holds one."""
    arrays, structure, _ = open_checkpoint(folder)
    if structure is None:
        raise no_network(folder)
    return structure.model(arrays)


def _write_model(folder: Path, model: "Model") -> None:
    write_structured(folder, Arrays.of(model.params), Structure.of(model))


FORMAT = Format(_recognise, _open_arrays, own.write, read_model, _write_model, stock.own_files)
