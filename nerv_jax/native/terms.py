"""Arrays, indices into them, and terms: the value of one element as a function of some axes."""

import enum
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

BOOL, INT32, INT64, UINT32 = map(np.dtype, ("bool", "int32", "int64", "uint32"))
FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("float16", "float32", "float64"))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
NARROW = (BFLOAT16, FLOAT16)
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
TYPES = (BOOL, *INTEGERS, *NARROW, FLOAT32, FLOAT64)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def computed(dtype: np.dtype) -> np.dtype:
    """Narrow floats are only stored: a term holds them as float32."""
    return FLOAT32 if dtype in NARROW else dtype


class Home(enum.Enum):
    """Whose an array is. One that belongs to a step has a further, leading axis of time."""

    CONSTANT = "the caller's, for all steps"
    FRAME = "the caller's, one for each step"
    OUTPUT = "a result, one for each step"
    FINAL = "a result, written after the last step"
    TOTAL = "a result that starts at zero, and that each step adds to"
    STATE = "the kernel's own, kept from step to step"
    SCRATCH = "the kernel's own, within one step"


@dataclass(eq=False)
class Array:
    dtype: np.dtype
    shape: tuple[int, ...]
    home: Home = Home.SCRATCH

    @property
    def is_own(self) -> bool:
        return self.home in (Home.STATE, Home.SCRATCH)

    @property
    def is_given(self) -> bool:
        return self.home in (Home.CONSTANT, Home.FRAME)


class Axis(NamedTuple):
    """A counter over `range(size)`. Work on one shape numbers its axes alike, so it can fuse."""

    number: int
    size: int


class Clamped(NamedTuple):
    """An integer from the data, brought into `range(size)`: the only way for data to index."""

    term: "Term"
    size: int


@dataclass(frozen=True, slots=True)
class Index:
    """`offset` plus a sum of counters times numbers."""

    offset: int = 0
    parts: tuple[tuple[Axis | Clamped, int], ...] = ()

    @staticmethod
    def of(counter: Axis | Clamped) -> "Index":
        return Index(0, ((counter, 1),) if counter.size > 1 else ())

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.offset + other, self.parts)
        factors = dict(self.parts)
        for counter, factor in other.parts:
            factors[counter] = factors.get(counter, 0) + factor
        return Index(self.offset + other.offset, tuple(p for p in factors.items() if p[1]))

    def __mul__(self, number: int) -> "Index":
        parts = tuple((counter, factor * number) for counter, factor in self.parts if number)
        return Index(self.offset * number, parts)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value."""
        ends = [factor * (counter.size - 1) for counter, factor in self.parts]
        return (
            self.offset + sum(end for end in ends if end < 0),
            self.offset + sum(end for end in ends if end > 0),
        )

    @property
    def axis(self) -> Axis | None:
        """The axis that it is, if it is just one."""
        counter, factor = self.parts[0] if len(self.parts) == 1 else (None, 0)
        return counter if isinstance(counter, Axis) and factor == 1 and not self.offset else None

    def mapped(self, change: Callable[[Axis | Clamped], "Index"]) -> "Index":
        return sum((change(counter) * factor for counter, factor in self.parts), Index(self.offset))


Indices = tuple[Index, ...]


def lookups(indices: Indices) -> tuple["Term", ...]:
    """The terms by which the data takes part in the indices."""
    return tuple(c.term for index in indices for c, _ in index.parts if isinstance(c, Clamped))


def counters(indices: Indices) -> list[Axis]:
    """The axes that the indices name themselves, in that order."""
    named = (c for index in indices for c, _ in index.parts if isinstance(c, Axis))
    return list(dict.fromkeys(named))


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """Equal terms are one object, so make them with the functions below."""

    dtype: np.dtype
    axes: frozenset[Axis]
    arguments: tuple["Term", ...]

    def __add__(self, other: "Operand") -> "Term":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Term":
        return apply("sub", self, other)

    def __mul__(self, other: "Operand") -> "Term":
        return apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Term":
        return apply("div", self, other)

    def __and__(self, other: "Operand") -> "Term":
        return apply("and", self, other)

    def __or__(self, other: "Operand") -> "Term":
        return apply("or", self, other)

    def __xor__(self, other: "Operand") -> "Term":
        return apply("xor", self, other)

    def __lt__(self, other: "Operand") -> "Term":
        return apply("lt", self, other)

    def __le__(self, other: "Operand") -> "Term":
        return apply("le", self, other)

    def __gt__(self, other: "Operand") -> "Term":
        return apply("gt", self, other)

    def __ge__(self, other: "Operand") -> "Term":
        return apply("ge", self, other)

    def __neg__(self) -> "Term":
        return apply("neg", self)

    def __invert__(self) -> "Term":
        return apply("not", self)

    def __abs__(self) -> "Term":
        return apply("abs", self)


Operand = Term | float


@dataclass(frozen=True, eq=False, repr=False)
class Number(Term):
    value: Any


@dataclass(frozen=True, eq=False, repr=False)
class Position(Term):
    """An index as a number."""

    index: Index


@dataclass(frozen=True, eq=False, repr=False)
class Read(Term):
    array: Array
    indices: Indices


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Term):
    """One of `functions.FUNCTIONS`."""

    function: str


_made: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def _once(kind: type, dtype: np.dtype, arguments: tuple[Term, ...], key: Any, *fields: Any) -> Any:
    if (term := _made.get(whole := (kind, dtype, arguments, key))) is None:
        own = counters(fields[1] if kind is Read else fields if kind is Position else ())
        axes = frozenset(own).union(*(argument.axes for argument in arguments))
        term = _made.setdefault(whole, kind(dtype, axes, arguments, *fields))
    return term


def number(value: Any, dtype: np.dtype) -> Term:
    exact = np.asarray(value).astype(dtype).astype(computed(dtype))
    return _once(Number, exact.dtype, (), exact.tobytes(), exact.item())


def position(index: Index, dtype: np.dtype = INT32) -> Term:
    if not index.parts:
        return number(index.offset, dtype)
    return convert(_once(Position, INT32, lookups((index,)), index, index), dtype)


def read(array: Array, indices: Indices) -> Read:
    return _once(Read, computed(array.dtype), lookups(indices), (array, indices), array, indices)


def apply(function: str, *operands: Operand, dtype: np.dtype | None = None) -> Term:
    """A plain number takes the type of the last term."""
    like = next(x.dtype for x in reversed(operands) if isinstance(x, Term))
    arguments = tuple(x if isinstance(x, Term) else number(x, like) for x in operands)
    result = BOOL if function in COMPARISONS else like if dtype is None else dtype
    return _once(Apply, result, arguments, function, function)


def select(condition: Term, chosen: Operand, other: Operand) -> Term:
    return apply("select", condition, chosen, other)


def convert(x: Term, dtype: np.dtype) -> Term:
    """Floats saturate when they become integers, and NaN becomes 0."""
    if dtype in NARROW:
        return apply(dtype.name, convert(x, FLOAT32))
    if x.dtype == dtype:
        return x
    return apply("ne", x, 0) if dtype == BOOL else apply("convert", x, dtype=dtype)


def in_order(roots: Iterable[Term], known: Iterable[Term] = ()) -> Iterator[Term]:
    """Each term under `roots` once, after its arguments; the `known` ones are left out."""
    seen = set(known)
    pending = [(root, False) for root in roots][::-1]
    while pending:  # not recursive, since a long step makes a deep term
        term, is_ready = pending.pop()
        if is_ready:
            yield term
        elif term not in seen:
            seen.add(term)
            pending.append((term, True))
            pending += [(argument, False) for argument in reversed(term.arguments)]


class Substitution:
    """Puts other terms, arrays and axes in the place of some."""

    def __init__(
        self,
        terms: Mapping[Any, Term] | None = None,
        arrays: Mapping[Array, Array] | None = None,
        axes: Mapping[Axis, Index] | None = None,
    ) -> None:
        self._terms, self._arrays, self._axes = dict(terms or {}), arrays or {}, axes or {}

    def term(self, root: Term) -> Term:
        for term in in_order([root], self._terms):
            self._terms[term] = self._changed(term)
        return self._terms[root]

    def array(self, array: Array) -> Array:
        return self._arrays.get(array, array)

    def indices(self, indices: Indices) -> Indices:
        if not self._axes and not lookups(indices):
            return indices
        return tuple(index.mapped(self._counter) for index in indices)

    def _counter(self, counter: Axis | Clamped) -> Index:
        if isinstance(counter, Axis):
            return self._axes.get(counter, Index.of(counter))
        return Index.of(Clamped(self.term(counter.term), counter.size))

    def _changed(self, term: Term) -> Term:
        if isinstance(term, Read):
            return read(self.array(term.array), self.indices(term.indices))
        if isinstance(term, Position):
            return position(self.indices((term.index,))[0])
        arguments = tuple(map(self._terms.__getitem__, term.arguments))
        if not isinstance(term, Apply) or arguments == term.arguments:
            return term
        return _once(Apply, term.dtype, arguments, term.function, term.function)
