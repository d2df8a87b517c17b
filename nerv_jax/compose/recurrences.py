"""The fast LSTM and GRU on plain arrays, for use in someone else's model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import DataError
from nerv_jax.layers.base import Context
from nerv_jax.layers.recurrent import GRU, LSTM
from nerv_jax.ops.borders import SEQ_NORM, SEQ_START, Borders, zero_padding


def lstm(
    x: Array,
    input_weight: Array,
    recurrent_weight: Array,
    bias: Array | None = None,
    *,
    state: tuple[Array, Array] | None = None,
    lengths: Array | None = None,
    resets: Array | None = None,
    reverse: bool = False,
    precision: str = "float32",
) -> tuple[Array, tuple[Array, Array]]:
    """The outputs `[time, batch, hidden]` of `layers.LSTM`, and its final state `(h, c)`.

    Args:
        x: `[time, batch, dim]`.
        input_weight: `[dim, 4 hidden]`, gates in the order i, f, g, o.
        recurrent_weight: `[hidden, 4 hidden]`.
        bias: `[4 hidden]`.
        state: `(h, c)`, each `[batch, hidden]`; zeros by default.
        lengths: `[batch]`. Later frames give zeros and leave the state alone.
        resets: `[time, batch]`, true where a new sequence starts from a zero state.
        reverse: run each sequence from its last real frame to its first.
        precision: of the products, "float32" or "bfloat16" (faster on a GPU).
    """
    params = {"input_weight": input_weight, "recurrent_weight": recurrent_weight, "bias": bias}
    return _run(LSTM, x, params, state, lengths, resets, reverse, precision)


def gru(
    x: Array,
    input_weight: Array,
    recurrent_weight: Array,
    bias: Array | None = None,
    candidate_bias: Array | None = None,
    *,
    state: Array | None = None,
    lengths: Array | None = None,
    resets: Array | None = None,
    reverse: bool = False,
    precision: str = "float32",
) -> tuple[Array, Array]:
    """The outputs `[time, batch, hidden]` of `layers.GRU`, and its final state `[batch, hidden]`.

    The arguments are those of `lstm`, with `3 hidden` columns in the order r, z, n.
    `candidate_bias[hidden]` is added inside the reset gate, like PyTorch's `b_hn`.
    """
    params = {"input_weight": input_weight, "recurrent_weight": recurrent_weight, "bias": bias}
    params["candidate_bias"] = candidate_bias
    return _run(GRU, x, params, state, lengths, resets, reverse, precision)


def _run(
    kind: type[LSTM | GRU],
    x: Any,
    given: dict[str, Any],
    state: Any,
    lengths: Any,
    resets: Any,
    reverse: bool,
    precision: str,
) -> Any:
    if np.ndim(x) != 3 or np.shape(x)[0] == 0:
        raise DataError(f"x must be [time, batch, dim] with some frames, not {np.shape(x)}.")
    steps, batch, dim = np.shape(x)
    cell = kind(dim, len(given["recurrent_weight"]), reverse=reverse)
    params = {
        slot: _shaped(slot, given[slot], spec.shape) for slot, spec in cell.param_specs().items()
    }
    initial = cell.initial_state(params, batch)
    if state is not None:
        if jax.tree.map(np.shape, _tupled(state)) != jax.tree.map(np.shape, initial):
            raise DataError(f"state must have the shape {jax.tree.map(np.shape, initial)}.")
        initial = _tupled(state)
    if lengths is None:
        lengths = jnp.full(batch, steps)
    elif (
        not isinstance(lengths, jax.core.Tracer)
        and not 0 <= np.min(np.asarray(lengths)) <= np.max(np.asarray(lengths)) <= steps
    ):
        raise DataError(f"lengths must be from 0 to {steps}, the number of steps in x.")
    marks = _shaped("lengths", lengths, (batch,)), _shaped("resets", resets, (steps, batch))
    return _scan(cell, Tuning(precision=precision), params, x, initial, *marks)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _scan(
    cell: Any, tuning: Tuning, params: Any, x: Array, state: Any, lengths: Array, resets: Array
) -> Any:
    valid = jnp.arange(x.shape[0])[:, None] < lengths[None]
    flags = valid * (SEQ_NORM + SEQ_START * (resets != 0))
    borders = Borders.from_flags(flags, jnp.ones(lengths.shape, bool))[0]
    x = zero_padding(valid, x).astype(jnp.result_type(x, jnp.float32))
    context = Context(tuning, borders=borders)
    outputs, state = tuning.compute(lambda: cell.scan(params, [x], state, context))
    return zero_padding(valid, outputs), state


def _shaped(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    if value is None:
        return jnp.zeros(shape)
    if np.shape(value) != shape:
        raise DataError(
            f"{name} has shape {np.shape(value)}, but x and recurrent_weight[hidden, ...] call for "
            f"{shape}. Time comes first, and weights are [in, out] (transpose PyTorch's)."
        )
    return jnp.asarray(value)


def _tupled(state: Any) -> Any:
    return tuple(state) if isinstance(state, list) else state
