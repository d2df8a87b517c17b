"""Operators on each element alone."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.formats.onnx.replay.table import (
    DTYPES,
    cast,
    is_known,
    known,
    library,
    operator,
    within_limit,
)

_NAMESAKES = """Abs Ceil Floor Sign Exp Expm1 Log Log1p Sin Cos Tan Sinh Cosh Tanh IsNaN Add Equal
    Greater Less"""
_IN_NUMPY = {name: name.lower() for name in _NAMESAKES.split()} | {
    "Asin": "arcsin", "Acos": "arccos", "Atan": "arctan", "Asinh": "arcsinh", "Acosh": "arccosh",
    "Atanh": "arctanh", "Neg": "negative", "Round": "rint", "Sub": "subtract", "Mul": "multiply",
    "GreaterOrEqual": "greater_equal", "LessOrEqual": "less_equal", "Where": "where",
    "Not": "logical_not", "And": "logical_and", "Or": "logical_or", "Xor": "logical_xor",
    "BitwiseNot": "invert", "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor", "Reciprocal": "reciprocal",
}  # fmt: skip
_MOST_FACTORS = 8  # of a power that is multiplied out


def _for(*xs: Any) -> Any:
    within_limit(np.broadcast_shapes(*(x.shape for x in xs)))
    return library(xs)


def _plain(name: str, /, *xs: Any) -> Any:
    function = getattr(_for(*xs), name)
    if len(xs) != getattr(getattr(np, name), "nin", 3):  # NumPy would write into a further one
        raise ValueError(f"it has {len(xs)} inputs")
    return function(*xs)


def _joined(name: str, /, *xs: Any) -> Any:
    return functools.reduce(getattr(_for(*xs), name), xs)


for _operator, _name in _IN_NUMPY.items():
    operator(_operator)(functools.partial(_plain, _name))
for _operator, _name in {"Max": "maximum", "Min": "minimum", "Sum": "add"}.items():
    operator(_operator)(functools.partial(_joined, _name))


@operator("Mean")
def _mean(*xs: Any) -> Any:
    return _joined("add", *xs) / len(xs)


@operator("Div")
def _divide(x: Any, y: Any, /) -> Any:
    xp = _for(x, y)
    if x.dtype.kind == "f":
        return x / y
    return (x - np.fmod(x, y)) // y if xp is np else lax.div(*jnp.broadcast_arrays(x, y))


@operator("Mod")
def _modulo(x: Any, y: Any, /, *, fmod: int = 0) -> Any:
    return _plain("fmod" if fmod else "mod", x, y)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _root(x: Any, exponent: float) -> Any:
    """Its slope at 0 counts as 0, or one frame of silence would turn the weights to NaN."""
    return jnp.sqrt(x) if exponent == 0.5 else x**exponent


@_root.defjvp
def _root_slope(exponent: float, given: Any, tangents: Any) -> Any:
    (x,), y = given, _root(given[0], exponent)
    return y, tangents[0] * (exponent * y / jnp.where(x == 0, 1, x))


@operator("Sqrt")
def square_root(x: Any, /) -> Any:
    return np.sqrt(x) if is_known(x) else _root(x, 0.5)


@operator("Pow")
def _power(x: Any, y: Any, /) -> Any:
    if (xp := _for(x, y)) is jnp and is_known(y) and y.size == 1:
        x, exponent = jnp.broadcast_to(x, np.broadcast_shapes(x.shape, y.shape)), float(y.item())
        if exponent.is_integer() and 0 <= exponent <= _MOST_FACTORS:
            return lax.integer_pow(x, int(exponent))
        if 0 < exponent < 1 and x.dtype.kind == "f":
            return _root(x, exponent)
    return xp.power(x, y).astype(x.dtype)


@operator("BitShift", direction=("LEFT", "RIGHT"))
def _shift(x: Any, y: Any, /, *, direction: str) -> Any:
    return _plain(f"{direction.lower()}_shift", x, y)


@operator("IsInf")
def _is_infinite(x: Any, /, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return (x == np.inf) & bool(detect_positive) | (x == -np.inf) & bool(detect_negative)


@operator("Clip")
def _clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    xp = library(x, min, max)
    x = x if min is None else xp.maximum(x, min)
    return x if max is None else xp.minimum(x, max)


# `saturate` and `round_mode` are for floats of 8 bits.
@operator("Cast", to=DTYPES)
def _cast(x: Any, /, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    return cast(x, DTYPES[to])


@operator("CastLike")
def _cast_like(x: Any, like: Any, /, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return cast(x, like.dtype)


@operator("Dropout", outputs=2)
def _dropout(x: Any, /, ratio: Any = 0.5, training_mode: Any = None, *, seed: int = 0) -> Any:
    if training_mode is not None and known(training_mode, "mode") and known(ratio, "ratio"):
        raise ValueError("it is in training mode; export the model after eval()")
    return x, np.broadcast_to(True, x.shape)


@operator("Erf")
def _erf(x: Any, /) -> Any:
    return lax.erf(x)


@operator("Relu")
def _relu(x: Any, /) -> Any:
    return np.maximum(x, 0) if is_known(x) else jax.nn.relu(x)


@operator("LeakyRelu")
def _leaky_relu(x: Any, /, *, alpha: float = 0.01) -> Any:
    return jnp.where(x < 0, alpha * x, x)


@operator("PRelu")
def _learnt_relu(x: Any, slope: Any, /) -> Any:
    return jnp.where(x < 0, slope * x, x)


@operator("ThresholdedRelu")
def _thresholded_relu(x: Any, /, *, alpha: float = 1.0) -> Any:
    return jnp.where(x > alpha, x, 0)


@operator("Shrink")
def _shrink(x: Any, /, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    return jnp.where(x < -lambd, x + bias, jnp.where(x > lambd, x - bias, 0)).astype(x.dtype)


@operator("Elu")
def _elu(x: Any, /, *, alpha: float = 1.0) -> Any:
    return jax.nn.elu(x, alpha)


@operator("Selu")
def _selu(x: Any, /, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Any:
    return gamma * jax.nn.elu(x, alpha)


@operator("Celu")
def _celu(x: Any, /, *, alpha: float = 1.0) -> Any:
    return jax.nn.celu(x, alpha)


@operator("Sigmoid")
def _sigmoid(x: Any, /) -> Any:
    return jax.nn.sigmoid(x)


@operator("HardSigmoid")
def _hard_sigmoid(x: Any, /, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return jnp.clip(alpha * x + beta, 0, 1)


@operator("HardSwish")
def _hard_swish(x: Any, /) -> Any:
    return x * _hard_sigmoid(x, alpha=1 / 6)


@operator("Swish")
def _swish(x: Any, /, *, alpha: float = 1.0) -> Any:
    return x * jax.nn.sigmoid(alpha * x)


@operator("Softplus")
def _softplus(x: Any, /) -> Any:
    return jax.nn.softplus(x)


@operator("Softsign")
def _softsign(x: Any, /) -> Any:
    return x / (1 + abs(x))


@operator("Mish")
def _mish(x: Any, /) -> Any:
    return x * jnp.tanh(jax.nn.softplus(x))


@operator("Gelu", approximate=("none", "tanh"))
def _gelu(x: Any, /, *, approximate: str = "none") -> Any:
    return jax.nn.gelu(x) if approximate == "tanh" else x / 2 * (1 + lax.erf(x / math.sqrt(2)))
