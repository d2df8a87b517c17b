"""The linear-chain conditional random field, on `scores[time, batch, classes]`.

The rows of `weight[classes + 2, classes]` score the first tag, the last, and a move from each tag.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.ops.borders import Borders, select, zero_padding
from nerv_jax.ops.lookup import take_rows
from nerv_jax.ops.recurrence import recur

# Stands for log 0, whose differences would be NaN.
_NEVER = -1e30


def crf_loss(scores: Array, valid: Array, tags: Array, weight: Array, tuning: Tuning) -> Array:
    """`-log P(tags[time, batch])`, `[batch]`, for one sequence a slot. NaN for a tag too high.

    A negative tag is unknown: the paths through every tag at that frame count as right.
    """
    scores, weight = jnp.maximum(scores, _NEVER), jnp.maximum(weight, _NEVER)
    classes = scores.shape[-1]

    def of_fitting_paths() -> Array:
        fits = (tags[..., None] < 0) | (tags[..., None] == jnp.arange(classes)[None, None])
        return _log_total(jnp.where(fits, scores, _NEVER), valid, weight, tuning)

    def of_one_path() -> Array:
        return _path_score(scores, valid, jnp.clip(tags, 0, classes - 1), weight)

    own = lax.cond((valid & (tags < 0)).any(), of_fitting_paths, of_one_path)
    loss = zero_padding(valid.any(axis=0), _log_total(scores, valid, weight, tuning) - own)
    loss = jnp.where(own < _NEVER / 2, jnp.inf, loss)
    return jnp.where((valid & (tags >= classes)).any(axis=0), jnp.nan, loss)


def viterbi(scores: Array, borders: Borders, weight: Array, tuning: Tuning) -> Array:
    """The best tags `[time, batch]` of whole sequences."""
    weight, scores = lax.stop_gradient((weight, scores))
    tuning = dataclasses.replace(tuning, reference=True)

    def forward(best: Array, frame: Any) -> tuple[Array, Any]:
        x, is_first = frame
        ways = best[:, :, None] + weight[None, 2:]
        best = select(is_first, weight[:1], ways.max(axis=1)) + x
        return best, (ways.argmax(axis=1), (best + weight[1:2]).argmax(axis=1))

    def backward(tag: Array, frame: Any) -> tuple[Array, Array]:
        came_from, best_last, is_last = frame
        tag = jnp.where(is_last, best_last, tag)
        return jnp.take_along_axis(came_from, tag[:, None], axis=1)[:, 0], tag

    zeros, no_tag = jnp.zeros_like(scores[0]), jnp.zeros(scores.shape[1], jnp.int32)
    _, ways = recur(forward, zeros, zeros, (scores, borders.start), borders, tuning)
    is_last = borders.end | _is_first(borders.valid[::-1])[::-1]
    return recur(backward, no_tag, no_tag, (*ways, is_last), borders, tuning, reverse=True)[1]


def _is_first(valid: Array) -> Array:
    return valid & (jnp.cumsum(valid, axis=0) == 1)


def _log_total(scores: Array, valid: Array, weight: Array, tuning: Tuning) -> Array:
    def step(paths: Array, frame: Any) -> tuple[Array, None]:
        x, is_first = frame
        entering = jax.nn.logsumexp(paths[:, :, None] + weight[None, 2:], axis=1)
        return select(is_first, weight[:1], entering) + x, None

    zeros, borders = jnp.zeros_like(scores[0]), Borders.unbroken(*valid.shape)._replace(valid=valid)
    paths, _ = recur(step, zeros, zeros, (scores, _is_first(valid)), borders, tuning)
    return jax.nn.logsumexp(paths + weight[1:2], axis=-1)


def _path_score(scores: Array, valid: Array, tags: Array, weight: Array) -> Array:
    latest = lax.cummax(jnp.where(valid, jnp.arange(valid.shape[0])[:, None], 0))
    held = jnp.take_along_axis(tags, latest, axis=0)
    rows = jnp.where(_is_first(valid), 0, 2 + jnp.roll(held, 1, axis=0))
    terms = jnp.take_along_axis(scores, tags[..., None], axis=-1)[..., 0] + weight[rows, tags]
    return zero_padding(valid, terms).sum(axis=0) + take_rows(weight[1], held[-1])
