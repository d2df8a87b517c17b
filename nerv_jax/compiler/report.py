"""Says in words what the compiler does with each loop that is traced."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import jax

from nerv_jax.compiler import choice
from nerv_jax.compiler.placement import Dependence, Dependences, is_heavy, place
from nerv_jax.compiler.safety import LAYOUT
from nerv_jax.compiler.step import Operation, Step, dependants
from nerv_jax.compiler.tuning import Tuning

_name: ContextVar[str] = ContextVar("name", default="")
_obstacle: ContextVar[str | None] = ContextVar("obstacle", default=None)
_lines: ContextVar[dict[str, list[str]] | None] = ContextVar("lines", default=None)


@contextlib.contextmanager
def collecting(obstacle: str | None) -> Iterator[dict[str, list[str]]]:
    """Gives, by name, the lines about the loops that are traced within it.

    An `obstacle` is what rules out the native loop where the program will run.
    """
    lines: dict[str, list[str]] = defaultdict(list)
    with _setting(_lines, lines), _setting(_obstacle, obstacle):
        yield lines


def naming(name: str) -> contextlib.AbstractContextManager[None]:
    """Loops that are traced within it belong to `name`, unless they have an owner already."""
    return _setting(_name, _name.get() or name)


def current_name() -> str | None:
    """None unless a report is being collected."""
    return None if _lines.get() is None else _name.get()


def note_placement(name: str | None, step: Step, steps: int) -> None:
    """What leaves the loop of a step as it was written, what stays, and why."""
    if (lines := _lines.get()) is None or name is None:
        return
    level = Dependences(step, steps)
    groups: dict[str, list[Operation]] = defaultdict(list)
    if step.has_effects:
        groups["stayed, as the step has an effect"] += step.operations
    else:
        placement = place(step, steps, is_heavy)
        groups["hoisted, as it needs only weights"] += placement.once
        groups["hoisted, as it needs no state"] += placement.before
        groups["hoisted, as no later step needs it"] += placement.after
        stateful = dependants(step.operations, step.states)
        for operation in placement.loop.operations:
            if not stateful.isdisjoint(operation.inputs):
                reason = "it needs the state"
            elif level.of(operation.inputs) == Dependence.LOOP:
                reason = "it needs what stayed"
            else:
                reason = level.obstacle(operation) or "it is cheaper there than in memory"
            groups[f"stayed, as {reason}"].append(operation)
    listed = {heading: _listed(operations) for heading, operations in groups.items()}
    lines[name] += [f"{heading}: {text}" for heading, text in listed.items() if text]


def note_back_end(name: str | None, direction: str, step: Step, steps: int, tuning: Tuning) -> None:
    """Which back end the loop gets, and why."""
    if (lines := _lines.get()) is None or name is None:
        return
    lines[name].append(f"{direction} loop: {back_end(step, steps, tuning, _obstacle.get())}")


def back_end(step: Step, steps: int, tuning: Tuning, obstacle: str | None) -> str:
    found = obstacle or choice.native_plan(step, steps, tuning)
    return f"portable, as {found}" if isinstance(found, str) else f"native, {found.summary()}"


def obstacle(devices: int) -> str | None:
    """What rules out the native loop for a program on so many of the default devices."""
    if jax.default_backend() != "cpu":
        return "the device is no CPU"
    return "the batch is divided among devices" if devices > 1 else None


@contextlib.contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _listed(operations: Iterable[Operation]) -> str:
    def label(operation: Operation) -> str:
        if operation.name == "dot_general":
            return "product " + " @ ".join(str(list(value.shape)) for value in operation.inputs)
        inner = operation.options.get("call_jaxpr")  # of a function with a custom derivative
        return str(inner.jaxpr.debug_info.func_name if inner else operation.name)

    counts = Counter(label(op) for op in operations if op.name not in LAYOUT)
    return ", ".join(name if count == 1 else f"{name} ({count})" for name, count in counts.items())
