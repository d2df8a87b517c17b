"""Re-ranking n-best lists with a language model."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from nerv_jax.data.counting import lines_of
from nerv_jax.data.vocabulary import Vocabulary
from nerv_jax.errors import FormatError
from nerv_jax.language.scoring import score
from nerv_jax.model import Model

BARS = "|||"  # between the fields of a line, in the Moses format


class _Hypothesis(NamedTuple):
    id: str
    text: str
    features: str
    score: float
    rest: list[str]


def rescore(
    model: Model,
    vocabulary: Vocabulary,
    nbest: str | Iterable[str],
    *,
    weight: float = 1.0,
    name: str = "the n-best list",
) -> list[str]:
    """An n-best list in the Moses format, ranked anew within each id.

    A line is `id ||| text ||| features ||| score`, where higher is better and `features` may be
    left out. The new score is `weight * score` plus the model's log-probability, which is also
    added to the features as `LM=`. `name` is what errors call the list.
    """
    numbered = enumerate(lines_of(nbest), start=1)
    old = [_parse(line, f"{name}, line {number}") for number, line in numbered if line.strip()]
    groups: dict[str, list[_Hypothesis]] = {}
    for entry, own in zip(old, score(model, vocabulary, [h.text for h in old]), strict=True):
        features = f"{entry.features} LM= {own:.6f}".strip()
        total = own + (weight * entry.score if weight else 0.0)
        groups.setdefault(entry.id, []).append(entry._replace(features=features, score=total))
    return [
        f" {BARS} ".join([h.id, h.text, h.features, f"{h.score:.6f}", *h.rest])
        for group in groups.values()
        for h in sorted(group, key=lambda h: -h.score)
    ]


def _parse(line: str, place: str) -> _Hypothesis:
    fields = [field.strip() for field in line.split(BARS)]
    if len(fields) == 3:
        fields.insert(2, "")
    form = f"Write each line as: id {BARS} text {BARS} features {BARS} score"
    if len(fields) < 4:
        raise FormatError(f"{place}: it has {len(fields)} of the fields. {form}")
    try:
        old = float(fields[3])
    except ValueError:
        old = math.nan
    if math.isnan(old):
        raise FormatError(f"{place}: the score {fields[3]!r} is no number. {form}")
    return _Hypothesis(fields[0], fields[1], fields[2], old, fields[4:])
