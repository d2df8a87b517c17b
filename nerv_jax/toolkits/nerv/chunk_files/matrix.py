"""The numbers of a NERV matrix, as text, a block at a time."""

from typing import IO

import numpy as np

_BLOCK_BYTES = 1 << 20
_BLOCK_VALUES = 1 << 16
_MAX_WORD = 4096
_QUIET_NAN = 0x7FC00000


def read_values(file: IO[bytes], length: int, count: int) -> np.ndarray:
    """The first `count` numbers of the next `length` bytes, as float32 `[count]`."""
    values = np.empty(count, np.float32)
    filled, unfinished = 0, b""
    while filled < count:
        block = file.read(min(length, _BLOCK_BYTES))
        if not block:
            raise ValueError(f"it has {filled} of its {count} values")
        length -= len(block)
        text = unfinished + block
        words = text.split()
        unfinished = words.pop() if length and not block[-1:].isspace() else b""
        words = words[: count - filled]
        with np.errstate(over="ignore"):  # C's reader gives infinity too
            values[filled : filled + len(words)] = _numbers(words, b"_" in text)
        filled += len(words)
        if filled < count and len(unfinished) > _MAX_WORD:
            raise ValueError(f"{unfinished[:20]!r} is no number")
    return values


def _numbers(words: list[bytes], has_underscore: bool) -> np.ndarray:
    if not has_underscore:  # which Python takes for part of a number, and C does not
        try:
            return np.fromiter(map(float, words), np.float64, len(words))
        except ValueError:
            pass
    return np.array([_c_number(word) for word in words], np.float64)


def _c_number(word: bytes) -> float:
    text = word.decode("latin-1").lower()
    try:
        if word.isascii() and b"_" not in word:
            if text.lstrip("+-").startswith("0x"):
                return float.fromhex(text)
            return float(text.partition("(")[0] if "nan(" in text else text)
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{text[:20]!r} is no number")


def write_values(file: IO[bytes], matrix: np.ndarray) -> None:
    """Write float32 `[rows, columns]`, a row a line, with the 9 digits that give back each bit."""
    rows, columns = matrix.shape
    if not matrix.size:
        return
    step = max(1, _BLOCK_VALUES // columns)
    for row in range(0, rows, step):
        for column in range(0, columns, _BLOCK_VALUES):
            block = matrix[row : row + step, column : column + _BLOCK_VALUES]
            file.write(_lines(block, "\n" if column + _BLOCK_VALUES >= columns else "").encode())


def _lines(block: np.ndarray, end: str) -> str:
    rows, columns = block.shape
    flat = block.reshape(-1)
    is_nan = np.isnan(flat)
    if not is_nan.any():
        return (("%.9g " * columns + end) * rows) % tuple(flat.tolist())
    if np.any(flat[is_nan].view(np.uint32) & 0x7FFFFFFF != _QUIET_NAN):
        raise ValueError("text has no spelling for a NaN with a payload")
    words = [f"{value:.9g}" for value in flat.tolist()]
    for index in np.flatnonzero(is_nan & np.signbit(flat)):
        words[index] = "-nan"
    return (("%s " * columns + end) * rows) % tuple(words)
