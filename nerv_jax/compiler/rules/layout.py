"""Operations that only move elements, and so only rewrite indices."""

import functools
import itertools
from collections.abc import Sequence

from nerv_jax.compiler.rules.table import Translator, rule
from nerv_jax.compiler.step import Operation
from nerv_jax.native.tensors import Tensor, contents, filled
from nerv_jax.native.terms import Index, position

_moves = functools.partial(rule, by_parts=True, rounds=False)


@_moves("broadcast_in_dim")
def _broadcast(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    axes = list(map(int, operation.options["broadcast_dimensions"]))
    return translator.broadcast(x, operation.outputs[0].shape, axes)


@_moves("reshape squeeze")
def _reshape(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    if operation.name == "reshape" and operation.options["dimensions"] is not None:
        x = transposed(translator, x, operation.options["dimensions"])
    return translator.reshaped(x, operation.outputs[0].shape)


@_moves("transpose")
def _transpose(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    return transposed(translator, x, operation.options["permutation"])


@_moves("rev")
def _reverse(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    turned = [axis in operation.options["dimensions"] for axis in range(len(x.shape))]
    starts = [(size - 1) * is_turned for size, is_turned in zip(x.shape, turned, strict=True)]
    return _window(translator, x, x.shape, starts, [-1 if mark else 1 for mark in turned])


@_moves("slice")
def _slice(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    options, shape = operation.options, operation.outputs[0].shape
    return _window(translator, x, shape, options["start_indices"], options["strides"])


@_moves("split")
def _split(translator: Translator, operation: Operation, x: Tensor) -> list[Tensor]:
    sizes, axis = list(map(int, operation.options["sizes"])), operation.options["axis"]
    starts = itertools.accumulate(sizes, initial=0)
    return [part(translator, x, axis, *pair) for pair in zip(starts, sizes, strict=False)]


@_moves("unstack")
def _unstack(translator: Translator, operation: Operation, x: Tensor) -> list[Tensor]:
    axis = operation.options["axis"]
    return [picked(translator, x, axis, Index(place)) for place in range(x.shape[axis])]


@_moves("concatenate")
def _concatenate(translator: Translator, operation: Operation, *xs: Tensor) -> Tensor:
    return translator.joined(xs, operation.options["dimension"])


@_moves("stack")
def _stack(translator: Translator, operation: Operation, *xs: Tensor) -> Tensor:
    return stacked(translator, xs, operation.options["axis"])


@_moves("tile")
def _tile(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    wide = tuple(n for pair in zip(operation.options["reps"], x.shape, strict=True) for n in pair)
    copies = translator.broadcast(x, tuple(map(int, wide)), range(1, len(wide), 2))
    return translator.reshaped(copies, operation.outputs[0].shape)


@_moves("pad")
def _pad(translator: Translator, operation: Operation, x: Tensor, filling: Tensor) -> Tensor:
    if 0 in x.shape:
        return translator.broadcast(filling, operation.outputs[0].shape)
    return padded(translator, x, filling, operation.options["padding_config"])


@rule("iota")
def _iota(_: Translator, operation: Operation) -> Tensor:
    (result,), axis = operation.outputs, operation.options["dimension"]
    dtype = position(Index(), result.dtype).dtype
    return Tensor(result.shape, dtype, lambda i: position(i[axis], result.dtype))


@rule("empty empty2")
def _anything(_: Translator, operation: Operation) -> Tensor:
    """What a branch leaves for the derivative of another."""
    return filled(operation.outputs[0].shape, 0, operation.outputs[0].dtype)


def transposed(translator: Translator, x: Tensor, order: Sequence[int]) -> Tensor:
    places = [list(order).index(axis) for axis in range(len(order))]
    return translator.broadcast(x, tuple(x.shape[axis] for axis in order), places)


def part(translator: Translator, x: Tensor, axis: int, start: int, size: int) -> Tensor:
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return _window(translator, x, shape, [start * (a == axis) for a in range(len(shape))])


def picked(translator: Translator, x: Tensor, axis: int, index: Index) -> Tensor:
    """Without the axis, at one place on it."""
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return translator.view(x, shape, lambda i: (*i[:axis], index, *i[axis:]))


def stacked(translator: Translator, xs: Sequence[Tensor], axis: int) -> Tensor:
    shape = (*xs[0].shape[:axis], 1, *xs[0].shape[axis:])
    return translator.joined([translator.reshaped(x, shape) for x in xs], axis)


def padded(
    translator: Translator, x: Tensor, filling: Tensor, config: Sequence[Sequence[int]]
) -> Tensor:
    """`config` has the padding before, after and between the elements of each axis."""
    config = [list(map(int, own)) for own in config]
    if any(between for _, _, between in config):
        strides = [between + 1 for _, _, between in config]
        shape = tuple((n - 1) * stride + 1 for n, stride in zip(x.shape, strides, strict=True))
        array = translator.copied(translator.broadcast(filling, shape))
        translator.assign(array, x, lambda i: tuple(map(Index.__mul__, i, strides)))
        x = contents(array)
    for axis, (low, high, _) in enumerate(config):
        size = x.shape[axis] + low + high
        if low > 0 or high > 0:
            before, after = (
                translator.broadcast(filling, (*x.shape[:axis], max(0, n), *x.shape[axis + 1 :]))
                for n in (low, high)
            )
            x = translator.joined([before, x, after], axis)
        if low < 0 or high < 0:
            x = part(translator, x, axis, max(0, -low), size)
    return x


def _window(
    translator: Translator,
    x: Tensor,
    shape: tuple[int, ...],
    starts: Sequence[int],
    strides: Sequence[int] | None = None,
) -> Tensor:
    pairs = [(int(a), int(b)) for a, b in zip(starts, strides or [1] * len(shape), strict=True)]
    return translator.view(
        x, shape, lambda i: tuple(own * b + a for own, (a, b) in zip(i, pairs, strict=True))
    )
