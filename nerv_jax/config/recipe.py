"""Our own config fields as networks and optimisers, and the recipes that ship with the library."""

import json
from pathlib import Path
from typing import Any

from nerv_jax import optim
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.compose.language_model import language_model
from nerv_jax.config.view import ConfigView
from nerv_jax.errors import (
    ConfigError,
    MissingFileError,
    WiringError,
    check_choice,
    listing,
    nearest,
)
from nerv_jax.files.paths import PathLike, expanded, is_there, os_errors
from nerv_jax.graph.network import Network
from nerv_jax.layers.registry import from_json
from nerv_jax.optim import EpochSchedule, Rule

# Inside an installed wheel, and in a checkout.
_RECIPE_FOLDERS = (Path(__file__).parent / "recipes", Path(__file__).parents[2] / "configs")

_MODEL_FIELDS = (
    "hidden", "embed", "num_layers", "cell", "tied", "dropout", "variational", "embedding_dropout",
    "weight_drop", "activation_penalty", "temporal_penalty", "sampled_softmax",
)  # fmt: skip
_OPTIONAL_MODEL_FIELDS = ("input_dropout", "hidden_dropout", "init_scale")
_FOR_PADDLE = (
    "gradient_clipping_threshold", "average_window", "learning_rate_decay_a", "learning_rate_args",
)  # fmt: skip


def find_config(name: PathLike) -> Path:
    """The file at that path, or else the recipe of that name, such as "ptb-small"."""
    path = expanded(name)
    with os_errors(name, "read"):
        if len(path.parts) > 1 or (is_there(path) and not path.is_dir()):
            return path
    folder = next(folder for folder in _RECIPE_FOLDERS if folder.is_dir())
    recipes = {file.stem: file for file in sorted(folder.glob("*.toml"))}
    if path.name.removesuffix(".toml") not in recipes:
        raise MissingFileError(f"{name}: no such file or recipe.{nearest(name, recipes)}")
    return recipes[path.name.removesuffix(".toml")]


def build_language_model(config: ConfigView, vocab_size: int | None) -> Network:
    """The network of a `language_model` table."""
    if not (vocab_size or config.vocab_size):
        raise ConfigError(
            "language_model has no vocab_size. Set it, or pass vocab_size=len(vocabulary)."
        )
    names = [*_MODEL_FIELDS, *filter(config.has, _OPTIONAL_MODEL_FIELDS)]
    settings: dict[str, Any] = {name: getattr(config, name) for name in names}
    return language_model(vocab_size or config.vocab_size, **settings)


def build_optimizer(config: ConfigView) -> Rule:
    """The update rule that `opt_config.method` names."""
    check_choice("opt_config.method", config.method, ("sgd", "adam"))
    if fields := [name for name in _FOR_PADDLE if getattr(config, name)]:
        raise ConfigError(
            f"opt_config.method {config.method!r} would ignore Paddle's {listing(fields)}. Unset "
            "one or the other; ours are clip_norm, average_patience and decay_divisor."
        )
    common = {"clip_norm": config.clip_norm or None, "weight_decay": config.weight_decay}
    if config.method == "sgd":
        return optim.sgd(config.learning_rate, momentum=config.momentum, **common)
    if config.momentum:
        raise ConfigError("opt_config.momentum is for method 'sgd'. For Adam, set adam_beta1.")
    betas = {"b1": config.adam_beta1, "b2": config.adam_beta2, "eps": config.adam_epsilon}
    return optim.adam(config.learning_rate, **betas, **common)


def build_schedule(config: ConfigView) -> EpochSchedule:
    """What `opt_config` changes between epochs."""
    return EpochSchedule(
        config.decay_after,
        config.decay_divisor or 1.0,
        config.plateau_divisor or 1.0,
        config.average_patience or None,
    )


def trainer_options(config: ConfigView) -> dict[str, Any]:
    """The keyword arguments of `Trainer` that a `TrainerConfig` sets."""
    options = config.opt_config
    return {
        "frozen": options.frozen,
        "reduction": options.reduction or None,
        "clip_errors": options.clip_errors or None,
        "schedule": build_schedule(options),
        "tuning": Tuning(precision=options.precision or None),
        "data_parallel": config.run.data_parallel,
    }


def build_graph(graph: ConfigView) -> Network:
    """The network of a `graph` table."""
    layers = {}
    for layer in graph.layers:
        place = f"model_config.graph, layer {layer.name!r}"
        if layer.name in layers:
            raise ConfigError(f"{place}: the name is used twice. Rename one.")
        try:
            layers[layer.name] = {**json.loads(layer.arguments or "{}"), "type": layer.type}
        except (ValueError, TypeError):
            raise ConfigError(
                f"{place}: arguments must be a table or a JSON object, not {layer.arguments!r}."
            ) from None
    connections = [[c.source, c.target, c.delay, c.initial or None] for c in graph.connections]
    network = Network.from_dict({"layers": layers, "connections": connections})
    try:
        Network({name: from_json(layer, name) for name, layer in layers.items()}, connections)
    except WiringError as error:
        network.objection = f"model_config.graph: {error}"
    return network
