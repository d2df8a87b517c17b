"""`layer_math`: functions of layers, and `+`, `-` and `*` between layers and numbers."""

from collections.abc import Callable
from numbers import Real
from types import SimpleNamespace
from typing import Any

from nerv_jax.toolkits.paddle.script.attributes import ACTIVATIONS
from nerv_jax.toolkits.paddle.script.draft import LayerOutput, require
from nerv_jax.toolkits.paddle.script.layers import (
    Name,
    named,
    repeat_layer,
    scaling_layer,
    size_of,
    slope_intercept_layer,
)
from nerv_jax.toolkits.paddle.script.mixed import identity_projection, mixed_layer


def _function(title: str) -> Callable[..., LayerOutput]:
    def function(input: LayerOutput, name: Name = None) -> LayerOutput:
        act = ACTIVATIONS[f"{title}Activation"]()
        return mixed_layer(0, identity_projection(input), named(name, title.lower()), act)

    return function


_TITLES = ("Exp", "Log", "Abs", "Sigmoid", "Tanh", "Square", "Relu", "Sqrt", "Reciprocal")
LAYER_MATH = SimpleNamespace(**{title.lower(): _function(title) for title in _TITLES})


def add(layer: LayerOutput, other: Any) -> LayerOutput:
    """The sum; a layer of size 1 is added to every column."""
    if isinstance(other, Real):
        return slope_intercept_layer(layer, intercept=float(other))
    if size_of(other) != layer.size:
        layer, other = (other, layer) if layer.size == 1 else (layer, other)
        require(other.size == 1, f"Layers of sizes {layer.size} and {other.size} cannot be added.")
        other = repeat_layer(other, layer.size)
    return mixed_layer(input=[identity_projection(layer), identity_projection(other)])


def subtract(layer: LayerOutput, other: Any) -> LayerOutput:
    """The difference."""
    return add(layer, -float(other) if isinstance(other, Real) else multiply(other, -1.0))


def multiply(layer: LayerOutput, other: Any) -> LayerOutput:
    """The product with a number, or with a layer of size 1."""
    if isinstance(other, Real):
        return slope_intercept_layer(layer, slope=float(other))
    require(
        1 in (layer.size, size_of(other)),
        "One side of * must be a number or a layer of size 1. Use dotmul_operator for two vectors.",
    )
    return scaling_layer(other, layer) if layer.size == 1 else scaling_layer(layer, other)
