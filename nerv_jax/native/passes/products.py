"""Finds the sums of products that gain from tiles, and gives them factors that tiles can read."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from nerv_jax.native.kernel import Kernel, over
from nerv_jax.native.program import Assign, Item, Product
from nerv_jax.native.tensors import domain
from nerv_jax.native.terms import (
    BFLOAT16,
    INT32,
    Apply,
    Array,
    Axis,
    Home,
    Index,
    Read,
    Substitution,
    Term,
    convert,
    counters,
    lookups,
    read,
)

_TILE_CELLS = 24
_STEPS_A_BLOCK = 8  # about how many share the calls for a total
_LANE_SUM_CYCLES = 4
_PACKING_CYCLES = 1.5  # an element
# A large weight's packed copy also costs the faults of fresh pages, so it needs more uses.
_FEW_USES, _LARGE_WEIGHT, _FEW_USES_IF_LARGE, _FEW_STEPS = 8, 1 << 16, 128, 16


def match_products(kernel: Kernel) -> Kernel:
    innermost: dict[Array, int] = {}

    def matched(items: Sequence[Item]) -> list[Item]:
        matcher = _Matcher(kernel, innermost)
        return [new for item in items for new in matcher.items_for(item)]

    return kernel.with_program(kernel.program.with_lists(matched))


def axis_of(place: Read, counter: Axis) -> int | None:
    """The one axis of the array along which the counter moves, if it does so in steps of 1."""
    found = [
        (n, f) for n, index in enumerate(place.indices) for c, f in index.parts if c == counter
    ]
    return found[0][0] if len(found) == 1 and found[0][1] == 1 else None


def is_along_last(place: Read, counter: Axis) -> bool:
    axis = axis_of(place, counter)
    return axis is not None and math.prod(place.array.shape[axis + 1 :]) == 1


def has_few_uses(product: Product, steps: int) -> bool:
    """Whether its weight is sooner read where it lies than packed."""
    is_large = _points([*product.depth, product.width]) >= _LARGE_WEIGHT
    most = _FEW_USES_IF_LARGE if is_large else _FEW_USES
    return steps <= _FEW_STEPS and steps * _points(product.height) <= most


class _Matcher:
    """`innermost` has the axis that tiles need to lie together in memory, for some arrays."""

    def __init__(self, kernel: Kernel, innermost: dict[Array, int]) -> None:
        self._kernel, self._innermost = kernel, innermost
        self._copies: dict[tuple[Term, int | None, np.dtype], Array] = {}

    def items_for(self, item: Item) -> list[Item]:
        ways = list(self._ways(item)) if isinstance(item, Assign) else []
        best = min(ways, key=self._tiled_cycles, default=None)
        if best is None or self._tiled_cycles(best) >= self._plain_cycles(best):
            return [item]
        items: list[Item] = []
        assign, width = best.assign, best.width
        left, right = assign.value.arguments
        rounds = _is_rounded(left)
        if left.dtype == INT32:
            left = self._readable(items, best.left, best.left, best.depth[0], best.left.dtype)
            left = convert(left, INT32)
        elif rounds and self._takes_pairs(best):
            left = self._readable(items, left, best.left, best.depth[0], BFLOAT16)
        else:
            left = self._readable(items, left, best.left, None, left.dtype)
        if not _is_weight(best.right):
            right = self._readable(items, right, best.right, width, right.dtype)
        self._innermost[assign.array] = axis_of(assign.place, width) or 0
        return [*items, Product(dataclasses.replace(assign, value=left * right), width, rounds)]

    def _takes_pairs(self, product: Product) -> bool:
        """Whether the processor can multiply two steps of the depth at once."""
        is_even = len(product.depth) == 1 and product.depth[0].size % 2 == 0
        # Without such instructions pairs still halve the reading, for which a few rows wait.
        is_wanted = self._kernel.keeps_weights and _points(product.height) <= 2
        is_wanted |= self._kernel.target.has_bfloat16_products
        return is_wanted and is_even and _is_weight(product.right)

    def _are_bytes(self, assign: Assign, left: Read, right: Read) -> bool:
        """Whether they are as `compiler.quantising` makes them for this target: without -128."""
        wanted = np.dtype("u1" if self._kernel.target.byte_products == "vnni" else "i1")
        is_whole = [axis.size % 4 for axis in assign.summed] == [0] and _is_weight(right)
        is_quantised = self._kernel.keeps_weights and not _is_weight(left)
        return is_whole and is_quantised and (left.dtype, right.dtype) == (wanted, np.dtype("i1"))

    def _ways(self, assign: Assign) -> Iterator[Product]:
        value, is_total = assign.value, assign.array.home == Home.TOTAL
        if (
            assign.how != "add"
            or assign.scatters
            or (value.dtype.kind != "f" and value.dtype != INT32)
        ):
            return
        if not isinstance(value, Apply) or value.function != "mul":
            return
        factors = value.arguments
        if all(map(_is_rounded, factors)) or all(map(_is_widened, factors)):
            factors = tuple(term.arguments[0] for term in factors)
        if not (isinstance(factors[0], Read) and isinstance(factors[1], Read)):
            return
        if any(lookups(f.indices) and not f.array.is_given for f in (factors[0], factors[1])):
            return
        for first in (1, 0):
            left, right = factors[first], factors[1 - first]
            assert isinstance(left, Read) and isinstance(right, Read)
            if _is_weight(left) or (is_total and _is_weight(right)):
                continue
            if not left.axes.intersection(right.axes).issuperset(assign.summed):
                continue
            if value.dtype == INT32 and not self._are_bytes(assign, left, right):
                continue
            ordered = value.arguments[first] * value.arguments[1 - first]
            for width in reversed(assign.axes):
                own = axis_of(assign.place, width)
                if width in left.axes or own is None or axis_of(right, width) is None:
                    continue
                if is_total and not is_along_last(assign.place, width):
                    continue
                if self._innermost.get(assign.array, own) == own:
                    yield Product(dataclasses.replace(assign, value=ordered), width)

    def _tiled_cycles(self, product: Product) -> float:
        heads, height, depth = map(_points, (product.heads, product.height, product.depth))
        if height == 1 and not _is_weight(product.right):
            return math.inf  # nothing is used twice, and a plain loop can fuse
        vectors = over(product.width.size, self._kernel.target.lanes(product.right.dtype))
        calls = over(height * vectors, _TILE_CELLS) / (_STEPS_A_BLOCK if product.is_total else 1)
        cycles = heads * (height * vectors * depth / 2 + calls * self._kernel.target.call_cycles)
        steps = self._kernel.program.steps
        if not _is_weight(product.right) or self._kernel.keeps_weights:
            return cycles
        if has_few_uses(product, steps) and is_along_last(product.right, product.width):
            return cycles
        return cycles + heads * depth * product.width.size * _PACKING_CYCLES / steps

    def _plain_cycles(self, product: Product) -> float:
        assign, lanes = product.assign, self._kernel.target.lanes(product.right.dtype)

        def cycles(axis: Axis) -> float:
            fixed = (p for p in (assign.place, product.right) if not p.array.is_own)
            if any(axis in p.axes and not is_along_last(p, axis) for p in fixed):
                return assign.points
            lane_sums = assign.points / _points(product.depth) * (axis in product.depth)
            trips = assign.points / axis.size * over(axis.size, lanes)
            return trips + lane_sums * _LANE_SUM_CYCLES

        return min(map(cycles, assign.axes))

    def _readable(
        self, items: list[Item], term: Term, place: Read, inner: Axis | None, dtype: np.dtype
    ) -> Read:
        """Tiles read only the kernel's own arrays, since they may pass a row's end."""
        along = axis_of(place, inner) if inner else None
        is_ready = place.array.is_own and term is place and not lookups(place.indices)
        if dtype.itemsize == 1:  # a word of bytes must not begin in the midst of one
            is_ready &= not any(index.offset for index in place.indices)
        if is_ready and (along is None or self._innermost.setdefault(place.array, along) == along):
            return place
        own = list(dict.fromkeys([*counters(place.indices), *sorted(place.axes)]))
        axes, indices = domain([axis.size for axis in own])
        renaming = Substitution(axes=dict(zip(own, indices, strict=True)))
        key = renaming.term(term), own.index(inner) if inner else None, dtype
        if key not in self._copies:
            self._copies[key] = Array(dtype, tuple(axis.size for axis in own))
            items.append(Assign(self._copies[key], indices, key[0], axes))
        if key[1] is not None:
            self._innermost[self._copies[key]] = key[1]
        return read(self._copies[key], tuple(map(Index.of, own)))


def _is_rounded(term: Term) -> bool:
    return isinstance(term, Apply) and term.function == BFLOAT16.name


def _is_widened(term: Term) -> bool:
    return isinstance(term, Apply) and term.function == "convert" and term.dtype == INT32


def _is_weight(place: Read) -> bool:
    return place.array.home == Home.CONSTANT and not lookups(place.indices)


def _points(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)
