"""A value in C: a scalar, or a row of vectors that each fit a register.

Compilers do badly with a vector that is longer than the machine's, and plain C has none at all.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nerv_jax.native.emit.writer import POINTER, Value, Writer
from nerv_jax.native.terms import BOOL, FLOAT16, INT32


class Piece(NamedTuple):
    """A C expression without effects, of so many lanes."""

    text: str
    width: int


class Lane(NamedTuple):
    piece: Piece
    number: int

    def __str__(self) -> str:
        return self.piece.text + f"[{self.number}]" * (self.piece.width > 1)


class Pieces(Value):
    """The last piece may have spare lanes. A boolean is 0 or 1, but in a vector 0 or -1.

    Attributes:
        is_count: whether it only counts loops and bytes, and so cannot overflow.
        ends_in_zeros: whether the spare lanes are known to hold zeros.
    """

    __slots__ = ("ends_in_zeros", "is_count", "pieces")

    def __init__(
        self,
        code: Writer,
        pieces: Sequence[Piece],
        dtype: np.dtype,
        lanes: int = 1,
        is_count: bool = False,
    ) -> None:
        super().__init__(code, ", ".join(piece.text for piece in pieces), dtype, lanes)
        self.pieces, self.is_count, self.ends_in_zeros = pieces, is_count, False

    @property
    def each_lane(self) -> list[Lane]:
        return [Lane(piece, n) for piece in self.pieces for n in range(piece.width)][: self.lanes]


def type_name(dtype: np.dtype, width: int = 1) -> str:
    """As `prelude.h` defines it. A float16 is held as its bits."""
    if dtype == POINTER:
        return "u8 *"
    dtype = INT32 if dtype == BOOL else np.dtype("u2") if dtype == FLOAT16 else dtype
    return f"{dtype.kind}{8 * dtype.itemsize}" + f"x{width}" * (width > 1)


def bits_type(dtype: np.dtype, kind: str = "u") -> np.dtype:
    return np.dtype(f"{kind}{4 if dtype == BOOL else dtype.itemsize}")


def literal(value: Any, dtype: np.dtype) -> str:
    if dtype == BOOL:
        return str(int(bool(value)))
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            number = dtype.type(value)
        if math.isfinite(number):
            text = f"{number!s}{'f' * (dtype.itemsize == 4)}"
            return f"({text})" if text.startswith("-") else text
        return f"{type_name(dtype)}_of_bits({int(number.view(bits_type(dtype))):#x}u)"
    info = np.iinfo(dtype)
    whole = (int(value) - info.min) % (1 << info.bits) + info.min
    if dtype.kind == "u":
        return f"{whole}u" if info.bits == 32 else f"({type_name(dtype)}){whole}u"
    return f"({whole + 1} - 1)" if whole == info.min else f"({whole})" if whole < 0 else str(whole)
