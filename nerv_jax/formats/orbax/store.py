"""The only calls into Orbax, which is slow to import: arrays out, and arrays back on the host."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from nerv_jax.errors import NervError, UsageError
from nerv_jax.formats.arrays import Arrays
from nerv_jax.formats.headers import damaged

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
        self._failures: list[Exception] = []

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
        if self._failures:
            raise self._failures[0]

    async def _open_and_write(self, *arguments: Any, **options: Any) -> None:
        """Let all writes end before one fails, or they would report to a closed event loop."""
        try:
            await super()._open_and_write(*arguments, **options)
        except Exception as error:
            self._failures.append(error)


class _PatientHandler(ocp.type_handlers.NumpyHandler):
    """Lets all reads end before it raises, or they would report to a closed event loop."""

    async def deserialize(
        self, infos: Sequence[Any], args: Sequence[Any] | None = None
    ) -> Sequence[np.ndarray]:
        read = super().deserialize
        results = await asyncio.gather(
            *(read([info], args and [args[n]]) for n, info in enumerate(infos)),
            return_exceptions=True,
        )
        values: list[np.ndarray] = []
        for result in results:
            if isinstance(result, BaseException):
                raise result
            values += result
        return values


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
        use_compression=False,
        use_ocdbt=True,
        use_zarr3=False,  # as `flat` reads it
        multiprocessing_options=options,
        type_handler_registry=handlers,
    )
    tree = {key: _Pending(key) for key in arrays.entries}
    try:
        with _ONE_SAVE, ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
            checkpointer.save(folder, ocp.args.PyTreeSave(tree), custom_metadata=custom_metadata)
    except NervError:
        raise
    except ValueError as error:  # TensorStore's word for a full disk too
        raise OSError(_first_clause(error).rpartition(": ")[2]) from error


def structure(folder: Path) -> Any:
    """The saved tree with Orbax's description of each leaf; arrays have a shape and a dtype."""
    with _reading(folder) as checkpointer:
        return checkpointer.metadata(folder.resolve()).item_metadata.tree


def leaves(tree: Any) -> dict[KeyPath, Any]:
    """The leaves of a tree, each under its keys as text."""
    return {_key_path(path): leaf for path, leaf in jax.tree.flatten_with_path(tree)[0]}


def restore(folder: Path, paths: Sequence[KeyPath], tree: Any) -> list[np.ndarray]:
    """The leaves at `paths` as NumPy arrays, whatever devices they were saved from.

    `tree` is the result of `structure`.
    """
    if not paths:
        return []
    wanted = set(paths)
    item = jax.tree.map_with_path(
        lambda path, _: 0 if _key_path(path) in wanted else ocp.PLACEHOLDER, tree
    )
    on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), item)
    args = ocp.args.PyTreeRestore(item=item, restore_args=on_host)
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _PatientHandler()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),
        (type(ocp.PLACEHOLDER), ocp.type_handlers.get_type_handler(type(ocp.PLACEHOLDER))),
    )
    with _reading(folder, type_handler_registry=handlers) as checkpointer:
        found = leaves(checkpointer.restore(folder.resolve(), args=args))
        return [np.asarray(found[path]) for path in paths]


def _key_path(path: Sequence[Any]) -> KeyPath:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _this_process() -> Any:
    """Options under which Orbax waits for no other process."""
    index = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})


@contextmanager
def _reading(folder: Path, **settings: Any) -> Iterator[Any]:
    options = _this_process()
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options, **settings)
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=options) as reader:
            yield reader
    except Exception as error:  # a damaged folder raises nearly anything
        raise damaged(folder, f"Orbax cannot read it ({_first_clause(error):.300})") from error


def _first_clause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).split(" [")[0] or type(error).__name__
