"""A loop as the generator sees it: rows that never meet, and the work done on each.

Every array is a table with one row for each sequence of the batch, its other axes flattened into
columns. Work is either a `Sweep` along the columns or a matrix product.
"""

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

FLOAT, INTEGER, BOOLEAN = np.dtype("float32"), np.dtype("int32"), np.dtype(bool)


class Unsupported(Exception):
    """The reason why a step cannot, or had better not, run in the native loop."""


class Span(enum.Enum):
    """Which rows a buffer has. The first three are the caller's arrays, the others scratch."""

    SHARED = "one for all"
    ROW = "one for each sequence"
    FRAME = "one for each sequence and step"
    STEP = "one for each sequence of a thread"
    BLOCK = "one for each sequence of a thread and step of a block"
    STATE = "like STEP, twice: a step reads one copy and writes the other"


@dataclass(eq=False)
class Buffer:
    span: Span
    width: int
    dtype: np.dtype = FLOAT


@dataclass(frozen=True, eq=False)
class Term:
    """A function of the column `j`. Equal terms are one object; see `terms.Terms`."""

    dtype: np.dtype
    is_uniform: bool  # the same for every j


@dataclass(frozen=True, eq=False)
class Number(Term):
    value: float


@dataclass(frozen=True, eq=False)
class Load(Term):
    """`buffer[column + j]`, or `buffer[column]` if it is uniform."""

    buffer: Buffer
    column: int


@dataclass(frozen=True, eq=False)
class Apply(Term):
    """One of the functions of `arithmetic`."""

    function: str
    arguments: tuple[Term, ...]


@dataclass(frozen=True, eq=False)
class Store:
    """`buffer[column + j] = value(j)` for j below `length`, or their `reduction` at `column`."""

    buffer: Buffer
    column: int
    length: int
    value: Term
    reduction: str | None = None


@dataclass(frozen=True, eq=False)
class Sweep:
    """Stores of one length, made in one pass of vectors.

    It is done `repeats` times, as for each head, with every column moved on by its `shifts`.
    """

    stores: Sequence[Store]
    repeats: int = 1
    shifts: Mapping[Load | Store, int] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Product:
    """`result[heads, width] = operand[heads, depth] @ weight[heads, depth, width]` in each row.

    If `transposed`, the weight is given as `[heads, width, depth]`.
    """

    operand: Buffer
    weight: Buffer
    result: Buffer
    heads: int
    depth: int
    width: int
    transposed: bool


@dataclass(frozen=True, eq=False)
class Outer:
    """`total[heads, height, width]`, the sum over all rows and steps of `left' right`."""

    left: Buffer
    right: Buffer
    total: Buffer
    heads: int
    height: int
    width: int


Task = Store | Product | Outer
# Threads wait for each other between phases. Sweeps run in order; products are independent.
Phase = list[Sweep] | list[Product | Outer]


@dataclass(frozen=True, eq=False)
class Kernel:
    """`start`; for each block of steps `before`, `loop` at each step, `after`; and `finish`."""

    steps: int
    reverse: bool
    rows: int
    arguments: Sequence[Buffer]
    results: Sequence[Buffer]
    start: list[Sweep]
    before: list[Phase]
    loop: list[Phase]
    after: list[Phase]
    finish: list[Sweep]

    def work(self) -> list[Sweep | Product | Outer]:
        """All that is done for each step."""
        return [item for phase in (*self.before, *self.loop, *self.after) for item in phase]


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
            if isinstance(term, Apply):
                pending += [(argument, False) for argument in reversed(term.arguments)]


def buffers_read(task: Task) -> list[Buffer]:
    if isinstance(task, Store):
        return [term.buffer for term in in_order([task.value]) if isinstance(term, Load)]
    return [task.operand] if isinstance(task, Product) else [task.left, task.right]


def buffer_written(task: Task) -> Buffer:
    if isinstance(task, Store):
        return task.buffer
    return task.result if isinstance(task, Product) else task.total


_COSTLY = frozenset(("exp", "expm1", "logistic", "tanh", "log", "log1p", "erf", "erfc"))
# These are rare in a cell, so they are the C library's, one element at a time.
FROM_LIBRARY = {
    name: f"{name}f"
    for name in (
        "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh",
        "atanh", "cbrt", "exp2", "pow",
    )
} | {"rem": "fmodf"}  # fmt: skip


def cost(terms: Iterable[Term]) -> int:
    """About how many vector instructions the terms take together."""
    functions = [term.function for term in in_order(terms) if isinstance(term, Apply)]
    return sum(
        16 if name in _COSTLY else 150 if name in FROM_LIBRARY.values() else 1 for name in functions
    )
