"""Operators that join the elements along some axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.formats.onnx.replay.elementwise import square_root
from nerv_jax.formats.onnx.replay.table import along, axis_in, library, number, numbers, operator
from nerv_jax.native.functions import neutral

_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Sum": lambda xp, x, **how: xp.sum(x, **how),
    "Mean": lambda xp, x, **how: xp.mean(x, **how),
    "Prod": lambda xp, x, **how: xp.prod(x, **how),
    "Max": lambda xp, x, **how: xp.max(
        x, **how, initial=None if x.size else neutral("max", x.dtype)
    ),
    "Min": lambda xp, x, **how: xp.min(
        x, **how, initial=None if x.size else neutral("min", x.dtype)
    ),
    "L1": lambda xp, x, **how: xp.sum(abs(x), **how),
    "L2": lambda xp, x, **how: square_root(xp.sum(x * x, **how).astype(np.float32)),
    "SumSquare": lambda xp, x, **how: xp.sum(x * x, **how),
    "LogSum": lambda xp, x, **how: xp.log(xp.sum(x, **how)),
    "LogSumExp": lambda xp, x, **how: jax.nn.logsumexp(x, **how),
}


def _reduce(
    name: str, x: Any, /, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    chosen = tuple(numbers(() if axes is None else axes, "axes"))
    chosen = chosen if chosen or noop_with_empty_axes else tuple(range(x.ndim))
    return _REDUCTIONS[name](library(x), x, axis=chosen, keepdims=bool(keepdims)).astype(x.dtype)


def _arg_extreme(
    name: str, x: Any, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Any:
    axis = axis_in(x.ndim, axis)
    x = along(x, axis, None, None, -1 if select_last_index else 1)
    found = getattr(library(x), name)(x, axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


def _running(name: str, x: Any, axis: Any, /, *, exclusive: int = 0, reverse: int = 0) -> Any:
    xp, axis, step = library(x), axis_in(x.ndim, axis), -1 if reverse else 1
    y = getattr(xp, name)(along(x, axis, None, None, step), axis).astype(x.dtype)
    if exclusive:
        first = xp.full_like(along(y, axis, 0, 1), name == "cumprod")
        y = xp.concatenate([first, along(y, axis, 0, -1)], axis)
    return along(y, axis, None, None, step)


def _hardmax(x: Any, axis: int) -> Any:
    return jax.nn.one_hot(jnp.argmax(x, axis), x.shape[axis], dtype=x.dtype, axis=axis)


def _normalised(function: Any, x: Any, /, *, opset: int, axis: int | None = None) -> Any:
    """Before opset 13, all the axes from `axis` on count as one."""
    axis = axis_in(x.ndim, (-1 if opset >= 13 else 1) if axis is None else axis)
    if opset >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), axis).reshape(x.shape)


for _name in _REDUCTIONS:
    operator(f"Reduce{_name}")(functools.partial(_reduce, _name))
for _name in ("ArgMax", "ArgMin"):
    operator(_name)(functools.partial(_arg_extreme, _name.lower()))
for _name in ("CumSum", "CumProd"):
    operator(_name)(functools.partial(_running, _name.lower()))
operator("Softmax")(functools.partial(_normalised, jax.nn.softmax))
operator("LogSoftmax")(functools.partial(_normalised, jax.nn.log_softmax))
operator("Hardmax")(functools.partial(_normalised, _hardmax))


@operator("TopK", outputs=2)
def _top(x: Any, /, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    def turned(y: Any) -> Any:
        return y if largest else -y if y.dtype.kind == "f" else ~y

    values, places = lax.top_k(turned(jnp.moveaxis(x, axis, -1)), number(k, "k"))
    return jnp.moveaxis(turned(values), -1, axis), jnp.moveaxis(places, -1, axis)
