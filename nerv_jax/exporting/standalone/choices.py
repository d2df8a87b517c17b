"""Drops the choices that a stream of one sequence, which never pauses, always makes alike.

A small cell would wait for them at each step. They mask padding, of which there is none; and they
clear a state at the first frame, when it is all zeros anyway.
"""

import math

import jax
import numpy as np

from nerv_jax.compiler.step import (
    Builder,
    Operation,
    Step,
    Value,
    dependants,
    evaluate,
    needed,
    paired,
)

_KEEPING_ZEROS = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "slice", "copy")


def without_idle_choices(step: Step, seen: Value, most_seen: int) -> Step:
    """The state `seen` is 0 only while all states are zeros, and never above `most_seen`."""
    others = dependants(step.operations, (v for v in step.arguments if v is not seen))
    choices = {
        operation: condition
        for operation in step.operations
        if operation.name == "select_n" and operation.inputs[0] not in others
        if math.prod((condition := _unspread(step, operation.inputs[0])).shape) == 1
    }
    conditions = list(dict.fromkeys(choices.values()))
    deciding = needed(step.operations, conditions)
    tabulate = jax.jit(jax.vmap(lambda count: evaluate(deciding, {seen: count}, conditions)))
    tables = paired(conditions, tabulate(np.arange(most_seen + 1, dtype=np.int32)[:, None]))
    zeros = _zeros_at_first(step)
    idle: dict[tuple[Value, ...], int] = {}
    for choice, condition in choices.items():
        table = np.asarray(tables[condition])[1 if zeros.issuperset(choice.outputs) else 0 :]
        if table.min() == table.max() and 0 <= table.min() < len(choice.inputs) - 1:
            idle[choice.outputs] = 1 + int(table.min())

    def rule(_: Builder, operation: Operation) -> list[Value] | None:
        return [operation.inputs[idle[operation.outputs]]] if operation.outputs in idle else None

    return step.rewritten(rule)


def _unspread(step: Step, value: Value) -> Value:
    while (maker := step.makers.get(value)) and maker.name == "broadcast_in_dim":
        value = maker.inputs[0]
    return value


def _zeros_at_first(step: Step) -> set[Value]:
    zeros = set(step.states)
    for operation in step.operations:
        if operation.name in (*_KEEPING_ZEROS, "select_n"):
            given = operation.inputs[operation.name == "select_n" :]
            if all(v in zeros or (v.literal is not None and not np.any(v.literal)) for v in given):
                zeros.update(operation.outputs)
    return zeros
