"""Rules for calls, loops and branches."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from nerv_jax.compiler.step import cut
from nerv_jax.serve.onnx.graph import OPERATOR, Graph, Rule, Tensor

_TRUTH, _COUNT = jax.ShapeDtypeStruct((), bool), jax.ShapeDtypeStruct((), np.int64)


def _call(option: str, graph: Graph, equation: Any, *inputs: Tensor) -> list[Tensor]:
    inner = equation.params[option]
    return graph.convert(inner if hasattr(inner, "consts") else core.ClosedJaxpr(inner, ()), inputs)


def _operator(graph: Graph, equation: Any, *inputs: Tensor) -> list[str]:
    options, given = equation.params, iter(inputs)
    names = [next(given) if is_given else "" for is_given in options["given"]]
    return graph.nodes(
        options["name"], len(equation.outvars), *names, **dict(options["attributes"])
    )


def _scan(graph: Graph, equation: Any, *inputs: Tensor) -> list[str]:
    step, back = equation.params["jaxpr"], int(equation.params["reverse"])
    # Releases of JAX count the groups in different ways, but only a frame differs in rank.
    fixed = sum(len(x.shape) == kind.ndim for x, kind in zip(inputs, step.in_avals, strict=True))
    pairs = zip(equation.outvars, step.out_avals, strict=True)
    carried = sum(variable.aval.ndim == kind.ndim for variable, kind in pairs)
    constants, states, frames = cut(inputs, fixed - carried, carried)
    kinds = list(step.in_avals[len(constants) :])
    if not frames:  # ONNX takes the number of steps from them
        frames = graph.traced(lambda: jnp.arange(equation.params["length"]))
        kinds.append(jax.ShapeDtypeStruct((), np.int32))
    body = graph.body(kinds)
    results = body.convert(step, [*constants, *body.inputs][: len(inputs)])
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
    first, again = (
        own.convert(options["cond_jaxpr"], [*for_test, *values])[0]
        for own, values in ((graph, states), (body, results))
    )
    return graph.nodes("Loop", len(states), "", first, *states, body=body.finish([again, *results]))


def _cond(graph: Graph, equation: Any, which: Tensor, *inputs: Tensor) -> list[Tensor]:
    def choose(graph: Graph, branches: Sequence[Any]) -> list[Tensor]:
        *earlier, last = branches
        if not earlier:
            return graph.convert(last, inputs)
        then, otherwise = graph.body([]), graph.body([])
        names = graph.nodes(
            "If",
            len(last.out_avals),
            graph.traced(lambda number: number >= len(earlier), which)[0],
            then_branch=then.finish(then.convert(last, inputs)),
            else_branch=otherwise.finish(choose(otherwise, earlier)),
        )
        return list(map(Tensor.of, names, last.out_avals))

    return choose(graph, equation.params["branches"])


def _loop(graph: Graph, equation: Any, *inputs: Tensor) -> list[Tensor]:
    return graph.traced(equation.params["loop"].as_written, *inputs)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("jit", "checkpoint", "remat2"), functools.partial(_call, "jaxpr")),
    **dict.fromkeys(
        ("closed_call", "custom_jvp_call", "custom_vjp_call"),
        functools.partial(_call, "call_jaxpr"),
    ),
    OPERATOR.name: _operator,
    "cond": _cond,
    "nerv_loop": _loop,
    "scan": _scan,
    "while": _while,
}
