"""Checks of a network's parameters, made before anything is compiled or run."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from nerv_jax.errors import MissingKeyError, ParamError, check_kind, listing, nearest
from nerv_jax.graph.planned import Planned
from nerv_jax.graph.wiring import Wiring, same_shape
from nerv_jax.params.placement import DEVICE, move


def needed_params(
    wiring: Wiring, layers: Sequence[str], params: Mapping[str, Any]
) -> dict[str, Any]:
    """The parameters of `layers` by id, checked, on a device and at least float32."""
    check_kind("params", params, Mapping, "a ParamRepo, such as state.params or model.params")
    _check_origin(wiring, params, {})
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


def _check_origin(wiring: Wiring, params: Mapping[str, Any], outer: Mapping[str, str]) -> None:
    """Let layers at any depth refuse `params`, whose ids for theirs are in `outer`."""
    for name, layer in wiring.layers.items():
        check, inner = getattr(layer, "check_params", None), getattr(layer, "network", None)
        if check or isinstance(inner, Planned):
            ids = {slot: outer.get(id, id) for slot, id in wiring.param_ids[name].items()}
            if check:
                check(params, ids)
            if isinstance(inner, Planned):
                _check_origin(inner.wiring, params, ids)


def unread_params(wiring: Wiring, ids: Iterable[str]) -> list[str]:
    """The ids that are named after a layer with weights, at any depth, and that nothing reads."""
    slots = (f"{name}.{slot}" for name, own in wiring.param_ids.items() for slot in own)
    owners = {slot.rpartition(".")[0] for slot in slots}
    return [id for id in ids if id not in wiring.params and id.rpartition(".")[0] in owners]


def check_all_read(wiring: Wiring, ids: Iterable[str], excused: Collection[str]) -> None:
    """Refuse to run a layer without a part of the weights that it was trained with."""
    if unread := [id for id in unread_params(wiring, ids) if id not in excused]:
        raise ParamError(
            f"The layer {unread[0].rpartition('.')[0]!r} does not read all its weights, so the "
            f"outputs would not be the trained model's: {listing(unread)} would be ignored. Build "
            "it as it was trained (peepholes, bias, tying), or use params.remove(...)."
        )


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
