"""How likely a language model finds a text."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import optax

from nerv_jax.data.corpus import Corpus
from nerv_jax.data.packing import Packed
from nerv_jax.data.vocabulary import Vocabulary, lines_of
from nerv_jax.decode.language import logit_port
from nerv_jax.errors import UsageError
from nerv_jax.graph.connections import OUTPUT
from nerv_jax.graph.model import Model
from nerv_jax.train.state import Evaluation
from nerv_jax.train.text import INDEPENDENT, evaluation_batches
from nerv_jax.train.trainer import Trainer

_SLOTS, _STEPS = 16, 32
_LINES_AT_ONCE = 10_000


def evaluate_text(model: Model, corpus: Corpus, *, batch_size: int | None = None) -> Evaluation:
    """The exact perplexity over every token of a `Corpus`, line ends included.

    A model of independent sentences starts each line afresh. Any other reads the text as one
    stream; a `batch_size` cuts that into several, which is faster and loses a little context.
    """
    _check_has_loss(model)
    data = evaluation_batches(corpus, bool(model.metadata.get(INDEPENDENT)), batch_size or 0)
    return Trainer(model.network, optax.identity()).evaluate(model.device_params, data)


def score(
    model: Model, vocabulary: Vocabulary, text: str | Iterable[str], *, per_token: bool = False
) -> list[Any]:
    """The natural-log probability of each line with its end, each from a fresh state.

    With `per_token`, an array `[tokens + 1]` for each line in place of its sum.
    """
    scores = token_scores(model, vocabulary, lines_of(text))
    return [line if per_token else float(line.sum(dtype=np.float64)) for line in scores]


def token_scores(model: Model, vocabulary: Vocabulary, lines: Iterable[str]) -> Iterator[Any]:
    """`score` for each token, as the lines come, in bounded memory."""
    logit_port(model, vocabulary)
    _check_has_loss(model)
    lines = iter(lines)
    while block := list(itertools.islice(lines, _LINES_AT_ONCE)):
        corpus = Corpus.from_lines(block, vocabulary)
        data = Packed(corpus.tokens[:-1], corpus.tokens[1:], corpus.offsets, _SLOTS, _STEPS, None)
        flat, carry = np.zeros(corpus.size, np.float32), None
        for batch, places in data.with_positions(0):
            (loss,), carry = model.network.apply(
                model.device_params, [*batch.inputs, *batch.targets], carry, batch.flags,
                outputs=[f"{OUTPUT}[1]"],
            )  # fmt: skip
            flat[places[batch.mask]] = -np.asarray(loss)[batch.mask][:, 0]
        yield from np.split(flat, corpus.offsets[1:-1])


def _check_has_loss(model: Model) -> None:
    logit_port(model)
    if len(model.network.wiring.inputs) != 2:
        raise UsageError("To score text, the network must end in a SoftmaxCrossEntropy layer.")
