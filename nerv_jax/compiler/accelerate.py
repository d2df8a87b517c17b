"""Runs the scans inside somebody else's function as `nj.scan`, by replaying its trace."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend import core, linear_util, source_info_util

from nerv_jax.compiler.opening import inner_functions, scan_counts
from nerv_jax.compiler.scan import scan
from nerv_jax.compiler.step import Operation, Value, cut
from nerv_jax.errors import UsageError, check_kind

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_WITH_JAXPRS = ("jit", "cond", "while", "scan")
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call")
# The same jaxpr must give the same replacement, or JAX would compile at each call.
_REPLACEMENTS: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def accelerate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The same function, with every `lax.scan` in its trace run as `nj.scan`.

    It reaches the scans inside libraries, and patches nothing. `function` must be one that
    `jax.jit` could trace, though whatever is no JAX array reaches it as it is. It is traced at each
    call, so put `jit` around it.

    >>> import jax.numpy as jnp
    >>> def running_sum(xs):
    ...     return jax.lax.scan(lambda total, x: (total + x,) * 2, 0.0, xs)[1]
    >>> print(jax.jit(accelerate(running_sum))(jnp.ones(3)))
    [1. 2. 3.]
    """
    check_kind("The argument of accelerate", function, Callable, "a function")
    target: Any = function
    if inspect.ismethod(function):  # as a pytree, since its module may have variables
        target = jax.tree_util.Partial(function.__func__, function.__self__)

    @functools.wraps(function, updated=())
    def faster(*arguments: Any, **keywords: Any) -> Any:
        given = target, arguments, list(keywords.values())
        variables = _variables(given)

        def with_changes() -> Any:
            # NNX lets a trace change only the variables that were made in it.
            copies = {key: variable.copy() for key, variable in variables.items()}
            own = jax.tree.map(lambda x: copies.get(id(x), x), given, is_leaf=_is_variable)
            call, positional, named = own if copies else given
            result = call(*positional, **dict(zip(keywords, named, strict=True)))
            if len(_variables(own)) != len(copies):
                raise UsageError(
                    "The function adds or removes variables of an NNX module, as `sow` does, and "
                    "accelerate would lose that. Make them beforehand, or return their values."
                )
            return result, [copy.get_raw_value() for copy in copies.values()]

        result, values = _replayed(with_changes)
        for variable, value in zip(variables.values(), values, strict=True):
            if value is not variable.get_raw_value():
                variable.set_raw_value(value)
        return result

    return faster


def _is_variable(leaf: Any) -> bool:
    return isinstance(leaf, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _variables(tree: Any) -> dict[int, Any]:
    return {id(x): x for x in jax.tree.leaves(tree, is_leaf=_is_variable) if _is_variable(x)}


def _replayed(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`. The arguments are closed over, so that they may be anything."""
    leaves: list[Any] = []
    structure: Any = None

    def traced() -> list[Any]:
        nonlocal leaves, structure
        leaves, structure = jax.tree.flatten(function(*arguments))
        found = [x for x in leaves if isinstance(x, jax.core.Tracer)]
        leaves = [None if isinstance(x, jax.core.Tracer) else x for x in leaves]
        return found

    results = iter(_evaluate(jax.make_jaxpr(traced)()))
    return jax.tree.unflatten(structure, [next(results) if x is None else x for x in leaves])


def _evaluate(closed: Any, *arrays: Any) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    given = [*getattr(closed, "consts", ()), *arrays]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for equation in jaxpr.eqns:
        source = equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        origin = source_info_util.user_context(source.traceback, name_stack=names)
        with origin, equation.ctx.manager:
            results = _run(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _run(equation: Any, arrays: Sequence[Any]) -> Sequence[Any]:
    primitive, name = equation.primitive, equation.primitive.name
    options = dict(primitive.get_bind_params(equation.params))
    if name == "scan" and not equation.effects and (counts := _counts(equation)):
        return _scan(options, *counts)(*arrays)
    if _may_scan(equation):
        if name in ("closed_call", "eval_jaxpr"):
            return _evaluate(inner_functions(equation)[0], *arrays)
        if name == "remat2":
            return _checkpointed(options, arrays)
        if name in _WITH_JAXPRS:
            options = {key: _faster_option(option) for key, option in options.items()}
        elif name in _WITH_RULES:
            options["subfuns"] = tuple(map(_faster_rule, options["subfuns"]))
    results = primitive.bind(*arrays, **options)
    return results if primitive.multiple_results else [results]


def _may_scan(equation: Any) -> bool:
    """A custom derivative may, since its rules are traced only when they are needed."""
    inner = (own for jaxpr in inner_functions(equation) for own in jaxpr.eqns)
    return equation.primitive.name in ("scan", *_WITH_RULES) or any(map(_may_scan, inner))


def _counts(equation: Any) -> tuple[int, int] | None:
    sides = (tuple(Value(x.aval) for x in side) for side in (equation.invars, equation.outvars))
    return scan_counts(Operation(equation, *sides))


def _kept(jaxpr: Any, key: Any, make: Callable[[], Any]) -> Any:
    known = _REPLACEMENTS.setdefault(jaxpr, {})
    if key not in known:
        known[key] = make()
    return known[key]


def _scan(options: dict[str, Any], constants: int, states: int) -> Callable[..., Any]:
    body = weakref.proxy(options["jaxpr"])  # or the replacement would keep its own key alive
    course = options["length"], options["reverse"], _unroll(options["unroll"])

    def accelerated_scan(*arrays: Any) -> list[Any]:
        fixed, first, frames = cut(arrays, constants, states)

        def step(carry: list[Any], frame: list[Any]) -> Any:
            return tuple(cut(_evaluate(body, *fixed, *carry, *frame), states))

        final, outputs = scan(step, first, frames, *course)
        return [*final, *outputs]

    key = constants, states, course
    return _kept(options["jaxpr"], key, lambda: jax.jit(accelerated_scan, inline=True))


def _unroll(asked: int) -> int | None:
    return None if asked == 1 else asked  # 1 is JAX's default, and no choice of the caller


def _faster_option(option: Any) -> Any:
    if type(option) is tuple:
        return tuple(map(_faster_option, option))
    if not isinstance(option, core.ClosedJaxpr):
        return option
    trace = jax.make_jaxpr(functools.partial(_evaluate, weakref.proxy(option)))
    return _kept(option, "jaxpr", lambda: trace(*option.in_avals))


def _faster_rule(rule: Any) -> Any:
    faster = functools.partial(_replayed, rule.call_wrapped)
    return linear_util.wrap_init(faster, debug_info=rule.debug_info)


def _checkpointed(options: dict[str, Any], arrays: Sequence[Any]) -> Sequence[Any]:
    """Its jaxpr may have no constants of its own, so JAX makes the equation anew."""
    inner = jax.checkpoint(
        functools.partial(_evaluate, options["jaxpr"]),
        prevent_cse=options["prevent_cse"],
        policy=options["policy"],
    )
    closed = jax.make_jaxpr(inner)(*arrays)
    *others, last = closed.eqns
    last = last.replace(params={**last.params, "differentiated": options["differentiated"]})
    closed = closed.replace(jaxpr=closed.jaxpr.replace(eqns=[*others, last]))
    return core.jaxpr_as_fun(closed)(*arrays)
