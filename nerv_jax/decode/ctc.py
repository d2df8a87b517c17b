"""From the frames of a CTC model to labels: the best path, or a prefix beam search."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nerv_jax.data.vocabulary import Vocabulary
from nerv_jax.decode.fusion import Fusion
from nerv_jax.errors import DataError, UsageError, check_amount, check_count
from nerv_jax.model import Model

_HALF_PRECISION = 1e-2


def ctc_decode(
    logits: Any,
    *,
    blank: int = 0,
    beam: int | None = None,
    language_model: Model | None = None,
    vocabulary: Vocabulary | None = None,
    symbols: Sequence[str] | None = None,
    weight: float = 0.5,
    bonus: float = 0.0,
) -> np.ndarray:
    """The labels `[n]` of one sequence's `logits[time, classes]`, without blanks.

    Frames that are all probabilities, as from a softmax, are taken as such.

    Args:
        beam: how many prefixes the search keeps, each with the sum of its paths. Without it, the
            likeliest class of each frame is taken.
        language_model: adds `weight` times its log-probability of the line, and `bonus` a token.
            It needs a `beam` and its `vocabulary`.
        symbols: the text of each class; by default class k is the vocabulary's token k. If the
            vocabulary is of words and a symbol is a space, the symbols spell the words.

    >>> ctc_decode(np.eye(3)[[1, 1, 0, 1, 2, 2]]).tolist()
    [1, 1, 2]
    """
    logits = np.asarray(logits, float)
    if logits.ndim != 2:
        raise DataError(f"ctc_decode takes one sequence [time, classes], not {list(logits.shape)}.")
    check_count("blank", blank, least=0)
    if blank >= logits.shape[1]:
        raise UsageError(f"The blank is one of {logits.shape[1]} classes, so not {blank}.")
    if not np.isfinite(logits.max(axis=1)).all():
        raise DataError("The logits hold NaN or infinity. Check the weights with inspect.")
    if beam is None and language_model is None:
        path = logits.argmax(axis=1)
        return path[(path != blank) & (np.diff(path, prepend=-1) != 0)].astype(np.int32)
    if beam is None:
        raise UsageError("A language model needs a search. Give a beam, such as beam=16.")
    check_count("beam", beam)
    check_amount("weight", weight)
    fusion = None
    if language_model is not None:
        fusion = Fusion(language_model, vocabulary, symbols, logits.shape[1], beam, weight, bonus)
    if (logits >= 0).all() and np.allclose(logits.sum(axis=1), 1, atol=_HALF_PRECISION):
        logits = np.log(np.maximum(logits, np.finfo(float).tiny))
    return _search(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), blank, beam, fusion)


class _Prefixes:
    """A tree of label sequences, each a number; 0 is the empty one."""

    def __init__(self) -> None:
        self.parents, self.labels = [-1], [-1]
        self._children: dict[tuple[int, int], int] = {}

    def child(self, parent: int, label: int) -> int:
        number = self._children.setdefault((parent, label), len(self.parents))
        if number == len(self.parents):
            self.parents.append(parent)
            self.labels.append(label)
        return number

    def spelt(self, number: int) -> np.ndarray:
        labels = []
        while number:
            labels.append(self.labels[number])
            number = self.parents[number]
        return np.array(labels[::-1], np.int32)


def _search(scores: np.ndarray, blank: int, beam: int, fusion: Fusion | None) -> np.ndarray:
    tree, kept = _Prefixes(), [0]
    # The log-probabilities of a prefix's paths that end in a blank, and in its last label.
    in_blank, in_label = np.zeros(1), np.full(1, -np.inf)
    for frame in scores:
        last, either = np.array([tree.labels[n] for n in kept]), np.logaddexp(in_blank, in_label)
        is_repeat = last[:, None] == np.arange(len(frame))
        longer = np.where(is_repeat, in_blank[:, None], either[:, None]) + frame
        longer[:, blank] = -np.inf
        if fusion:
            longer += fusion.gains()
        in_blank, in_label = either + frame[blank], in_label + frame[last]
        places = {number: place for place, number in enumerate(kept)}
        for place, number in enumerate(kept):
            if (parent := places.get(tree.parents[number])) is not None:
                in_label[place] = np.logaddexp(in_label[place], longer[parent, last[place]])
                longer[parent, last[place]] = -np.inf
        # The blank's column now stands for the prefix as it is.
        totals = longer.copy()
        totals[:, blank], longer[:, blank] = np.logaddexp(in_blank, in_label), in_label
        best = np.argpartition(-totals, min(beam, totals.size) - 1, axis=None)[:beam]
        rows, labels = np.divmod(best[totals.flat[best] > -np.inf], len(frame))
        in_blank = np.where(labels == blank, in_blank[rows], -np.inf)
        in_label = longer[rows, labels]
        moves = [(row, None if k == blank else k) for row, k in np.c_[rows, labels].tolist()]
        kept = [kept[row] if k is None else tree.child(kept[row], k) for row, k in moves]
        if fusion:
            fusion.move(moves)
    totals = np.logaddexp(in_blank, in_label) + (fusion.final_gains() if fusion else 0)
    return tree.spelt(kept[totals.argmax()])
