"""Divides a loop between XLA and a native kernel, and calls that kernel on JAX arrays."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.compiler import portable, xla
from nerv_jax.compiler.opening import flattened
from nerv_jax.compiler.placement import Placement, place, steps_taken
from nerv_jax.compiler.rules.table import Refusal, refusal
from nerv_jax.compiler.separation import Separation, apart_from_rows, keys_ahead, totals_behind
from nerv_jax.compiler.spelling import can_spell, spelt_out
from nerv_jax.compiler.step import Operation, Step, paired
from nerv_jax.compiler.translation import Part, results_of, translated
from nerv_jax.native import calls, machine
from nerv_jax.native.kernel import Kernel
from nerv_jax.native.passes import planned, sharing
from nerv_jax.native.program import Unsupported
from nerv_jax.native.target import Target
from nerv_jax.native.terms import Home

_LARGE_CYCLES = 300_000  # of a loop for which it pays to look twice for its rows


@dataclass(frozen=True)
class Plan:
    """XLA does what `placement` has taken out of the loop, and `kernel` the rest.

    Attributes:
        sources: what each of the kernel's arguments is.
    """

    placement: Placement
    sources: list[Part]
    kernel: Kernel

    def run(self, arrays: Sequence[Any], reverse: bool, matters: Any = None) -> list[Any]:
        """The results of the whole loop, or of the steps that `matters` needs and then zeros."""
        call = functools.partial(self._call, reverse, matters)
        return self.placement.run(call, arrays, steps_taken(matters))

    def summary(self) -> str:
        return self.kernel.summary()

    def arguments(self, arrays: Sequence[Any]) -> list[Any]:
        """The kernel's, from those of the loop's step."""
        known = paired(self.placement.loop.arguments, arrays)
        return [part.of(known.get(part.value, part.value.literal)) for part in self.sources]

    def _call(self, reverse: bool, matters: Any, step: Step, arrays: Sequence[Any]) -> list[Any]:
        kernel, steps, results = self.kernel, self.placement.steps, self.kernel.program.results
        sizes = tuple(
            math.prod(a.shape) * a.dtype.itemsize if a.home == Home.OUTPUT else 0 for a in results
        )
        name = xla.registered(machine.Source.of(kernel), len(self.sources), sizes)
        kinds = [
            jax.ShapeDtypeStruct((n,), np.uint8)
            for n in (kernel.scratch_bytes, kernel.packed_bytes)
        ]
        kinds += [jax.ShapeDtypeStruct(kernel.shape_of(a, steps), a.dtype) for a in results]
        marks = np.ones(steps, bool) if matters is None or not matters.size else matters
        flags = calls.PACK | calls.REVERSE * reverse
        course = np.array([steps, flags, marks.size // steps], np.int32)
        _, _, *found = jax.ffi.ffi_call(name, kinds)(course, marks, *self.arguments(arrays))
        summed = [
            functools.reduce(jnp.add, x) if kernel.is_for_each_team(array) else x
            for array, x in zip(results, found, strict=True)
        ]
        return results_of(step, summed)


@dataclass(frozen=True)
class TwoLoops:
    """The plans of a step's two parts. Without a `first`, that part is portable."""

    parts: Separation
    steps: int
    first: "Plan | TwoLoops | None"
    rest: "Plan | TwoLoops"

    def run(self, arrays: Sequence[Any], reverse: bool, matters: Any = None) -> list[Any]:
        def first(given: Sequence[Any]) -> list[Any]:
            if self.first:
                return self.first.run(given, reverse, matters)
            taken = steps_taken(matters)
            return portable.as_written(self.steps, reverse, 1, self.parts.first, given, taken)

        rest = functools.partial(self.rest.run, reverse=reverse, matters=matters)
        return self.parts.run(first, rest, arrays)

    def summary(self) -> str:
        if self.first:
            return f"{self.first.summary()}, and then a loop for its totals"
        return f"{self.rest.summary()}, after a portable loop for its keys and counters"


def plan(step: Step, steps: int, target: Target) -> Plan | TwoLoops:
    """Raises `Unsupported` if the step cannot run natively."""
    step = flattened(step)
    try:
        return _with_rows(step, steps, target)
    except Unsupported as reason:
        if isinstance(reason, Refusal) and can_spell(reason.operation):
            return plan(spelt_out(step), steps, target)
        refused = _refused(step) | ({reason.operation} if isinstance(reason, Refusal) else set())
        first = None
        if (apart := keys_ahead(step, refused)) is None:
            if (apart := totals_behind(step, steps, refused)) is None:
                raise
            first = plan(apart.first, steps, target)
    return TwoLoops(apart, steps, first, plan(apart.rest, steps, target))


def _with_rows(step: Step, steps: int, target: Target) -> Plan:
    """What mixes the rows would keep threads from sharing them, so it leaves the loop if it can."""
    found = _planned(step, steps, target, ())
    kernel = found.kernel
    if kernel.program.rows > 1 or steps * sharing.step_cycles(kernel) < _LARGE_CYCLES or steps == 1:
        return found
    step, mixing = apart_from_rows(step)
    try:
        other = _planned(step, steps, target, mixing) if mixing else found
    except Unsupported:
        return found
    return other if other.kernel.program.rows > 1 else found


def _planned(step: Step, steps: int, target: Target, leaving: Collection[Operation]) -> Plan:
    leaving = {*leaving, *_refused(step)}
    while True:
        placement = place(step, steps, leaving.__contains__)
        try:
            program, sources = translated(placement.loop, steps)
        except Refusal as refused:
            if refused.operation in leaving:
                raise
            leaving.add(refused.operation)
        else:
            return Plan(placement, sources, planned(program, target))


def _refused(step: Step) -> set[Operation]:
    return set(filter(refusal, step.operations))
