"""Random numbers from Threefry-2x32 (Salmon et al., 2011), to the bit as JAX draws them."""

import math

import jax
import numpy as np

from nerv_jax.compiler.rules.layout import picked, stacked
from nerv_jax.compiler.rules.table import Pair, Translator, paired_rule, rule
from nerv_jax.compiler.step import Operation
from nerv_jax.native.program import Unsupported
from nerv_jax.native.tensors import Shape, Tensor, filled
from nerv_jax.native.terms import UINT32, Index, Indices, Term, apply, convert, position

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_UINT64 = np.dtype("uint64")


def _threefry(first_key: Term, second_key: Term, high: Term, low: Term) -> tuple[Term, Term]:
    keys = (first_key, second_key, first_key ^ second_key ^ _PARITY)
    a, b = high + keys[0], low + keys[1]
    for number in range(1, 6):
        for bits in _ROTATIONS[(number - 1) % 2]:
            a = a + b
            b = (apply("shift_left", b, bits) | apply("shift_right", b, 32 - bits)) ^ a
        a, b = a + keys[number % 3], b + (keys[(number + 1) % 3] + number)
    return a, b


def _words(translator: Translator, *given: Tensor) -> Pair:
    """Both are stored at once, so that they share the work."""
    given = tuple(map(translator.shared, given))
    first = translator.stored(translator.mapped(lambda *x: _threefry(*x)[0], *given))
    return Pair(first, translator.stored(translator.mapped(lambda *x: _threefry(*x)[1], *given)))


def _counted(translator: Translator, key: Pair, whole: Shape) -> list[Tensor]:
    """Each key beside the number of each element that it draws."""
    lead = len(key.first.shape)
    if not jax.config.values["jax_threefry_partitionable"] or math.prod(whole[lead:]) >= 1 << 31:
        raise Unsupported("it draws random numbers only as with jax_threefry_partitionable")

    def count(i: Indices) -> Term:
        places = (i[axis] * math.prod(whole[axis + 1 :]) for axis in range(lead, len(whole)))
        return position(sum(places, Index()), UINT32)

    words = (translator.broadcast(word, whole, range(lead)) for word in key)
    return [*words, filled(whole, 0, UINT32), Tensor(whole, UINT32, count)]


@rule("threefry2x32")
def _hash(translator: Translator, _: Operation, *given: Tensor) -> list[Tensor]:
    return list(_words(translator, *given))


@paired_rule("random_split")
def _split(translator: Translator, operation: Operation, key: Pair) -> Pair:
    return _words(translator, *_counted(translator, key, operation.outputs[0].shape))


@paired_rule("random_fold_in")
def _fold_in(translator: Translator, _: Operation, key: Pair, data: Tensor) -> Pair:
    return _words(translator, *key, filled((), 0, UINT32), translator.converted(data, UINT32))


@paired_rule("random_bits")
def _bits(translator: Translator, operation: Operation, key: Pair) -> Tensor:
    (result,) = operation.outputs

    def bits(*x: Term) -> Term:
        high, low = _threefry(*x)
        if result.dtype != _UINT64:
            return convert(high ^ low, result.dtype)
        return apply("shift_left", convert(high, _UINT64), 32) | convert(low, _UINT64)

    return translator.mapped(bits, *_counted(translator, key, result.shape))


@paired_rule("random_seed")
def _seed(translator: Translator, _: Operation, seed: Tensor) -> Pair:
    def high(x: Term) -> Term:
        return convert(apply("shift_right", convert(x, _UINT64), 32), UINT32)

    is_long = seed.dtype.itemsize == 8
    first = translator.mapped(high, seed) if is_long else filled(seed.shape, 0, UINT32)
    return Pair(first, translator.converted(seed, UINT32))


@paired_rule("random_wrap")
def _wrap(translator: Translator, _: Operation, words: Tensor) -> Pair:
    return Pair(*(picked(translator, words, len(words.shape) - 1, Index(n)) for n in range(2)))


@paired_rule("random_unwrap")
def _unwrap(translator: Translator, _: Operation, key: Pair) -> Tensor:
    return stacked(translator, key, len(key.first.shape))
