"""Layers that join several ports into one, or cut one into several."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from nerv_jax.errors import UsageError, check_count
from nerv_jax.layers.base import Context, DimWide, Layer, Params, Port, numbered
from nerv_jax.layers.registry import register


@dataclass(frozen=True)
class _Combiner(DimWide):
    dim: int | None = None
    count: int = 2
    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        check_count(f"The count of {type(self).__name__}'s inputs", self.count)
        return numbered("input", [self.dim] * self.count)


@register("Sum")
@dataclass(frozen=True)
class Sum(_Combiner):
    """The sum of `count` inputs `[..., dim]`, each times its entry in `weights` if given."""

    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights is not None and len(self.weights) != self.count:
            raise UsageError(
                f"Sum has {self.count} inputs and {len(self.weights)} weights. "
                f"Give count={len(self.weights)}."
            )

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        if self.weights is not None:
            inputs = [weight * x for weight, x in zip(self.weights, inputs, strict=True)]
        return functools.reduce(jnp.add, inputs)


@register("Product")
@dataclass(frozen=True)
class Product(_Combiner):
    """The element-wise product of `count` inputs `[..., dim]`."""

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return functools.reduce(jnp.multiply, inputs)


@register("Concat")
@dataclass(frozen=True)
class Concat(Layer):
    """Inputs of widths `dims`, side by side as `[..., sum(dims)]`."""

    dims: Sequence[int]
    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        return numbered("input", self.dims)

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", sum(self.dims))]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return jnp.concatenate(list(inputs), axis=-1)


@register("Split")
@dataclass(frozen=True)
class Split(Layer):
    """`[..., sum(dims)]` cut into column stripes of widths `dims`, one a port."""

    dims: Sequence[int]
    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", sum(self.dims))]

    def output_ports(self) -> Sequence[Port]:
        return numbered("output", self.dims)

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> list[Array]:
        return jnp.split(inputs[0], list(itertools.accumulate(self.dims))[:-1], axis=-1)
