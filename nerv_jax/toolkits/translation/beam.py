"""The shrinking beam search of Nematus, Amun and Marian, for a batch of sentences.

The search runs on the device in rounds of many steps. Between rounds the host drops finished
sentences from the batch, and at the end it follows the back pointers.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.errors import DataError
from nerv_jax.kernels.tuning import Tuning
from nerv_jax.layers.base import Params
from nerv_jax.toolkits.translation.stepwise import Memory, Past, Stepwise

_ROUND = 32
_FEWEST_SLOTS = 4  # below this a step costs as much as reading the weights
_BLOCK = 128


@dataclass(frozen=True)
class Search:
    """What a compiled search depends on. With `only_best` it stops once the winner is sure."""

    models: tuple[Stepwise, ...]
    weights: tuple[float, ...]
    beam: int
    eos: int
    banned: int | None
    alignments: bool = False
    only_best: bool = False


class Hypothesis(NamedTuple):
    """`words` end in EOS unless the limit cut them; `alignment` is `[words, source]` or None."""

    words: list[int]
    score: float
    model_scores: tuple[float, ...]
    alignment: np.ndarray | None


class _Beams(NamedTuple):
    """Leaves are `[beam, batch, ...]` or `[batch]`. A closed place has a total of -inf."""

    pasts: list[Past]
    totals: Array
    sums: Array  # of each model's own log-probabilities
    room: Array  # how many hypotheses may still finish
    best: Array  # the ranking score of the best that has
    limit: Array
    is_empty: Array


class _Step(NamedTuple):
    """The candidates that one step kept, `[beam, batch, ...]`."""

    words: Any
    parents: Any
    finished: Any
    totals: Any
    sums: Any
    alignment: Any


def beam_search(
    search: Search,
    params: Sequence[Params],
    source: np.ndarray,
    flags: np.ndarray,
    limits: np.ndarray,
    normalize: float,
) -> list[list[Hypothesis]]:
    """The hypotheses of each slot of `source[time, batch]`, best first by `total / length**α`.

    `limits[batch]` bounds the steps, and is 0 for a slot without a sentence.
    """
    memories, beams = _start(search.models, search.beam, params, source, flags, limits)
    owners = np.arange(len(limits))
    histories: list[list[_Step]] = [[] for _ in owners]
    time = 0
    while is_open := np.flatnonzero(np.asarray(beams.room)).tolist():
        if len(is_open) <= _fewer(len(owners)):
            kept = np.argsort(np.asarray(beams.room) == 0, kind="stable")[: _fewer(len(owners))]
            (memories, beams), owners = _slots((memories, beams), kept), owners[kept]
            continue
        beams, steps, count = _round(search, params, memories, beams, time, float(normalize))
        steps, time = jax.device_get(steps), time + int(count)
        for slot in is_open:
            own = (None if x is None else x[: int(count), :, slot] for x in steps)
            histories[owners[slot]].append(_Step(*own))
    return [_hypotheses(history, normalize) if history else [] for history in histories]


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


def _fewer(slots: int) -> int:
    """The next smaller batch, or 0 if there is none. Each size costs a compilation."""
    return slots // 4 if slots // 4 >= _FEWEST_SLOTS else 0


def _slots(tree: Any, kept: np.ndarray) -> Any:
    return jax.device_put(
        jax.tree.map(lambda x: np.take(np.asarray(x), kept, axis=min(x.ndim - 1, 1)), tree)
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _start(
    models: tuple[Stepwise, ...],
    beam: int,
    params: Sequence[Params],
    source: Array,
    flags: Array,
    limits: Array,
) -> tuple[list[Memory], _Beams]:
    encoded = [model.encode(own, source, flags) for model, own in zip(models, params, strict=True)]
    pasts = [past for _, past in encoded]
    shape, is_real = (beam, len(limits)), limits > 0
    never = jnp.full(shape, -jnp.inf, jnp.float32)
    return [memory for memory, _ in encoded], _Beams(
        jax.tree.map(lambda x: jnp.broadcast_to(x, (beam, *x.shape)), pasts),
        never.at[0].set(jnp.where(is_real, 0, never[0])),
        jnp.zeros((*shape, len(models)), jnp.float32),
        jnp.where(is_real, beam, 0).astype(jnp.int32),
        never[0],
        limits,
        (flags != 0).sum(axis=0) == 1,
    )


@functools.partial(jax.jit, static_argnums=0)
def _round(
    search: Search,
    params: Sequence[Params],
    memories: list[Memory],
    beams: _Beams,
    time: Array,
    normalize: Array,
) -> tuple[_Beams, _Step, Array]:
    """Up to `_ROUND` steps, or until the open sentences fit a smaller batch."""

    @jax.jit  # so that it is traced once
    def step(beams: _Beams, count: Array) -> tuple[_Beams, _Step]:
        with Tuning().products():
            return _step(search, params, memories, beams, time + count + 1, normalize)

    def advance(loop: tuple[_Beams, _Step, Array]) -> tuple[_Beams, _Step, Array]:
        beams, steps, count = loop
        beams, newest = step(beams, count)
        return beams, jax.tree.map(lambda all, x: all.at[count].set(x), steps, newest), count + 1

    def goes_on(loop: tuple[_Beams, _Step, Array]) -> Array:
        return (loop[2] < _ROUND) & (jnp.count_nonzero(loop[0].room) > _fewer(len(beams.room)))

    zero = jnp.zeros((), jnp.int32)
    shapes = jax.eval_shape(step, beams, zero)[1]
    steps = jax.tree.map(lambda x: jnp.zeros((_ROUND, *x.shape), x.dtype), shapes)
    return lax.while_loop(goes_on, advance, (beams, steps, zero))


def _step(
    search: Search,
    params: Sequence[Params],
    memories: list[Memory],
    beams: _Beams,
    length: Array,
    normalize: Array,
) -> tuple[_Beams, _Step]:
    # The hypotheses of a sentence share its memory, which is not copied for them.
    logits, alignments, states = zip(
        *(
            jax.vmap(functools.partial(model.step, own, memory))(past)
            for model, own, memory, past in zip(
                search.models, params, memories, beams.pasts, strict=True
            )
        ),
        strict=True,
    )
    words, parents, totals, sums = _candidates(search, logits, beams)
    place, slot = jnp.arange(search.beam)[:, None], jnp.arange(len(beams.room))[None]
    kept = (place < beams.room[None]) & (totals != -jnp.inf)
    ends = (words == search.eos) | (length >= beams.limit)[None] | jnp.isnan(totals)
    finished, open_totals = kept & ends, jnp.where(kept & ~ends, totals, -jnp.inf)
    ranks = jnp.where(finished, totals, -jnp.inf) / length**normalize
    best = jnp.maximum(beams.best, ranks.max(axis=0))
    # Totals only fall, so no open hypothesis can rank higher than this.
    hope = open_totals.max(axis=0) / jnp.maximum(beams.limit, 1) ** normalize
    goes_on = hope > (best if search.only_best else -jnp.inf)
    pasts = [
        model.after(own, jax.tree.map(lambda x: x[parents, slot], state), words)
        for model, own, state in zip(search.models, params, states, strict=True)
    ]
    room = jnp.where(goes_on, beams.room - finished.sum(axis=0, dtype=jnp.int32), 0)
    alignment = alignments[0][parents, slot] if search.alignments else None
    return (
        beams._replace(pasts=pasts, totals=open_totals, sums=sums, room=room, best=best),
        _Step(words, parents, finished, totals, sums, alignment),
    )


def _candidates(
    search: Search, logits: Sequence[Array], beams: _Beams
) -> tuple[Array, Array, Array, Array]:
    """The words, parents, totals and sums of each sentence's best, from `[beam, batch, words]`."""
    # One more than the beam, since the banned word is struck out afterwards.
    count = min(search.beam + (search.banned is not None), logits[0].shape[-1])
    # Without the barrier, XLA makes a copy of the logits for each of their readers.
    logits = lax.optimization_barrier([_in_whole_blocks(x) for x in logits])
    first, *rest = (weight * x for weight, x in zip(search.weights, logits, strict=True))
    words = largest(sum(rest, first), count)[1]
    words = jnp.where(beams.is_empty[None, :, None], search.eos, words)
    scores = [
        jnp.take_along_axis(x, words, axis=-1) - jax.nn.logsumexp(x, axis=-1, keepdims=True)
        for x in logits
    ]
    totals = beams.totals[..., None] + sum(
        weight * x for weight, x in zip(search.weights, scores, strict=True)
    )
    is_repeat = beams.is_empty[None, :, None] & (jnp.arange(count) > 0)[None, None]
    is_out = is_repeat | (words == search.banned) | (beams.totals == -jnp.inf)[..., None]
    by_sentence = jnp.where(is_out, -jnp.inf, totals).swapaxes(0, 1).reshape(len(beams.room), -1)
    totals, places = (x.T for x in lax.top_k(by_sentence, search.beam))
    parents, slot = places // count, jnp.arange(len(beams.room))[None]
    chosen = (parents, slot, places % count)
    sums = beams.sums[parents, slot] + jnp.stack([x[chosen] for x in scores], axis=-1)
    return words[chosen], parents, totals, sums


def _hypotheses(rounds: list[_Step], normalize: float) -> list[Hypothesis]:
    steps = jax.tree.map(lambda *parts: np.concatenate(parts), *rounds)
    found = []
    for last, place in np.argwhere(steps.finished):
        places = [place]
        for time in range(last, 0, -1):
            places.append(steps.parents[time, places[-1]])
        path = (np.arange(last + 1), places[::-1])
        found.append(
            Hypothesis(
                steps.words[path].tolist(),
                float(steps.totals[last, place] / (last + 1.0) ** normalize),
                tuple(steps.sums[last, place].tolist()),
                None if steps.alignment is None else steps.alignment[path],
            )
        )
    if not found or np.isnan(steps.totals).any():
        raise DataError("The model gives NaN for a sentence. Check its weights with inspect.")
    return sorted(found, key=lambda hypothesis: -hypothesis.score)
