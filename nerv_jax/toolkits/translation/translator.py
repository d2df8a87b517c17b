"""`Translator`: translation models with their vocabularies, on lines of text."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nerv_jax.data.batch import Batches
from nerv_jax.decode.beam import Hypothesis, Task, beam_search
from nerv_jax.decode.choice import Search
from nerv_jax.decode.generation import search_length
from nerv_jax.decode.stepwise import Stepwise
from nerv_jax.errors import DataError, NervWarning, UsageError, check_amount, check_count
from nerv_jax.files.paths import PathLike
from nerv_jax.formats.api import load_model
from nerv_jax.graph import padding
from nerv_jax.graph.connections import INPUT, End
from nerv_jax.graph.param_checks import needed_params
from nerv_jax.graph.wiring import TIME
from nerv_jax.model import Model
from nerv_jax.progress import progress_bar
from nerv_jax.toolkits.translation.model.network import RIGHT_LEFT
from nerv_jax.toolkits.translation.model.vocabulary import WordIds
from nerv_jax.toolkits.translation.pairs import SOURCE, SentencePairs

_NEEDED = ("source_embedding", "target_embedding", "logits", "attention", "loss")
_FRAMES_A_SLOT = 64  # a batch of longer sentences has fewer slots, which bounds its memory
_MOST_UNSPELT = 0.1  # of a model's words; an embedding may be padded by a few


@dataclass(frozen=True, eq=False)
class Translation:
    """One hypothesis.

    Attributes:
        text: the words, joined by spaces.
        score: what it is ranked by: the weighted sum of `model_scores` over `length**normalize`.
        model_scores: each model's log-probability.
        alignment: if asked for, the first model's attention `[words, source words + 1]`. EOS has
            the last column, and a last row unless the length limit cut the hypothesis.
    """

    text: str
    score: float
    model_scores: tuple[float, ...]
    alignment: np.ndarray | None = None


class _Side(NamedTuple):
    words: WordIds
    size: int


class Translator:
    """Scores, translates and batches sentences, which are tokenised lines with spaces in between.

    Args:
        model: a `Model` or a path; or a list of them, for an ensemble.
        vocabs: the source's and the target's vocabulary file.
        weights: of each model's log-probabilities, which are added. 1 by default.
        progress: show a bar on stderr during long work.

    Attributes:
        models: the models, as a tuple.
    """

    def __init__(
        self,
        model: Model | PathLike | Sequence[Model | PathLike],
        vocabs: Sequence[PathLike],
        *,
        weights: Sequence[float] | None = None,
        progress: bool = True,
    ) -> None:
        given = [model] if isinstance(model, Model | str | os.PathLike) else list(model)
        if isinstance(vocabs, str | os.PathLike) or len(vocabs) != 2:
            raise UsageError("vocabs takes two files: the source's vocabulary and the target's.")
        self._weights = (1.0,) * len(given) if weights is None else tuple(map(float, weights))
        if not given or len(self._weights) != len(given):
            raise UsageError(
                f"There are {len(given)} models and {len(self._weights)} weights. Give at least "
                "one model, and a weight for each."
            )
        for weight in self._weights:
            check_amount("A model's weight", weight, may_be_zero=False)
        words = [WordIds(path) for path in vocabs]
        self.models = tuple(item if isinstance(item, Model) else load_model(item) for item in given)
        self._steps = tuple(
            _decoder(model, "The model" if item is model else str(item))
            for model, item in zip(self.models, given, strict=True)
        )
        sizes, self._reversed = _common_traits(self.models)
        _check_fit(words, sizes)
        self._source, self._target = map(_Side, words, sizes)
        self._params = [
            needed_params(model.network.wiring, list(model.network.layers), model.params)
            for model in self.models
        ]
        self._progress = progress

    def score(
        self, sources: Iterable[str], targets: Iterable[str], *, batch_size: int = 64
    ) -> np.ndarray:
        """The natural-log probability `[pairs]` of each target with its EOS, given its source."""
        source, target = self._pairs(sources, targets)
        scores = np.zeros(len(source))
        lengths = [max(len(a), len(b)) for a, b in zip(source, target, strict=True)]
        for chosen, slots in self._groups(lengths, batch_size, "score"):
            inputs, flags = padding.pad_batch([source, target], [SOURCE, TIME], chosen, slots)
            for model, params, weight in zip(self.models, self._params, self._weights, strict=True):
                (losses,), _ = model.network.apply(params, inputs, flags=flags, outputs=["loss"])
                scores[chosen] -= weight * np.asarray(losses, float).sum((0, 2))[: len(chosen)]
        return scores

    def translate(
        self,
        sources: Iterable[str],
        *,
        beam: int = 5,
        normalize: float = 0.0,
        allow_unk: bool = False,
        max_length_factor: float = 3.0,
        batch_size: int = 32,
    ) -> list[str]:
        """The best translation of each sentence. An empty one gives an empty one.

        Args:
            normalize: hypotheses are ranked by `log p / length**normalize`, with EOS counted.
            allow_unk: whether the unknown word may be written.
            max_length_factor: a translation is cut at this many times its source's length.
        """
        search = self._search(beam, allow_unk, only_best=True)
        found = self._run(search, sources, normalize, max_length_factor, batch_size)
        return [translations[0].text for translations in found]

    def n_best(
        self,
        sources: Iterable[str],
        *,
        beam: int = 5,
        normalize: float = 0.0,
        allow_unk: bool = False,
        max_length_factor: float = 3.0,
        batch_size: int = 32,
        alignments: bool = False,
    ) -> list[list[Translation]]:
        """As `translate`, but all `beam` hypotheses, best first. An empty sentence has just one."""
        search = self._search(beam, allow_unk, alignments=alignments)
        return self._run(search, sources, normalize, max_length_factor, batch_size)

    def batches(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        seed: int = 0,
    ) -> Batches:
        """Sentence pairs as data for a `Trainer`, in batches of similar length."""
        check_count("batch_size", batch_size)
        source, target = self._pairs(sources, targets)
        if not source:
            raise DataError("There are no sentence pairs to batch.")
        return SentencePairs(source, target, batch_size, seed if shuffle else None)

    def _pairs(
        self, sources: Iterable[str], targets: Iterable[str]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        source, target = self._encode(sources, self._source), self._encode(targets, self._target)
        if len(source) != len(target):
            raise DataError(
                f"There are {len(source)} source sentences and {len(target)} target sentences. "
                "Line k of one must be the translation of line k of the other."
            )
        return source, target

    def _encode(self, lines: Iterable[str], side: _Side) -> list[np.ndarray]:
        sentences = [None] if isinstance(lines, str | os.PathLike) else list(lines)
        if not all(isinstance(line, str) for line in sentences):
            raise UsageError("Give a list of sentences, each a string, such as ['a small house'].")
        return [side.words.encode(str(x), side.size, reverse=self._reversed) for x in sentences]

    def _groups(
        self, lengths: Sequence[int], batch_size: int, task: str
    ) -> Iterator[tuple[np.ndarray, int]]:
        """The sentences of each batch, longest first, and its slots."""
        check_count("batch_size", batch_size)
        order = np.argsort(-np.array(lengths), kind="stable")
        with progress_bar(task, len(order), unit="line", show=self._progress, delay=2.0) as bar:
            while len(order):
                slots, frames = batch_size, search_length(lengths[order[0]])
                while slots > 1 and (
                    slots * frames > batch_size * _FRAMES_A_SLOT or slots // 2 >= len(order)
                ):
                    slots //= 2
                chosen, order = order[:slots], order[slots:]
                yield chosen, slots
                bar.update(len(chosen))

    def _search(self, beam: int, allow_unk: bool, **options: Any) -> Search:
        check_count("beam", beam)
        words = self._target.words
        banned = None if allow_unk else words.unk
        return Search(self._steps, self._weights, int(beam), words.eos, banned, **options)

    def _run(
        self, search: Search, lines: Iterable[str], normalize: float, factor: float, batch_size: int
    ) -> list[list[Translation]]:
        check_amount("normalize", normalize)
        check_amount("max_length_factor", factor, may_be_zero=False)
        sentences = self._encode(lines, self._source)
        results: list[list[Translation]] = [[] for _ in sentences]
        for chosen, slots in self._groups(list(map(len, sentences)), batch_size, "translate"):
            lengths = [len(sentences[index]) for index in chosen]
            steps = search_length(max(lengths))
            limits = np.ceil(np.minimum(factor * np.array(lengths), 1e9)).astype(np.int32)
            task = Task(
                [padding.pad_sequences([sentences[index] for index in chosen], steps, slots)],
                {SOURCE: padding.sequence_flags(lengths, steps, slots)},
                padding.pad_slots(limits, slots),
                must_end=padding.pad_slots(lengths, slots) == 1,
            )
            found = beam_search(search, self._params, task, normalize)
            for index, length, hypotheses in zip(chosen, lengths, found, strict=False):
                results[index] = [self._translation(item, length) for item in hypotheses]
        return results

    def _translation(self, hypothesis: Hypothesis, source_length: int) -> Translation:
        words, score, model_scores, alignment = hypothesis
        count = len(words) - (words[-1] == self._target.words.eos)
        rows, columns = list(range(len(words))), list(range(source_length))
        if self._reversed:  # EOS stays last
            rows[:count], columns[:-1] = rows[:count][::-1], columns[:-1][::-1]
        text = self._target.words.decode(words[row] for row in rows[:count])
        alignment = None if alignment is None else alignment[np.ix_(rows, columns)]
        return Translation(text, score, model_scores, alignment)


def _decoder(model: Model, name: str) -> Stepwise:
    if any(layer not in model.network.layers for layer in _NEEDED):
        raise UsageError(
            f"{name} is no translation model. Give an .npz or .bin of dl4mt, Nematus, Amun or "
            "Marian, or a checkpoint that was made from one."
        )
    return Stepwise(model.network, End(INPUT, 1), End("logits", 0), End("attention", 1))


def _common_traits(models: Sequence[Model]) -> tuple[list[int], bool]:
    """The sizes of the two embeddings, and whether sentences are read from right to left."""

    def traits(model: Model) -> tuple[list[int], bool]:
        tables = (model.network.layers[f"{side}_embedding"] for side in ("source", "target"))
        sizes = [table.param_specs()["weight"].shape[0] for table in tables]
        return sizes, RIGHT_LEFT in model.network.layers

    def told(sizes: list[int], right_left: bool) -> str:
        way = "right to left" if right_left else "left to right"
        return f"has {sizes[0]} source and {sizes[1]} target words and reads {way}"

    first = traits(models[0])
    for number, own in enumerate(map(traits, models), start=1):
        if own != first:
            raise UsageError(
                f"Model {number} {told(*own)}, but model 1 {told(*first)}. The models of an "
                "ensemble must agree in these."
            )
    return first


def _check_fit(vocabs: Sequence[WordIds], sizes: list[int]) -> None:
    """Nematus lists more words than it trains on, so a longer vocabulary is only a warning."""
    if sizes[0] != sizes[1] and [words.size for words in vocabs] == sizes[::-1]:
        raise UsageError(
            f"The model has {sizes[0]} source and {sizes[1]} target words, so the vocabularies "
            f"are swapped. Give {vocabs[1].path} first."
        )
    for side, words, size in zip(("source", "target"), vocabs, sizes, strict=True):
        misfit = f"The vocabulary {words.path} has {words.size} ids, but the model has {size}"
        repair = "Check that it is the one that the model was trained with."
        if max(words.eos, words.unk) >= size:
            raise DataError(f"{misfit} {side} words, without its EOS and UNK. {repair}")
        if (unspelt := words.unspelt(size)) > _MOST_UNSPELT * size:
            raise DataError(
                f"The vocabulary {words.path} lacks {unspelt} of the model's {size} {side} words. "
                f"{repair} If training never used those ids, list a made-up word for each."
            )
        if words.size > size:
            message = f"{misfit} {side} words; the rest count as unknown, as is usual in Nematus."
        elif words.size < size:
            message = f"{misfit} {side} words, so some have no spelling."
        else:
            continue
        warnings.warn(f"{message} {repair}", NervWarning, stacklevel=3)
