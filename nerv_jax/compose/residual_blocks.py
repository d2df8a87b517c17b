"""The residual blocks in which the papers set their cells, as layers of a language model."""

import itertools
import math
from collections.abc import Callable

from nerv_jax import layers
from nerv_jax.compose.sequential import sequential
from nerv_jax.graph.block_array import BlockArray
from nerv_jax.graph.connections import INPUT, OUTPUT
from nerv_jax.graph.network import Network
from nerv_jax.graph.residual import Residual

_MOST_HEADS = 4


def residual_block(cell: str, dim_in: int, dim: int, dim_out: int, is_last: bool) -> Network:
    """The mixer of `MIXERS[cell]` and then a gated MLP, each behind a norm and with a residual."""
    chain: dict[str, layers.Layer] = {}
    if dim_in != dim:
        chain["enter"] = layers.Affine(dim_in, dim, bias=False)
    chain["mix"] = Residual(MIXERS[cell](dim))
    chain["mlp"] = Residual(_gated(dim, 2 * dim, up=layers.Affine(dim, 2 * dim)))
    if is_last:
        chain["norm"] = layers.RMSNorm(dim)
    if dim_out != dim:
        chain["leave"] = layers.Affine(dim, dim_out, bias=False)
    return sequential(**chain)


def _gated(dim: int, width: int, **branch: layers.Layer) -> Network:
    """`down(branch(x) * gelu(gate(x)))` of the normalised input."""
    parts = {"norm": layers.RMSNorm(dim), **branch, "gate": layers.Affine(dim, width)}
    parts |= {"gelu": layers.GELU(), "product": layers.Product(), "down": layers.Affine(width, dim)}
    wires = _in_turn(INPUT, "norm", *branch, "product", "down", OUTPUT)
    return Network(parts, wires + _in_turn("norm", "gate", "gelu", "product[2]"))


def _griffin(dim: int) -> Network:
    cell = layers.RGLRU(dim, _heads(dim))
    return _gated(dim, dim, up=layers.Affine(dim, dim), conv=layers.CausalConv(dim), cell=cell)


def _min_gru(dim: int) -> Network:
    return sequential(
        norm=layers.RMSNorm(dim),
        conv=layers.CausalConv(dim),
        cell=layers.MinGRU(dim, 2 * dim, positive=True),
        down=layers.Affine(2 * dim, dim),
    )


def _slstm(dim: int) -> Network:
    """The input and forget gates read the convolution, and the other two the frame itself."""
    parts = {
        "norm": layers.RMSNorm(dim),
        "conv": layers.CausalConv(dim),
        "silu": layers.SiLU(),
        "cell": layers.SLSTM(None, dim, _heads(dim)),
        "head_norm": _norm_by_head(dim),
    }
    wires = _in_turn(INPUT, "norm", "conv", "silu") + _in_turn("cell", "head_norm", OUTPUT)
    sources = ("silu", "silu", "norm", "norm")
    for source, port in zip(sources, parts["cell"].input_ports(), strict=True):
        parts[port.name] = layers.Affine(dim, dim, bias=False)
        wires += _in_turn(source, port.name, f"cell.{port.name}")
    return Network(parts, wires)


def _mlstm(dim: int) -> Network:
    """As in xLSTM 7B (Beck et al., 2025): no convolution, and the output gate after the norm."""
    parts = {
        "norm": layers.RMSNorm(dim),
        "cell": layers.MLSTM(None, dim, _heads(dim)),
        "head_norm": _norm_by_head(dim),
        "output_gate": layers.Affine(dim, dim, bias=False),
        "sigmoid": layers.Sigmoid(),
        "product": layers.Product(),
        "down": layers.Affine(dim, dim),
    }
    wires = _in_turn(INPUT, "norm", "output_gate", "sigmoid", "product[2]")
    wires += _in_turn("cell", "head_norm", "product", "down", OUTPUT)
    for port in parts["cell"].input_ports():
        scale = 0.0 if port.name == "gates" else None  # at first, their biases alone set them
        parts[port.name] = layers.Affine(dim, port.width or dim, bias=False, init_scale=scale)
        wires += _in_turn("norm", port.name, f"cell.{port.name}")
    return Network(parts, wires)


def _heads(dim: int) -> int:
    return math.gcd(dim, _MOST_HEADS)


def _norm_by_head(dim: int) -> layers.Layer:
    return BlockArray([layers.LayerNorm(dim // _heads(dim), bias=False)] * _heads(dim))


def _in_turn(*ports: str) -> list[tuple[str, str]]:
    return list(itertools.pairwise(ports))


MIXERS: dict[str, Callable[[int], Network]] = {
    "slstm": _slstm,
    "mlstm": _mlstm,
    "mingru": _min_gru,
    "rglru": _griffin,
}
