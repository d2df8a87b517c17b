"""Tells which back end each loop of a function gets."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval

from nerv_jax.compiler import loop, report
from nerv_jax.compiler.opening import inner_functions
from nerv_jax.compiler.sources import user_line


def describe(function: Callable[..., Any], *arguments: Any) -> str:
    """Each loop in `function(*arguments)`, forward and backward: its back end, and why.

    The function is only traced, so an argument may be a `jax.ShapeDtypeStruct`. If it takes no
    gradient itself, the backward loops are those of the gradient for all its real arguments.
    Where the native loop refuses an operation, the text has the line on which you wrote it.

    >>> from nerv_jax import scan
    >>> def run(xs):
    ...     return scan(lambda h, x: (jax.lax.lgamma(h) + x, h), xs[0], xs)
    >>> print(describe(run, jnp.ones((50, 8))))  # doctest: +ELLIPSIS
    1. ...: 50 steps
       forward loop: portable, as it has no lgamma (...)
       backward loop: ...
    """
    devices = {d for x in jax.tree.leaves(arguments) if isinstance(x, jax.Array) for d in _on(x)}
    obstacle = report.obstacle(len(devices))
    with report.collecting("only its name is wanted"):
        found = list(_loops(_traced(function, arguments), obstacle))
        if not any(line.startswith("backward") for _, line in found):
            found += _loops_of_gradient(function, arguments, obstacle)
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for heading, line in found:
        groups[heading][f"   {line}"] = None
    numbered = enumerate(groups.items(), start=1)
    lines = [line for n, (heading, own) in numbered for line in (f"{n}. {heading}", *own)]
    return "\n".join(lines) or "There is no loop."


def _on(array: jax.Array) -> set[Any]:
    return set() if isinstance(array, jax.core.Tracer) else array.devices()


def _traced(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """What will run. A new function has no trace in JAX's cache that lacks the layers' names."""
    jaxpr = jax.make_jaxpr(lambda *given: function(*given))(*arguments).jaxpr
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def _loops_of_gradient(
    function: Callable[..., Any], arguments: tuple[Any, ...], obstacle: str | None
) -> list[tuple[str, str]]:
    def total(*given: Any) -> Any:
        leaves = map(jnp.asarray, jax.tree.leaves(function(*given)))
        return sum((x.real.sum() for x in leaves if jnp.issubdtype(x.dtype, jnp.inexact)), 0.0)

    gradient = jax.grad(total, range(len(arguments)), allow_int=True)
    try:
        jaxpr = _traced(gradient, arguments)
    except (TypeError, ValueError, NotImplementedError):  # it has no gradient, and so no such loop
        return []
    return [pair for pair in _loops(jaxpr, obstacle) if pair[1].startswith("backward")]


def _loops(jaxpr: Any, obstacle: str | None, outer: str = "a loop") -> Iterator[tuple[str, str]]:
    """A heading and a line for each loop, at any depth."""
    for equation in jaxpr.eqns:
        where, options = user_line(equation.source_info.traceback) or outer, equation.params
        if equation.primitive is loop.PRIMITIVE:
            own = options["loop"]
            unforced = dataclasses.replace(own.tuning, loop=None)
            tuning = unforced if own.tuning.loop == "native" else own.tuning
            text = report.back_end(own.step, own.steps, tuning, obstacle)
            layer = f", layer {own.name!r}" if own.name else ""
            yield f"{where}{layer}: {own.steps} steps", f"{own.direction} loop: {text}"
            continue
        if equation.primitive.name == "scan":
            reason = "the step has an effect" if equation.effects else "it is a plain lax.scan"
            yield f"{where}: {options['length']} steps", f"XLA's own loop, as {reason}"
        is_local = equation.primitive.name == "shard_map"
        for inner in inner_functions(equation):
            yield from _loops(inner, report.obstacle(1) if is_local else obstacle, where)
