"""A text as one array of ids, kept in memory or mapped from a cache on disk."""

import hashlib
import io
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from nerv_jax.data.counting import lines_of
from nerv_jax.data.vocabulary import Vocabulary
from nerv_jax.errors import DataError, FormatError, TargetExistsError
from nerv_jax.files.atomic import atomic_target
from nerv_jax.files.paths import PathLike, existing, local
from nerv_jax.files.text import read_lines

_VERSION = 1
_BLOCK_TOKENS = 1 << 18
_FEW_UNKNOWNS = 5  # so many say nothing of a vocabulary, even in a text of one line


@dataclass(frozen=True, eq=False)
class Corpus:
    """An encoded text: give `tokens` to `chunk_stream`, or the corpus to `pack_sequences`.

    Attributes:
        tokens: `[1 + n]`: `eos_id`, and then every line with the `eos_id` that ends it.
        offsets: `[1 + lines]`: the place of the `eos_id` before each line, and of the last one.
        unknown: how many of the n tokens were not in the vocabulary.
    """

    tokens: np.ndarray
    offsets: np.ndarray
    unknown: int

    @classmethod
    def read(
        cls, path: PathLike, vocabulary: Vocabulary, *, cache: PathLike | None = None
    ) -> "Corpus":
        """Encode a text file. With a `cache` folder it is encoded once, and mapped from there."""
        if cache is None or path == "-":
            corpus = cls.from_lines(read_lines(path), vocabulary)
        else:
            return _cached(path, vocabulary, local(cache))
        return _with_text(corpus, path)

    @classmethod
    def from_lines(cls, lines: str | Iterable[str], vocabulary: Vocabulary) -> "Corpus":
        """Encode a text or its lines in memory."""
        tokens, offsets = io.BytesIO(), io.BytesIO()
        unknown = _encode(lines_of(lines), vocabulary, tokens, offsets)
        arrays = np.frombuffer(tokens.getvalue(), "<i4"), np.frombuffer(offsets.getvalue(), "<i8")
        return cls(*arrays, unknown)

    @property
    def size(self) -> int:
        """The number of tokens that a model predicts, line ends included."""
        return len(self.tokens) - 1


def is_mostly_unknown(unknown: int, tokens: int) -> bool:
    """Whether a perplexity would mainly tell how well `<unk>` is predicted."""
    return unknown > max(tokens / 2, _FEW_UNKNOWNS)


def check_known(corpus: Corpus, name: PathLike) -> None:
    """Refuse a text that its vocabulary does not fit."""
    tokens = corpus.size - (len(corpus.offsets) - 1)
    if is_mostly_unknown(corpus.unknown, tokens):
        raise DataError(
            f"{name}: {corpus.unknown:,} of its {tokens:,} tokens are not in the vocabulary, so "
            "its score would be that of <unk>. Check that both agree in language, case and unit, "
            "and that max_words and min_count keep enough. For SentencePiece, give the .model file."
        )


def _with_text(corpus: Corpus, path: PathLike) -> Corpus:
    if corpus.size == len(corpus.offsets) - 1:
        raise DataError(f"{path} holds no text. Give a file with one sentence a line.")
    return corpus


def _cached(path: PathLike, vocabulary: Vocabulary, cache: Path) -> Corpus:
    source = existing(path).resolve()
    status = source.stat()
    identity = [_VERSION, str(source), status.st_size, status.st_mtime_ns]
    digest = hashlib.sha256(json.dumps(identity).encode() + vocabulary.to_json()).hexdigest()
    folder = cache / digest[:16]
    # The entry may be there, or another process may make it meanwhile; it is then used as it is.
    with suppress(TargetExistsError), atomic_target(folder, overwrite=False) as draft:
        draft.mkdir()
        with (draft / "tokens").open("wb") as tokens, (draft / "offsets").open("wb") as offsets:
            unknown = _encode(read_lines(path), vocabulary, tokens, offsets)
        (draft / "unknown").write_text(str(unknown))
        _with_text(_mapped(draft), path)
    return _with_text(_mapped(folder), path)


def _mapped(folder: Path) -> Corpus:
    try:
        corpus = Corpus(
            np.memmap(folder / "tokens", "<i4", "r"),
            np.memmap(folder / "offsets", "<i8", "r"),
            int((folder / "unknown").read_text()),
        )
        if corpus.offsets[-1] != corpus.size:
            raise ValueError("it is cut short")
    except (OSError, ValueError) as error:
        raise FormatError(f"The cache {folder} is damaged ({error}). Delete it.") from None
    return corpus


def _encode(
    lines: Iterable[str], vocabulary: Vocabulary, tokens: IO[bytes], offsets: IO[bytes]
) -> int:
    ids, ends, total, unknown = [vocabulary.eos_id], [0], 0, 0

    def flush() -> None:
        tokens.write(np.array(ids, "<i4").tobytes())
        offsets.write(np.array(ends, "<i8").tobytes())
        ids.clear()
        ends.clear()

    for line in lines:
        encoded, missing = vocabulary.encode_line(line)
        ids += encoded
        total, unknown = total + len(encoded), unknown + missing
        ends.append(total)
        if len(ids) > _BLOCK_TOKENS:
            flush()
    flush()
    return unknown
