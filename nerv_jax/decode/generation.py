"""`generate`: the search, for any network that feeds its own output back."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.compiler.cached import cached_jit
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.decode.beam import Task, beam_search
from nerv_jax.decode.choice import Search
from nerv_jax.decode.feedback import decoder_of, distribution_of, takes_ids
from nerv_jax.decode.stepwise import Past, Prompts, Stepwise
from nerv_jax.errors import DataError, UsageError, check_amount, check_count, check_kind, listing
from nerv_jax.graph import checks, padding
from nerv_jax.layers.base import Params
from nerv_jax.model import Model

_SHORTEST = 16
_LEAST_WORK = 4 * 10**10  # multiply-adds in all, that repay compiling for a smaller batch
_USUAL_STEPS = 100


def generate(
    model: Model,
    *sources: Sequence[Any],
    start: int | None = None,
    prompts: Sequence[Any] | None = None,
    end: int | None = None,
    max_length: int = 100,
    beam: int = 1,
    normalize: float = 0.0,
    temperature: float = 0.0,
    top_k: int | None = None,
    seed: int = 0,
    n_best: bool = False,
    batch_size: int = 32,
    output: str | None = None,
    fed: str | None = None,
    samples: int | None = None,
) -> list[Any]:
    """Let a model read its own output; gives the ids `[n]` for each source, without `end`.

    What is chosen goes to an input on the output's time axis. Layers off that axis run once.
    If that input takes frames and not ids, it gets the output itself, or its median under a
    `GaussianLoss` or a `QuantileLoss`, and the result is `[max_length, dim]` for each source.

    Args:
        sources: a list of sequences for each other input that the output needs, in their order.
            On the output's own axis they are known for the future, and run from the prompt's
            first frame on. So do the later columns of an input that is wider than the output.
        start: the id that is fed first. A network that delays the fed input itself takes none.
        prompts: a sequence for each source, which is fed after `start` and is not given back.
        end: the id that ends a sequence.
        beam: how many hypotheses are kept, which 1 makes greedy; or how many samples are drawn.
        normalize: hypotheses are ranked by `log p / length**normalize`, with `end` counted.
        temperature: above 0, draw samples, among the `top_k` likeliest ids if that is given.
        n_best: give a list of `(ids, score)` for each source: all hypotheses, or all samples.
        output: the port of the logits; by default the first prediction.
        fed: the input that gets the output, such as "<input>[2]", where several could.
        samples: draw this many paths of frames, `[samples, max_length, dim]`, from such a loss.
    """
    check_kind("model", model, Model, "a Model, such as trainer.model(state)")
    for name, count in {"max_length": max_length, "beam": beam, "batch_size": batch_size}.items():
        check_count(name, count)
    check_amount("normalize", normalize)
    check_amount("temperature", temperature)
    check_count("seed", seed, least=0)
    if top_k is not None:
        check_count("top_k", top_k)
        if not temperature:
            raise UsageError("top_k is for sampling. Give a temperature above 0, such as 1.0.")
    decoder = decoder_of(model.network, output, fed, len(sources))
    wiring = decoder.network.wiring
    has_ids = takes_ids(wiring, decoder.fed)
    if samples is not None:
        check_count("samples", samples)
        if has_ids or not (loss := distribution_of(wiring, decoder.scores)):
            raise UsageError(
                "samples is for a network that ends in a GaussianLoss or a QuantileLoss. "
                + ("Draw ids with temperature= and beam=." if has_ids else "Train with one.")
            )
        loss.check_spread()
    if not has_ids and (beam > 1 or temperature or n_best or (start, end) != (None, None)):
        raise UsageError(
            "The network takes frames, so there are no ids to search among. Give only sources, "
            "prompts and max_length, and samples to draw paths."
        )
    classes = wiring.widths[decoder.scores]
    for name, id in {"start": start, "end": end}.items():
        if id is not None:
            check_count(name, id, least=0)
    if end is not None and classes and end >= classes:
        raise UsageError(f"end is {end}, but the model chooses among {classes} ids.")
    rule = "sample" if temperature else "shrink"
    batches = 1 + max(map(operator.length_hint, (*sources, prompts))) // batch_size
    steps = batches * min(max_length, _USUAL_STEPS)
    work = int(steps) * int(beam) * sum(x.size for x in model.device_params.values())  # of a slot
    search = Search(
        (decoder,), (1.0,), int(beam), None if end is None else int(end),
        only_best=not n_best and not temperature, rule=rule, top_k=top_k,
        narrows_from=_narrowing(int(batch_size), work),
    )  # fmt: skip
    results: dict[int, Any] = {}
    for chosen, task in tasks(decoder, sources, start, prompts, max_length, batch_size, seed):
        if not has_ids:
            frames = np.asarray(_paths(decoder, max_length, samples, model.device_params, task))
            results |= {index: frames[slot].copy() for slot, index in enumerate(chosen)}
            continue
        found = beam_search(search, [model.device_params], task, normalize, temperature)
        for index, hypotheses in zip(chosen, found, strict=False):
            pairs = [
                (np.array(words[: len(words) - (words[-1] == end)], np.int32), score)
                for words, score, *_ in hypotheses
            ]
            results[index] = pairs if n_best else pairs[0][0]
    return [results[index] for index in range(len(results))]


def _narrowing(slots: int, work: int) -> int:
    """`Search.narrows_from`, as one of few values, since each has its own programs."""
    while slots and slots * work >= _LEAST_WORK:
        slots //= 4
    return slots + 1


def tasks(
    decoder: Stepwise,
    sources: Sequence[Sequence[Any]],
    start: int | None,
    prompts: Sequence[Any] | None,
    max_length: int,
    batch_size: int,
    seed: int = 0,
) -> Iterator[tuple[list[int], Task]]:
    """Checked batches of similar length, each with the numbers of its sequences."""
    wiring = decoder.network.wiring
    if len(sources) != len(decoder.sources):
        raise UsageError(
            f"The output needs {listing(map(str, decoder.sources)) or 'no input'} beside "
            f"{decoder.fed}, which is fed back, but got {len(sources)} lists of sources. To "
            "continue sequences, give them as prompts=."
        )
    axes = [wiring.axis(end) for end in decoder.sources]
    columns = [
        padding.as_sequences(column, f"Source {number}, sequence ") if axis else list(column)
        for number, (column, axis) in enumerate(zip(sources, axes, strict=True), start=1)
    ]
    count = len(columns[0]) if columns else 1 if prompts is None else len(prompts)
    padding.lengths_by_axis(columns, [None] * len(columns))  # which compares their counts
    given = _prompts(decoder, start, prompts, count)
    limits = _limits(decoder, columns, given, max_length)
    # With known inputs the axis runs on past the prompt, where zeros stand for what will be fed.
    spans = np.array(list(map(len, given)), int)
    spans += limits - decoder.reads_present if decoder.known else 0
    for number, (end, axis) in enumerate(zip(decoder.sources, axes, strict=True)):
        if end in decoder.known:
            columns[number] = [x[:span] for x, span in zip(columns[number], spans, strict=True)]
        padding.check_no_gaps(columns[number], f"source {number + 1}", per_frame=bool(axis))
    columns.append([padding.pad_slots(x, span) for x, span in zip(given, spans, strict=True)])
    axes.append(wiring.axis(decoder.fed))
    lengths = sum(padding.lengths_by_axis(columns, axes).values())
    order = np.argsort(-np.asarray(lengths), kind="stable")
    slots = min(batch_size, 1 << max(count - 1, 0).bit_length())
    seeds = np.random.SeedSequence(seed).generate_state(count)
    plan = decoder.network.plan([str(decoder.scores)])
    for first in range(0, count, slots):
        chosen = order[first : first + slots].tolist()
        arrays, flags = padding.pad_batch(columns, axes, chosen, slots, search_length)
        inputs: list[Any] = [None] * len(wiring.inputs)
        for end, array in zip([*decoder.sources, decoder.fed], arrays, strict=True):
            inputs[end.port] = array
        checks.as_chunk(wiring, plan, inputs, flags, np.arange(slots) < len(chosen))
        inputs[decoder.fed.port] = None
        del flags[str(axes[-1])]
        longest = max(own := [len(given[index]) for index in chosen])
        steps = longest if longest < 2 else search_length(longest)  # a lone start needs no loop
        fed = arrays[-1][:steps].astype(np.int32 if takes_ids(wiring, decoder.fed) else float)
        forced = Prompts(fed, padding.sequence_flags(own, steps, slots)) if steps else None
        own_limits = padding.pad_slots(limits[chosen], slots).astype(np.int32)
        own_seeds = padding.pad_slots(seeds[chosen], slots)
        yield chosen, Task(inputs, flags, own_limits, forced, seeds=own_seeds)


def search_length(length: int) -> int:
    """A power of two: padding the source costs a search little, and compiling it much."""
    return max(_SHORTEST, 1 << (length - 1).bit_length())


def _prompts(
    decoder: Stepwise, start: int | None, prompts: Sequence[Any] | None, count: int
) -> list[np.ndarray]:
    if start is not None and not decoder.reads_present:
        raise UsageError(f"The network delays {decoder.fed} itself, so it takes no start.")
    wiring = decoder.network.wiring
    frame = () if takes_ids(wiring, decoder.fed) else (wiring.widths[decoder.fed] or 1,)
    given = padding.as_sequences([[]] * count if prompts is None else prompts, "prompts")
    if len(given) != count:
        raise DataError(f"There are {count} sources but {len(given)} prompts.")
    padding.check_no_gaps(given, "the prompts")
    if not any(map(len, given)):
        given = [np.zeros((0, *frame), np.int32)] * count
    elif np.prod(given[0].shape[1:]) == np.prod(frame):
        given = [prompt.reshape(len(prompt), *frame) for prompt in given]
    else:
        raise DataError(
            f"The prompts have frames of shape {list(given[0].shape[1:])}, but what is fed back "
            f"has {list(frame)}. Give only that as prompts, and all other inputs as sources."
        )
    if start is not None:
        given = [np.insert(prompt, 0, start, axis=0) for prompt in given]
    if decoder.reads_present and not all(map(len, given)):
        raise UsageError(
            f"The first step reads {decoder.fed}. Give start=, the id that the decoder read first "
            "in training, or prompts= that are not empty."
        )
    return given


def _limits(
    decoder: Stepwise, columns: list[Any], prompts: list[np.ndarray], max_length: int
) -> np.ndarray:
    """The steps of each sequence. Ids end with their known inputs, and frames must have enough."""
    limits = np.full(len(prompts), min(max_length, 2**30))
    least = 1 if takes_ids(decoder.network.wiring, decoder.fed) else max_length
    for number, (end, column) in enumerate(zip(decoder.sources, columns, strict=True), start=1):
        if end not in decoder.known:
            continue
        for index, (frames, prompt) in enumerate(zip(column, prompts, strict=True)):
            past = len(prompt) - decoder.reads_present
            limits[index] = min(limits[index], len(frames) - past)
            if limits[index] < least:
                raise DataError(
                    f"Sequence {index} of source {number} has {len(frames)} frames, and needs "
                    f"{past + least}: it is read beside the {len(prompt)} of the prompt, and then "
                    "for each further step. Give it from the prompt's first frame on, or lower "
                    f"max_length from {max_length}."
                )
    return limits


@cached_jit(static=3)
def _paths(decoder: Stepwise, steps: int, samples: int | None, params: Params, task: Task) -> Array:
    """`[batch, steps, dim]`, or with a second axis of `samples`."""
    batch, loss = len(task.limits), distribution_of(decoder.network.wiring, decoder.scores)

    def step(past: Past, score: Array) -> tuple[Past, Array]:
        frame, _shown, past = decoder.step(params, memory, past, batch)
        frame = (loss.at_score(frame, score) if loss else frame).astype(float)
        return decoder.after(params, memory, past, frame), frame

    def path(scores: Array) -> Array:
        return lax.scan(step, past, scores)[1].swapaxes(0, 1)

    def draw(seed: Array) -> Array:
        assert loss and samples
        return jax.random.normal(jax.random.key(seed), (samples, steps, loss.dim))

    with Tuning().products():
        memory, past = decoder.encode(params, task.inputs, task.flags, task.prompts, batch)
        if samples is None:
            return path(jnp.zeros(steps))
        return jax.vmap(path, out_axes=1)(jax.vmap(draw, out_axes=2)(task.seeds))
