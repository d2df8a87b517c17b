"""Calling one layer: its inputs in the form it expects, and its outputs checked."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.errors import DataError, WiringError
from nerv_jax.graph.connections import End
from nerv_jax.graph.wiring import Wiring
from nerv_jax.layers.base import Context, Params, Whole
from nerv_jax.ops.borders import fill_padding, select, zero_padding


def call_layer(
    wiring: Wiring,
    name: str,
    params: Params,
    inputs: Sequence[Any],
    state: Any,
    context: Context,
    valid: Array,
) -> tuple[list[Array], Any]:
    """Run a layer on the frames or sequences of `valid`, keeping its padding finite."""
    layer = wiring.layers[name]
    inputs = as_taken(wiring, name, inputs, valid.ndim)
    if not layer.finite:
        # In a cycle, reading another row would rule out the native loop. If the rows share
        # nothing that has a gradient, stopping the errors of padding is enough.
        shares = params or state is not None or any(isinstance(x, Whole) for x in inputs)
        guard = fill_padding if shares or valid.ndim > 1 else _stop_padding
        inputs = [x if isinstance(x, Whole) else guard(valid, x) for x in inputs]
    try:
        outputs, state = layer.run(params, inputs, state, context)
    except WiringError as error:
        raise WiringError(f"Layer {name!r}: {error}") from None
    except Exception as error:
        shapes = [list((x.values if isinstance(x, Whole) else x).shape) for x in inputs]
        error.add_note(f"In layer {name!r}, with inputs of shape {shapes}.")
        raise
    _check_outputs(wiring, name, outputs, valid.shape)
    return (outputs if layer.finite else [zero_padding(valid, y) for y in outputs]), state


def _stop_padding(valid: Array, values: Array) -> Array:
    return select(valid, values, lax.stop_gradient(values))


def as_taken(wiring: Wiring, name: str, inputs: Sequence[Any], rank: int) -> list[Any]:
    """Ids as integers without a last axis, and values as floats with one."""
    taken: list[Any] = []
    for port, x in enumerate(inputs):
        end = End(name, port)
        kind, width = wiring.port(end).kind, wiring.port_width(end)
        if kind == "target" and width is None:
            width = inputs[0].shape[-1]
        if kind == "whole":
            taken.append(Whole(_as_values(x.values, 2), x.valid))
        elif kind == "ids" or (kind == "target" and width != 1 and x.shape[rank:] in ((), (1,))):
            taken.append(x.reshape(x.shape[:rank]).astype(jnp.int32))
        elif (taken_values := _as_values(x, rank)).shape[-1] == width or width is None:
            taken.append(taken_values)
        else:
            raise DataError(f"{end} takes a width of {width}, but got shape {list(x.shape)}.")
    return taken


def _as_values(x: Array, rank: int) -> Array:
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return x[..., None] if x.ndim == rank else x


def _check_outputs(wiring: Wiring, name: str, outputs: list[Array], lead: tuple[int, ...]) -> None:
    ports = wiring.layers[name].output_ports()
    if len(outputs) != len(ports):
        raise WiringError(
            f"Layer {name!r} returned {len(outputs)} outputs and declares {len(ports)}. "
            "Declare a width for each."
        )
    for port, y in enumerate(outputs):
        width, shape = wiring.widths[End(name, port)], jnp.shape(y)
        if shape[:-1] != lead or not shape or width not in (None, shape[-1]):
            raise WiringError(
                f"Layer {name!r} returned shape {list(shape)} at {End(name, port)}, where "
                f"{[*lead, width or 'dim']} is declared. Correct its output width (dim_out)."
            )
