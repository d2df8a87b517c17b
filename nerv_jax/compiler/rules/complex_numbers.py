"""Complex numbers, as pairs of real ones. The linear operations have no rules of their own."""

import math
import operator
from collections.abc import Callable
from typing import Any

from nerv_jax.compiler.rules.angles import atan2
from nerv_jax.compiler.rules.elementwise import power
from nerv_jax.compiler.rules.sums import product
from nerv_jax.compiler.rules.table import (
    Pair,
    Translated,
    Translator,
    paired_rule,
    part_types,
    parts,
)
from nerv_jax.compiler.step import Operation
from nerv_jax.native.tensors import Tensor, filled
from nerv_jax.native.terms import BOOL, Term, apply, number, select

Complex = tuple[Term, Term]


def _multiply(x: Complex, y: Complex) -> Complex:
    return x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]


def _divide(x: Complex, y: Complex) -> Complex:
    """By way of the ratio of the divisor's parts, whose squares might overflow."""
    is_flat = abs(y[0]) >= abs(y[1])
    large, small = select(is_flat, *y), select(is_flat, y[1], y[0])
    first, second = select(is_flat, *x), select(is_flat, x[1], x[0])
    ratio = select(apply("eq", large, 0), 0, small / large)
    scale, crossed = large + small * ratio, second - first * ratio
    return (first + second * ratio) / scale, select(is_flat, crossed, -crossed) / scale


def _exp(x: Complex) -> Complex:
    size = apply("exp", x[0])
    return size * apply("cos", x[1]), select(apply("eq", x[1], 0), x[1], size * apply("sin", x[1]))


def _abs(x: Complex) -> Term:
    large, small = (apply(name, abs(x[0]), abs(x[1])) for name in ("max", "min"))
    ratio = select((small > 0) & (small < math.inf), small / large, 0)
    return large * apply("sqrt", ratio * ratio + 1)


def _equal(x: Complex, y: Complex) -> Term:
    return apply("eq", x[0], y[0]) & apply("eq", x[1], y[1])


_FORMULAS: dict[str, Callable[..., Complex | Term]] = {
    "mul": _multiply,
    "div": _divide,
    "square": lambda x: _multiply(x, x),
    "exp": _exp,
    "log": lambda x: (apply("log", _abs(x)), atan2(x[1], x[0])),
    "abs": _abs,
    "eq": _equal,
    "ne": lambda x, y: ~_equal(x, y),
}


def _mapped(
    translator: Translator, formula: Callable[..., Any], is_real: bool, *x: Pair
) -> Translated:
    given = [translator.shared(part) for pair in x for part in pair]

    def result(*terms: Term) -> Any:
        return formula(*zip(terms[::2], terms[1::2], strict=True))

    if is_real:
        return translator.mapped(result, *given)
    first = translator.mapped(lambda *terms: result(*terms)[0], *given)
    return Pair(first, translator.mapped(lambda *terms: result(*terms)[1], *given))


@paired_rule(" ".join(_FORMULAS))
def _formula(translator: Translator, operation: Operation, *x: Pair) -> Translated:
    is_real = not part_types(operation.outputs[0].dtype)[1:]
    return _mapped(translator, _FORMULAS[operation.name], is_real, *x)


@paired_rule("integer_pow")
def _integer_power(translator: Translator, operation: Operation, x: Pair) -> Translated:
    exponent = operation.options["y"]

    def raised(own: Complex) -> Complex:
        one = number(1, own[0].dtype), number(0, own[0].dtype)
        result = power(own, abs(exponent), _multiply) if exponent else one
        return _divide(one, result) if exponent < 0 else result

    return _mapped(translator, raised, False, x)


@paired_rule("complex")
def _complex(translator: Translator, operation: Operation, *x: Tensor) -> Pair:
    return Pair(*(translator.broadcast(part, operation.outputs[0].shape) for part in x))


@paired_rule("real imag")
def _part(_: Translator, operation: Operation, x: Pair) -> Tensor:
    return x[operation.name == "imag"]


@paired_rule("conj")
def _conjugate(translator: Translator, _: Operation, x: Translated) -> Pair:
    real, imaginary = _both(x)
    return Pair(real, translator.mapped(operator.neg, imaginary))


@paired_rule("convert_element_type")
def _convert(translator: Translator, operation: Operation, x: Translated) -> Translated:
    types = part_types(operation.outputs[0].dtype)
    first, second = (translator.converted(part, types[0]) for part in _both(x))
    if types == [BOOL]:
        return translator.mapped(operator.or_, first, second)
    return Pair(first, second) if types[1:] else first


@paired_rule("dot_general")
def _product(translator: Translator, operation: Operation, x: Translated, y: Translated) -> Pair:
    left, right = ([translator.stored(part) for part in parts(own)] for own in (x, y))
    found = [[product(translator, operation, a, b) for b in right] for a in left]
    if len(left) + len(right) < 4:
        plain = [term for row in found for term in row]
        return Pair(*plain) if plain[1:] else _both(plain[0])
    return Pair(
        translator.mapped(operator.sub, found[0][0], found[1][1]),
        translator.mapped(operator.add, found[0][1], found[1][0]),
    )


def _both(x: Translated) -> Pair:
    return x if isinstance(x, Pair) else Pair(x, filled(x.shape, 0, x.dtype))
