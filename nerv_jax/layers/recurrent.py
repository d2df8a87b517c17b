"""Layers that own their cycle."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from nerv_jax.errors import UsageError, WiringError, check_choice, check_count
from nerv_jax.layers.activations import ACTIVATIONS
from nerv_jax.layers.base import Context, DimWide, Outputs, Param, Params, Port, SequenceLayer
from nerv_jax.layers.dropout import check_rate, drop
from nerv_jax.layers.initialisers import uniform
from nerv_jax.layers.registry import register
from nerv_jax.ops import cells
from nerv_jax.ops.recurrence import clip_errors, linear_recurrence, recur

_WIDER_KINDS = (
    (jnp.complexfloating, "the imaginary parts", "complex"),
    (jnp.inexact, "the fractions", "a float"),
    (jnp.number, "all but 0 and 1", "a number"),
)


@dataclass(frozen=True)
class Cell(SequenceLayer):
    """Base of recurrent layers: define ports, parameters, `initial_state` and `step`.

    Resets, padding, carried state and the hoisting of input terms come from here. With
    `reverse` the cell runs from the end of each sequence, and outputs keep their places.
    """

    reverse: bool = field(default=False, kw_only=True)

    @property
    def reads_past(self) -> bool:
        return not self.reverse

    @property
    def reads_future(self) -> bool:
        return self.reverse

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Any, Outputs]:
        """The new state and the outputs, from one frame `[batch, dim]` of each input."""
        raise NotImplementedError(f"{type(self).__name__} must define step().")

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        whole = [port.kind == "whole" for port in self.input_ports()]

        def advance(old: Any, frames: list[Any]) -> tuple[Any, Outputs]:
            now = [
                x if is_whole else frame
                for x, frame, is_whole in zip(inputs, frames, whole, strict=True)
            ]
            return _checked(self.step(params, clip_errors(old, context.clip_errors), *now), old)

        state, outputs = recur(
            advance,
            self.initial_state(params, context.frames.valid.shape[1]),
            state,
            [None if is_whole else x for x, is_whole in zip(inputs, whole, strict=True)],
            context.frames,
            context.tuning,
            reverse=self.reverse,
        )
        return outputs, state


def _checked(result: Any, old: Any) -> tuple[Any, Outputs]:
    """A step's result, or an error in its author's terms where the scan would give a trace."""

    def shapes(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: str(list(jnp.shape(leaf))), tree)

    def shown(tree: Any) -> str:
        return str(shapes(tree)).replace("'[", "[").replace("]'", "]")

    if not isinstance(result, tuple) or len(result) != 2:
        raise WiringError(f"its step must return (state, output), but returned {shown(result)}.")
    if shapes(result[0]) != shapes(old):
        raise WiringError(
            f"its step was given a state of shape {shown(old)} and returned {shown(result[0])}. "
            "Return (state, output) with a state like the initial one, or change the initial state."
        )
    for new, before in zip(jax.tree.leaves(result[0]), jax.tree.leaves(old), strict=True):
        for kind, lost, repair in _WIDER_KINDS:
            if jnp.issubdtype(jnp.result_type(new), kind) > jnp.issubdtype(before.dtype, kind):
                raise WiringError(
                    f"its step returned {jnp.result_type(new)} for a state of {before.dtype}, "
                    f"which would cut off {lost}. Make the initial state {repair}."
                )
    return result


@dataclass(frozen=True)
class _Gated(Cell):
    dim_in: int
    hidden: int
    weight_drop: float = field(default=0.0, kw_only=True)
    finite: ClassVar[bool] = True
    _gates: ClassVar[int]

    def __post_init__(self) -> None:
        check_count("hidden", self.hidden)
        check_rate("weight_drop", self.weight_drop)
        super().__post_init__()

    @property
    def dim_out(self) -> int:
        return self.hidden

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", self.dim_in)]

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.dim_out)]

    def param_specs(self) -> Mapping[str, Param]:
        width = self._gates * self.hidden
        shapes = {
            "input_weight": (self.dim_in, width),
            "recurrent_weight": (self.dim_out, width),
            "bias": (width,),
            **self._more_shapes(),
        }
        return {slot: Param(shape, uniform(self.hidden**-0.5)) for slot, shape in shapes.items()}

    def _more_shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def initial_state(self, params: Params, batch: int) -> Any:
        return jnp.zeros((batch, self.hidden))

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        weight = drop(params["recurrent_weight"], self.weight_drop, context.chunk_key)
        return super().scan({**params, "recurrent_weight": weight}, inputs, state, context)


@register("RNN")
@dataclass(frozen=True)
class RNN(_Gated):
    """`h = activation(x @ input_weight + h' @ recurrent_weight + bias)`: `[..., hidden]`."""

    activation: str = "tanh"
    _gates: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("activation", self.activation, ACTIVATIONS)

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Any, Array]:
        h = ACTIVATIONS[self.activation](cells.gate_sums(params, inputs[0], state))
        return h, h


@register("GRU")
@dataclass(frozen=True)
class GRU(_Gated):
    """PyTorch's GRU, `[time, batch, dim_in]` to `[time, batch, hidden]`; gate order r, z, n.

    `n = tanh(x Wn + bn + r * (h' Un + candidate_bias))` and `h = (1 - z) * n + z * h'`, with
    `input_weight[dim_in, 3 hidden]`, `recurrent_weight[hidden, 3 hidden]` and `bias[3 hidden]`.
    With `reset_after=False`, as in Keras, `n = tanh(x Wn + bn + (r * h') Un)`.
    """

    reset_after: bool = field(default=True, kw_only=True, metadata={"later": True})
    _gates: ClassVar[int] = 3

    def _more_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"candidate_bias": (self.hidden,)} if self.reset_after else {}

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Any, Array]:
        step = cells.gru_step if self.reset_after else cells.gru_reset_first_step
        return step(params, state, inputs[0])


@register("LSTM")
@dataclass(frozen=True)
class LSTM(_Gated):
    """`[time, batch, dim_in]` to `[time, batch, projection or hidden]`; gate order i, f, g, o.

    `c = σ(f) * c' + σ(i) * tanh(g)` and `h = σ(o) * tanh(c)`; `input_weight[dim_in, 4 hidden]`,
    `recurrent_weight[output, 4 hidden]` and `bias[4 hidden]`. The state is `(h, c)`. Options add
    `peepholes[3, hidden]` (i, f, o) and `projection[hidden, projection]`, which acts on `h`.
    In training, `weight_drop` masks the recurrent weight once a chunk.
    """

    peepholes: bool = False
    projection: int | None = None
    _gates: ClassVar[int] = 4

    @property
    def dim_out(self) -> int:
        return self.hidden if self.projection is None else self.projection

    def _more_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        if self.peepholes:
            shapes["peepholes"] = (3, self.hidden)
        if self.projection:
            shapes["projection"] = (self.hidden, self.projection)
        return shapes

    def initial_state(self, params: Params, batch: int) -> Any:
        return jnp.zeros((batch, self.dim_out)), jnp.zeros((batch, self.hidden))

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Any, Array]:
        return cells.lstm_step(params, state, inputs[0])


@register("Bidirectional")
@dataclass(frozen=True)
class Bidirectional(SequenceLayer):
    """A cell run both ways, with parameters `forward.*` and `backward.*`; outputs side by side."""

    cell: Cell

    def __post_init__(self) -> None:
        if not isinstance(self.cell, Cell) or self.cell.reverse or self.cell.ids:
            raise UsageError(
                "Bidirectional takes a forward recurrent layer without ids of its own, such as "
                "LSTM(20, 30). To share parameters, give ids= to Bidirectional."
            )
        super().__post_init__()

    @property
    def reads_future(self) -> bool:
        return True

    @property
    def finite(self) -> bool:  # type: ignore[override]
        return self.cell.finite

    def input_ports(self) -> Sequence[Port]:
        return self.cell.input_ports()

    def output_ports(self) -> Sequence[Port]:
        return [Port(port.name, 2 * (port.width or 0)) for port in self.cell.output_ports()]

    def param_specs(self) -> Mapping[str, Param]:
        specs = self.cell.scaled_specs()
        return {f"{way}.{slot}": specs[slot] for way in ("forward", "backward") for slot in specs}

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        halves = []
        for number, way in enumerate(("forward", "backward")):
            cell = dataclasses.replace(self.cell, reverse=way == "backward")
            own = {slot: params[f"{way}.{slot}"] for slot in cell.param_specs()}
            initial = cell.initial_state(own, context.frames.valid.shape[1])
            halves.append(cell.run(own, inputs, initial, context.fold_in(number))[0])
        return [jnp.concatenate(pair, axis=-1) for pair in zip(*halves, strict=True)], None


@register("LinearRecurrence")
@dataclass(frozen=True)
class LinearRecurrence(DimWide, SequenceLayer):
    """`h = decay * h' + term` on `[time, batch, dim]`, by a parallel scan; zero at each start."""

    dim: int
    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        return [Port("decay", self.dim), Port("term", self.dim)]

    def initial_state(self, params: Params, batch: int) -> Any:
        return jnp.zeros((batch, self.dim))

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        decay, term = inputs
        state, outputs = linear_recurrence(
            decay, term, state, context.frames, context.tuning, context.clip_errors
        )
        return outputs, state
