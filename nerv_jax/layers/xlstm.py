"""The two cells of xLSTM (Beck et al., 2024), whose input gates are exponentials."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.layers.base import Param, Params, Port
from nerv_jax.layers.initialisers import constant
from nerv_jax.layers.parallel import ParallelCell, check_heads
from nerv_jax.layers.recurrent import Cell
from nerv_jax.layers.registry import register
from nerv_jax.ops import matrix_memory
from nerv_jax.ops.borders import Borders
from nerv_jax.ops.cells import by_heads, row

_SMALL_HEAD, _FEW_STEPS = 16, 128


def _open_forget_gates(count: int) -> Array:
    """The paper's first biases, with which the memory lasts from 20 to 400 steps."""
    return jnp.linspace(3.0, 6.0, count, dtype=jnp.float32)


@dataclass(frozen=True)
class _WithHeads(Cell):
    dim_in: int | None
    hidden: int
    heads: int = 1
    finite: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_heads(self, self.hidden, self.heads)
        super().__post_init__()

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.hidden)]


@register("SLSTM")
@dataclass(frozen=True)
class SLSTM(_WithHeads):
    """xLSTM's sLSTM, `[time, batch, dim_in]` to `[time, batch, hidden]`; gate order i, f, z, o.

    `c = σ(f) * c' + exp(i) * tanh(z)`, `n = σ(f) * n' + exp(i)` and `h = σ(o) * c / n`, with
    `input_weight[dim_in, 4 hidden]` and `bias[4 hidden]`. Each head's gates read its own stripe of
    `h'`, through `recurrent_weight[heads, hidden / heads, 4 hidden / heads]`. The state is
    `(h, c, n, m)`, with `c` and `n` divided by `exp(m)` so that they cannot overflow.

    With `dim_in=None` there is no input weight. Its four results come on the ports `input_gate`,
    `forget_gate`, `candidate` and `output_gate`.
    """

    def input_ports(self) -> Sequence[Port]:
        if self.dim_in is not None:
            return [Port("input", self.dim_in)]
        names = ("input_gate", "forget_gate", "candidate", "output_gate")
        return [Port(name, self.hidden) for name in names]

    def param_specs(self) -> Mapping[str, Param]:
        stripe = self.hidden // self.heads
        specs = {
            "recurrent_weight": Param((self.heads, stripe, 4 * stripe)),
            "bias": Param((4 * self.hidden,), self._first_bias),
        }
        if self.dim_in is not None:
            specs["input_weight"] = Param((self.dim_in, 4 * self.hidden))
        return specs

    def _first_bias(self, key: Array, shape: tuple[int, ...]) -> Array:
        forget = jnp.tile(_open_forget_gates(self.hidden // self.heads), self.heads)
        return jnp.pad(forget, (self.hidden, 2 * self.hidden))

    def initial_state(self, params: Params, batch: int) -> Any:
        return tuple(jnp.zeros((batch, self.hidden)) for _ in range(4))

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Any, Array]:
        h, c, n, m = state
        given = (
            inputs if self.dim_in is None else jnp.split(inputs[0] @ params["input_weight"], 4, -1)
        )
        parts = given, by_heads(h, params["recurrent_weight"]), jnp.split(params["bias"], 4)
        i, f, z, o = (x + own + row(bias, x) for x, own, bias in zip(*parts, strict=True))
        # An empty memory must not set the scale, or a closed first gate would leave `n` at 0.
        past = jnp.where(n > 0, jax.nn.log_sigmoid(f) + m, matrix_memory.CLOSED)
        m = lax.stop_gradient(jnp.maximum(past, i))  # it cancels in `c / n`
        kept, written = jnp.exp(past - m), jnp.exp(i - m)
        c, n = kept * c + written * jnp.tanh(z), kept * n + written
        h = jax.nn.sigmoid(o) * c / n
        return (h, c, n, m), h


@register("MLSTM")
@dataclass(frozen=True)
class MLSTM(_WithHeads, ParallelCell):
    """xLSTM's mLSTM, `[time, batch, dim_in]` to `[time, batch, hidden]`, with a matrix a head.

    `C = σ(f) C' + exp(i) k vᵀ`, `n = σ(f) n' + exp(i) k` and `h = σ(o) * Cᵀq / max(|nᵀq|, 1)`,
    where `k` is divided by the root of a head's width. `input_weight[dim_in, 4 hidden]` and
    `bias[4 hidden]` give q, k, v, o; `gate_weight[dim_in, 2 heads]` and `gate_bias[2 heads]` give
    i, f. The state is `(C, n, m)`, with `C` and `n` divided by `exp(m)`. Training keeps it only
    once in up to 64 steps, unless errors are to be clipped at each.

    With `dim_in=None` there is no output gate, and no parameter but `gate_bias`. The ports are
    `query`, `key` and `value`, each `hidden` wide, and `gates`, `2 heads` wide.
    """

    def input_ports(self) -> Sequence[Port]:
        if self.dim_in is not None:
            return [Port("input", self.dim_in)]
        vectors = [Port(name, self.hidden) for name in ("query", "key", "value")]
        return [*vectors, Port("gates", 2 * self.heads)]

    def param_specs(self) -> Mapping[str, Param]:
        specs = {"gate_bias": Param((2 * self.heads,), self._first_gate_bias)}
        if self.dim_in is not None:
            specs["gate_weight"] = Param((self.dim_in, 2 * self.heads), constant(0.0))
            specs["input_weight"] = Param((self.dim_in, 4 * self.hidden))
            specs["bias"] = Param((4 * self.hidden,))
        return specs

    def _first_gate_bias(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jnp.pad(_open_forget_gates(self.heads), (self.heads, 0))

    def initial_state(self, params: Params, batch: int) -> Any:
        stripe = self.hidden // self.heads
        return tuple(jnp.zeros((batch, self.heads, *[stripe] * rank)) for rank in (2, 1, 0))

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Any, Array]:
        frame, gate = self._projected(params, inputs)
        state, read = matrix_memory.step(state, frame)
        return state, gate * read.reshape(*read.shape[:-2], self.hidden)

    def is_faster_at_once(self, steps: int, tuning: Tuning) -> bool:
        # The native loop is faster for as long as the matrices of all steps fit a cache.
        is_small = self.hidden // self.heads <= _SMALL_HEAD and tuning.expects_native_loop()
        return steps > (_FEW_STEPS if is_small else 1)

    def at_once(
        self, params: Params, inputs: Sequence[Array], state: Any, borders: Borders
    ) -> tuple[Any, Array]:
        frames, gate = self._projected(params, inputs)
        state, read = matrix_memory.in_spans(state, frames, borders)
        return state, gate * read.reshape(*read.shape[:-2], self.hidden)

    def _projected(
        self, params: Params, inputs: Sequence[Array]
    ) -> tuple[matrix_memory.Frames, Array | float]:
        """What the memory takes, and the output gate."""
        output_gate: Array | float = 1.0
        if self.dim_in is None:
            *vectors, gates = inputs
        else:
            (x,) = inputs
            *vectors, o = jnp.split(x @ params["input_weight"] + row(params["bias"], x), 4, -1)
            gates, output_gate = x @ params["gate_weight"], jax.nn.sigmoid(o)
        stripe = self.hidden // self.heads
        q, k, v = (x.reshape(*x.shape[:-1], self.heads, stripe) for x in vectors)
        i, f = jnp.split(gates + row(params["gate_bias"], gates), 2, -1)
        return matrix_memory.Frames(q, k * stripe**-0.5, v, i, jax.nn.log_sigmoid(f)), output_gate
