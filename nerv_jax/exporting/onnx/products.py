"""Rules for matrix products and convolutions."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from nerv_jax.exporting.onnx.dtypes import narrowing
from nerv_jax.exporting.onnx.graph import Graph, NoForm, Tensor, held, operator, spelt_out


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
    dtype = held(dtype or left.dtype)
    if depth == 0:
        return jnp.zeros((*heads, *rows, *columns), dtype)
    inner = np.float32 if dtype == np.bool_ else dtype
    left = left.transpose(*left_heads, *left_free, *left_summed).reshape(*heads, *tall, depth)
    right = right.transpose(*right_heads, *right_summed, *right_free)
    right = right.reshape(*heads, depth, math.prod(columns))
    kind = (*heads, *tall, math.prod(columns)), inner
    (result,) = operator("MatMul", [left.astype(inner), right.astype(inner)], [kind])
    return jnp.reshape(result, (*heads, *rows, *columns)).astype(dtype)


def _convolution(graph: Graph, equation: Any, x: Tensor, kernel: Tensor) -> Any:
    options, shape = equation.params, equation.outvars[0].aval.shape
    pads = [side[end] for end in (0, 1) for side in options["padding"]]
    if any(map(export.is_symbolic_dim, (*pads, *kernel.shape))):
        raise NoForm("'conv_general_dilated' with a kernel or padding that depends on the sizes")
    if x.dtype != np.float32:
        raise NoForm(f"'conv_general_dilated' on {equation.invars[0].aval.dtype}")
    if options["batch_group_count"] != 1:
        raise NoForm("'conv_general_dilated' with groups of rows")
    x_order, kernel_order, order = options["dimension_numbers"]

    def function(x: Array, kernel: Array) -> Any:
        x = x.transpose(x_order)
        if set(options["lhs_dilation"]) != {1} or min(pads) < 0:  # which Conv cannot do
            ends = zip(options["padding"], options["lhs_dilation"], strict=True)
            config = [(min(low, 0), min(high, 0), gap - 1) for (low, high), gap in ends]
            x = lax.pad(x, np.float32(0), [(0, 0, 0)] * 2 + config)
        (y,) = operator(
            "Conv",
            [x, kernel.transpose(kernel_order)],
            [(tuple(shape[axis] for axis in order), x.dtype)],
            strides=options["window_strides"],
            dilations=options["rhs_dilation"],
            pads=tuple(max(0, int(size)) for size in pads),
            group=options["feature_group_count"],
        )
        return y.transpose(np.argsort(order).tolist())

    return graph.traced(function, x, kernel)


def _dot(graph: Graph, equation: Any, *inputs: Tensor) -> Any:
    dtype = equation.outvars[0].aval.dtype
    if held(dtype) != np.int32 and any(x.aval.dtype == np.uint32 for x in equation.invars):
        raise NoForm(f"'dot_general' from uint32 to {dtype}")
    rule = spelt_out(_product, "dimension_numbers", "preferred_element_type")
    return rule(graph, equation, *inputs)


RULES = narrowing({"conv_general_dilated": _convolution, "dot_general": _dot})
