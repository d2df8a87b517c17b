"""The matrix memory of the mLSTM (Beck et al., 2024): one step of it, and many steps at once.

The input gate is an exponential, so the memory is held divided by `exp(scale)`. Any scale gives
the same outputs, and so it needs no gradient. Ours is never negative, which keeps `exp(-scale)`
finite however far the gate closes.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from nerv_jax.ops.borders import Borders, select

# The logarithm of a closed gate. Unlike -inf it can be subtracted from itself.
CLOSED = -1e30
# Where a query is 0, a smaller divisor would overflow when the derivative squares it.
_LARGEST_SCALE = 40.0
_SHORT_SPAN, _LONG_SPAN = 32, 64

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
    divisor = _divisor((frame.query * keys).sum(-1), scale)
    return (matrix, keys, scale), read * (1 / divisor)[..., None]


def in_spans(memory: Memory, frames: Frames, borders: Borders) -> tuple[Memory, Array]:
    """`step` over `[time, batch, ...]`, with the memory formed only between spans of frames."""
    matrix, keys, scale = memory
    steps = len(borders.valid)
    # A span about as long as a head is wide balances its own square against the matrix.
    count = -(-steps // (_SHORT_SPAN if keys.shape[-1] <= _SHORT_SPAN else _LONG_SPAN))
    length = -(-steps // count)

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, count * length - steps)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(count, length, *x.shape[1:])

    spans = jax.tree.map(cut, (frames, borders.valid, borders.start))
    one = _one(scale)[..., None]
    memory = matrix * one[..., None], keys * one, lax.stop_gradient(scale)
    memory, outputs = lax.scan(_span, memory, spans)
    return memory, outputs.reshape(-1, *outputs.shape[2:])[:steps]


# The backward pass keeps the dear values, and reads the frames again for the others.
@functools.partial(
    jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names("dear")
)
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
    late, early = lax.stop_gradient((decay, write))
    within = jnp.where(sees, late[..., None] - late[..., None, :] + early[..., None, :], CLOSED)
    before = jnp.where(sequence == 0, late + old_scale[..., None], CLOSED)
    scale = _dear(lax.stop_gradient(jnp.maximum(jnp.maximum(within.max(-1), before), 0)))
    shares = _dear(jnp.exp(within - scale[..., None]))
    kept = jnp.exp(lax.stop_gradient(before) - scale)
    # A share is a factor of its writer's times one of its reader's. So the gates' gradients can
    # pass through those two, and need no sums over all pairs.
    key, reader = key * _one(write - decay)[..., None], _one(decay)

    weights = _dear(shares * jnp.einsum("bhtk,bhsk->bhts", query, key))
    read = _dear(weights @ value + kept[..., None] * (query @ matrix))
    total = _dear(weights.sum(-1) + kept * (query * keys[:, :, None]).sum(-1))
    outputs = read * (reader / _divisor(reader * total, scale))[..., None]

    key, kept = (shares[:, :, -1] * reader[..., -1:])[..., None] * key, (kept * reader)[..., -1:]
    matrix = kept[..., None] * matrix + jnp.einsum("bhsk,bhsv->bhkv", key, value)
    return (matrix, kept * keys + key.sum(2), scale[..., -1]), jnp.moveaxis(outputs, 2, 0)


def _dear(x: Array) -> Array:
    return checkpoint_name(x, "dear")


def _one(x: Array) -> Array:
    """1, with the derivatives that a factor of `exp(x)` would bring."""
    return jnp.exp(x - lax.stop_gradient(x))


def _divisor(total: Array, scale: Array) -> Array:
    return jnp.maximum(jnp.abs(total), jnp.exp(-jnp.minimum(scale, _LARGEST_SCALE)))
