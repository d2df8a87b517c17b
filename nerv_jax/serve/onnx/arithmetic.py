"""Rules for operations on each element, reductions and products."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.serve.onnx.graph import Graph, NoForm, Rule, Tensor, operator, type_number

_SAME = """abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log max min mul
    neg sign sin sinh sqrt sub tan tanh"""
_OPERATORS = {name: name.title() for name in _SAME.split()} | {
    "add_any": "Add",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
    "pow": "Pow",
}


def _expm1(x: Array) -> Array:
    return jnp.where(abs(x) < 0.5, jnp.tanh(x / 2) * (jnp.exp(x) + 1), jnp.exp(x) - 1)


def _log1p(x: Array) -> Array:
    """Near zero, `1 + x` would round x away, so it takes a series in `x / (2 + x)`."""
    s = x / (2 + x)
    return jnp.where(abs(x) < 0.1, 2 * s * (1 + s * s * (1 / 3 + s * s / 5)), jnp.log(1 + x))


def _integer_pow(x: Array, y: int) -> Array:
    power = functools.reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / power if y < 0 else power


def _round(x: Array, rounding_method: Any) -> Array:
    (even,) = operator("Round", [x], [(x.shape, x.dtype)])
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return jnp.asarray(even)
    return jnp.where(abs(x - even) == 0.5, x + jnp.sign(x) / 2, even)


def _remainder(x: Array, y: Array) -> Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        return x - y * lax.div(x, y)
    x, y = jnp.broadcast_arrays(x, y)
    return jnp.asarray(operator("Mod", [x, y], [(x.shape, x.dtype)], fmod=1)[0])


def _atan2(y: Array, x: Array) -> Array:
    turn = jnp.where(x < 0, jnp.where(y < 0, -math.pi, math.pi), 0)
    return jnp.where((x == 0) & (y == 0), 0, jnp.arctan(y / x) + turn)


_SPELT_OUT: dict[str, Callable[..., Any]] = {
    "atan2": _atan2,
    "cbrt": lambda x: jnp.sign(x) * abs(x) ** (1 / 3),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "erfc": lambda x: 1 - lax.erf(x),
    "exp2": lambda x: jnp.exp(x * math.log(2)),
    "expm1": _expm1,
    "is_finite": lambda x: abs(x) < np.inf,
    "log1p": _log1p,
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),  # ONNX Runtime's Sigmoid is 0 below -18
    "ne": lambda x, y: ~lax.eq(x, y),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "rem": _remainder,
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "square": lambda x: x * x,
}


def spelt_out(function: Callable[..., Any], *options: str) -> Rule:
    """The rule that traces `function` of the inputs and of these options of the equation."""

    def rule(graph: Graph, equation: Any, *inputs: Tensor) -> Any:
        chosen = [equation.params[name] for name in options]
        return graph.traced(lambda *arrays: function(*arrays, *chosen), *inputs)

    return rule


def _each(name: str, graph: Graph, equation: Any, *inputs: Tensor, **attributes: Any) -> Tensor:
    """ONNX broadcasts by itself, so no input is expanded."""
    kind = equation.outvars[0].aval
    stored = jnp.broadcast_shapes(*(x.stored for x in inputs))
    result = graph.node(name, *(x.name for x in inputs), **attributes)
    return Tensor.of(result, kind)._replace(stored=stored)


def _plain(name: str, graph: Graph, equation: Any, *inputs: Tensor) -> Any:
    if inputs[0].dtype != bool or name == "Equal":
        return _each(name, graph, equation, *inputs)
    function, dtype = equation.primitive.bind, equation.outvars[0].aval.dtype
    return graph.traced(lambda *xs: function(*(x.astype(int) for x in xs)).astype(dtype), *inputs)


def _logic(name: str, graph: Graph, equation: Any, *inputs: Tensor) -> Tensor:
    return _each(name if inputs[0].dtype == bool else f"Bitwise{name}", graph, equation, *inputs)


def _convert(graph: Graph, equation: Any, x: Tensor) -> Tensor:
    dtype = equation.outvars[0].aval.dtype
    if "c" in (dtype.kind, x.dtype.kind):
        raise NoForm(f"'convert_element_type' from {x.dtype} to {dtype}")
    return x if dtype == x.dtype else _each("Cast", graph, equation, x, to=type_number(dtype))


def _select(graph: Graph, equation: Any, which: Tensor, *cases: Tensor) -> Any:
    if which.dtype != bool:
        return graph.traced(lambda n, *xs: _chain(n, xs), which, *cases)
    if cases[0].dtype == bool:  # few runtimes have Where for booleans
        return graph.traced(lambda mask, no, yes: (mask & yes) | (~mask & no), which, *cases)
    return _each("Where", graph, equation, which, *cases[::-1])


def _chain(which: Array, cases: tuple[Array, ...]) -> Array:
    return (
        cases[0]
        if len(cases) == 1
        else jnp.where(which == 0, cases[0], _chain(which - 1, cases[1:]))
    )


def _reduce(name: str, graph: Graph, equation: Any, x: Tensor) -> Any:
    axes = equation.params["axes"]
    if x.dtype == bool:
        reduce = jnp.max if name == "ReduceMax" else jnp.min
        return graph.traced(lambda x: reduce(x.astype(int), axes) > 0, x)
    return graph.node(name, x, graph.sizes(axes), keepdims=0, noop_with_empty_axes=1)


def _place_of(name: str, graph: Graph, equation: Any, x: Tensor) -> str:
    values = graph.node("Cast", x, to=type_number(np.int32)) if x.dtype == bool else x
    place = graph.node(name, values, axis=equation.params["axes"][0], keepdims=0)
    return graph.node("Cast", place, to=type_number(np.int32))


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


def _product(left: Array, right: Array, numbers: Any, dtype: Any) -> Array:
    """As `[heads, rows, depth] @ [heads, depth, columns]`, with a weight left two-dimensional."""
    (left_summed, right_summed), (left_heads, right_heads) = numbers
    left_free = [a for a in range(left.ndim) if a not in (*left_summed, *left_heads)]
    right_free = [a for a in range(right.ndim) if a not in (*right_summed, *right_heads)]
    heads, rows = [left.shape[a] for a in left_heads], [left.shape[a] for a in left_free]
    depth, columns = (
        math.prod(left.shape[a] for a in left_summed),
        [right.shape[a] for a in right_free],
    )
    tall = [math.prod(rows)] if heads or not rows else rows
    dtype = dtype or left.dtype
    left = left.transpose(*left_heads, *left_free, *left_summed).reshape(*heads, *tall, depth)
    right = right.transpose(*right_heads, *right_summed, *right_free)
    right = right.reshape(*heads, depth, math.prod(columns))
    kind = (*heads, *tall, math.prod(columns)), dtype
    (result,) = operator("MatMul", [left.astype(dtype), right.astype(dtype)], [kind])
    return jnp.reshape(result, (*heads, *rows, *columns))


def _convolution(graph: Graph, equation: Any, x: Tensor, kernel: Tensor) -> Any:
    options, shape = equation.params, equation.outvars[0].aval.shape
    pads = [int(side[end]) for end in (0, 1) for side in options["padding"]]
    if set(options["lhs_dilation"]) != {1} or options["batch_group_count"] != 1 or min(pads) < 0:
        raise NoForm("'conv_general_dilated' with these options")
    x_order, kernel_order, order = options["dimension_numbers"]

    def function(x: Array, kernel: Array) -> Any:
        (y,) = operator(
            "Conv",
            [x.transpose(x_order), kernel.transpose(kernel_order)],
            [(tuple(shape[axis] for axis in order), x.dtype)],
            strides=options["window_strides"],
            dilations=options["rhs_dilation"],
            pads=tuple(pads),
            group=options["feature_group_count"],
        )
        return y.transpose(np.argsort(order).tolist())

    return graph.traced(function, x, kernel)


RULES: dict[str, Rule] = {
    **{name: functools.partial(_plain, own) for name, own in _OPERATORS.items()},
    **{name: spelt_out(function) for name, function in _SPELT_OUT.items()},
    **{name: functools.partial(_logic, name.title()) for name in ("and", "or", "xor", "not")},
    **{
        f"reduce_{name}": functools.partial(_reduce, f"Reduce{name.title()}")
        for name in ("sum", "max", "min", "prod")
    },
    "reduce_and": functools.partial(_reduce, "ReduceMin"),
    "reduce_or": functools.partial(_reduce, "ReduceMax"),
    "argmax": functools.partial(_place_of, "ArgMax"),
    "argmin": functools.partial(_place_of, "ArgMin"),
    "conv_general_dilated": _convolution,
    "convert_element_type": _convert,
    "cumlogsumexp": _cumulative(jnp.logaddexp),
    "cummax": _cumulative(lax.max),
    "cummin": _cumulative(lax.min),
    "cumprod": _cumulative(lax.mul),
    "cumsum": _cumsum,
    "dot_general": spelt_out(_product, "dimension_numbers", "preferred_element_type"),
    "integer_pow": spelt_out(_integer_pow, "y"),
    "round": spelt_out(_round, "rounding_method"),
    "select_n": _select,
}
