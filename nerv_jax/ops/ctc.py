"""Connectionist temporal classification: the summed probability of a label sequence's paths."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.ops.borders import Borders
from nerv_jax.ops.recurrence import recur

# Stands for log 0, whose differences would be NaN.
_NEVER = -1e30


def ctc_loss(
    logits: Array, valid: Array, labels: Array, is_label: Array, blank: int, tuning: Tuning
) -> Array:
    """`-log P(labels)`, `[batch]`, from `logits[time, batch, classes]` and `labels[n, batch]`.

    `valid` and `is_label` mark what is real. Labels that no path gives have an infinite loss and
    no gradient; one that is the blank or no class gives NaN.
    """
    classes = logits.shape[-1]
    is_wrong = (is_label & ((labels >= classes) | (labels == blank))).any(axis=0)
    order = jnp.argsort(~is_label, axis=0, stable=True)
    labels = jnp.clip(jnp.take_along_axis(labels, order, axis=0).T, 0, classes - 1)
    counts = is_label.sum(axis=0)
    logits = jnp.maximum(logits, _NEVER)
    if tuning.reference:
        import optax  # which serving a model would otherwise wait for

        unused = jnp.arange(labels.shape[1])[None] >= counts[:, None]
        with jax.default_matmul_precision("highest"):
            loss = optax.ctc_loss(
                logits.swapaxes(0, 1), 1.0 * ~valid.T, labels, 1.0 * unused,
                blank_id=blank, log_epsilon=_NEVER,
            )  # fmt: skip
    else:
        labels = labels[:, : logits.shape[0]]  # no more can fit, so the rest is mostly padding
        kept = jnp.minimum(counts, labels.shape[1])
        loss = -_log_total(jax.nn.log_softmax(logits), valid, labels, kept, blank, tuning)
        loss = jnp.where(kept < counts, jnp.inf, loss)
    return jnp.where(is_wrong, jnp.nan, jnp.where(loss > -_NEVER / 2, jnp.inf, loss))


def _log_total(
    scores: Array, valid: Array, labels: Array, counts: Array, blank: int, tuning: Tuning
) -> Array:
    """Column k of the state holds the paths that are in the blank before label k, and in it."""
    labels = jnp.pad(labels, ((0, 0), (0, 1)))
    repeats = labels == jnp.roll(labels, 1, axis=1)
    never = jnp.full(labels.shape, _NEVER, scores.dtype)

    def ready(in_blank: Array, in_label: Array) -> Array:
        return _log_add(in_blank, jnp.concatenate([never[:, :1], in_label[:, :-1]], axis=1))

    def step(state: Any, frame: Any) -> tuple[Any, None]:
        (in_blank, in_label), (of_blank, of_labels) = state, frame
        before = ready(in_blank, in_label)
        entering = jnp.where(repeats, in_blank, before)  # only a blank parts equal labels
        return (before + of_blank, _log_add(in_label, entering) + of_labels), None

    frames = scores[..., blank : blank + 1], jnp.take_along_axis(scores, labels[None], axis=-1)
    start = never.at[:, 0].set(0), never
    borders = Borders.unbroken(*valid.shape)._replace(valid=valid)
    state, _ = recur(step, start, start, frames, borders, tuning)
    return jnp.take_along_axis(ready(*state), counts[:, None], axis=1)[:, 0]


def _log_add(first: Array, second: Array) -> Array:
    top = lax.stop_gradient(jnp.maximum(first, second))
    return top + jnp.log(jnp.exp(first - top) + jnp.exp(second - top))
