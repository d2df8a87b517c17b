"""One frame of a network as a native kernel, if it can be one."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nerv_jax.compiler.choice import usable_target
from nerv_jax.compiler.packed import PackedStep
from nerv_jax.compiler.quantising import is_fixed_transform
from nerv_jax.compiler.step import Builder, Step, Value, cut
from nerv_jax.native import pool
from nerv_jax.native.program import Unsupported

# `(params, states, frames) -> (next_states, outputs)`, each but the first a list of arrays.
StepFunction = Callable[[Any, Sequence[Any], Sequence[Any]], tuple[Sequence[Any], Sequence[Any]]]
_MOST_DEFAULT_THREADS = 8  # a frame is too little work for more


class Recipe(NamedTuple):
    """All that a kernel depends on besides its step, so that new weights compile nothing.

    Attributes:
        exact: the parameters that stay float32 under any `precision`.
        obstacle: what rules a kernel out, whatever the step.
    """

    kinds: tuple[tuple[str, Any], ...]
    precision: str
    exact: frozenset[str]
    threads: int | None
    obstacle: str | None

    @classmethod
    def of(cls, params: Mapping[str, Any], precision: str, threads: int | None) -> "Recipe":
        kinds = tuple((id, jax.ShapeDtypeStruct(x.shape, x.dtype)) for id, x in params.items())
        devices = {device for x in params.values() for device in x.devices()}
        is_local = jax.default_backend() == "cpu" and all(d.platform == "cpu" for d in devices)
        obstacle = None if is_local and len(devices) <= 1 else "its weights are not on one CPU"
        is_narrow = precision != "float32"
        exact = (id for id, x in params.items() if is_narrow and is_fixed_transform(np.asarray(x)))
        return cls(kinds, precision, frozenset(exact), threads, obstacle)


def kernel_for(
    function: StepFunction, recipe: Recipe, states: Sequence[Any], frames: Sequence[Any]
) -> PackedStep | str:
    """The kernel, whose constants are the recipe's parameters in order; or why there is none."""
    if recipe.obstacle:
        return recipe.obstacle
    step, learnt = step_of(function, recipe, states, frames)
    try:
        target = usable_target()
        threads = recipe.threads or min(pool.usable_cores(target.threads), _MOST_DEFAULT_THREADS)
        target = dataclasses.replace(target, threads=threads)
        return PackedStep(step, target, recipe.precision, learnt)
    except Unsupported as reason:
        return str(reason)


def step_of(
    function: StepFunction, recipe: Recipe, states: Sequence[Any], frames: Sequence[Any]
) -> tuple[Step, list[Value]]:
    """The traced step, and those of its constants whose products may have fewer bits."""
    ids, kinds = [id for id, _ in recipe.kinds], [kind for _, kind in recipe.kinds]
    closed = jax.make_jaxpr(lambda own, *rest: function(dict(zip(ids, own, strict=True)), *rest))(
        kinds, list(states), list(frames)
    )
    values, builder = list(map(Value, closed.in_avals)), Builder()
    results = builder.inline(closed.jaxpr, values, closed.consts)
    step = Step(builder.operations, *cut(values, len(ids), len(states)), *cut(results, len(states)))
    return step, [value for id, value in zip(ids, values, strict=False) if id not in recipe.exact]
