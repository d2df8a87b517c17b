"""A merged model: the config's length, the config, and then each parameter in its order."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from nerv_jax.config import kinds, schema
from nerv_jax.formats.arrays import Arrays
from nerv_jax.formats.headers import damaged, read_exactly, reading, size_of
from nerv_jax.formats.registry import Format
from nerv_jax.toolkits.paddle.builder.shapes import parameter_shapes
from nerv_jax.toolkits.paddle.formats import models, records
from nerv_jax.toolkits.paddle.formats.records import Record

if TYPE_CHECKING:
    from nerv_jax.model import Model


def _recognise(path: Path, head: bytes) -> bool:
    return bool(kinds.MERGED.match(head))


def _contents(path: Path, file: IO[bytes]) -> tuple[models.Config, Arrays]:
    length = int.from_bytes(file.read(8), "little")
    schema.check_size(length, f"{path}, its config")
    with reading(path):
        config = models.parsed(read_exactly(file, length, "the config"), f"{path}, its config")
    model, end = models.model_config(config), 8 + length
    shapes, found = parameter_shapes(model), {}
    for id, parameter in model.parameters.items():
        file.seek(end)
        place = f"{path}: the parameter {id!r}"
        record = Record.at(file, size_of(file) - end, place, parameter, shapes[id], alone=False)
        found[id], end = (end, record), end + record.nbytes
    if end < size_of(file):
        raise damaged(path, f"{size_of(file) - end} bytes follow the last parameter")

    def read(id: str) -> np.ndarray:
        file.seek(found[id][0])
        return found[id][1].read(file)

    return config, Arrays.one_by_one({id: record.entry for id, (_, record) in found.items()}, read)


@contextmanager
def _open_arrays(path: Path) -> Iterator[Arrays]:
    with path.open("rb") as file:
        yield _contents(path, file)[1]


def _read_model(path: Path) -> "Model":
    with path.open("rb") as file:
        return models.assemble(*_contents(path, file), path)


def _write_model(path: Path, model: "Model") -> None:
    config, arrays = models.taken_apart(model)
    arrays.check_held("a merged Paddle model", records.objection)
    data, parameters = config.to_proto_string(), models.model_config(config).parameters
    with path.open("wb") as file:
        file.write(len(data).to_bytes(8, "little") + data)
        arrays.for_each(lambda id, array: file.writelines(records.encoded(array, parameters[id])))


FORMAT_MERGED = Format(_recognise, _open_arrays, read_model=_read_model, write_model=_write_model)
