"""Products, normalisations, and the operators of quantised models."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.formats.onnx.replay.elementwise import square_root
from nerv_jax.formats.onnx.replay.table import DTYPES, along, axis_in, operator

_INTEGERS = [0, *(code for code, dtype in DTYPES.items() if dtype.kind in "iu")]
_FLOATS = [0, *(code for code, dtype in DTYPES.items() if dtype.kind == "f")]


@operator("MatMul")
def _product(x: Any, y: Any, /) -> Any:
    return jnp.matmul(x, y)


@operator("Gemm")
def _affine(
    x: Any,
    y: Any,
    bias: Any = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    depth = max(0, x.ndim - (2 if transA else 1))
    result = lax.dot_general(x, y, (((depth,), (1 if transB else 0,)), ((), ())))
    result = result if alpha == 1 else alpha * result
    return result if bias is None or not beta else result + (bias if beta == 1 else beta * bias)


@operator("Einsum")
def _einsum(*xs: Any, equation: str) -> Any:
    return jnp.einsum(equation, *xs, optimize="greedy")


def by_channel(values: Any, like: Any, axis: int = 1) -> Any:
    return values.reshape(-1, *[1] * (like.ndim - 1 - axis))


def _standardised(x: Any, axes: Any, epsilon: float) -> tuple[Any, Any, Any]:
    mean = jnp.mean(x, tuple(axes), keepdims=True)
    factor = lax.rsqrt(jnp.mean((x - mean) ** 2, tuple(axes), keepdims=True) + epsilon)
    return (x - mean) * factor, mean, factor


@operator("BatchNormalization", training_mode=[0], spatial=[1])
def _batch_norm(
    x: Any,
    scale: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    /,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Any:
    factor = scale * lax.rsqrt(variance + epsilon)
    return (x - by_channel(mean, x)) * by_channel(factor, x) + by_channel(bias, x)


@operator("InstanceNormalization")
def _instance_norm(x: Any, scale: Any, bias: Any, /, *, epsilon: float = 1e-5) -> Any:
    y = _standardised(x, range(2, x.ndim), epsilon)[0]
    return y * by_channel(scale, x) + by_channel(bias, x)


@operator("GroupNormalization")
def _group_norm(
    x: Any, scale: Any, bias: Any, /, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    """Before opset 21, the scale and the bias are one for each group."""
    groups = x.reshape(len(x), num_groups, -1, *x.shape[2:])
    y = _standardised(groups, range(2, groups.ndim), epsilon)[0]
    scale, bias = (own.reshape(num_groups, -1, *[1] * (x.ndim - 2)) for own in (scale, bias))
    return (y * scale + bias).reshape(x.shape)


@operator("LayerNormalization", outputs=3)
def _layer_norm(
    x: Any,
    scale: Any,
    bias: Any = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    y, mean, factor = _standardised(x, range(axis_in(x.ndim, axis), x.ndim), epsilon)
    return y * scale if bias is None else y * scale + bias, mean, factor


@operator("RMSNormalization")
def _rms_norm(
    x: Any, scale: Any, /, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    axes = tuple(range(axis_in(x.ndim, axis), x.ndim))
    return x * lax.rsqrt(jnp.mean(x * x, axes, keepdims=True) + epsilon) * scale


@operator("MeanVarianceNormalization")
def _mean_variance_norm(x: Any, /, *, axes: Any = (0, 2, 3), epsilon: float = 1e-9) -> Any:
    centred = x - jnp.mean(x, tuple(axes), keepdims=True)
    return centred / (square_root(jnp.mean(centred**2, tuple(axes), keepdims=True)) + epsilon)


@operator("LpNormalization", p=(1, 2))
def _length_norm(x: Any, /, *, axis: int = -1, p: int = 2) -> Any:
    total = jnp.sum(abs(x) ** p, axis, keepdims=True)
    return x / jnp.where(total == 0, 1, total if p == 1 else square_root(total))


@operator("LRN")
def _local_norm(
    x: Any, /, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    others = x.ndim - 2
    padding = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * others]
    total = lax.reduce_window(x * x, 0.0, lax.add, (1, size, *[1] * others), [1] * x.ndim, padding)
    return x / (bias + alpha / size * total) ** beta


def _spread(values: Any, x: Any, axis: int, block: int) -> Any:
    """A scale or a zero point, for all of `x`, for each place on an axis, or for blocks on it."""
    if values.size == 1:
        return values.reshape(())
    axis = axis_in(x.ndim, axis)
    if not block:
        return by_channel(values, x, axis)
    return along(jnp.repeat(values, min(block, x.shape[axis]), axis), axis, 0, x.shape[axis])


@operator("QuantizeLinear", output_dtype=_INTEGERS, precision=_FLOATS)
def quantised(
    x: Any,
    scale: Any,
    zero: Any = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Any:
    zero = np.zeros((), DTYPES[output_dtype or 2]) if zero is None else zero
    levels = jnp.rint(x / _spread(scale, x, axis, block_size)) + _spread(zero, x, axis, block_size)
    return jnp.clip(levels, np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max).astype(zero.dtype)


@operator("DequantizeLinear", output_dtype=_FLOATS)
def _dequantise(
    x: Any,
    scale: Any,
    zero: Any = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    levels = less_zero(x, None if zero is None else _spread(zero, x, axis, block_size))
    return levels.astype(np.float32) * _spread(scale, x, axis, block_size)


@operator("DynamicQuantizeLinear", outputs=3)
def _quantise_by_range(x: Any, /) -> Any:
    low, high = jnp.minimum(x.min(), 0), jnp.maximum(x.max(), 0)
    scale = jnp.where(high == low, 1, (high - low) / 255)
    zero = jnp.rint(jnp.clip(-low / scale, 0, 255)).astype(np.uint8)
    return quantised(x, scale, zero), scale, zero


def less_zero(x: Any, zero: Any) -> Any:
    return x.astype(np.int32) if zero is None else x.astype(np.int32) - zero.astype(np.int32)


@operator("QLinearMatMul")
def _quantised_product(*inputs: Any) -> Any:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    x_scale = x_scale[:, None] if x_scale.ndim == 1 and x_scale.size > 1 else x_scale
    return quantised(_integer_product(x, y, x_zero, y_zero) * (x_scale * y_scale), scale, zero)


@operator("MatMulInteger")
def _integer_product(x: Any, y: Any, x_zero: Any = None, y_zero: Any = None, /) -> Any:
    is_by_row = x_zero is not None and x_zero.ndim == 1 and math.prod(x_zero.shape) > 1
    return jnp.matmul(less_zero(x, x_zero[:, None] if is_by_row else x_zero), less_zero(y, y_zero))
