"""Chooses a loop's back end."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.compiler import background, portable
from nerv_jax.compiler.plan import Plan, TwoLoops, plan
from nerv_jax.compiler.step import Builder, Step, Value, cut
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import UsageError
from nerv_jax.native import target as targets
from nerv_jax.native.program import Unsupported
from nerv_jax.native.target import Target

_TESTED_SYSTEM = "linux"


def native_plan(step: Step, steps: int, tuning: Tuning) -> Plan | TwoLoops | str:
    """The plan of the native loop for this processor, or the reason for the portable one."""
    if tuning.loop == "portable":
        return "Tuning(loop='portable') asks for it"
    if step.has_effects:
        return "the step has an effect"
    try:
        return plan(step, steps, usable_target())
    except Unsupported as reason:
        if tuning.loop != "native":
            return str(reason)
        raise cannot_be_native(str(reason)) from None


def cannot_be_native(reason: str) -> UsageError:
    return UsageError(
        f"Tuning(loop='native') cannot take this step: {reason}. Leave loop=None, which runs such "
        "a step in the portable loop."
    )


def usable_target() -> Target:
    target = targets.host()
    if target is None:
        raise Unsupported("it needs AVX2 or NEON, under Linux or macOS")
    if target.system != _TESTED_SYSTEM and not _passes_check(target):
        raise Unsupported("the native loop failed its check on this machine")
    return target


@functools.cache
def _passes_check(target: Target) -> bool:
    """Whether a small cell gives the portable loop's numbers, on a system that no test runs on."""
    rng = np.random.default_rng(0)
    arrays = [
        rng.normal(size=shape).astype(np.float32) / 8 for shape in ((40, 40), (9, 40), (400, 9, 40))
    ]
    arguments = [Value(jax.typeof(x)) for x in (*arrays[:2], arrays[2][0])]
    builder = Builder()
    (state,) = builder.emit(lambda w, h, x: jnp.tanh(h @ w + jnp.cbrt(x)), *arguments)
    step = Step(builder.operations, *cut([*arguments, state, state], 1, 1, 1, 1))

    def both(*given: Any) -> Any:
        return plan(step, 400, target).run(given, False), portable.as_written(
            400, False, 1, step, given
        )

    try:
        # In a thread of its own, since this one is in the midst of a trace.
        work = background.started(lambda: jax.device_get(jax.jit(both)(*arrays)))
        native, expected = work.result()
    except Exception:  # whatever went wrong, the portable loop is there
        return False
    return all(np.allclose(a, b, atol=1e-4) for a, b in zip(native, expected, strict=True))
