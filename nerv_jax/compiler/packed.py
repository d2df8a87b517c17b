"""A whole step as one kernel that NumPy calls, on weights that are worked out and packed once."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from nerv_jax.compiler.cached import CachedJit
from nerv_jax.compiler.opening import flattened
from nerv_jax.compiler.quantising import narrowed
from nerv_jax.compiler.rules.table import part_types
from nerv_jax.compiler.spelling import spelt_out
from nerv_jax.compiler.step import Step, Value, evaluate, free_values, needed, paired
from nerv_jax.compiler.translation import translated
from nerv_jax.native import calls, machine, pool
from nerv_jax.native.passes import planned, sharing
from nerv_jax.native.program import Unsupported
from nerv_jax.native.target import Target
from nerv_jax.native.terms import Home

_USUAL_STEPS = 256  # a kernel is planned for so many, and takes any number
_MOST_STEPS, _BUFFER_BYTES = 1024, 1 << 20  # of one call


class PackedStep:
    """The kernel, whatever the weights' values. Its `program` is as it was before the passes.

    Args:
        learnt: the constants whose products may have the `precision`.

    Raises:
        Unsupported: if the kernel cannot hold all of the step.
    """

    def __init__(
        self, step: Step, target: Target, precision: str, learnt: Collection[Value]
    ) -> None:
        if step.has_effects:
            raise Unsupported("the step has an effect")
        for value in (*step.states, *step.frames, *step.results):
            if part_types(value.dtype) != [value.dtype] or value.dtype.itemsize == 2:
                raise Unsupported(f"it takes or gives {value.dtype} values")
        step = flattened(step)
        if any(v.dtype == np.int8 for operation in step.operations for v in operation.inputs):
            # Bytes that are not of our making may hold -128, which AVX2's products would get wrong.
            target = dataclasses.replace(target, byte_products="")
        step = narrowed(step, learnt, precision, target.byte_products == "vnni")
        self._whole = step = flattened(spelt_out(step))
        # All that the constants alone give is made ahead, but for broadcasts, which are free.
        ahead = (op for op in step.operations if op.name != "broadcast_in_dim")
        known = {value for op in ahead for value in op.outputs if value not in step.varying}
        inside = needed(step.operations, step.results, known)
        fixed = [v for v in free_values(inside, step.results) if v not in step.varying]
        self.step = Step(inside, fixed, step.states, step.frames, step.next_states, step.outputs)
        self.program, self.sources = translated(self.step, _USUAL_STEPS)
        self.kernel = planned(self.program, target, keeps_weights=True)
        self._fixed = [part for part in self.sources if part.value not in step.varying]
        self._made = [part for part in self._fixed if part.value in step.makers]
        self._derive = CachedJit(self._derived)

    @functools.cached_property
    def entry(self) -> machine.Entry:
        return machine.loaded(self.kernel)

    def fixed_arguments(self, constants: Sequence[Any]) -> list[np.ndarray | None]:
        """The kernel's arguments, with None for the states and the frames."""
        given = paired(self._whole.constants, constants)
        given |= {p.value: p.value.literal for p in self._fixed if p.value.literal is not None}
        with jax.core.eval_context():  # they are kept, and may be asked for in a trace
            known = paired(self._made, self._derive(constants) if self._made else ())
            known |= {part: part.of(given[part.value]) for part in self._fixed if part not in known}
        return [
            np.asarray(known[p], p.dtype, order="C") if p in known else None for p in self.sources
        ]

    def packed(self, constants: Sequence[Any]) -> "PackedWeights":
        arrays, program = self.fixed_arguments(constants), self.kernel.program
        packed = calls.for_weights(self.kernel.packed_bytes)
        given = [None, packed, *arrays, *[None] * len(program.results)]
        calls.Call(self.entry.address, given, calls.PACK).run(0)
        pairs = zip(program.arguments, arrays, strict=True)
        return PackedWeights(
            self, packed, [None if a in self.kernel.only_packed else x for a, x in pairs]
        )

    def _derived(self, constants: Sequence[Any]) -> list[Any]:
        given = paired(self._whole.constants, constants)
        wanted = [part.value for part in self._made]
        arrays = evaluate(needed(self._whole.operations, wanted), given, wanted)
        return [part.of(x) for part, x in zip(self._made, arrays, strict=True)]


class PackedWeights:
    """What all calls on one set of weights share. `arguments` has those that are not packed."""

    def __init__(
        self, step: PackedStep, packed: np.ndarray, arguments: Sequence[np.ndarray | None]
    ) -> None:
        self.step, self.packed, self.arguments = step, packed, arguments
        helpers = step.kernel.division.threads - 1
        self.pace = None
        if helpers:
            least = sharing.least_shared_steps(step.kernel, pool.WAKING_CYCLES)
            self.pace = pool.Pace(helpers, least)

    @property
    def bytes(self) -> int:
        return sum(x.nbytes for x in (self.packed, *self.arguments) if x is not None)


class Runner:
    """One caller's arrays. Fill the first steps of `frames`, `run` them, and read `outputs`.

    The `states` move on in place. At most `capacity` steps fit.
    """

    def __init__(self, weights: PackedWeights, most_steps: int = _MOST_STEPS) -> None:
        step, kernel = weights.step.step, weights.step.kernel
        size = sum(value.bytes for value in (*step.frames, *step.outputs))
        wanted = max(_BUFFER_BYTES // max(1, size), kernel.division.block_steps)
        self.capacity = min(most_steps, wanted)
        self.states = [calls.aligned(value.shape, value.dtype) for value in step.states]
        self.frames, self.outputs = (
            [calls.aligned((self.capacity, *value.shape), value.dtype) for value in values]
            for values in (step.frames, step.outputs)
        )
        own = paired([*step.states, *step.frames], self.states + self.frames)
        sources = zip(weights.step.sources, weights.arguments, strict=True)
        arguments = [own.get(part.value, fixed) for part, fixed in sources]
        # Each group of rows starts from a state that they all share, so none may write it early.
        finals = (array for array in kernel.program.results if array.home == Home.FINAL)
        ends = [
            x if kernel.groups == 1 or array in kernel.program.row_axes else np.empty_like(x)
            for array, x in zip(finals, self.states, strict=True)
        ]
        self._late = [(x, end) for x, end in zip(self.states, ends, strict=True) if end is not x]
        scratch = np.empty(kernel.scratch_bytes, np.uint8)
        arrays = [scratch, weights.packed, *arguments, *ends, *self.outputs]
        self._call, self._pace = calls.Call(weights.step.entry.address, arrays), weights.pace

    def run(self, steps: int) -> None:
        """Without the GIL."""
        assert 0 < steps <= self.capacity
        if self._pace:
            self._pace.run(self._call, steps)
        else:
            self._call.run(steps)
        for state, end in self._late:
            state[...] = end
