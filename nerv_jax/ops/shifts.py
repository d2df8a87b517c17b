"""Reading other frames of the same sequence. Offsets count real frames, never padding."""

import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.ops.borders import Borders, select

_NEVER = -(2**30)


def delay(values: Array, history: Array, initial: Array, borders: Borders) -> tuple[Array, Array]:
    """`values[time, batch, dim]` as they were `d` frames earlier, and the next history.

    `history[batch, d, dim]` holds the frames before this chunk, oldest first, and
    `initial[batch, dim]` stands for frames before the start of a sequence.
    """
    steps = history.shape[1]
    rank, first = _ranks(borders)
    line = jnp.concatenate([history.swapaxes(0, 1), _real_frames_first(values, borders)])
    # The next history is what `d` more frames would read, so both come from one gather.
    rank = jnp.concatenate([rank, rank[-1:] + 1 + jnp.arange(steps)[:, None]])
    first = jnp.concatenate([first, jnp.repeat(first[-1:], steps, axis=0)])
    read = select(rank - steps >= first, _take(line, rank), initial[None])
    return read[: values.shape[0]], read[values.shape[0] :].swapaxes(0, 1)


def neighbours(values: Array, borders: Borders, offsets: tuple[int, ...]) -> tuple[Array, Array]:
    """Frames at `t + offset` within whole sequences, repeating the edge frames.

    Returns `[time, batch, len(offsets), dim]`, and `[time, batch, len(offsets)]` with how far
    each offset overshot: negative before the start, positive past the end, else zero.
    """
    rank, first = _ranks(borders)
    count = rank[-1:] + 1
    last = count - 1 - jnp.maximum(_ranks(borders.flipped())[1][::-1], 0)
    wanted = rank[..., None] + jnp.array(offsets)[None, None]
    inside = jnp.clip(wanted, jnp.maximum(first, 0)[..., None], last[..., None])
    slots = jnp.arange(values.shape[1])[None, :, None]
    return _real_frames_first(values, borders)[jnp.maximum(inside, 0), slots], wanted - inside


def _ranks(borders: Borders) -> tuple[Array, Array]:
    """Each frame's place among its slot's real frames, and that of its sequence's start."""
    rank = jnp.cumsum(borders.valid, axis=0, dtype=jnp.int32) - 1
    return rank, lax.cummax(jnp.where(borders.start, rank, _NEVER))


def _real_frames_first(values: Array, borders: Borders) -> Array:
    return _take(values, jnp.argsort(~borders.valid, axis=0, stable=True))


def _take(values: Array, steps: Array) -> Array:
    return jnp.take_along_axis(values, jnp.maximum(steps, 0)[..., None], axis=0, mode="clip")
