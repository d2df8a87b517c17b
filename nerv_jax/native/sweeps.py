"""Emits a sweep: one pass of vectors along a row."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from nerv_jax.native.arithmetic import Arithmetic
from nerv_jax.native.code import BIT, BYTE, INT, REAL, Code, Index
from nerv_jax.native.description import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    Apply,
    Buffer,
    Load,
    Number,
    Store,
    Sweep,
    Term,
    in_order,
)

_IN_REGISTERS = {FLOAT: REAL, INTEGER: INT, BOOLEAN: BIT}
_IN_MEMORY = _IN_REGISTERS | {BOOLEAN: BYTE}
_INTERLEAVED = 2
# The address of a buffer's row, for writing or for reading.
RowAddress = Callable[[Buffer, bool], Any]


def emit_sweep(code: Code, sweep: Sweep, lanes: int, address: RowAddress) -> None:
    """The sweep on one row. It touches just its own columns, also in the last vector."""
    length, terms = sweep.stores[0].length, list(in_order(store.value for store in sweep.stores))
    if length >= 2 * lanes:
        lanes *= _INTERLEAVED  # two vectors at a time hide each other's latency
    lanes = min(lanes, _next_power(length))
    with code.loop(0, sweep.repeats) as repeat:
        starts: dict[Load | Store, Any] = {}
        places: list[Load | Store] = [term for term in terms if isinstance(term, Load)]
        for place in places + list(sweep.stores):
            shift = sweep.shifts.get(place, 0)
            _check_inside(
                place,
                max(0, shift * (sweep.repeats - 1)),
                min(0, shift * (sweep.repeats - 1)),
                length,
            )
            row = address(place.buffer, isinstance(place, Store))
            starts[place] = code.at(
                row, (repeat * shift + place.column) * place.buffer.dtype.itemsize
            )
        uniform: dict[Term, Any] = {}
        _Pass(code, starts, 0, 1, 1, uniform).compute([term for term in terms if term.is_uniform])
        totals = {
            store: code.slot(
                ir.VectorType(_IN_REGISTERS[store.buffer.dtype], lanes)(_neutral(store))
            )
            for store in sweep.stores
            if store.reduction
        }

        def vectors(column: Index, count: int, width: int) -> None:
            _Pass(code, starts, column, count, width, uniform).run(sweep, totals)

        if whole := length - length % lanes:
            with code.loop(0, whole, lanes) as column:
                vectors(column, lanes, lanes)
        if rest := length - whole:
            vectors(whole, rest, _next_power(rest))
        for store, total in totals.items():
            _write(code, starts[store], 0, _across_lanes(code, store, code.builder.load(total)))


class _Pass:
    """`count` columns from `column` on, in vectors of `lanes`."""

    def __init__(
        self,
        code: Code,
        starts: dict[Load | Store, Any],
        column: Index,
        count: int,
        lanes: int,
        uniform: dict[Term, Any],
    ) -> None:
        self._code, self._starts, self._uniform = code, starts, uniform
        self._column, self._count, self._lanes = column, count, lanes
        self._arithmetic = Arithmetic(code, lanes)
        self._values: dict[Term, Any] = {}

    def run(self, sweep: Sweep, totals: dict[Store, Any]) -> None:
        code = self._code
        for store in sweep.stores:
            self.compute(list(in_order([store.value], [*self._values, *self._uniform])))
            value = code.resized(self._value(store.value), self._count)
            if store.reduction:
                total = code.builder.load(totals[store])
                value = code.resized(value, total.type.count, _neutral(store))
                code.builder.store(_combined(code, store, total, value), totals[store])
            else:
                _write(code, self._starts[store], self._column * store.buffer.dtype.itemsize, value)

    def compute(self, terms: list[Term]) -> None:
        for term in terms:
            (self._uniform if term.is_uniform else self._values)[term] = self._computed(term)

    def _computed(self, term: Term) -> Any:
        code, element = self._code, _IN_REGISTERS[term.dtype]
        if isinstance(term, Number):
            return ir.VectorType(element, 1)(term.value)
        if isinstance(term, Apply):
            return self._arithmetic.apply(term.function, element, *map(self._value, term.arguments))
        assert isinstance(term, Load)
        kind = ir.VectorType(_IN_MEMORY[term.dtype], self._count)
        value = code.resized(
            code.load(self._starts[term], self._column * term.dtype.itemsize, kind), self._lanes
        )
        return (
            code.builder.icmp_unsigned("!=", value, value.type(None)) if element == BIT else value
        )

    def _value(self, term: Term) -> Any:
        if term not in self._values:
            self._values[term] = self._code.spread(self._uniform[term], self._lanes)
        return self._values[term]


def _write(code: Code, pointer: Any, offset: Index, value: Any) -> None:
    if value.type.element == BIT:
        value = code.builder.zext(value, ir.VectorType(BYTE, value.type.count))
    code.store(pointer, offset, value)


def _across_lanes(code: Code, store: Store, total: Any) -> Any:
    while (half := total.type.count // 2) > 0:
        halves = (code.shuffle(total, total, range(start, start + half)) for start in (0, half))
        total = _combined(code, store, *halves)
    return total


def _combined(code: Code, store: Store, first: Any, second: Any) -> Any:
    assert store.reduction
    return Arithmetic(code, first.type.count).apply(
        store.reduction, first.type.element, first, second
    )


def _neutral(store: Store) -> Any:
    limits = np.iinfo(np.int32)
    low, high = (-math.inf, math.inf) if store.buffer.dtype == FLOAT else (limits.min, limits.max)
    return {"add": 0, "or": 0, "and": 1, "max": low, "min": high}[store.reduction or ""]


def _check_inside(place: Load | Store, most_shift: int, least_shift: int, length: int) -> None:
    """The last defence against code that would leave its buffer."""
    is_single = place.is_uniform if isinstance(place, Load) else place.reduction
    last = place.column + most_shift + (0 if is_single else length - 1)
    if place.column + least_shift < 0 or last >= place.buffer.width:
        raise IndexError(f"The native loop would leave a row of {place.buffer.width}, at {last}.")


def _next_power(count: int) -> int:
    return 1 << (count - 1).bit_length()
