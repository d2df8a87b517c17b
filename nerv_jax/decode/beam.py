"""The library's one search, for a batch of sequences: by beam, greedily, or by sampling.

The search runs on the device in rounds of many steps. Between rounds the host drops finished
sequences from the batch, and at the end it follows the back pointers.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.compiler.cached import cached_jit
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.decode.choice import Search, best_of, candidates
from nerv_jax.decode.stepwise import Memory, Past, Prompts, Stepwise
from nerv_jax.errors import DataError
from nerv_jax.layers.base import Params

_ROUND = 32
_FEWEST_SLOTS = 4  # below this a step costs as much as reading the weights


class Task(NamedTuple):
    """A batch to search.

    Attributes:
        inputs: the network's, by port, with None for the one that is fed; `flags` are by axis.
        limits: `[batch]`, the most steps; 0 for a slot without a sequence.
        must_end: `[batch]`, true where the only hypothesis is the end.
        seeds: `[batch]`, for sampling.
    """

    inputs: Sequence[Any]
    flags: Mapping[str, Any]
    limits: Any
    prompts: Prompts | None = None
    must_end: Any = None
    seeds: Any = None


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
    best: Array  # the ranking scores of the best that have
    limit: Array
    must_end: Array
    seeds: Array | None


class _Step(NamedTuple):
    """The candidates that one step kept, `[places, batch, ...]`; the first `beam` may go on."""

    words: Any
    parents: Any
    finished: Any
    totals: Any
    sums: Any
    alignment: Any
    floor: Any  # `[1, batch]`: what has finished with a lower total is forgotten


def beam_search(
    search: Search,
    params: Sequence[Params],
    task: Task,
    normalize: float = 0.0,
    temperature: float = 1.0,
) -> list[list[Hypothesis]]:
    """Up to `beam` hypotheses for each slot, best first by `total / length**normalize`.

    Samples come in the order in which they were drawn.
    """
    memories, beams = _start(search.models, search.beam, search.rule, params, task)
    owners = np.arange(len(task.limits))
    histories: list[list[_Step]] = [[] for _ in owners]
    time, settings = 0, (float(normalize), float(temperature))
    while is_open := np.flatnonzero(np.asarray(beams.room)).tolist():
        if len(is_open) <= (fewer := _fewer(search, len(owners))):
            kept = np.argsort(np.asarray(beams.room) == 0, kind="stable")[:fewer]
            (memories, beams), owners = _slots((memories, beams), kept), owners[kept]
            continue
        beams, steps, count = _round(search, params, memories, beams, time, settings)
        steps, time = jax.device_get(steps), time + int(count)
        for slot in is_open:
            own = (None if x is None else x[: int(count), :, slot] for x in steps)
            histories[owners[slot]].append(_Step(*own))
    return [_hypotheses(search, history, normalize) if history else [] for history in histories]


def _fewer(search: Search, slots: int) -> int:
    """The next smaller batch, or 0 if there is none. Each size costs a compilation."""
    return slots // 4 if slots >= max(search.narrows_from, 4 * _FEWEST_SLOTS) else 0


def _slots(tree: Any, kept: np.ndarray) -> Any:
    return jax.device_put(
        jax.tree.map(lambda x: np.take(np.asarray(x), kept, axis=min(x.ndim - 1, 1)), tree)
    )


@cached_jit(static=3)
def _start(
    models: tuple[Stepwise, ...], beam: int, rule: str, params: Sequence[Params], task: Task
) -> tuple[list[Memory], _Beams]:
    batch, is_real = len(task.limits), task.limits > 0
    with Tuning().products():
        encoded = [
            model.encode(own, task.inputs, task.flags, task.prompts, batch)
            for model, own in zip(models, params, strict=True)
        ]
    pasts = [past for _, past in encoded]
    never = jnp.full((beam, batch), -jnp.inf, jnp.float32)
    is_open = (jnp.arange(beam) < (beam if rule == "sample" else 1))[:, None] & is_real[None]
    return [memory for memory, _ in encoded], _Beams(
        jax.tree.map(lambda x: jnp.broadcast_to(x, (beam, *x.shape)), pasts),
        jnp.where(is_open, 0, never),
        jnp.zeros((beam, batch, len(models)), jnp.float32),
        jnp.where(is_real, beam, 0).astype(jnp.int32),
        never if rule == "refill" else never[:1],
        task.limits,
        jnp.zeros(batch, bool) if task.must_end is None else task.must_end,
        task.seeds,
    )


@cached_jit(static=1)
def _round(
    search: Search,
    params: Sequence[Params],
    memories: list[Memory],
    beams: _Beams,
    time: Array,
    settings: tuple[Array, Array],
) -> tuple[_Beams, _Step, Array]:
    """Up to `_ROUND` steps, or until the open sequences fit a smaller batch."""

    @jax.jit  # so that it is traced once
    def step(beams: _Beams, count: Array) -> tuple[_Beams, _Step]:
        with Tuning().products():
            return _step(search, params, memories, beams, time + count + 1, *settings)

    def advance(loop: tuple[_Beams, _Step, Array]) -> tuple[_Beams, _Step, Array]:
        beams, steps, count = loop
        beams, newest = step(beams, count)
        return beams, jax.tree.map(lambda all, x: all.at[count].set(x), steps, newest), count + 1

    def goes_on(loop: tuple[_Beams, _Step, Array]) -> Array:
        fewer = _fewer(search, len(beams.room))
        return (loop[2] < _ROUND) & (jnp.count_nonzero(loop[0].room) > fewer)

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
    temperature: Array,
) -> tuple[_Beams, _Step]:
    beam, batch = beams.totals.shape
    models, slot = list(zip(search.models, params, memories, strict=True)), jnp.arange(batch)[None]
    # The hypotheses of a sequence share its memory, which is not copied for them.
    logits, shown, states = zip(
        *(
            jax.vmap(functools.partial(model.step, own, memory, batch=batch), axis_size=beam)(past)
            for (model, own, memory), past in zip(models, beams.pasts, strict=True)
        ),
        strict=True,
    )
    noise = None
    if search.rule == "sample":
        noise = temperature * _gumbel(beams.seeds, length, (beam, logits[0].shape[-1]))
    offered = candidates(search, logits, beams.totals, beams.must_end, noise)
    ends = (offered.words == search.eos) | (length >= beams.limit)[None, :, None]
    ends |= jnp.isnan(offered.totals)
    totals, parents, columns = _kept(search, offered.totals, ends, beams.room)
    words, ends, scores = (x[parents, slot, columns] for x in (offered.words, ends, offered.scores))
    finished, sums = ends & (totals != -jnp.inf), beams.sums[parents, slot] + scores
    ranks = jnp.where(finished, totals, -jnp.inf) / length**normalize
    beams, floor = _counted(search, beams, totals, ends, ranks, normalize)
    pasts = [
        jax.vmap(functools.partial(model.after, own, memory))(
            jax.tree.map(lambda x: x[parents[:beam], slot], state), words[:beam]
        )
        for (model, own, memory), state in zip(models, states, strict=True)
    ]
    alignment = shown[0][parents, slot] if search.alignments else None
    return (
        beams._replace(pasts=pasts, sums=sums[:beam]),
        _Step(words, parents, finished, totals, sums, alignment, floor),
    )


def _gumbel(seeds: Any, length: Array, shape: tuple[int, int]) -> Array:
    """Noise that depends on a sequence's seed, and not on its slot."""

    def draw(seed: Array) -> Array:
        return jax.random.gumbel(jax.random.fold_in(jax.random.key(seed), length), shape)

    return jax.vmap(draw, out_axes=1)(seeds)


def _kept(search: Search, totals: Array, ends: Array, room: Array) -> tuple[Array, Array, Array]:
    """The totals `[places, batch]` of the candidates that the rule keeps, and their indices."""
    place = jnp.broadcast_to(jnp.arange(search.beam)[:, None], totals.shape[:2])
    if search.rule == "sample":
        return totals[..., 0], place, jnp.zeros_like(place)
    if search.rule == "shrink":
        top, parents, columns = best_of(totals, search.beam)
        return jnp.where(place < room[None], top, -jnp.inf), parents, columns
    halves = (best_of(jnp.where(ends == kind, totals, -jnp.inf), search.beam) for kind in (0, 1))
    top, parents, columns = map(jnp.concatenate, zip(*halves, strict=True))
    return jnp.where(room[None] > 0, top, -jnp.inf), parents, columns


def _counted(
    search: Search, beams: _Beams, totals: Array, ends: Array, ranks: Array, normalize: Array
) -> tuple[_Beams, Array | None]:
    """The beams' totals, room and best after a step, and its floor."""
    open_totals = jnp.where(ends, -jnp.inf, totals)[: search.beam]
    # Totals only fall, so no open hypothesis can rank higher than this.
    hope = open_totals.max(axis=0) / jnp.maximum(beams.limit, 1) ** normalize
    room, floor = beams.room, None
    if search.rule == "refill":
        lowest = jnp.where(open_totals == -jnp.inf, jnp.inf, open_totals).min(axis=0, keepdims=True)
        floor = jnp.where(lowest == jnp.inf, -jnp.inf, lowest)
        best = lax.top_k(jnp.concatenate([beams.best, ranks]).T, search.beam)[0].T
        best = jnp.where(best < floor, -jnp.inf, best)
        goes_on = hope > best[-1]
    else:
        best = jnp.maximum(beams.best, ranks.max(axis=0, keepdims=True))
        goes_on = hope > (best[0] if search.only_best else -jnp.inf)
        room -= (ends & (totals != -jnp.inf)).sum(axis=0, dtype=jnp.int32)
    return beams._replace(totals=open_totals, room=jnp.where(goes_on, room, 0), best=best), floor


def _hypotheses(search: Search, rounds: list[_Step], normalize: float) -> list[Hypothesis]:
    steps = jax.tree.map(lambda *parts: np.concatenate(parts), *rounds)
    finished, is_drawn = steps.finished, search.rule == "sample"
    if steps.floor is not None:
        finished = finished & (steps.totals >= np.maximum.accumulate(steps.floor[::-1])[::-1])
    found = []
    for last, place in np.argwhere(finished.T)[:, ::-1] if is_drawn else np.argwhere(finished):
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
    return found if is_drawn else sorted(found, key=lambda item: -item.score)[: search.beam]
