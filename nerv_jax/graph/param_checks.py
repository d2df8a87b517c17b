"""Checks of a network's parameters, made before anything is compiled or run."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from nerv_jax.errors import MissingKeyError, ParamError, check_kind, listing, nearest
from nerv_jax.graph.wiring import Wiring, same_shape
from nerv_jax.params.placement import DEVICE, move


def needed_params(
    wiring: Wiring, layers: Sequence[str], params: Mapping[str, Any]
) -> dict[str, Any]:
    """The parameters of `layers` by id, checked, on a device and at least float32."""
    check_kind("params", params, Mapping, "a ParamRepo, such as state.params or model.params")
    for layer in wiring.layers.values():
        if check := getattr(layer, "check_params", None):  # of where they come from
            check(params)
    found = {}
    for name in layers:
        for id in wiring.param_ids[name].values():
            if id not in params:
                raise MissingKeyError(
                    f"Layer {name!r} needs the parameter {id!r}, which is missing."
                    f"{nearest(id, params)}"
                )
            check_param(wiring, id, params[id])
            value = move(id, params[id], DEVICE)
            is_narrow = jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize < 4
            found[id] = value.astype(jnp.float32) if is_narrow else value
    return found


def check_param(wiring: Wiring, id: str, value: Any) -> None:
    """Refuse a value that is not of the shape that the network needs for `id`."""
    spec = wiring.params[id]
    is_flat = spec.may_be_flat and np.shape(value) == (np.prod(spec.shape),)
    if not is_flat and not same_shape(np.shape(value), spec.shape):
        raise ParamError(
            f"{id!r} has shape {np.shape(value)}, but the network needs "
            f"{wiring.params[id].shape}. Change the layer's size, or transpose or drop the value."
        )


def check_not_renamed(unused: Mapping[str, Any], lacking: Mapping[str, Any]) -> None:
    """Refuse to draw what was given under another id, even transposed. Both hold shapes."""

    def sizes(shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(sorted(size for size in shape if size != 1))

    wanted = {sizes(shape): id for id, shape in reversed(list(lacking.items()))}
    if alike := [id for id, shape in unused.items() if sizes(shape) in wanted]:
        raise ParamError(
            f"The network does not use {listing(alike)}, but would draw "
            f"{wanted[sizes(unused[alike[0]])]!r} of the same size afresh. If a layer was renamed, "
            "rename its ids with params.rename(...); if it is to be new, use params.remove(...)."
        )
