"""The lines of a text, how often its tokens occur, and which of them to keep."""

from collections import Counter
from collections.abc import Callable, Iterable

from nerv_jax.errors import (
    DataError,
    check_count,
)

EOS = "<eos>"
UNKNOWN = "<unk>"


def count_tokens(text: str | Iterable[str], split: Callable[[str], Iterable[str]]) -> Counter[str]:
    """How often each token occurs, the two marks included."""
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
