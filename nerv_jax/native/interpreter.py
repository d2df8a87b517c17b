"""What a program means, in NumPy: the twin against which each pass and each kernel is tested."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nerv_jax.native.functions import FUNCTIONS, neutral
from nerv_jax.native.program import Assign, Item, Program, While, assigns
from nerv_jax.native.terms import (
    Apply,
    Array,
    Axis,
    Home,
    Index,
    Number,
    Position,
    Read,
    Term,
    computed,
)


def interpret(
    program: Program, arguments: Sequence[np.ndarray], steps: int, reverse: bool = False
) -> list[np.ndarray]:
    """The results, with all the steps as one block."""
    whole = dict(zip(program.arguments, arguments, strict=True))
    for array in program.results:
        lead = (steps,) if array.home == Home.OUTPUT else ()
        whole[array] = np.zeros(lead + array.shape, array.dtype)
    times = range(steps)[:: -1 if reverse else 1]
    memories = [_Memory(whole, time) for time in times]
    with np.errstate(all="ignore"):
        _Memory(whole, 0).run(program.start)
        for part in program.parts:
            for memory in memories:
                memory.run(part)
        _Memory(whole, 0).run(program.finish)
    return [whole[array] for array in program.results]


class _Memory:
    """The arrays as one step sees them."""

    def __init__(self, whole: dict[Array, np.ndarray], time: int) -> None:
        self._whole, self._time = whole, time
        self._scratch: dict[Array, np.ndarray] = {}

    def __getitem__(self, array: Array) -> np.ndarray:
        if array.home in (Home.FRAME, Home.OUTPUT):
            return self._whole[array][self._time, ...]
        known = self._scratch if array.home == Home.SCRATCH else self._whole
        if array not in known:  # what is read before it is written shows in the results
            known[array] = np.full(array.shape, 99 if array.dtype.kind in "biu" else np.nan)
            known[array] = known[array].astype(array.dtype)
        return known[array]

    def run(self, items: Sequence[Item]) -> None:
        for item in items:
            if isinstance(item, While):
                while self[item.flag]:
                    self.run(item.body)
                continue
            for assign, places, values in [(a, *self._evaluated(a)) for a in assigns([item])]:
                flat = self[assign.array].reshape(-1)
                if assign.how is None:
                    flat[places] = values
                    continue
                if not assign.adds:
                    flat[places] = neutral(assign.how, computed(flat.dtype))
                _joining(assign).at(flat, places, values)

    def _evaluated(self, assign: Assign) -> tuple[np.ndarray, np.ndarray]:
        """The flat places that it writes, and their values."""
        sizes = [axis.size for axis in assign.axes]
        known: dict[Any, Any] = dict(zip(assign.axes, np.indices(sizes, sparse=True), strict=True))
        for term in assign.terms:
            known[term] = np.asarray(self._value(term, known)).astype(term.dtype)
        place = np.ravel_multi_index(
            [_number(index, known) for index in assign.indices] or [0], assign.array.shape or [1]
        )
        values = np.broadcast_to(known[assign.value], sizes)
        if assign.summed and not assign.scatters:  # far sooner than element by element
            summed = tuple(map(assign.axes.index, assign.summed))
            values = _joining(assign).reduce(values, summed, values.dtype, keepdims=True)
        holds = np.broadcast_to(known.get(assign.guard, True), values.shape)
        return np.broadcast_to(place, values.shape)[holds], values[holds]

    def _value(self, term: Term, known: dict[Any, Any]) -> Any:
        if isinstance(term, Number):
            return np.array(term.value, term.dtype)
        if isinstance(term, Position):
            return _number(term.index, known)
        if isinstance(term, Read):
            return self[term.array][tuple(_number(index, known) for index in term.indices)]
        assert isinstance(term, Apply)
        result_type = [term.dtype] * (term.function in ("convert", "bitcast"))
        return FUNCTIONS[term.function].meaning(*map(known.get, term.arguments), *result_type)


def _joining(assign: Assign) -> Any:
    assert assign.how
    return FUNCTIONS[assign.how].meaning


def _number(index: Index, known: dict[Any, Any]) -> Any:
    total: Any = index.offset
    for counter, factor in index.parts:
        if isinstance(counter, Axis):
            total = total + factor * known[counter]
        else:
            data = np.clip(known[counter.term].astype(float), 0, counter.size - 1)
            total = total + factor * data.astype(np.int64)
    return total
