"""Chooses the axis along which each nest's vectors lie, and the axis of each array that follows.

Each choice depends on the other, so a few starts are improved in turn, and the cheapest is taken.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from nerv_jax.native.kernel import Kernel, over
from nerv_jax.native.passes import costs
from nerv_jax.native.passes.products import axis_of, is_along_last
from nerv_jax.native.program import Nest, arrays_used, nests, products
from nerv_jax.native.terms import Array, Axis, Read, lookups

_GATHER_CYCLES = 0.8  # for each lane
_LANE_SUM_CYCLES = 1.2  # for each halving
_LOOP_CYCLES = 1


class _Option(NamedTuple):
    """A nest's `cycles` with one vector axis, and what it costs more if an array lies otherwise."""

    vector: Axis | None
    cycles: float
    wishes: list[tuple[Array, int, float]]

    def price(self, innermost: Mapping[Array, int]) -> float:
        lost = (more for array, axis, more in self.wishes if innermost.get(array, axis) != axis)
        return self.cycles + sum(lost)


def choose_vectors(kernel: Kernel) -> tuple[dict[Nest, Nest], dict[Array, int]]:
    """Each nest with its loops in order, and the innermost axis of the kernel's own arrays."""
    program = kernel.program
    fixed: dict[Array, int] = {}
    for product in products(program.items):
        for place in (product.assign.place, product.right):
            fixed[place.array] = axis_of(place, product.width) or 0
        if product.packs > 1:
            fixed[product.left.array] = axis_of(product.left, product.depth[0]) or 0
    own = [array for array in arrays_used(*program.items) if array.is_own]
    last = {a: max((n for n, size in enumerate(a.shape) if size > 1), default=0) for a in own}
    options = {nest: _options(kernel, nest, 1) for nest in nests(program.work)}
    ends = nests([*program.start, *program.finish])
    options |= {nest: _options(kernel, nest, 1 / program.steps) for nest in ends}

    def best(innermost: Mapping[Array, int]) -> dict[Nest, _Option]:
        return {n: min(ways, key=lambda way: way.price(innermost)) for n, ways in options.items()}

    def improved(innermost: Mapping[Array, int]) -> dict[Array, int]:
        votes: dict[Array, Counter[int]] = defaultdict(Counter)
        for option in best(innermost).values():
            for array, axis, more in option.wishes:
                votes[array][axis] += round(100 * more)
        return last | {array: count.most_common(1)[0][0] for array, count in votes.items()} | fixed

    def total(innermost: Mapping[Array, int]) -> float:
        return sum(option.price(innermost) for option in best(innermost).values())

    starts = [last | fixed, fixed, last | dict(program.row_axes) | fixed]
    innermost = min([last | fixed, *(improved(improved(start)) for start in starts)], key=total)
    return {nest: _ordered(nest, way.vector) for nest, way in best(innermost).items()}, innermost


def _options(kernel: Kernel, nest: Nest, weight: float) -> list[_Option]:
    sizes = {axis: kernel.size_of(axis, nest.row) for axis in nest.order}
    points, lanes = math.prod(sizes.values()), costs.lanes_of(nest, kernel.target)
    body = nest.instructions / 2 + _LOOP_CYCLES
    places = [*(a.place for a in nest.assigns), *(t for t in nest.terms if isinstance(t, Read))]
    found = []
    for axis in reversed(nest.order):
        if sizes[axis] == 1 or any(a.scatters and not a.is_apart_along(axis) for a in nest.assigns):
            continue
        cycles, wishes = points / sizes[axis] * over(sizes[axis], lanes) * body, []
        for assign in nest.assigns:
            if axis in assign.summed:
                results = points / math.prod(map(sizes.__getitem__, assign.summed))
                cycles += results * math.log2(min(lanes, sizes[axis])) * _LANE_SUM_CYCLES
        for place in (place for place in places if axis in place.axes):
            more = weight * _GATHER_CYCLES * points
            along = axis_of(place, axis)
            if along is None or any(axis in term.axes for term in lookups(place.indices)):
                cycles += more / weight
            elif place.array.is_own:
                wishes.append((place.array, along, more))
            elif not is_along_last(place, axis):
                cycles += more / weight
        found.append(_Option(axis, weight * cycles, wishes))
    return [*found, _Option(None, weight * points * body, [])]


def _ordered(nest: Nest, vector: Axis | None) -> Nest:
    """Summed axes go innermost, where their sums stay in registers."""
    sums = [assign.summed for assign in nest.assigns if assign.summed and not assign.scatters]
    summed = max(sums, key=sums.count, default=[])
    order = sorted(nest.order, key=lambda axis: (axis in summed, axis == vector))
    return Nest(nest.assigns, tuple(order), vector)
