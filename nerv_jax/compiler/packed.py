"""A kernel for one step, whose constants are worked out and packed once, ahead of all calls."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from nerv_jax.compiler.plan import Plan
from nerv_jax.compiler.rules.table import part_types
from nerv_jax.compiler.step import Step, Value, cut, dependants, evaluate, free_values, paired
from nerv_jax.compiler.xla import Slot
from nerv_jax.native import calls
from nerv_jax.native.kernel import whole
from nerv_jax.native.target import LINE
from nerv_jax.native.terms import Home


class PackedPlan:
    """All that no call changes lies in one array, as each operand adds to the time of a call.

    It holds the packed weights, the other constants, and the kernel's steps and flags.
    """

    def __init__(self, plan: Plan) -> None:
        """`plan` is for one step, and keeps its weights."""
        self.plan, kernel, loop = plan, plan.kernel, plan.placement.loop
        self._arrays = paired(plan.sources, kernel.program.arguments)
        self._changing = [p for p in plan.sources if p.value in (*loop.states, *loop.frames)]
        self._fixed = [part for part in plan.sources if part not in self._changing]
        read = {p: a for p in self._fixed if (a := self._arrays[p]) not in kernel.only_packed}
        sizes = (whole(math.prod(a.shape) * a.dtype.itemsize, LINE) for a in read.values())
        *offsets, self._end = itertools.accumulate(sizes, initial=kernel.packed_bytes)
        self._offsets = paired(read, offsets)

    def prepare(self, constants: Sequence[Any]) -> list[Any]:
        """The one array for the kernel, and then those that XLA's part reads."""
        tables, derived = self._derive(constants)
        known = paired(self._fixed, (np.ascontiguousarray(table) for table in tables))
        joined = calls.aligned([self._end + LINE], np.uint8)
        given = [None, joined, *map(known.get, self.plan.sources)]
        given += [None] * len(self.plan.kernel.program.results)
        calls.bound(self.plan.entry.address, 0, calls.PACK, given)()
        for part, offset in self._offsets.items():
            joined[offset : offset + known[part].nbytes] = np.ravel(known[part]).view(np.uint8)
        joined[self._end :].view(np.int32)[calls.STEPS] = 1
        own, made = paired(self.plan.placement.step.constants, constants), iter(derived)
        return [jax.device_put(joined), *(own[v] if v in own else next(made) for v in self._kept)]

    def run(self, prepared: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        """The results for states and frames. Frames and outputs have a time axis of one step."""
        plan, placement, (joined, *kept) = self.plan, self.plan.placement, prepared
        slots = {part: Slot(False, 0, offset) for part, offset in self._offsets.items()}
        slots |= {part: Slot(False, number) for number, part in enumerate(self._changing, 1)}

        def call(loop: Step, arrays: Sequence[Any]) -> list[Any]:
            given = plan.arguments(paired(loop.arguments, arrays), self._changing)
            own = [Slot(False, 0), *map(slots.get, plan.sources)]
            return plan.call([joined, *given], Slot(False, 0, self._end), own)

        constants = dict.fromkeys(placement.loop.constants) | paired(self._kept, kept)
        rest = dataclasses.replace(
            placement,
            step=dataclasses.replace(placement.step, constants=list(constants)),
            once=[op for op in placement.once if self._weighted.isdisjoint(op.outputs)],
        )
        return rest.run(call, [*constants.values(), *arrays])

    @functools.cached_property
    def needs_no_xla(self) -> bool:
        """Whether the kernel is the whole step, on one thread, and can move its states in place."""
        placement, loop, kernel = self.plan.placement, self.plan.placement.loop, self.plan.kernel
        if placement.before or placement.after or kernel.division.threads > 1:
            return False
        if not set(loop.outputs).issuperset(placement.step.outputs):
            return False
        # Each group of rows starts from the first states, so none may have been written yet.
        finals = (array for array in kernel.program.results if array.home == Home.FINAL)
        if kernel.groups > 1 and not all(array in kernel.program.row_axes for array in finals):
            return False
        return not any(part_types(v.dtype)[1:] for v in (*loop.states, *loop.frames, *loop.results))

    def direct(self, prepared: Sequence[Any]) -> "DirectCall":
        """For a plan that `needs_no_xla`."""
        step, loop = self.plan.placement.step, self.plan.placement.loop
        known = {v: calls.aligned(v.shape, v.dtype) for v in (*step.states, *step.frames)}
        made = {value: calls.aligned(value.shape, value.dtype) for value in loop.outputs}
        states, joined = [known[value] for value in step.states], np.asarray(prepared[0])
        given = {part: joined[offset:] for part, offset in self._offsets.items()}
        given |= {part: known[part.value] for part in self._changing}
        scratch = calls.aligned([self.plan.kernel.scratch_bytes], np.uint8)
        arrays = [scratch, joined, *map(given.get, self.plan.sources), *states, *made.values()]
        run = calls.bound(self.plan.entry.address, 1, 0, arrays)
        frames, outputs = [known[v] for v in step.frames], [made[v] for v in step.outputs]
        return DirectCall(states, frames, outputs, run)

    @functools.cached_property
    def _weighted(self) -> set[Value]:
        """The constants, and what is made from them alone."""
        placement = self.plan.placement
        return dependants(placement.once, placement.step.constants)

    @functools.cached_property
    def _kept(self) -> list[Value]:
        read = free_values([*self.plan.placement.before, *self.plan.placement.after], ())
        return [value for value in read if value in self._weighted]

    @functools.cached_property
    def _derive(self) -> Any:
        """`constants -> (the kernel's fixed arguments, the kept values that are no constants)`."""
        placement, fixed = self.plan.placement, self._fixed

        def derive(constants: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            known = paired(placement.step.constants, constants)
            wanted = [part.value for part in fixed] + [v for v in self._kept if v not in known]
            arrays, derived = cut(evaluate(placement.once, known, wanted), len(fixed))
            return [part.of(x) for part, x in zip(fixed, arrays, strict=True)], derived

        return jax.jit(derive)


@dataclasses.dataclass
class DirectCall:
    """A kernel on NumPy arrays of its own. Fill `frames`, call `run()` and read `outputs`.

    The `states` move on in place.
    """

    states: list[np.ndarray]
    frames: list[np.ndarray]
    outputs: list[np.ndarray]
    run: Callable[[], None]
