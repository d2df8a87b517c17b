"""Metrics over what a model decodes."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from nerv_jax.decode.feedback import decoder_of
from nerv_jax.decode.generation import generate
from nerv_jax.decode.host_metrics import Examples, HostMetric
from nerv_jax.decode.labels import loss_layer, predict_labels
from nerv_jax.errors import DataError, UsageError, check_kind, listing
from nerv_jax.graph.outputs import prediction_ports
from nerv_jax.layers.sequence_losses import CTC
from nerv_jax.model import Model


class SequenceMetric(HostMetric):
    """A metric for `Trainer` that decodes the validation data, and judges it on the host.

    Args:
        function: `(hypotheses, references) -> float`, once for all sequences: two lists of ids.
            The references are the last array of the batches, without ignored labels.
        decode: `(model, *inputs) -> hypotheses`, with a list of sequences for each input.
        search: without `decode`, the options of `generate` if `end` is among them, and else those
            of `predict_labels`. `end` is taken off the references too.
    """

    def __init__(
        self,
        function: Callable[[list[Any], list[Any]], float],
        decode: Callable[..., Sequence[Any]] | None = None,
        **search: Any,
    ) -> None:
        check_kind("function", function, Callable, "a function of hypotheses and references")
        if decode and search:
            raise UsageError(f"With decode=, give {next(iter(search))}= to your own search.")
        self._function, self._decoding = function, (decode, search)

    def measure(self, model: Model, examples: Examples) -> float:
        """The figure. For the library's own use; it may change."""
        if len(examples.columns) < 2:
            raise DataError("A metric of sequences needs references. Give the batches targets.")
        known = [pair for decoding, pair in examples.decoded if decoding == self._decoding]
        if not known:
            known.append(self._decoded(model, examples))
            examples.decoded.append((self._decoding, known[0]))
        return self._function(*known[0])

    def _decoded(self, model: Model, examples: Examples) -> tuple[list[Any], list[Any]]:
        (decode, search), inputs = self._decoding, examples.columns[: examples.inputs]
        references = [np.atleast_1d(ids) for ids in examples.columns[-1]]
        if decode:
            decoded = decode(model, *inputs)
            if isinstance(decoded, Mapping | Set | str):
                raise DataError(
                    "decode must give a list of hypotheses, in the order of its inputs."
                )
            hypotheses = list(decoded)
        elif "end" in search:
            ports = decoder_of(model.network, search.get("output"), search.get("fed")).sources
            hypotheses = generate(model, *(examples.columns[end.port] for end in ports), **search)
            references = [ids[ids != search["end"]] for ids in references]
        else:
            _check_not_fed(model)
            hypotheses = list(map(np.atleast_1d, predict_labels(model, *inputs, **search)))
            if not isinstance(loss_layer(model.network)[1], CTC):
                pairs = zip(hypotheses, references, strict=True)
                hypotheses = [
                    own[ids >= 0] if own.shape == ids.shape else own for own, ids in pairs
                ]
        if len(hypotheses) != len(references):
            raise DataError(f"decode gave {len(hypotheses)} results for {len(references)} inputs.")
        return hypotheses, [ids[ids >= 0] if ids.dtype.kind == "i" else ids for ids in references]


class ErrorRate(SequenceMetric):
    """Substitutions, deletions and insertions over the length of all references.

    It counts tokens; or words, if `text` is a function from ids to their text, such as
    `vocabulary.decode`. The other arguments are as for `SequenceMetric`. Call it to compare lists
    of your own, or dicts by utterance: of ids, or of strings, which are split into words.

    >>> ErrorRate()(["the cat sat"], ["the black cat sits"])
    0.5
    """

    is_error = True

    def __init__(
        self,
        text: Callable[[Any], str] | None = None,
        decode: Callable[..., Sequence[Any]] | None = None,
        **search: Any,
    ) -> None:
        check_kind("text", text or str, Callable, "a function from ids to text")
        super().__init__(self, decode, **search)
        self._text = text

    def __call__(
        self,
        hypotheses: Sequence[Any] | Mapping[Any, Any],
        references: Sequence[Any] | Mapping[Any, Any],
    ) -> float:
        """The rate; with references that are all empty, the number of errors."""
        if isinstance(hypotheses, Mapping) and isinstance(references, Mapping):
            if alone := sorted(map(str, hypotheses.keys() ^ references.keys())):
                raise DataError(
                    f"Only one of hypotheses and references has {listing(alone)}. Give both the "
                    'same keys, with "" where nothing was recognised.'
                )
            hypotheses, references = [hypotheses[k] for k in references], [*references.values()]
        are_lists = not any(
            isinstance(x, Mapping | Set | str | Iterator) for x in (hypotheses, references)
        )
        if not are_lists or len(hypotheses) != len(references):
            raise DataError(
                "An error rate takes two lists or two dicts, with a reference for each hypothesis."
            )
        found, wanted = (list(map(self._tokens, side)) for side in (hypotheses, references))
        if len({isinstance(tokens[0], str) for tokens in (*found, *wanted) if tokens}) > 1:
            raise DataError(
                "Ids cannot be compared with words. Give ErrorRate(vocabulary.decode), or another "
                "function from ids to text."
            )
        are_phrases = [len(x) == 1 and len(str(x[0]).split()) > 1 for x in (*found, *wanted)]
        if any(are_phrases) and any(isinstance(x, str) for x in (*hypotheses, *references)):
            raise DataError("A text in a list would count as one word. Give each text bare.")
        errors = sum(map(Levenshtein.distance, found, wanted))
        return errors / max(sum(map(len, wanted)), 1)

    def _tokens(self, sequence: Any) -> list[Any]:
        if isinstance(sequence, bytes):
            sequence = sequence.decode(errors="surrogateescape")
        if self._text and not isinstance(sequence, str):
            sequence = self._text(sequence)
        if isinstance(sequence, str):
            return sequence.split()
        tokens = np.asarray(sequence)
        if isinstance(sequence, Mapping | Set) or tokens.squeeze().ndim > 1:
            raise DataError(
                "Each hypothesis and reference must be a text or one sequence of tokens. Decode "
                "scores first, as predict_labels does."
            )
        return tokens.ravel().tolist()


def _check_not_fed(model: Model) -> None:
    network = model.network
    plan = network.plan(prediction_ports(network)[:1])
    axes = {network.wiring.axis(end) for end in plan.inputs} - {None}
    if len(axes) > 1 and network.wiring.axis(plan.outputs[0].source):
        raise UsageError(
            "The model reads two time axes, as an encoder-decoder does, and would be shown the "
            "right answers. Give the metric the end= and start= of generate, or decode=."
        )
