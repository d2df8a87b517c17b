"""Recurrences under flags: the state resets at borders and stands still on padding."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.compiler.scan import StepFunction, scan_some
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.ops.borders import Borders, select, zero_padding


def recur(
    step: StepFunction,
    initial: Any,
    state: Any,
    xs: Any,
    borders: Borders,
    tuning: Tuning,
    *,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `step(state, x) -> (state, y)` over `xs[time, batch, ...]`; give the state and the ys.

    Leaves of the state are `[batch, ...]`. It is `state` at first and `initial` at each border.
    The ys of padding frames mean nothing.
    """

    def masked(old: Any, frame: tuple[Any, Array, Array]) -> tuple[Any, Any]:
        x, valid, reset = frame
        old = select(reset, initial, old)
        new, y = step(old, x)
        new = jax.tree.map(lambda a, b: a.astype(b.dtype), new, old)
        return select(valid, new, old), y

    state = jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), state, initial)
    resets = borders.end if reverse else borders.start
    matters = borders.valid | resets
    return scan_some(masked, state, (xs, borders.valid, resets), matters, reverse, tuning)


def linear_recurrence(
    decay: Array, term: Array, state: Array, borders: Borders, tuning: Tuning, limit: float | None
) -> tuple[Array, Array]:
    """`h[t] = decay[t] * h[t-1] + term[t]` from `state[batch, dim]`, by a parallel scan.

    Errors that must be clipped to ±`limit` at each step take a scan in order, as does a length
    that `jax.export` has left free.
    """
    if tuning.reference or limit or jax.export.is_symbolic_dim(decay.shape[0]):
        return recur(
            lambda h, x: (x[0] * clip_errors(h, limit) + x[1],) * 2,
            jnp.zeros_like(state),
            state,
            (decay, term),
            borders,
            tuning,
        )

    def compose(first: tuple[Array, Array], then: tuple[Array, Array]) -> tuple[Array, Array]:
        return first[0] * then[0], then[0] * first[1] + then[1]

    decay = select(borders.valid, zero_padding(~borders.start, decay), 1.0)
    decays, terms = lax.associative_scan(compose, (decay, zero_padding(borders.valid, term)))
    states = decays * state[None] + terms
    return states[-1], states


def clip_errors(values: Any, limit: float | None) -> Any:
    """`values` unchanged, with each element of the gradient that flows back kept in ±`limit`."""
    if not limit:
        return values
    return jax.tree.map(lambda x: _clipped(limit, x) if _is_float(x) else x, values)


def _is_float(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _clipped(limit: float, x: Array) -> Array:
    return x


_clipped.defvjp(lambda _, x: (x, None), lambda limit, _, error: (jnp.clip(error, -limit, limit),))
