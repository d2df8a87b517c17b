"""Softmax cross-entropy against class ids, alone or fused with the layer that makes the logits."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.compiler.scan import scan
from nerv_jax.compiler.tuning import Tuning

_ROWS_A_STEP = range(32, 7, -1)
_LOOP_WORK = 10**8  # multiplications that make a loop worth compiling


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
    loss = functools.partial(_loss, "vd" if transposed else "dv", tuning, weight, bias)
    if jax.export.is_symbolic_dim(rows.shape[0]):  # blocks need a known size
        return cross_entropy(
            rows @ (weight.T if transposed else weight) + bias[None], targets
        ).reshape(ids.shape)
    logits = len(rows) * len(bias)
    if logits <= tuning.logit_limit():
        return loss(rows, targets).reshape(ids.shape)
    # Once they are computed twice anyway, small blocks cost little more and save much memory.
    blocks = -(-4 * logits // tuning.logit_limit())
    size = -(-len(rows) // blocks)
    if size > _ROWS_A_STEP[0]:
        size -= size % _ROWS_A_STEP[0]
    extra = -len(rows) % size
    split = (
        jnp.pad(rows, ((0, extra), (0, 0))).reshape(-1, size, rows.shape[1]),
        jnp.pad(targets, (0, extra)).reshape(-1, size),
    )
    losses = lax.map(jax.checkpoint(lambda block: loss(*block), prevent_cse=False), split)
    return losses.reshape(-1)[: len(rows)].reshape(ids.shape)


def _loss(layout: str, tuning: Tuning, weight: Array, bias: Array, x: Array, ids: Array) -> Array:
    """A large loss on a CPU is a loop over rows, which finds the logits still in the cache."""
    rows = next((count for count in _ROWS_A_STEP if len(x) % count == 0), 0)
    if not rows or len(x) * weight.size < _LOOP_WORK or not tuning.expects_native_loop():
        return _fused(layout, tuning, weight, bias, x, ids)

    def step(_: None, frame: tuple[Array, Array]) -> tuple[None, Array]:
        logits = _logits(layout, tuning, frame[0], weight) + bias[None]
        top = lax.stop_gradient(logits.max(axis=-1))
        is_target = jnp.arange(len(bias))[None] == frame[1][:, None]
        total = jnp.exp(logits - top[:, None]).sum(axis=-1)
        return None, jnp.log(total) + top - jnp.where(is_target, logits, 0).sum(axis=-1)

    frames = x.reshape(-1, rows, x.shape[1]), ids.reshape(-1, rows)
    _, losses = scan(step, None, frames, tuning=dataclasses.replace(tuning, loop=None))
    return jnp.where((ids >= 0) & (ids < len(bias)), losses.reshape(-1), jnp.nan)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _fused(layout: str, tuning: Tuning, weight: Array, bias: Array, x: Array, ids: Array) -> Array:
    return cross_entropy(_logits(layout, tuning, x, weight) + bias[None], ids)


@_fused.defjvp
def _fused_tangent(layout: str, tuning: Tuning, given: Any, tangents: Any) -> Any:
    (weight, bias, x, ids), (of_weight, of_bias, of_x, _) = given, tangents
    logits = _logits(layout, tuning, x, weight) + bias[None]
    top = lax.stop_gradient(logits.max(axis=-1))
    unnormalised = jnp.exp(logits - top[:, None])
    total = unnormalised.sum(axis=-1)
    # The bias is the weight of a constant input. A sum down such long rows is far slower on a CPU.
    axis = layout.index("d")
    of_both = jnp.concatenate([of_weight, jnp.expand_dims(of_bias, axis)], axis)
    change = _logits(layout, tuning, jnp.pad(x, ((0, 0), (0, 1)), constant_values=1), of_both)
    change += _logits(layout, tuning, of_x, weight)
    is_target = lax.broadcasted_iota(ids.dtype, logits.shape, 1) == ids[:, None]
    of_loss = (unnormalised * change).sum(-1) / total - jnp.where(is_target, change, 0).sum(-1)
    return jnp.log(total) + top - _pick(logits, ids), of_loss


def _logits(layout: str, tuning: Tuning, x: Array, weight: Array) -> Array:
    with tuning.products():
        return jnp.einsum(f"rd,{layout}->rv", x, weight)


def _pick(logits: Array, ids: Array) -> Array:
    safe = jnp.where(ids < 0, logits.shape[-1], ids)
    return jnp.take_along_axis(logits, safe[..., None], axis=-1, mode="fill")[..., 0]
