"""Cells whose steps can all be taken at once: minGRU, RG-LRU and the causal convolution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import UsageError, check_count
from nerv_jax.layers.base import Context, DimWide, Outputs, Param, Params, Port
from nerv_jax.layers.initialisers import uniform
from nerv_jax.layers.recurrent import Cell
from nerv_jax.layers.registry import register
from nerv_jax.ops import shifts
from nerv_jax.ops.borders import Borders
from nerv_jax.ops.cells import by_heads, row
from nerv_jax.ops.recurrence import linear_recurrence

_DECAY_POWER = 8.0  # Griffin's c


def check_heads(layer: object, width: int, heads: int) -> None:
    """Refuse a number of heads that does not divide the layer's width."""
    check_count(f"The width of {type(layer).__name__}", width)
    check_count("heads", heads)
    if width % heads:
        raise UsageError(
            f"{type(layer).__name__} cannot divide a width of {width} among {heads} heads. "
            "Make the width a multiple of heads."
        )


@dataclass(frozen=True)
class ParallelCell(Cell):
    """A cell with a second form for a whole chunk. `step` is its reference."""

    finite: ClassVar[bool] = True

    def at_once(
        self, params: Params, inputs: Sequence[Array], state: Any, borders: Borders
    ) -> tuple[Any, Array]:
        """The last state and the outputs, as from `step` on each frame in turn."""
        raise NotImplementedError

    def is_faster_at_once(self, steps: int, tuning: Tuning) -> bool:
        """The native loop reads each frame once, which no parallel form can beat on a CPU."""
        return steps > 1 and not tuning.expects_native_loop()

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        borders, tuning = context.frames, context.tuning
        steps, batch = borders.valid.shape
        needs_steps = tuning.reference or context.clip_errors or jax.export.is_symbolic_dim(steps)
        if needs_steps or not self.is_faster_at_once(steps, tuning):
            return super().scan(params, inputs, state, context)
        initial = self.initial_state(params, batch)
        state = jax.tree.map(lambda given, own: jnp.asarray(given, own.dtype), state, initial)
        if self.reverse:
            inputs, borders = [x[::-1] for x in inputs], borders.flipped()
        state, outputs = self.at_once(params, inputs, state, borders)
        return outputs[::-1] if self.reverse else outputs, state


@dataclass(frozen=True)
class _LinearCell(ParallelCell):
    def decay_and_term(self, params: Params, x: Array) -> tuple[Array, Array]:
        """Of `h = decay * h' + term`, from frames `[..., dim]`."""
        raise NotImplementedError

    def initial_state(self, params: Params, batch: int) -> Any:
        return jnp.zeros((batch, self.output_ports()[0].width))

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Any, Array]:
        decay, term = self.decay_and_term(params, inputs[0])
        h = decay * state + term
        return h, h

    def at_once(
        self, params: Params, inputs: Sequence[Array], state: Any, borders: Borders
    ) -> tuple[Any, Array]:
        decay, term = self.decay_and_term(params, inputs[0])
        return linear_recurrence(decay, term, state, borders, Tuning(), None)


@register("MinGRU")
@dataclass(frozen=True)
class MinGRU(_LinearCell):
    """The minGRU of Feng et al. (2024), `[time, batch, dim_in]` to `[time, batch, hidden]`.

    `h = (1 - σ(z)) * h' + σ(z) * n`, where `z` and `n` are the halves of
    `x @ input_weight[dim_in, 2 hidden] + bias[2 hidden]`. With `positive`, as in the paper's
    log-space form, `n + 0.5` takes the place of an `n` from 0 up, and `σ(n)` of one below.
    """

    dim_in: int
    hidden: int
    positive: bool = field(default=False, kw_only=True)

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", self.dim_in)]

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.hidden)]

    def param_specs(self) -> Mapping[str, Param]:
        width = 2 * self.hidden
        return {"input_weight": Param((self.dim_in, width)), "bias": Param((width,))}

    def decay_and_term(self, params: Params, x: Array) -> tuple[Array, Array]:
        z, n = jnp.split(x @ params["input_weight"] + row(params["bias"], x), 2, axis=-1)
        if self.positive:
            n = jnp.where(n >= 0, n + 0.5, jax.nn.sigmoid(n))
        update = jax.nn.sigmoid(z)
        return 1 - update, update * n


@register("RGLRU")
@dataclass(frozen=True)
class RGLRU(DimWide, _LinearCell):
    """The RG-LRU of Griffin (De et al., 2024), on `[time, batch, dim]`; gate order r, i.

    `a = exp(-8 σ(r) * softplus(decay[dim]))` and `h = a * h' + sqrt(1 - a²) * σ(i) * x`. Each
    head's gates read its own stripe of `x`, through `gate_weight[heads, dim / heads,
    2 dim / heads]`, and add `bias[2 dim]`.
    """

    dim: int
    heads: int = 1

    def __post_init__(self) -> None:
        check_heads(self, self.dim, self.heads)
        super().__post_init__()

    def param_specs(self) -> Mapping[str, Param]:
        stripe = self.dim // self.heads
        return {
            "gate_weight": Param((self.heads, stripe, 2 * stripe)),
            "bias": Param((2 * self.dim,)),
            "decay": Param((self.dim,), _long_memories),
        }

    def decay_and_term(self, params: Params, x: Array) -> tuple[Array, Array]:
        parts = zip(by_heads(x, params["gate_weight"]), jnp.split(params["bias"], 2), strict=True)
        r, i = (jax.nn.sigmoid(part + row(bias, x)) for part, bias in parts)
        log_a = r * row(-_DECAY_POWER * jax.nn.softplus(params["decay"]), x)
        # The floor keeps the root's derivative finite where `r` has closed altogether.
        return jnp.exp(log_a), jnp.sqrt(jnp.maximum(-jnp.expm1(2 * log_a), 1e-20)) * i * x


def _long_memories(key: Array, shape: tuple[int, ...]) -> Array:
    """With its gate open, `a` is drawn from 0.9 to 0.999, as in the paper."""
    a = jax.random.uniform(key, shape, jnp.float32, 0.9, 0.999)
    return jnp.log(jnp.expm1(-jnp.log(a) / _DECAY_POWER))


@register("CausalConv")
@dataclass(frozen=True)
class CausalConv(DimWide, ParallelCell):
    """A convolution of each column of `[time, batch, dim]` over its last `size` frames.

    `y[t] = bias[dim] + Σ weight[k] * x[t - size + 1 + k]`, so the last row of `weight[size, dim]`
    meets the present frame. Frames before the start of a sequence are zeros.
    """

    dim: int
    size: int = 4
    bias: bool = True

    def __post_init__(self) -> None:
        check_count("The size of CausalConv", self.size, least=2)
        super().__post_init__()

    def param_specs(self) -> Mapping[str, Param]:
        bias = {"bias": Param((self.dim,))} if self.bias else {}
        return {"weight": Param((self.size, self.dim), uniform(self.size**-0.5))} | bias

    def initial_state(self, params: Params, batch: int) -> Any:
        return jnp.zeros((batch, self.size - 1, self.dim))

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Any, Array]:
        window = [*jnp.unstack(state, axis=1), inputs[0]]
        return jnp.stack(window[1:], axis=1), self._weighted(params, window)

    def at_once(
        self, params: Params, inputs: Sequence[Array], state: Any, borders: Borders
    ) -> tuple[Any, Array]:
        x, zeros = inputs[0], jnp.zeros_like(state[:, 0])
        past = [shifts.delay(x, state[:, k:], zeros, borders) for k in range(self.size - 1)]
        return past[0][1], self._weighted(params, [*(frames for frames, _ in past), x])

    def _weighted(self, params: Params, window: Sequence[Array]) -> Array:
        first, *rest = (row(w, x) * x for w, x in zip(params["weight"], window, strict=True))
        total = sum(rest, first)
        return total + row(params["bias"], total) if self.bias else total
