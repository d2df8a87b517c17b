"""Layers made from a user's plain functions. They cannot be saved, as they hold code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp

from nerv_jax.layers.base import (
    Context,
    Layer,
    Outputs,
    Param,
    Params,
    Port,
    as_widths,
    numbered,
)
from nerv_jax.layers.recurrent import Cell

Shapes = Mapping[str, Param | Sequence[int] | int]
Widths = int | Sequence[int]


def _specs(shapes: Shapes) -> dict[str, Param]:
    return {
        slot: shape if isinstance(shape, Param) else Param(as_widths(shape))
        for slot, shape in shapes.items()
    }


def _ports(name: str, widths: Widths | None) -> list[Port]:
    return numbered(name, [None] if widths is None else as_widths(widths))


@dataclass(frozen=True)
class Lambda(Layer):
    """`function(*inputs)` on each frame, or `function(params, *inputs)` if there are `params`.

    Arrays are `[..., dim]`, and the function acts on the last axis only. `dim_in` and `dim_out`
    are a width or one a port; without `dim_out` the output is as wide as the first input.
    `params` maps a slot to a shape or a `Param`.
    """

    function: Callable[..., Outputs]
    dim_in: Widths | None = None
    dim_out: Widths | None = None
    params: Shapes = field(default_factory=dict, hash=False)

    def input_ports(self) -> Sequence[Port]:
        return _ports("input", self.dim_in)

    def output_ports(self) -> Sequence[Port]:
        return _ports("output", self.dim_out or self.input_ports()[0].width)

    def param_specs(self) -> Mapping[str, Param]:
        return _specs(self.params)

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Outputs:
        return self.function(params, *inputs) if self.params else self.function(*inputs)


@dataclass(frozen=True, eq=False)
class Recurrent(Cell):
    """Your own cell: `function(params, state, *inputs) -> (state, output)` on `[batch, dim]`.

    Resets, padding, carried state and the hoisting of input terms need no help from it.

    Attributes:
        params: slot to a shape or a `Param`. Matrices start at ±1/√rows and vectors at zero.
        state: one sequence's initial state: a width (zeros), an array, a pytree of these, or a
            function of `params` that gives such. By default `dim_out` zeros.
    """

    function: Callable[..., tuple[Any, Outputs]]
    dim_in: Widths
    dim_out: Widths
    params: Shapes = field(default_factory=dict, hash=False)
    state: Any = None

    # Fields may hold arrays, which cannot be compared, so a cell equals only itself.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def input_ports(self) -> Sequence[Port]:
        return _ports("input", self.dim_in)

    def output_ports(self) -> Sequence[Port]:
        return _ports("output", self.dim_out)

    def param_specs(self) -> Mapping[str, Param]:
        return _specs(self.params)

    def initial_state(self, params: Params, batch: int) -> Any:
        def for_batch(one: Any) -> jax.Array:
            one = jnp.zeros(one) if isinstance(one, Integral) else jnp.asarray(one)
            return jnp.broadcast_to(one, (batch, *one.shape))

        state = self.state(params) if callable(self.state) else self.state
        return jax.tree.map(for_batch, self.dim_out if state is None else state)

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Any, Outputs]:
        return self.function(params, state, *inputs)
