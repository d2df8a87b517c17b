"""Builds a program from whole-array operations. Layout only rewrites indices, and arithmetic fuses.

A tensor is a function from indices to a term. It gets an array only where that saves work, or
where its indices would not stay sums of axes.
"""

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nerv_jax.native import functions
from nerv_jax.native.program import Assign, Item, While
from nerv_jax.native.terms import (
    Array,
    Axis,
    Clamped,
    Index,
    Indices,
    Term,
    computed,
    number,
    read,
)

Shape = tuple[int, ...]
_CHEAP = 2  # instructions that are sooner done again than stored and loaded
_DEEPEST = 40  # tensors on top of each other, which Python evaluates by recursion
_MOST_CELLS = 8


@dataclass(frozen=True, eq=False)
class Tensor:
    """`at(indices)` is an element. The indices may not range across one of an axis's `cuts`."""

    shape: Shape
    dtype: np.dtype
    at: Callable[[Indices], Term]
    cuts: tuple[frozenset[int], ...] = ()
    cost: int = 0
    depth: int = 0

    def cuts_on(self, axis: int) -> frozenset[int]:
        return self.cuts[axis] if self.cuts else frozenset()

    @property
    def is_cut(self) -> bool:
        return any(self.cuts)


def contents(array: Array) -> Tensor:
    return Tensor(array.shape, computed(array.dtype), functools.partial(read, array))


def filled(shape: Shape, value: object, dtype: np.dtype) -> Tensor:
    term = number(value, dtype)
    return Tensor(shape, term.dtype, lambda _: term)


def domain(shape: Sequence[int]) -> tuple[tuple[Axis, ...], Indices]:
    """Axes for the sizes that are not 1, and an index for each size."""
    numbers = itertools.count()
    indices = tuple(Index.of(Axis(next(numbers), n)) if n > 1 else Index() for n in shape)
    return tuple(index.axis for index in indices if index.axis), indices


class Builder:
    """Collects the `items` that its tensors need, in an order in which they can run."""

    def __init__(self) -> None:
        self.items: list[Item] = []
        self._stored: dict[Tensor, Tensor] = {}

    def assign(
        self,
        array: Array,
        x: Tensor,
        place: Callable[[Indices], Indices] | None = None,
        how: str | None = None,
        adds: bool = False,
        guard: Tensor | None = None,
    ) -> None:
        """`array[place(i)] = x[i]`, or joined by `how` where places meet."""
        written = set()
        for axes, indices in _cells(x):
            own = place(indices) if place else indices
            holds = guard.at(indices) if guard else None
            box = tuple(index.bounds for index in own)
            again = how is not None and (adds or box in written)
            self.items.append(Assign(array, own, x.at(indices), axes, how, again, holds))
            written.add(box)

    def copied(self, x: Tensor) -> Array:
        """A new array, which the caller may go on to change."""
        array = Array(x.dtype, x.shape)
        self.assign(array, x)
        return array

    def stored(self, x: Tensor) -> Tensor:
        """The same values, at the price of a read."""
        if not x.cost and not x.is_cut:
            return x
        if x not in self._stored:
            self._stored[x] = contents(self.copied(x))
        return self._stored[x]

    def shared(self, x: Tensor) -> Tensor:
        """For a tensor that will be read several times."""
        return self.stored(x) if x.cost > _CHEAP else x

    def view(self, x: Tensor, shape: Shape, place: Callable[[Indices], Indices]) -> Tensor:
        """`x[place(i)]`, for any sums of axes and of data."""
        probe = place(tuple(Index.of(Axis(number, size)) for number, size in enumerate(shape)))
        cuts: list[set[int]] = [set() for _ in shape]
        is_whole = math.prod(shape) > math.prod(x.shape) and x.cost > 0
        for axis, index in enumerate(probe):
            low, high = index.bounds
            for cut in (cut for cut in x.cuts_on(axis) if low < cut <= high):
                (counter, factor), *others = index.parts
                if others or isinstance(counter, Clamped):
                    is_whole = True
                elif factor > 0:
                    cuts[counter.number].add(-((index.offset - cut) // factor))
                else:
                    cuts[counter.number].add((index.offset - cut) // -factor + 1)
        if is_whole or x.depth > _DEEPEST:
            x, cuts = self._flattened(x), []
        own = tuple(map(frozenset, cuts))
        return Tensor(shape, x.dtype, lambda i: x.at(place(i)), own, x.cost, x.depth + 1)

    def broadcast(self, x: Tensor, shape: Shape, axes: Sequence[int] | None = None) -> Tensor:
        """`axes` says where each of `x`'s own goes; by default they are the last ones."""
        axes = range(len(shape) - len(x.shape), len(shape)) if axes is None else axes
        if x.shape == shape and list(axes) == sorted(axes):
            return x
        pairs = list(zip(axes, x.shape, strict=True))
        return self.view(x, shape, lambda i: tuple(i[a] if n > 1 else Index() for a, n in pairs))

    def mapped(self, function: Callable[..., Term], *xs: Tensor) -> Tensor:
        """`function` of the tensors' elements, which broadcast against each other."""
        shape = tuple(np.broadcast_shapes(*(x.shape for x in xs)))
        given = [self.broadcast(self._flattened(x) if x.depth > _DEEPEST else x, shape) for x in xs]
        cuts = [frozenset().union(*(x.cuts_on(a) for x in given)) for a in range(len(shape))]
        if math.prod(len(own) + 1 for own in cuts) > _MOST_CELLS:
            given, cuts = [self.stored(x) if x.is_cut else x for x in given], []
        sample = function(*(read(Array(x.dtype, ()), ()) for x in given))
        cost = functions.cost([sample]) + sum(x.cost for x in given)

        def at(indices: Indices) -> Term:
            return function(*(x.at(indices) for x in given))

        return Tensor(shape, sample.dtype, at, tuple(cuts), cost, 1 + max(x.depth for x in given))

    def joined(self, xs: Sequence[Tensor], axis: int) -> Tensor:
        """The tensors one after another along `axis`."""
        xs = [self._flattened(x) if x.depth > _DEEPEST else x for x in xs if x.shape[axis]]
        *starts, size = itertools.accumulate((x.shape[axis] for x in xs), initial=0)
        cuts = [frozenset().union(*(x.cuts_on(a) for x in xs)) for a in range(len(xs[0].shape))]
        pairs = zip(starts, xs, strict=True)
        cuts[axis] = frozenset(s + cut for s, x in pairs for cut in (0, *x.cuts_on(axis))) - {0}

        def at(i: Indices) -> Term:
            part = bisect.bisect_right(starts, i[axis].bounds[0]) - 1
            return xs[part].at((*i[:axis], i[axis] + -starts[part], *i[axis + 1 :]))

        shape = (*xs[0].shape[:axis], size, *xs[0].shape[axis + 1 :])
        cost, depth = max(x.cost for x in xs), 1 + max(x.depth for x in xs)
        return Tensor(shape, xs[0].dtype, at, tuple(cuts), cost, depth)

    def reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        """Splitting an axis is a view. Merging some takes a write, to a sum of those axes."""
        old, new = ({*itertools.accumulate(s, int.__mul__, initial=1)} for s in (x.shape, shape))
        sizes = tuple(after // before for before, after in itertools.pairwise(sorted(old & new)))
        if old <= new:
            long = [axis for axis, size in enumerate(x.shape) if size > 1]
            return self.view(x, shape, lambda i: _spread(_merged(i, shape, sizes), long, x.shape))
        array = Array(x.dtype, sizes)
        self.assign(array, x, lambda i: _merged(i, x.shape, sizes))
        return self.view(contents(array), shape, lambda i: _merged(i, shape, sizes))

    def reduced(self, x: Tensor, axes: Collection[int], how: str) -> Tensor:
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        return self.reduced_to(x, kept, how)

    def reduced_to(self, x: Tensor, kept: Sequence[int], how: str) -> Tensor:
        """A tensor with the `kept` axes of `x`, in that order, and all others joined by `how`."""
        shape = tuple(x.shape[axis] for axis in kept)
        if math.prod(shape) == math.prod(x.shape):
            return self.view(x, shape, lambda i: _spread(i, kept, x.shape))
        array = Array(x.dtype, shape)
        self.assign(array, x, lambda i: tuple(i[axis] for axis in kept), how)
        return contents(array)

    @contextlib.contextmanager
    def repeating(self, flag: Array) -> Iterator[None]:
        """What is built within it runs while `flag` holds. Its tensors end with it."""
        outer = self.items, self._stored
        self.items, self._stored = [], dict(self._stored)
        yield
        loop = While(flag, self.items)
        self.items, self._stored = outer
        self.items.append(loop)

    def overwrite(self, arrays: Sequence[Array], xs: Sequence[Tensor]) -> None:
        """All at once, since the new values may be made from the old ones."""
        copies = list(map(self.copied, xs))
        for array, copy in zip(arrays, copies, strict=True):
            self.assign(array, contents(copy))

    def _flattened(self, x: Tensor) -> Tensor:
        return self.stored(x) if x.cost or x.is_cut else contents(self.copied(x))


def _cells(x: Tensor) -> Iterator[tuple[tuple[Axis, ...], Indices]]:
    """The axes and the indices of each box between the cuts."""
    edges = [sorted({0, size, *x.cuts_on(axis)}) for axis, size in enumerate(x.shape)]
    for box in itertools.product(*map(itertools.pairwise, edges)):
        axes, indices = domain([stop - start for start, stop in box])
        yield axes, tuple(index + start for index, (start, _) in zip(indices, box, strict=True))


def _merged(indices: Indices, shape: Shape, sizes: Shape) -> Indices:
    """The same place, with runs of axes merged into ones of the given `sizes`."""
    pairs, merged = zip(indices, shape, strict=True), []
    for size in sizes:
        total = Index()
        while size > 1:
            index, own = next(pairs)
            size //= own
            total += index * size
        merged.append(total)
    return tuple(merged)


def _spread(indices: Indices, axes: Sequence[int], shape: Shape) -> Indices:
    """The indices on the given axes, and 0 on the others."""
    known = dict(zip(axes, indices, strict=True))
    return tuple(known.get(axis, Index()) for axis in range(len(shape)))
