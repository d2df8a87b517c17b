"""An index such as `model.safetensors.index.json`, which says in which file each array is."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nerv_jax.errors import FormatError, MissingFileError, listing
from nerv_jax.files.text import read_text
from nerv_jax.formats import keras, registry
from nerv_jax.formats.arrays import Arrays
from nerv_jax.formats.downloads import INDEXES
from nerv_jax.formats.headers import reading


@contextmanager
def _open_arrays(path: Path) -> Iterator[Arrays]:
    with reading(path, LookupError, TypeError, RecursionError, place="its weight_map"):
        files = dict(json.loads(read_text(path))["weight_map"])
        # Keras 3 lists groups of its tree, each of which may lie in several shards.
        is_one_tree = bool(files) and all(
            id.startswith("/") and id.endswith("vars") for id in files
        )
        lists = [own if is_one_tree and isinstance(own, list) else [own] for own in files.values()]
        names = sorted({name for own in lists for name in own})
        if outside := [name for name in names if Path(name).name != name]:
            raise FormatError(
                f"{path} names {listing(outside)}, and its shards must lie beside it. Correct it."
            )
    if absent := [name for name in names if not (path.parent / name).is_file()]:
        raise MissingFileError(f"{path} lists {listing(absent)}, not in its folder. Download them.")
    if is_one_tree:
        with keras.open_arrays(*(path.parent / name for name in names)) as arrays:
            yield arrays
        return
    with ExitStack() as stack:
        shards = {}
        for name in names:
            if registry.identify(path.parent / name)[1] == "shards":
                raise FormatError(f"{path} names {name!r}, an index and no shard. Correct it.")
            shards[name] = stack.enter_context(registry.open_arrays(path.parent / name))
        stored = {}
        for id, name in files.items():
            # Transformers' HDF5 shards drop the model's name from the front of an id.
            is_short = name.endswith(".h5") and id not in shards[name].entries
            stored[id] = id.partition("/")[2] if is_short else id
            if stored[id] not in shards[name].entries:
                raise FormatError(
                    f"{path} puts {id!r} in {name!r}, which lacks it. Download both again."
                )
        entries = {id: shards[name].entries[stored[id]] for id, name in files.items()}
        yield Arrays.one_by_one(entries, lambda id: shards[files[id]].read([stored[id]])[0])


def _recognise(path: Path, head: bytes) -> bool:
    is_json = head.lstrip().startswith(b"{")
    return is_json and (b'"weight_map"' in head or path.name.endswith(INDEXES))


FORMAT = registry.Format(_recognise, _open_arrays)
