"""An index such as `model.safetensors.index.json`, which says in which file each array is."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nerv_jax.errors import FormatError, MissingFileError, listing
from nerv_jax.files.text import read_text
from nerv_jax.formats import registry
from nerv_jax.formats.arrays import Arrays
from nerv_jax.formats.headers import reading


@contextmanager
def _open_arrays(path: Path) -> Iterator[Arrays]:
    with reading(path, LookupError, TypeError, RecursionError, place="its weight_map"):
        files = dict(json.loads(read_text(path))["weight_map"])
        names = sorted(set(files.values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise FormatError(
                f"{path} names {listing(outside)}, and its shards must lie beside it. Correct it."
            )
    if absent := [name for name in names if not (path.parent / name).is_file()]:
        raise MissingFileError(f"{path} lists {listing(absent)}, not in its folder. Download them.")
    with ExitStack() as stack:
        shards = {}
        for name in names:
            if registry.identify(path.parent / name)[1] == "shards":
                raise FormatError(f"{path} names {name!r}, an index and no shard. Correct it.")
            shards[name] = stack.enter_context(registry.open_arrays(path.parent / name))
        for id, name in files.items():
            if id not in shards[name].entries:
                raise FormatError(
                    f"{path} puts {id!r} in {name!r}, which lacks it. Download both again."
                )
        entries = {id: shards[name].entries[id] for id, name in files.items()}
        yield Arrays.one_by_one(entries, lambda id: shards[files[id]].read([id])[0])


def _recognise(path: Path, head: bytes) -> bool:
    is_json = head.lstrip().startswith(b"{")
    return is_json and (b'"weight_map"' in head or path.name.endswith(".index.json"))


FORMAT = registry.Format(_recognise, _open_arrays)
