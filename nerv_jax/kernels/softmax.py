"""Softmax cross-entropy against class ids, alone or fused with the layer that makes the logits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.kernels.tuning import Tuning


def take_rows(table: Array, ids: Array, axis: int = 0) -> Array:
    """`table[ids]`, with NaN for an id out of range where plain indexing would clamp or wrap."""
    return jnp.take(table, jnp.where(ids < 0, table.shape[axis], ids), axis=axis, mode="fill")


def cross_entropy(logits: Array, ids: Array) -> Array:
    """`-log softmax(logits[..., classes])[ids]`: the reference for the fused form."""
    return jax.nn.logsumexp(logits, axis=-1) - _pick(logits, ids)


def output_cross_entropy(
    x: Array, weight: Array, bias: Array, ids: Array, transposed: bool, tuning: Tuning
) -> Array:
    """`cross_entropy(x @ weight + bias, ids)`, holding a bounded number of logits at once.

    `x` is `[..., dim]`, `weight` is `[dim, classes]`, or `[classes, dim]` if `transposed`.
    """
    rows, targets = x.reshape(-1, x.shape[-1]), ids.reshape(-1)
    loss = functools.partial(_fused, "vd" if transposed else "dv", tuning, weight, bias)
    logits = len(rows) * len(bias)
    if logits <= tuning.logit_limit():
        return loss(rows, targets).reshape(ids.shape)
    # Once they are computed twice anyway, small blocks cost little more and save much memory.
    blocks = -(-4 * logits // tuning.logit_limit())
    size = -(-len(rows) // blocks)
    extra = -len(rows) % size
    split = (
        jnp.pad(rows, ((0, extra), (0, 0))).reshape(-1, size, rows.shape[1]),
        jnp.pad(targets, (0, extra)).reshape(-1, size),
    )
    losses = lax.map(jax.checkpoint(lambda block: loss(*block), prevent_cse=False), split)
    return losses.reshape(-1)[: len(rows)].reshape(ids.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(layout: str, tuning: Tuning, weight: Array, bias: Array, x: Array, ids: Array) -> Array:
    return _fused_forward(layout, tuning, weight, bias, x, ids)[0]


def _fused_forward(
    layout: str, tuning: Tuning, weight: Array, bias: Array, x: Array, ids: Array
) -> Any:
    logits = tuning.contract(f"rd,{layout}->rv", x, weight) + bias[None]
    top = lax.stop_gradient(logits.max(axis=-1))
    unnormalised = jnp.exp(logits - top[:, None])
    total = unnormalised.sum(axis=-1)
    loss = jnp.log(total) + top - _pick(logits, ids)
    return loss, (weight, bias, x, ids, unnormalised, total)


def _fused_backward(layout: str, tuning: Tuning, saved: Any, error: Array) -> Any:
    weight, bias, x, ids, unnormalised, total = saved
    is_target = lax.broadcasted_iota(ids.dtype, unnormalised.shape, 1) == ids[:, None]
    back = unnormalised * (error / total)[:, None] - jnp.where(is_target, error[:, None], 0)
    # The bias is the weight of a constant input. A sum down such long rows is far slower on a CPU.
    both = tuning.contract(
        f"rd,rv->{layout}", jnp.pad(x, ((0, 0), (0, 1)), constant_values=1), back
    )
    for_weight, for_bias = jnp.split(both, [x.shape[1]], axis=layout.index("d"))
    return (
        for_weight.astype(weight.dtype),
        for_bias.reshape(-1).astype(bias.dtype),
        tuning.contract(f"rv,{layout}->rd", back, weight).astype(x.dtype),
        None,
    )


_fused.defvjp(_fused_forward, _fused_backward)


def draw_classes(key: Array, count: int, classes: int) -> Array:
    """`count` ids from Zipf's law, which suits a vocabulary sorted by frequency."""
    drawn = jnp.expm1(jax.random.uniform(key, (count,)) * jnp.log1p(classes))
    return jnp.minimum(drawn.astype(jnp.int32), classes - 1)


def sampled_cross_entropy(
    target_logits: Array, drawn_logits: Array, ids: Array, drawn: Array, classes: int
) -> Array:
    """An estimate of the loss from `target_logits[...]` and `drawn_logits[..., count]`.

    The normaliser is the target's own term plus an importance-sampled sum over the other classes.
    """
    drawn = drawn.reshape((1,) * ids.ndim + (-1,))
    expected_count = drawn.size * jnp.log1p(1 / (drawn + 1)) / jnp.log1p(classes)
    others = jnp.where(drawn == ids[..., None], -jnp.inf, drawn_logits - jnp.log(expected_count))
    terms = jnp.concatenate([target_logits[..., None], others], axis=-1)
    return jax.nn.logsumexp(terms, axis=-1) - target_logits


def _pick(logits: Array, ids: Array) -> Array:
    safe = jnp.where(ids < 0, logits.shape[-1], ids)
    return jnp.take_along_axis(logits, safe[..., None], axis=-1, mode="fill")[..., 0]
