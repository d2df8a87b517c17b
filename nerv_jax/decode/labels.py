"""The labels that a model gives to sequences, decoded as its loss layer implies."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nerv_jax.decode.ctc import ctc_decode
from nerv_jax.errors import UsageError, check_kind
from nerv_jax.graph.connections import INPUT, OUTPUT
from nerv_jax.graph.network import Network
from nerv_jax.graph.outputs import prediction_ports
from nerv_jax.layers.losses import Loss
from nerv_jax.layers.sequence_losses import CRF, CTC, Viterbi
from nerv_jax.model import Model


def predict_labels(
    model: Model, *sequences: Sequence[Any], batch_size: int = 32, **search: Any
) -> list[np.ndarray]:
    """The ids that a model gives to each sequence; the arguments are as for `Model.predict`.

    A model that ends in `CTC` is decoded by `ctc_decode`, whose options are `search`. One that ends
    in a `CRF` gives the best path, and any other the likeliest class of each frame or sequence.
    """
    check_kind("model", model, Model, "a Model, such as trainer.model(state)")
    wiring, (name, layer) = model.network.wiring, loss_layer(model.network)
    if search and not isinstance(layer, CTC):
        raise UsageError(f"{next(iter(search))}= is for a model that ends in a CTC layer.")
    port = str(wiring.feeds[name][0].source) if layer else prediction_ports(model.network)[0]
    scores = model.predict(*sequences, batch_size=batch_size, outputs=[port])
    if isinstance(layer, CTC):
        return [ctc_decode(logits, blank=layer.blank, **search) for logits in scores]
    if isinstance(layer, CRF):
        weight = {"best.weight": model.params[wiring.param_ids[name]["weight"]]}
        best = Model(_best_path(layer.classes), weight)  # type: ignore[arg-type]
        scores = best.predict(scores, batch_size=batch_size)
    if any(y.shape[-1] == 1 and y.dtype.kind != "i" for y in scores[:1]):
        raise UsageError(
            "The model gives one score, which would always be class 0. Compare what model.predict "
            "gives with a threshold, in decode= if this is for a metric."
        )
    return [y[..., 0] if y.dtype.kind == "i" else y.argmax(-1).astype(np.int32) for y in scores]


def loss_layer(network: Network) -> tuple[str, Loss | None]:
    """The first loss layer among the outputs, with its name."""
    for feed in network.wiring.feeds[OUTPUT]:
        if isinstance(layer := network.layers.get(feed.source.layer), Loss):
            return feed.source.layer, layer
    return "", None


@functools.cache
def _best_path(classes: int) -> Network:
    return Network({"best": Viterbi(classes)}, [(INPUT, "best"), ("best", OUTPUT)])
