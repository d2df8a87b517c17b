"""The functions that a term may apply: what each means, in NumPy, and about what it costs."""

import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from nerv_jax.native.terms import BFLOAT16, FLOAT16, Apply, Term, in_order


class Function(NamedTuple):
    """`cost` is in vector instructions. `convert` and `bitcast` also take the result's type."""

    meaning: Callable[..., Any]
    cost: int = 1


def _quotient(x: Any, y: Any) -> Any:
    """Integers round towards zero, and a division by zero sets all bits, as in XLA."""
    if x.dtype.kind == "f":
        return x / y
    return np.where(y == 0, ~x.dtype.type(0), (x - np.fmod(x, y)) // y)


def _remainder(x: Any, y: Any) -> Any:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def _converted(x: Any, dtype: np.dtype) -> Any:
    if x.dtype.kind != "f" or dtype.kind == "f":
        return x.astype(dtype)
    low, high = (dtype.type(end) for end in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    inside = np.where(np.isnan(x), 0, x).astype(dtype)
    return np.where(x >= float(high), high, np.where(x <= float(low), low, inside))


def _erf_inv(x: float) -> float:
    if not abs(x) < 1:
        return x * math.inf if abs(x) == 1 else math.nan
    if abs(x) < 1e-4:
        return math.sqrt(math.pi) / 2 * (x + math.pi / 12 * x**3)
    return math.copysign(statistics.NormalDist().inv_cdf((1 - abs(x)) / 2) / math.sqrt(2), x)


def _each(function: Callable[[float], float]) -> Callable[[Any], Any]:
    return np.vectorize(lambda x: function(float(x)), [float])


# These are rare in a cell, so they are the C library's, one element at a time.
FROM_LIBRARY: dict[str, Callable[..., Any]] = {"cbrt": np.cbrt, "nextafter": np.nextafter}
_SIMPLE: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs,
    "max": np.maximum, "min": np.minimum, "select": np.where,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "shift_left": np.left_shift, "shift_right": np.right_shift,  # by less than the width
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "floor": np.floor, "ceil": np.ceil, "roundeven": np.rint,
    "round": lambda x: np.trunc(x + np.copysign(np.nextafter(x.dtype.type(0.5), 0), x)),
    "convert": _converted, "bitcast": lambda x, dtype: x.view(dtype),
}  # fmt: skip
FUNCTIONS = {
    **{name: Function(meaning) for name, meaning in _SIMPLE.items()},
    **{name: Function(meaning, 150) for name, meaning in FROM_LIBRARY.items()},
    "bfloat16": Function(lambda x: x.astype(BFLOAT16), 5),
    "float16": Function(lambda x: x.astype(FLOAT16), 2),
    "div": Function(_quotient, 6),
    "rem": Function(_remainder, 30),
    "sqrt": Function(np.sqrt, 8),
    "exp": Function(np.exp, 16),
    "expm1": Function(np.expm1, 30),
    "logistic": Function(lambda x: 1 / (1 + np.exp(-x)), 20),
    "tanh": Function(np.tanh, 20),
    "log": Function(np.log, 24),
    "log1p": Function(np.log1p, 36),
    "sin": Function(np.sin, 24),
    "cos": Function(np.cos, 24),
    "pow": Function(np.power, 120),
    "erf": Function(_each(math.erf), 50),
    "erfc": Function(_each(math.erfc), 40),
    "erf_inv": Function(_each(_erf_inv), 70),
}


def cost(terms: Iterable[Term]) -> int:
    """About how many vector instructions the terms take together."""
    return sum(FUNCTIONS[t.function].cost for t in in_order(terms) if isinstance(t, Apply))


def neutral(how: str, dtype: np.dtype) -> Any:
    """What a reduction by the function `how` starts from."""
    if how not in ("max", "min"):
        return (~dtype.type(0)).item() if how == "and" else int(how == "mul")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if how == "max" else np.iinfo(dtype).max
    return how == "min" if dtype.kind == "b" else -math.inf if how == "max" else math.inf
