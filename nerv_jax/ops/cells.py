"""The arithmetic of one step of the LSTM and the GRU, on arrays `[batch, dim]`."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

Activation = Callable[[Array], Array]
Params = Mapping[str, Array]


def row(vector: Array, like: Array) -> Array:
    """`vector[dim]` with leading axes of one, to broadcast against `like[..., dim]`."""
    return vector.reshape((1,) * (like.ndim - 1) + (-1,))


def by_heads(x: Array, weight: Array) -> list[Array]:
    """`x[..., dim]` through a block-diagonal `weight[heads, stripe, n stripe]`: n arrays like x."""
    heads, stripe, width = weight.shape
    sums = jnp.einsum("...hi,hio->...ho", x.reshape(*x.shape[:-1], heads, stripe), weight)
    return [part.reshape(x.shape) for part in jnp.split(sums, width // stripe, axis=-1)]


def lstm_update(
    gates: tuple[Array, Array, Array, Array],
    cell: Array,
    *,
    peepholes: Array | None = None,
    cell_clip: float | None = None,
    gate: Activation = jax.nn.sigmoid,
    candidate: Activation = jnp.tanh,
    output: Activation = jnp.tanh,
) -> tuple[Array, Array]:
    """The new `(h, c)` from the gate sums `(i, f, g, o)`; `peepholes[3, dim]` is i, f, o."""
    i, f, g, o = gates
    if peepholes is not None:
        i, f = i + row(peepholes[0], cell) * cell, f + row(peepholes[1], cell) * cell
    cell = gate(f) * cell + gate(i) * candidate(g)
    if cell_clip:
        cell = jnp.clip(cell, -cell_clip, cell_clip)
    if peepholes is not None:
        o = o + row(peepholes[2], cell) * cell
    return gate(o) * output(cell), cell


def gate_sums(params: Params, x: Array, h: Array) -> Array:
    """`x @ input_weight + bias + h @ recurrent_weight`."""
    return x @ params["input_weight"] + row(params["bias"], x) + h @ params["recurrent_weight"]


def lstm_step(
    params: Params, state: tuple[Array, Array], x: Array, cell_clip: float | None = None
) -> tuple[tuple[Array, Array], Array]:
    """One LSTM step, with `peepholes` and `projection` if `params` has them."""
    i, f, g, o = jnp.split(gate_sums(params, x, state[0]), 4, axis=-1)
    h, c = lstm_update(
        (i, f, g, o), state[1], peepholes=params.get("peepholes"), cell_clip=cell_clip
    )
    if "projection" in params:
        h = h @ params["projection"]
    return (h, c), h


def gru_step(params: Params, h: Array, x: Array) -> tuple[Array, Array]:
    """One GRU step, with the reset gate applied after the recurrent product."""
    xr, xz, xn = jnp.split(x @ params["input_weight"] + row(params["bias"], x), 3, axis=-1)
    bias = jnp.pad(params["candidate_bias"], (2 * h.shape[-1], 0))
    hr, hz, hn = jnp.split(h @ params["recurrent_weight"] + row(bias, h), 3, axis=-1)
    update = jax.nn.sigmoid(xz + hz)
    h = (1 - update) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + update * h
    return h, h


def gru_reset_first_step(params: Params, h: Array, x: Array) -> tuple[Array, Array]:
    """One GRU step, with the reset gate applied before the recurrent product."""
    xr, xz, xn = jnp.split(x @ params["input_weight"] + row(params["bias"], x), 3, axis=-1)
    gate_weight, candidate_weight = jnp.split(params["recurrent_weight"], [2 * h.shape[-1]], axis=1)
    hr, hz = jnp.split(h @ gate_weight, 2, axis=-1)
    update = jax.nn.sigmoid(xz + hz)
    h = (1 - update) * jnp.tanh(xn + (jax.nn.sigmoid(xr + hr) * h) @ candidate_weight) + update * h
    return h, h
