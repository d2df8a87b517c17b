"""The config that a running script has described so far, as plain dicts."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from nerv_jax.config import schema, tables
from nerv_jax.config.schema import Message
from nerv_jax.errors import ConfigError
from nerv_jax.toolkits.paddle import years

Table = dict[str, Any]

# Paddle's parser spells these out even at their defaults, and presence is part of a config.
_ALWAYS_WRITTEN = (
    *("algorithm", "learning_method", "learning_rate_decay_a", "learning_rate_decay_b"),
    *("learning_rate_args", "l1weight", "l2weight", "l2weight_zero_iter", "c1", "backoff"),
    *("owlqn_steps", "max_backoff", "average_window", "do_average_in_cpu", "ada_epsilon"),
    *("ada_rou", "delta_add_rate", "shrink_parameter_value", "adam_beta1", "adam_beta2"),
    *("adam_epsilon", "async_lagged_grad_discard_ratio"),
)

_AUTOMATIC = re.compile(r"__\w+_[0-9]+__")
BY_HASH = (
    "which Python 2 ordered by hash, so weights could go to the wrong layers. Use a list, in the "
    "order of the saved model."
)


class HashOrdered(list[Any]):
    """The keys, values or items of a dict, which Python 2 gave in another order."""


@dataclass(eq=False)
class LayerOutput:
    """What a layer helper returns. `name` is bare: each group adds its own suffix to it."""

    name: str
    size: int
    type: str
    parents: list["LayerOutput"] = field(default_factory=list, repr=False)
    activation: str = ""

    def __add__(self, other: Any) -> "LayerOutput":
        return CURRENT.get().arithmetic.add(self, other)

    def __sub__(self, other: Any) -> "LayerOutput":
        return CURRENT.get().arithmetic.subtract(self, other)

    def __rsub__(self, other: Any) -> "LayerOutput":
        return self * -1.0 + other

    def __mul__(self, other: Any) -> "LayerOutput":
        return CURRENT.get().arithmetic.multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__


def given(**fields: Any) -> Table:
    """The `fields` that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def listed(value: Any) -> list[Any]:
    """A list or tuple as a list, and anything else in one."""
    is_unordered = isinstance(value, HashOrdered) and len(value) > 1
    require(not is_unordered, f"These are the values of a dict, {BY_HASH}")
    return list(value) if isinstance(value, list | tuple) else [value]


def require(condition: object, message: str) -> None:
    """Stop the script unless `condition` holds. The runner adds the line."""
    if not condition:
        raise ConfigError(message)


def default_by_year(helper: str, argument: str, old: Any, new: Any) -> Any:
    """The default of 2016 or of 2018. Without a year it is the later one, as a guess."""
    draft = CURRENT.get()
    year = draft.arguments.get(years.ARGUMENT)
    require(year in (None, *years.YEARS), f"{years.ARGUMENT} is 2016 or 2018, not {year!r}.")
    if year is None:
        draft.guess = (
            f"{helper} has no {argument}, which was {old} in 2016 and {new} in 2018. Give it "
            f"{argument}=, or add {years.ARGUMENT}=2016 or {years.ARGUMENT}=2018 to config_args "
            "(--config-args)."
        )
        warnings.warn(draft.guess, years.GuessedDefault, stacklevel=3)
    return old if year == "2016" else new


def check_fields(kind: str, fields: Table, source: str) -> None:
    """Refuse wrong names and types now, while the script's line is still known."""
    tables.fill(schema.message_class(kind, raw=True)(), fields, "", source)


class Draft:
    """Layers, parameters and settings, in the order that the script made them."""

    def __init__(self, arguments: dict[str, str], arithmetic: ModuleType) -> None:
        self.arguments = arguments
        self.arithmetic = arithmetic  # the operators of `LayerOutput`, which are made of helpers
        self.guess = ""
        # For each loop over a dict: its place, and the turn in which it made each of its layers.
        self.hash_loops: list[tuple[str, dict[str, int]]] = []
        self.layers: dict[str, Table] = {}
        self.parameters: dict[str, Table] = {}
        self.evaluators: list[Table] = []
        self.sub_models: list[Table] = []
        self.open_models: list[Table] = []
        self.open_model("root", is_recurrent_layer_group=False)
        self.root = self.open_models[0]
        self.parameter_defaults: Table = {"initial_mean": 0.0, "initial_std": 0.01}
        self.device: int | None = None
        self.trainer: Table = {"save_dir": "./output/model", "start_pass": 0, "config_files": []}
        defaults = schema.message_class("OptimizationConfig")()
        self.optimization: Table = {name: getattr(defaults, name) for name in _ALWAYS_WRITTEN}
        self.optimization |= {"learning_rate": 1.0, "learning_rate_schedule": "poly"}
        self._counts: Counter[str] = Counter()

    def name(self, name: str | None, prefix: str) -> str:
        """`name`, or else the next automatic name with `prefix`."""
        if name is None:
            self._counts[prefix] += 1
            return f"__{prefix}_{self._counts[prefix] - 1}__"
        require(isinstance(name, str), f"A layer's name must be text, not {name!r}.")
        require("@" not in name, f"The layer name {name!r} has '@', which only groups may add.")
        return name

    def full_name(self, name: str, *, outside: bool = False) -> str:
        """`name` with the suffix of the open group, or of the one `outside` it."""
        model = self.open_models[-2 if outside else -1]
        return name if model is self.root else f"{name}@{model['name']}"

    def resolve(self, layer: Any, *, outside: bool = False) -> str:
        """The full name of a layer that is read here."""
        require(isinstance(layer, LayerOutput), f"An input must be a layer, not {layer!r:.80}.")
        name = self.full_name(layer.name, outside=outside)
        require(
            name in self.layers,
            f"The layer {layer.name!r} cannot be read here. A step function reads only its own "
            "layers, its arguments and its memories; pass others in as StaticInput(layer).",
        )
        return name

    def open_model(self, name: str, **fields: Any) -> None:
        """Begin a sub-model; layers belong to it until it leaves `open_models`."""
        lists = ("layer_names", "input_layer_names", "output_layer_names", "evaluator_names")
        links = ("memories", "in_links", "out_links")
        model: Table = {"name": name, **fields} | {key: [] for key in (*lists, *links)}
        self.sub_models.append(model)
        self.open_models.append(model)

    def add_layer(self, name: str, fields: Table) -> None:
        """Add the layer with the bare `name` to the open sub-model."""
        full = self.full_name(name)
        require(full not in self.layers, f"There is already a layer named {full!r}. Rename one.")
        layer = {"name": full, "active_type": "", **given(device=self.device), **fields}
        check_fields("LayerConfig", layer, f"Layer {full!r}")
        owned = [link.get("input_parameter_name") for link in layer["inputs"]]
        for parameter in filter(None, [*owned, layer.get("bias_parameter_name")]):
            if "device" in layer:
                self.parameters[parameter].setdefault("device", layer["device"])
        self.layers[full] = layer
        self.open_models[-1]["layer_names"].append(full)

    def add_parameter(self, default_name: str, dims: Iterable[int], settings: Table) -> str:
        """Add a parameter, or share the one of the same name. Gives its name."""
        shape, name = list(dims), settings.get("name", default_name)
        if name in self.parameters:
            first = self.parameters[name]["dims"]
            require(first == shape, f"The shared parameter {name!r} is {first}, but {shape} here.")
            return name
        parameter: Table = {"initial_strategy": 0, "initial_smart": False}
        parameter |= given(**self.parameter_defaults) | settings
        parameter |= {"name": name, "size": math.prod(shape), "dims": shape}
        check_fields("ParameterConfig", parameter, f"Parameter {name!r}")
        require(parameter["size"] > 0, f"The parameter {name!r} would be {shape}. Give a size.")
        if parameter["initial_smart"]:
            parameter |= {"initial_mean": 0.0, "initial_std": 1 / math.sqrt(shape[0])}
        require(
            not (parameter.get("decay_rate_l1") and parameter.get("momentum")),
            f"The parameter {name!r} has both l1_rate and momentum. Give it momentum=0.",
        )
        if parameter.get("sparse_remote_update"):
            self.optimization["use_sparse_remote_updater"] = True
        self.parameters[name] = parameter
        return name

    def finish(self, source: str) -> Message:
        """The TrainerConfig."""
        for name in self.root["input_layer_names"] + self.root["output_layer_names"]:
            require(name in self.layers, f"{source}: no layer is named {name!r}.")
        for place, turns in self.hash_loops:
            for name in self.layers:
                require(
                    not self._follows_order(name, turns),
                    f"{place}: the layer {name!r} depends on the order of a dict or set, {BY_HASH}",
                )
        model = {
            "type": "recurrent_nn" if len(self.sub_models) > 1 else "nn",
            "layers": self.layers.values(),
            "parameters": self.parameters.values(),
            "input_layer_names": self.root["input_layer_names"],
            "output_layer_names": self.root["output_layer_names"],
            "evaluators": self.evaluators,
            "sub_models": self.sub_models,
        }
        fields = self.trainer | {"model_config": model, "opt_config": self.optimization}
        return tables.updated(schema.message_class("TrainerConfig")(), fields, source)

    def _follows_order(self, name: str, turns: dict[str, int]) -> bool:
        """Whether a loop's order names the layer's weights, stacks it, or lines up its inputs."""
        layer = self.layers[name]
        read = [turns[n] for link in layer["inputs"] if (n := link["input_layer_name"]) in turns]
        if name not in turns:
            return len(set(read)) > 1 and read == sorted(read) and layer["type"] != "addto"
        owned = [link.get("input_parameter_name") or "" for link in layer["inputs"]]
        is_numbered = any(map(_AUTOMATIC.search, [*owned, layer.get("bias_parameter_name") or ""]))
        return is_numbered or any(turn != turns[name] for turn in read)


CURRENT: ContextVar[Draft] = ContextVar("the draft of the running script")
