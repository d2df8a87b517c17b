"""Functions on vectors, with the infinities and NaN of XLA's.

Nothing is contracted or reordered, so a value that the backward loop computes again is the same
to the bit. Errors stay within a few units in the last place.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from nerv_jax.native.code import INT, REAL, Code

_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INTRINSICS = {"abs": "fabs"} | {
    name: name for name in ("sqrt", "floor", "ceil", "round", "roundeven")
}
_LOG_2 = math.log(2)
_LOG_2_HEAD = 355 / 512  # so short that its multiples are exact
# Adding this rounds a small float to an integer, which lands in the last bits as a biased exponent.
_ROUNDER = 1.5 * 2**23 + 127


class Arithmetic:
    """Emits functions of vectors with `lanes` lanes. A Python number stands for a vector of it."""

    def __init__(self, code: Code, lanes: int) -> None:
        self._code, self._builder, self._lanes = code, code.builder, lanes
        self._reals, self._integers = ir.VectorType(REAL, lanes), ir.VectorType(INT, lanes)

    def apply(self, function: str, result: Any, *x: Any) -> Any:
        """`function(*x)`, whose elements have the type `result`."""
        builder, is_real = self._builder, x[0].type.element == REAL
        if function in _RELATIONS:
            return self._is(x[0], _RELATIONS[function], x[1])
        if function in ("add", "sub", "mul", "neg", "div"):
            return getattr(builder, "f" * is_real + function)(*x)
        if function in ("and", "or", "xor", "not"):
            return getattr(builder, function if function == "xor" else f"{function}_")(*x)
        if function in ("max", "min"):
            wins = self._is(x[0], ">" if function == "max" else "<", x[1])
            return builder.select(builder.or_(wins, self._is(x[0], "!=", x[0])), *x)
        if function == "select":
            return builder.select(*x)
        if function == "convert":
            return self._converted(x[0], ir.VectorType(result, self._lanes))
        if function == "bitcast_convert_type":
            return builder.bitcast(x[0], ir.VectorType(result, self._lanes))
        if function == "abs" and not is_real:
            return builder.select(self._is(x[0], "<", x[0].type(None)), builder.neg(*x), *x)
        if function in _INTRINSICS:
            return self._intrinsic(_INTRINSICS[function], *x)
        if own := getattr(self, f"_{function}", None):
            return own(*x)
        return self._from_library(function, *x)

    def fma(self, *x: Any) -> Any:
        return self._intrinsic("fma", *x)

    def _exp(self, x: Any) -> Any:
        power, rest = self._exp_parts(self._clipped(x, -88, 89))
        # 2 ** 128 is no float, and yet some results that need it are.
        is_top = self._is(power, ">", _ROUNDER + 127)
        scale = self._two_to(self._where(is_top, _ROUNDER + 127, power))
        return self._mul(self._mul(self._add(rest, 1), scale), self._where(is_top, 2, 1))

    def _expm1(self, x: Any) -> Any:
        return self._where(
            self._is(x, ">", 20), self._exp(x), self._small_expm1(self._clipped(x, -20, 20))
        )

    def _logistic(self, x: Any) -> Any:
        power, rest = self._exp_parts(self._clipped(self._builder.fneg(x), -88, 89))
        return self._div(1, self.fma(self._add(rest, 1), self._two_to(power), 1))

    def _tanh(self, x: Any) -> Any:
        growth = self._small_expm1(self._clipped(self._add(x, x), -20, 20))
        return self._div(growth, self._add(growth, 2))

    def _small_expm1(self, x: Any) -> Any:
        power, rest = self._exp_parts(x, exact=False)
        scale = self._two_to(power)
        return self.fma(rest, scale, self._add(scale, -1))

    def _exp_parts(self, x: Any, exact: bool = True) -> tuple[Any, Any]:
        """`n + _ROUNDER` and `p`, where `exp(x) = 2 ** n * (1 + p)`."""
        power = self.fma(x, 1 / _LOG_2, _ROUNDER)
        n = self._add(power, -_ROUNDER)
        if exact:
            r = self.fma(n, _LOG_2_HEAD - _LOG_2, self.fma(n, -_LOG_2_HEAD, x))
        else:
            r = self.fma(n, -_LOG_2, x)
        return power, self.fma(
            self._mul(r, r), self._polynomial(r, _fitted(_exp_curve, -0.35, 0.35, 4)), r
        )

    def _two_to(self, power: Any) -> Any:
        return self._from_bits(self._builder.shl(self._bits(power), self._integers(23)))

    def _log(self, x: Any) -> Any:
        builder, whole = self._builder, self._integers
        # x = 2 ** n * m with m around 1, and log(m) = 2 * atanh(s).
        root_half = int(np.float32(0.5**0.5).view(np.int32))
        exponent = builder.ashr(builder.sub(self._bits(x), whole(root_half)), whole(23))
        m = self._from_bits(builder.sub(self._bits(x), builder.shl(exponent, whole(23))))
        s = self._div(self._add(m, -1), self._add(m, 1))
        series = self._mul(s, self._polynomial(self._mul(s, s), [2 / k for k in (1, 3, 5, 7, 9)]))
        result = self.fma(builder.sitofp(exponent, self._reals), _LOG_2, series)
        result = self._where(self._is(x, "<", math.inf), result, x)
        result = self._where(self._is(x, "<", 0), math.nan, result)
        return self._where(self._is(x, "==", 0), -math.inf, result)

    def _log1p(self, x: Any) -> Any:
        sum_ = self._add(x, 1)
        # The quotient makes up for what the sum rounded away.
        result = self._mul(self._log(sum_), self._div(x, self._add(sum_, -1)))
        is_plain = self._builder.or_(self._is(sum_, "==", 1), self._is(x, "==", math.inf))
        return self._where(is_plain, x, result)

    def _erfc(self, x: Any) -> Any:
        size = self._clipped(self._intrinsic("fabs", x), 0, 10)
        t = self._div(2, self._add(size, 2))
        curve = self._polynomial(self._add(t, -0.5), _fitted(_erfc_curve, -0.34, 0.5, 10))
        tail = self._mul(self._mul(t, curve), self._exp(self._mul(size, self._builder.fneg(size))))
        return self._where(self._is(x, "<", 0), self.fma(tail, -1, 2), tail)

    def _erf(self, x: Any) -> Any:
        size = self._intrinsic("fabs", x)
        near = self._mul(x, self._polynomial(self._mul(x, x), _fitted(_erf_curve, 0, 1, 6)))
        far = self._intrinsic("copysign", self.fma(self._erfc(size), -1, 1), x)
        return self._where(self._is(size, "<", 1), near, far)

    def _bfloat16(self, x: Any) -> Any:
        builder, whole = self._builder, self._integers
        odd = builder.and_(builder.lshr(self._bits(x), whole(16)), whole(1))
        raised = builder.add(self._bits(x), builder.add(odd, whole(0x7FFF)))
        return self._where(
            self._is(x, "!=", x), x, self._from_bits(builder.and_(raised, whole(-0x10000)))
        )

    def _converted(self, x: Any, kind: Any) -> Any:
        if x.type.element == REAL:
            return self._code.call(f"llvm.fptosi.sat.v{self._lanes}i32.v{self._lanes}f32", kind, x)
        if x.type.element == INT:
            return self._builder.sitofp(x, kind)
        return self._builder.select(x, kind(1), kind(0))

    def _from_library(self, function: str, *x: Any) -> Any:
        builder, result = self._builder, self._reals(ir.Undefined)
        for lane in map(INT, range(self._lanes)):
            one = self._code.call(function, REAL, *(builder.extract_element(v, lane) for v in x))
            result = builder.insert_element(result, one, lane)
        return result

    def _polynomial(self, x: Any, coefficients: Sequence[float]) -> Any:
        return functools.reduce(lambda total, c: self.fma(total, x, c), reversed(coefficients))

    def _clipped(self, x: Any, low: float, high: float) -> Any:
        """NaN passes."""
        x = self._where(self._is(low, ">", x), low, x)
        return self._where(self._is(high, "<", x), high, x)

    def _is(self, first: Any, relation: str, second: Any) -> Any:
        first, second = self._vector(first), self._vector(second)
        if first.type.element != REAL:
            return self._builder.icmp_signed(relation, first, second)
        compare = self._builder.fcmp_unordered if relation == "!=" else self._builder.fcmp_ordered
        return compare(relation, first, second)

    def _where(self, condition: Any, chosen: Any, other: Any) -> Any:
        return self._builder.select(condition, self._vector(chosen), self._vector(other))

    def _add(self, *x: Any) -> Any:
        return self._builder.fadd(*map(self._vector, x))

    def _mul(self, *x: Any) -> Any:
        return self._builder.fmul(*map(self._vector, x))

    def _div(self, *x: Any) -> Any:
        return self._builder.fdiv(*map(self._vector, x))

    def _bits(self, x: Any) -> Any:
        return self._builder.bitcast(x, self._integers)

    def _from_bits(self, x: Any) -> Any:
        return self._builder.bitcast(x, self._reals)

    def _intrinsic(self, name: str, *x: Any) -> Any:
        return self._code.call(f"llvm.{name}.v{self._lanes}f32", self._reals, *map(self._vector, x))

    def _vector(self, x: Any) -> Any:
        return self._reals(float(x)) if isinstance(x, int | float) else x


@functools.cache
def _fitted(curve: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The polynomial through a curve's Chebyshev points, lowest power first."""
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(curve), degree, domain=[low, high])
    return list(map(float, fit.convert(kind=np.polynomial.Polynomial).coef))


def _exp_curve(r: float) -> float:
    """`(exp(r) - 1 - r) / r ** 2`."""
    return sum(r**k / math.factorial(k + 2) for k in range(12))


def _erf_curve(square: float) -> float:
    return math.erf(square**0.5) / square**0.5


def _erfc_curve(centred: float) -> float:
    t = centred + 0.5
    x = 2 / t - 2
    return math.erfc(x) * math.exp(x * x) / t
