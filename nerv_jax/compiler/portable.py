"""The back end that runs anywhere and takes any step: `lax.scan`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from nerv_jax.compiler import products, unrolled
from nerv_jax.compiler.placement import Placement, is_heavy, place
from nerv_jax.compiler.step import Step
from nerv_jax.compiler.tuning import Tuning

# The time steps go by this name in profiles and in compiled programs.
SCOPE = "time_steps"


def plan(step: Step, steps: int, tuning: Tuning) -> Placement:
    """Few and wide products in the loop, and all others as large products outside it."""
    if tuning.wavefront:
        step = products.batch_alike_products(step, steps)
    step = products.merge_summed_products(products.merge_shared_operands(step, steps), steps)
    step = products.fit_products(step, steps, tuning)
    return place(step, steps, is_heavy)


def run(
    step: Step, steps: int, reverse: bool, tuning: Tuning, arrays: Sequence[Any], taken: Any = None
) -> list[Any]:
    """The results of the whole loop, or of its first `taken` frames."""
    unroll = tuning.unroll_for(steps)

    def back_end(inner: Step, given: Sequence[Any]) -> list[Any]:
        with jax.named_scope(SCOPE):
            if unroll > 1 and taken is None:
                return unrolled.run(steps, reverse, unroll, inner, given)
            return as_written(steps, reverse, unroll, inner, given, taken)

    return plan(step, steps, tuning).run(back_end, arrays, taken)


def as_written(
    steps: int, reverse: bool, unroll: int, step: Step, arrays: Sequence[Any], taken: Any = None
) -> list[Any]:
    """The step in a scan, with nothing moved. Frames from `taken` on give zeros."""
    constants, states, frames = step.by_argument(arrays)

    def advance(carry: tuple[list[Any], list[Any]], frame: list[Any]) -> Any:
        following, outputs, terms = step.by_result(step(*constants, *carry[0], *frame))
        return (following, list(map(jnp.add, carry[1], terms))), outputs

    def stand(carry: Any, _: Any) -> Any:
        return carry, [ad.zeros_like_aval(value.kind) for value in step.outputs]

    def if_taken(carry: Any, frame: list[Any]) -> Any:
        return lax.cond(frame[0], advance, stand, carry, frame[1])

    body: Any = advance
    if taken is not None:
        body, frames = if_taken, [jnp.arange(steps) < taken, frames]
    first = states, [ad.zeros_like_aval(value.kind) for value in step.sums]
    (final, sums), outputs = lax.scan(body, first, frames, steps, reverse, unroll)
    return [*final, *outputs, *sums]
