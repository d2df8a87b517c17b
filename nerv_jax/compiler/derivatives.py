"""A step's derivative and its transpose, as steps. Both come from JAX's own rules.

The step is differentiated as it was written, before any of its loop's work is moved.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from nerv_jax.compiler.keeping import kept_values
from nerv_jax.compiler.placement import is_zero
from nerv_jax.compiler.safety import is_differentiable
from nerv_jax.compiler.step import (
    Builder,
    Step,
    Value,
    dependants,
    evaluate,
    free_values,
    needed,
    paired,
)


@dataclass(frozen=True)
class Derivative:
    """Two loops in place of one: the values, and then the tangents.

    Attributes:
        forward: the step, with what `tangent` needs as further outputs.
        tangent: linear in the tangents. Each group of its arguments is the step's own (the states
            have none; the frames include what `forward` kept), and then their tangents.
        perturbed: which of the step's arguments have tangents; `moved` says so of its results.
    """

    forward: Step
    tangent: Step
    perturbed: list[bool]
    moved: list[bool]


def differentiated(step: Step, perturbed: Sequence[bool]) -> Derivative:
    """The derivative for the `perturbed` arguments, and for the states that they reach."""
    constants, states, frames = step.by_argument(perturbed)
    while True:
        marks = constants + states + frames
        tangents = [Value(value.kind) for value in itertools.compress(step.arguments, marks)]
        builder, results, changes = _linearized(step, marks, tangents)
        linear = dependants(builder.operations, tangents)
        moved = [change in linear for change in changes]
        reached = [was or now for was, now in zip(states, moved, strict=False)]
        if reached == states:
            break
        states = reached
    moved[: len(states)] = states

    groups = step.by_result(list(zip(changes, moved, strict=True)))
    changed = [[change for change, is_moved in group if is_moved] for group in groups]
    targets = list(itertools.chain(*changed))
    primal = [operation for operation in builder.operations if linear.isdisjoint(operation.inputs)]
    rest = [
        operation for operation in builder.operations if not linear.isdisjoint(operation.inputs)
    ]
    rest = needed(rest, targets, effects=True)
    residuals = [value for value in free_values(rest, targets) if value not in linear]
    kept = kept_values(primal, step.states, step.frames, residuals)

    next_states, outputs, sums = step.by_result(results)
    forward = Step(
        needed(primal, results + kept, effects=True),
        step.constants, step.states, step.frames, next_states, outputs + kept, sums,
    )  # fmt: skip
    own = iter(tangents)
    for_constants, for_states, for_frames = (
        list(itertools.islice(own, sum(group))) for group in (constants, states, frames)
    )
    tangent = Step(
        needed(primal, residuals, kept) + rest,
        [*step.constants, *for_constants], for_states, [*step.frames, *kept, *for_frames], *changed,
    )  # fmt: skip
    return Derivative(forward, tangent, marks, moved)


def _linearized(
    step: Step, perturbed: list[bool], tangents: list[Value]
) -> tuple[Builder, list[Value], list[Value | None]]:
    """The operations of one linearisation, its results, and the tangent of each that has one."""
    smooth = list(map(is_differentiable, step.results))

    def both(*arrays: Any) -> Any:
        arguments, changes = arrays[: len(perturbed)], arrays[len(perturbed) :]

        def function(*chosen: Any) -> Any:
            results = step(*filled_in(perturbed, chosen, arguments))
            return list(itertools.compress(results, smooth)), results

        chosen = itertools.compress(arguments, perturbed)
        _, derivative, results = jax.linearize(function, *chosen, has_aux=True)
        return results, derivative(*changes)

    builder = Builder()
    values = builder.emit(both, *step.arguments, *tangents)
    return builder, values[: len(smooth)], filled_in(smooth, values[len(smooth) :])


def transposed(step: Step, linear: Sequence[bool]) -> tuple[Step, list[bool]]:
    """The step that takes errors back through one that is `linear` in its states and more.

    Its constants and its frames are the other ones of `step`, and then the errors of the sums and
    of the outputs. Its results are the errors of the states, the frames and the constants; the
    marks say which of the arguments get one.
    """
    unknown = list(itertools.compress(step.arguments, linear))
    follows = dependants(step.operations, unknown)
    first = [operation for operation in step.operations if follows.isdisjoint(operation.inputs)]
    then = [operation for operation in step.operations if not follows.isdisjoint(operation.inputs)]
    constants, frames = (
        [v for v in group if v not in follows] for group in (step.constants, step.frames)
    )
    shared = free_values(then, step.results)
    shared = [value for value in shared if value not in follows]

    def backward(*arrays: Any) -> Any:
        known = paired(shared, arrays[: len(shared)])

        def function(*given: Any) -> Any:
            return evaluate(then, known | paired(unknown, given), step.results)

        transpose = jax.linear_transpose(function, *(value.kind for value in unknown))
        return transpose(list(arrays[len(shared) :]))

    errors = [Value(value.kind) for value in step.results]
    builder = Builder()
    back = paired(unknown, builder.emit(backward, *shared, *errors))
    of_states, of_outputs, of_sums = step.by_result(errors)
    whole = Step(first + builder.operations, (), (), (), (), ())
    # An error that is zero by construction must stay absent, or 0 * inf would make it NaN.
    back = {v: e for v, e in back.items() if v in step.states or not is_zero(whole.makers, e)}
    results = [
        [back[value] for value in group if value in back]
        for group in (step.states, step.frames, step.constants)
    ]
    operations = needed(whole.operations, itertools.chain(*results), effects=True)
    result = Step(operations, constants + of_sums, of_states, frames + of_outputs, *results)
    return result, [value in back for value in step.arguments]


def filled_in(
    marks: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any] = ()
) -> list[Any]:
    """`chosen` in the marked places, and `others` or None in the rest."""
    items = iter(chosen)
    pairs = itertools.zip_longest(marks, others)
    return [next(items) if mark else other for mark, other in pairs]
