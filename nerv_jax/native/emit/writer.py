"""Typed values, and what the emitters may do with them. `code` and `c.code` each spell it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from nerv_jax.native.terms import INT64

POINTER = np.dtype(object)


class Value:
    """A scalar or a vector that is known only at run time. It mixes with Python's numbers."""

    __slots__ = ("code", "dtype", "lanes", "name")

    def __init__(self, code: "Writer", name: str, dtype: np.dtype, lanes: int = 1) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes

    def __str__(self) -> str:
        return self.code.argument(self)

    def _is(self, other: Any, number: int) -> bool:
        return isinstance(other, int) and other == number and self.dtype.kind != "f"

    def __add__(self, other: "Number") -> "Value":
        return self if self._is(other, 0) else self.code.binary("add", self, other)

    def __sub__(self, other: "Number") -> "Value":
        return self if self._is(other, 0) else self.code.binary("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return self.code.binary("sub", other, self)

    def __mul__(self, other: "Number") -> Any:
        if self._is(other, 0) or self._is(other, 1):
            return self if other else 0
        return self.code.binary("mul", self, other)

    def __truediv__(self, other: "Number") -> "Value":
        return self.code.binary("div", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.code.binary("div", other, self)

    def __floordiv__(self, other: "Number") -> "Value":
        """For counters, which are not negative; so is `%`."""
        return self if self._is(other, 1) else self.code.binary("udiv", self, other)

    def __rfloordiv__(self, other: int) -> "Value":
        return self.code.binary("udiv", other, self)

    def __mod__(self, other: "Number") -> Any:
        return 0 if self._is(other, 1) else self.code.binary("urem", self, other)

    def __rmod__(self, other: int) -> "Value":
        return self.code.binary("urem", other, self)

    def __and__(self, other: "Number") -> "Value":
        return self.code.binary("and", self, other)

    def __or__(self, other: "Number") -> "Value":
        return self.code.binary("or", self, other)

    def __xor__(self, other: "Number") -> "Value":
        return self.code.binary("xor", self, other)

    def __lshift__(self, other: "Number") -> "Value":
        return self.code.binary("shl", self, other)

    def __rshift__(self, other: "Number") -> "Value":
        return self.code.binary("ashr" if self.dtype.kind == "i" else "lshr", self, other)

    def __lt__(self, other: "Number") -> "Value":
        return self.code.compare(self, "lt", other)

    def __le__(self, other: "Number") -> "Value":
        return self.code.compare(self, "le", other)

    def __gt__(self, other: "Number") -> "Value":
        return self.code.compare(self, "gt", other)

    def __ge__(self, other: "Number") -> "Value":
        return self.code.compare(self, "ge", other)

    def __neg__(self) -> "Value":
        return self.code.negated(self) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    __radd__, __rmul__ = __add__, __mul__


Number = Value | float
Count = Value | int


class Slot(Protocol):
    """A place for a value that changes."""

    def get(self) -> Value: ...

    def set(self, value: Value) -> None: ...


class Writer(ABC):
    """One function. Equal computations within reach of each other are written once."""

    name: str
    parameters: list[Value]

    def value(self, x: Number, dtype: np.dtype = INT64) -> Value:
        return x if isinstance(x, Value) else self.constant(x, dtype)

    def alike(self, *xs: Number) -> list[Value]:
        """With as many lanes as the widest. Plain numbers take the type of the last value."""
        values = [x for x in xs if isinstance(x, Value)]
        dtype, lanes = values[-1].dtype if values else INT64, max([1, *(x.lanes for x in values)])
        return [
            self.spread(x, lanes) if isinstance(x, Value) else self.constant(x, dtype, lanes)
            for x in xs
        ]

    def minimum(self, first: Count, second: Count) -> Count:
        if isinstance(first, int) and isinstance(second, int):
            return min(first, second)
        return self.select(self.compare(first, "lt", second), first, second)

    def extreme(self, relation: str, first: Number, second: Number) -> Value:
        """`first` if it is "gt" or "lt" the `second`, which so passes if it is NaN."""
        return self.select(self.compare(first, relation, second), first, second)

    def resized(self, x: Value, lanes: int, filling: Any = 0) -> Value:
        """The first `lanes` of a vector, lengthened with `filling`."""
        if x.lanes == lanes:
            return x
        other = self.constant(filling, x.dtype, x.lanes)
        return self.shuffle(x, other, [min(lane, x.lanes) for lane in range(lanes)])

    def loop(self, start: Count, stop: Count, step: int = 1) -> AbstractContextManager[Count]:
        """`for i in range(start, stop, step)`."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            return contextlib.nullcontext(start)
        return self.counted(start, stop, step)

    def apart(self) -> AbstractContextManager[None]:
        """Work that leaves no value behind, so that it may become a function of its own."""
        return contextlib.nullcontext()

    @abstractmethod
    def function(
        self, name: str, parameters: Sequence[np.dtype], write: Callable[["Writer"], None]
    ) -> "Writer":
        """Another function, without a result. `write` fills it when it is first asked for."""

    @abstractmethod
    def call(
        self, function: "str | Writer", result: tuple[np.dtype, int] | None, *arguments: Value
    ) -> Any: ...

    @abstractmethod
    def argument(self, x: Value) -> str:
        """The value as a call spells it."""

    @abstractmethod
    def constant(self, value: Any, dtype: np.dtype, lanes: int = 1) -> Value: ...

    @abstractmethod
    def ramp(self, lanes: int, dtype: np.dtype, stride: int = 1) -> Value:
        """Each lane's number, times the stride."""

    @abstractmethod
    def binary(self, instruction: str, first: Number, second: Number) -> Value:
        """By LLVM's name for integers, which wrap round."""

    @abstractmethod
    def negated(self, x: Value) -> Value:
        """Of a float."""

    @abstractmethod
    def compare(self, first: Number, relation: str, second: Number) -> Value:
        """Only `ne` holds of a NaN."""

    @abstractmethod
    def select(self, condition: Value, chosen: Number, other: Number) -> Value: ...

    @abstractmethod
    def cast(self, x: Value, dtype: np.dtype) -> Value:
        """The same number. A float saturates as an integer."""

    @abstractmethod
    def bitcast(self, x: Value, dtype: np.dtype) -> Value: ...

    @abstractmethod
    def intrinsic(self, name: str, *xs: Number) -> Value:
        """A function of floats that a processor may have an instruction for."""

    @abstractmethod
    def from_library(self, name: str, *xs: Value) -> Value:
        """A function of the C library's, one element at a time."""

    @abstractmethod
    def spread(self, x: Value, lanes: int) -> Value:
        """A scalar in every lane."""

    @abstractmethod
    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        """The given lanes of the two vectors, counted through both."""

    @abstractmethod
    def any(self, mask: Value) -> Value: ...

    @abstractmethod
    def room(self, size: int, dtype: np.dtype = INT64) -> Value:
        """Bytes on the stack, which stay in registers if each place that is used is known."""

    @abstractmethod
    def slot(self, value: Value) -> Slot: ...

    @abstractmethod
    def at(self, pointer: Value, offset: Count) -> Value:
        """The address `offset` bytes on, or one for each lane."""

    @abstractmethod
    def load(self, pointer: Value, dtype: np.dtype, lanes: int = 1) -> Value:
        """Neighbouring elements, or one for each lane of the pointer."""

    @abstractmethod
    def store(self, pointer: Value, value: Value) -> None: ...

    @abstractmethod
    def prefetch(self, pointer: Value, *, cache: int, for_writing: bool) -> None:
        """It cannot fault, so the address may lie past an array's end."""

    @abstractmethod
    def when(self, condition: Value | bool) -> AbstractContextManager[None]: ...

    @abstractmethod
    def counted(self, start: Count, stop: Count, step: int) -> AbstractContextManager[Count]:
        """A `loop` that may have several trips."""

    @abstractmethod
    def repeat(self) -> AbstractContextManager[Callable[[Value], None]]:
        """An endless loop. It gives a function that leaves it unless a condition holds."""


def share(count: Count, part: Count, parts: int) -> tuple[Count, Count]:
    """The range that one of `parts` equal parts takes of `count` things."""
    return count * part // parts, count * (part + 1) // parts
