"""Frame flags, and the sequence borders that they describe."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# NERV's values; its SEQ_NORM is the two bits "has input" and "has label".
SEQ_NORM = 3
SEQ_START = 4
SEQ_END = 8
# Ours: a real frame whose label is to be ignored.
UNLABELLED = 16


class Borders(NamedTuple):
    """Boolean masks `[time, batch]`: real frames, and those that start and end a sequence."""

    valid: Array
    start: Array
    end: Array

    @classmethod
    def from_flags(cls, flags: Array, is_open: Array) -> tuple["Borders", Array]:
        """The borders, and which slots are left in mid-sequence for the next chunk.

        `is_open[batch]` says the same of the chunk before. Either flag makes a border: the
        frame after an end starts a sequence, and the frame before a start ends one.
        """
        valid = (flags & SEQ_NORM) != 0
        start = valid & ((flags & SEQ_START) != 0)
        end = valid & ((flags & SEQ_END) != 0)
        closed = _held(end, valid, ~is_open)
        starts_next = _held(start[::-1], valid[::-1], jnp.zeros_like(is_open))[-2::-1]
        return cls(valid, start | (valid & closed[:-1]), end | (valid & starts_next)), ~closed[-1]

    @classmethod
    def of_whole(cls, flags: Array, is_open: Array) -> tuple["Borders", Array]:
        """`from_flags` where each slot is empty, or begins with its one sequence, which is marked
        at both ends. It has no scan over time, and so compiles much sooner."""
        valid, start, end = ((flags & bits) != 0 for bits in (SEQ_NORM, SEQ_START, SEQ_END))
        return cls(valid, start, end), is_open & ~valid[0]

    @classmethod
    def unbroken(cls, steps: int, batch: int) -> "Borders":
        """Real frames that all continue one sequence."""
        no = jnp.zeros((steps, batch), bool)
        return cls(~no, no, no)

    @property
    def flags(self) -> Array:
        """The same as flag words."""
        return SEQ_NORM * self.valid + SEQ_START * self.start + SEQ_END * self.end

    def flipped(self) -> "Borders":
        """The borders of the frames in reverse order."""
        return Borders(self.valid[::-1], self.end[::-1], self.start[::-1])


def _held(mark: Array, valid: Array, first: Array) -> Array:
    """`[time + 1, batch]`: `mark` at the last real frame before each step, else `first`."""
    steps = jnp.arange(1, mark.shape[0] + 1, dtype=jnp.int32)[:, None]
    coded = jnp.where(valid, 2 * steps + mark, 0)
    return lax.cummax(jnp.concatenate([first[None].astype(jnp.int32), coded])) % 2 == 1


def select(mask: Array, chosen: Any, otherwise: Any) -> Any:
    """`jnp.where` over pytrees, with `mask` on the leading axes."""
    return jax.tree.map(lambda a, b: jnp.where(_widened(mask, a), a, b), chosen, otherwise)


def zero_padding(valid: Array, values: Array) -> Array:
    """`values` with zeros where `valid`, on its leading axes, is false. NaN goes too."""
    return jnp.where(_widened(valid, values), values, jnp.zeros((), values.dtype))


def fill_padding(valid: Array, values: Array) -> Array:
    """`values` with a copy of a real frame in place of padding.

    A function that is singular at zero, such as a logarithm, would otherwise turn the zero
    gradient of a padding frame into NaN.
    """
    if valid.size == 1:  # there is no other frame, and the native loop could not search for one
        return jnp.where(_widened(valid, values), values, lax.stop_gradient(values))
    marks, frames = valid, values
    while marks.ndim > 1:  # to the first step with a real frame
        first = jnp.argmax(marks.any(axis=tuple(range(1, marks.ndim))))
        marks, frames = marks[first], frames[first]
    # A sum, since the batch may be divided among devices, where it cannot be indexed.
    is_first = jnp.arange(marks.shape[0]) == jnp.argmax(marks)
    real = zero_padding(is_first, frames).sum(0, values.dtype)
    return jnp.where(_widened(valid, values), values, lax.stop_gradient(real)[(None,) * valid.ndim])


def _widened(mask: Array, like: Array) -> Array:
    return mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim))
