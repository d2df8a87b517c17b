"""A training run's folder, read as the model of its best checkpoint."""

import json
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nerv_jax import errors
from nerv_jax.errors import FormatError
from nerv_jax.files.atomic import recover
from nerv_jax.formats import orbax
from nerv_jax.formats.registry import Format

if TYPE_CHECKING:
    from nerv_jax.graph.model import Model

VERSION = 1
MARKER = "run.json"
CONFIG = "config.toml"
METRICS = "metrics.jsonl"
BEST = "checkpoints/best"
LAST = "checkpoints/last"
# In the last checkpoint, what is not a parameter has an id that begins with this.
STATE_PREFIX = "<state>/"


def check_version(folder: Path) -> None:
    """Refuse a run folder that is damaged, or from a later release."""
    try:
        version = int(json.loads((folder / MARKER).read_bytes())["version"])
    except (ValueError, KeyError, TypeError):
        raise FormatError(
            f'{folder / MARKER} is damaged. It should hold {{"version": {VERSION}}}.'
        ) from None
    errors.check_version(folder, version, VERSION)


def _checkpoint(folder: Path) -> Path:
    check_version(folder)
    for name in (BEST, LAST):
        recover(folder / name)
        if (folder / name).exists():
            return folder / name
    raise FormatError(f"{folder} has no checkpoint yet. Let the run finish an epoch, or resume it.")


def _read_model(folder: Path) -> "Model":
    assert orbax.FORMAT.read_model is not None
    return orbax.FORMAT.read_model(_checkpoint(folder))


def _open_arrays(folder: Path) -> Any:
    assert orbax.FORMAT.open_arrays is not None
    with orbax.FORMAT.open_arrays(_checkpoint(folder)) as arrays:
        yield arrays.select(id for id in arrays.entries if not id.startswith(STATE_PREFIX))


FORMAT = Format(
    recognise=lambda path, head: (path / MARKER).is_file(),
    open_arrays=contextmanager(_open_arrays),
    read_model=_read_model,
)
