"""The helpers for recurrent layers and their single steps."""

from typing import Any

from nerv_jax.toolkits.paddle.script.attributes import (
    ACTIVATIONS,
    activation_name,
    bias_settings,
    weight_settings,
)
from nerv_jax.toolkits.paddle.script.draft import LayerOutput, default_by_year, require
from nerv_jax.toolkits.paddle.script.layers import Name, make_layer, named, size_of
from nerv_jax.toolkits.paddle.script.mixed import (
    dotmul_operator,
    full_matrix_projection,
    identity_projection,
    mixed_layer,
)


def cell_size(input: LayerOutput, gates: int, size: int | None) -> int:
    """The width of a cell whose input holds `gates` blocks."""
    width = size_of(input)
    require(
        width % gates == 0 and size in (None, width // gates),
        f"The input {input.name!r} is {width} wide, but must be {gates} times the cell's size.",
    )
    return width // gates


def lstmemory(
    input: LayerOutput,
    name: Name = None,
    size: int | None = None,
    reverse: bool = False,
    act: Any = None,
    gate_act: Any = None,
    state_act: Any = None,
    bias_attr: Any = None,
    param_attr: Any = None,
    layer_attr: Any = None,
) -> LayerOutput:
    """An LSTM with peepholes, on an input that is already projected to four times its size."""
    size = cell_size(input, 4, size)
    return make_layer(
        named(name, "lstmemory"),
        "lstmemory",
        [input],
        size,
        act=activation_name(act, "tanh"),
        weights=[([size, size, 4], weight_settings(param_attr))],
        bias=bias_settings(bias_attr, by_default=True),
        bias_width=7 * size,
        active_gate_type=activation_name(gate_act, "sigmoid"),
        active_state_type=activation_name(state_act, "tanh"),
        reversed=bool(reverse),
        layer_attr=layer_attr,
    )


def grumemory(
    input: LayerOutput,
    size: int | None = None,
    name: Name = None,
    reverse: bool = False,
    act: Any = None,
    gate_act: Any = None,
    bias_attr: Any = None,
    param_attr: Any = None,
    layer_attr: Any = None,
) -> LayerOutput:
    """A GRU, on an input that is already projected to three times its size."""
    size = cell_size(input, 3, size)
    return make_layer(
        named(name, "gru"),
        "gated_recurrent",
        [input],
        size,
        act=activation_name(act, "tanh"),
        weights=[([size, 3 * size], weight_settings(param_attr))],
        bias=bias_settings(bias_attr, by_default=True),
        bias_width=3 * size,
        active_gate_type=activation_name(gate_act, "sigmoid"),
        reversed=bool(reverse),
        layer_attr=layer_attr,
    )


def recurrent_layer(
    input: LayerOutput,
    act: Any = None,
    bias_attr: Any = None,
    param_attr: Any = None,
    name: Name = None,
    reverse: bool = False,
    layer_attr: Any = None,
) -> LayerOutput:
    """`h = act(input + last h @ weight + bias)`."""
    size = size_of(input)
    return make_layer(
        named(name, "recurrent_layer"),
        "recurrent",
        [input],
        size,
        act=activation_name(act, "tanh"),
        weights=[([size, size], weight_settings(param_attr))],
        bias=bias_settings(bias_attr, by_default=True),
        reversed=bool(reverse),
        layer_attr=layer_attr,
    )


def gru_step_layer(
    input: LayerOutput,
    output_mem: LayerOutput,
    size: int | None = None,
    act: Any = None,
    name: Name = None,
    gate_act: Any = None,
    bias_attr: Any = None,
    param_attr: Any = None,
    layer_attr: Any = None,
) -> LayerOutput:
    """One step of `grumemory`, for a recurrent group."""
    size = cell_size(input, 3, size)
    return make_layer(
        named(name, "gru_step"),
        "gru_step",
        [input, output_mem],
        size,
        act=activation_name(act, "tanh"),
        weights=[([size, 3 * size], weight_settings(param_attr))],
        bias=bias_settings(bias_attr, by_default=True),
        bias_width=3 * size,
        active_gate_type=activation_name(gate_act, "sigmoid"),
        layer_attr=layer_attr,
    )


def gru_step_naive_layer(
    input: LayerOutput,
    output_mem: LayerOutput,
    size: int | None = None,
    name: Name = None,
    act: Any = None,
    gate_act: Any = None,
    bias_attr: Any = None,
    param_attr: Any = None,
    layer_attr: Any = None,
) -> LayerOutput:
    """`gru_step_layer` as mixed layers, with a weight and a bias for each gate."""
    name, width = named(name, "gru_step_naive"), cell_size(input, 3, size)
    bias = True if bias_attr is None else bias_attr
    gate_act = gate_act or ACTIVATIONS["SigmoidActivation"]()

    def gate(part: str, block: int, state: LayerOutput, act: Any) -> LayerOutput:
        terms = [
            identity_projection(input, block * width),
            full_matrix_projection(state, param_attr=param_attr),
        ]
        return mixed_layer(width, terms, f"{name}_{part}", act, bias, layer_attr)

    update, reset = gate("update", 0, output_mem, gate_act), gate("reset", 1, output_mem, gate_act)
    kept = mixed_layer(0, dotmul_operator(output_mem, reset), f"{name}_reset_output")
    candidate = gate("output_candidate", 2, kept, act or ACTIVATIONS["TanhActivation"]())
    changes = [dotmul_operator(output_mem, update, -1.0), dotmul_operator(candidate, update)]
    return mixed_layer(0, [identity_projection(output_mem), *changes], name)


def lstm_step_layer(
    input: LayerOutput,
    state: LayerOutput,
    size: int | None = None,
    act: Any = None,
    name: Name = None,
    gate_act: Any = None,
    state_act: Any = None,
    bias_attr: Any = None,
    layer_attr: Any = None,
) -> LayerOutput:
    """One step of `lstmemory` without its product. Its bias is the three peepholes."""
    usual = "" if state_act else default_by_year("An LSTM step", "state_act", "sigmoid", "tanh")
    size = cell_size(input, 4, size)
    return make_layer(
        named(name, "lstm_step"),
        "lstm_step",
        [input, state],
        size,
        act=activation_name(act, "tanh"),
        bias=bias_settings(bias_attr, by_default=True),
        bias_width=3 * size,
        active_gate_type=activation_name(gate_act, "sigmoid"),
        active_state_type=activation_name(state_act, usual),
        layer_attr=layer_attr,
    )


def get_output_layer(
    input: LayerOutput, arg_name: str, name: Name = None, layer_attr: Any = None
) -> LayerOutput:
    """Another output of a layer, such as the "state" of an `lstm_step_layer`."""
    return make_layer(
        named(name, "get_output_layer"),
        "get_output",
        [input],
        size_of(input),
        input_fields=[{"input_layer_argument": arg_name}],
        layer_attr=layer_attr,
    )
