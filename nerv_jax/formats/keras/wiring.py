"""The flow of a Sequential or Functional model, from its config in Keras 2 or 3."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from nerv_jax.formats.flow import CELL, CODE, INPUT, WEIGHTS, Flow
from nerv_jax.formats.keras import settings
from nerv_jax.formats.keras.settings import Config, children, class_of, name_of

_ONLY_IN_TRAINING = (
    "InputLayer", "Identity", "Dropout", "SpatialDropout1D", "AlphaDropout", "GaussianDropout",
    "GaussianNoise", "ActivityRegularization",
)  # fmt: skip
_WEIGHTLESS = {
    "ReLU": "relu", "Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid", "Silu": "silu",
    "Softmax": "softmax", "LogSoftmax": "logsoftmax", "Add": "sum", "Multiply": "product",
    "Concatenate": "concat", "GlobalAveragePooling1D": "mean", "GlobalMaxPooling1D": "max",
}  # fmt: skip
_NEED_WIRING = ("Add", "Multiply", "Average", "Concatenate", "Flatten", "Reshape")
_ACTIVATIONS = {"linear": "identity", "swish": "silu", "log_softmax": "logsoftmax"}
_MERGES = {"concat": "concat", "sum": "sum", "mul": "product", "ave": "average"}


class _Tensor(NamedTuple):
    step: int
    rank: int = 3
    is_flipped: bool = False  # `go_backwards` leaves its frames in reverse order


def flow_of(model: Config) -> Flow:
    """Empty for a subclassed model, whose config lists no layers."""
    flow = Flow()
    try:
        flow.outputs = [x.step for x in _model(flow, model, "", [])] if _is_model(model) else []
    except (LookupError, TypeError, AttributeError, ValueError):  # its weights must still load
        return unwired_flow({"config": "a wiring that cannot be followed"})
    return flow


def add_unwired(flow: Flow, layer: Config, name: str) -> None:
    """The steps of a layer whose place in the model is not known."""
    if class_of(layer) not in _NEED_WIRING:
        outputs = _layer(flow, layer, name, [_Tensor(flow.add(CODE, ""))])
        flow.add(CODE, "", outputs[0].step)


def unwired_flow(classes: Mapping[str, str]) -> Flow:
    """Of bare weights, which show by name only the classes of their layers without weights."""
    flow = Flow()
    words = {kind.lower(): does for kind, does in _WEIGHTLESS.items()}
    for name, kind in classes.items():
        if kind not in (own.lower() for own in (*_ONLY_IN_TRAINING, *_NEED_WIRING, "Activation")):
            flow.add(CODE, "", flow.add(words.get(kind, kind), name, flow.add(CODE, "")))
    return flow


def activation_name(activation: Any) -> str:
    """Our name for it, if we have it."""
    if isinstance(activation, dict):  # a layer or a function of the user's
        return f"the activation {activation.get('registered_name') or activation.get('class_name')}"
    return _ACTIVATIONS.get(activation or "linear", activation)


def _is_model(layer: Config) -> bool:
    return class_of(layer) in ("Sequential", "Functional", "Model") and bool(children(layer))


def _model(flow: Flow, model: Config, prefix: str, given: list[_Tensor]) -> list[_Tensor]:
    layers = children(model)
    if class_of(model) == "Sequential":
        values = given or [_input(flow, layers[0])]
        for layer in layers:
            values = _layer(flow, layer, prefix + name_of(layer), values)
        return values
    by_name = {name_of(layer): layer for layer in layers}
    starts = [name for name, *_ in _references(model["config"]["input_layers"])]
    given = given or [_input(flow, by_name[name]) for name in starts]
    calls = {name: [[x]] for name, x in zip(starts, given, strict=False)}
    pending = [(name, node) for name, x in by_name.items() for node in x.get("inbound_nodes", ())]
    while pending:  # the calls of a shared layer may depend on later layers
        waiting = []
        for name, node in pending:
            inputs = _resolved(node, calls, by_name)
            if inputs is None:
                waiting.append((name, node))
            else:
                outputs = _layer(flow, by_name[name], prefix + name, inputs)
                calls.setdefault(name, []).append(outputs)
        if len(waiting) == len(pending):
            raise ValueError(f"its layer {waiting[0][0]!r} reads what no layer gives")
        pending = waiting
    return _resolved(model["config"]["output_layers"], calls, by_name) or []


def _resolved(
    node: Any, calls: dict[str, list[list[_Tensor]]], layers: dict[str, Config]
) -> list[_Tensor] | None:
    tensors = []
    for name, call, port in _references(node):
        made = calls.get(name, [])
        # Keras may count the building of an inner model as its first call.
        is_last = _is_model(layers[name]) and call == len(layers[name]["inbound_nodes"])
        if (call := call - is_last) >= len(made):
            return None
        tensors.append(made[call][min(port, len(made[call]) - 1)])
    return tensors


def _references(node: Any) -> Iterator[tuple[str, int, int]]:
    """Each `[layer, call, port]` at any depth."""
    if isinstance(node, list | tuple) and list(map(type, node[:3])) == [str, int, int]:
        if node[0] != "_CONSTANT_VALUE":
            yield node[0], node[1], node[2]
        node = node[3:]
    if isinstance(node, list | tuple | dict):
        for item in node.values() if isinstance(node, dict) else node:
            yield from _references(item)


def _input(flow: Flow, layer: Config) -> _Tensor:
    config = layer["config"]
    shape = config.get("batch_shape") or config.get("batch_input_shape")
    if isinstance(shape, dict):  # a tuple, as Keras 2 marks it
        shape = shape.get("items")
    return _Tensor(flow.add(INPUT, ""), len(shape) if shape else 3)


def _layer(flow: Flow, layer: Config, name: str, inputs: list[_Tensor]) -> list[_Tensor]:
    kind, config = class_of(layer), layer["config"]
    if _is_model(layer):
        return _model(flow, layer, f"{name}/", inputs)
    inputs = inputs or [_Tensor(flow.add(CODE, name))]
    shape = (layer.get("build_config") or {}).get("input_shape")
    if isinstance(shape, list | tuple) and all(isinstance(size, int | None) for size in shape):
        inputs = [inputs[0]._replace(rank=len(shape)), *inputs[1:]]
    if kind in _ONLY_IN_TRAINING:
        return inputs[:1]
    if kind == "TimeDistributed":
        return _layer(flow, config["layer"], name, inputs)
    if kind in (*settings.CELLS, "RNN", "Bidirectional"):
        x, *states = inputs
        if made := [own.step for own in states if flow.steps[own.step].does != INPUT]:
            x = x._replace(
                step=flow.add("an initial state", f"{name}/initial_state", x.step, *made)
            )
        return (_both_ways if kind == "Bidirectional" else _one_way)(flow, layer, name, x)
    if kind in settings.FRAME_WISE:
        return [_frame_wise(flow, layer, name, inputs[0])]
    return [_weightless(flow, layer, name, inputs)]


def _frame_wise(flow: Flow, layer: Config, name: str, x: _Tensor) -> _Tensor:
    config, step = layer["config"], x.step
    if not _is_last_axis(config, x):
        step = flow.add(f"a norm over the axis {config['axis']}", f"{name}/axis", step)
    if config.get("data_format") == "channels_first":
        step = flow.add("channels_first", f"{name}/data_format", step)
    if x.is_flipped and class_of(layer) in settings.CONVOLUTIONS:
        step = flow.add("frames in reverse order", f"{name}/order", step)
    step = flow.add(WEIGHTS, name, step)
    step = flow.add(activation_name(config.get("activation")), f"{name}/activation", step)
    if config.get("mask_zero"):
        step = flow.add("a mask on the id 0", f"{name}/mask_zero", step)
    return x._replace(step=step, rank=x.rank + (class_of(layer) == "Embedding"))


def _weightless(flow: Flow, layer: Config, name: str, inputs: list[_Tensor]) -> _Tensor:
    kind, config, x = class_of(layer), layer["config"], inputs[0]
    does = _WEIGHTLESS.get(kind, kind)
    if kind == "Activation":
        does = activation_name(config.get("activation"))
    elif kind == "Average":
        does = "average"
    elif kind == "Flatten" and x.rank == 2:
        does = "identity"
    elif kind in _WEIGHTLESS:
        unknown = settings.unknown_settings(layer, ("axis", "data_format", "keepdims"))
        unknown += [f"axis={config.get('axis')}"] * (not _is_last_axis(config, x))
        unknown += ["channels_first"] * (config.get("data_format") == "channels_first")
        unknown += ["a constant"] * (does in ("sum", "product") and len(inputs) < 2)
        does = f"{kind} with {', '.join(unknown)}" if unknown else does
    if len({own.is_flipped for own in inputs if own.rank > 2}) > 1:
        does = f"{kind} of frames in opposite orders"
    rank = x.rank - (does in ("mean", "max") and not config.get("keepdims"))
    return x._replace(step=flow.add(does, name, *(own.step for own in inputs)), rank=rank)


def _is_last_axis(config: dict[str, Any], x: _Tensor) -> bool:
    axis = config.get("axis", -1)
    return axis in (-1, [-1], x.rank - 1, [x.rank - 1])


def _one_way(flow: Flow, layer: Config, name: str, x: _Tensor) -> list[_Tensor]:
    """Its output, and then its state."""
    config, step = layer["config"], x.step
    reverse = x.is_flipped != bool(config.get("go_backwards"))
    for own in [f"{name}/{name_of(cell)}" for cell in children(layer)] or [name]:
        step = flow.add(CELL, own, step, reverse=reverse)
    last = _Tensor(flow.add("first" if reverse else "last", name, step), 2)
    output = _Tensor(step, 3, reverse) if config.get("return_sequences") else last
    if not config.get("return_state"):
        return [output]
    return [output, last, _Tensor(flow.add("a cell's state", f"{name}/state", step), 2)]


def _both_ways(flow: Flow, layer: Config, name: str, x: _Tensor) -> list[_Tensor]:
    config = layer["config"]
    forward = config["layer"]
    turned = forward["config"] | {"go_backwards": not forward["config"].get("go_backwards")}
    backward = config.get("backward_layer") or forward | {"config": turned}
    ahead, *states = _one_way(flow, forward, f"{name}/forward", x)
    behind, *more = _one_way(flow, backward, f"{name}/backward", x)
    halves = [ahead, behind._replace(is_flipped=ahead.is_flipped)]
    if mode := config.get("merge_mode", "concat"):
        merged = flow.add(_MERGES.get(mode, mode), f"{name}/merge_mode", ahead.step, behind.step)
        halves = [ahead._replace(step=merged)]
    return [*halves, *states, *more]
