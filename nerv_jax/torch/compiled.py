"""A tape as loops on tensors: one forward, and one backward for each set of errors."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np

from nerv_jax.compiler.derivatives import Derivative, differentiated, transposed
from nerv_jax.compiler.products import fold_turned_weights, split_joined_operands
from nerv_jax.compiler.step import Builder, Step, Value, cut, paired
from nerv_jax.torch.loops import Loop, loop_of, zeros
from nerv_jax.torch.replay import replay
from nerv_jax.torch.tape import Name, Tape, jax_type

# From what was saved, the errors and the number of steps to the gradients that are not zero.
_Backward = Callable[[Sequence[Any], Sequence[Any], int], dict[Value, Any]]


class Compiled:
    """Its arguments are the values of `names`, and its results those that move and the outputs.

    Attributes:
        moves: for each carried value. One that does not is a constant, and is not kept each step.
    """

    def __init__(self, tape: Tape) -> None:
        self.moves = [old != new for old, new in paired(tape.carried, tape.next_carried).items()]
        states = list(compress(tape.carried, self.moves))
        fixed = [*tape.numbers, *tape.captured, *(x for x in tape.carried if x not in states)]
        self.names = [*fixed, *states, *tape.frames, *tape.noise]
        is_result = self.moves + [True] * len(tape.outputs)
        results = list(compress(tape.next_carried + tape.outputs, is_result))
        self.differentiable = list(compress(tape.differentiable, is_result))
        self._wanted = [name in tape.kinds and tape.kinds[name][2] for name in self.names]
        self.has_gradients = any(self._wanted)
        with jax.enable_x64():
            step = _traced(tape, self.names, results, len(fixed), len(states))
            self._step = split_joined_operands(fold_turned_weights(step), 1)
        self._backward = functools.cache(self._backward_for)

    @functools.cached_property
    def evaluate(self) -> Loop:
        return loop_of(self._step, reverse=False)

    def forward(self, tensors: Sequence[Any], steps: int) -> tuple[list[Any], list[Any]]:
        """The results, and what `backward` needs. That shares no memory with the caller's."""
        results, kept = cut(self._keeping(tensors, steps), len(self._step.results))
        return results, [*(x.clone() for x in compress(tensors, self._is_saved)), *kept]

    def backward(
        self, saved: Sequence[Any], errors: Sequence[Any], steps: int, is_needed: Sequence[bool]
    ) -> list[Any]:
        """A gradient for each argument that `is_needed`. An error of None takes no part, since
        0 * inf would make NaN."""
        errors, step = list(compress(errors, self._derivative.moved)), self._step
        found = self._backward(tuple(error is not None for error in errors))(saved, errors, steps)
        for value in compress(step.arguments, is_needed):
            if value not in found:
                found[value] = zeros(value, steps) if value in step.frames else zeros(value)
        return [found[v] if mark else None for v, mark in paired(step.arguments, is_needed).items()]

    @functools.cached_property
    def _derivative(self) -> Derivative:
        with jax.enable_x64():
            return differentiated(self._step, self._wanted)

    @functools.cached_property
    def _keeping(self) -> Loop:
        return loop_of(self._derivative.forward, reverse=False)

    @functools.cached_property
    def _is_saved(self) -> list[bool]:
        """For each argument. A state that is needed is among the kept values instead."""
        step, tangent = self._step, self._derivative.tangent
        read = tangent.pruned([True] * len(tangent.results))[0].arguments
        return [value in read and value not in step.states for value in step.arguments]

    def _backward_for(self, has_error: tuple[bool, ...]) -> _Backward:
        arguments, derivative = self._step.arguments, self._derivative
        kept = derivative.forward.outputs[len(self._step.outputs) :]
        changes = (
            value for value in derivative.tangent.arguments if value not in (*arguments, *kept)
        )
        changed = paired(changes, compress(arguments, derivative.perturbed))
        tangent, _, live = derivative.tangent.pruned(has_error)
        if not tangent.results:
            return lambda *_: {}
        with jax.enable_x64():
            step, marks = transposed(tangent, [value in changed for value in tangent.arguments])
        loop, found = loop_of(step, reverse=True), list(compress(tangent.arguments, marks))
        order = (*tangent.states, *tangent.frames, *tangent.constants)
        of_results = [changed[value] for value in order if value in found]
        of_errors = [*step.states, *step.frames[len(step.frames) - len(tangent.outputs) :]]
        of_saved = [*compress(arguments, self._is_saved), *kept]

        def run(saved: Sequence[Any], errors: Sequence[Any], steps: int) -> dict[Value, Any]:
            known = paired(of_saved, saved)
            for value, error in zip(of_errors, compress(errors, live), strict=True):
                known[value] = zeros(value) if error is None else error
            return paired(of_results, loop([known[value] for value in step.arguments], steps))

        return run


def _traced(
    tape: Tape, names: Sequence[Name], results: Sequence[Name], constants: int, states: int
) -> Step:
    """From `names` to `results`. The counts say how the arguments begin."""

    def step(*arrays: Any) -> list[Any]:
        known = replay(tape, tape.entries, paired(names, arrays))
        return [known[name] for name in results]

    kinds = dict.fromkeys(tape.numbers, ((), np.float64))
    kinds |= {name: (shape, jax_type(dtype)) for name, (shape, dtype, _) in tape.kinds.items()}
    kinds |= {name: (shape, jax_type(dtype)) for name, (_, shape, dtype) in tape.noise.items()}
    given, builder = [Value(jax.typeof(jax.ShapeDtypeStruct(*kinds[n]))) for n in names], Builder()
    found = builder.emit(step, *given)
    return Step(builder.operations, *cut(given, constants, states), *cut(found, states))
