"""The recurrent language model, with the regularisers of the published recipes."""

import dataclasses
from collections.abc import Callable
from typing import Any

from nerv_jax import layers
from nerv_jax.compose.residual_blocks import MIXERS, residual_block
from nerv_jax.compose.sequential import sequential
from nerv_jax.errors import UsageError, check_choice, check_count
from nerv_jax.graph.connections import OUTPUT
from nerv_jax.graph.nested import as_layer, is_nnx_module
from nerv_jax.graph.network import Network

_CELLS = {"lstm": layers.LSTM, "gru": layers.GRU, "rnn": layers.RNN}


def language_model(
    vocab_size: int,
    hidden: int = 650,
    num_layers: int = 2,
    cell: str | layers.Layer | Network | Callable[[int, int], Any] = "lstm",
    dropout: float = 0.5,
    tied: bool = False,
    *,
    embed: int | None = None,
    input_dropout: float | None = None,
    hidden_dropout: float | None = None,
    variational: bool = False,
    embedding_dropout: float = 0.0,
    weight_drop: float = 0.0,
    activation_penalty: float = 0.0,
    temporal_penalty: float = 0.0,
    sampled_softmax: int = 0,
    init_scale: float | None = None,
) -> Network:
    """Tokens and next tokens `[time, batch]` in, a loss `[time, batch, 1]` out.

    The layers are `embed`, `lstm0`, `lstm1`, ... (after the cell's name, or `cell0` for your own),
    `out` (the logits) and `loss`.

    Args:
        cell: "lstm", "gru", "rnn"; "slstm", "mlstm", "mingru", "rglru", which come in residual
            blocks; a function `(dim_in, dim_out) -> layer`; or a layer or network, which is used
            at each depth with parameters of its own. (An NNX cell would start from the same
            values at each depth, so give a function that makes one.)
        dropout: on the last layer's output, and on the embedding and between layers unless
            `input_dropout` or `hidden_dropout` is given. `variational` keeps a mask for a chunk.
        tied: the output layer uses the embedding table, so the last layer is `embed` wide.
        embed: the embedding's width; by default `hidden`.
        embedding_dropout: the share of words removed for a chunk.
        weight_drop: the share of recurrent weights removed for a chunk.
        activation_penalty: weight of the mean square of the last layer's dropped output.
        temporal_penalty: weight of the mean square of its change from step to step.
        sampled_softmax: train against this many sampled words; evaluation stays exact.
        init_scale: draw every parameter from ±this.
    """
    check_count("num_layers", num_layers)
    if isinstance(cell, str):
        check_choice("cell", cell, [*_CELLS, *MIXERS])
    if weight_drop and not (isinstance(cell, str) and cell in _CELLS):
        raise UsageError("weight_drop works with the cells 'lstm', 'gru' and 'rnn' only.")
    embed = embed or hidden
    widths = [embed, *[hidden] * (num_layers - 1), embed if tied else hidden]
    rates = [
        dropout if input_dropout is None else input_dropout,
        *[dropout if hidden_dropout is None else hidden_dropout] * (num_layers - 1),
        dropout,
    ]
    chain: dict[str, layers.Layer] = {
        "embed": layers.Embedding(vocab_size, embed, embedding_dropout)
    }
    last = "embed"
    for depth, rate in enumerate(rates):
        if depth:
            last = f"{cell if isinstance(cell, str) else 'cell'}{depth - 1}"
            dim_in, dim_out = widths[depth - 1 : depth + 1]
            if isinstance(cell, str) and cell in MIXERS:
                block = residual_block(cell, dim_in, hidden, dim_out, depth == num_layers)
                chain[last] = as_layer(block, last)
            else:
                chain[last] = _cell(cell, last, dim_in, dim_out, weight_drop)
        if rate:
            chain[f"dropout{depth}"] = layers.Dropout(rate, variational)
    dropped = list(chain)[-1]
    chain["out"] = layers.Affine(
        widths[-1],
        vocab_size,
        transposed=tied or bool(sampled_softmax),  # sampling reads rows
        ids={"weight": "embed.weight"} if tied else {},
    )
    chain["loss"] = layers.SoftmaxCrossEntropy(vocab_size, sampled_softmax)
    if init_scale is not None:
        chain = {name: dataclasses.replace(v, init_scale=init_scale) for name, v in chain.items()}

    connections: list[Any] = list(sequential(**chain).connections)
    penalties = {}
    if activation_penalty:
        penalties["activation_penalty"] = (layers.Penalty(activation_penalty), dropped)
    if temporal_penalty:
        chain["change"] = layers.Sum(weights=(1.0, -1.0))
        connections += [(last, "change[1]"), (last, "change[2]", 1)]
        penalties["temporal_penalty"] = (layers.Penalty(temporal_penalty), "change")
    for number, (name, (penalty, source)) in enumerate(penalties.items(), start=2):
        chain[name] = penalty
        connections += [(source, name), (name, f"{OUTPUT}[{number}]")]
    return Network(chain, connections)


def _cell(cell: Any, name: str, dim_in: int, dim_out: int, weight_drop: float) -> layers.Layer:
    if isinstance(cell, str):
        return _CELLS[cell](dim_in, dim_out, weight_drop=weight_drop)
    is_factory = callable(cell) and not is_nnx_module(cell)
    return as_layer(cell(dim_in, dim_out) if is_factory else cell, name)
