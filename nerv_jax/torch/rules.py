"""ATen's operations as JAX's, with PyTorch's gradients at kinks and ties.

A rule takes ATen's arguments, and also serves the form in place. Its results are then given the
type and the shape that PyTorch's had.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.torch.memory import overlaid

Rules = dict[str, Callable[..., Any]]

# Keywords that change no value, or only the result's type.
IGNORED = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}
# Operations whose second argument, if a float, is given anew at each call.
WITH_NUMBERS = {"add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge"}


def _scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _added(x: Any, product: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    return _scaled(product, alpha) + _scaled(x, beta) if beta else _scaled(product, alpha)


def _abs(x: Any) -> Any:
    return jnp.where(x == 0, 0, jnp.abs(x))


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else jnp.where((x < low) | (low != low), low, x)
    return x if high is None else jnp.where((x > high) | (high != high), high, x)


def _hardtanh(x: Any, low: float = -1, high: float = 1) -> Any:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return lax.stop_gradient(jnp.floor_divide(x, y))
    if rounding_mode and jnp.issubdtype(jnp.result_type(x, y), jnp.integer):
        return lax.div(x, jnp.asarray(y, x.dtype))
    return jnp.trunc(x / y) if rounding_mode else x / y


def _power(x: Any, y: Any) -> Any:
    return x ** (int(y) if isinstance(y, float) and y.is_integer() else y)


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    scaled = _scaled(x, beta)
    return jnp.where(scaled > threshold, x, _scaled(jax.nn.softplus(scaled), 1 / beta))


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    below = jnp.expm1(_scaled(jnp.where(x > 0, 0, x), input_scale))
    return _scaled(jnp.where(x > 0, x, _scaled(below, alpha)), scale)


def _axes(x: Any, dim: Any) -> tuple[int, ...] | None:
    """None for all, which ATen also spells as an empty list."""
    return None if dim is None or dim == [] or not x.ndim else tuple(np.atleast_1d(dim).tolist())


def _reducing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False, dtype=None: function(x, _axes(x, dim))


def _variance(x: Any, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    return jnp.var(x, _axes(x, dim), ddof=1 if correction is None else correction)


def _root(x: Any, degree: float = 2) -> Any:
    """With no gradient at zero."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(safe) if degree == 2 else safe ** (1 / degree))


def _norm(
    x: Any, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    axes = _axes(x, dim)
    if math.isinf(order):
        return (jnp.max if order > 0 else jnp.min)(_abs(x), axes)
    if order == 0:
        return (x != 0).sum(axes)
    return _root(_power(x if order == 2 else _abs(x), order).sum(axes), order)


def _extreme(reduce: Any, find: Any, of_two: Any, x: Any, dim: Any = None, *_: Any) -> Any:
    """Along an axis, the gradient goes to the first of equals alone."""
    if not isinstance(dim, int):
        return reduce(x) if dim is None else of_two(x, dim)
    index = find(x, dim, keepdims=True)
    is_chosen = lax.broadcasted_iota(index.dtype, x.shape, dim % x.ndim) == index
    return jnp.where(is_chosen, x, 0).sum(dim), index


def _normalised(x: Any, axes: Sequence[int], eps: float) -> tuple[Any, Any, Any, Any]:
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    mean = x.mean(axes, keepdims=True)
    variance = ((x - mean) ** 2).mean(axes, keepdims=True)
    scale = lax.rsqrt(variance + eps)
    return (x - mean) * scale, mean, scale, variance


def _affine(x: Any, weight: Any, bias: Any, shape: Sequence[int]) -> Any:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _channels(x: Any) -> tuple[int, ...]:
    return (-1, *[1] * (x.ndim - 2))


def _layer_norm(x: Any, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    y, mean, scale, _ = _normalised(x, tuple(range(-len(shape), 0)), eps)
    return _affine(y, weight, bias, shape), mean, scale


def _group_norm(x: Any, weight: Any, bias: Any, rows: int, *sizes: Any) -> Any:
    *_, groups, eps = sizes
    y, mean, scale, _ = _normalised(x.reshape(rows, groups, -1), (2,), eps)
    return _affine(y.reshape(x.shape), weight, bias, _channels(x)), mean, scale


def _batch_norm(x: Any, weight: Any, bias: Any, old_mean: Any, old_variance: Any, *how: Any) -> Any:
    (is_training, momentum, eps), shape = how, _channels(x)
    if not is_training:
        y = (x - old_mean.reshape(shape)) * lax.rsqrt(old_variance.reshape(shape) + eps)
        return _affine(y, weight, bias, shape), jnp.zeros(0), jnp.zeros(0)
    y, mean, scale, variance = _normalised(x, (0, *range(2, x.ndim)), eps)
    results = [_affine(y, weight, bias, shape), mean, scale]
    if old_mean is not None:
        count = x.size // x.shape[1]
        for old, new in ((old_mean, mean), (old_variance, variance * count / (count - 1))):
            results.append(lax.stop_gradient(old + momentum * (new.ravel() - old)))
    return results


def _convolution(x: Any, weight: Any, bias: Any, *how: Any) -> Any:
    strides, padding, dilation, is_transposed, _, groups = how
    if is_transposed:
        raise NotImplementedError("it is transposed")
    strides, padding, dilation = (np.broadcast_to(v, x.ndim - 2).tolist() for v in how[:3])
    y = lax.conv_general_dilated(
        x, weight, strides, [(n, n) for n in padding], None, dilation, feature_group_count=groups
    )
    return _affine(y, None, bias, _channels(y))


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim)


def _split(x: Any, size: int, dim: int = 0) -> Any:
    return jnp.split(x, np.arange(size, x.shape[dim], size), dim)


def _split_by_sizes(x: Any, sizes: list[int], dim: int = 0) -> Any:
    return jnp.split(x, np.cumsum(sizes)[:-1], dim)


def _pad(x: Any, sizes: list[int], value: Any = 0) -> Any:
    last = [(low, high, 0) for low, high in zip(sizes[::2], sizes[1::2], strict=True)]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(last)) + last[::-1])


def _key(indices: list[Any]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype in (bool, np.uint8) for index in indices):
        raise NotImplementedError("a mask gives a shape that depends on values; use torch.where")
    return tuple(slice(None) if index is None else _bounded(index) for index in indices)


def _bounded(index: Any) -> Any:
    """JAX narrows an index to 32 bits, which could wrap it into range."""
    return jnp.clip(index, -(2**31), 2**31 - 1) if index.dtype == np.int64 else index


def _put(x: Any, indices: list[Any], values: Any, accumulate: bool = False) -> Any:
    if len(indices) == 1 and indices[0].dtype == bool and values.size == 1:
        mask = indices[0].reshape(indices[0].shape + (1,) * (x.ndim - indices[0].ndim))
        return jnp.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    return (x.at[_key(indices)].add if accumulate else x.at[_key(indices)].set)(values)


def _taken(x: Any, dim: int, index: Any) -> Any:
    """An index out of range gives NaN, where PyTorch would raise."""
    key = (slice(None),) * (dim % x.ndim) + (_bounded(index),)
    return x.at[key].get(mode="fill", wrap_negative_indices=False)


def _embedding(table: Any, ids: Any, padding: int = -1, *others: bool) -> Any:
    if any(others):
        raise NotImplementedError("its gradient is sparse or scaled")
    rows = _taken(table, 0, ids)
    is_padding = (ids == padding)[..., None]
    return rows if padding < 0 else jnp.where(is_padding, lax.stop_gradient(rows), rows)


def _along(x: Any, dim: int, index: Any) -> Any:
    key: list[Any] = list(np.indices(index.shape, sparse=True))
    key[dim] = _bounded(index)
    return x.at[tuple(key)]


def _gather(x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    return _along(x, dim, index).get(mode="fill", wrap_negative_indices=False)


def _scatter(x: Any, dim: int, index: Any, values: Any) -> Any:
    return _along(x, dim, index).set(_cut_to(values, index))


def _cut_to(values: Any, index: Any) -> Any:
    return values[tuple(map(slice, index.shape))] if jnp.ndim(values) else values


_NAMED_ALIKE = (
    "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh asin acos atan asinh "
    "acosh atanh atan2 floor ceil trunc sign reciprocal maximum minimum logaddexp remainder fmod "
    "bitwise_and bitwise_or bitwise_xor bitwise_not"
)
# Their arrays are given the result's type first.
ARITHMETIC: Rules = {name: getattr(jnp, name) for name in _NAMED_ALIKE.split()} | {
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _divide,
    "floor_divide": functools.partial(_divide, rounding_mode="floor"),
    "pow": _power,
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "round": lambda x, decimals=0: jnp.round(x, decimals),
    "addcmul": lambda x, y, z, value=1: x + _scaled(y * z, value),
    "addcdiv": lambda x, y, z, value=1: x + _scaled(y / z, value),
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "heaviside": jnp.heaviside,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "glu": jax.nn.glu,
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, x * slope),
    "_prelu_kernel": lambda x, slope: jnp.where(x > 0, x, x * slope),
    "threshold": lambda x, limit, value: jnp.where(x <= limit, value, x),
    "softplus": _softplus,
    "softshrink": lambda x, size=0.5: jnp.where(abs(x) <= size, 0, x - jnp.sign(x) * size),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "log_sigmoid_forward": lambda x: (jax.nn.log_sigmoid(x), x),
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "_safe_softmax": lambda x, dim, *_: jax.nn.softmax(x, dim, where=x != -np.inf),
    "mse_loss": lambda x, y, how=1: (jnp.asarray, jnp.mean, jnp.sum)[how]((x - y) ** 2),
    "sgn": jnp.sign,
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    "sum": _reducing(jnp.sum),
    "mean": _reducing(jnp.mean),
    "prod": _reducing(jnp.prod),
    "amax": _reducing(jnp.max),
    "amin": _reducing(jnp.min),
    "logsumexp": _reducing(jax.nn.logsumexp),
    "cumsum": lambda x, dim, dtype=None: jnp.cumsum(x, dim),
    "cumprod": lambda x, dim, dtype=None: jnp.cumprod(x, dim),
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), jnp.matmul),
    **dict.fromkeys(
        ("addmm", "baddbmm", "addmv"), lambda x, y, z, **factors: _added(x, y @ z, **factors)
    ),
}
COMPARISONS: Rules = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
# Their results are broadcast to the shape of PyTorch's.
FILLS: Rules = {
    **dict.fromkeys(
        ("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty"),
        lambda *_, **__: 0,
    ),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_, **__: 1),
    **dict.fromkeys(("full", "full_like", "fill", "copy"), lambda _, x, *__, **___: x),
    **dict.fromkeys(("scalar_tensor", "expand"), lambda x, *_, **__: x),
    "new_full": lambda _, __, x, **___: x,
}
_RANDOM: Rules = {
    **dict.fromkeys(("rand", "rand_like", "randn", "randn_like"), lambda _, noise, **__: noise),
    "bernoulli": lambda x, p=None, *, noise: noise < (x if p is None else p),
    "bernoulli_": lambda _, p=0.5, *, noise: noise < p,
    "uniform": lambda _, low=0, high=1, *, noise: low + (high - low) * noise,
    "exponential": lambda _, rate=1, *, noise: -jnp.log1p(-noise) / rate + 1e-30,
    "normal": lambda mean, std=1, *_, noise, **__: lax.stop_gradient(mean + std * noise),
    "normal_": lambda _, mean=0, std=1, *, noise: mean + std * noise,
}
# PyTorch's function that draws the `noise` of each.
DRAWS = {name: "randn" if name.startswith(("randn", "normal")) else "rand" for name in _RANDOM}
_SAME_ELEMENTS = "view _unsafe_view squeeze unsqueeze alias clone lift_fresh _to_copy"
RULES: Rules = {
    **ARITHMETIC,
    **COMPARISONS,
    **FILLS,
    **_RANDOM,
    **dict.fromkeys(_SAME_ELEMENTS.split(), lambda x, *_, **__: x),
    "overlaid": overlaid,
    "detach": lax.stop_gradient,
    "abs": _abs,
    "isnan": jnp.isnan,
    "logical_not": jnp.logical_not,
    "logical_and": jnp.logical_and,
    "logical_or": jnp.logical_or,
    "logical_xor": jnp.logical_xor,
    "where": jnp.where,
    "masked_fill": lambda x, mask, value: jnp.where(mask, value, x),
    "any": _reducing(jnp.any),
    "all": _reducing(jnp.all),
    "argmax": lambda x, dim=None, keepdim=False: jnp.argmax(x, dim),
    "argmin": lambda x, dim=None, keepdim=False: jnp.argmin(x, dim),
    "max": functools.partial(_extreme, jnp.max, jnp.argmax, jnp.maximum),
    "min": functools.partial(_extreme, jnp.min, jnp.argmin, jnp.minimum),
    "var": _variance,
    "std": lambda *given, **options: _root(_variance(*given, **options)),
    "linalg_vector_norm": _norm,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "convolution": _convolution,
    "t": jnp.transpose,
    "permute": jnp.transpose,
    "transpose": jnp.swapaxes,
    "flip": jnp.flip,
    "roll": lambda x, shifts, dims=(): jnp.roll(x, shifts, tuple(dims) or None),
    "repeat": jnp.tile,
    "tril": jnp.tril,
    "triu": jnp.triu,
    "diagonal": jnp.diagonal,
    "slice": _slice,
    "select": lambda x, dim, index: lax.index_in_dim(x, index, dim),
    "unbind": lambda x, dim=0: _split(x, 1, dim),
    **dict.fromkeys(("split", "unsafe_split"), _split),
    **dict.fromkeys(("split_with_sizes", "unsafe_split_with_sizes"), _split_by_sizes),
    "cat": lambda xs, dim=0: jnp.concatenate(xs, dim),
    "stack": jnp.stack,
    "constant_pad_nd": _pad,
    "index": lambda x, indices: x.at[_key(indices)].get(mode="fill"),
    "index_put": _put,
    "index_select": _taken,
    "embedding": _embedding,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, y: _along(x, dim, index).add(_cut_to(y, index)),
}
