"""A function of the frames at fixed offsets, with zeros outside a sequence, for a whole chunk."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.ops.borders import Borders, zero_padding

_FAR = 2**30


def over_taps(
    function: Callable[[Array], Any],
    values: Array,
    history: Array,
    borders: Borders,
    offsets: Sequence[int],
) -> tuple[Any, Array]:
    """`function` of the taps `[time, batch, offsets, dim]` of `values`, and the next history.

    `history[batch, reach, dim]` holds the frames before this chunk, oldest first. The real frames
    are moved together once, so that a tap is one whole step of all slots, and cheap to gather.
    """
    (steps, batch, dim), reach = values.shape, history.shape[1]
    order, slots = jnp.argsort(~borders.valid, axis=0, stable=True), jnp.arange(batch)[None]
    rank = jnp.cumsum(borders.valid, axis=0, dtype=jnp.int32) - 1
    time, count = jnp.arange(steps)[:, None], rank[-1:] + 1
    first = lax.cummax(jnp.where(borders.start[order, slots], time, -_FAR))
    is_last = borders.end[order, slots] | (time >= count - 1)
    last = lax.cummin(jnp.where(is_last, time, _FAR), reverse=True)
    after = jnp.zeros((max(0, *offsets), batch, dim), values.dtype)
    line = jnp.concatenate([history.swapaxes(0, 1), values[order, slots], after])

    wanted = time + np.array(offsets, np.int32)[None]
    is_inside = (wanted[:, None] >= first[..., None]) & (wanted[:, None] <= last[..., None])
    outputs = function(zero_padding(is_inside, line[reach + wanted].swapaxes(1, 2)))
    kept = count + jnp.arange(reach)[:, None]
    history = zero_padding(kept - reach >= first[-1:], line[kept, slots]).swapaxes(0, 1)
    return jax.tree.map(lambda y: y[jnp.maximum(rank, 0), slots], outputs), history
