"""What a search is, and how one step of it chooses among the continuations of its hypotheses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.decode.stepwise import Stepwise

_BLOCK = 128


@dataclass(frozen=True)
class Search:
    """What a compiled search depends on.

    Attributes:
        models: an ensemble, whose log-probabilities are added with `weights`.
        eos: the id that ends a hypothesis, or None if only the limit does.
        banned: an id that is never chosen.
        alignments: keep the first model's shown port.
        only_best: stop once the winner is sure.
        rule: "shrink": a hypothesis that ends takes its place in the beam with it, as in Nematus
            and Marian. "refill", Paddle's: each open one offers its `beam` best words, those that
            end take no place, and they are forgotten if they rank below all that stay open.
            "sample": each place draws its own words, among the `top_k` best.
        narrows_from: a batch of at least so many slots goes on as a smaller one, compiled anew,
            when most sequences have finished.
    """

    models: tuple[Stepwise, ...]
    weights: tuple[float, ...]
    beam: int
    eos: int | None
    banned: int | None = None
    alignments: bool = False
    only_best: bool = False
    rule: str = "shrink"
    top_k: int | None = None
    narrows_from: int = 0


class Candidates(NamedTuple):
    """Continuations `[beam, batch, count]`; `scores` has a further axis, of the models."""

    words: Array
    totals: Array
    scores: Array


def candidates(
    search: Search, logits: Sequence[Array], totals: Array, must_end: Array, noise: Array | None
) -> Candidates:
    """The best continuations of each hypothesis, from each model's `[beam, batch, words]`.

    With `noise`, there is one: the best after that is added. A total of -inf marks what is out.
    """
    size = logits[0].shape[-1]
    # Without the barrier, XLA makes a copy of the logits for each of their readers.
    logits = lax.optimization_barrier([_in_whole_blocks(x) for x in logits])
    first, *rest = (weight * x for weight, x in zip(search.weights, logits, strict=True))
    joint = sum(rest, first)
    if noise is None:
        # One more than the beam, since the banned word is struck out afterwards.
        words = largest(joint, min(search.beam + (search.banned is not None), size))[1]
    else:
        joint = joint[..., :size]
        if search.banned is not None:
            joint = joint.at[..., search.banned].set(-jnp.inf)
        if search.top_k and search.top_k < size:
            joint = jnp.where(joint < largest(joint, search.top_k)[0][..., -1:], -jnp.inf, joint)
        words = (joint + noise).argmax(axis=-1, keepdims=True).astype(jnp.int32)
    words = jnp.where(must_end[None, :, None], search.eos or 0, words)
    scores = [
        jnp.take_along_axis(x, words, axis=-1)
        - (0 if model.probabilities else jax.nn.logsumexp(x, axis=-1, keepdims=True))
        for model, x in zip(search.models, logits, strict=True)
    ]
    longer = totals[..., None] + sum(w * x for w, x in zip(search.weights, scores, strict=True))
    is_repeat = must_end[None, :, None] & (jnp.arange(words.shape[-1]) > 0)[None, None]
    is_out = is_repeat | (words == search.banned) | (totals == -jnp.inf)[..., None]
    return Candidates(words, jnp.where(is_out, -jnp.inf, longer), jnp.stack(scores, axis=-1))


def best_of(totals: Array, count: int) -> tuple[Array, Array, Array]:
    """The `count` highest of each slot of `totals[beam, batch, n]`, and their two indices."""
    by_slot = totals.swapaxes(0, 1).reshape(totals.shape[1], -1)
    top, places = (x.T for x in lax.top_k(by_slot, count))
    return top, places // totals.shape[-1], places % totals.shape[-1]


def largest(values: Array, count: int) -> tuple[Array, Array]:
    """`lax.top_k(values[..., n], count)`, looking only in the blocks with the highest maxima."""
    blocks = -(-values.shape[-1] // _BLOCK)
    if blocks <= 2 * count:
        return lax.top_k(values, count)
    lead = values.shape[:-1]
    split = _in_whole_blocks(values).reshape(*lead, blocks, _BLOCK)
    chosen = jnp.sort(lax.top_k(split.max(axis=-1), count)[1])  # so that ties go to the first
    inside = jnp.take_along_axis(split, chosen[..., None], axis=-2)
    top, places = lax.top_k(inside.reshape(*lead, -1), count)
    return top, jnp.take_along_axis(chosen, places // _BLOCK, axis=-1) * _BLOCK + places % _BLOCK


def _in_whole_blocks(values: Array) -> Array:
    widths = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % _BLOCK)]
    return jnp.pad(values, widths, constant_values=-jnp.inf)
