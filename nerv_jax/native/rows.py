"""Finds the axes along which a step treats its sequences apart: the batch, and any from `vmap`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nerv_jax.compiler.products import Side, sides
from nerv_jax.compiler.safety import ELEMENTWISE, REDUCTIONS
from nerv_jax.compiler.step import Operation, Step, Value
from nerv_jax.native.description import Unsupported

Axis = tuple[Value, int]
_WIDENING = ELEMENTWISE | {"broadcast_in_dim"}  # a new axis of theirs may be a row
_MIXED = "it mixes the rows of the batch with each other or with the columns"


@dataclass(frozen=True)
class Rows:
    """The `sizes` of the row axes, and for each value its own axis for each of them, if any."""

    sizes: tuple[int, ...]
    places: dict[Value, list[int | None]]

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    def axes(self, value: Value) -> list[int]:
        return [axis for axis in self.places[value] if axis is not None]

    def one_row(self, value: Value) -> tuple[int, ...]:
        """The value's shape with 1 on its row axes."""
        return tuple(1 if a in self.places[value] else n for a, n in enumerate(value.shape))


def weight_and_operand(step: Step, product: Operation) -> tuple[Side, Side] | None:
    """A product's two sides, if just one of them is a constant."""
    first, second = sides(product)
    fixed = [s.value in step.constants or s.value.literal is not None for s in (first, second)]
    return None if fixed[0] == fixed[1] else (first, second) if fixed[0] else (second, first)


def find_rows(step: Step) -> Rows:
    """The rows are the axes that pass through every product, and that nothing else touches."""
    links = _Links()
    through: list[list[Axis]] = []
    summed: list[list[Axis]] = []
    for old, new in zip(step.states, step.next_states, strict=True):
        links.follow(old, new, range(len(old.shape)))
    for operation in step.operations:
        if operation.name != "dot_general":
            for value in operation.inputs:
                for result in operation.outputs:
                    destinations = _destinations(operation, value, result)
                    links.follow(value, result, destinations)
                    if operation.name not in _WIDENING and not _is_filling(operation, value):
                        others = set(range(len(result.shape))).difference(destinations)
                        links.mark_columns(result, others)
        elif found := weight_and_operand(step, operation):
            through.append(_link_product(links, operation, *found))
        else:
            summed.append(_link_outer(links, operation))

    widest = max(through + summed, key=len, default=None)
    chosen = _leading_axis(step, links) if widest is None else widest
    for axes in through + summed:
        if not {*map(links.find, axes)} <= {*map(links.find, chosen)}:
            if _sizes(axes) != _sizes(chosen):
                raise Unsupported("its products have different numbers of rows")
            for pair in zip(axes, chosen, strict=True):
                links.join(*pair)
    roots = list(map(links.find, chosen))
    if any(map(links.is_column, roots)) or any(len(axes) != len(roots) for axes in summed):
        raise Unsupported(_MIXED)

    places: dict[Value, list[int | None]] = {}
    touched = (v for op in step.operations for v in (*op.inputs, *op.outputs))
    for value in (*step.arguments, *step.results, *touched):
        own = [links.find((value, axis)) for axis in range(len(value.shape))]
        if any(own.count(root) > 1 for root in roots) or len(set(roots)) < len(roots):
            raise Unsupported(_MIXED)
        places[value] = [own.index(root) if root in own else None for root in roots]
    return Rows(_sizes(chosen), places)


class _Links:
    """Sets of axes that are one and the same. Axes of size 1 belong to none."""

    def __init__(self) -> None:
        self._parents: dict[Axis, Axis] = {}
        self._columns: list[Axis] = []

    def find(self, axis: Axis) -> Axis:
        while axis in self._parents:
            axis = self._parents[axis]
        return axis

    def join(self, first: Axis, second: Axis) -> None:
        first, second = self.find(first), self.find(second)
        if first != second:
            self._parents[second] = first

    def mark_columns(self, value: Value, axes: Iterable[int]) -> None:
        self._columns += _long(value, axes)

    def is_column(self, axis: Axis) -> bool:
        return self.find(axis) in map(self.find, self._columns)

    def follow(self, value: Value, result: Value, destinations: Iterable[int | None]) -> None:
        """Join each axis with its destination. One that has none is cut up, so it is no row."""
        for axis, destination in enumerate(destinations):
            if destination is None:
                self.mark_columns(value, [axis])
            elif value.shape[axis] > 1:
                self.join((value, axis), (result, destination))


def _destinations(operation: Operation, value: Value, result: Value) -> Sequence[int | None]:
    """For each axis of an input, the axis of the result that it becomes unchanged."""
    name, options, axes = operation.name, operation.options, range(len(value.shape))
    if name in ELEMENTWISE:
        return axes
    if name == "broadcast_in_dim":
        return list(options["broadcast_dimensions"])
    if name == "transpose":
        return [list(options["permutation"]).index(axis) for axis in axes]
    if name in ("reshape", "squeeze"):
        spans = {(math.prod(result.shape[:a]), n): a for a, n in enumerate(result.shape)}
        return [spans.get((math.prod(value.shape[:a]), n)) for a, n in enumerate(value.shape)]
    if name in REDUCTIONS or name == "unstack":
        gone = options["axes"] if name in REDUCTIONS else [options["axis"]]
        return [None if a in gone else a - sum(other < a for other in gone) for a in axes]
    if name == "stack":
        return [axis + (axis >= options["axis"]) for axis in axes]
    moved = set(options["dimensions"]) if name == "rev" else set()
    if name == "pad":
        moved = {axis for axis, widths in enumerate(options["padding_config"]) if any(widths)}
    return [a if value.shape[a] == result.shape[a] and a not in moved else None for a in axes]


def _is_filling(operation: Operation, value: Value) -> bool:
    return operation.name == "pad" and value is operation.inputs[1]


def _link_product(links: _Links, product: Operation, weight: Side, operand: Side) -> list[Axis]:
    (result,) = product.outputs
    first = len(operand.heads) + len(weight.free) * (weight.value is product.inputs[0])
    places = range(first, first + len(operand.free))
    links.mark_columns(weight.value, range(len(weight.value.shape)))
    links.mark_columns(result, (axis for axis in range(len(result.shape)) if axis not in places))
    destinations = dict(zip(operand.free, places, strict=True))
    links.follow(operand.value, result, map(destinations.get, range(len(operand.value.shape))))
    return _long(operand.value, operand.free)


def _link_outer(links: _Links, product: Operation) -> list[Axis]:
    first, second = sides(product)
    for side in (first, second):
        links.mark_columns(side.value, side.heads + side.free)
    for pair in zip(
        _long(first.value, first.summed), _long(second.value, second.summed), strict=True
    ):
        links.join(*pair)
    return _long(first.value, first.summed)


def _leading_axis(step: Step, links: _Links) -> list[Axis]:
    """Without a product any axis would do; the first leaves the longest rows."""
    value = max(step.results, key=lambda value: value.bytes)
    axes = _long(value, range(len(value.shape)))
    return axes[:1] if len(axes) > 1 and not links.is_column(axes[0]) else []


def _long(value: Value, axes: Iterable[int]) -> list[Axis]:
    return [(value, axis) for axis in axes if value.shape[axis] > 1]


def _sizes(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(value.shape[axis] for value, axis in axes)
