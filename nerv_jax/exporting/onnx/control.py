"""Rules for calls, loops and branches."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from nerv_jax.compiler.step import cut
from nerv_jax.exporting.onnx.graph import OPERATOR, Graph, Rule, Tensor, type_number
from nerv_jax.ops.borders import select

_TRUTH, _COUNT = jax.ShapeDtypeStruct((), bool), jax.ShapeDtypeStruct((), np.int64)


def _call(option: str, graph: Graph, equation: Any, *inputs: Tensor) -> list[Tensor]:
    inner = equation.params[option]
    return graph.convert(inner if hasattr(inner, "consts") else core.ClosedJaxpr(inner, ()), inputs)


def _operator(graph: Graph, equation: Any, *inputs: Tensor) -> list[str]:
    options, given = equation.params, iter(inputs)
    names = [next(given) if is_given else "" for is_given in options["given"]]
    attributes = dict(options["attributes"])
    if "axes" in attributes:  # an int64 input, which traced code cannot make
        names.append(graph.sizes(attributes.pop("axes")))
    return graph.nodes(options["name"], len(equation.outvars), *names, **attributes)


def _scan(graph: Graph, equation: Any, *inputs: Tensor) -> list[Any]:
    step = equation.params["jaxpr"]
    # Releases of JAX count the groups in different ways, but only a frame differs in rank.
    fixed = sum(len(x.shape) == kind.ndim for x, kind in zip(inputs, step.in_avals, strict=True))
    pairs = zip(equation.outvars, step.out_avals, strict=True)
    carried = sum(variable.aval.ndim == kind.ndim for variable, kind in pairs)
    constants, states, frames = cut(inputs, fixed - carried, carried)
    length, stacked = equation.params["length"], equation.outvars[carried:]

    def without_steps(graph: Graph) -> list[Tensor]:
        return [*states, *(graph.filled(variable.aval, 0) for variable in stacked)]

    def with_steps(graph: Graph) -> list[Tensor]:
        names = _steps(graph, equation, constants, states, frames)
        return [Tensor.of(name, y.aval) for name, y in zip(names, equation.outvars, strict=True)]

    if length == 0:
        return without_steps(graph)
    if jax.core.min_dim(length, 1) == 1:
        return with_steps(graph)
    # ONNX Runtime's Scan fails without frames, as on `x[1:]` of a single one.
    has_steps = graph.node("Cast", graph.scalar(length, np.int32), to=type_number(bool))
    return graph.either(has_steps, with_steps, without_steps)


def _steps(graph: Graph, equation: Any, constants: Any, states: Any, frames: Any) -> list[str]:
    step, back = equation.params["jaxpr"], int(equation.params["reverse"])
    carried = len(states)
    kinds = list(step.in_avals[len(constants) :])
    if not frames:  # ONNX takes the number of steps from them
        frames = graph.traced(lambda: jnp.arange(equation.params["length"]))
        kinds.append(jax.ShapeDtypeStruct((), np.int32))
    body = graph.body(kinds)
    results = body.convert(step, [*constants, *body.inputs][: len(step.in_avals)])
    directions = {"scan_input_directions": [back] * len(frames)}
    if len(results) > carried:
        directions["scan_output_directions"] = [back] * (len(results) - carried)
    return graph.nodes(
        "Scan", len(results), *states, *frames,
        body=body.finish(results), num_scan_inputs=len(frames), **directions,
    )  # fmt: skip


def _while(graph: Graph, equation: Any, *inputs: Tensor) -> list[str]:
    options = equation.params
    for_test, for_step, states = cut(inputs, options["cond_nconsts"], options["body_nconsts"])
    body = graph.body([_COUNT, _TRUTH, *states])
    results = body.convert(options["body_jaxpr"], [*for_step, *body.inputs[2:]])

    def goes_on(graph: Graph, states: Sequence[Tensor]) -> Tensor:
        return graph.convert(options["cond_jaxpr"], [*for_test, *states])[0]

    if options["cond_jaxpr"].out_avals[0].shape:  # under vmap, rows that are done stand still
        mask, pairs = goes_on(body, body.inputs[2:]), zip(results, body.inputs[2:], strict=True)
        results = [body.traced(select, mask, *pair)[0] for pair in pairs]
    first, again = (
        own.traced(jnp.any, goes_on(own, values))[0]
        for own, values in ((graph, states), (body, results))
    )
    return graph.nodes("Loop", len(states), "", first, *states, body=body.finish([again, *results]))


def _cond(graph: Graph, equation: Any, which: Tensor, *inputs: Tensor) -> list[Tensor]:
    def choose(graph: Graph, branches: Sequence[Any]) -> list[Tensor]:
        *earlier, last = branches
        if not earlier:
            return graph.convert(last, inputs)
        return graph.either(
            graph.traced(lambda number: number >= len(earlier), which)[0],
            lambda then: then.convert(last, inputs),
            lambda otherwise: choose(otherwise, earlier),
        )

    return choose(graph, equation.params["branches"])


def _loop(graph: Graph, equation: Any, *inputs: Tensor) -> list[Tensor]:
    loop = equation.params["loop"]
    return as_function(lambda *x: loop.as_written(*loop.bound(x)[1]), graph, equation, inputs)


def _composite(graph: Graph, equation: Any, *inputs: Tensor) -> list[Tensor]:
    """Newer releases of JAX keep `searchsorted` and others whole until they are compiled."""
    expand = functools.partial(equation.primitive.to_lojax, **equation.params)
    return as_function(expand, graph, equation, inputs)


def as_function(
    function: Any, graph: Graph, equation: Any, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Unlike `Graph.traced`, the function sees the equation's own types."""
    return graph.convert(jax.make_jaxpr(function)(*(x.aval for x in equation.invars)), inputs)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("jit", "remat2"), functools.partial(_call, "jaxpr")),
    **dict.fromkeys(
        ("closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"),
        functools.partial(_call, "call_jaxpr"),
    ),
    OPERATOR.name: _operator,
    "call_hi_primitive": _composite,
    "cond": _cond,
    "nerv_loop": _loop,
    "scan": _scan,
    "while": _while,
}
