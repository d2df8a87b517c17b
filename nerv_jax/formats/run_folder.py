"""A training run's folder, read as the model of its best checkpoint."""

import json
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from nerv_jax import errors
from nerv_jax.errors import FormatError
from nerv_jax.files.replacing import standing
from nerv_jax.formats import orbax
from nerv_jax.formats.arrays import Arrays
from nerv_jax.formats.registry import Format
from nerv_jax.formats.run_layout import BEST, LAST, MARKER, STATE_PREFIX

if TYPE_CHECKING:
    from nerv_jax.model import Model

VERSION = 1


def check_version(folder: Path) -> None:
    """Refuse a run folder that is damaged, or from a later release."""
    try:
        version = int(json.loads((folder / MARKER).read_bytes())["version"])
    except (ValueError, KeyError, TypeError):
        raise FormatError(
            f'{folder / MARKER} is damaged. It should hold {{"version": {VERSION}}}.'
        ) from None
    errors.check_version(folder, version, VERSION)


def saved(folder: Path, name: str) -> Path | None:
    """Where the checkpoint `name` of a run is, if it has one."""
    place = standing(folder / name)
    return place if place.exists() else None


def _checkpoint(folder: Path) -> Path:
    check_version(folder)
    if found := saved(folder, BEST) or saved(folder, LAST):
        return found
    raise FormatError(f"{folder} has no checkpoint yet. Let the run finish an epoch, or resume it.")


def _read_model(folder: Path) -> "Model":
    return orbax.read_model(_checkpoint(folder))


def _open_arrays(folder: Path) -> AbstractContextManager[Arrays]:
    arrays = orbax.open_checkpoint(_checkpoint(folder)).arrays
    return nullcontext(
        arrays.select(id for id in arrays.entries if not id.startswith(STATE_PREFIX))
    )


FORMAT = Format(
    recognise=lambda path, head: (path / MARKER).is_file(),
    open_arrays=_open_arrays,
    read_model=_read_model,
)
