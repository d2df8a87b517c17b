"""A layer or network with a connection round it."""

import copy
from dataclasses import dataclass, field
from typing import Any

from nerv_jax.errors import WiringError
from nerv_jax.graph.connections import INPUT, OUTPUT
from nerv_jax.graph.nested import Nested, NestedFrames, as_layer
from nerv_jax.graph.network import Network
from nerv_jax.layers.base import Layer, SequenceLayer
from nerv_jax.layers.combiners import Sum
from nerv_jax.layers.registry import register


@register("Residual")
@dataclass(frozen=True)
class Residual(NestedFrames):
    """`x + body(x)` on `[..., dim]`, for a layer, network or NNX module. Its slots are the body's.

    >>> from nerv_jax import sequential
    >>> from nerv_jax.layers import MinGRU, RMSNorm
    >>> block = Residual(sequential(norm=RMSNorm(8), cell=MinGRU(8, 8)))
    >>> list(sequential(block=block).param_shapes)
    ['block.cell.bias', 'block.cell.input_weight', 'block.norm.scale']
    """

    body: Any
    network: Network = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        body = as_layer(self.body, "Residual's body")
        _check_body(body)
        object.__setattr__(self, "body", body)
        inner = copy.copy(body)
        object.__setattr__(inner, "ids", tuple((slot, slot) for slot in body.param_specs()))
        wires = [(INPUT, "body"), (INPUT, "sum[1]"), ("body", "sum[2]"), ("sum", OUTPUT)]
        object.__setattr__(self, "network", Network({"body": inner, "sum": Sum()}, wires))
        if type(self) in (Residual, SequenceResidual):
            kind = SequenceResidual if isinstance(body, SequenceLayer) else Residual
            object.__setattr__(self, "__class__", kind)
        super().__post_init__()


@register("SequenceResidual")
class SequenceResidual(Residual, Nested):
    """What a `Residual` becomes when its body looks across frames; it carries the body's state."""


def _check_body(body: Layer) -> None:
    inputs, outputs = body.input_ports(), body.output_ports()
    if [port.kind for port in (*inputs, *outputs)] != ["values"] * 2 or len(inputs) != 1:
        raise WiringError(
            "Residual takes a body with one input and one output, both frames of values. Wire "
            "any other with a Sum."
        )
    given, taken = outputs[0].width, inputs[0].width
    if given and taken and given != taken:
        raise WiringError(
            f"Residual adds its body's input, {taken} wide, to its output, {given} wide. End the "
            f"body with Affine({given}, {taken})."
        )
    if body.ids:
        raise WiringError(
            "Residual's body has ids of its own. To share parameters, give ids= to Residual."
        )
