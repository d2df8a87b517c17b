"""`Vocabulary`: between text and token ids."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nerv_jax.data.counting import (
    EOS,
    UNKNOWN,
    count_tokens,
    lines_of,
    ranked_words,
)
from nerv_jax.data.token_lists import listed_tokens
from nerv_jax.data.tokenizer_files import SentencePiece, Tokenizer, Tokenizers, from_stored
from nerv_jax.errors import (
    DataError,
    FormatError,
    NervError,
    UsageError,
    check_choice,
    check_version,
    listing,
)
from nerv_jax.files.atomic import write_bytes
from nerv_jax.files.paths import PathLike, existing, local
from nerv_jax.files.text import open_bytes, read_lines, read_text

FILE_NAME = "vocabulary.json"
SUBWORD = "subword"
# Only subwords need version 2, so older releases still read the others.
_WORDS_VERSION, _VERSION = 1, 2
_NAME_A_TOKENIZER = "the tokenizer.json of a tokenizer, or the .model file of SentencePiece"


class Vocabulary:
    """Words, or characters, numbered from 0 in the order given.

    `<eos>` ends every line and `<unk>` stands for what is not listed; they are added at the end
    if missing. Words are separated by white space. `load` also gives a tokenizer's subwords.

    >>> vocabulary = Vocabulary.build("to be or not to be")
    >>> vocabulary.decode(vocabulary.encode("to see"))
    'to <unk>\\n'
    """

    _end, _unknown = EOS, UNKNOWN

    def __init__(self, words: Iterable[str], unit: str = "word") -> None:
        if unit == SUBWORD:
            raise UsageError(
                f"Subwords come from a file. Give {_NAME_A_TOKENIZER} to Vocabulary.load, "
                "--tokenizer or text.vocabulary_file."
            )
        check_choice("unit", unit, ("word", "char"))
        self._unit = unit
        self._number(list(words))

    def _number(self, listed: list[str]) -> None:
        marks = self._end, self._unknown
        self._words = (*listed, *(word for word in marks if word not in listed))
        self._ids = {word: id for id, word in enumerate(self._words)}
        if len(self._ids) < len(self._words):
            repeated = [word for word, count in Counter(listed).items() if count > 1]
            raise DataError(f"The vocabulary lists {listing(repeated)} twice. Keep one of each.")

    @classmethod
    def build(
        cls,
        text: str | Iterable[str],
        unit: str = "word",
        *,
        max_words: int | None = None,
        min_count: int = 1,
    ) -> "Vocabulary":
        """The tokens of a text or its lines, commonest first; `max_words` counts the marks too."""
        counts = count_tokens(text, Vocabulary([], unit).split)
        return cls(ranked_words(counts, max_words, min_count), unit)

    @classmethod
    def load(cls, path: PathLike, unit: str = "word") -> "Vocabulary":
        """Read a run folder, a file that `save` wrote, a tokenizer, or a list of tokens.

        A list has one token of `unit` a line. Its counts are ignored, whether they follow the
        tokens or stand before them. A tokenizer is a `tokenizer.json` or a SentencePiece model;
        it keeps its ids and its own marks, and needs the extra `subwords`.
        """
        check_choice("unit", unit, ("word", "char", SUBWORD))
        found = existing(path)
        found = found / FILE_NAME if found.is_dir() else found
        try:
            if tokenizer := _sentencepiece(found):
                return Subwords(tokenizer)
            if found.name.lower().endswith((".json", ".json.gz")):
                return _from_json(found, cls)
            if unit == SUBWORD:
                raise DataError(f"This is no tokenizer. Name {_NAME_A_TOKENIZER}.")
            words = listed_tokens(list(read_lines(found)), unit, str(found))
            if not words:
                raise DataError("It is empty. List one token a line.")
            return cls(words, unit)
        except DataError as error:
            raise FormatError(f"{found}: {error}") from None

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a `.json` file."""
        if local(path).suffix != ".json":
            raise UsageError(f"{path}: a vocabulary is saved as JSON. Give it the suffix .json.")
        write_bytes(path, self.to_json(), overwrite=overwrite)

    def to_json(self) -> bytes:
        """The content of the file that `save` writes."""
        data = {"version": _WORDS_VERSION, "unit": self._unit, "words": self._words}
        return json.dumps(data, indent=0).encode()

    @property
    def words(self) -> tuple[str, ...]:
        """The tokens, by id."""
        return self._words

    @property
    def unit(self) -> str:
        """One of "word", "char" and "subword"."""
        return self._unit

    @property
    def eos_id(self) -> int:
        """The id that ends a line, and that a model reads before the first token."""
        return self._ids[self._end]

    @property
    def unknown_id(self) -> int:
        """The id of every token that is not listed."""
        return self._ids[self._unknown]

    def id_of(self, token: str) -> int:
        """The id of one token, or `unknown_id`."""
        return self._ids.get(token, self.unknown_id)

    def split(self, line: str) -> Sequence[str]:
        """The tokens of one line."""
        return line.split() if self._unit == "word" else line

    def encode(self, text: str | Iterable[str]) -> np.ndarray:
        """The ids `[n]` of a text or its lines, with `eos_id` after each line."""
        ids: list[int] = []
        for line in lines_of(text):
            ids += self.encode_line(line)[0]
        return np.array(ids, np.int32)

    def encode_line(self, line: str) -> tuple[list[int], int]:
        """One line's ids with `eos_id` last, and how many of its tokens are not listed."""
        found = list(map(self._ids.get, self.split(line)))
        missing = found.count(None)
        ids: Any = [self.unknown_id if id is None else id for id in found] if missing else found
        return [*ids, self.eos_id], missing

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with a line break for each `eos_id`."""
        lines: list[list[int]] = [[]]
        for id in map(int, ids):
            if not 0 <= id < len(self):
                raise DataError(f"The id {id} is not in this vocabulary of {len(self)} tokens.")
            if id == self.eos_id:
                lines.append([])
            else:
                lines[-1].append(id)
        return "\n".join(map(self._joined, lines))

    def continued(self, prompt: str, ids: Iterable[int]) -> str:
        """`prompt` as it was typed, and then the text of the `ids` that follow it."""
        text = self.decode(ids)
        needs_space = self._unit == "word" and prompt[-1:].strip() and text[:1].strip()
        return prompt + (" " if needs_space else "") + text

    def _joined(self, ids: list[int]) -> str:
        return (" " if self._unit == "word" else "").join(self._words[id] for id in ids)

    def __len__(self) -> int:
        return len(self._words)

    def __contains__(self, word: object) -> bool:
        return word in self._ids

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self._words)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self)} {self._unit}s: {listing(self._words, 5)})"


class Subwords(Vocabulary):
    """A tokenizer's tokens under its own ids. A mark that it lacks is added at the end."""

    _unit = SUBWORD

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._end, self._unknown = tokenizer.end or EOS, tokenizer.unknown or UNKNOWN
        self._number(tokenizer.tokens)

    def to_json(self) -> bytes:
        own = {"library": self.tokenizer.kind, "tokenizer": self.tokenizer.stored()}
        return json.dumps({"version": _VERSION, "unit": SUBWORD} | own).encode()

    def split(self, line: str) -> Sequence[str]:
        return [self._words[id] for id in self.tokenizer.encode(line)]

    def encode_line(self, line: str) -> tuple[list[int], int]:
        ids = self.tokenizer.encode(line)
        return [*ids, self.eos_id], ids.count(self.unknown_id)

    def continued(self, prompt: str, ids: Iterable[int]) -> str:
        # Whether a token begins with a space can depend on what stands before it.
        known = self.tokenizer.encode(prompt.rpartition("\n")[2])
        before, whole = self.decode(known), self.decode([*known, *ids])
        text = whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071
        lost_space = prompt.endswith(" ") and not before.endswith(" ")
        return prompt + (text.removeprefix(" ") if lost_space else text)

    def _joined(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Subwords) and self.tokenizer.content == other.tokenizer.content

    __hash__ = Vocabulary.__hash__


def _sentencepiece(path: Path) -> SentencePiece | None:
    if not path.is_file():  # a pipe can be read only once
        return None
    with open_bytes(path) as raw:
        head = raw.read(512)
        return SentencePiece(head + raw.read()) if SentencePiece.begins(head) else None


def _from_json(path: Path, cls: type[Vocabulary]) -> Vocabulary:
    try:
        data = json.loads(read_text(path))
        if Tokenizers.is_spec(data):
            return Subwords(Tokenizers(data))
        check_version("It", int(data["version"]), _VERSION, DataError)
        if data["unit"] == SUBWORD:
            return Subwords(from_stored(data["library"], data["tokenizer"]))
        words, unit = list(data["words"]), data["unit"]
    except NervError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"This is no saved vocabulary or tokenizer ({type(error).__name__}: {error}). For "
            "your own words, list one token a line in a .txt file. For subwords, name "
            f"{_NAME_A_TOKENIZER}."
        ) from None
    if not all(isinstance(word, str) for word in words):
        raise DataError("Its words must be strings. Put quotes around each.")
    return cls(words, unit)
