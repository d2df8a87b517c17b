"""Chooses a loop's back end."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from nerv_jax.compiler import portable
from nerv_jax.compiler.products import fold_transposes
from nerv_jax.compiler.step import Builder, Operation, Step, Value
from nerv_jax.compiler.tuning import NATIVE_IS_TESTED, Tuning
from nerv_jax.errors import UsageError

if TYPE_CHECKING:
    from nerv_jax.native.plan import Plan


def run(
    step: Step, steps: int, reverse: bool, tuning: Tuning, on_cpu: bool, arrays: Sequence[Any]
) -> list[Any]:
    """The results of a loop that will not be differentiated any more."""
    found = native_plan(step, steps, reverse, tuning) if on_cpu else ""
    if isinstance(found, str):
        return portable.run(values_only(step), steps, reverse, tuning, arrays)
    return found.run(arrays)


def native_plan(step: Step, steps: int, reverse: bool, tuning: Tuning) -> "Plan | str":
    """The plan of the native loop for this processor, or the reason for the portable one."""
    if tuning.loop == "portable":
        return "Tuning(loop='portable') asks for it"
    if step.has_effects:
        return "the step has an effect"
    if tuning.loop is None and not NATIVE_IS_TESTED:
        return "the native loop has been tested only on Linux with x86-64"
    from nerv_jax.native import plan

    try:
        return plan.plan(values_only(step), steps, reverse, forced=tuning.loop == "native")
    except plan.Unsupported as reason:
        if tuning.loop != "native":
            return str(reason)
        raise cannot_be_native(str(reason)) from None


def cannot_be_native(reason: str) -> UsageError:
    return UsageError(
        f"Tuning(loop='native') cannot take this step: {reason}. Leave loop=None, which runs such "
        "a step in the portable loop."
    )


def values_only(step: Step) -> Step:
    """The step with the functions that have custom derivatives opened up."""

    def rule(builder: Builder, operation: Operation) -> list[Value] | None:
        if operation.name not in ("custom_jvp_call", "custom_vjp_call"):
            return None
        inner = operation.options["call_jaxpr"]
        return builder.inline(inner.jaxpr, operation.inputs, inner.consts)

    while any(op.name in ("custom_jvp_call", "custom_vjp_call") for op in step.operations):
        step = step.rewritten(rule)
    return fold_transposes(step)
