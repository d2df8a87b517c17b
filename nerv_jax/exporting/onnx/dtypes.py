"""Casts, and rules for the types that a graph holds in wider ones (see `graph.held`)."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax.exporting.onnx.graph import Graph, Rule, Tensor, held, operator, type_number

TOP_BIT = np.int32(-(2**31))


def wrapped(x: Array, dtype: Any) -> Array:
    """An int32 cut to the bits of an integer type."""
    info = jnp.iinfo(dtype)
    if info.bits == 32:
        return x
    mask = (1 << info.bits) - 1
    return ((x - info.min) & mask) + info.min if info.min else x & mask


def narrowed(graph: Graph, x: Tensor, dtype: Any) -> Tensor:
    """A wide value rounded or wrapped to one of `dtype`."""
    if dtype == x.dtype:
        return x
    if x.dtype == np.float32:
        return graph.cast(graph.cast(x, dtype), x.dtype)
    return graph.traced(functools.partial(wrapped, dtype=dtype), x)[0]


def narrowing(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """These rules of one result, which they compute in the wide type."""

    def narrow(rule: Rule, graph: Graph, equation: Any, *inputs: Tensor) -> Tensor:
        (y,) = graph.results(rule, equation, inputs)
        return narrowed(graph, y, equation.outvars[0].aval.dtype)

    return {name: functools.partial(narrow, rule) for name, rule in rules.items()}


def ordering(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """These rules that compare. With its top bit flipped, a uint32 is in order as an int32."""

    def order(rule: Rule, graph: Graph, equation: Any, *inputs: Tensor) -> list[Tensor]:
        def flipped(atom: Any, x: Tensor) -> Tensor:
            return graph.traced(lambda x: x ^ TOP_BIT, x)[0] if atom.aval.dtype == np.uint32 else x

        results = graph.results(rule, equation, list(map(flipped, equation.invars, inputs)))
        return list(map(flipped, equation.outvars, results))

    return {name: functools.partial(order, rule) for name, rule in rules.items()}


def _saturated(x: Array, dtype: Any) -> Array:
    """Cast leaves NaN and what is out of range undefined. JAX gives 0 and the nearest integer."""

    def cast(x: Array) -> Array:
        kinds = [(x.shape, np.int32)]
        return jnp.asarray(operator("Cast", [x], kinds, to=type_number(np.int32))[0])

    info = jnp.iinfo(dtype)
    is_over = x >= float(info.max + 1)
    x = jnp.where(is_over | (x != x), 0, jnp.maximum(x, float(info.min)))
    if dtype == np.uint32:
        x = jnp.where(x >= 2.0**31, x - 2.0**32, x)
    return jnp.where(is_over, np.array(info.max).astype(np.int32), cast(x))


def convert(graph: Graph, equation: Any, x: Tensor) -> Tensor:
    old, new = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    value = graph.scalar_value(x)
    if value in (0, 1):  # as `jnp.where` converts its Python numbers; rules look for constants
        return x._replace(name=graph.constant(value, held(new)), dtype=held(new))
    if x.dtype == np.float32 and held(new) == np.int32:
        return graph.traced(functools.partial(_saturated, dtype=new), x)[0]
    if old == np.uint32 and held(new) == np.float32:
        (y,) = graph.traced(lambda x: (x >> 16 & 0xFFFF) * 65536.0 + (x & 0xFFFF), x)
    else:
        y = graph.cast(x, held(new))
    return y if old == new else narrowed(graph, y, new)
