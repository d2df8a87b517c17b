"""A loop over a step as one JAX primitive.

Its derivatives and its `vmap` are loops again, and its back end is chosen only when it is lowered,
for the device that will run it. So JAX transforms the step as it was written, and no optimisation
can change what a derivative means.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from nerv_jax.compiler import choice, fallback, portable, report
from nerv_jax.compiler.derivatives import Derivative, differentiated, filled_in, transposed
from nerv_jax.compiler.opening import values_only
from nerv_jax.compiler.placement import steps_taken
from nerv_jax.compiler.step import Builder, Step, Value, cut
from nerv_jax.compiler.tuning import Tuning

PRIMITIVE = core.Primitive("nerv_loop")
PRIMITIVE.multiple_results = True


@dataclass(frozen=True)
class Loop:
    """`step`, taken `steps` times. It has a `name` only while a report is being collected.

    Attributes:
        matters: `[steps, ...]`, if given. After its last true place, frames change no state and no
            sum, and their outputs are not used. A back end may give zeros for those, so the loops
            of a derivative, which read what was kept, must leave the same steps out.
    """

    step: Step
    steps: int
    reverse: bool
    tuning: Tuning
    name: str | None = None
    direction: str = "forward"
    matters: Any = None

    def __call__(self, *arrays: Any) -> list[Any]:
        if self.step.has_effects:
            if self.tuning.loop == "native":
                raise choice.cannot_be_native("it has an effect, such as a print or a callback")
            return self.as_written(*arrays)
        step, used, _ = self.step.pruned([True] * len(self.step.results))
        operands = [*itertools.compress(arrays, used), *[self.matters] * (self.matters is not None)]
        return list(
            PRIMITIVE.bind(*operands, loop=dataclasses.replace(self, step=step, matters=None))
        )

    def bound(self, operands: Sequence[Any]) -> tuple["Loop", Sequence[Any]]:
        """This loop with the `matters` that ends the primitive's operands, and the step's own."""
        arrays, rest = cut(operands, len(self.step.arguments))
        return dataclasses.replace(self, matters=rest[0] if rest else None), arrays

    def over(self, step: Step) -> "Loop":
        return dataclasses.replace(self, step=step)

    def note(self) -> None:
        report.note_back_end(self.name, self.direction, self.step, self.steps, self.tuning)

    def as_written(self, *arrays: Any) -> list[Any]:
        unroll = self.tuning.unroll_for(self.steps)
        return portable.as_written(self.steps, self.reverse, unroll, self.step, arrays, self.limit)

    @property
    def limit(self) -> Any:
        """The steps to take, where that must hold. XLA's forward loop is faster without it."""
        return None if self.direction == "forward" else steps_taken(self.matters)


@PRIMITIVE.def_impl
def _run_now(*arrays: Any, loop: Loop) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(PRIMITIVE.bind, loop=loop))(*arrays)


@PRIMITIVE.def_abstract_eval
def _kinds(*_: Any, loop: Loop) -> list[Any]:
    step = loop.step
    stacked = [core.unmapped_aval(loop.steps, 0, value.kind) for value in step.outputs]
    return [*(value.kind for value in step.next_states), *stacked, *(v.kind for v in step.sums)]


def _lower(on_cpu: bool, context: Any, *operands: Any, loop: Loop) -> Any:
    module = context.module_context
    # Machine code lives in this process, and XLA cannot divide it among devices.
    runs_here = on_cpu and not module.lowering_parameters.for_export
    may_be_native = runs_here and _is_on_one_device(module.axis_context)

    def run(*given: Any) -> list[Any]:
        step, steps, tuning = loop.step, loop.steps, loop.tuning
        own, arrays = loop.bound(given)
        limit = own.limit if may_be_native else None  # or no loop has left any step out
        found = choice.native_plan(step, steps, tuning) if may_be_native else ""
        if not isinstance(found, str):
            return found.run(arrays, loop.reverse, own.matters)
        if runs_here and loop.direction != "backward" and not tuning.shapes_portable_loop:
            # On a CPU, XLA's forward loop loses more by stacked operands than large products gain.
            return portable.as_written(steps, loop.reverse, 1, values_only(step), arrays, limit)
        return portable.run(values_only(step), steps, loop.reverse, tuning, arrays, limit)

    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _is_on_one_device(axes: Any) -> bool:
    if isinstance(axes, mlir.SPMDAxisContext):  # inside `shard_map`
        return all(name in axes.manual_axes or size == 1 for name, size in axes.mesh.shape.items())
    return isinstance(axes, mlir.ShardingContext) and axes.num_devices == 1


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, loop: Loop) -> Any:
    loop, arrays = loop.bound(arrays)
    tangents = tangents[: len(arrays)]
    derivative = differentiated(loop.step, [not isinstance(t, ad.Zero) for t in tangents])
    # A report needs the loops whole, to say why they are portable.
    is_plain = loop.name is None and fallback.is_better_plain(derivative, loop.steps, loop.tuning)
    results, moved = (_plain_jvp if is_plain else _own_jvp)(loop, derivative, arrays, tangents)
    changes = iter(moved)
    return results, [
        next(changes) if is_moved else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, is_moved in zip(results, derivative.moved, strict=True)
    ]


def _plain_jvp(
    loop: Loop, derivative: Derivative, arrays: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    marks = [not isinstance(tangent, ad.Zero) for tangent in tangents]

    def run(*perturbed: Any) -> Any:
        results = loop.as_written(*filled_in(marks, perturbed, arrays))
        return list(itertools.compress(results, derivative.moved)), results

    points, directions = (list(itertools.compress(group, marks)) for group in (arrays, tangents))
    _, changes, results = jax.jvp(run, points, directions, has_aux=True)
    return results, changes


def _own_jvp(
    loop: Loop, derivative: Derivative, arrays: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    step = loop.step
    loop.over(derivative.forward).note()
    final, outputs, sums = derivative.forward.by_result(loop.over(derivative.forward)(*arrays))
    outputs, kept = cut(outputs, len(step.outputs))
    constants, _, frames = step.by_argument(arrays)
    for_constants, for_states, for_frames = (
        [ad.instantiate_zeros(tangent) for tangent, is_perturbed in group if is_perturbed]
        for group in step.by_argument(list(zip(tangents, derivative.perturbed, strict=True)))
    )
    given = [*constants, *for_constants, *for_states, *frames, *kept, *for_frames]
    linear = dataclasses.replace(loop, step=derivative.tangent, direction="tangent")
    return [*final, *outputs, *sums], linear(*given) if any(derivative.moved) else []


def _transpose(errors: Sequence[Any], *operands: Any, loop: Loop) -> list[Any]:
    loop, arrays = loop.bound(operands)
    # A result without an error must not take part, or 0 * inf would make NaN.
    step, used, live = loop.step.pruned([not isinstance(error, ad.Zero) for error in errors])
    errors = list(map(ad.instantiate_zeros, itertools.compress(errors, live)))
    given = list(itertools.compress(arrays, used))
    unknown = list(map(ad.is_undefined_primal, given))
    follows = step.reached(itertools.compress(step.arguments, unknown))
    known = [x for x, is_unknown in zip(given, unknown, strict=True) if not is_unknown]
    if follows.issuperset(step.states):
        back = _errors(loop.over(step), [v in follows for v in step.arguments], given, errors)
    else:  # a caller's own `linear_transpose`, of a loop that also carries other values

        def linear(*chosen: Any) -> Any:
            sources = iter(known), iter(chosen)
            return loop.over(step).as_written(*(next(sources[mark]) for mark in unknown))

        kinds = [x.aval for x in itertools.compress(given, unknown)]
        found = iter(jax.linear_transpose(linear, *kinds)(errors))
        back = [next(found) if mark else None for mark in unknown]
    wanted = (error if mark else None for error, mark in zip(back, unknown, strict=True))
    return [next(wanted) if is_used else None for is_used in used] + [None] * (
        loop.matters is not None
    )


def _errors(loop: Loop, linear: list[bool], arrays: list[Any], errors: list[Any]) -> list[Any]:
    step = loop.step
    backward, has_error = transposed(step, linear)
    constants, _, frames = (
        [array for array, is_linear in group if not is_linear]
        for group in step.by_argument(list(zip(arrays, linear, strict=True)))
    )
    of_states, of_outputs, of_sums = step.by_result(errors)
    run = dataclasses.replace(loop, step=backward, reverse=not loop.reverse, direction="backward")
    run.note()
    results = run(*constants, *of_sums, *of_states, *frames, *of_outputs) if errors else []
    for_states, for_frames, for_constants = backward.by_result(results)
    found = iter([*for_constants, *for_states, *for_frames])
    return [next(found) if mark else None for mark in has_error]


def _vmap(data: Any, arrays: Sequence[Any], axes: Sequence[int | None], *, loop: Loop) -> Any:
    (loop, arrays), step = loop.bound(arrays), loop.step
    if loop.matters is not None and (axis := axes[-1]) is not None:
        loop = dataclasses.replace(loop, matters=loop.matters.any(axis))
    axes = axes[: len(arrays)]
    mapped = step.reached(v for v, a in zip(step.arguments, axes, strict=True) if a is not None)
    inner = [0 if value in mapped else None for value in step.arguments]
    marks = [value in mapped for value in (*step.states, *step.outputs, *step.sums)]
    if not mapped:
        return loop(*arrays), [None] * len(marks)
    moved = [
        x if own is None else batching.bdim_at_front(x, axis, data.size, data.explicit_mesh_axis)
        for x, axis, own in zip(arrays, axes, inner, strict=True)
    ]
    constants, states, frames = step.by_argument(moved)
    frames = [
        jnp.swapaxes(x, 0, 1) if value in mapped else x
        for x, value in zip(frames, step.frames, strict=True)
    ]
    kinds = [*map(jax.typeof, constants + states)]
    kinds += [core.mapped_aval(loop.steps, 0, jax.typeof(x)) for x in frames]
    arguments, builder = list(map(Value, kinds)), Builder()
    outer = [0 if mark else None for mark in marks]
    results = builder.emit(jax.vmap(step, tuple(inner), outer), *arguments)
    wide = Step(builder.operations, *step.by_argument(arguments), *step.by_result(results))
    places = [0] * len(step.states) + [1] * len(step.outputs) + [0] * len(step.sums)
    where = [place if mark else None for place, mark in zip(places, marks, strict=True)]
    return loop.over(wide)(*constants, *states, *frames), where


def _prune(wanted: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]  # JAX 0.12 passes the live references ahead of it, and a loop has none
    if not any(wanted):
        return [False] * len(equation.invars), None
    loop = equation.params["loop"]
    step, used, live = loop.step.pruned(wanted)
    used += [True] * (len(equation.invars) - len(used))  # `matters`
    if all(used) and all(live):
        return used, equation
    return used, equation.replace(
        invars=list(itertools.compress(equation.invars, used)),
        outvars=list(itertools.compress(equation.outvars, live)),
        params={"loop": loop.over(step)},
    )


mlir.register_lowering(PRIMITIVE, functools.partial(_lower, False))
mlir.register_lowering(PRIMITIVE, functools.partial(_lower, True), platform="cpu")
ad.primitive_jvps[PRIMITIVE] = _jvp
ad.primitive_transposes[PRIMITIVE] = _transpose
batching.fancy_primitive_batchers[PRIMITIVE] = _vmap
pe.dce_rules[PRIMITIVE] = _prune
