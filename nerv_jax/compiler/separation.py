"""Takes a step apart, so that one operation does not cost the whole loop."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from nerv_jax.compiler.placement import Dependences
from nerv_jax.compiler.products import sides
from nerv_jax.compiler.safety import REDUCTIONS, is_differentiable
from nerv_jax.compiler.step import (
    Builder,
    Operation,
    Step,
    Value,
    cut,
    dependants,
    free_values,
    needed,
    paired,
)

Run = Callable[[list[Any]], list[Any]]


@dataclass(frozen=True)
class Separation:
    """`whole` as two loops: the outputs of `first` are further frames of `rest`."""

    whole: Step
    first: Step
    rest: Step

    def run(self, first: Run, rest: Run, arrays: Sequence[Any]) -> list[Any]:
        known = paired(self.whole.arguments, arrays)
        early = first([known[v] for v in self.first.arguments])
        finals, outputs = cut(early, len(self.first.states))
        known |= paired(self.first.outputs, outputs)
        late, others = cut(rest([known[v] for v in self.rest.arguments]), len(self.rest.states))
        ends = paired([*self.first.states, *self.rest.states], finals + late)
        return [*map(ends.get, self.whole.states), *others]


def keys_ahead(step: Step, refused: Collection[Operation]) -> Separation | None:
    """With the keys and counters that need no other state in a loop of their own, together with
    the `refused` operations that need only them. None if there are no such operations."""
    late = step.reached(filter(is_differentiable, step.states))
    chosen = [op for op in step.operations if op in refused and late.isdisjoint(op.inputs)]
    if not chosen or late.isdisjoint(step.states):
        return None
    return _apart(step, late, [value for operation in chosen for value in operation.outputs])


def totals_behind(step: Step, steps: int, refused: Collection[Operation]) -> Separation | None:
    """With the states that need `refused` operations, such as a running likelihood, in a second
    loop, for which those need only frames. None if they need those states themselves."""
    chosen = [op for op in needed(step.operations, step.next_states) if op in refused]
    late = step.reached(value for operation in chosen for value in operation.outputs)
    chosen = [op for op in chosen if late.isdisjoint(op.inputs)]
    if not chosen or late.issuperset(step.states):
        return None
    apart = _apart(step, late, [v for op in chosen for v in op.inputs if v in step.varying])
    fits = Dependences(step, steps).can_stack(apart.first.outputs)
    return apart if fits and not any(map(refused.__contains__, apart.first.operations)) else None


def _apart(step: Step, late: Collection[Value], made: list[Value]) -> Separation:
    """The first loop has the states that are not `late`, and makes `made`."""
    following = paired(step.states, step.next_states)
    early = [state for state in step.states if state not in late]
    operations = needed(step.operations, [*made, *map(following.__getitem__, early)])
    given = dependants(operations, [*early, *made]) | set(made)
    states = [state for state in step.states if state in late]
    results = [*map(following.__getitem__, states), *step.outputs, *step.sums]
    remaining = needed(step.operations, results, given)
    passed = [value for value in free_values(remaining, results) if value in given]
    first = Step(
        operations, step.constants, early, step.frames, [following[s] for s in early], passed
    )
    # A state that becomes a frame keeps its `Value`, whose array `run` replaces.
    groups = cut(results, len(states), len(step.outputs))
    rest = Step(remaining, step.constants, states, [*step.frames, *passed], *groups)
    return Separation(step, first, rest.pruned([True] * len(results))[0])


def apart_from_rows(step: Step) -> tuple[Step, set[Operation]]:
    """The step with each reduction over the first axis cut from that over others, and the
    operations that sum over the first axis for the outputs alone."""

    def rule(builder: Builder, operation: Operation) -> list[Value] | None:
        axes = operation.options["axes"] if operation.name in REDUCTIONS else ()
        if 0 not in axes or len(axes) == 1 or operation.outputs not in free:
            return None
        bind, options = operation.equation.primitive.bind, operation.options

        def in_turn(x: Any) -> Any:
            within = bind(x, **options | {"axes": tuple(axis for axis in axes if axis)})
            return bind(within, **options | {"axes": (0,)})

        return builder.emit(in_turn, *operation.inputs)

    free = {operation.outputs for operation in _for_outputs(step)}
    step = step.rewritten(rule)
    return step, set(filter(_sums_first_axis, _for_outputs(step)))


def _for_outputs(step: Step) -> set[Operation]:
    return set(needed(step.operations, step.outputs)) - set(
        needed(step.operations, step.next_states)
    )


def _sums_first_axis(operation: Operation) -> bool:
    if operation.name == "dot_general":
        return all(0 in side.summed for side in sides(operation))
    return operation.name in REDUCTIONS and 0 in operation.options["axes"]
