"""Translations as lines of fields between `|||`, as Moses and Marian write them."""

from collections.abc import Iterable, Iterator, Sequence

from nerv_jax.language.rescoring import BARS
from nerv_jax.toolkits.translation.translator import Translation


def n_best_lines(sentences: Iterable[Sequence[Translation]], first: int = 0) -> Iterator[str]:
    """`0 ||| das Haus ||| F0= -4.51234 ||| -1.50411`, with sentences counted from `first`."""
    for number, translations in enumerate(sentences, start=first):
        for translation in translations:
            features = " ".join(f"F{n}= {x:.6f}" for n, x in enumerate(translation.model_scores))
            fields = (number, aligned_line(translation), features, f"{translation.score:.6f}")
            yield f" {BARS} ".join(map(str, fields))


def aligned_line(translation: Translation) -> str:
    """The text, and if it has an alignment `||| 0-0 2-1`: each word's most attended source word."""
    text = translation.text.replace(BARS, "&#124;" * 3)  # Moses's own escape
    if translation.alignment is None:
        return text
    pairs = sorted((source, n) for n, source in enumerate(translation.alignment.argmax(axis=1)))
    return f"{text} {BARS} " + " ".join(f"{source}-{target}" for source, target in pairs)
