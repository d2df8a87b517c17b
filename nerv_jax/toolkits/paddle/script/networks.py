"""The helpers that expand to several layers."""

from collections.abc import Callable
from typing import Any

from nerv_jax.toolkits.paddle.script import cells, layers, pooling
from nerv_jax.toolkits.paddle.script.attributes import ACTIVATIONS, SumPooling
from nerv_jax.toolkits.paddle.script.draft import LayerOutput, require
from nerv_jax.toolkits.paddle.script.groups import memory, recurrent_group
from nerv_jax.toolkits.paddle.script.layers import Name, named, size_of
from nerv_jax.toolkits.paddle.script.mixed import (
    concat_layer,
    context_projection,
    full_matrix_projection,
    identity_projection,
    mixed_layer,
)


def _transform(
    name: str, input: LayerOutput, size: int, weight: Any, bias: Any = None, layer_attr: Any = None
) -> LayerOutput:
    term = full_matrix_projection(input, param_attr=weight)
    return mixed_layer(size, term, name, bias_attr=bias, layer_attr=layer_attr)


def simple_lstm(
    input: LayerOutput,
    size: int,
    name: Name = None,
    reverse: bool = False,
    mat_param_attr: Any = None,
    bias_param_attr: Any = None,
    inner_param_attr: Any = None,
    act: Any = None,
    gate_act: Any = None,
    state_act: Any = None,
    mixed_layer_attr: Any = None,
    lstm_cell_attr: Any = None,
) -> LayerOutput:
    """A projection and an `lstmemory`."""
    name = named(name, "lstm")
    gates = _transform(
        f"lstm_transform_{name}", input, 4 * size, mat_param_attr, None, mixed_layer_attr
    )
    return cells.lstmemory(
        gates,
        name,
        size,
        reverse,
        act,
        gate_act,
        state_act,
        bias_param_attr,
        inner_param_attr,
        lstm_cell_attr,
    )


def simple_gru2(
    input: LayerOutput,
    size: int,
    name: Name = None,
    reverse: bool = False,
    mixed_param_attr: Any = None,
    mixed_bias_attr: Any = None,
    gru_param_attr: Any = None,
    gru_bias_attr: Any = None,
    act: Any = None,
    gate_act: Any = None,
    mixed_layer_attr: Any = None,
    gru_cell_attr: Any = None,
) -> LayerOutput:
    """A projection and a `grumemory`."""
    name = named(name, "simple_gru2")
    gates = _transform(
        f"{name}_transform", input, 3 * size, mixed_param_attr, mixed_bias_attr, mixed_layer_attr
    )
    return cells.grumemory(
        gates, size, name, reverse, act, gate_act, gru_bias_attr, gru_param_attr, gru_cell_attr
    )


def gru_unit(
    input: LayerOutput,
    memory_boot: LayerOutput | None = None,
    size: int | None = None,
    name: Name = None,
    gru_bias_attr: Any = None,
    gru_param_attr: Any = None,
    act: Any = None,
    gate_act: Any = None,
    gru_layer_attr: Any = None,
    naive: bool = False,
) -> LayerOutput:
    """A GRU step with its memory, for a step function."""
    name, size = named(name, "gru_unit"), cells.cell_size(input, 3, size)
    last = memory(name, size, boot_layer=memory_boot)
    step: Any = cells.gru_step_naive_layer if naive else cells.gru_step_layer
    attributes = {"bias_attr": gru_bias_attr, "param_attr": gru_param_attr}
    return step(
        input, last, size, act=act, name=name, gate_act=gate_act, layer_attr=gru_layer_attr,
        **attributes,
    )  # fmt: skip


def lstmemory_unit(
    input: LayerOutput,
    out_memory: LayerOutput | None = None,
    name: Name = None,
    size: int | None = None,
    param_attr: Any = None,
    act: Any = None,
    gate_act: Any = None,
    state_act: Any = None,
    input_proj_bias_attr: Any = None,
    input_proj_layer_attr: Any = None,
    lstm_bias_attr: Any = None,
    lstm_layer_attr: Any = None,
    mixed_bias_attr: Any = None,
) -> LayerOutput:
    """An LSTM step with its memories. `mixed_bias_attr` is `input_proj_bias_attr` in 2016."""
    name, size = named(name, "lstm_unit"), cells.cell_size(input, 4, size)
    last = out_memory or memory(name, size)
    cell = memory(f"{name}_state", size)
    terms = [identity_projection(input), full_matrix_projection(last, param_attr=param_attr)]
    gates = mixed_layer(
        4 * size,
        terms,
        f"{name}_input_recurrent",
        layer_attr=input_proj_layer_attr,
        bias_attr=input_proj_bias_attr or mixed_bias_attr,
    )
    output = cells.lstm_step_layer(
        gates, cell, size, act, name, gate_act, state_act, lstm_bias_attr, lstm_layer_attr
    )
    cells.get_output_layer(output, "state", f"{name}_state")
    return output


def _group_of(
    unit: Callable[..., LayerOutput], input: LayerOutput, name: str, reverse: bool, **options: Any
) -> LayerOutput:
    return recurrent_group(
        lambda frame: unit(frame, name=name, **options), input, reverse, f"{name}_recurrent_group"
    )


def gru_group(
    input: LayerOutput,
    memory_boot: LayerOutput | None = None,
    size: int | None = None,
    name: Name = None,
    reverse: bool = False,
    **options: Any,
) -> LayerOutput:
    """A group around `gru_unit`, which takes the `options`."""
    name = named(name, "gru_group")
    return _group_of(gru_unit, input, name, reverse, memory_boot=memory_boot, size=size, **options)


def lstmemory_group(
    input: LayerOutput,
    size: int | None = None,
    name: Name = None,
    *,
    reverse: bool = False,
    **options: Any,
) -> LayerOutput:
    """A group around `lstmemory_unit`, which takes the `options`."""
    name = named(name, "lstm_group")
    return _group_of(lstmemory_unit, input, name, reverse, size=size, **options)


def simple_gru(
    input: LayerOutput,
    size: int,
    name: Name = None,
    reverse: bool = False,
    mixed_param_attr: Any = None,
    mixed_bias_param_attr: Any = None,
    mixed_layer_attr: Any = None,
    **options: Any,
) -> LayerOutput:
    """A projection and a `gru_group`, which takes the `options`."""
    name = named(name, "simple_gru")
    gates = _transform(
        f"{name}_transform",
        input,
        3 * size,
        mixed_param_attr,
        mixed_bias_param_attr,
        mixed_layer_attr,
    )
    return gru_group(gates, size=size, name=name, reverse=reverse, **options)


def _bidirectional(prefix: str, one_way: Callable[..., LayerOutput]) -> Callable[..., LayerOutput]:
    def both_ways(
        input: LayerOutput,
        size: int,
        name: Name = None,
        return_seq: bool = False,
        *,
        last_seq_attr: Any = None,
        first_seq_attr: Any = None,
        concat_attr: Any = None,
        concat_act: Any = None,
        **options: Any,
    ) -> LayerOutput:
        """Both directions side by side. Options start with `fwd_` or `bwd_`."""
        name = named(name, prefix)
        for option in options:
            require(option.startswith(("fwd_", "bwd_")), f"{prefix} has no argument {option!r}.")
        ahead, back = (
            {key[4:]: value for key, value in options.items() if key.startswith(start)}
            for start in ("fwd_", "bwd_")
        )
        forward = one_way(input, size, f"{name}_fw", **ahead)
        backward = one_way(input, size, f"{name}_bw", reverse=True, **back)
        if not return_seq:
            forward = pooling.last_seq(forward, f"{name}_fw_last", layer_attr=last_seq_attr)
            backward = pooling.first_seq(backward, f"{name}_bw_last", layer_attr=first_seq_attr)
        return concat_layer([forward, backward], concat_act, name, concat_attr)

    return both_ways


bidirectional_lstm = _bidirectional("bidirectional_lstm", simple_lstm)
bidirectional_gru = _bidirectional("bidirectional_gru", simple_gru2)


def sequence_conv_pool(
    input: LayerOutput,
    context_len: int,
    hidden_size: int,
    name: Name = None,
    context_start: int | None = None,
    pool_type: Any = None,
    context_proj_layer_name: Name = None,
    context_proj_param_attr: Any = False,
    fc_layer_name: Name = None,
    fc_param_attr: Any = None,
    fc_bias_attr: Any = None,
    fc_act: Any = None,
    pool_bias_attr: Any = None,
    fc_attr: Any = None,
    context_attr: Any = None,
    pool_attr: Any = None,
) -> LayerOutput:
    """A convolution over time, then pooling."""
    name = named(name, "sequence_conv_pooling")
    term = context_projection(input, context_len, context_start, context_proj_param_attr)
    windows = mixed_layer(
        0, term, context_proj_layer_name or f"{name}_conv_proj", layer_attr=context_attr
    )
    hidden = layers.fc_layer(
        windows,
        hidden_size,
        fc_act,
        fc_layer_name or f"{name}_conv_fc",
        fc_param_attr,
        fc_bias_attr,
        fc_attr,
    )
    return pooling.pooling_layer(hidden, pool_type, name, pool_bias_attr, layer_attr=pool_attr)


text_conv_pool = sequence_conv_pool


def simple_attention(
    encoded_sequence: LayerOutput,
    encoded_proj: LayerOutput,
    decoder_state: LayerOutput,
    transform_param_attr: Any = None,
    softmax_param_attr: Any = None,
    weight_act: Any = None,
    name: Name = None,
) -> LayerOutput:
    """Additive attention over `encoded_sequence`, for a step function."""
    name, size = named(name, "simple_attention"), size_of(encoded_proj)
    query = _transform(f"{name}_transform", decoder_state, size, transform_param_attr)
    repeated = pooling.expand_layer(query, encoded_sequence, f"{name}_expand")
    terms = [identity_projection(repeated), identity_projection(encoded_proj)]
    act = weight_act or ACTIVATIONS["TanhActivation"]()
    combined = mixed_layer(size, terms, f"{name}_combine", act)
    softmax = ACTIVATIONS["SequenceSoftmaxActivation"]()
    weights = layers.fc_layer(combined, 1, softmax, f"{name}_softmax", softmax_param_attr, False)
    scaled = layers.scaling_layer(encoded_sequence, weights, f"{name}_scaling")
    return pooling.pooling_layer(scaled, SumPooling(), f"{name}_pooling")
