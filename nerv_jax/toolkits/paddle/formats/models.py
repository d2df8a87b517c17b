"""A `Model` that keeps its Paddle config, so that it can be written back."""

import base64
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nerv_jax.config.classes import ModelConfig, TrainerConfig
from nerv_jax.config.conversion import parse_any
from nerv_jax.config.tables import to_table
from nerv_jax.errors import ConfigError, FormatError, ParamError, listing
from nerv_jax.formats.arrays import Arrays, Entry

if TYPE_CHECKING:
    from nerv_jax.model import Model

Config = TrainerConfig | ModelConfig
KINDS = ("TrainerConfig", "ModelConfig")


def model_config(config: Config) -> ModelConfig:
    """The model's part of either kind of config."""
    return config.model_config if isinstance(config, TrainerConfig) else config


def parsed(data: bytes, source: str) -> Config:
    """A binary config that does not say which of the two kinds it is."""
    return parse_any("binary", data, source, KINDS)


def assemble(config: Config, arrays: Arrays, source: Path | str) -> "Model":
    """The network of `config` with those of `arrays` that it names, in its shapes."""
    from nerv_jax.model import Model

    try:
        network = model_config(config).build()
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None
    parameters = model_config(config).parameters
    shapes = {id: network.param_shapes[id] for id in parameters}
    fitted = fit(arrays, shapes, source)
    entries = {
        id: Entry(entry.shape, entry.dtype, {"paddle": to_table(parameters[id]._message)})
        for id, entry in fitted.entries.items()
    }
    metadata = {"paddle": {"config": base64.b64encode(config.to_proto_string()).decode()}}
    return Model(network, Arrays(entries, fitted.read).to_repo(), metadata)


def fit(arrays: Arrays, shapes: dict[str, Any], source: Path | str) -> Arrays:
    """The arrays named in `shapes`, in that order and those shapes."""
    if missing := [id for id in shapes if id not in arrays.entries]:
        raise ParamError(f"{source} lacks {listing(missing)}, which the config names.")
    for id, shape in shapes.items():
        entry = arrays.entries[id]
        if entry.size != math.prod(shape):
            raise ParamError(
                f"{source}: the parameter {id!r} has {entry.size} values, but the config needs "
                f"{math.prod(shape)}. Use the config that it was saved with."
            )
        if len(shape) == 2 and 1 not in shape and entry.shape == shape[::-1] != shape:
            raise ParamError(f"{source}: {id!r} is {entry.shape}, not {shape}. Transpose it.")
    return Arrays(
        {id: Entry(shape, arrays.entries[id].dtype) for id, shape in shapes.items()},
        lambda ids: [x.reshape(shapes[id]) for id, x in zip(ids, arrays.read(ids), strict=True)],
    )


def config_of(model: "Model") -> Config:
    """The config that `assemble` kept in the model's metadata."""
    return parsed(base64.b64decode(model.metadata["paddle"]["config"]), "The model's config")


def keeping_zeros(model: "Model") -> "Model":
    """A stored `model`, whose network may hold the config's sparse parameters as plain ones."""
    from nerv_jax.toolkits.paddle.builder.network import build_network
    from nerv_jax.toolkits.paddle.layers.frames import PaddleParameters

    notes = {id: own.get("paddle", {}) for id, own in model.params.metadata.items()}
    sparse = {id for id, own in notes.items() if own.get("is_sparse")}
    with suppress(ConfigError, KeyError):  # it opens without a config that can be built today
        config = model_config(config_of(model))
        sparse |= {id for id, own in config.parameters.items() if own.is_sparse}
        if sparse and model.network == build_network(config, keep_zeros=False):
            return replace(model, network=build_network(config))
    holders = (x for x in model.network.layers.values() if isinstance(x, PaddleParameters))
    plain = {id for x in holders for id, _, _, _, _, trains, *n in x.entries if trains and not n}
    if filled := sorted(sparse & plain):
        model.network.objection = (
            f"Training this stored network would fill the zeros of the sparse {listing(filled)}. "
            "Build it again with paddle_model(config, params); in a cell or a cost, set is_static."
        )
    return model


def taken_apart(model: "Model") -> tuple[Config, Arrays]:
    """The config that `model` came with, and its parameters in that config's order."""
    from nerv_jax.toolkits.paddle.builder.network import build_network

    if "paddle" not in model.metadata:
        raise FormatError(
            "the model has no Paddle config. Make it with paddle_model(config, params), or write "
            "its parameters alone with save_params."
        )
    config = config_of(model)
    network = model.network
    # A checkpoint may hold a network in which the sparse parameters are plain ones.
    if all(network != build_network(model_config(config), keep_zeros=x) for x in (True, False)):
        raise FormatError(
            "the network is no longer that of its Paddle config. Write it as an Orbax folder."
        )
    shapes = {id: network.param_shapes[id] for id in model_config(config).parameters}
    return config, fit(Arrays.of(model.params), shapes, "The model")
