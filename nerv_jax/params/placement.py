"""Where arrays live, and copies between the host and devices."""

import enum
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.errors import NervWarning, ParamError, UsageError


class Placement(enum.Enum):
    """Where a repo's arrays are: in NumPy on the host, or in JAX on devices."""

    HOST = "host"
    DEVICE = "device"

    def __repr__(self) -> str:
        return self.name


HOST = Placement.HOST
DEVICE = Placement.DEVICE

Target = Any  # a Placement, a jax.Device or a jax.sharding.Sharding


def placement_of(value: object) -> Placement | None:
    """The placement of one leaf, or None if it is no array."""
    if isinstance(value, jax.Array):
        return DEVICE
    return HOST if isinstance(value, np.ndarray | np.generic) else None


def frozen(array: np.ndarray) -> np.ndarray:
    """A read-only view that cannot be made writable again. Takes ownership of `array`."""
    array.flags.writeable = False
    return array.view()


def host_copy(value: Any) -> np.ndarray:
    """A private read-only copy in native byte order."""
    array = np.asarray(value)
    return frozen(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def move(id: str, value: Any, target: Target) -> Any:
    """`value` at `target`, sharing no memory that either side could change."""
    if not isinstance(target, Placement | jax.sharding.Sharding | jax.Device):
        raise UsageError(f"Cannot move to {target!r}. Give HOST, DEVICE, a device or a sharding.")
    on_device = placement_of(value) is DEVICE
    if target is HOST:
        return host_copy(value) if on_device else value
    if target is DEVICE and on_device:
        return value
    try:
        return jax.device_put(
            value if on_device else _narrowed(id, np.asarray(value)),
            None if target is DEVICE else target,
            may_alias=None if on_device else False,
        )
    except ParamError:
        raise
    except ValueError as error:
        raise ParamError(
            f"Cannot place {id!r} of shape {np.shape(value)}: {error}. Choose a sharding that fits."
        ) from error


def _narrowed(id: str, array: np.ndarray) -> np.ndarray:
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise ParamError(
            f"{id!r} holds {array.dtype}, which a device cannot. Drop it with repo.remove({id!r})."
        )
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    if array.dtype.kind in "iu":
        fits = np.array_equal(narrow, array)
    else:
        fits = np.array_equal(np.isfinite(narrow), np.isfinite(array))
    repair = "Keep it on the host, cast it yourself, or turn on jax_enable_x64."
    if not fits:
        raise ParamError(f"{id!r} holds {array.dtype} values that do not fit {dtype}. {repair}")
    warnings.warn(f"{id!r} is narrowed from {array.dtype} to {dtype}. {repair}", NervWarning, 2)
    return narrow
