"""Steps written out one after another, so that a GPU launches few kernels and compiles fewer.

Left alone, XLA recomputes a step's values in every kernel that reads them, and makes each step's
kernels anew. Here all that lives on past a product is stored at one barrier, so that one kernel can
write it. The time is an argument of that kernel, so all steps share its code.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from nerv_jax.compiler.products import product_depths
from nerv_jax.compiler.step import (
    Builder,
    Operation,
    Step,
    Value,
    cut,
    dependants,
    evaluate,
    paired,
)

_Shape = tuple[int, ...]
_SMALL = 2**15  # numbers in a step's output, up to which a further copy costs less than a launch


def run(steps: int, reverse: bool, unroll: int, step: Step, arrays: Sequence[Any]) -> list[Any]:
    """The loop's results, with `unroll` steps in each iteration."""
    constants, states, frames = step.by_argument(arrays)
    phases = _Phases(_with_sums_as_states(step))
    advance, order = jax.jit(phases.advance), -1 if reverse else 1
    # Or XLA would fold the times, and the making of frames and weights, into each step's kernels.
    offsets = [np.uint32(offset) for offset in range(unroll)]
    offsets, constants, frames = map(lax.optimization_barrier, (offsets, constants, frames))

    whole, rest = divmod(steps, unroll)
    groups = _sharing_an_array(step.outputs) if whole > 1 else [[v] for v in step.outputs]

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
        return states, [jnp.stack([jnp.stack(columns[v]) for v in group]) for group in groups]

    parts = [(unroll, np.arange(whole) * unroll), (rest, np.array([steps - rest]))]
    carry, pieces = states + _zeros(step.sums), []
    for size, starts in parts[: 1 + bool(rest)][::order]:
        iteration = functools.partial(block, size)
        carry, stacked = lax.scan(iteration, carry, starts.astype(np.uint32), reverse=reverse)
        found = {v: y[:, n] for g, y in zip(groups, stacked, strict=True) for n, v in enumerate(g)}
        pieces.append([lax.collapse(found[value], 0, 2) for value in step.outputs])
    final, sums = cut(carry, len(states))
    return [*final, *map(jnp.concatenate, zip(*pieces[::order], strict=True)), *sums]


def _sharing_an_array(outputs: Sequence[Value]) -> list[list[Value]]:
    """Each array that a loop fills costs a kernel in each iteration, so small outputs share one."""
    alike: dict[Any, list[Value]] = defaultdict(list)
    for value in dict.fromkeys(outputs):
        size = math.prod(value.shape)
        alike[value.kind if isinstance(size, int) and size <= _SMALL else value].append(value)
    return list(alike.values())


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
            operands = {_form(v.kind): (v.shape, w.shape) for v, w in padded.items() if w in live}
            arrays = _stored([*(known[value] for value in live), *waiting], operands)
            own, others = cut(arrays, len(live))
            known |= paired(live, own)
            for value, whole in reversed(corners.items()):
                known[value] = _corner(known[whole], value.shape)
            fresh, waiting, stored = [], [], stored + others
        next_states, early, late = (
            evaluate([], known, values) for values in (step.next_states, self.early, self.late)
        )
        return next_states, early, stored, late


def _stored(arrays: list[Any], operands: Mapping[Any, tuple[_Shape, _Shape]]) -> list[Any]:
    """`arrays` behind a barrier. Those with the form of an operand are padded as it is.

    One of XLA's kernels writes several arrays only if they have one shape.
    """

    def padded(x: Any, shape: _Shape, whole: _Shape) -> Any:
        return jnp.pad(x.reshape(shape), [(0, b - a) for a, b in zip(shape, whole, strict=True)])

    pairs = [(x, operands.get(_form(jax.typeof(x)))) for x in arrays]
    stored = lax.optimization_barrier([padded(x, *like) if like else x for x, like in pairs])
    return [
        _corner(y, like[0]).reshape(x.shape) if like else y
        for y, (x, like) in zip(stored, pairs, strict=True)
    ]


def _form(kind: Any) -> Any:
    """Without axes of one, which a wired cell's delays have."""
    axes = zip(kind.shape, kind.sharding.spec, strict=True)
    return jnp.issubdtype(kind.dtype, jnp.number), *(axis for axis in axes if axis != (1, None))


def _corner(x: Any, shape: _Shape) -> Any:
    return lax.slice(x, [0] * len(shape), shape)


def _pads_ends(operation: Operation) -> bool:
    widths = operation.options["padding_config"] if operation.name == "pad" else ()
    return bool(widths) and all(low == inner == 0 <= high for low, high, inner in widths)
