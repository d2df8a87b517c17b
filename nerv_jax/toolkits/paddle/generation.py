"""A Paddle config's `beam_search`, run on the library's search."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nerv_jax.decode.beam import beam_search
from nerv_jax.decode.choice import Search
from nerv_jax.decode.generation import tasks
from nerv_jax.decode.stepwise import Stepwise
from nerv_jax.errors import DataError, UsageError, check_count, check_kind, listing, nearest
from nerv_jax.model import Model
from nerv_jax.toolkits.paddle.builder.network import input_names
from nerv_jax.toolkits.paddle.builder.survey import Survey
from nerv_jax.toolkits.paddle.formats import models


def paddle_generate(
    model: Model,
    inputs: Mapping[str, Sequence[Any]],
    *,
    beam: int | None = None,
    max_length: int | None = None,
    batch_size: int = 32,
) -> list[list[tuple[np.ndarray, float]]]:
    """Run the `beam_search` of a Paddle model; gives each sample's `(ids, log p)`, best first.

    As in Paddle, the ids end in `eos_id` unless the length limit cut them.

    Args:
        model: from `paddle_model` or `load_model`.
        inputs: by data layer, a sequence or a row for each sample. Those that the search does not
            read may be left out.
        beam: takes the place of the config's `beam_size` and `num_results_per_sample`.
        max_length: takes the place of the config's.
    """
    check_kind("model", model, Model, "a Model from paddle_model")
    check_kind("inputs", inputs, Mapping, "a dict of lists by data layer")
    if "paddle" not in model.metadata:
        raise UsageError(
            "The model has no Paddle config. Make it with paddle_model(config, params)."
        )
    config = models.model_config(models.config_of(model))
    survey = Survey(config)
    if len(survey.choices) != 1:
        raise UsageError(
            f"The config has {len(survey.choices)} beam searches, and needs one. Pair the "
            "parameters with the config for generating: paddle_model(config, params)."
        )
    ((name, choice),), names = survey.choices.items(), input_names(config, survey)
    settings = survey.groups[name].generator
    results = settings.num_results_per_sample if beam is None else beam
    beam = settings.beam_size if beam is None else beam
    max_length = settings.max_num_frames if max_length is None else max_length
    for what, value in {"beam": beam, "max_length": max_length, "batch_size": batch_size}.items():
        check_count(what, value)
    network = model.network
    scores = network.plan(survey.inputs[choice]).outputs[0].source
    decoder = Stepwise(network, network.wiring.inputs[len(names)], scores, probabilities=True)
    if any(end.port > len(names) for end in decoder.sources):
        raise UsageError("A search whose inputs have subsequences or strides is not supported.")
    needed = [names[end.port] for end in decoder.sources]
    count = _sample_count(inputs, needed, [n for n, kind in survey.types.items() if kind == "data"])
    start = next(m.boot_with_const_id for m in survey.memories.values() if m.layer_name == choice)
    end = survey.layers[settings.eos_layer_name].eos_id
    search = Search((decoder,), (1.0,), int(beam), end, rule="refill")
    found: list[list[tuple[np.ndarray, float]]] = [[] for _ in range(count)]
    sources = [inputs[own] for own in needed]
    for chosen, task in tasks(decoder, sources, start, [[]] * count, max_length, batch_size):
        for index, best in zip(
            chosen, beam_search(search, [model.device_params], task), strict=False
        ):
            found[index] = [(np.array(x.words, np.int32), x.score) for x in best[:results]]
    return found


def _sample_count(inputs: Mapping[str, Sequence[Any]], needed: list[str], known: list[str]) -> int:
    for name in inputs:
        if name not in known:
            raise UsageError(f"The model has no data layer {name!r}.{nearest(name, known)}")
    if missing := [name for name in needed or known[: not inputs] if name not in inputs]:
        raise UsageError(f"The search reads {listing(missing)}. Give a list for each in inputs.")
    counts = {name: len(samples) for name, samples in inputs.items()}
    if len(set(counts.values())) > 1:
        raise DataError(f"The inputs have different numbers of samples: {counts}.")
    return max(counts.values(), default=1)
