"""`lax.scan` through the step compiler."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from nerv_jax.compiler import report
from nerv_jax.compiler.loop import Loop
from nerv_jax.compiler.placement import is_heavy, place
from nerv_jax.compiler.products import split_joined_operands
from nerv_jax.compiler.rules.table import refusal
from nerv_jax.compiler.step import Builder, Operation, Step, Value, cut
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import check_kind

StepFunction = Callable[[Any, Any], tuple[Any, Any]]


def scan(
    f: StepFunction,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool | None = None,
    *,
    tuning: Tuning | None = None,
) -> tuple[Any, Any]:
    """`jax.lax.scan`, compiled for recurrences: the same arguments, results and derivatives.

    `f(carry, x)` returns `(carry, y)` and closes over its weights. On a CPU the whole loop becomes
    machine code; elsewhere, and for a step that the native loop cannot take, the products that
    need no state leave the loop, and each weight's gradient is one product.

    Args:
        unroll: as in `lax.scan`, for the portable loop. By default it is chosen by device.
        tuning: forces a back end, a precision or the plain `lax.scan`.

    >>> weight = jnp.eye(4) / 2
    >>> def step(h, x):
    ...     h = jnp.tanh(h @ weight + x)
    ...     return h, h
    >>> last, hs = scan(step, jnp.zeros((2, 4)), jnp.ones((10, 2, 4)))
    >>> hs.shape
    (10, 2, 4)
    """
    check_kind("tuning", tuning, Tuning | None, "a Tuning")
    tuning = tuning or Tuning()
    if (steps := _length(xs, length)) and unroll is not None:
        whole = unroll is True or (unroll is not False and unroll == 0)
        tuning = dataclasses.replace(tuning, unroll=steps if whole else int(unroll) or 1)
    return _scan(f, init, xs, length, reverse, tuning, None)


def scan_some(
    f: StepFunction, init: Any, xs: Any, matters: Any, reverse: bool, tuning: Tuning
) -> tuple[Any, Any]:
    """`scan` for a step that changes no state, and whose outputs are not used, unless some place
    of `matters[time, batch]` is true. The steps after the last such one may then be left out."""
    stops = tuning.stops_loops_early
    return _scan(f, init, xs, None, reverse, tuning, matters if stops else None)


def _scan(
    f: StepFunction,
    init: Any,
    xs: Any,
    length: int | None,
    reverse: bool,
    tuning: Tuning,
    matters: Any,
) -> tuple[Any, Any]:
    steps = _length(xs, length)
    is_eager = jax.config.values["jax_disable_jit"]
    plain = functools.partial(lax.scan, f, xs=xs, length=length, reverse=reverse)
    with tuning.products() if tuning.precision else contextlib.nullcontext():
        traced = _traced(f, init, xs) if steps and not is_eager else None
    # Without a trace there is nothing to compile, or a mistake that JAX explains best.
    if traced is None or tuning.reference:
        call = functools.partial(plain, traced[1] if traced else init)
        return tuning.compute(call) if tuning.precision else call()
    closed, init, structure = traced
    arrays = [*closed.consts, *jax.tree.leaves(init), *jax.tree.leaves(xs)]
    sizes = len(closed.consts), len(jax.tree.leaves(init)), steps
    run = _Call(closed.jaxpr, *sizes, bool(reverse), tuning, report.current_name())
    # `jit` saves tracing and compiling again, but would hide the step from a report.
    results = _compiled(run, matters, *arrays) if run.name is None else run(matters, *arrays)
    return jax.tree.unflatten(structure, results)


@dataclasses.dataclass(frozen=True)
class _Call:
    """A scan as a function of flat arrays. Equal traces make equal ones, which `jit` caches."""

    jaxpr: Any
    constants: int
    states: int
    steps: int
    reverse: bool
    tuning: Tuning
    name: str | None

    def __call__(self, matters: Any, *arrays: Any) -> list[Any]:
        variables = [*self.jaxpr.constvars, *self.jaxpr.invars]
        arguments, builder = [Value(variable.aval) for variable in variables], Builder()
        results = builder.inline(self.jaxpr, arguments, ())
        step = Step(
            builder.operations,
            *cut(arguments, self.constants, self.states),
            *cut(results, self.states),
        )
        if self.steps == 1:  # so a layer with a state of its own is plain operations in a cycle
            constants, states, frames = step.by_argument(arrays)
            leaves = map(jnp.asarray, step(*constants, *states, *(x[0] for x in frames)))
            final, outputs = cut(list(leaves), self.states)
            return final + [y[None] for y in outputs]
        constants, states, frames = step.by_argument(arrays)
        # A state that never changes is a constant, as are the weights in Flax's `nnx.scan`.
        moves = [new is not old for old, new in zip(step.states, step.next_states, strict=True)]
        fixed = [not mark for mark in moves]
        step = dataclasses.replace(
            step,
            constants=[*step.constants, *compress(step.states, fixed)],
            states=list(compress(step.states, moves)),
            next_states=list(compress(step.next_states, moves)),
        )
        given = [*constants, *compress(states, fixed), *compress(states, moves), *frames]
        found = iter(self._looped(step, matters, given))
        return [next(found) if mark else x for mark, x in zip(moves, states, strict=True)] + [
            *found
        ]

    def _looped(self, step: Step, matters: Any, arrays: Sequence[Any]) -> list[Any]:
        step = split_joined_operands(step, self.steps)
        loop = Loop(step, self.steps, self.reverse, self.tuning, self.name)
        report.note_placement(self.name, step, self.steps)
        if step.has_effects:
            return loop(*arrays)
        placement = place(step, self.steps, functools.partial(self._leaves_at_once, step))
        if not placement.after:  # which would get zeros for the steps left out, and may give NaN
            loop = dataclasses.replace(loop, matters=matters)
        return placement.run(lambda inner, given: loop.over(inner)(*given), arrays)

    def _leaves_at_once(self, step: Step, operation: Operation) -> bool:
        """What leaves now is differentiated for all steps at once: an embedding's gradient is one
        scatter. Products, cheap operations and on a CPU all that the native loop has, wait."""
        if operation.name == "dot_general" or not is_heavy(operation):
            return False
        is_lookup = operation.name in ("gather", "dynamic_slice")
        is_lookup = is_lookup and operation.inputs[0] not in step.varying
        return is_lookup or jax.default_backend() != "cpu" or bool(refusal(operation))


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _compiled(call: _Call, matters: Any, *arrays: Any) -> list[Any]:
    return call(matters, *arrays)


def _length(xs: Any, length: Any) -> int:
    """The number of steps, or 0 unless it is one plain number."""
    shapes = [getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(xs)]
    lengths = [shape[0] if shape else None for shape in shapes] + [length] * (length is not None)
    is_plain = lengths and all(type(n) is int and n == lengths[0] for n in lengths)
    return max(0, lengths[0] or 0) if is_plain else 0


def _traced(f: StepFunction, init: Any, xs: Any) -> tuple[Any, Any, Any] | None:
    """The step's jaxpr, `init` in the type that the step keeps, and the results' structure."""
    frame = jax.tree.map(lambda x: core.mapped_aval(len(x), 0, jax.typeof(x)), xs)
    leaves, structure = jax.tree.flatten(init)
    for _ in range(len(leaves) + 1):  # a change of type may pass from one leaf to the next
        init = jax.tree.unflatten(structure, leaves)
        closed, shapes = jax.make_jaxpr(f, return_shape=True)(init, frame)
        if not isinstance(shapes, tuple | list) or len(shapes) != 2:
            return None
        returned: Any = jax.tree.structure(shapes[0])
        if returned != structure or not _has_plain_shapes(closed):
            return None
        kinds = closed.out_avals[: len(leaves)]
        if all(map(_is_like, map(jax.typeof, leaves), kinds)):
            return closed, init, jax.tree.structure(tuple(shapes))
        leaves = list(map(_promoted, leaves, kinds))
    return None


def _has_plain_shapes(closed: Any) -> bool:
    variables: Sequence[Any] = [
        *closed.jaxpr.constvars,
        *closed.jaxpr.invars,
        *closed.jaxpr.outvars,
    ]
    sizes = (size for variable in variables for size in getattr(variable.aval, "shape", [None]))
    return all(isinstance(size, int) for size in sizes)


def _is_like(first: Any, second: Any) -> bool:
    return all(
        getattr(first, name) == getattr(second, name)
        for name in ("shape", "dtype", "manual_axis_type")
    ) and tuple(first.sharding.spec) == tuple(second.sharding.spec)


def _promoted(leaf: Any, kind: Any) -> Any:
    """A first state such as `0` or plain zeros, with the later ones' type and place in a mesh."""
    own = jax.typeof(leaf)
    if own.shape != kind.shape:
        return leaf
    if own.weak_type and own.dtype != kind.dtype:
        leaf = lax.convert_element_type(leaf, jnp.result_type(leaf, kind.dtype))
    if missing := kind.manual_axis_type.varying - own.manual_axis_type.varying:
        leaf = lax.pcast(leaf, tuple(missing), to="varying")
    if tuple(own.sharding.spec) != tuple(kind.sharding.spec):
        leaf = jax.sharding.reshard(leaf, kind.sharding)
    return leaf
