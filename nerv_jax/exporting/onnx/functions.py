"""Functions of floats that ONNX lacks, or has with other edges, written with those that it has."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import special

from nerv_jax.exporting.onnx.graph import alike


def has_minus(x: Array) -> Array:
    """Whether `x` is negative or -0."""
    return (x < 0) | (1 / x < 0)


def rounded(x: Array, rounding_method: Any) -> Array:
    even = alike("Round", x)
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even
    return jnp.where(abs(x - even) == 0.5, x + jnp.sign(x) / 2, even)


def integer_pow(x: Array, y: int) -> Array:
    if y < 0:
        return 1 / integer_pow(x, -y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    even = integer_pow(x * x, y // 2)
    return x * even if y % 2 else even


def _polynomial(x: Array, *coefficients: Any) -> Array:
    """The lowest power's comes first."""
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


def _expm1(x: Array) -> Array:
    near = jnp.where(abs(x) < 1e-8, x, jnp.tanh(x / 2) * (jnp.exp(x) + 1))
    return jnp.where(abs(x) < 0.5, near, jnp.exp(x) - 1)


def _log1p(x: Array) -> Array:
    """Near zero, `1 + x` would round x away, so it takes a series in `x / (2 + x)`."""
    ratio = 2 / (2 + x)
    series = x * ratio * _polynomial(lax.square(x * ratio / 2), 1, 1 / 3, 1 / 5)
    return jnp.where(abs(x) < 0.1, series, jnp.log(1 + x))


def _log2(x: Array) -> Array:
    """Exact at powers of two."""
    y = jnp.log(x) / math.log(2)
    return jnp.where(jnp.exp2(jnp.round(y)) == x, jnp.round(y), y)


def _erfc(x: Array) -> Array:
    """`1 - erf` has no tail. This is `exp(-x²) t p(t)` for `t = 2 / (2 + x)` and a fitted p."""
    fit = np.polynomial.Chebyshev.interpolate(
        lambda u: special.erfcx(2 / (u + 0.5) - 2) / (u + 0.5), 10, domain=[-0.35, 0.5]
    )
    size = jnp.minimum(abs(x), 11)
    t = 2 / (2 + size)
    curve = _polynomial(t - 0.5, *fit.convert(kind=np.polynomial.Polynomial).coef.tolist())
    head = jnp.floor(size * 64) / 64  # so short that its square is exact
    tail = t * curve * jnp.exp((head - size) * (head + size)) * jnp.exp(-head * head)
    return jnp.where(x < 0, 2 - tail, tail)


def _atan2(y: Array, x: Array) -> Array:
    slope = jnp.where((x == 0) & (y == 0), y, y / x)
    slope = jnp.where((abs(x) == np.inf) & (abs(y) == np.inf), jnp.sign(x * y), slope)
    angle = jnp.arctan(slope)
    return jnp.where(has_minus(x), angle + jnp.where(has_minus(y), -math.pi, math.pi), angle)


def _sinpi(x: Array) -> Array:
    whole = jnp.round(x)
    y = jnp.sin(math.pi * (x - whole)) * (1 - 2 * abs(lax.rem(whole, 2.0)))
    return jnp.where(x == whole, 0 * x, y)


def _cospi(x: Array) -> Array:
    return jnp.sin(math.pi * (0.5 - abs(x - 2 * jnp.round(x / 2))))


SPELT_OUT: dict[str, Callable[..., Any]] = {
    "atan2": _atan2,
    "atanpi": lambda x: jnp.arctan(x) / math.pi,
    "cbrt": lambda x: jnp.sign(x) * abs(x) ** (1 / 3),
    "cospi": _cospi,
    "erf": lambda x: jnp.where(jnp.isnan(x), x, alike("Erf", x)),  # Erf may give 1 for NaN
    "erfc": _erfc,
    "exp2": lambda x: lax.pow(jnp.float32(2), x),
    "expm1": _expm1,
    "fmuladd": lambda x, y, z: x * y + z,
    "is_finite": lambda x: abs(x) < np.inf,
    "log1p": _log1p,
    "log2": _log2,
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),  # ONNX Runtime's Sigmoid is 0 below -18
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": _polynomial,
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "sinpi": _sinpi,
    "square": lambda x: x * x,
}
