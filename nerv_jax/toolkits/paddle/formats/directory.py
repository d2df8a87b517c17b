"""A pass directory: one file a parameter, named as the parameter."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nerv_jax import __version__
from nerv_jax.errors import FileError, FormatError, listing
from nerv_jax.formats.arrays import Arrays, Entry
from nerv_jax.formats.headers import is_utf8, size_of
from nerv_jax.formats.registry import Format, NetworkElsewhere
from nerv_jax.toolkits.paddle.builder.shapes import parameter_shapes
from nerv_jax.toolkits.paddle.formats import models, records
from nerv_jax.toolkits.paddle.formats.records import Record

if TYPE_CHECKING:
    from nerv_jax.model import Model

# Paddle keeps only the script here. We add the config itself, and Paddle passes over it.
_CONFIG = "config.protobuf"
_COMPANIONS = ("done", "path.txt", _CONFIG)


def _is_parameter(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return records.has_header(stream.read(8))


def _recognise(path: Path, head: bytes) -> bool:
    """Parameters must be most of it, unless it has the mark of a finished pass."""
    if not path.is_dir():
        return False
    kinds = [
        _is_parameter(file)
        for file in path.iterdir()
        if file.name not in _COMPANIONS and file.suffix not in (".py", ".conf")
    ]
    has_no_parameters = {file.name for file in path.iterdir()} - {_CONFIG} == {"done"}
    is_pass = (path / "done").is_file() or 2 * sum(kinds) >= len(kinds)
    return has_no_parameters or (any(kinds) and is_pass)


def _own_files(folder: Path) -> set[Path] | None:
    entries = list(folder.iterdir())
    own = [x for x in entries if (x.name in _COMPANIONS and x.is_file()) or _is_parameter(x)]
    # Without the mark of a finished pass, this may be a project that has a parameter in it.
    if len(own) < len(entries) and not (folder / "done").is_file():
        return None
    return {Path(file.name) for file in own}


def arrays_in(folder: Path, config: models.Config | None) -> Arrays:
    """The parameters that `config` names; without one, every parameter, flat."""
    identity = folder.stat().st_ino
    files = {file.name: file for file in sorted(folder.iterdir()) if file.is_file()}
    parameters: Any = dict.fromkeys(name for name, file in files.items() if _is_parameter(file))
    shapes = {}
    if config is not None:
        parameters = models.model_config(config).parameters
        shapes = parameter_shapes(models.model_config(config))
    if missing := [id for id in parameters if id not in files]:
        raise FormatError(f"{folder} has no file for {listing(missing)}, which the config names.")
    found = {}
    for id, parameter in parameters.items():
        with files[id].open("rb") as file:
            place = f"{folder}: the parameter {id!r}"
            found[id] = Record.at(file, size_of(file), place, parameter, shapes.get(id))

    def read(id: str) -> np.ndarray:
        with files[id].open("rb") as file:
            if folder.stat().st_ino != identity:
                raise FileError(f"{folder} was replaced while it was being read. Read it again.")
            return found[id].read(file)

    return Arrays.one_by_one({id: record.entry for id, record in found.items()}, read)


def _config_in(folder: Path) -> models.Config | None:
    file = folder / _CONFIG
    return models.parsed(file.read_bytes(), str(file)) if file.is_file() else None


def _open_arrays(folder: Path) -> AbstractContextManager[Arrays]:
    return nullcontext(arrays_in(folder, _config_in(folder)))


def _read_model(folder: Path) -> "Model":
    if (config := _config_in(folder)) is None:
        raise NetworkElsewhere(
            f"{folder} is a Paddle pass directory, which holds no network. Read its config with "
            "TrainerConfig.from_file, and call paddle_model(config, directory)."
        )
    return models.assemble(config, arrays_in(folder, config), folder)


def _objection(id: str, entry: Entry) -> str | None:
    is_plain = is_utf8(id) and not set(id) & set("/\\\0") and len(id.encode()) < 256
    if not is_plain or id in ("", ".", "..", *_COMPANIONS):
        return "an id is a file name here. Rename it."
    return records.objection(id, entry)


def _write(folder: Path, arrays: Arrays, config: models.Config | None = None) -> None:
    arrays.check_held("a Paddle pass directory", _objection)
    folder.mkdir()

    def write(id: str, array: np.ndarray) -> None:
        own = records.config_for(id, arrays.entries[id])
        own = own if config is None else models.model_config(config).parameters[id]
        with (folder / id).open("xb") as file:  # two ids may be one name where case is ignored
            file.writelines(records.encoded(array, own))

    arrays.for_each(write)
    if config is not None:
        (folder / _CONFIG).write_bytes(config.to_proto_string())
    (folder / "done").write_text(f"nerv-jax {__version__}\n")


def _write_model(folder: Path, model: "Model") -> None:
    config, arrays = models.taken_apart(model)
    _write(folder, arrays, config)


FORMAT = Format(_recognise, _open_arrays, _write, _read_model, _write_model, _own_files)
