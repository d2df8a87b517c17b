"""Kaldi's tokens, numbers, vectors and matrices, in text and in binary."""

import re
import struct
from typing import IO, Any

import numpy as np

from nerv_jax.files.paths import PathLike
from nerv_jax.formats.numbers import as_numbers
from nerv_jax.toolkits.speech.scanner import Scanner, text_rows

BINARY_MARK = b"\0B"
_ROW = re.compile(rb"[^\n\r;\]<]*")
_DENSE = {"FM": ("<f4", 2), "DM": ("<f8", 2), "FV": ("<f4", 1), "DV": ("<f8", 1)}


def start_object(source: Scanner) -> None:
    """Take the mark of a binary object, or else go over to text."""
    source.binary = source.peek(2) == BINARY_MARK
    if source.binary:
        source.take(2, "the binary mark")


def scanner_of(file: IO[bytes], path: PathLike) -> Scanner:
    """A scanner at the one object in the open `file`, whether it is binary or text."""
    source = Scanner(file, str(path))
    start_object(source)
    return source if source.binary else Scanner.of_text(path)


def next_tag(source: Scanner) -> str:
    """The `<token>` that comes next, if one does, without moving past it."""
    return "" if source.binary and source.peek(1) != b"<" else source.next_word()


def expect(source: Scanner, token: str) -> None:
    """Move past `token`."""
    if source.next_word() != token:
        raise source.expected(repr(token))
    source.word()


def integer(source: Scanner, what: str, least: int | None = None) -> int:
    """One int32."""
    if not source.binary:
        return source.text_integer(what, least)
    if source.peek(1) != b"\4":
        raise source.expected(f"{what}, a whole number")
    (value,) = struct.unpack("<xi", source.take(5, what))
    if least is not None and value < least:
        raise source.expected(f"{what}, at least {least}", str(value))
    return value


def number(source: Scanner, what: str) -> float:
    """One finite float, as the shortest decimal that gives its float32."""
    if not source.binary:
        value = source.text_numbers(1, what)[0]
    elif (size := source.peek(1)) in (b"\4", b"\10"):
        value = _float32(_raw(source, f"<f{size[0]}", 1, what, skip=1))[0]
    else:
        raise source.expected(f"a number for {what}")
    if not np.isfinite(value):
        raise source.expected(f"a finite number for {what}", str(value))
    return float(str(value))


def boolean(source: Scanner, what: str) -> bool:
    """`T` or `F`."""
    if not source.binary:
        source.skip_space()
    if source.peek(1) not in (b"T", b"F"):
        raise source.expected(f"T or F for {what}")
    return source.take(1, what) == b"T"


def integers(source: Scanner, what: str) -> tuple[int, ...]:
    """A vector of integers, as models spell it."""
    if source.binary:
        return tuple(_raw(source, "<i4", integer(source, f"the size of {what}", 0), what).tolist())
    expect(source, "[")
    values = []
    while source.next_word() != "]":
        values.append(source.text_integer(f"']' or one of {what}"))
    source.word()
    return tuple(values)


def array(source: Scanner, what: str) -> np.ndarray:
    """A matrix or a vector, as float32. In text, one row on the bracket's line is a vector."""
    if not source.binary:
        return _text_array(source, what)
    if (kind := source.next_word()) not in (*_DENSE, "CM", "CM2", "CM3"):
        raise source.expected(f"a matrix or vector for {what}")
    source.word()
    if kind not in _DENSE:
        return _compressed(source, kind, what)
    dtype, rank = _DENSE[kind]
    shape = [integer(source, f"the size of {what}", least=0) for _ in range(rank)]
    return _float32(_raw(source, dtype, int(np.prod(shape)), what)).reshape(shape)


def _raw(source: Scanner, dtype: str, count: int, what: str, skip: int = 0) -> np.ndarray:
    data = source.take(skip + count * np.dtype(dtype).itemsize, what)
    return np.frombuffer(data, dtype, offset=skip)


def _float32(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float32)


def _text_array(source: Scanner, what: str) -> np.ndarray:
    if source.next_word() != "[":
        raise source.expected(f"'[' before {what}")
    source.take(1, what)
    rows: list[np.ndarray] = []
    is_vector = bool(source.look(_ROW).strip())
    while True:
        text = source.read(_ROW)
        words, end = text.split(), source.peek(1)
        if end in (b"", b"<"):
            raise source.expected(f"']' after {what}")
        if len(row := as_numbers(words, text)) < len(words):
            word = words[len(row)]
            raise source.expected(f"a number in {what}", repr(word[:40].decode(errors="replace")))
        if words and rows and len(row) != len(rows[0]):
            wanted = f"{len(rows[0])} numbers in row {len(rows) + 1} of {what}, as in row 1"
            raise source.expected(wanted, str(len(row)), "Put each row on one line.")
        if words:
            rows.append(row)
        if source.take(1, what) == b"]":
            break
    if not rows:
        return np.zeros((0, 0), np.float32)
    return rows[0] if is_vector and len(rows) == 1 else np.stack(rows)


def _compressed(source: Scanner, kind: str, what: str) -> np.ndarray:
    least, span = _raw(source, "<f4", 2, what)
    rows, columns = _raw(source, "<i4", 2, what).tolist()
    if min(rows, columns) < 0:
        raise source.expected(f"the size of {what}", f"{rows} × {columns}")

    def decoded(dtype: str, count: int) -> np.ndarray:
        return least + span / np.float32(np.iinfo(dtype).max) * _raw(source, dtype, count, what)

    if kind != "CM":
        return decoded("<u2" if kind == "CM2" else "u1", rows * columns).reshape(rows, columns)
    # Each column has its own piecewise linear scale, through four of its percentiles.
    percentiles = decoded("<u2", 4 * columns).reshape(columns, 4)
    codes = _raw(source, "u1", rows * columns, what).reshape(columns, rows)
    shares = np.stack([np.interp(np.arange(256), [0, 64, 192, 255], one) for one in np.eye(4)])
    return np.take_along_axis(_float32(percentiles @ shares), codes, axis=1).T.copy()


def write(file: IO[bytes], item: Any, *, binary: bool) -> None:
    """Write a token (str), bool, int, float, tuple of integers, or float vector or matrix."""
    if isinstance(item, np.ndarray):
        (_write_binary_array if binary else _write_text_array)(file, item)
    elif isinstance(item, str):
        file.write(item.encode() + b" ")
    elif isinstance(item, bool):
        file.write((b"T" if item else b"F") + (b"" if binary else b" "))
    elif isinstance(item, float):
        file.write(struct.pack("<bf", 4, item) if binary else b"%.9g " % item)
    elif not isinstance(item, tuple):
        file.write(struct.pack("<bi", 4, item) if binary else b"%d " % item)
    elif binary:
        file.write(struct.pack(f"<bi{len(item)}i", 4, len(item), *item))
    else:
        file.write(" ".join(["[", *map(str, item), "]\n"]).encode())


def _write_binary_array(file: IO[bytes], values: np.ndarray) -> None:
    kind = ("D" if values.dtype == np.float64 else "F") + ("V" if values.ndim == 1 else "M")
    shape = values.shape if values.size else (0,) * values.ndim  # Kaldi has no 0 × n matrix
    for item in (kind, *shape):
        write(file, item, binary=True)
    file.write(np.ascontiguousarray(values, _DENSE[kind][0]).reshape(-1).data)


def _write_text_array(file: IO[bytes], values: np.ndarray) -> None:
    file.write(b" [")
    lead = b" " if values.ndim == 1 else b"\n  "
    file.writelines(lead + row for row in text_rows(np.atleast_2d(values)))
    file.write(b" ]\n")
