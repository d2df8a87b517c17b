"""A language model that follows the prefixes of a search on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nerv_jax.data.corpus import is_mostly_unknown
from nerv_jax.data.vocabulary import Vocabulary
from nerv_jax.decode.language import logit_port, next_token
from nerv_jax.errors import UsageError, check_kind, listing
from nerv_jax.model import Model


class _Reading(NamedTuple):
    """After a prefix: the scores of the next token, the model's carry, and the word begun."""

    scores: np.ndarray
    carry: Any
    begun: str = ""


class Fusion:
    """What the model adds to the score of each of up to `beam` prefixes; at first there is one."""

    def __init__(
        self,
        model: Model,
        vocabulary: Vocabulary | None,
        symbols: Sequence[str] | None,
        classes: int,
        beam: int,
        weight: float,
        bonus: float,
    ) -> None:
        check_kind("language_model", model, Model, "a Model, such as load_model(run)")
        check_kind("vocabulary", vocabulary, Vocabulary, "that of the language model")
        assert vocabulary is not None
        logit_port(model, vocabulary)
        self._symbols = list(vocabulary.words if symbols is None else symbols)
        if len(self._symbols) != classes:
            raise UsageError(
                f"There are {classes} classes and {len(self._symbols)} symbols. Give symbols=, "
                "with the text of each class and any text for the blank."
            )
        self._model, self._vocabulary, self._beam = model, vocabulary, beam
        self._weight, self._bonus = weight, bonus
        self._is_space = np.array([symbol.isspace() for symbol in self._symbols])
        self._spells = vocabulary.unit == "word" and self._is_space.any()
        if vocabulary.unit == "subword" and " " in self._symbols and " " not in vocabulary:
            raise UsageError(
                "Letters cannot spell a language model's subwords. Use one of words or "
                "characters, or train the recogniser on the same subwords."
            )
        self._ids = np.array([vocabulary.id_of(symbol) for symbol in self._symbols])
        named = [symbol for symbol in self._symbols if symbol.strip()]
        unknown = [symbol for symbol in named if symbol not in vocabulary]
        if not self._spells and is_mostly_unknown(len(unknown), len(named)):
            raise UsageError(
                f"The language model lacks most symbols: {listing(unknown)}. Give symbols= in its "
                'case and unit; letters spell its words only if one symbol is " ".'
            )
        self._readings = self._read([vocabulary.eos_id], None)

    def gains(self) -> np.ndarray:
        """`[prefixes, classes]`: what each further label adds."""
        if self._spells:
            return np.outer([self._word_gain(r) for r in self._readings], self._is_space)
        return self._weight * np.array([r.scores[self._ids] for r in self._readings]) + self._bonus

    def move(self, moves: Sequence[tuple[int, int | None]]) -> None:
        """The new prefixes: each an old one, by its place, and a further label or None."""
        readings, tokens = [], {}
        for place, (row, label) in enumerate(moves):
            reading = self._readings[row]
            if label is not None and not self._spells:
                tokens[place] = self._ids[label]
            elif label is not None and not self._is_space[label]:
                reading = reading._replace(begun=reading.begun + self._symbols[label])
            elif label is not None and reading.begun:
                tokens[place] = self._vocabulary.id_of(reading.begun)
            readings.append(reading)
        self._readings = self._advanced(readings, tokens)

    def final_gains(self) -> np.ndarray:
        """`[prefixes]`: what ending the line adds."""
        words = {
            n: self._vocabulary.id_of(r.begun) for n, r in enumerate(self._readings) if r.begun
        }
        ends = [r.scores[self._vocabulary.eos_id] for r in self._advanced(self._readings, words)]
        return self._weight * np.array(ends) + [self._word_gain(r) for r in self._readings]

    def _word_gain(self, reading: _Reading) -> float:
        if not reading.begun:
            return 0.0
        score = reading.scores[self._vocabulary.id_of(reading.begun)]
        if reading.begun not in self._vocabulary:  # or any misspelling would be as likely as <unk>
            score -= (len(reading.begun) + 1) * np.log(len(self._symbols))
        return self._weight * score + self._bonus

    def _advanced(self, readings: list[_Reading], tokens: dict[int, int]) -> list[_Reading]:
        if not tokens:
            return readings
        read = self._read(list(tokens.values()), [readings[place].carry for place in tokens])
        new = dict(zip(tokens, read, strict=True))
        return [new.get(place, reading) for place, reading in enumerate(readings)]

    def _read(self, tokens: list[int], carries: list[Any] | None) -> list[_Reading]:
        rows = np.arange(self._beam) % len(tokens)  # one batch size, so one compilation
        carry: Any = carries and jax.tree.map(lambda *leaves: np.stack(leaves)[rows], *carries)
        scores, after = jax.device_get(next_token(self._model, np.array(tokens)[rows], carry))
        return [
            _Reading(scores[row], jax.tree.map(lambda x, row=row: x[row], after))
            for row in range(len(tokens))
        ]
