"""A loop over time, as assignments to the elements of arrays of any rank."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nerv_jax.native import functions
from nerv_jax.native.terms import (
    Array,
    Axis,
    Home,
    Indices,
    Read,
    Substitution,
    Term,
    counters,
    in_order,
    lookups,
    read,
)


class Unsupported(Exception):
    """The reason why a step cannot, or had better not, run in the native loop."""


@dataclass(frozen=True, eq=False)
class Assign:
    """`array[indices] = value`, at each point of `axes` where `guard` holds.

    Attributes:
        how: a function that joins all the values for one element, in place of the last one winning.
        adds: whether `how` starts from what the element holds.
        row: the axis along which the whole program's sequences never meet.
    """

    array: Array
    indices: Indices
    value: Term
    axes: tuple[Axis, ...]
    how: str | None = None
    adds: bool = False
    guard: Term | None = None
    row: Axis | None = None

    @functools.cached_property
    def terms(self) -> list[Term]:
        guard = () if self.guard is None else (self.guard,)
        return list(in_order([*lookups(self.indices), *guard, self.value]))

    @functools.cached_property
    def reads(self) -> list[Read]:
        return [term for term in self.terms if isinstance(term, Read)]

    @functools.cached_property
    def place(self) -> Read:
        return read(self.array, self.indices)

    @functools.cached_property
    def summed(self) -> list[Axis]:
        return [axis for axis in self.axes if axis not in self.place.axes]

    @functools.cached_property
    def scatters(self) -> bool:
        return bool(lookups(self.indices)) or self.guard is not None

    @functools.cached_property
    def is_scalar(self) -> bool:
        """Whether it is of one number, at places that are known."""
        return not (self.axes or self.scatters or any(lookups(x.indices) for x in self.reads))

    @functools.cached_property
    def points(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def is_apart_along(self, axis: Axis) -> bool:
        """Whether different places on the axis write different elements."""
        return axis in counters(self.indices) and not any(
            axis in term.axes for term in (*lookups(self.indices), self.guard) if term is not None
        )

    def substituted(self, change: Substitution) -> "Assign":
        return dataclasses.replace(
            self,
            array=change.array(self.array),
            indices=change.indices(self.indices),
            value=change.term(self.value),
            guard=None if self.guard is None else change.term(self.guard),
        )


@dataclass(frozen=True, eq=False)
class Nest:
    """Assignments on the same axes, done in one pass. Each reads what was there before the pass.

    Attributes:
        order: the loops, from the outside in.
        vector: the axis along which the vectors lie.
    """

    assigns: tuple[Assign, ...]
    order: tuple[Axis, ...]
    vector: Axis | None = None

    @property
    def row(self) -> Axis | None:
        return self.assigns[0].row

    @functools.cached_property
    def terms(self) -> list[Term]:
        return list(dict.fromkeys(term for assign in self.assigns for term in assign.terms))

    @functools.cached_property
    def instructions(self) -> int:
        """About how many it takes for one vector."""
        reads = sum(isinstance(term, Read) for term in self.terms)
        return functions.cost(a.value for a in self.assigns) + reads + 2 * len(self.assigns)


@dataclass(frozen=True, eq=False)
class Product:
    """An assignment of `left * right`, summed, that is done in tiles of registers.

    Vectors lie along `width`, an axis of `right` and of the result. If `rounds`, both factors are
    rounded to bfloat16: a weight as it is packed, and any other where it is stored.
    """

    assign: Assign
    width: Axis
    rounds: bool = False

    @property
    def left(self) -> Read:
        return self._factor(0)

    @property
    def right(self) -> Read:
        return self._factor(1)

    @functools.cached_property
    def height(self) -> list[Axis]:
        """The axes for which all of `right` is used again."""
        return [a for a in self.assign.axes if a not in self.right.axes and a not in self.depth]

    @property
    def depth(self) -> list[Axis]:
        return self.assign.summed

    @functools.cached_property
    def heads(self) -> list[Axis]:
        others = (self.width, *self.height, *self.depth)
        return [axis for axis in self.assign.axes if axis not in others]

    @property
    def packs(self) -> int:
        """How many steps of the depth the left factor holds in a word."""
        return max(1, 4 // self.left.array.dtype.itemsize)

    @property
    def has_weight(self) -> bool:
        return self.right.array.home == Home.CONSTANT

    @property
    def is_total(self) -> bool:
        return self.assign.array.home == Home.TOTAL

    def _factor(self, number: int) -> Read:
        term = self.assign.value.arguments[number]
        factor = term if isinstance(term, Read) else term.arguments[0]
        assert isinstance(factor, Read)
        return factor


@dataclass(frozen=True, eq=False)
class While:
    """`body`, again and again while the boolean `flag` holds: an inner loop, or a branch."""

    flag: Array
    body: Sequence["Item"]


Item = Assign | Nest | Product | While


@dataclass(frozen=True, eq=False)
class Program:
    """`start`; for each block of steps, its `parts` in turn; and `finish`.

    Attributes:
        parts: the first, third and so on are done for all the steps of a block at once, and those
            between them are loops that go step by step.
        steps: about how many there will be. The true number is given at run time.
        rows: how many sequences never meet, and so can go to different threads.
        row_axes: which of an array's axes counts those, for the arrays that the program writes.
    """

    arguments: Sequence[Array]
    results: Sequence[Array]
    steps: int
    start: Sequence[Item]
    parts: Sequence[Sequence[Item]]
    finish: Sequence[Item]
    rows: int = 1
    row_axes: Mapping[Array, int] = field(default_factory=dict)

    @property
    def blocked(self) -> list[Item]:
        return [item for part in self.parts[::2] for item in part]

    @property
    def looped(self) -> list[Item]:
        return [item for part in self.parts[1::2] for item in part]

    @property
    def work(self) -> list[Item]:
        """All that is done for each step."""
        return [item for part in self.parts for item in part]

    @property
    def items(self) -> list[Item]:
        return [*self.start, *self.work, *self.finish]

    def with_lists(self, change: Callable[[Sequence[Item]], Sequence[Item]]) -> "Program":
        """With `change` made to each list of items, the body of each inner loop too."""

        def changed(items: Sequence[Item]) -> Sequence[Item]:
            return change(
                [While(x.flag, changed(x.body)) if isinstance(x, While) else x for x in items]
            )

        start, *parts, finish = map(changed, (self.start, *self.parts, self.finish))
        return dataclasses.replace(self, start=start, parts=parts, finish=finish)

    def with_assigns(self, change: Callable[[Assign], Assign]) -> "Program":
        return self.with_lists(lambda items: [_with_assigns(item, change) for item in items])


def _with_assigns(item: Item, change: Callable[[Assign], Assign]) -> Item:
    if isinstance(item, Assign):
        return change(item)
    if isinstance(item, Product):
        return dataclasses.replace(item, assign=change(item.assign))
    if isinstance(item, Nest):
        return dataclasses.replace(item, assigns=tuple(map(change, item.assigns)))
    return item


def substituted(item: Item, change: Substitution) -> Item:
    if isinstance(item, While):
        return While(change.array(item.flag), [substituted(x, change) for x in item.body])
    return _with_assigns(item, lambda assign: assign.substituted(change))


def walk(items: Iterable[Item]) -> Iterator[Item]:
    """The items, and those inside inner loops."""
    for item in items:
        yield item
        if isinstance(item, While):
            yield from walk(item.body)


def products(items: Iterable[Item]) -> list[Product]:
    return [item for item in walk(items) if isinstance(item, Product)]


def nests(items: Iterable[Item]) -> list[Nest]:
    return [item for item in walk(items) if isinstance(item, Nest)]


def assigns(items: Iterable[Item]) -> list[Assign]:
    found: list[Assign] = []
    for item in walk(items):
        if isinstance(item, Nest):
            found += item.assigns
        elif not isinstance(item, While):
            found.append(item if isinstance(item, Assign) else item.assign)
    return found


def arrays_read(*items: Item) -> list[Array]:
    flags = (item.flag for item in walk(items) if isinstance(item, While))
    return list(dict.fromkeys([*flags, *(r.array for a in assigns(items) for r in a.reads)]))


def arrays_written(*items: Item) -> list[Array]:
    return list(dict.fromkeys(assign.array for assign in assigns(items)))


def arrays_used(*items: Item) -> list[Array]:
    return list(dict.fromkeys([*arrays_read(*items), *arrays_written(*items)]))
