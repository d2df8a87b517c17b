"""The matrix memory of the mLSTM (Beck et al., 2024): one step of it, and many steps at once.

The input gate is an exponential, so the memory is held divided by `exp(scale)`. Any scale gives
the same outputs, and so it needs no gradient. Ours is never negative, which keeps `exp(-scale)`
finite however far the gate closes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.kernels.borders import Borders, select

# The logarithm of a closed gate. Unlike -inf it can be subtracted from itself.
CLOSED = -1e30
# Where a query is 0, a smaller divisor would overflow when the derivative squares it.
_LARGEST_SCALE = 40.0
_SPAN = 64

# The matrix `[batch, heads, key, value]`, the sum of the keys and the scale.
Memory = tuple[Array, Array, Array]


class Frames(NamedTuple):
    """Vectors `[..., heads, dim]`, and the logarithms of the two gates `[..., heads]`."""

    query: Array
    key: Array
    value: Array
    write: Array
    keep: Array


def step(memory: Memory, frame: Frames) -> tuple[Memory, Array]:
    """Write one frame `[batch, ...]`, and read with its query."""
    matrix, keys, old_scale = memory
    scale = lax.stop_gradient(jnp.maximum(jnp.maximum(frame.keep + old_scale, frame.write), 0))
    kept = jnp.exp(frame.keep + (old_scale - scale))[..., None]
    key = jnp.exp(frame.write - scale)[..., None] * frame.key
    matrix = kept[..., None] * matrix + key[..., None] * frame.value[..., None, :]
    keys = kept * keys + key
    read = (frame.query[..., None] * matrix).sum(-2)
    return (matrix, keys, scale), _normalised(read, (frame.query * keys).sum(-1), scale)


def in_spans(memory: Memory, frames: Frames, borders: Borders) -> tuple[Memory, Array]:
    """`step` over `[time, batch, ...]`, with the memory formed only between spans of frames."""
    steps = len(borders.valid)
    count = -(-steps // _SPAN)
    length = -(-steps // count)

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, count * length - steps)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(count, length, *x.shape[1:])

    spans = jax.tree.map(cut, (frames, borders.valid, borders.start))
    memory, outputs = lax.scan(_span, memory, spans)
    return memory, outputs.reshape(-1, *outputs.shape[2:])[:steps]


def _span(memory: Memory, span: tuple[Frames, Array, Array]) -> tuple[Memory, Array]:
    """Within a span, each frame attends to the earlier ones of its sequence."""
    matrix, keys, old_scale = memory
    frames, valid, start = span
    frames = frames._replace(
        write=select(valid, frames.write, CLOSED), keep=select(valid & ~start, frames.keep, 0.0)
    )
    query, key, value, write, keep = (jnp.moveaxis(x, 0, 2) for x in frames)
    sequence = jnp.cumsum(start, axis=0, dtype=jnp.int32).T[:, None]
    sees = jnp.tril(sequence[..., None] == sequence[..., None, :])

    # The logarithms of each frame's share in each later one, and of the old memory's share.
    decay = jnp.cumsum(keep, axis=-1)
    within = jnp.where(sees, decay[..., None] - decay[..., None, :] + write[..., None, :], CLOSED)
    before = jnp.where(sequence == 0, decay + old_scale[..., None], CLOSED)
    scale = lax.stop_gradient(jnp.maximum(jnp.maximum(within.max(-1), before), 0))
    shares, kept = jnp.exp(within - scale[..., None]), jnp.exp(before - scale)

    weights = shares * jnp.einsum("bhtk,bhsk->bhts", query, key)
    query = kept[..., None] * query
    read = weights @ value + query @ matrix
    total = weights.sum(-1) + (query * keys[:, :, None]).sum(-1)

    key, kept = shares[:, :, -1, :, None] * key, kept[..., -1:]
    matrix = kept[..., None] * matrix + jnp.einsum("bhsk,bhsv->bhkv", key, value)
    memory = matrix, kept * keys + key.sum(2), scale[..., -1]
    return memory, jnp.moveaxis(_normalised(read, total, scale), 2, 0)


def _normalised(read: Array, total: Array, scale: Array) -> Array:
    one = jnp.exp(-jnp.minimum(scale, _LARGEST_SCALE))
    return read * (1 / jnp.maximum(jnp.abs(total), one))[..., None]
