"""The vocabularies of translation models: YAML, JSON, or one word a line."""

import json
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from nerv_jax.errors import FormatError, NervWarning
from nerv_jax.files import tables
from nerv_jax.files.paths import PathLike, existing
from nerv_jax.files.text import read_lines

# The word, its id as the file spells it, and its place for messages.
_Entry = tuple[str, Any, str]

# PyYAML rejects some words that Marian leaves unquoted, so such lines are read directly.
_UNQUOTED = re.compile(
    r"""(?![ \t"'#&*!]|[?:] )(.+?)(?<! ) *+:[ \t]++([0-9]++)([ \t]+#.*|[ \t]*)"""
)
_FLOW_STYLE = re.compile(r"(?:\s|#.*\n|---)*+\{")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # these take every scalar as text
# Ids 0 and 1 in early Nematus and in Marian, and the words of later Nematus, where 1 is <GO>.
_SPECIAL = (("eos", "</s>", "<EOS>"), ("UNK", "<unk>", "<UNK>"))
_RESPELT = (r"(?i)[<\[_]*(eos|/s)[>\]_]*", r"(?i)[<\[_]*unk[>\]_]*|<(unknown|oov)>")
_STRAY = re.compile("[\udc80-\udcff]")
_COUNTED = re.compile(r"[0-9]++[ \t]++[^ \t]++|[^ \t]++(?<!.:)[ \t]++[-+.0-9eE]++")


class WordIds:
    """The words of one side of a translation model.

    Attributes:
        size: one more than the highest id in the file.
        eos: the id that ends a sentence.
        unk: the id of unknown words.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = existing(path)
        suffix = Path(self.path.name.lower().removesuffix(".gz")).suffix
        read = {".json": _json_entries, ".yml": _yaml_entries, ".yaml": _yaml_entries}.get(suffix)
        self._ids = _checked(
            (read or _line_entries)(_text(self.path, suffix), self.path), self.path
        )
        self._words = {id: word for word, id in self._ids.items()}
        self.size = max(self._words) + 1
        self.eos, self.unk = (self._special(id, has_ids=read is not None) for id in (0, 1))

    def encode(self, line: str, limit: int, *, reverse: bool = False) -> np.ndarray:
        """Ids `[words + 1]` with EOS last. Only spaces separate words; ids from `limit` are UNK."""
        words = line.removesuffix("\n").removesuffix("\r").split(" ")
        ids = [self._ids.get(word, self.unk) for word in words if word]
        known = [id if id < limit else self.unk for id in (ids[::-1] if reverse else ids)]
        return np.array([*known, self.eos], np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        """The words joined by spaces, always as one line. An id without a word shows as UNK."""
        unknown = self._words.get(self.unk, "<unk>")
        return re.sub("[\r\n]", " ", " ".join(self._words.get(id, unknown) for id in ids))

    def unspelt(self, limit: int) -> int:
        """How many ids below `limit` have no word."""
        return limit - sum(id < limit for id in {*self._words, self.eos, self.unk})

    def _special(self, usual: int, *, has_ids: bool) -> int:
        early, marian, later = _SPECIAL[usual]
        if has_ids and self._words.get(usual) in (early, marian):
            return usual
        if self._ids.get(later) == 2 * usual:  # the others may then be ordinary words
            return 2 * usual
        if has_ids and usual not in self._words:
            return usual
        for word in (marian, later):
            if word in self._ids:
                return self._ids[word]
        if not has_ids:
            raise FormatError(
                f"{self.path} has no line {marian!r}, which a vocabulary of one word a line needs. "
                "If the file gives ids, its name must end in .yml, .yaml or .json."
            )
        if not re.fullmatch(_RESPELT[usual], self._words[usual]):
            raise FormatError(
                f"{self.path} has no {marian!r}, and its usual id {usual} belongs to the word "
                f"{self._words[usual]!r:.60}. Give the vocabulary that the model was trained with, "
                f"or list {marian!r} with its id."
            )
        return usual


def _text(path: Path, suffix: str) -> str:
    """Unlike typed text, a vocabulary may hold a few words that are not UTF-8, and they stay."""
    if suffix in (".pkl", ".pickle"):
        raise FormatError(
            f"{path} is a pickle, and pickles are never loaded. If you trust it, write its "
            "dictionary as JSON."
        )
    if suffix == ".spm":
        raise FormatError(
            f"{path} is binary data. A vocabulary is text: YAML, JSON or one word a line."
        )
    lines = list(read_lines(path, universal_newlines=False, stray_bytes=True))
    # A lone CR is part of a word, unless the file ends its lines in no other way.
    text = lines[0].replace("\r", "\n") if len(lines) == 1 else "\n".join(lines)
    if stray := _STRAY.search(text):
        line = text.count("\n", 0, stray.start()) + 1
        message = f"{path}, line {line}: a word is not UTF-8, so no input will match it."
        runs = re.findall(r"[^\x00-\x7f]++", text)
        if 2 * sum(bool(_STRAY.search(run)) for run in runs) > len(runs):
            raise FormatError(
                f"{message} The same holds for most of its words beyond ASCII, so the file is in "
                "Latin-1 or another code page. Save it as UTF-8."
            )
        warnings.warn(message, NervWarning, stacklevel=2)
    return text


def _line_entries(text: str, path: Path) -> Iterator[_Entry]:
    lines = text.split("\n")
    if {"</s>", "<EOS>"}.isdisjoint(lines) and (found := tables.entries(lines, path)):
        if (words := tables.in_order_of_ids(found)) is None:
            raise FormatError(
                f"{path}: the numbers beside its words are not the ids 0 to {len(found) - 1}. "
                "List the words alone, in the order of their ids."
            )
        yield from ((word, id, "") for id, word in enumerate(words))
        return
    text = "\n".join(tables.column(lines)).rstrip("\n \t")
    if heading := re.match(r"([^\W\d][\w ]*+)\n(</s>\n<unk>|<EOS>\n<GO>)\n", text):
        raise FormatError(
            f"{path}, line 1: {heading[1]!r:.60} looks like a heading, which would shift every id. "
            "Remove it; if it is a word, give the vocabulary as JSON or YAML."
        )
    for id, word in enumerate(text.split("\n") if text else []):
        if not word.strip(" \t"):
            raise FormatError(f"{path}, line {id + 1} is empty. Each line holds the word of an id.")
        if _COUNTED.fullmatch(word.strip(" \t")):
            raise FormatError(
                f"{path}, line {id + 1}: {word!r:.60} is a word with a number. List the words "
                "alone, in the order of their ids."
            )
        yield word.strip(" \t"), id, f", line {id + 1}"


def _json_entries(text: str, path: Path) -> Iterator[_Entry]:
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON ({error}). Correct it.") from None
    if not isinstance(pairs, tuple):
        raise FormatError(f'{path} must hold one object from word to id, such as {{"eos": 0}}.')
    return ((word, id, "") for word, id in pairs)


def _yaml_entries(text: str, path: Path) -> Iterator[_Entry]:
    lines = text.split("\n")
    for index, line in enumerate([] if _FLOW_STYLE.match(text) else lines):
        if found := _UNQUOTED.fullmatch(line):
            yield found[1], found[2], f", line {index + 1}"
            lines[index] = ""
    repair = "Each line is `word: id`, with the word in quotes if it starts with punctuation."
    try:
        rest = yaml.compose("\n".join(lines), _LOADER)
    except (yaml.YAMLError, UnicodeError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise FormatError(f"{path} is not valid YAML ({cause}). {repair}") from None
    if rest is None or rest.value == "":
        return
    for key, id in rest.value if isinstance(rest, yaml.MappingNode) else [(rest, None)]:
        place = f", line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode) or not isinstance(id, yaml.ScalarNode):
            raise FormatError(f"{path}{place}: this is no word with an id. {repair}")
        yield key.value, id.value, place


def _checked(entries: Iterable[_Entry], path: Path) -> dict[str, int]:
    ids: dict[str, int] = {}
    for word, id, place in entries:
        if not re.fullmatch("[0-9]{1,9}", str(id)):
            raise FormatError(
                f"{path}{place}: the id of {word!r:.60} is {id!r:.60}. Ids are 0, 1, 2 and so on."
            )
        if ids.setdefault(word, int(id)) != int(id):
            raise FormatError(
                f"{path}{place}: {word!r:.60} has the ids {ids[word]} and {id}. Remove one."
            )
    if not ids:
        raise FormatError(
            f"{path} holds no words. Give the vocabulary that the model was made with."
        )
    return ids
