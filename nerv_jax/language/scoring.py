"""How likely a language model finds a text."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import optax

from nerv_jax.data.corpus import Corpus, check_known
from nerv_jax.data.counting import lines_of
from nerv_jax.data.packing import Packed
from nerv_jax.data.vocabulary import Vocabulary
from nerv_jax.decode.language import INDEPENDENT, logit_port
from nerv_jax.errors import UsageError
from nerv_jax.graph.outputs import output_makers
from nerv_jax.language.training import evaluation_batches
from nerv_jax.layers.losses import Loss
from nerv_jax.model import Model
from nerv_jax.train.state import Evaluation
from nerv_jax.train.trainer import Trainer

_SLOTS, _STEPS = 16, 32
_LINES_AT_ONCE = 10_000


def evaluate_text(
    model: Model, corpus: Corpus, *, independent: bool | None = None, batch_size: int | None = None
) -> Evaluation:
    """The exact perplexity over every token of a `Corpus`, line ends included.

    With `independent` each line starts afresh, and otherwise the text is one stream. By default
    that is as `train_language_model` trained the model, and one stream for any other. A
    `batch_size` cuts the stream into several, which is faster and loses a little context.
    """
    if not isinstance(corpus, Corpus):
        raise UsageError("evaluate_text takes a Corpus: Corpus.read(path, vocabulary).")
    _loss_port(model)
    check_known(corpus, "The text")
    if independent is None:
        independent = bool(model.metadata.get(INDEPENDENT))
    data = evaluation_batches(corpus, independent, batch_size or 0)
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
    port, sign = _loss_port(model)
    lines = iter(lines)
    for number, block in enumerate(iter(lambda: list(itertools.islice(lines, _LINES_AT_ONCE)), [])):
        corpus = Corpus.from_lines(block, vocabulary)
        if not number:  # a later block may be a few odd lines of a text that fits
            check_known(corpus, "The text")
        data = Packed(corpus.tokens[:-1], corpus.tokens[1:], corpus.offsets, _SLOTS, _STEPS, None)
        flat, carry = np.zeros(corpus.size, np.float32), None
        for batch, places in data.with_positions(0):
            (loss,), carry = model.network.apply(
                model.device_params, [*batch.inputs, *batch.targets], carry, batch.flags,
                outputs=[port],
            )  # fmt: skip
            flat[places[batch.mask]] = -sign * np.asarray(loss)[batch.mask][:, 0]
        yield from np.split(flat, corpus.offsets[1:-1])


def _loss_port(model: Model) -> tuple[str, float]:
    """The network's one loss, and the factor that makes a loss of it."""
    logit_port(model)
    makers = output_makers(model.network).items()
    losses = [(port, maker.sign) for port, maker in makers if isinstance(maker, Loss)]
    if len(losses) != 1 or len(model.network.wiring.inputs) != 2:
        raise UsageError("To score text, the network must end in one SoftmaxCrossEntropy layer.")
    return losses[0]
