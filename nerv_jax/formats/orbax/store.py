"""The only calls into Orbax, which is slow to import: arrays out, and arrays back on the host."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from nerv_jax.errors import FormatError, NervError, UsageError
from nerv_jax.formats.arrays import Arrays

KeyPath = tuple[str, ...]

# Orbax numbers its saves with a counter that the whole process shares.
_ONE_SAVE = threading.Lock()
# Chunks bound what TensorStore copies at once, and spread a large array over the cores.
_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class _Pending:
    """A leaf that stands for an array not read yet."""

    key: str


class _StreamingHandler(ocp.type_handlers.NumpyHandler):
    """Writes what Orbax's handler would, but with one batch of arrays in memory at a time."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(deepcopy_host_arrays=False)
        self._arrays = arrays

    def memory_size(self, values: Sequence[Any]) -> Sequence[tuple[int, int]]:
        return [(self._arrays.entries[value.key].nbytes,) * 2 for value in values]

    async def serialize(
        self, values: Sequence[Any], infos: Sequence[Any], args: Sequence[Any] | None = None
    ) -> Sequence[Any]:
        info_of = {value.key: info for value, info in zip(values, infos, strict=True)}
        for keys in self._arrays.select(info_of).batches():
            await self._write(keys, [info_of[key] for key in keys])
        return []

    async def _write(self, keys: list[str], infos: list[Any]) -> None:
        args = [ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES)] * len(keys)
        for commit in await super().serialize(self._arrays.read(keys), infos, args):
            commit.result()


def save(folder: Path, arrays: Arrays, custom_metadata: dict[str, Any]) -> None:
    """Write a flat tree of non-empty arrays at a new absolute path, from this process alone."""
    if jax.process_index():
        raise UsageError(
            f"An Orbax checkpoint is written by process 0, and this is {jax.process_index()}. "
            "Save under `if jax.process_index() == 0`."
        )
    options = _this_process()
    handlers = ocp.type_handlers.create_type_handler_registry(
        (_Pending, _StreamingHandler(arrays)),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # unused, but Orbax warns without it
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False, multiprocessing_options=options, type_handler_registry=handlers
    )
    tree = {key: _Pending(key) for key in arrays.entries}
    try:
        with _ONE_SAVE, ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
            checkpointer.save(folder, ocp.args.PyTreeSave(tree), custom_metadata=custom_metadata)
    except NervError:
        raise
    except ValueError as error:  # TensorStore's word for a full disk too
        raise OSError(_first_clause(error)) from error


def leaves(folder: Path) -> dict[KeyPath, Any]:
    """Orbax's description of each leaf; arrays and numbers have a shape and a dtype."""
    with _reading(folder) as checkpointer:
        tree = checkpointer.metadata(folder.resolve()).item_metadata.tree
    return _flat(tree)


def restore(folder: Path, paths: Sequence[KeyPath]) -> list[np.ndarray]:
    """The leaves at `paths` as NumPy arrays, whatever devices they were saved from."""
    if not paths:
        return []
    wanted: dict[Any, Any] = {}
    for *parents, last in paths:
        node = wanted
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = ocp.RestoreArgs(restore_type=np.ndarray)
    item = jax.tree.map(lambda _: 0, wanted)
    args = ocp.args.PyTreeRestore(item=item, restore_args=wanted, partial_restore=True)
    with _reading(folder) as checkpointer:
        found = _flat(checkpointer.restore(folder.resolve(), args=args))
    return [np.asarray(found[path]) for path in paths]


def _flat(tree: Any) -> dict[KeyPath, Any]:
    return {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in path): leaf
        for path, leaf in jax.tree.flatten_with_path(tree)[0]
    }


def _this_process() -> Any:
    """Options under which Orbax waits for no other process."""
    index = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})


@contextmanager
def _reading(folder: Path) -> Iterator[Any]:
    options = _this_process()
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
            yield checkpointer
    except Exception as error:  # a damaged folder raises nearly anything
        raise FormatError(
            f"{folder}: Orbax cannot read this checkpoint ({_first_clause(error)}). It is damaged "
            "or incomplete; copy the whole folder again."
        ) from error


def _first_clause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).split(" [")[0][:400] or type(error).__name__
