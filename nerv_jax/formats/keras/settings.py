"""A Keras layer's config, sorted into what is compared, what is harmless, and what is unknown."""

import re
from collections.abc import Collection, Iterator
from typing import Any

Config = dict[str, Any]  # a layer as Keras serialises it: `class_name` and `config`

CELLS = (
    "LSTM", "GRU", "SimpleRNN", "LSTMCell", "GRUCell", "SimpleRNNCell", "CuDNNLSTM", "CuDNNGRU",
)  # fmt: skip
CONVOLUTIONS = ("Conv1D", "DepthwiseConv1D")
FRAME_WISE = ("Dense", "Embedding", "LayerNormalization", "BatchNormalization", *CONVOLUTIONS)
_WRAPPERS = ("Bidirectional", "TimeDistributed", "RNN", "StackedRNNCells")
_COMPARED = ("activation", "recurrent_activation", "epsilon", "go_backwards", "reset_after")
_OF_CONVOLUTIONS = {
    "strides": "stride", "dilation_rate": "dilation", "groups": "groups", "padding": "padding",
}  # fmt: skip
# The weights' shapes or the flow show these.
_SHOWN = (
    "units", "input_dim", "output_dim", "use_bias", "center", "scale", "axis", "mask_zero",
    "return_sequences", "return_state", "merge_mode", "layer", "backward_layer", "cell", "cells",
    "filters", "kernel_size", "depth_multiplier", "data_format", *_OF_CONVOLUTIONS,
)  # fmt: skip
# These concern training, speed, or how the input is given. LoRA is merged when a model is saved.
_HARMLESS = re.compile(
    r"name|trainable|dtype|autocast|seed|(recurrent_)?dropout|unit_forget_bias|implementation"
    r"|unroll|use_cudnn|stateful|time_major|zero_output_for_mask|lora_(rank|alpha)|input_length"
    r"|(batch_)?(input_)?shape|\w+_(initializer|regularizer|constraint)"
    r"|(renorm_)?momentum|synchronized"
)


def unknown_settings(layer: Config, known: Collection[str]) -> list[str]:
    """Those that are set, and neither `known` nor harmless."""
    return [
        f"{name}={value!r:.40}"
        for name, value in layer.get("config", {}).items()
        if value and name not in known and not _HARMLESS.fullmatch(name)
    ]


def settings_of(layer: Config, names: Collection[str]) -> dict[str, Any]:
    """The settings for a weight of `layer`. Its `names` choose the direction or the cell."""
    notes: dict[str, Any] = {}
    unknown = []
    for own in _inwards(layer, names):
        config, notes["class"] = own.get("config", {}), class_of(own)
        notes |= {name: config[name] for name in (*_COMPARED, "axis") if name in config}
        for name, ours in _OF_CONVOLUTIONS.items() if notes["class"] in CONVOLUTIONS else ():
            if value := config.get(name):
                value = value.get("items") if isinstance(value, dict) else value  # Keras 2's tuple
                notes[ours] = value[0] if isinstance(value, list | tuple) and value else value
        if notes["class"] in (*CELLS, *FRAME_WISE, *_WRAPPERS):
            unknown += unknown_settings(own, (*_COMPARED, *_SHOWN))
        else:
            unknown.append(f"the class {notes['class']}")
    return notes | ({"unknown": unknown} if unknown else {})


def class_of(layer: Config) -> str:
    """A user's class never passes for Keras's class of the same name."""
    module, name = layer.get("module") or "keras", str(layer.get("class_name", ""))
    is_stock = module.partition(".")[0] in ("keras", "tf_keras", "tensorflow")
    return name if is_stock else f"{module}.{name}"


def children(layer: Config) -> list[Config]:
    """The layers of a model, or the cells of a stack."""
    config = layer.get("config", {})
    if isinstance(config, list):
        return config
    inner = config.get("cell") or config.get("layer")
    return config.get("layers") or config.get("cells") or (children(inner) if inner else [])


def name_of(layer: Config, otherwise: str = "") -> str:
    config = layer.get("config", {})
    return str(config.get("name", otherwise)) if isinstance(config, dict) else otherwise


def _inwards(layer: Config, names: Collection[str]) -> Iterator[Config]:
    while layer:
        yield layer
        config = layer.get("config", {})
        own = config.get("backward_layer") if "backward" in names else None
        cell = next((cell for cell in config.get("cells", ()) if name_of(cell) in names), None)
        layer = own or cell or config.get("layer") or config.get("cell")
