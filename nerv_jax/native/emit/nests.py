"""Emits a nest: its loops, with each term computed in the outermost one that it can be."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nerv_jax.native import functions
from nerv_jax.native.emit import arithmetic
from nerv_jax.native.emit.writer import Count, Slot, Value, Writer
from nerv_jax.native.kernel import Kernel
from nerv_jax.native.passes import costs
from nerv_jax.native.program import Assign, Nest
from nerv_jax.native.terms import (
    BFLOAT16,
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    UINT32,
    Apply,
    Array,
    Axis,
    Clamped,
    Index,
    Number,
    Position,
    Read,
    Term,
    computed,
    in_order,
)

_BYTE, _HALF_WORD = np.dtype("u1"), np.dtype("u2")
# Several vectors at a time hide each other's latency, which a long body does by itself.
_SHORT_BODY, _LONG_BODY = 12, 250
_CHAINS = 4


def load(code: Writer, pointer: Value, dtype: np.dtype, lanes: int) -> Value:
    """Elements that are stored as `dtype`, as they are computed with."""
    if dtype == BOOL:
        return code.compare(code.load(pointer, _BYTE, lanes), "ne", 0)
    if dtype == BFLOAT16:
        return code.bitcast(code.cast(code.load(pointer, _HALF_WORD, lanes), UINT32) << 16, FLOAT32)
    return code.cast(code.load(pointer, dtype, lanes), computed(dtype))


def store(code: Writer, pointer: Value, dtype: np.dtype, value: Value) -> None:
    """A narrow float has been rounded already."""
    if dtype == BFLOAT16:
        value, dtype = code.bitcast(value, UINT32) >> 16, _HALF_WORD
    code.store(pointer, code.cast(value, _BYTE if dtype == BOOL else dtype))


class Surroundings(NamedTuple):
    """Where each array begins at this step, the group's first row, and the axes that are cut."""

    starts: Mapping[Array, Value]
    first_row: Count
    ranges: Mapping[Axis, tuple[Count, Count]]


class _Point(NamedTuple):
    """Within some of the loops. `used` of a vector's `lanes` lie inside the vector axis."""

    counters: dict[Axis, Count]
    values: dict[Term, Value]
    sums: dict[Assign, Slot]
    used: int = 1
    lanes: int = 1


def emit_nest(code: Writer, kernel: Kernel, nest: Nest, surroundings: Surroundings) -> None:
    """It touches just its own elements, also in the last vector."""
    _Emitter(code, kernel, nest, surroundings).level(0, _Point({}, {}, {}))


class _Emitter:
    def __init__(
        self, code: Writer, kernel: Kernel, nest: Nest, surroundings: Surroundings
    ) -> None:
        self._code, self._kernel, self._nest, self._around = code, kernel, nest, surroundings
        depths = {axis: depth for depth, axis in enumerate(nest.order, 1)}
        self._depths = {t: max(map(depths.__getitem__, t.axes), default=0) for t in nest.terms}
        # The loops from this depth on leave the place alone, so its sum stays in a register.
        self._summing = {
            assign: depth
            for assign in nest.assigns
            if assign.how and not assign.scatters
            if (depth := max(map(depths.__getitem__, assign.place.axes), default=0)) < len(depths)
        }
        self._is_short = nest.instructions <= _SHORT_BODY
        self._lanes = self._vector_lanes() if nest.vector else 1

    def _vector_lanes(self) -> int:
        nest, lanes = self._nest, costs.lanes_of(self._nest, self._kernel.target)
        assert nest.vector
        size, body = self._kernel.size_of(nest.vector, nest.row), nest.instructions
        most = 1 if body > _LONG_BODY else 4 if self._is_short and self._summing else 2
        while most > 1 and size < most * lanes:
            most //= 2
        return min(most * lanes, _next_power(size))

    def _range(self, axis: Axis) -> tuple[Count, Count]:
        return self._around.ranges.get(axis, (0, axis.size))

    def level(self, depth: int, outer: _Point) -> None:
        point = outer._replace(values=dict(outer.values), sums=dict(outer.sums))
        if depth == len(self._nest.order):
            for assign in self._nest.assigns:
                self._assign(assign, point)
            return
        self._compute([term for term, own in self._depths.items() if own == depth], point)
        axis, opened = self._nest.order[depth], [a for a, d in self._summing.items() if d == depth]
        is_ahead = self._nest.vector in self._nest.order[depth:]
        is_last = depth + 1 == len(self._nest.order)
        chains = [point]
        if is_last and opened and axis != self._nest.vector and self._has_chains(axis):
            chains += [point._replace(sums=dict(point.sums)) for _ in range(_CHAINS - 1)]
        for chain in chains:
            for assign in opened:
                lanes = self._lanes if is_ahead else point.lanes
                first = self._code.constant(_neutral(assign), assign.value.dtype, lanes)
                chain.sums[assign] = self._code.slot(first)
        if axis == self._nest.vector:
            self._vector_loop(depth, point)
        else:
            with self._code.loop(*self._range(axis), len(chains)) as counter:
                for number, chain in enumerate(chains):
                    counters = point.counters | {axis: counter + number}
                    self.level(depth + 1, chain._replace(counters=counters))
        for assign in opened:
            totals = [chain.sums[assign].get() for chain in chains]
            while len(totals) > 1:
                totals = [_joined(assign, *totals[n : n + 2]) for n in range(0, len(totals), 2)]
            self._write(assign, totals[0], point, self._nest.order[:depth], is_ahead)

    def _has_chains(self, axis: Axis) -> bool:
        """Whether several sums go side by side, since one would wait for itself."""
        is_narrow = self._lanes <= costs.lanes_of(self._nest, self._kernel.target)
        is_even = axis not in self._around.ranges and axis.size % _CHAINS == 0
        return self._is_short and is_narrow and is_even

    def _vector_loop(self, depth: int, point: _Point) -> None:
        axis, lanes = self._nest.order[depth], self._lanes
        start, stop = self._range(axis)

        def vectors(first: Count, last: Count, count: int, width: int) -> None:
            with self._code.loop(first, last, count) as counter:
                counters = point.counters | {axis: counter}
                self.level(depth + 1, point._replace(counters=counters, used=count, lanes=width))

        rest = (stop - start) % lanes
        if isinstance(rest, Value) or (stop - start) != rest:
            vectors(start, stop - rest, lanes, lanes)
        if isinstance(rest, Value):
            vectors(stop - rest, stop, 1, 1)
        elif rest:
            vectors(stop - rest, stop, rest, _next_power(rest))

    def _assign(self, assign: Assign, point: _Point) -> None:
        code, value = self._code, assign.value
        is_fused = isinstance(value, Apply) and (assign.how, value.function) == ("add", "mul")
        if assign in point.sums and is_fused and value.dtype.kind == "f":
            total = point.sums[assign].get()
            if total.lanes == point.lanes and (point.used == point.lanes or self._is_kept(assign)):
                self._compute(list(value.arguments), point)
                factors = map(point.values.__getitem__, value.arguments)
                point.sums[assign].set(arithmetic.fma(*factors, total))
                return
        self._compute(assign.terms, point)
        result = code.spread(point.values[value], point.lanes)
        if assign in point.sums:
            total = point.sums[assign].get()
            if not self._is_kept(assign):
                result = code.resized(
                    code.resized(result, point.used), total.lanes, _neutral(assign)
                )
            point.sums[assign].set(_joined(assign, total, result))
            return
        # What the nest reads of this array is from before the pass.
        old = [t for t in self._nest.terms if isinstance(t, Read) and t.array is assign.array]
        self._compute(list(old), point)
        with code.when(assign.guard is None or point.values[assign.guard]):
            self._write(assign, result, point, self._nest.order, False)

    def _is_kept(self, assign: Assign) -> bool:
        """Whether each lane is an element of its own in the result."""
        return self._nest.vector in assign.place.axes

    def _write(
        self, assign: Assign, value: Value, point: _Point, around: tuple[Axis, ...], is_whole: bool
    ) -> None:
        """`around` are the loops that it is in; `is_whole` says that all lanes hold something."""
        code, dtype = self._code, assign.array.dtype
        if self._is_kept(assign):
            value = code.resized(value, point.used)
        elif value.lanes > 1:
            if not is_whole:
                value = code.resized(code.resized(value, point.used), value.lanes, _neutral(assign))
            value = _across_lanes(assign, value)
        address = self._address(assign.place, point)
        outer = [axis for axis in around if axis in assign.summed]
        if assign.how and (assign.adds or outer):
            old = load(code, address, dtype, value.lanes)
            if not assign.adds:
                steps = sum(point.counters[axis] - self._range(axis)[0] for axis in outer)
                old = code.select(code.compare(steps, "eq", 0), _neutral(assign), old)
            value = _joined(assign, old, value)
        store(code, address, dtype, value)

    def _compute(self, terms: list[Term], point: _Point) -> None:
        for term in in_order(terms, point.values):
            point.values[term] = self._computed(term, point)

    def _computed(self, term: Term, point: _Point) -> Value:
        code = self._code
        if isinstance(term, Number):
            return code.constant(term.value, term.dtype)
        if isinstance(term, Apply):
            arguments = map(point.values.__getitem__, term.arguments)
            return arithmetic.apply(term.function, term.dtype, *arguments)
        count, lanes = (point.used, point.lanes) if self._nest.vector in term.axes else (1, 1)
        if isinstance(term, Position):
            first, stride = self._offset(term.index, point, True)
            value = code.cast(code.value(first), INT32)
            if value.lanes > 1:
                value = code.resized(value, lanes)
            return value + code.ramp(lanes, INT32, stride) if stride else value
        assert isinstance(term, Read)
        return code.resized(load(code, self._address(term, point), term.array.dtype, count), lanes)

    def _address(self, place: Read, point: _Point) -> Value:
        """Of the first lane if the others follow it, and otherwise of each."""
        code, size = self._code, place.array.dtype.itemsize
        offset, stride = self._offset(
            self._kernel.flat(place) * size, point, not place.array.is_own
        )
        start = self._around.starts[place.array]
        if isinstance(offset, Value) and offset.lanes > 1:
            return code.at(start, offset + code.ramp(point.used, INT64, stride))
        start = code.at(start, offset)
        if stride in (0, size) or point.used == 1:
            return start
        return code.at(
            start, code.ramp(point.used, INT32 if abs(stride) < 1 << 24 else INT64, stride)
        )

    def _offset(self, index: Index, point: _Point, is_global: bool) -> tuple[Count, int]:
        """The index at the first lane, or at each if data moves it; and its stride over lanes."""
        code, total = self._code, 0
        factors = dict(index.parts)
        for axis in (axis for axis in self._nest.order if axis in factors):
            first = self._around.first_row if is_global and axis == self._nest.row else 0
            total = total + (point.counters[axis] + first) * factors[axis]
        for counter, factor in index.parts:
            if isinstance(counter, Clamped):
                self._compute([counter.term], point)
                data = point.values[counter.term]
                data = code.resized(data, point.used) if data.lanes > 1 else data
                total = total + _clamped(data, counter.size) * factor
        stride = factors.get(self._nest.vector, 0) if self._nest.vector else 0
        return total + index.offset, stride


def _clamped(x: Value, size: int) -> Value:
    code = x.code
    if x.dtype.kind == "i":
        x = code.select(x < 0, 0, x)
    wide = code.cast(code.cast(x, np.dtype(f"u{x.dtype.itemsize}")), np.dtype("u8"))
    return code.cast(code.select(wide < size, wide, size - 1), INT64)


def _across_lanes(assign: Assign, total: Value) -> Value:
    while (half := total.lanes // 2) > 0:
        halves = (total.code.shuffle(total, total, range(n, n + half)) for n in (0, half))
        total = _joined(assign, *halves)
    return total


def _joined(assign: Assign, first: Value, second: Value) -> Value:
    assert assign.how
    return arithmetic.apply(assign.how, first.dtype, first, second)


def _neutral(assign: Assign) -> float:
    assert assign.how
    return functions.neutral(assign.how, assign.value.dtype)


def _next_power(count: int) -> int:
    return 1 << (count - 1).bit_length()
