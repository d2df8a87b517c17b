"""Rules for operations on bits. Opset 18 cannot reinterpret a float, so its bits are worked out."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.exporting.onnx.dtypes import narrowing, ordering, wrapped
from nerv_jax.exporting.onnx.functions import has_minus
from nerv_jax.exporting.onnx.graph import (
    Graph,
    NoForm,
    Rule,
    Tensor,
    operator,
    spelt_out,
    type_number,
)


def _power(exponent: Array, dtype: Any) -> Array:
    """The power of two for which the exponent field of a float stands."""
    info = jnp.finfo(dtype)
    fields = np.arange(2**info.nexp).clip(1, 2**info.nexp - 2)
    table = (2.0 ** (fields - 1 + info.minexp)).astype(np.float32)
    return jnp.asarray(operator("Gather", [table, exponent], [(exponent.shape, np.float32)])[0])


def _bits_of(x: Array, dtype: Any) -> Array:
    """Every NaN counts as the positive quiet one."""
    info = jnp.finfo(dtype)
    top, one = 2**info.nexp - 1, 1 << info.nmant
    size = jnp.where(jnp.isfinite(x), abs(x), 0)
    # The logarithm may be off by a little, so this is the exponent or one more.
    exponent = jnp.clip(jnp.round(jnp.log(size) / np.log(2)) + 1 - info.minexp, 1, top - 1)
    exponent = exponent.astype(np.int32)
    exponent = jnp.maximum(exponent - (size < _power(exponent, dtype)), 1)
    bits = (exponent - 1) * one + (size / _power(exponent, dtype) * one).astype(np.int32)
    bits = jnp.where(jnp.isfinite(x), bits, top * one + (x != x) * (one // 2))
    return jnp.where(has_minus(x), bits | np.int32(-(1 << info.bits - 1)), bits)


def _float_of(bits: Array, dtype: Any) -> Array:
    info = jnp.finfo(dtype)
    top, one = 2**info.nexp - 1, 1 << info.nmant
    exponent, fraction = bits >> info.nmant & top, bits & one - 1
    size = (fraction + (exponent > 0) * one) / one * _power(exponent, dtype)
    size = jnp.where(exponent == top, jnp.where(fraction == 0, np.inf, np.nan), size)
    return jnp.where(bits >> info.bits - 1 & 1 == 1, -size, size)


def total_order(x: Array) -> Array:
    """An int32 in XLA's total order of the values: -0 is below 0, and NaN above all."""
    if x.dtype != np.float32:
        return x.astype(np.int32)
    bits = _bits_of(x, x.dtype)
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _bitcast(graph: Graph, equation: Any, x: Tensor) -> Any:
    old, new = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    if old.itemsize != new.itemsize:
        raise NoForm(f"'bitcast_convert_type' from {old} to {new}")

    def function(x: Array) -> Array:
        bits = _bits_of(x, old) if jnp.issubdtype(old, jnp.floating) else x
        return _float_of(bits, new) if jnp.issubdtype(new, jnp.floating) else wrapped(bits, new)

    return graph.traced(function, x)


def _shift(direction: str, keeps_sign: bool, graph: Graph, equation: Any, *inputs: Tensor) -> Any:
    """BitShift takes only unsigned types, and leaves a shift by the width or more undefined."""
    width = 8 * equation.outvars[0].aval.dtype.itemsize

    def prepared(x: Array, count: Array) -> tuple[Array, ...]:
        x = wrapped(x, f"int{width}" if keeps_sign else f"uint{width}")
        fill = jnp.where(x < 0, -1, 0) if keeps_sign else jnp.zeros_like(x)
        return jnp.where((count < 0) | (count >= width), 0, x ^ fill), count & 31, fill

    x, count, fill = graph.traced(prepared, *inputs)
    unsigned = (graph.cast(own, np.uint32) for own in (x, count))
    shifted = graph.node("BitShift", *unsigned, direction=direction)
    return graph.node("BitwiseXor", graph.node("Cast", shifted, to=type_number(np.int32)), fill)


def _total(relation: Any) -> Rule:
    return spelt_out(lambda x, y: relation(total_order(x), total_order(y)))


RULES: dict[str, Rule] = {
    "bitcast_convert_type": _bitcast,
    **ordering({"le_to": _total(lax.le), "lt_to": _total(lax.lt)}),
} | narrowing(
    {
        "shift_left": functools.partial(_shift, "LEFT", False),
        "shift_right_arithmetic": functools.partial(_shift, "RIGHT", True),
        "shift_right_logical": functools.partial(_shift, "RIGHT", False),
    }
)
