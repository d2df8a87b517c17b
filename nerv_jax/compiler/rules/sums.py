"""Operations that join many elements into one: reductions, products, convolutions, sorts."""

import math
from collections.abc import Callable, Sequence

from nerv_jax.compiler.precision import BFLOAT16 as BFLOAT16_PRODUCTS
from nerv_jax.compiler.products import sides
from nerv_jax.compiler.rules.layout import padded
from nerv_jax.compiler.rules.table import Translator, part_types, rule
from nerv_jax.compiler.step import Operation
from nerv_jax.native.functions import neutral
from nerv_jax.native.program import Unsupported
from nerv_jax.native.tensors import Shape, Tensor, contents, filled
from nerv_jax.native.terms import (
    BFLOAT16,
    BOOL,
    INT32,
    Array,
    Clamped,
    Index,
    Indices,
    Term,
    apply,
    computed,
    convert,
    position,
    select,
)

_HOW = {"sum": "add", "prod": "mul"}
_ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_JOINED_A_PASS = 4
_LONGEST_SORT = 512  # it compares each element with all others


def _how(name: str, x: Tensor) -> str:
    how = _HOW.get(name, name)
    return _ON_BOOLEANS.get(how, how) if x.dtype == BOOL else how


@rule("reduce_max reduce_min reduce_and reduce_or reduce_xor reduce_prod")
@rule("reduce_sum", by_parts=True)
def _reduce(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    how = _how(operation.name.removeprefix("reduce_"), x)
    if 0 in x.shape:
        return filled(operation.outputs[0].shape, neutral(how, x.dtype), x.dtype)
    return translator.reduced(x, operation.options["axes"], how)


@rule("reduce_window_sum reduce_window_max reduce_window_min")
def _pool(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    options, shape = operation.options, operation.outputs[0].shape
    how = _how(operation.name.removeprefix("reduce_window_"), x)
    ends = zip(options["padding"], options["base_dilation"], strict=True)
    config = [(*own, gap - 1) for own, gap in ends]
    windows = zip(
        *(options[f"window_{x}"] for x in ("dimensions", "strides", "dilation")), strict=True
    )
    return _pooled(translator, x, how, shape, config, [tuple(map(int, own)) for own in windows])


def _pooled(
    translator: Translator,
    x: Tensor,
    how: str,
    shape: Shape,
    padding: Sequence[Sequence[int]],
    windows: Sequence[Sequence[int]],
) -> Tensor:
    """`windows` has, for each axis, their size, their stride and the gap between their elements."""
    x, rank = padded(translator, x, filled((), neutral(how, x.dtype), x.dtype), padding), len(shape)
    elements = translator.view(
        translator.stored(x),
        (*shape, *(size for size, _, _ in windows)),
        lambda i: tuple(i[a] * by + i[rank + a] * gap for a, (_, by, gap) in enumerate(windows)),
    )
    return translator.reduced_to(elements, range(rank), how)


@rule("argmax argmin")
def _arg_extreme(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    """The first that is the extreme, or NaN."""
    (axis,), x = operation.options["axes"], translator.shared(x)
    others = [other for other in range(len(x.shape)) if other != axis]
    extreme = translator.reduced(x, [axis], _how(operation.name.removeprefix("arg"), x))

    def candidate(own: Term, best: Term, place: Term) -> Term:
        return select(apply("eq", own, best) | apply("ne", own, own), place, x.shape[axis])

    best = translator.broadcast(extreme, x.shape, others)
    found = translator.reduced(
        translator.mapped(candidate, x, best, _places(x.shape, axis)), [axis], "min"
    )
    return translator.converted(found, operation.outputs[0].dtype)


@rule("cumprod cummax cummin")
@rule("cumsum", by_parts=True)
def _running(translator: Translator, operation: Operation, x: Tensor) -> Tensor:
    """Each pass joins a few results of the one before, and so reaches that many times as far."""
    axis, how = operation.options["axis"], _how(operation.name.removeprefix("cum"), x)
    padding, windows, reach = [(0, 0, 0)] * len(x.shape), [(1, 1, 1)] * len(x.shape), 1
    while reach < x.shape[axis]:
        count = min(_JOINED_A_PASS, -(-x.shape[axis] // reach))
        more = (count - 1) * reach
        padding[axis] = (0, more, 0) if operation.options["reverse"] else (more, 0, 0)
        windows[axis] = count, 1, reach
        x, reach = _pooled(translator, x, how, x.shape, padding, list(windows)), count * reach
    return x


@rule("sort", rounds=False)
def _sort(translator: Translator, operation: Operation, *xs: Tensor) -> list[Tensor]:
    """Each element goes to its rank. Equal ones keep their order, and NaN comes last."""
    axis, key = operation.options["dimension"], translator.stored(xs[0])
    if key.shape[axis] > _LONGEST_SORT or operation.options["num_keys"] > 1:
        raise Unsupported(f"it has no sort of more than {_LONGEST_SORT} values, or by several keys")
    shape, last = (*key.shape, key.shape[axis]), len(key.shape)  # with the axis again at its end
    others = [last if own == axis else own for own in range(last)]
    here, there = _places(shape, axis), _places(shape, last)

    def is_ahead(own: Term, other: Term, a: Term, b: Term) -> Term:
        is_nan, other_is_nan = apply("ne", own, own), apply("ne", other, other)
        is_same = apply("eq", own, other) | (is_nan & other_is_nan)
        return convert(select(is_same, b < a, (other < own) | is_nan), INT32)

    pair = (translator.broadcast(key, shape, axes) for axes in (range(len(key.shape)), others))
    ranks = translator.reduced(
        translator.mapped(is_ahead, *pair, here, there), [len(key.shape)], "add"
    )
    ranks = translator.stored(ranks)

    def place(i: Indices) -> Indices:
        return (*i[:axis], Index.of(Clamped(ranks.at(i), key.shape[axis])), *i[axis + 1 :])

    arrays = [Array(x.dtype, x.shape) for x in xs]
    for array, x in zip(arrays, xs, strict=True):
        translator.assign(array, x, place)
    return list(map(contents, arrays))


def _places(shape: Shape, axis: int) -> Tensor:
    return Tensor(shape, INT32, lambda i: position(i[axis]))


@rule("dot_general")
def product(translator: Translator, operation: Operation, *factors: Tensor) -> Tensor:
    first, second = sides(operation)
    shape = operation.outputs[0].shape
    if 0 in factors[0].shape:
        return filled(shape, 0, part_types(operation.outputs[0].dtype)[0])
    # Each axis of the result keeps its number, and the summed ones follow.
    sizes = (*shape, *(factors[0].shape[axis] for axis in first.summed))
    heads, middle = len(first.heads), len(first.heads) + len(first.free)
    numbers = []
    for side, free in ((first, range(heads, middle)), (second, range(middle, len(shape)))):
        own = (*range(heads), *free, *range(len(shape), len(sizes)))
        known = dict(zip(side.heads + side.free + side.summed, own, strict=True))
        numbers.append([known[axis] for axis in range(len(known))])
    # In the order of the larger factor, the work fuses with that which makes it.
    larger = numbers[math.prod(factors[1].shape) > math.prod(factors[0].shape)]
    order = (
        list(dict.fromkeys([*larger, *range(len(sizes))])) if first.summed else range(len(sizes))
    )
    whole = tuple(sizes[number] for number in order)
    given = [
        translator.broadcast(_reusable(translator, x, whole), whole, list(map(order.index, own)))
        for x, own in zip(factors, numbers, strict=True)
    ]
    terms = translator.mapped(_multiplication(operation), *given)
    return translator.reduced_to(
        terms, list(map(order.index, range(len(shape)))), _how("add", terms)
    )


@rule("conv_general_dilated")
def _convolve(translator: Translator, operation: Operation, x: Tensor, weight: Tensor) -> Tensor:
    options, shape = operation.options, operation.outputs[0].shape
    if 0 in x.shape + weight.shape:
        raise Unsupported("it has a convolution of an empty array")
    of_x, of_weight, of_result = options["dimension_numbers"]
    config = [(0, 0, 0)] * len(x.shape)
    for axis, ends, gap in zip(of_x[2:], options["padding"], options["lhs_dilation"], strict=True):
        config[axis] = (*ends, gap - 1)
    x = translator.stored(padded(translator, x, filled((), 0, x.dtype), config))
    in_features, in_batch = options["feature_group_count"], options["batch_group_count"]
    batch, inputs = shape[of_result[0]], weight.shape[of_weight[1]]
    outputs, rank = shape[of_result[1]] // (in_features * in_batch), len(shape) - 2
    places, window = (
        [own[a] for a in axes[2:]] for own, axes in ((shape, of_result), (weight.shape, of_weight))
    )
    whole = (batch, *places, *window, inputs, in_features * in_batch, outputs)

    def in_x(i: Indices) -> Indices:
        steps = zip(
            i[1:], i[1 + rank :], options["window_strides"], options["rhs_dilation"], strict=False
        )
        spatial = [place * int(stride) + tap * int(gap) for place, tap, stride, gap in steps]
        row, feature = (
            i[0] + i[-2] * (batch * (in_batch > 1)),
            i[-3] + i[-2] * (inputs * (in_features > 1)),
        )
        return _arranged(of_x, [row, feature, *spatial])

    def in_weight(i: Indices) -> Indices:
        return _arranged(of_weight, [i[-2] * outputs + i[-1], i[-3], *i[1 + rank : -3]])

    def in_result(i: Indices) -> Indices:
        return _arranged(of_result, [i[0], i[-2] * outputs + i[-1], *i[1 : 1 + rank]])

    given = (
        translator.view(x, whole, in_x),
        translator.view(translator.stored(weight), whole, in_weight),
    )
    terms = translator.mapped(_multiplication(operation), *given)
    array = Array(terms.dtype, shape)
    translator.assign(array, terms, in_result, _how("add", terms))
    return contents(array)


def _arranged(axes: Sequence[int], indices: Sequence[Index]) -> Indices:
    return tuple(indices[list(axes).index(axis)] for axis in range(len(axes)))


def _reusable(translator: Translator, x: Tensor, whole: Shape) -> Tensor:
    return translator.stored(x) if math.prod(whole) > math.prod(x.shape) else x


def _multiplication(operation: Operation) -> Callable[[Term, Term], Term]:
    """A bfloat16 product is a float32 one of rounded factors."""
    precision, dtype = operation.options["precision"], part_types(operation.outputs[0].dtype)[0]
    exact = "F{0}_F{0}_F{0}".format(8 * dtype.itemsize)
    is_named = not isinstance(precision, tuple | None)
    if is_named and getattr(precision, "name", "") not in (exact, BFLOAT16_PRODUCTS.name):
        raise Unsupported("a product names its algorithm")
    rounds = precision is BFLOAT16_PRODUCTS or all(v.dtype == BFLOAT16 for v in operation.inputs)

    def multiply(*factors: Term) -> Term:
        a, b = (convert(convert(x, BFLOAT16) if rounds else x, computed(dtype)) for x in factors)
        return a & b if dtype == BOOL else a * b

    return multiply
