"""Operations on each element alone."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from nerv_jax.compiler.rules import angles
from nerv_jax.compiler.rules.table import Translator, rule
from nerv_jax.compiler.step import Operation
from nerv_jax.native.functions import FROM_LIBRARY
from nerv_jax.native.program import Unsupported
from nerv_jax.native.tensors import Tensor
from nerv_jax.native.terms import (
    BFLOAT16,
    BOOL,
    COMPARISONS,
    FLOAT16,
    FLOAT32,
    NARROW,
    Number,
    Term,
    apply,
    convert,
    number,
    select,
)

_NAMESAKES = """rem abs and or xor not sqrt floor ceil exp expm1 log log1p logistic tanh sin cos
    erf erfc erf_inv"""
_ON_BOOLEANS = {"add": "or", "mul": "and", "max": "or", "min": "and"}


def _divide(x: Term, y: Term) -> Term:
    """By a known float it is a multiplication, as in XLA."""
    if isinstance(y, Number) and y.dtype.kind == "f" and 1e-30 < abs(y.value) < 1e30:
        return x * (1 / y.value)
    return x / y


def _in_total_order(relation: str, *x: Term) -> Term:
    """As `searchsorted` compares: by the bits, with those of negative floats turned round."""
    if x[0].dtype.kind != "f":
        return apply(relation, *x)
    kind = np.dtype(f"i{x[0].dtype.itemsize}")
    words = (apply("bitcast", own, dtype=kind) for own in x)
    return apply(relation, *(select(n < 0, n ^ np.iinfo(kind).max, n) for n in words))


def _sign(x: Term) -> Term:
    return select(x > 0, 1, select(x < 0, -1, x) if x.dtype.kind != "u" else x)


def _shift(function: str, kind: str, x: Term, count: Term) -> Term:
    """The bits that a long shift moves out are gone, as in XLA."""
    own, bits = np.dtype(f"{kind}{x.dtype.itemsize}"), 8 * x.dtype.itemsize
    if isinstance(count, Number) and 0 <= count.value < bits:
        return convert(apply(function, convert(x, own), count.value), x.dtype)
    is_short = convert(count, np.dtype(f"u{x.dtype.itemsize}")) < bits
    moved = apply(function, convert(x, own), convert(select(is_short, count, bits - 1), own))
    return convert(moved if kind == "i" else select(is_short, moved, 0), x.dtype)


_FORMULAS: dict[str, Callable[..., Term]] = {
    **{n: functools.partial(apply, n) for n in (*_NAMESAKES.split(), *FROM_LIBRARY, *COMPARISONS)},
    **angles.FORMULAS,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (x + 1) * apply("sub", 1, x),
    "rsqrt": lambda x: apply("div", 1, apply("sqrt", x)),
    "clamp": lambda low, x, high: apply("min", apply("max", x, low), high),
    "div": _divide,
    **{f"{n}_to": functools.partial(_in_total_order, n) for n in ("eq", "lt", "le")},
    "sign": _sign,
    "log2": lambda x: apply("log", x) / math.log(2),
    "fmuladd": lambda x, y, z: x * y + z,
    "polynomial": lambda x, *each: functools.reduce(lambda total, c: total * x + c, each[::-1]),
    "is_finite": lambda x: abs(x) < math.inf,
    "pow": lambda x, y: apply("pow", x, convert(y, x.dtype)),
    "shift_left": functools.partial(_shift, "shift_left", "u"),
    "shift_right_logical": functools.partial(_shift, "shift_right", "u"),
    "shift_right_arithmetic": functools.partial(_shift, "shift_right", "i"),
}


@rule(" ".join(_FORMULAS))
def _formula(translator: Translator, operation: Operation, *x: Tensor) -> Tensor:
    if operation.name == "nextafter" and operation.outputs[0].dtype in NARROW:
        raise Unsupported(f"it has no nextafter of {operation.outputs[0].dtype}")
    # The gradient of erfc asks for the best exp, and ours is within a few units in the last place.
    if operation.options.get("accuracy") not in (None, lax.AccuracyMode.HIGHEST):
        raise Unsupported(f"it has no {operation.name} of a chosen accuracy")
    if operation.name == "pow" and x[0].dtype.kind != "f":
        raise Unsupported("it has no pow of integers")
    return translator.mapped(_FORMULAS[operation.name], *x)


@rule("mul max min")
@rule("add sub neg", by_parts=True)
def _arithmetic(translator: Translator, operation: Operation, *x: Tensor) -> Tensor:
    dtype = operation.outputs[0].dtype
    if dtype.kind in "iuf" and dtype not in NARROW:  # a product may be wider than its factors
        x = tuple(translator.converted(own, dtype) for own in x)
    name = _ON_BOOLEANS[operation.name] if dtype == BOOL else operation.name
    return translator.mapped(functools.partial(apply, name), *x)


@rule("add_any", by_parts=True)
def _add_errors(translator: Translator, _: Operation, *x: Tensor) -> Tensor:
    def add(a: Term, b: Term) -> Term:  # those of slices are padded with zeros
        zero = number(0, a.dtype)
        return b if a is zero else a if b is zero else a + b

    return translator.mapped(add, *x)


@rule("copy name pvary stop_gradient", by_parts=True, rounds=False)
def _unchanged(_: Translator, __: Operation, x: Tensor) -> Tensor:
    return x


@rule("optimization_barrier", by_parts=True, rounds=False)
def _all_unchanged(_: Translator, __: Operation, *x: Tensor) -> list[Tensor]:
    return list(x)


@rule("select_n", by_parts=True, rounds=False)
def _select(translator: Translator, _: Operation, *x: Tensor) -> Tensor:
    def chosen(which: Term, result: Term, *others: Term) -> Term:
        for place, case in enumerate(others, start=1):
            result = select(which if which.dtype == BOOL else which >= place, case, result)
        return result

    return translator.mapped(chosen, *x)


@rule("convert_element_type", rounds=False)
def _convert(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    return translator.converted(x, operation.outputs[0].dtype)


@rule("bitcast_convert_type", rounds=False)
def _bitcast(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    old, new = operation.inputs[0].dtype, operation.outputs[0].dtype
    if old.itemsize != new.itemsize or {old, new} & {*NARROW, BOOL}:
        raise Unsupported(f"it has no bitcast from {old} to {new}")
    return translator.mapped(lambda term: apply("bitcast", term, dtype=new), x)


@rule("round")
def _round(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    name = "roundeven" if operation.options["rounding_method"] else "round"
    return translator.mapped(functools.partial(apply, name), x)


@rule("reduce_precision", rounds=False)
def _reduce_precision(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    """`jax.checkpoint` asks for a value's own precision, to keep XLA from adding to it."""
    dtype = operation.inputs[0].dtype
    bits = operation.options["exponent_bits"], operation.options["mantissa_bits"]
    own = {BFLOAT16: (8, 7), FLOAT16: (5, 10), FLOAT32: (8, 23)}.get(dtype, (11, 52))
    if bits[0] >= own[0] and bits[1] >= own[1]:
        return x
    if (dtype, bits) != (FLOAT32, (8, 7)):
        raise Unsupported("it rounds only to bfloat16")
    return translator.converted(x, BFLOAT16)


@rule("integer_pow")
def _integer_power(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    exponent = operation.options["y"]

    def raised(term: Term) -> Term:
        result = power(term, abs(exponent), operator.mul) if exponent else number(1, term.dtype)
        return apply("div", 1, result) if exponent < 0 else result

    return translator.mapped(raised, x)


def power(x: Any, exponent: int, multiply: Callable[[Any, Any], Any]) -> Any:
    if exponent == 1:
        return x
    half = power(x, exponent // 2, multiply)
    return functools.reduce(multiply, [half, half] + [x] * (exponent % 2))
