"""Convolution over time."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.errors import UsageError, check_count, check_kind
from nerv_jax.layers.base import Context, Outputs, Param, Params, Port
from nerv_jax.layers.initialisers import uniform
from nerv_jax.layers.registry import register
from nerv_jax.layers.splice import WindowLayer
from nerv_jax.ops.borders import select, zero_padding
from nerv_jax.ops.cells import row
from nerv_jax.ops.recurrence import recur
from nerv_jax.ops.taps import over_taps


@dataclass(frozen=True)
class TapLayer(WindowLayer):
    """A function of the frames at evenly rising `offsets`, with zeros outside a sequence.

    Unless it looks ahead it carries the last frames from chunk to chunk, as a cell does its state.
    """

    def of_taps(self, params: Params, taps: Array) -> Outputs:
        """The outputs, from the frames `[time, batch, offsets, dim]`."""
        raise NotImplementedError

    @property
    def reads_future(self) -> bool:
        return self.offsets[-1] > 0

    def initial_state(self, params: Params, batch: int) -> Any:
        return None if self.reads_future or not self.offsets[0] else self._no_history(batch)

    def join(self, params: Params, frames: Array, beyond: Array) -> Any:
        return self.of_taps(params, zero_padding(beyond == 0, frames))

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        (x,), borders = inputs, context.frames
        if tuple(self.offsets) == (0,):
            return self.of_taps(params, x[:, :, None]), None
        function, zeros = functools.partial(self.of_taps, params), self._no_history(x.shape[1])
        if self.reads_future and context.tuning.reference:
            return super().scan(params, inputs, state, context)
        if self.reads_future:
            return over_taps(function, x, zeros, borders, self.offsets)[0], None

        def step(history: Array, frame: Array) -> tuple[Array, Array]:
            line = jnp.concatenate([history, frame[:, None]], axis=1)
            apart = self.offsets[1] - self.offsets[0]
            return line[:, 1:], lax.slice_in_dim(line, 0, None, apart, axis=1)

        if x.shape[0] == 1:  # as inside a cycle
            history, taps = step(select(borders.start[0], zeros, state), x[0])
            return function(taps[None]), select(borders.valid[0], history, state)
        if context.tuning.reference:
            state, taps = recur(step, zeros, state, x, borders, context.tuning)
            return function(taps), state
        return over_taps(function, x, state, borders, self.offsets)

    def _no_history(self, batch: int) -> Array:
        return jnp.zeros((batch, -self.offsets[0], self.input_ports()[0].width))


@register("Conv1d")
@dataclass(frozen=True)
class Conv1d(TapLayer):
    """A convolution over time, `[time, batch, dim_in]` to `[time, batch, dim_out]`.

    `y[t] = bias[dim_out] + Σ x[t + offsets[k]] @ weight[k]`, with `weight[size, dim_in / groups,
    dim_out]` as in Flax and Keras. Each group of outputs reads its own stripe of the input. Frames
    outside a sequence are zeros. A `causal` one ends at the present frame. Otherwise it is centred,
    as by `padding="same"` elsewhere, and needs whole sequences or a stream.

    >>> Conv1d(8, 16, 3, dilation=2).offsets, Conv1d(8, 16, 4, causal=False).offsets
    ((-4, -2, 0), (-1, 0, 1, 2))
    """

    dim_in: int
    dim_out: int
    size: int
    groups: int = field(default=1, kw_only=True)
    dilation: int = field(default=1, kw_only=True)
    causal: bool = field(default=True, kw_only=True)
    bias: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("dim_in", "dim_out", "size", "groups", "dilation"):
            check_count(f"The {name} of Conv1d", getattr(self, name))
        check_kind("Conv1d's causal", self.causal, bool, "True or False")
        if self.dim_in % self.groups or self.dim_out % self.groups:
            raise UsageError(
                f"Conv1d cannot divide {self.dim_in} inputs and {self.dim_out} outputs among "
                f"{self.groups} groups. Make both widths multiples of groups."
            )

    @property
    def offsets(self) -> tuple[int, ...]:
        """The frames that an output reads, counted from its own."""
        reach = (self.size - 1) * self.dilation
        before = reach if self.causal else reach // 2
        return tuple(range(-before, reach - before + 1, self.dilation))

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", self.dim_in)]

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.dim_out)]

    def param_specs(self) -> Mapping[str, Param]:
        stripe = self.dim_in // self.groups
        weight = Param((self.size, stripe, self.dim_out), uniform((self.size * stripe) ** -0.5))
        return {"weight": weight} | ({"bias": Param((self.dim_out,))} if self.bias else {})

    def of_taps(self, params: Params, taps: Array) -> Array:
        weight, lead = params["weight"], taps.shape[:2]
        if self.groups == 1:
            y = taps.reshape(*lead, self.size * self.dim_in) @ weight.reshape(-1, self.dim_out)
        elif self.groups == self.dim_in == self.dim_out:
            y = (taps * weight[None, None, :, 0]).sum(axis=2)
        else:
            stripe = weight.shape[1]
            taps = taps.reshape(*lead, self.size, self.groups, stripe)
            weight = weight.reshape(self.size, stripe, self.groups, -1)
            y = jnp.einsum("tbkgi,kigo->tbgo", taps, weight).reshape(*lead, self.dim_out)
        return y + row(params["bias"], y) if self.bias else y
