"""Rules for reductions and running totals."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.exporting.onnx.dtypes import TOP_BIT, narrowing, ordering
from nerv_jax.exporting.onnx.graph import Graph, NoForm, Rule, Tensor, spelt_out, type_number
from nerv_jax.native.functions import neutral


def _reduced(graph: Graph, name: str, x: Tensor, axes: Any) -> Tensor:
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    result = graph.node(name, x, graph.sizes(axes), keepdims=0)
    return Tensor(result, shape, x.dtype, shape)


def _extreme(name: str, graph: Graph, equation: Any, x: Tensor) -> Any:
    axes = equation.params["axes"]
    if x.dtype == bool:
        y = _reduced(graph, name, graph.cast(x, np.int32), axes)
        return graph.traced(lambda y: y > 0, y)
    if equation.primitive.name in ("reduce_and", "reduce_or"):
        raise NoForm(f"{equation.primitive.name!r} on {equation.invars[0].aval.dtype}")
    y = _reduced(graph, name, x, axes)
    if x.dtype != np.float32:
        return y
    # Runtimes pass over NaN. A sum of sizes is NaN if one of them is, and otherwise at least 0.
    sizes = _reduced(graph, "ReduceL1", x, axes)
    return graph.node("Sub", y, graph.node("Min", sizes, graph.constant(0, x.dtype)))


def _total(name: str, graph: Graph, equation: Any, x: Tensor) -> Any:
    axes = equation.params["axes"]
    if x.dtype == np.float32:
        return _reduced(graph, name, x, axes)

    def wrapping(x: Array) -> Array:
        """ONNX Runtime's reductions saturate, where JAX's integers wrap."""
        x = jnp.moveaxis(x, axes, range(len(axes)))
        rows = x.reshape(math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :])
        if name == "ReduceSum":
            return lax.dot_general(jnp.ones(rows.shape[0], x.dtype), rows, (([0], [0]), ((), ())))
        first = jnp.ones(rows.shape[1:], x.dtype)
        return lax.scan(lambda total, row: (total * row, None), first, rows)[0]

    return graph.traced(wrapping, x)


def _or_neutral(rule: Rule, graph: Graph, equation: Any, x: Tensor) -> Any:
    """Runtimes disagree on a reduction of nothing, so JAX is asked for its value."""
    if not equation.params["axes"]:
        return x
    if all(x.shape[axis] != 0 for axis in equation.params["axes"]):
        return rule(graph, equation, x)
    kind = equation.outvars[0].aval
    nothing = np.zeros(0, kind.dtype)
    return graph.filled(kind, equation.primitive.bind(nothing, **equation.params | {"axes": (0,)}))


def _place_of(name: str, graph: Graph, equation: Any, x: Tensor) -> Any:
    axes, kind = equation.params["axes"], equation.outvars[0].aval

    def place(name: str, x: Tensor) -> Tensor:
        values = graph.cast(x, np.int32) if x.dtype == bool else x
        found = graph.node(name, values, axis=axes[0], keepdims=0)
        return Tensor.of(graph.node("Cast", found, to=type_number(np.int32)), kind)

    if equation.invars[0].aval.dtype == np.uint32:
        (x,) = graph.traced(lambda x: x ^ TOP_BIT, x)
    if x.dtype != np.float32:
        return place(name, x)
    first_nan = place("ArgMax", *graph.traced(jnp.isnan, x))
    (has_nan,) = graph.traced(jnp.isnan, _reduced(graph, "ReduceL1", x, axes))
    return graph.traced(jnp.where, has_nan, first_nan, place(name, x))


def _cumsum(graph: Graph, equation: Any, x: Tensor) -> str:
    axis = graph.constant(equation.params["axis"], np.int64)
    return graph.node("CumSum", x, axis, reverse=int(equation.params["reverse"]))


def _cumulative(combine: Callable[..., Array]) -> Rule:
    def function(x: Array, axis: int, reverse: bool) -> Array:
        def step(total: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
            return (jnp.where(frame[1], frame[0], combine(total, frame[0])),) * 2

        x = jnp.moveaxis(x, axis, 0)
        is_first = jnp.arange(x.shape[0]) == (x.shape[0] - 1 if reverse else 0)
        return jnp.moveaxis(lax.scan(step, x[0], (x, is_first), reverse=reverse)[1], 0, axis)

    return spelt_out(function, "axis", "reverse")


def _pooling(name: str) -> Rule:
    """Axis by axis, each window's elements are gathered and reduced."""

    def function(x: Array, sizes: Any, strides: Any, ends: Any, spread: Any, gaps: Any) -> Array:
        config = [(*own, between - 1) for own, between in zip(ends, spread, strict=True)]
        if any(own != (0, 0, 0) for own in config):
            x = lax.pad(x, np.asarray(neutral(name, x.dtype), x.dtype), config)
        for axis, (size, stride, gap) in enumerate(zip(sizes, strides, gaps, strict=True)):
            if (size, stride) != (1, 1):
                count = (x.shape[axis] - (size - 1) * gap - 1) // stride + 1
                places = stride * jnp.arange(count)[:, None] + gap * jnp.arange(size)[None]
                x = _JOINS[name](jnp.take(x, places, axis, mode="clip"), (axis + 1,))
        return x

    options = "window_dimensions window_strides padding base_dilation window_dilation"
    return spelt_out(function, *options.split())


_JOINS: dict[str, Any] = {"add": lax.reduce_sum, "max": lax.reduce_max, "min": lax.reduce_min}
_EXTREMES = {"max": "ReduceMax", "min": "ReduceMin", "or": "ReduceMax", "and": "ReduceMin"}
_REDUCTIONS = ordering(
    {f"reduce_{name}": functools.partial(_extreme, own) for name, own in _EXTREMES.items()}
) | narrowing(
    {
        "reduce_sum": functools.partial(_total, "ReduceSum"),
        "reduce_prod": functools.partial(_total, "ReduceProd"),
    }
)
RULES: dict[str, Rule] = {
    **{name: functools.partial(_or_neutral, rule) for name, rule in _REDUCTIONS.items()},
    **ordering({"cummax": _cumulative(lax.max), "cummin": _cumulative(lax.min)}),
    **ordering({f"reduce_window_{name}": _pooling(name) for name in ("max", "min")}),
    "argmax": functools.partial(_place_of, "ArgMax"),
    "argmin": functools.partial(_place_of, "ArgMin"),
    **narrowing(
        {
            "cumlogsumexp": _cumulative(jnp.logaddexp),
            "cumprod": _cumulative(lax.mul),
            "cumsum": _cumsum,
            "reduce_window_sum": _pooling("add"),
        }
    ),
}
