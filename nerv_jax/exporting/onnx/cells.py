"""Built-in cells as ONNX's own operators, for which runtimes have fast kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.exporting.onnx.graph import alike, operator, reduced
from nerv_jax.layers.base import Context, Outputs, Params, Port, SequenceLayer
from nerv_jax.layers.recurrent import GRU, LSTM, RNN, Bidirectional
from nerv_jax.serve.outline import Outline, cycle_members

# Which of our gates is ONNX's first, second, ...
_GATES = {LSTM: [0, 3, 1, 2], GRU: [1, 0, 2], RNN: [0]}
_ACTIVATIONS = {"tanh": "Tanh", "relu": "Relu", "sigmoid": "Sigmoid"}
_WATCHED_GATES = 8  # one shows a NaN; more show infinities of both signs that meet


def use_operators(outline: Outline, params: Params, streaming: bool, full: bool = False) -> None:
    """Exchange each cell outside a cycle whose equations are those of an operator."""
    cycling = cycle_members(outline.network())
    for name, layer in outline.layers.items():
        cell: Any = layer.cell if type(layer) is Bidirectional else layer
        if name in cycling or type(cell) not in _GATES or getattr(cell, "projection", None):
            continue
        if getattr(cell, "activation", "tanh") not in _ACTIVATIONS:
            continue
        ids, specs = layer.param_ids(name), cell.param_specs()
        ways = [
            _weights(cell, {s: np.reshape(params[ids[way + s]], specs[s].shape) for s in specs})
            for way in ([""] if cell is layer else ["forward.", "backward."])
        ]
        weights = [np.stack(arrays).astype(np.float32) for arrays in zip(*ways, strict=True)]
        outline.layers[name] = Operator(cell, weights, streaming, full)


def _weights(cell: Any, params: dict[str, Any]) -> list[np.ndarray]:
    """W, R, B and perhaps P, for one direction."""
    order = _GATES[type(cell)]

    def turned(slot: str) -> np.ndarray:
        gates = np.split(params[slot].T, len(order))
        return np.concatenate([gates[number] for number in order])

    late_bias = np.zeros(len(order) * cell.hidden)
    late_bias[-cell.hidden :] = params.get("candidate_bias", 0)
    bias = np.concatenate([turned("bias"), late_bias])
    peepholes = [params["peepholes"][[0, 2, 1]].ravel()] if "peepholes" in params else []
    return [turned("input_weight"), turned("recurrent_weight"), bias, *peepholes]


@dataclass(frozen=True, eq=False)
class Operator(SequenceLayer):
    """It counts on the real frames coming first in each slot, as they do in an exported model.

    Attributes:
        full: whether all frames are real, and there is at least one.
        meets_nan: whether its input may hold a NaN or an infinity that its state does not show yet.
    """

    cell: Any
    weights: Sequence[np.ndarray]
    streaming: bool
    full: bool
    meets_nan: bool = True
    finite: ClassVar[bool] = True
    starts_at_zero: ClassVar[bool] = True  # so a streaming file needs no nodes to reset it

    @property
    def has_relu(self) -> bool:
        return getattr(self.cell, "activation", None) == "relu"

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", self.cell.dim_in)]

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", len(self.weights[0]) * self.cell.hidden)]

    def initial_state(self, params: Params, batch: int) -> Any:
        return self.cell.initial_state(params, batch) if self.streaming else None

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        cell, (x,), ways = self.cell, inputs, len(self.weights[0])
        (steps, batch, _), count = x.shape, 2 if type(cell) is LSTM else 1
        direction = "bidirectional" if ways == 2 else "reverse" if cell.reverse else "forward"
        options = {"hidden_size": cell.hidden, "direction": direction}
        if type(cell) is GRU:
            options["linear_before_reset"] = int(cell.reset_after)
        if type(cell) is RNN:
            options["activations"] = (_ACTIVATIONS[cell.activation],) * ways
        lengths = reduced("ReduceSum", context.frames.valid.astype(jnp.int32), (0,))
        before = jax.tree.leaves(state)
        first: list[Any] = [leaf[None] for leaf in before] or [None] * count
        # ONNX Runtime clips NaN in a gate to a number, so some gates are worked out beside it.
        gates = x @ self.weights[0][0, :_WATCHED_GATES].T
        # The last array of a state passes NaN on by itself, unless a ReLU takes it.
        if before and self.meets_nan:
            first[-1] = alike("Add", _nan_or_zero(gates, (0, 2)), before[-1])
        shapes = [(steps, ways, batch, cell.hidden), *[(ways, batch, cell.hidden)] * count]
        y, *last = operator(
            type(cell).__name__,
            [x, *self.weights[:3], None if self.full else lengths, *first, *self.weights[3:]],
            [(shape, x.dtype) for shape in shapes],
            **options,
        )
        if not before:
            marks = _nan_or_zero(gates, (2,))[:, None]
            backward = [False, True] if ways == 2 else [cell.reverse]
            y += jnp.concatenate([lax.cumsum(marks, 0, reverse=back) for back in backward], 1)
        elif self.has_relu:
            marks = _nan_or_zero(first[-1], (2,))
            y, last = alike("Add", y, marks), [last[0] + marks]
        y = y.squeeze(1) if ways == 1 else y.swapaxes(1, 2).reshape(steps, batch, -1)
        if self.full and steps == 1:
            y = last[0]  # which has the shape already
        if state is None:
            return y, None
        after = [leaf.squeeze(0) for leaf in last]
        if not self.full:  # for a row without frames, a runtime may give zeros as its state
            moved = (lengths > 0)[:, None]
            after = [alike("Where", moved, *pair) for pair in zip(after, before, strict=True)]
        return y, jax.tree.unflatten(jax.tree.structure(state), after)


def _nan_or_zero(x: Array, axes: tuple[int, ...]) -> Array:
    """NaN where `x` has one along the axes, which keep size 1."""
    return alike("Min", reduced("ReduceL1", x, axes, keepdims=True), np.float32(0))
