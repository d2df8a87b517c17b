"""`Vocabulary`: between text and token ids."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nerv_jax.data.token_lists import listed_tokens
from nerv_jax.errors import (
    DataError,
    FormatError,
    UsageError,
    check_choice,
    check_count,
    check_version,
    listing,
)
from nerv_jax.files.atomic import write_bytes
from nerv_jax.files.paths import PathLike, existing, local
from nerv_jax.files.text import read_lines, read_text

EOS = "<eos>"
UNKNOWN = "<unk>"
FILE_NAME = "vocabulary.json"
_VERSION = 1


class Vocabulary:
    """Words, or characters, numbered from 0 in the order given.

    `<eos>` ends every line and `<unk>` stands for what is not listed; they are added at the end
    if missing. Words are separated by white space.

    >>> vocabulary = Vocabulary.build("to be or not to be")
    >>> vocabulary.decode(vocabulary.encode("to see"))
    'to <unk>\\n'
    """

    def __init__(self, words: Iterable[str], unit: str = "word") -> None:
        check_choice("unit", unit, ("word", "char"))
        listed = list(words)
        self._words = (*listed, *(word for word in (EOS, UNKNOWN) if word not in listed))
        self._ids = {word: id for id, word in enumerate(self._words)}
        self._unit = unit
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
        return cls(ranked_words(count_tokens(text, unit), max_words, min_count), unit)

    @classmethod
    def load(cls, path: PathLike, unit: str = "word") -> "Vocabulary":
        """Read a run folder, a file that `save` wrote, or a list with one token of `unit` a line.

        Counts in a list are ignored, whether they follow the tokens or stand before them.
        """
        check_choice("unit", unit, ("word", "char"))
        found = existing(path)
        found = found / FILE_NAME if found.is_dir() else found
        try:
            if found.suffix == ".json":
                return cls(*_from_json(found))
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
        data = {"version": _VERSION, "unit": self._unit, "words": self._words}
        return json.dumps(data, indent=0).encode()

    @property
    def words(self) -> tuple[str, ...]:
        """The tokens, by id."""
        return self._words

    @property
    def unit(self) -> str:
        """Either "word" or "char"."""
        return self._unit

    @property
    def eos_id(self) -> int:
        """The id that ends a line, and that a model reads before the first token."""
        return self._ids[EOS]

    @property
    def unknown_id(self) -> int:
        """The id of every token that is not listed."""
        return self._ids[UNKNOWN]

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
        lines: list[list[str]] = [[]]
        for id in map(int, ids):
            if not 0 <= id < len(self):
                raise DataError(f"The id {id} is not in this vocabulary of {len(self)} tokens.")
            if id == self.eos_id:
                lines.append([])
            else:
                lines[-1].append(self._words[id])
        return "\n".join((" " if self._unit == "word" else "").join(line) for line in lines)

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


def count_tokens(text: str | Iterable[str], unit: str) -> Counter[str]:
    """How often each token occurs, the two marks included."""
    split = Vocabulary([], unit).split
    counts = Counter({EOS: 0, UNKNOWN: 0})
    for line in lines_of(text):
        counts.update(split(line))
        counts[EOS] += 1
    return counts


def ranked_words(counts: Counter[str], max_words: int | None, min_count: int) -> list[str]:
    """The tokens to keep, commonest first; `<unk>` counts for all the others."""
    kept = [w for w, n in counts.most_common() if w not in (EOS, UNKNOWN) and n >= min_count]
    if max_words is not None:
        check_count("max_words", max_words, least=3)
        kept = kept[: max_words - 2]
    unknown = counts.total() - counts[EOS] - sum(counts[word] for word in kept)
    return sorted([EOS, UNKNOWN, *kept], key=lambda w: -(unknown if w == UNKNOWN else counts[w]))


def lacks_unknowns(counts: Counter[str]) -> bool:
    """Whether the text has far too few `<unk>` to teach a model how often new words come.

    New words come about as often as the words that were seen once (Good and Turing).
    """
    once = sum(n == 1 for word, n in counts.items() if word not in (EOS, UNKNOWN))
    return 10 * counts[UNKNOWN] < once


def lines_of(text: str | Iterable[str]) -> Iterable[str]:
    """The lines of a string, or the items of an iterable, without their line ends."""
    if isinstance(text, str):
        text = text.removesuffix("\n").split("\n")
    for line in text if isinstance(text, Iterable) else [text]:
        if not isinstance(line, str):
            raise DataError(
                f"Text is a string or its lines, not {type(line).__name__}. Join tokens with "
                "spaces, and give a file as open(path)."
            )
        yield line.rstrip("\r\n")


def _from_json(path: PathLike) -> tuple[list[str], str]:
    try:
        data = json.loads(read_text(path))
        version, words, unit = int(data["version"]), list(data["words"]), data["unit"]
    except FormatError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"This is no saved vocabulary ({error!r}). For your own, list one token a line in a "
            ".txt file."
        ) from None
    check_version("It", version, _VERSION, DataError)
    if not all(isinstance(word, str) for word in words):
        raise DataError("Its words must be strings. Put quotes around each.")
    return words, unit
