"""Translates a step's operations into stores and products on rows."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from nerv_jax.compiler.products import Side, sides
from nerv_jax.compiler.safety import LAYOUT, REDUCTIONS
from nerv_jax.compiler.step import Operation, Step, Value
from nerv_jax.native import primitives
from nerv_jax.native.description import (
    FLOAT,
    Buffer,
    Outer,
    Product,
    Span,
    Store,
    Task,
    Unsupported,
)
from nerv_jax.native.rows import Rows, weight_and_operand
from nerv_jax.native.terms import Terms

_MOST_COLUMNS = 1 << 18


class Argument(NamedTuple):
    """The array of `value`, as `buffer`. A weight comes with its axes in the given `order`."""

    buffer: Buffer
    value: Value
    order: tuple[int, ...] | None = None


class Translation:
    """The tasks of one step in an order in which they can run, and those around the loop."""

    def __init__(self, step: Step, rows: Rows) -> None:
        self.terms = Terms()
        self.arguments: list[Argument] = []
        self.results: list[Buffer] = []
        self.start: list[Store] = []
        self.tasks: list[Task] = []
        self.finish: list[Store] = []
        self._step, self._rows = step, rows
        self._arrays: dict[Value, np.ndarray] = {}
        self._operands: dict[bytes, Buffer] = {}
        self._totals: dict[Value, Buffer] = {}

        states = [self._buffer(Span.STATE, value) for value in step.states]
        for value, state in zip(step.states, states, strict=True):
            self.start += self._stores(state, self._argument(Span.ROW, value))
            self._arrays[value] = self.terms.contents(state).reshape(rows.one_row(value))
        for operation in step.operations:
            self._translate(operation)
        for value, state in zip(step.next_states, states, strict=True):
            self.tasks += self._stores(state, self._read(value))
            self.finish += self._stores(self._result(Span.ROW, value), self.terms.contents(state))
        for value in step.outputs:
            self.tasks += self._stores(self._result(Span.FRAME, value), self._read(value))
        for value in step.sums:
            self._add_up(value)

    def _translate(self, operation: Operation) -> None:
        shapes = [self._rows.one_row(value) for value in operation.outputs]
        if operation.name == "dot_general":
            if found := weight_and_operand(self._step, operation):
                self._product(operation, *found)
            else:
                self._outer(operation)
            return
        if any(math.prod(shape) > _MOST_COLUMNS for shape in shapes):
            raise Unsupported(f"a row has more than {_MOST_COLUMNS:,} values")
        arrays = list(map(self._read, operation.inputs))
        if operation.name in LAYOUT:
            results = primitives.rearranged(operation, arrays, shapes)
        elif operation.name in REDUCTIONS:
            results = [self._reduced(operation, arrays[0]).reshape(shapes[0])]
        else:
            function = functools.partial(primitives.elementwise, self.terms, operation)
            results = [np.broadcast_to(self.terms.mapped(function, arrays), shapes[0])]
        self._arrays.update(zip(operation.outputs, results, strict=True))

    def _read(self, value: Value) -> np.ndarray:
        if value not in self._arrays:
            if value.literal is not None and not value.shape:
                codes = self.terms.codes(self.terms.number(value.literal, value.dtype), 1)
            elif value in self._step.frames:
                codes = self._argument(Span.FRAME, value)
            else:
                codes = self._argument(Span.ROW if self._rows.axes(value) else Span.SHARED, value)
            self._arrays[value] = codes.reshape(self._rows.one_row(value))
        return self._arrays[value]

    def _reduced(self, operation: Operation, array: np.ndarray) -> np.ndarray:
        function = operation.name.removeprefix("reduce_").replace("sum", "add")
        dtype, axes = operation.outputs[0].dtype, list(operation.options["axes"])
        count = math.prod(array.shape[axis] for axis in axes)
        table = np.moveaxis(array, axes, range(-len(axes), 0)).reshape(-1, count)

        def combined(arrays: Any) -> np.ndarray:
            both = functools.partial(self.terms.apply, function, dtype)
            return np.asarray(functools.reduce(lambda *pair: self.terms.mapped(both, pair), arrays))

        if count <= 2 or (count <= len(table) and abs(table[0, 1] - table[0, 0]) != 1):
            return combined(table.T)  # across heads, say, where vectors run the other way
        buffer, parts = Buffer(Span.STEP, 0, dtype), []
        for row in table:
            first = buffer.width
            for _, length, (term,) in self.terms.runs(row):
                self.tasks.append(Store(buffer, buffer.width, length, term, function))
                buffer.width += 1
            parts.append(slice(first, buffer.width))
        partial = self.terms.contents(buffer)
        return np.concatenate([combined(partial[part, None]) for part in parts])

    def _product(self, operation: Operation, weight: Side, operand: Side) -> None:
        heads, depth, width = (_size(weight, axes) for axes in weight[1:])
        transposed = weight.free < weight.summed and bool(weight.free)
        inner = weight.free + weight.summed if transposed else weight.summed + weight.free
        matrix = Buffer(Span.SHARED, heads * depth * width)
        self.arguments.append(Argument(matrix, weight.value, weight.heads + inner))
        result = Buffer(Span.STEP, heads * width)
        rows = self._operand(operand, operand.summed)
        self.tasks.append(Product(rows, matrix, result, heads, depth, width, transposed))
        # The row axes have size 1 here, so they may lie on either side of the columns.
        shape = self._rows.one_row(operation.outputs[0])
        self._arrays[operation.outputs[0]] = self.terms.contents(result).reshape(shape)

    def _outer(self, operation: Operation) -> None:
        first, second = sides(operation)
        sizes = _size(first, first.heads), _size(first, first.free), _size(second, second.free)
        total = self._totals[operation.outputs[0]] = Buffer(Span.SHARED, math.prod(sizes))
        left, right = (self._operand(side, side.free) for side in (first, second))
        self.tasks.append(Outer(left, right, total, *sizes))

    def _operand(self, side: Side, inner: tuple[int, ...]) -> Buffer:
        """Products read scratch only, which they may overrun; equal operands share it."""
        array = self._read(side.value)
        order = [*side.heads, *inner]
        codes = np.moveaxis(array, order, range(len(order))).ravel()
        if (key := codes.tobytes()) not in self._operands:
            self._operands[key] = Buffer(Span.STEP, codes.size)
            self.tasks += self._stores(self._operands[key], codes)
        return self._operands[key]

    def _add_up(self, value: Value) -> None:
        if value in self._totals:
            self.results.append(self._totals[value])
            return
        total = self._result(Span.ROW, value)
        zeros = self.terms.codes(self.terms.number(0, value.dtype), total.width)
        add = functools.partial(self.terms.apply, "add", FLOAT)
        self.start += self._stores(total, zeros)
        more = self.terms.mapped(add, [self.terms.contents(total), self._read(value).ravel()])
        self.tasks += self._stores(total, more)

    def _stores(self, buffer: Buffer, array: np.ndarray) -> list[Store]:
        runs = self.terms.runs(array.ravel())
        return [Store(buffer, column, length, term) for column, length, (term,) in runs]

    def _buffer(self, span: Span, value: Value) -> Buffer:
        return Buffer(span, math.prod(self._rows.one_row(value)), np.dtype(value.dtype))

    def _argument(self, span: Span, value: Value) -> np.ndarray:
        self.arguments.append(Argument(self._buffer(span, value), value))
        return self.terms.contents(self.arguments[-1].buffer)

    def _result(self, span: Span, value: Value) -> Buffer:
        self.results.append(self._buffer(span, value))
        return self.results[-1]


def _size(side: Side, axes: tuple[int, ...]) -> int:
    return math.prod(side.value.shape[axis] for axis in axes)
