"""Numbers in text files, read as C's `strtod` reads them."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np


def as_number(word: bytes) -> float | None:
    """The value of `word`, or None if it is no number."""
    # Python takes `_` for part of a number, and C does not.
    if word.isascii() and b"_" not in word:
        text = word.decode().lower()
        with suppress(ValueError, OverflowError):
            if text.lstrip("+-").startswith("0x"):
                return float.fromhex(text)
            return float(text.partition("(")[0] if "nan(" in text else text)
    return None


def as_numbers(words: Sequence[bytes], text: bytes) -> np.ndarray:
    """The `words` of `text` as float32, up to the first that is no number."""
    with np.errstate(over="ignore"):  # C gives infinity too
        if b"_" not in text:
            with suppress(ValueError):
                return np.fromiter(map(float, words), np.float64, len(words)).astype(np.float32)
        values = [*map(as_number, words), None]
        return np.array(values[: values.index(None)], np.float32)
