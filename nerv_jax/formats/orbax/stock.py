"""Checkpoints that Orbax or Flax wrote. An id is the keys of a leaf joined with `/`."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nerv_jax.files.replacing import leaves
from nerv_jax.formats.arrays import Arrays, Entry, native
from nerv_jax.formats.headers import (
    checked_shape,
    damaged,
    folder_size,
    reading,
    unique_ids,
    warn_skipped,
)
from nerv_jax.formats.orbax.own import INDEX

TREE_FILE, STEP_FILE = "_METADATA", "_CHECKPOINT_METADATA"

_STEP_NAME = re.compile(r"(|.*\D)(\d+)", re.DOTALL)
_OWN_NAMES = {TREE_FILE, STEP_FILE, INDEX, "_sharding", "_strings.json", "commit_success.txt"}
_OWN_PATHS = re.compile(
    r"(ocdbt\.process_\w+/)?(manifest\.ocdbt|d/[0-9a-f]{32})|array_metadatas/process_\d+"
)
_MOST_COMPRESSION = 1 << 15  # what zstd reaches on zeros
_ALWAYS_BELIEVED = 1 << 28  # early versions stored nothing for an array of zeros


def trees(folder: Path, *, look_for_steps: bool = True) -> dict[str, Path]:
    """The folders that hold the arrays, each under the prefix of its ids; none if not Orbax's.

    `folder` is a tree, a step with one or more items, or a manager's folder, whose latest step
    is then meant.
    """
    if (folder / TREE_FILE).is_file():
        return {"": folder}
    children = sorted(path for path in folder.glob("[!.]*") if path.is_dir())
    children = [path for path in children if ".orbax-checkpoint-tmp" not in path.name]
    items = [path for path in children if (path / TREE_FILE).is_file()]
    if (folder / STEP_FILE).is_file() or [path.name for path in items] in (["default"], ["state"]):
        return {f"{path.name}/" if len(items) > 1 else "": path for path in items}
    if not look_for_steps:
        return {}
    steps = {path: name for path in children if (name := _STEP_NAME.fullmatch(path.name))}
    if len({name[1] for name in steps.values()}) > 1:  # other folders may end in a number too
        steps = {path: name for path, name in steps.items() if trees(path, look_for_steps=False)}
    if len({name[1] for name in steps.values()}) != 1:
        return {}
    return trees(max(steps, key=lambda path: int(steps[path][2])), look_for_steps=False)


def own_files(folder: Path) -> set[Path] | None:
    """What Orbax and we wrote in the folder of one tree; None for any other folder."""
    if not (folder / TREE_FILE).is_file():
        return None
    arrays = set()
    if not (folder / "manifest.ocdbt").exists():  # then each array is a folder
        arrays = {
            x.parent.name for sign in (".zarray", "zarr.json") for x in folder.glob(f"*/{sign}")
        }
    names = (leaf.relative_to(folder) for leaf in leaves(folder))
    return {
        name
        for name in names
        if str(name) in _OWN_NAMES
        or _OWN_PATHS.fullmatch(name.as_posix())
        or name.parts[0] in arrays
    }


def open_arrays(folder: Path) -> Arrays:
    """The arrays and numbers of a checkpoint, whatever devices it was saved from."""
    from nerv_jax.formats.orbax import store

    roots = trees(folder)
    if not roots:
        raise damaged(folder, f"it has no {TREE_FILE}, which lists the arrays")
    structures = {root: store.structure(root) for root in roots.values()}
    found = (
        (prefix + "/".join(keys), (root, keys, leaf))
        for prefix, root in roots.items()
        for keys, leaf in store.leaves(structures[root]).items()
    )
    leaves = unique_ids(folder, found)
    with reading(folder, TypeError):
        entries = {
            id: Entry(checked_shape(leaf.shape), np.dtype(leaf.dtype))
            for id, (_, _, leaf) in leaves.items()
            if getattr(leaf, "dtype", None) is not None
        }
    warn_skipped(folder, [id for id in leaves if id not in entries], "not arrays")
    claimed = sum(entry.nbytes for entry in entries.values())
    held = sum(map(folder_size, roots.values()))
    if claimed > max(_ALWAYS_BELIEVED, held * _MOST_COMPRESSION):
        raise damaged(folder, f"it lists {claimed} bytes of arrays and holds {held}")

    def read(ids: Sequence[str]) -> list[np.ndarray]:
        values: dict[str, np.ndarray] = {}
        for root in roots.values():
            here = {id: leaves[id][1] for id in ids if leaves[id][0] == root}
            arrays = store.restore(root, list(here.values()), structures[root])
            values.update(zip(here, arrays, strict=True))
        return [native(values[id]) for id in ids]

    return Arrays(entries, read)
