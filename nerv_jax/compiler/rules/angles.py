"""Hyperbolic and inverse functions and their kin, from those that the back end has in vectors."""

import functools
import math
from collections.abc import Callable

import numpy as np

from nerv_jax.native.terms import Term, apply, convert, select

_HUGE = 1e18  # from here on 1 + x is x in either width, and x * x still fits


def atan2(y: Term, x: Term) -> Term:
    small, large = (apply(name, abs(x), abs(y)) for name in ("min", "max"))
    slope = select(apply("eq", small, large), convert(large > 0, x.dtype), small / large)
    angle = _small_atan(slope)
    angle = select(abs(y) > abs(x), -angle + math.pi / 2, angle)
    return _signed(select(_has_minus(x), -angle + math.pi, angle), y)


def _small_atan(x: Term) -> Term:
    """Of 0 to 1. From the middle on, the series is of the angle's distance to 45 degrees."""
    is_steep = x > math.tan(math.pi / 8)
    x = select(is_steep, (x - 1) / (x + 1), x)
    square, count = x * x, 9 if x.dtype.itemsize == 4 else 20
    terms = [(-1) ** n / (2 * n + 1) for n in range(count, 0, -1)]
    tail = functools.reduce(lambda total, c: (total + c) * square, terms[1:], square * terms[0])
    angle = x + x * tail
    return select(is_steep, angle + math.pi / 4, angle)


def _atan(x: Term) -> Term:
    is_steep = abs(x) > 1
    angle = _small_atan(select(is_steep, apply("div", 1, abs(x)), abs(x)))
    return _signed(select(is_steep, -angle + math.pi / 2, angle), x)


def _other_side(x: Term) -> Term:
    return apply("sqrt", (-x + 1) * (x + 1))


def _sinh(x: Term) -> Term:
    """By way of half the argument, since `exp` overflows a little sooner."""
    less = apply("expm1", abs(x) * 0.5)
    return _signed(less * 0.5 * (less + 2) * (apply("div", 1, (less + 1) * (less + 1)) + 1), x)


def _cosh(x: Term) -> Term:
    root = apply("exp", abs(x) * 0.5)
    return root * 0.5 * root + apply("div", 0.5, root * root)


def _log_of_sum(x: Term, more: Term) -> Term:
    """`log(1 + x + more)`, where `more` nears `x` as that grows."""
    found = apply("log1p", select(x > _HUGE, x, x + more))
    return select(x > _HUGE, found + math.log(2), found)


def _asinh(x: Term) -> Term:
    return _signed(_log_of_sum(abs(x), x * x / (apply("sqrt", x * x + 1) + 1)), x)


def _acosh(x: Term) -> Term:
    return select(x < 1, math.nan, _log_of_sum(x - 1, apply("sqrt", (x - 1) * (x + 1))))


def _atanh(x: Term) -> Term:
    return _signed(apply("log1p", abs(x) * 2 / (-abs(x) + 1)) * 0.5, x)


def _exp2(x: Term) -> Term:
    """Exact for whole numbers. Their power comes in two factors, so that each has a float."""
    info = np.finfo(x.dtype)
    x = apply("max", apply("min", x, 1.5 * info.maxexp), -1.5 * info.maxexp)
    whole = apply("roundeven", x)
    half = apply("floor", whole * 0.5)
    found = apply("exp", (x - whole) * math.log(2))
    for part in (half, whole - half):
        exponent = convert(part + (info.maxexp - 1), _word(x))
        found = found * apply("bitcast", apply("shift_left", exponent, info.nmant), dtype=x.dtype)
    return found


def _word(x: Term) -> np.dtype:
    return np.dtype(f"i{x.dtype.itemsize}")


def _has_minus(x: Term) -> Term:
    return apply("bitcast", x, dtype=_word(x)) < 0


def _signed(size: Term, like: Term) -> Term:
    return select(_has_minus(like), -size, size)


FORMULAS: dict[str, Callable[..., Term]] = {
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "asin": lambda x: atan2(x, _other_side(x)),
    "acos": lambda x: atan2(_other_side(x), x),
    "atan": _atan,
    "atan2": atan2,
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "exp2": _exp2,
}
