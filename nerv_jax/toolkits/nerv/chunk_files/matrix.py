"""The numbers of a NERV matrix, as text, a block at a time."""

from typing import IO

import numpy as np

from nerv_jax.formats.numbers import as_numbers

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
        if len(found := as_numbers(words, text)) < len(words):
            raise ValueError(f"{words[len(found)][:20].decode('latin-1')!r} is no number")
        values[filled : filled + len(words)] = found
        filled += len(words)
        if filled < count and len(unfinished) > _MAX_WORD:
            raise ValueError(f"{unfinished[:20]!r} is no number")
    return values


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
