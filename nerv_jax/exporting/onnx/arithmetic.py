"""Rules for operations on each element."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.exporting.onnx import functions
from nerv_jax.exporting.onnx.dtypes import TOP_BIT, convert, narrowing, ordering
from nerv_jax.exporting.onnx.graph import Graph, Rule, Tensor, alike, spelt_out

_SAME = """abs acos acosh add asin asinh atan atanh ceil cos cosh exp floor log mul neg pow sin
    sinh sqrt sub tan tanh"""
_OPERATORS = {name: name.title() for name in _SAME.split()} | {"add_any": "Add"}
_RELATIONS = {"ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"}


def _each(name: str, graph: Graph, equation: Any, *inputs: Tensor, **attributes: Any) -> Tensor:
    """ONNX broadcasts by itself, so no input is expanded."""
    stored = jnp.broadcast_shapes(*(x.stored for x in inputs))
    result = graph.node(name, *(x.name for x in inputs), **attributes)
    return Tensor.of(result, equation.outvars[0].aval)._replace(stored=stored)


def _plain(name: str, graph: Graph, equation: Any, *inputs: Tensor) -> Tensor:
    if inputs[0].dtype != bool:
        return _each(name, graph, equation, *inputs)
    y = _each(name, graph, equation, *(graph.cast(x, np.int32) for x in inputs))
    if name in _RELATIONS.values():
        return y
    return graph.cast(y._replace(dtype=np.dtype(np.int32)), bool)


def _logic(name: str, graph: Graph, equation: Any, *inputs: Tensor) -> Tensor:
    if inputs[0].dtype != bool:
        return _each(f"Bitwise{name}", graph, equation, *inputs)
    if name == "Not":
        return _opposite(graph, *inputs)
    return _each(name, graph, equation, *inputs)


def _opposite(graph: Graph, mask: Tensor) -> Tensor:
    """ONNX Runtime would drop a Not by swapping the sides of a Where, which `_select` chose."""
    return mask._replace(name=graph.node("Xor", mask.name, graph.constant(True, bool)))


def _select(graph: Graph, equation: Any, which: Tensor, *cases: Tensor) -> Any:
    """ONNX Runtime's Where turns -0 from its first side into 0, unless the mask covers rows."""
    if which.dtype != bool or len(cases) == 1:
        return graph.traced(lambda n, *xs: _chain(n, xs), which, *cases)
    no, yes = cases
    if (known := graph.scalar_value(which)) is not None:
        return yes if known else no
    if yes.dtype == bool:  # few runtimes have Where for booleans
        return graph.traced(lambda mask, no, yes: (mask & yes) | (~mask & no), which, *cases)
    where = functools.partial(_each, "Where", graph, equation)
    if yes.dtype != np.float32 or not graph.keeps_minus_zero or is_no_minus_zero(graph, yes):
        return where(which, yes, no)
    if is_no_minus_zero(graph, no):
        covers_rows = which.stored[-1:] in ((), (1,)) and yes.stored[-1:] not in ((), (1,))
        return where(which, yes, no) if covers_rows else where(_opposite(graph, which), no, yes)
    one = graph.filled(yes, 1)
    sides = where(_opposite(graph, which), one, yes), where(which, one, no)
    return _each("Mul", graph, equation, *sides)


def is_no_minus_zero(graph: Graph, x: Tensor) -> bool:
    """Whether `x` is filled with a known number, other than -0."""
    value = graph.scalar_value(x)
    return value is not None and (value != 0 or not np.signbit(value))


def _chain(which: Array, cases: tuple[Array, ...]) -> Array:
    return (
        cases[0]
        if len(cases) == 1
        else jnp.where(which == 0, cases[0], _chain(which - 1, cases[1:]))
    )


def _extreme(name: str, graph: Graph, equation: Any, x: Tensor, y: Tensor) -> Any:
    """Of two zeros, ONNX's Max and Min may give either."""
    result, values = _plain(name, graph, equation, x, y), list(map(graph.scalar_value, (x, y)))
    if x.dtype != np.float32 or not graph.keeps_minus_zero or any(values):
        return result
    if name == "Max" and (is_no_minus_zero(graph, x) or is_no_minus_zero(graph, y)):
        return _each("Abs", graph, equation, result)

    def mended(x: Array, y: Array, result: Array) -> Array:
        has_minus = (jnp.logical_and if name == "Max" else jnp.logical_or)(1 / x < 0, 1 / y < 0)
        return jnp.where((x == 0) & (y == 0), jnp.where(has_minus, -abs(x), abs(x)), result)

    return graph.traced(mended, x, y, result)


def _clamp(graph: Graph, equation: Any, low: Tensor, x: Tensor, high: Tensor) -> Any:
    if x.dtype == np.int32 and not low.stored and not high.stored:
        return _each("Clip", graph, equation, x, low, high)
    return graph.traced(lambda low, x, high: lax.min(lax.max(x, low), high), low, x, high)


def _differ(graph: Graph, equation: Any, x: Tensor, y: Tensor) -> Tensor:
    if x == y and x.dtype == np.float32:
        return _each("IsNaN", graph, equation, x)
    return _opposite(graph, _each("Equal", graph, equation, x, y))


def _sign(graph: Graph, equation: Any, x: Tensor) -> Any:
    if equation.invars[0].aval.dtype == np.uint32:
        return graph.traced(lambda x: (x != 0).astype(x.dtype), x)
    return graph.traced(lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)), x)


def _quotient(x: Array, y: Array) -> Array:
    """XLA's, also where the processor would trap: by 0, and the lowest integer by -1."""
    quotient = alike("Div", x, jnp.where((y == 0) | (y == -1), 1, y))
    return jnp.where(y == 0, -1, jnp.where(y == -1, -x, quotient))


def _unsigned_quotient(x: Array, y: Array) -> Array:
    """Half of `x` fits an int32, and twice its quotient is at most one short."""
    near = jnp.where(y > 0, 2 * _quotient(lax.shift_right_logical(x, 1), y), 0)
    return jnp.where(y == 0, -1, near + ((x - near * y) ^ TOP_BIT >= y ^ TOP_BIT))


def _divide(graph: Graph, equation: Any, x: Tensor, y: Tensor) -> Any:
    if equation.invars[0].aval.dtype == np.uint32:
        return graph.traced(_unsigned_quotient, x, y)
    if x.dtype == np.float32 or graph.scalar_value(y) not in (None, 0, -1):
        return _each("Div", graph, equation, x, y)
    return graph.traced(_quotient, x, y)


def _remainder(graph: Graph, equation: Any, x: Tensor, y: Tensor) -> Any:
    if x.dtype == np.float32:
        return _each("Mod", graph, equation, x, y, fmod=1)
    (quotient,) = graph.results(_divide, equation, [x, y])
    return graph.traced(lambda x, y, quotient: x - y * quotient, x, y, quotient)


RULES: dict[str, Rule] = {
    **narrowing(
        {
            **{name: functools.partial(_plain, own) for name, own in _OPERATORS.items()},
            **{name: spelt_out(function) for name, function in functions.SPELT_OUT.items()},
            **{n: functools.partial(_logic, n.title()) for n in ("and", "or", "xor", "not")},
            "div": _divide,
            "integer_pow": spelt_out(functions.integer_pow, "y"),
            "rem": _remainder,
        }
    ),
    **ordering(
        {
            **{name: functools.partial(_plain, own) for name, own in _RELATIONS.items()},
            "clamp": _clamp,
            "max": functools.partial(_extreme, "Max"),
            "min": functools.partial(_extreme, "Min"),
        }
    ),
    "convert_element_type": convert,
    "eq": functools.partial(_each, "Equal"),
    "ne": _differ,
    "round": spelt_out(functions.rounded, "rounding_method"),
    "select_n": _select,
    "sign": _sign,
}
