"""Steps written out one after another, so that a GPU launches few kernels and compiles fewer.

Left alone, XLA recomputes a step's values in every kernel that reads them, and makes each step's
kernels anew. Here all that lives on past a product is stored at one barrier, so that one kernel can
write it. The time is an argument of that kernel, so all steps share its code.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from nerv_jax.kernels.compiler.products import product_depths
from nerv_jax.kernels.compiler.step import (
    Builder,
    Operation,
    Step,
    Value,
    cut,
    dependants,
    evaluate,
    paired,
)


def run(steps: int, reverse: bool, unroll: int, step: Step, arrays: Sequence[Any]) -> list[Any]:
    """The loop's results, with `unroll` steps in each iteration."""
    constants, states, frames = step.by_argument(arrays)
    phases = _Phases(_with_sums_as_states(step))
    advance, order = jax.jit(phases.advance), -1 if reverse else 1
    # Or XLA would fold the times, and the making of frames and weights, into each step's kernels.
    offsets = [np.uint32(offset) for offset in range(unroll)]
    offsets, constants, frames = map(lax.optimization_barrier, (offsets, constants, frames))

    def block(size: int, states: Any, start: Any) -> Any:
        waiting, earlies, lates = _zeros(phases.late), [], []
        for offset in offsets[:size][::order]:
            states, early, stored, waiting = advance(
                constants, states, frames, start, offset, waiting
            )
            earlies.append(early)
            lates.append(stored)
        states, waiting = lax.optimization_barrier((states, waiting))
        rows = [a + b for a, b in zip(earlies, [*lates[1:], waiting], strict=True)]
        columns = paired(phases.early + phases.late, zip(*rows[::order], strict=True))
        return states, [jnp.stack(columns[value]) for value in step.outputs]

    whole, rest = divmod(steps, unroll)
    parts = [(unroll, np.arange(whole) * unroll), (rest, np.array([steps - rest]))]
    carry, pieces = states + _zeros(step.sums), []
    for size, starts in parts[: 1 + bool(rest)][::order]:
        iteration = functools.partial(block, size)
        carry, stacked = lax.scan(iteration, carry, starts.astype(np.uint32), reverse=reverse)
        pieces.append([lax.collapse(y, 0, 2) for y in stacked])
    final, sums = cut(carry, len(states))
    return [*final, *map(jnp.concatenate, zip(*pieces[::order], strict=True)), *sums]


def _zeros(values: Sequence[Value]) -> list[Any]:
    return [ad.zeros_like_aval(value.kind) for value in values]


def _with_sums_as_states(step: Step) -> Step:
    builder, totals = Builder(), [Value(term.kind) for term in step.sums]
    added = [builder.emit(jnp.add, *pair)[0] for pair in zip(totals, step.sums, strict=True)]
    return Step(
        [*step.operations, *builder.operations],
        step.constants, [*step.states, *totals], step.frames,
        [*step.next_states, *added], step.outputs,
    )  # fmt: skip


class _Phases:
    """A step cut ahead of each of its products.

    The `early` outputs pass the step's own barriers. The `late` ones wait for the next step's.
    """

    def __init__(self, step: Step) -> None:
        self._step, self._depth = step, product_depths(step)
        self._stateful = dependants(step.operations, step.states)
        self._barriers = max(self._depth.values(), default=0) or 1
        last = {
            v for op, depth in self._depth.items() if depth == self._barriers for v in op.outputs
        }
        outputs = dict.fromkeys(step.outputs)
        self.early = [value for value in outputs if value not in last]
        self.late = [value for value in outputs if value in last]

    def advance(
        self, constants: Any, states: Any, frames: Any, start: Any, offset: Any, waiting: Any
    ) -> Any:
        """The next states, the early outputs, `waiting` once it is stored, and the late outputs."""
        step, depth = self._step, self._depth
        frame = [lax.dynamic_index_in_dim(x, start + offset, keepdims=False) for x in frames]
        known = paired(step.arguments, [*constants, *states, *frame])
        fresh = list(step.states)
        stored: list[Any] = []
        for phase in range(self._barriers + 1):
            now = [operation for operation in step.operations if depth[operation] == phase]
            made = [value for operation in now for value in operation.outputs]
            known |= paired(made, evaluate(now, known, made))
            if phase == self._barriers:
                break
            later = [operation for operation in step.operations if depth[operation] > phase]
            read = {*step.results, *(value for operation in later for value in operation.inputs)}
            live = [value for value in fresh + made if value in read and value in self._stateful]
            # A value that is also stored with padding is read from there.
            padded = {op.inputs[0]: op.outputs[0] for op in now if _pads_ends(op)}
            corners = {v: padded[v] for v in live if padded.get(v) in live}
            live = [value for value in live if value not in corners]
            own, others = lax.optimization_barrier(([known[value] for value in live], waiting))
            known |= paired(live, own)
            for value, whole in reversed(corners.items()):
                known[value] = lax.slice(known[whole], [0] * len(value.shape), value.shape)
            fresh, waiting, stored = [], [], stored + others
        next_states, early, late = (
            evaluate([], known, values) for values in (step.next_states, self.early, self.late)
        )
        return next_states, early, stored, late


def _pads_ends(operation: Operation) -> bool:
    widths = operation.options["padding_config"] if operation.name == "pad" else ()
    return bool(widths) and all(low == inner == 0 <= high for low, high, inner in widths)
