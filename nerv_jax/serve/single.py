"""One step of a network, called again and again on the same weights."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from nerv_jax.compiler.choice import native_plan
from nerv_jax.compiler.packed import DirectCall, PackedPlan
from nerv_jax.compiler.step import Builder, Step, Value, cut
from nerv_jax.compiler.tuning import Tuning

# `(params, states, frames) -> (next_states, outputs)`, each but the first a list of arrays.
StepFunction = Callable[[Any, Sequence[Any], Sequence[Any]], tuple[Sequence[Any], Sequence[Any]]]


# The parameters, or what a native kernel reads in their place.
Weights = Any


class SingleStep:
    """On a CPU the whole step is one native kernel, if it can be. XLA runs any other.

    Attributes:
        run: `(weights, states, frames) -> (next_states, outputs)`, compiled.
    """

    def __init__(
        self, function: StepFunction, arguments: tuple[Any, Any, Any], *, native: bool
    ) -> None:
        """`arguments` are arrays like those of a call, or their shapes and types."""
        self._function = function
        self._plan = _native_plan(function, arguments) if native else None
        self.run = jax.jit(self._run)

    def prepare(self, params: Any) -> Weights:
        """Work out all that depends on the parameters alone."""
        with jax.ensure_compile_time_eval():  # they are kept, and may be asked for in a trace
            return self._plan.prepare(jax.tree.leaves(params)) if self._plan else params

    @property
    def is_direct(self) -> bool:
        return self._plan is not None and self._plan.needs_no_xla

    def direct(self, weights: Weights) -> DirectCall:
        """For a step that `is_direct`: a caller of the kernel, with buffers of its own."""
        assert self._plan
        return self._plan.direct(weights)

    def _run(self, weights: Weights, states: Sequence[Any], frames: Sequence[Any]) -> Any:
        if self._plan is None:
            return tuple(map(list, self._function(weights, states, frames)))
        arrays = [*states, *(x[None] for x in frames)]
        after, outputs = cut(self._plan.run(weights, arrays), len(states))
        return after, [y[0] for y in outputs]


def may_be_native(params: Any) -> bool:
    """Whether the native loop is wanted here, and the parameters lie where it can read them."""
    devices = {device for x in jax.tree.leaves(params) for device in x.devices()}
    is_local = len(devices) <= 1 and all(device.platform == "cpu" for device in devices)
    return is_local and Tuning().expects_native_loop()


def kinds_of(params: Any) -> tuple[tuple[str, jax.ShapeDtypeStruct], ...]:
    """All that a compiled program depends on, as a key."""
    return tuple((id, jax.ShapeDtypeStruct(x.shape, x.dtype)) for id, x in params.items())


def _native_plan(function: StepFunction, arguments: tuple[Any, Any, Any]) -> PackedPlan | None:
    closed = jax.make_jaxpr(function)(*arguments)
    values, builder = list(map(Value, closed.in_avals)), Builder()
    results = builder.inline(closed.jaxpr, values, closed.consts)
    constants, states = (len(jax.tree.leaves(group)) for group in arguments[:2])
    step = Step(builder.operations, *cut(values, constants, states), *cut(results, states))
    found = native_plan(step, 1, Tuning(), keeps_weights=True)
    return None if isinstance(found, str) else PackedPlan(found)
