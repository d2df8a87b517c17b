"""A Paddle ModelConfig as a `Network` whose parameter ids are Paddle's names."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from nerv_jax.errors import ConfigError, WiringError
from nerv_jax.graph.network import Network
from nerv_jax.graph.wiring import same_shape
from nerv_jax.layers.base import Layer
from nerv_jax.toolkits.paddle.builder.levels import Levels
from nerv_jax.toolkits.paddle.builder.lowering import Lowering
from nerv_jax.toolkits.paddle.builder.shapes import parameter_shapes
from nerv_jax.toolkits.paddle.builder.survey import ROOT, SEQUENCE_COSTS, SILENT, Survey, reachable
from nerv_jax.toolkits.paddle.layers.costs import COSTS
from nerv_jax.toolkits.paddle.layers.frames import PaddleParameters


def build_network(model: Any, *, keep_zeros: bool = True) -> Network:
    """The network of `model`.

    Its inputs are `input_layer_names`, and its outputs `output_layer_names` and then any other
    costs, since Paddle trains on those too. A beam search adds an input after those: the id that
    each of its steps reads. With `keep_zeros`, sparse parameters stay sparse in training.
    """
    survey = Survey(model)
    levels = Levels(survey)
    data = [name for name, kind in survey.types.items() if kind == "data"]
    inputs = input_names(model, survey)
    readers: dict[str, list[str]] = {name: [] for name in survey.layers}
    for name in survey.layers:
        for source in survey.sources(name):
            readers[source].append(name)
    unfed = reachable(set(data) - set(inputs), readers)

    configs = model.parameters.items()
    sparse = {id for id, c in configs if keep_zeros and c.is_sparse and not c.is_static}
    lowering = Lowering(survey, levels, sparse)
    for name in inputs:
        lowering.add_input(name)
    for group in survey.choices:
        lowering.add_fed_input(group)
    outputs = list(model.output_layer_names)
    for name, scope in survey.scopes.items():
        is_step = scope != ROOT and survey.scopes[scope] == ROOT and levels.is_row(name)
        has_output = name not in survey.groups and survey.types[name] not in SILENT
        if (scope == ROOT or is_step) and name not in unfed and has_output:
            lowering.source(name)
            if survey.types[name] in (*COSTS, *SEQUENCE_COSTS) and not _is_listed(
                name, outputs, survey
            ):
                outputs.append(name)
    if not outputs:
        raise ConfigError("The model has no output_layer_names and no cost. Name its outputs.")
    ports = [lowering.source(name) for name in outputs]
    lowering.close_cycles()
    holder = "parameters"
    while holder in lowering.layers:
        holder += "'"
    try:
        return lowering.network(ports, {holder: _parameters(model, lowering.layers, sparse)})
    except WiringError as error:
        raise ConfigError(f"The model's layers do not fit together. {error}") from None


def input_names(model: Any, survey: Survey) -> list[str]:
    """The data layers behind the first ports: those listed, and any other that is needed."""
    sources = {name: survey.sources(name) for name in survey.layers}
    needed = reachable(model.output_layer_names or survey.layers, sources)
    data = [name for name, kind in survey.types.items() if kind == "data" and name in needed]
    return list(dict.fromkeys([*model.input_layer_names, *data]))


def _is_listed(name: str, outputs: list[str], survey: Survey) -> bool:
    return any(name in (output, survey.links.get(output)) for output in outputs)


def _parameters(
    model: Any, layers: Mapping[str, Layer], sparse: Collection[str]
) -> PaddleParameters:
    configs, shapes = model.parameters, parameter_shapes(model)
    for name, layer in layers.items():
        for slot, id in layer.param_ids(name).items():
            shape = layer.param_specs()[slot].shape
            if id not in configs:
                raise ConfigError(f"The layer {name!r} needs {id!r}, which is not in parameters.")
            if math.prod(shape) != math.prod(shapes[id]):
                raise ConfigError(
                    f"The parameter {id!r} has size {configs[id].size}, but the layer {name!r} "
                    f"needs {math.prod(shape)}, as {list(shape)}."
                )
            shapes[id] = shapes[id] if same_shape(shape, shapes[id]) else shape
    return PaddleParameters(
        [
            (
                id,
                shapes[id],
                c.initial_mean,
                c.initial_std,
                c.initial_strategy == 1,
                not c.is_static,
                *[c.size] * (id in sparse),
            )
            for id, c in configs.items()
        ],
        model._guess,
    )
