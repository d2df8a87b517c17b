"""Functions on vectors, with the infinities and NaN of XLA's.

Nothing is contracted or reordered, so a value that the backward loop computes again is the same
to the bit. Errors stay within a few units in the last place.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nerv_jax.native.emit.writer import Number, Value
from nerv_jax.native.functions import FROM_LIBRARY
from nerv_jax.native.terms import BOOL, COMPARISONS, FLOAT16, FLOAT32, FLOAT64, UINT32

_LOG_2 = math.log(2)
# Its head is so short that the multiples are exact.
_LOG_2_HEAD, _LOG_2_TAIL = 355 / 512, -2.12194440054690582767878541823e-4
_HALF_PI = (1.5707963267948966, 6.123233995736766e-17)


class _Format(NamedTuple):
    """A float's bits, where `exp` ends and where `tanh` is 1, and the lengths of some series."""

    integer: np.dtype
    mantissa: int
    bias: int
    exp_range: tuple[float, float]
    saturation: float
    exp_degree: int
    log_terms: int
    sine_terms: int

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, which lands in the last bits as a biased exponent."""
        return float(1.5 * 2**self.mantissa + self.bias)


_FORMATS = {
    FLOAT32: _Format(np.dtype("int32"), 23, 127, (-88, 89), 20, 4, 5, 5),
    FLOAT64: _Format(np.dtype("int64"), 52, 1023, (-709, 710), 40, 10, 11, 9),
}


def apply(function: str, result: np.dtype, *x: Value) -> Value:
    """One of `functions.FUNCTIONS`, whose elements have the type `result`."""
    code, is_real = x[0].code, x[-1].dtype.kind == "f"
    if function in COMPARISONS:
        return code.compare(x[0], function, x[1])
    if function in ("add", "sub", "mul", "and", "or", "xor") or (function == "div" and is_real):
        return code.binary(function, *x)
    if function in ("sqrt", "floor", "ceil", "round", "roundeven"):
        return code.intrinsic(function, *x)
    if function in ("convert", "bitcast"):
        return (code.cast if function == "convert" else code.bitcast)(x[0], result)
    if function in ("div", "rem") and not is_real:
        return _divided(function, *code.alike(*x))
    if function in FROM_LIBRARY or function == "rem":
        return _from_library("fmod" if function == "rem" else function, *x)
    if function in ("erf", "erfc", "pow") and result == FLOAT64:
        return _from_library(function, *x)
    return _OTHERS[function](*x)


def fma(*x: Number) -> Value:
    return next(v for v in x if isinstance(v, Value)).code.intrinsic("fma", *x)


def to_bfloat16(x: Value) -> Value:
    """The nearest float whose lower half is zero."""
    code, bits = x.code, x.code.bitcast(x, UINT32)
    raised = bits + (((bits >> 16) & 1) + 0x7FFF)
    rounded = code.select(code.compare(x, "ne", x), bits | 0x400000, raised) & 0xFFFF0000
    return code.bitcast(rounded, FLOAT32)


def _extreme(relation: str, x: Value, y: Value) -> Value:
    """NaN wins."""
    code, result = x.code, x.code.extreme(relation, x, y)
    return code.select(code.compare(x, "ne", x), x, result) if x.dtype.kind == "f" else result


def _abs(x: Value) -> Value:
    return x.code.intrinsic("fabs", x) if x.dtype.kind == "f" else x.code.select(x < 0, -x, x)


def _divided(function: str, x: Value, y: Value) -> Value:
    """As XLA does it where the processor would trap."""
    code, is_signed = x.code, x.dtype.kind == "i"
    is_zero = code.compare(y, "eq", 0)
    is_minus = code.compare(y, "eq", -1) if is_signed else code.constant(False, BOOL)
    result = code.binary("us"[is_signed] + function, x, code.select(is_zero | is_minus, 1, y))
    if function == "rem":
        return code.select(is_zero, x, result)
    return code.select(is_zero, -1, code.select(is_minus, -x, result))


def _exp(x: Value) -> Value:
    own, code = _FORMATS[x.dtype], x.code
    power, rest = _exp_parts(_clipped(x, *own.exp_range))
    # The next power of two is no float, and yet some results that need it are.
    is_top = power > own.rounder + own.bias
    result = (rest + 1) * _two_to(code.select(is_top, own.rounder + own.bias, power))
    return code.select(is_top, result + result, result)


def _expm1(x: Value) -> Value:
    limit = _FORMATS[x.dtype].saturation
    return x.code.select(x > limit, _exp(x), _small_expm1(_clipped(x, -limit, limit)))


def _logistic(x: Value) -> Value:
    """A small cell waits for its gates. They must divide anyway, so in float32 they take Padé's
    quotient for `exp`, which has far fewer steps in a row than a polynomial."""
    own = _FORMATS[x.dtype]
    if x.dtype == FLOAT64:
        power, rest = _exp_parts(_clipped(-x, *own.exp_range))
        return 1 / fma(rest + 1, _two_to(power), 1)
    x = _clipped(x, -own.exp_range[1], -own.exp_range[0])
    power = fma(x, -1 / _LOG_2, own.rounder)
    n, log_2 = power - own.rounder, float(np.float32(_LOG_2))
    near = fma(n, log_2, x)
    square, r = near * near, fma(n, _LOG_2 - log_2, near)
    even, odd = fma(square, 1 / 10, 1), fma(square, 1 / 120, 1 / 2)
    above, below = fma(r, odd, even), fma(-r, odd, even)  # exp(r) = above / below
    return above / fma(below, _two_to(power), above)


def _tanh(x: Value) -> Value:
    own = _FORMATS[x.dtype]
    if x.dtype == FLOAT64:
        growth = _small_expm1(_clipped(x + x, -own.saturation, own.saturation))
        return growth / (growth + 2)
    x = _clipped(x, -own.saturation / 2, own.saturation / 2)
    power = fma(x, 2 / _LOG_2, own.rounder)
    r, scale = fma(power - own.rounder, -_LOG_2 / 2, x), _two_to(power)
    # tanh(r) = odd / even and tanh(x - r) = less / more, which the addition theorem joins.
    even, odd, less, more = fma(r, r, 2.5), fma(r, r, 15) * (r * (1 / 6)), scale - 1, scale + 1
    return fma(odd, more, even * less) / fma(odd, less, even * more)


def _small_expm1(x: Value) -> Value:
    power, rest = _exp_parts(x, exact=x.dtype == FLOAT64)
    scale = _two_to(power)
    return fma(rest, scale, scale - 1)


def _exp_parts(x: Value, exact: bool = True) -> tuple[Value, Value]:
    """`n + rounder` and `p`, where `exp(x) = 2 ** n * (1 + p)`."""
    own = _FORMATS[x.dtype]
    power = fma(x, 1 / _LOG_2, own.rounder)
    n = power - own.rounder
    r = fma(n, -_LOG_2_TAIL, fma(n, -_LOG_2_HEAD, x)) if exact else fma(n, -_LOG_2, x)
    return power, fma(r * r, _polynomial(r, _fitted(_exp_curve, -0.35, 0.35, own.exp_degree)), r)


def _two_to(power: Value) -> Value:
    own, code = _FORMATS[power.dtype], power.code
    return code.bitcast(code.bitcast(power, own.integer) << own.mantissa, power.dtype)


def _log_of_positive(x: Value, terms: int) -> Value:
    """x = 2 ** n * m with m around 1, and log(m) = 2 * atanh(s)."""
    own, code = _FORMATS[x.dtype], x.code
    bits, root_half = code.bitcast(x, own.integer), x.dtype.type(0.5**0.5).view(own.integer)
    exponent = (bits - int(root_half)) >> own.mantissa
    m = code.bitcast(bits - (exponent << own.mantissa), x.dtype)
    s = (m - 1) / (m + 1)
    series = s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(terms)])
    return fma(code.cast(code.cast(exponent, np.dtype("int32")), x.dtype), _LOG_2, series)


def _log(x: Value, terms: int | None = None) -> Value:
    code, result = x.code, _log_of_positive(x, terms or _FORMATS[x.dtype].log_terms)
    result = code.select(x < 0, math.nan, code.select(x < math.inf, result, x))
    return code.select(code.compare(x, "eq", 0), -math.inf, result)


def _log1p(x: Value) -> Value:
    code, total = x.code, x + 1
    result = _log(total) * (x / (total - 1))  # the quotient makes up for what the sum rounded away
    return code.select(code.compare(total, "eq", 1) | code.compare(x, "eq", math.inf), x, result)


def _pow(x: Value, y: Value) -> Value:
    """Of float32. The exponent of the result needs more bits than that, and its rest does not."""
    code, size = x.code, _abs(x)
    exponent = _log(code.cast(size, FLOAT64), 6) * code.cast(y, FLOAT64)
    head = _clipped(code.cast(exponent, FLOAT32), -200, 200)
    tail = _clipped(code.cast(exponent - code.cast(head, FLOAT64), FLOAT32), -1e-3, 1e-3)
    result = _exp(head) * (tail + 1)
    is_one = code.compare(y, "eq", 0) | code.compare(x, "eq", 1)
    is_one |= code.compare(size, "eq", 1) & code.compare(_abs(y), "eq", math.inf)
    is_broken = code.compare(code.intrinsic("floor", y), "ne", y)
    is_odd = code.compare(code.intrinsic("floor", y * 0.5), "ne", y * 0.5) & ~is_broken
    result = code.select(is_odd, code.intrinsic("copysign", result, x), result)
    result = code.select((x < 0) & (x > -math.inf) & is_broken, math.nan, result)
    return code.select(is_one, 1, result)


def _sine(x: Value, quarters: int) -> Value:
    """`sin(x + quarters * pi / 2)`. The C library takes a vector that has a huge angle."""
    own, wide, code = _FORMATS[x.dtype], _FORMATS[FLOAT64], x.code
    angle = code.cast(x, FLOAT64)
    turned = fma(angle, 2 / math.pi, wide.rounder - wide.bias)
    n = turned - (wide.rounder - wide.bias)
    r = code.cast(fma(n, -_HALF_PI[1], fma(n, -_HALF_PI[0], angle)), x.dtype)
    quarter, square = code.cast(code.bitcast(turned, wide.integer), own.integer) + quarters, r * r
    sine, cosine = (
        _polynomial(square, [(-1) ** k / math.factorial(2 * k + odd) for k in range(count)])
        for odd, count in ((1, own.sine_terms), (0, own.sine_terms + 1))
    )
    result = code.select(code.compare(quarter & 1, "eq", 0), r * sine, cosine)
    slot = code.slot(code.select(code.compare(quarter & 2, "eq", 0), result, -result))
    with code.when(code.any(_abs(x) > 1e6)):
        exact = _from_library("cos" if quarters else "sin", x)
        slot.set(code.select(_abs(x) > 1e6, exact, slot.get()))
    return slot.get()


def _erfc(x: Value) -> Value:
    size = _clipped(_abs(x), 0, 10)
    t = 2 / (size + 2)
    tail = t * _polynomial(t - 0.5, _fitted(_erfc_curve, -0.34, 0.5, 10)) * _exp(size * -size)
    return x.code.select(x < 0, fma(tail, -1, 2), tail)


def _erf(x: Value) -> Value:
    near = x * _polynomial(x * x, _fitted(_erf_curve, 0, 1, 6))
    far = x.code.intrinsic("copysign", fma(_erfc(_abs(x)), -1, 1), x)
    return x.code.select(_abs(x) < 1, near, far)


def _erf_inv(x: Value) -> Value:
    """`x` times a smooth function of `sqrt(-log(1 - x * x))`, in pieces."""
    code, size = x.code, _abs(x)
    root = code.intrinsic("sqrt", -_log((1 - size) * (1 + size)))
    edges, degree = ((0, 1.2, 2.4, 4.2), 9) if x.dtype == FLOAT32 else ((0, 1, 2, 3, 4.3, 6.1), 18)
    result = None
    for low, high in itertools.pairwise(edges):
        middle, half = (low + high) / 2, (high - low) / 2
        piece = _polynomial(root - middle, _fitted(_erf_inv_curve, -half, half, degree, middle))
        result = piece if result is None else code.select(root > low, piece, result)
    return x * code.select(code.compare(size, "eq", 1), math.inf, result or 0)


def _from_library(function: str, *x: Value) -> Value:
    code = x[0].code
    return code.from_library(function + "f" * (x[0].dtype == FLOAT32), *code.alike(*x))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total: Number = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return x.code.value(total)


def _clipped(x: Value, low: float, high: float) -> Value:
    """NaN passes."""
    return x.code.extreme("lt", high, x.code.extreme("gt", low, x))


_OTHERS: dict[str, Callable[..., Value]] = {
    "neg": Value.__neg__, "not": Value.__invert__, "abs": _abs,
    "shift_left": Value.__lshift__, "shift_right": Value.__rshift__,
    "max": functools.partial(_extreme, "gt"), "min": functools.partial(_extreme, "lt"),
    "select": lambda condition, *x: condition.code.select(condition, *x),
    "bfloat16": to_bfloat16, "float16": lambda x: x.code.cast(x.code.cast(x, FLOAT16), FLOAT32),
    "exp": _exp, "expm1": _expm1, "logistic": _logistic, "tanh": _tanh, "log": _log,
    "log1p": _log1p, "pow": _pow, "sin": lambda x: _sine(x, 0), "cos": lambda x: _sine(x, 1),
    "erf": _erf, "erfc": _erfc, "erf_inv": _erf_inv,
}  # fmt: skip


@functools.cache
def _fitted(
    curve: Callable[[float], float], low: float, high: float, degree: int, shift: float = 0
) -> list[float]:
    """The polynomial through the Chebyshev points of `curve(x + shift)`, lowest power first."""
    shifted = np.vectorize(lambda x: curve(x + shift))
    fit = np.polynomial.Chebyshev.interpolate(shifted, degree, domain=[low, high])
    return list(map(float, fit.convert(kind=np.polynomial.Polynomial).coef))


def _exp_curve(r: float) -> float:
    """`(exp(r) - 1 - r) / r ** 2`."""
    return sum(r**k / math.factorial(k + 2) for k in range(16))


def _erf_curve(square: float) -> float:
    return math.erf(square**0.5) / square**0.5


def _erfc_curve(centred: float) -> float:
    t = centred + 0.5
    x = 2 / t - 2
    return math.erfc(x) * math.exp(x * x) / t


def _erf_inv_curve(root: float) -> float:
    x = math.sqrt(-math.expm1(-root * root))
    tail = math.exp(-root * root) / (1 + x)
    y = -statistics.NormalDist().inv_cdf(tail / 2) / math.sqrt(2)
    if x < 0.5:  # the tail has lost the low bits of x, and a step of Newton's brings them back
        y -= (math.erf(y) - x) * math.exp(y * y) * math.sqrt(math.pi) / 2
    return y / x
