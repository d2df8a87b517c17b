"""A path, a repo or a model, as arrays that can be read."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from nerv_jax.errors import UsageError
from nerv_jax.formats import models, registry
from nerv_jax.formats.arrays import Arrays

if TYPE_CHECKING:
    from nerv_jax.files.paths import PathLike
    from nerv_jax.model import Model

Checkpoint: TypeAlias = "PathLike | Mapping[str, Any] | Model"


def is_path(source: object) -> TypeGuard["PathLike"]:
    return isinstance(source, str | os.PathLike)


def name_of(source: Checkpoint, otherwise: str) -> str:
    """What a message calls `source`."""
    return str(source) if is_path(source) else otherwise


@contextmanager
def opened(source: Any) -> Iterator[Arrays]:
    if is_path(source):
        with registry.open_arrays(source) as arrays:
            yield models.weights_of(arrays)
    elif isinstance(params := getattr(source, "params", source), Mapping):
        yield Arrays.of(params)
    else:
        raise UsageError(f"Give a path, a ParamRepo or a Model, not a {type(source).__name__}.")
