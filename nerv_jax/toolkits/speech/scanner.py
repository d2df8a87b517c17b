"""Words, numbers and raw bytes of TNet's and Kaldi's files, with their place for errors."""

import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from nerv_jax.errors import FormatError
from nerv_jax.files.paths import PathLike
from nerv_jax.files.text import read_text
from nerv_jax.formats.numbers import as_numbers

_BLOCK_BYTES = 1 << 16
_LARGEST_READ = 1 << 26
_SPACE = re.compile(rb"\s*")
# A tag or a bracket may touch its neighbours.
_WORD = re.compile(rb"<[^\s<>]{0,200}>?|[\[\]]|[^\s<\[\]]{0,200}")
_NUMBERS = re.compile(rb"[^<]{0,%d}[^\s<]{0,200}" % (_BLOCK_BYTES // 4))
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


class Scanner:
    """Reads forward through a file or a pipe. While `binary`, places are bytes and not lines."""

    def __init__(self, file: Any, name: str, offset: int = 0) -> None:
        self.name, self.binary = name, False
        self._file, self._data, self._at = file, b"", 0
        self._bytes_before = offset
        self._lines_before = None if offset else 0
        self._counted = 0

    @classmethod
    def of_text(cls, path: PathLike) -> "Scanner":
        """A scanner of a whole text file, however it was saved."""
        text = read_text(path)
        if not text.isascii():
            text = re.sub(r"[^\S\n]", " ", text)
        return cls(io.BytesIO(text.encode()), str(path))

    @property
    def place(self) -> str:
        """The file's name and the current line or byte."""
        if self.binary or self._lines_before is None:
            return f"{self.name}, byte {self._bytes_before + self._at}"
        self._count_lines()
        return f"{self.name}, line {self._lines_before + 1}"

    def expected(self, what: str, found: str | None = None, repair: str = "") -> FormatError:
        """The error for the next word, or for `found`, standing where `what` should."""
        if found is None and (word := self.next_word()):
            found = repr(word[:40])
        if found is None:
            found, repair = "the end of the file", "It was cut short: copy it again."
        repair = repair or "Correct the file, or copy it again."
        return FormatError(f"{self.place}: expected {what}, found {found}. {repair}")

    def peek(self, count: int) -> bytes:
        """The next `count` bytes, or fewer at the end, without moving."""
        while len(self._data) - self._at < count and self._fill():
            pass
        return self._data[self._at : self._at + count]

    def take(self, count: int, what: str) -> bytes:
        """Exactly `count` bytes, which hold `what`."""
        pieces, missing = [], count
        while True:
            pieces.append(self._data[self._at : self._at + missing])
            self._at += len(pieces[-1])
            missing -= len(pieces[-1])
            if not missing:
                return b"".join(pieces)
            if not self._fill(min(missing, _LARGEST_READ)):  # a damaged size reserves no memory
                found = f"the end of the file after {count - missing}"
                repair = "It was cut short or damaged: copy it again."
                raise self.expected(f"{count} bytes of {what}", found, repair)

    def look(self, pattern: re.Pattern[bytes]) -> bytes:
        """What `pattern`, which must also match nothing, matches here, without moving."""
        while True:
            found = pattern.match(self._data, self._at)
            assert found
            if found.end() < len(self._data) or not self._fill(len(found[0])):
                return found[0]

    def read(self, pattern: re.Pattern[bytes]) -> bytes:
        """As `look`, and move past it."""
        text = self.look(pattern)
        self._at += len(text)
        return text

    def skip_space(self) -> None:
        """Move to the next word."""
        self.read(_SPACE)

    def next_word(self) -> str:
        """The next word, without moving past it; empty at the end of the file."""
        self.skip_space()
        return self.look(_WORD).decode(errors="replace")

    def word(self) -> str:
        """The next word. In a binary file the one space after it goes too."""
        word = self.next_word()
        self.read(_WORD)
        if self.binary and self.peek(1) == b" ":
            self._at += 1
        return word

    def text_integer(self, what: str, least: int | None = None) -> int:
        """A decimal whole number."""
        word = self.next_word()
        if not _INTEGER.fullmatch(word) or not -(2**31) <= int(word) < 2**31:
            raise self.expected(f"{what}, a whole number")
        if least is not None and int(word) < least:
            raise self.expected(f"{what}, at least {least}")
        return int(self.word())

    def text_numbers(self, count: int, what: str) -> np.ndarray:
        """`count` finite numbers as float32, whatever the lines."""
        pieces, done = [np.zeros(0, np.float32)], 0
        while done < count:
            self.skip_space()
            text = self.look(_NUMBERS)
            words = text.split(None, count - done)
            rest = words.pop() if len(words) > count - done else b""
            values = as_numbers(words, text)
            if not words or len(values) < len(words) or not np.isfinite(values).all():
                while np.isfinite(as_numbers([word := self.look(_WORD)], word)).any():
                    done += 1
                    self.word()
                    self.skip_space()
                raise self.expected(f"number {done + 1} of the {count} in {what}")
            pieces.append(values)
            done += len(words)
            self._at += len(text) - len(rest)
        return np.concatenate(pieces)

    def _count_lines(self) -> None:
        if self._lines_before is not None:
            self._lines_before += self._data.count(b"\n", self._counted, self._at)
        self._counted = self._at

    def _fill(self, wanted: int = 0) -> bool:
        # read1 takes what a pipe has, and so never waits for more than is needed.
        # But a long word or line that came in such pieces would be copied once for each.
        more = self._file.read(wanted) if wanted > _BLOCK_BYTES else self._file.read1(_BLOCK_BYTES)
        if more:
            self._count_lines()
            self._bytes_before += self._at
            self._data, self._at, self._counted = self._data[self._at :] + more, 0, 0
        return bool(more)


def text_rows(matrix: np.ndarray) -> Iterator[bytes]:
    """Each row of float32 `[rows, columns]`, in the 9 digits that give back every bit."""
    template = b" ".join([b"%.9g"] * matrix.shape[1])
    return (template % tuple(row.tolist()) for row in matrix)
