"""Says where a CPU is better served by JAX's own derivative of a plain `lax.scan`.

Ours remakes cheap values in the backward loop, which pays in machine code and costs in XLA. There
it gains only by making each weight's gradient one product.
"""

import jax

from nerv_jax.compiler import choice
from nerv_jax.compiler.derivatives import Derivative
from nerv_jax.compiler.opening import flattened
from nerv_jax.compiler.rules.table import refusal
from nerv_jax.compiler.safety import LAYOUT, is_cheap
from nerv_jax.compiler.step import Step
from nerv_jax.compiler.tuning import Tuning

# One product gains if the weights take this many times the bytes that a step computes.
_LARGE_WEIGHTS, _SHARE_IF_LARGE, _SHARE_IF_SMALL = 1 << 18, 0.5, 4


def is_better_plain(derivative: Derivative, steps: int, tuning: Tuning) -> bool:
    if jax.default_backend() != "cpu" or tuning.loop == "native" or tuning.shapes_portable_loop:
        return False
    loops = derivative.forward, derivative.tangent
    if tuning.expects_native_loop() and not all(_is_refused(s, steps, tuning) for s in loops):
        return False
    return not _has_heavy_weights(flattened(derivative.forward))


def _is_refused(step: Step, steps: int, tuning: Tuning) -> bool:
    # Most steps need no plan to tell, and a plan takes time.
    is_usual = all(
        (is_cheap(operation) or operation.name == "dot_general") and not refusal(operation)
        for operation in flattened(step).operations
    )
    return not is_usual and isinstance(choice.native_plan(step, steps, tuning), str)


def _has_heavy_weights(step: Step) -> bool:
    inside = [op for op in step.operations if not step.varying.isdisjoint(op.inputs)]
    factors = {value for op in inside if op.name == "dot_general" for value in op.inputs}
    weights = sum(value.bytes for value in factors - step.varying)
    computed = sum(value.bytes for op in inside if op.name not in LAYOUT for value in op.outputs)
    return weights > computed * (_SHARE_IF_LARGE if weights >= _LARGE_WEIGHTS else _SHARE_IF_SMALL)
