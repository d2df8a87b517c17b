"""Paddle v1's recurrent layers in its own weight layouts. Their inputs are already projected."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from nerv_jax.errors import check_choice
from nerv_jax.layers.base import Context, Layer, Param, Params, Port
from nerv_jax.layers.recurrent import Cell
from nerv_jax.layers.registry import register
from nerv_jax.ops.cells import lstm_update, row
from nerv_jax.toolkits.paddle.layers.frames import ACTIVATIONS


@dataclass(frozen=True)
class _Unit(Layer):
    hidden: int
    activation: str = "tanh"
    bias: bool = True
    finite: ClassVar[bool] = True
    blocks: ClassVar[int]  # of the input, each `hidden` wide
    bias_blocks: ClassVar[int]

    def input_ports(self) -> Sequence[Port]:
        for name, function in vars(self).items():
            if name.endswith("activation"):
                check_choice("activation", function, ACTIVATIONS)
        return [Port("input", self.blocks * self.hidden)]

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.hidden)]

    def param_specs(self) -> Mapping[str, Param]:
        bias = {"bias": Param((self.bias_blocks * self.hidden,))} if self.bias else {}
        return {"weight": Param((self.hidden, self.blocks * self.hidden))} | bias

    def _biased(self, params: Params, x: Array) -> Array:
        return x + row(params["bias"][: x.shape[-1]], x) if self.bias else x


@register("PaddleRNN")
@dataclass(frozen=True)
class PaddleRNN(_Unit, Cell):
    """`h = activation(x + h' @ weight + bias)` on `[time, batch, hidden]`."""

    blocks: ClassVar[int] = 1
    bias_blocks: ClassVar[int] = 1

    def initial_state(self, params: Params, batch: int) -> Array:
        return jnp.zeros((batch, self.hidden))

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Array, Array]:
        h = ACTIVATIONS[self.activation](self._biased(params, inputs[0]) + state @ params["weight"])
        return h, h


@dataclass(frozen=True)
class _GRUUnit(_Unit):
    gate_activation: str = "sigmoid"
    blocks: ClassVar[int] = 3
    bias_blocks: ClassVar[int] = 3

    def _advance(self, params: Params, x: Array, h: Array) -> Array:
        size, x = self.hidden, self._biased(params, x)
        gate_weight, weight = jnp.split(params["weight"].ravel(), [2 * size * size])
        gates = x[..., : 2 * size] + h @ gate_weight.reshape(size, -1)
        update, reset = jnp.split(ACTIVATIONS[self.gate_activation](gates), 2, axis=-1)
        candidate = x[..., 2 * size :] + (reset * h) @ weight.reshape(size, size)
        return (1 - update) * h + update * ACTIVATIONS[self.activation](candidate)


@register("PaddleGRU")
@dataclass(frozen=True)
class PaddleGRU(_GRUUnit, Cell):
    """`[time, batch, 3 hidden]` (update, reset, candidate) to `[time, batch, hidden]`.

    The values of `weight[hidden, 3 hidden]` are two matrices in turn: `[hidden, 2 hidden]` for the
    gates and `[hidden, hidden]` for the candidate. The reset acts before its product.
    """

    def initial_state(self, params: Params, batch: int) -> Array:
        return jnp.zeros((batch, self.hidden))

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Array, Array]:
        h = self._advance(params, inputs[0], state)
        return h, h


@register("PaddleGRUStep")
@dataclass(frozen=True)
class PaddleGRUStep(_GRUUnit):
    """One step of `PaddleGRU`, from `[..., 3 hidden]` and the last output `[..., hidden]`."""

    def input_ports(self) -> Sequence[Port]:
        return [*super().input_ports(), Port("last", self.hidden)]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return self._advance(params, inputs[0], inputs[1])


@dataclass(frozen=True)
class _LSTMUnit(_Unit):
    gate_activation: str = "sigmoid"
    state_activation: str = "tanh"
    blocks: ClassVar[int] = 4

    def _advance(self, params: Params, sums: Array, cell: Array) -> tuple[Array, Array]:
        g, i, f, o = jnp.split(sums, 4, axis=-1)
        return lstm_update(
            (i, f, g, o),
            cell,
            peepholes=params["bias"][-3 * self.hidden :].reshape(3, -1) if self.bias else None,
            gate=ACTIVATIONS[self.gate_activation],
            candidate=ACTIVATIONS[self.activation],
            output=ACTIVATIONS[self.state_activation],
        )


@register("PaddleLSTM")
@dataclass(frozen=True)
class PaddleLSTM(_LSTMUnit, Cell):
    """`[time, batch, 4 hidden]` (candidate, input, forget, output) to `[time, batch, hidden]`.

    `weight` is `[hidden, 4 hidden]`; `bias[7 hidden]` ends with the three peepholes.
    """

    bias_blocks: ClassVar[int] = 7

    def initial_state(self, params: Params, batch: int) -> tuple[Array, Array]:
        return jnp.zeros((batch, self.hidden)), jnp.zeros((batch, self.hidden))

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Any, Array]:
        sums = self._biased(params, inputs[0]) + state[0] @ params["weight"]
        h, cell = self._advance(params, sums, state[1])
        return (h, cell), h


@register("PaddleLSTMStep")
@dataclass(frozen=True)
class PaddleLSTMStep(_LSTMUnit):
    """The output and cell from the gates' sums and the last cell. `bias` is the peepholes."""

    def input_ports(self) -> Sequence[Port]:
        return [*super().input_ports(), Port("last", self.hidden)]

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.hidden), Port("state", self.hidden)]

    def param_specs(self) -> Mapping[str, Param]:
        return {"bias": Param((3 * self.hidden,))} if self.bias else {}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Sequence[Array]:
        return self._advance(params, inputs[0], inputs[1])
