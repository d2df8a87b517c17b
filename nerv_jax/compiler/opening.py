"""Opens up what only matters for derivatives, and writes short loops and cheap branches out."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.compiler.placement import is_zero
from nerv_jax.compiler.products import fold_transposes
from nerv_jax.compiler.step import Builder, Operation, Step, Value, cut
from nerv_jax.native.functions import FUNCTIONS

_CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_MOST_TRIPS, _MOST_OPERATIONS = 8, 200  # of a loop that is written out
# Multiplications that are sooner done in vain than branched around. There may be more where a
# weight's gradient comes of them, since outside a branch that is one product for many steps.
_CHEAP_BRANCHES, _CHEAP_WITH_SUMS = 1 << 12, 1 << 22
_FOLDED = ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "neg", "max", "min")


def values_only(step: Step) -> Step:
    """The step with the functions that have custom derivatives opened up."""

    def rule(builder: Builder, operation: Operation) -> list[Value] | None:
        if operation.name not in _CUSTOM:
            return None
        return _inline(builder, operation.options["call_jaxpr"], operation.inputs, operation)

    while any(operation.name in _CUSTOM for operation in step.operations):
        step = step.rewritten(rule)
    return fold_transposes(step)


def flattened(step: Step) -> Step:
    """As `values_only`, with no inner function left but long loops and costly branches."""
    is_changed = True

    def rule(summed: set[Value], builder: Builder, operation: Operation) -> list[Value] | None:
        nonlocal is_changed
        outputs = _opened(builder, operation, summed)
        is_changed |= outputs is not None
        return outputs

    while is_changed:
        is_changed = False
        step = step.rewritten(functools.partial(rule, _only_summed(step)))
    return fold_transposes(step)


def inner_step(closed: Any) -> Step:
    """The body of a loop or a branch, flattened."""
    builder = Builder()
    arguments = [Value(variable.aval) for variable in closed.jaxpr.invars]
    results = builder.inline(closed.jaxpr, arguments, closed.consts)
    return flattened(Step(builder.operations, arguments, (), (), (), results))


def scan_counts(operation: Operation) -> tuple[int, int] | None:
    """The constants and the states of a `lax.scan`. Versions of JAX spell these differently."""
    body = operation.options["jaxpr"].jaxpr
    if (len(body.invars), len(body.outvars)) != (len(operation.inputs), len(operation.outputs)):
        return None
    fixed, states = (
        sum(value.shape == atom.aval.shape for value, atom in zip(values, atoms, strict=True))
        for values, atoms in ((operation.inputs, body.invars), (operation.outputs, body.outvars))
    )
    return fixed - states, states


def _opened(builder: Builder, operation: Operation, summed: set[Value]) -> list[Value] | None:
    options, inputs = operation.options, operation.inputs
    match operation.name:
        case "custom_jvp_call" | "custom_vjp_call" | "closed_call" | "eval_jaxpr" | "remat2":
            return _inline(builder, inner_functions(operation.equation)[0], inputs, operation)
        case "call_hi_primitive":  # how JAX 0.12 keeps `searchsorted` and others whole
            return builder.emit(
                functools.partial(operation.equation.primitive.to_lojax, **options), *inputs
            )
        case "custom_linear_solve":
            *_, constants, _, sides = cut(inputs, *options["const_lengths"])
            return _inline(builder, options["jaxprs"].solve, constants + sides, operation)
        case "cond" if platforms := options.get("branches_platforms"):
            own = (n for n, names in enumerate(platforms) if names is None or "cpu" in names)
            return _inline(builder, options["branches"][next(own)], inputs[1:], operation)
        case "cond":
            most = _CHEAP_BRANCHES if summed.isdisjoint(operation.outputs) else _CHEAP_WITH_SUMS
            is_cheap = sum(map(_work, options["branches"])) <= most
            return _all_branches(builder, operation, summed) if is_cheap else None
        case "scan":
            return _unrolled(builder, operation)
        case "add_any" if operation.outputs[0] not in summed:
            return _added_in_place(builder, *inputs) or _added_in_place(builder, *inputs[::-1])
    return _folded(operation)


def _folded(operation: Operation) -> list[Value] | None:
    """Integers that are known when tracing. A divisor among them is far faster than an argument."""
    values = (*operation.inputs, *operation.outputs)
    if any(v.shape or getattr(v.dtype, "kind", "") not in ("b", "i", "u") for v in values):
        return None
    if any(v.literal is None or isinstance(v.literal, jax.Array) for v in operation.inputs):
        return None
    given = [np.asarray(value.literal, value.dtype) for value in operation.inputs]
    if operation.name == "select_n":
        return [operation.inputs[1 + int(np.clip(int(given[0]), 0, len(given) - 2))]]
    if operation.name not in (*_FOLDED, "convert_element_type"):
        return None
    (result,) = operation.outputs
    number = FUNCTIONS[operation.name].meaning(*given) if operation.name in _FOLDED else given[0]
    return [Value(result.kind, np.asarray(number).astype(result.dtype))]


def _inline(builder: Builder, inner: Any, inputs: Sequence[Value], call: Operation) -> list[Value]:
    jaxpr, literals = getattr(inner, "jaxpr", inner), getattr(inner, "consts", ())
    return builder.inline(jaxpr, inputs, literals, call.source)


def inner_functions(equation: Any) -> list[Any]:
    """The jaxprs among an equation's options."""
    options = (
        x for own in equation.params.values() for x in (own if isinstance(own, tuple) else [own])
    )
    return [option for option in options if hasattr(option, "eqns")]


def all_equations(jaxpr: Any) -> list[Any]:
    """The equations, at any depth."""
    inner = (own for equation in jaxpr.eqns for own in inner_functions(equation))
    return [*jaxpr.eqns, *(equation for own in inner for equation in all_equations(own))]


def _work(closed: Any) -> float:
    """About how many multiplications; without limit for a loop, which might not even end."""
    total = 0.0
    for equation in all_equations(closed):
        name, size = equation.primitive.name, sum(math.prod(v.aval.shape) for v in equation.outvars)
        if name in ("while", "scan", "conv_general_dilated") or "callback" in name:
            return math.inf
        if name == "dot_general":
            (axes, _), _ = equation.params["dimension_numbers"]
            size *= math.prod(equation.invars[0].aval.shape[axis] for axis in axes)
        total += size
    return total


def _only_summed(step: Step) -> set[Value]:
    """The values that the loop's sums add up, perhaps with others."""
    found = set(step.sums)
    for operation in reversed(step.operations):
        if operation.name == "add_any" and operation.outputs[0] in found:
            found.update(operation.inputs)
    return found


def _all_branches(builder: Builder, operation: Operation, summed: set[Value]) -> list[Value]:
    (which, *inputs), branches = operation.inputs, operation.options["branches"]
    cases = [_inline(builder, branch, inputs, operation) for branch in branches]
    taken = functools.cache(
        lambda n: builder.emit(lambda x: jnp.clip(x, 0, len(cases) - 1) == n, which)[0]
    )
    results = []
    for output, own in zip(operation.outputs, zip(*cases, strict=True), strict=True):
        live = [number for number, value in enumerate(own) if not is_zero(builder.makers, value)]
        if output in summed and live:
            terms = [_only_if(builder, own[number], taken(number)) for number in live]
            results += builder.emit(lambda *x: functools.reduce(lax.add, x), *terms)
        else:
            results += builder.emit(lax.select_n, which, *own)
    return results


def _only_if(builder: Builder, value: Value, condition: Value) -> Value:
    """The value or zeros. A weight's gradient is masked in its factors, and so stays a product."""
    maker = builder.makers.get(value)
    if maker and maker.name in ("dot_general", "transpose", "reshape", "reduce_sum", "add_any"):
        return builder.emit(maker, *(_only_if(builder, own, condition) for own in maker.inputs))[0]
    return builder.emit(lambda c, x: lax.select(c, x, jnp.zeros_like(x)), condition, value)[0]


def _added_in_place(builder: Builder, whole: Value, sparse: Value) -> list[Value] | None:
    """The error of a read at an index is zeros but for that place, so only that is added."""
    maker = builder.makers.get(sparse)
    if not maker or maker.name not in ("scatter-add", "dynamic_update_slice"):
        return None
    if not is_zero(builder.makers, maker.inputs[0]) or whole.shape != sparse.shape:
        return None

    def added(x: Any, part: Any, *starts: Any) -> Any:
        old = lax.dynamic_slice_p.bind(x, *starts, slice_sizes=part.shape)
        return maker(x, old + part, *starts)

    return builder.emit(maker if maker.name == "scatter-add" else added, whole, *maker.inputs[1:])


def _unrolled(builder: Builder, operation: Operation) -> list[Value] | None:
    options, counts = operation.options, scan_counts(operation)
    length, body = options["length"], options["jaxpr"]
    if not counts or not 0 < length <= min(
        _MOST_TRIPS, _MOST_OPERATIONS / (1 + len(all_equations(body)))
    ):
        return None
    constants, states, frames = cut(operation.inputs, *counts)
    each = cut(
        builder.emit(lambda *xs: [[x[t] for x in xs] for t in range(length)], *frames),
        *[len(frames)] * length,
    )
    outputs: list[list[Value]] = [[]] * length
    for time in range(length)[:: -1 if options["reverse"] else 1]:
        results = _inline(builder, body, [*constants, *states, *each[time]], operation)
        states, outputs[time] = cut(results, len(states))
    stacks = (builder.emit(lambda *ys: jnp.stack(ys), *own) for own in zip(*outputs, strict=True))
    return states + [stack for (stack,) in stacks]
