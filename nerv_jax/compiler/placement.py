"""Decides where each operation of a step runs: once, for all steps together, or in the loop."""

import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nerv_jax.compiler.safety import is_cheap, is_differentiable, obstacle
from nerv_jax.compiler.step import (
    Operation,
    Step,
    Value,
    dependants,
    evaluate,
    free_values,
    needed,
    paired,
)

# A value is stacked over time only if that takes at most this many times what the loop's own frames
# and outputs take, or little memory in any case.
_MOST_GROWTH = 8
_LITTLE_BYTES = 1 << 25
# Linear in all their inputs together, so they commute with a sum over time.
_LINEAR = frozenset(
    """add add_any broadcast_in_dim concatenate copy neg pad reduce_sum reshape rev slice split
    squeeze stack sub transpose unstack""".split()  # noqa: SIM905
)

Choice = Callable[[Operation], bool]
BackEnd = Callable[[Step, Sequence[Any]], Sequence[Any]]


class Dependence(enum.IntEnum):
    """What a value needs: nothing that changes, the step's own frame, or the loop."""

    CONSTANT = 0
    FRAME = 1
    LOOP = 2


class Dependences:
    """The dependence of each value of a step, and why an operation may not leave its loop."""

    def __init__(self, step: Step, steps: int) -> None:
        own = sum(value.bytes for value in (*step.frames, *step.outputs))
        self._most_bytes = max(_MOST_GROWTH * own, _LITTLE_BYTES // steps)
        self._known = dict.fromkeys(step.frames, Dependence.FRAME)
        self._known |= dict.fromkeys(step.states, Dependence.LOOP)
        for operation in step.operations:
            level = Dependence.LOOP if self.obstacle(operation) else self.of(operation.inputs)
            self._known |= dict.fromkeys(operation.outputs, level)

    def __getitem__(self, value: Value) -> Dependence:
        return self._known.get(value, Dependence.CONSTANT)

    def of(self, values: Sequence[Value]) -> Dependence:
        return max(map(self.__getitem__, values), default=Dependence.CONSTANT)

    def can_stack(self, values: Sequence[Value]) -> bool:
        return all(value.bytes <= self._most_bytes for value in values if self[value])

    def obstacle(self, operation: Operation) -> str | None:
        too_large = any(value.bytes > self._most_bytes for value in operation.outputs)
        if too_large and self.of(operation.inputs):
            return obstacle(operation) or "its results for all steps would take too much memory"
        return obstacle(operation)


@dataclass(frozen=True)
class Placement:
    """A step taken apart.

    Attributes:
        once: what depends on constants alone.
        before: what runs for all steps at once ahead of the `loop`; `after` follows it.
        contractions: products that give their sum over time as one large product.
        tail: linear operations that run once on sums, each with the inputs that are sums.
    """

    step: Step
    steps: int
    once: list[Operation]
    before: list[Operation]
    loop: Step
    after: list[Operation]
    contractions: list[Operation]
    tail: dict[Operation, list[Value]]

    def run(self, back_end: BackEnd, arrays: Sequence[Any], taken: Any = None) -> list[Any]:
        """The loop's results, with `back_end` for what could not leave it.

        If that stops after `taken` frames and gives zeros for the others, so does the whole.
        """
        step, loop = self.step, self.loop
        constants, states, frames = step.by_argument(arrays)
        fixed = paired(step.constants, constants)
        made = [value for operation in self.once for value in operation.outputs]
        fixed |= paired(made, evaluate(self.once, fixed, made))
        stacked = paired(step.frames, frames)
        stacked |= _for_all_steps(self.before, fixed, stacked)
        given = [fixed[v] for v in loop.constants] + states + [stacked[v] for v in loop.frames]
        final, outputs, sums = loop.by_result(back_end(loop, given) if loop.results else [])
        stacked |= paired(loop.outputs, outputs)
        stacked |= _for_all_steps(self.after, fixed, stacked)
        if taken is not None:
            read = [*step.outputs, *(v for product in self.contractions for v in product.inputs)]
            stacked |= {v: _up_to(taken, stacked[v]) for v in read if v not in loop.outputs}
        totals = paired(loop.sums, sums)
        for product in self.contractions:
            totals[product.outputs[0]] = _contracted(product, *map(stacked.get, product.inputs))
        for operation, summed in self.tail.items():
            known = fixed | {value: totals[value] for value in summed if value in totals}
            totals |= paired(operation.outputs, evaluate([operation], known, operation.outputs))
        return [*final, *map(stacked.get, step.outputs), *map(totals.get, step.sums)]


def steps_taken(matters: Any) -> Any:
    """Up to the last true place of `matters[steps, ...]`, and at least one. None for None."""
    if matters is None:
        return None
    numbers = lax.broadcasted_iota(jnp.int32, matters.shape, 0) + 1
    return jnp.max(jnp.where(matters, numbers, 1), initial=1)


def is_heavy(operation: Operation) -> bool:
    """Whether the operation is better done for all steps at once than in the loop."""
    return operation.name == "dot_general" or not is_cheap(operation)


def place(step: Step, steps: int, leaves: Choice) -> Placement:
    """Take out of the loop what is constant, and what `leaves` chooses if that is safe."""
    level = Dependences(step, steps)
    tail, terms = _linear_tail(step, level)
    contractions = [
        maker
        for maker in map(step.makers.get, terms)
        if maker and maker.name == "dot_general" and leaves(maker)
        if all(level[value] for value in maker.inputs) and level.can_stack(maker.inputs)
    ]
    sums = [value for value in terms if step.makers.get(value) not in contractions]
    stacked = [*step.outputs, *(value for product in contractions for value in product.inputs)]
    after = _trailing(step, level, leaves, stacked, [*step.next_states, *sums])

    # Constants that `after` reads need no stacking, but a constant that is an output does.
    late = [v for v in free_values(after, ()) if level[v]] + stacked
    made_after = {value for operation in after for value in operation.outputs}
    late = [value for value in dict.fromkeys(late) if value not in made_after]
    outside = _computed_ahead(step, level, leaves)
    costly = (v for op in step.operations if is_heavy(op) for v in op.outputs if v not in outside)
    from_loop = dependants(step.operations, costly)
    outputs = [value for value in late if level[value] != Dependence.FRAME or value in from_loop]

    results = [*step.next_states, *outputs, *sums]
    inside = needed(step.operations, results, outside, effects=True)
    read = free_values(inside, results)
    constants = [value for value in read if level[value] == Dependence.CONSTANT]
    frames = [value for value in read if level[value] == Dependence.FRAME]
    loop = Step(inside, constants, step.states, frames, step.next_states, outputs, sums)

    early = [value for value in late if value not in outputs] + read
    early += [v for operation in (*after, *tail) for v in operation.inputs if not level[v]]
    ahead = needed(step.operations, early)
    once = [operation for operation in ahead if not level.of(operation.outputs)]
    before = [operation for operation in ahead if level.of(operation.outputs)]
    return Placement(step, steps, once, before, loop, after, contractions, tail)


def _computed_ahead(step: Step, level: Dependences, leaves: Choice) -> set[Value]:
    """The values that the loop is given. It remakes the cheap ones that lead to them."""
    by_level: dict[Dependence, list[Operation]] = defaultdict(list)
    for operation in step.operations:
        if operation.outputs:
            by_level[level.of(operation.outputs)].append(operation)
    chosen = list(filter(leaves, by_level[Dependence.FRAME]))
    chosen += filter(is_heavy, needed(step.operations, (v for op in chosen for v in op.inputs)))
    factors = {v for op in step.operations if op.name == "dot_general" for v in op.inputs}
    for operation in by_level[Dependence.CONSTANT]:  # a broadcast is free in the loop
        if operation.name != "broadcast_in_dim" or operation.outputs[0] in factors:
            chosen.append(operation)
    return {value for operation in chosen for value in operation.outputs}


def _linear_tail(
    step: Step, level: Dependences
) -> tuple[dict[Operation, list[Value]], list[Value]]:
    """The operations that can follow the sums over time, and the values that are summed then."""
    wanted, tail = dict.fromkeys(step.sums), {}
    for operation in reversed(step.operations):
        if any(v in wanted for v in operation.outputs) and (
            summed := _linear_in(step, operation, level)
        ):
            tail[operation] = summed
            wanted |= dict.fromkeys(summed)
    made = {value for operation in tail for value in operation.outputs}
    return dict(reversed(tail.items())), [value for value in wanted if value not in made]


def _linear_in(step: Step, operation: Operation, level: Dependences) -> list[Value]:
    """The inputs that vary, if the operation is linear in them."""
    varying = [value for value in operation.inputs if level[value]]
    if not all(map(is_differentiable, varying)):
        return []
    fixed = [value for value in operation.inputs if not level[value]]
    if operation.name in ("mul", "dot_general"):
        is_linear = len(varying) == 1
    elif operation.name == "div":
        is_linear = not level[operation.inputs[1]]
    elif operation.name == "select_n":
        is_linear = all(is_zero(step.makers, value) for value in fixed[1:])
    else:
        is_linear = operation.name in _LINEAR and all(
            is_zero(step.makers, value) for value in fixed
        )
    return varying if is_linear else []


def is_zero(makers: Mapping[Value, Operation], value: Value) -> bool:
    """Whether the value is a zero that the step itself spells out."""
    maker = makers.get(value)
    if maker and maker.name in ("broadcast_in_dim", "convert_element_type", "pvary"):
        return is_zero(makers, maker.inputs[0])
    if value.literal is None or isinstance(value.literal, jax.Array) or value.shape:
        return False
    return bool(value.literal == 0)


def _trailing(
    step: Step, level: Dependences, leaves: Choice, stacked: list[Value], staying: list[Value]
) -> list[Operation]:
    """The chosen operations that no later step waits for, and what is made from their results."""
    held, free = set(staying), []
    for operation in reversed(needed(step.operations, stacked + staying, effects=True)):
        is_held = not held.isdisjoint(operation.outputs) or level.obstacle(operation)
        if is_held or not level.can_stack(operation.inputs):
            held.update(operation.inputs)
        elif level.of(operation.outputs) == Dependence.LOOP:
            free.append(operation)
    after: list[Operation] = []
    made: set[Value] = set()
    for operation in reversed(free):
        if leaves(operation) or not made.isdisjoint(operation.inputs):
            after.append(operation)
            made.update(operation.outputs)
    return after


def _for_all_steps(
    operations: list[Operation], fixed: dict[Value, Any], stacked: dict[Value, Any]
) -> dict[Value, Any]:
    made = [value for operation in operations for value in operation.outputs]
    read = [value for value in free_values(operations, ()) if value not in fixed]

    def one_step(*arrays: Any) -> list[Any]:
        return evaluate(operations, fixed | paired(read, arrays), made)

    return paired(made, jax.vmap(one_step)(*map(stacked.get, read))) if made else {}


def _up_to(taken: Any, frames: Any) -> Any:
    is_taken = lax.broadcasted_iota(taken.dtype, frames.shape, 0) < taken
    return jnp.where(is_taken, frames, jnp.zeros_like(frames))


def _contracted(product: Operation, first: Any, second: Any) -> Any:
    """The sum over time of a product whose operands are stacked."""
    options = product.options
    summed, heads = jax.tree.map(functools.partial(int.__add__, 1), options["dimension_numbers"])
    options["dimension_numbers"] = (tuple((0, *axes) for axes in summed), heads)
    if all(axes == (1,) for axes in summed) and not heads[0] and not options["out_sharding"]:
        # XLA's own flattening of two summed axes would transpose the operands.
        first, second = (x.reshape(len(x) * x.shape[1], *x.shape[2:]) for x in (first, second))
        options["dimension_numbers"] = (((0,), (0,)), ((), ()))
    return lax.dot_general_p.bind(first, second, **options)
