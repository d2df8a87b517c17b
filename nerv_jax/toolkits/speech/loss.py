"""Cross-entropy and accuracy of frames, for each way in which a speech model ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax import layers
from nerv_jax.errors import UsageError
from nerv_jax.graph.block_array import BlockArray
from nerv_jax.graph.nested import Nested, NestedFrames
from nerv_jax.graph.network import Network
from nerv_jax.ops.softmax import cross_entropy
from nerv_jax.toolkits.speech import models
from nerv_jax.toolkits.speech.layers.kaldi import HiddenSoftmax
from nerv_jax.toolkits.speech.layers.tnet import BlockSoftmax, Log

_FLOOR = 1e-20


@dataclass(frozen=True)
class FrameLoss:
    """Measures of the values at `port`, for targets `(classes, weights)`, both `[time, batch]`.

    The classes lie in stripes of `widths`, each with its own softmax, and a frame is judged
    within the stripe of its label.
    """

    port: str
    widths: Sequence[int]
    are_probabilities: bool = False

    @classmethod
    def of(cls, network: Network) -> "FrameLoss":
        """The loss of a network, taken before its final softmax wherever that can be reached."""
        port = models.output_port(network)
        last, before = models.source_of(network, port)
        if isinstance(last, Log):
            port, (last, before) = before, models.source_of(network, before)
        widths = last and _softmax_widths(last, models.width_at(network, port) or 0)
        if widths and isinstance(last, BlockArray | Nested | NestedFrames):
            return cls(port, widths, are_probabilities=True)
        if widths:
            return cls(before, widths)
        if isinstance(last, layers.Affine | layers.LogSoftmax):
            return cls(port, [models.width_at(network, port) or 0])
        raise UsageError(
            f"The model ends in {type(last).__name__}, so it gives no classes to train on. Add an "
            "output layer with a softmax, or use Trainer with a loss of your own."
        )

    def loss(self, outputs: Array, targets: Any, mask: Array) -> Array:
        """The weighted cross-entropy of each frame."""
        classes, weights = targets
        return weights * cross_entropy(self._logits(outputs, classes), classes)

    def accuracy(self, outputs: Array, targets: Any, mask: Array) -> Array:
        """1 for each frame whose likeliest class is its label."""
        return self._logits(outputs, targets[0]).argmax(axis=-1) == targets[0]

    def _logits(self, outputs: Array, classes: Array) -> Array:
        logits = jnp.log(jnp.maximum(outputs, _FLOOR)) if self.are_probabilities else outputs
        if len(self.widths) == 1:
            return logits
        stripes = jnp.asarray(np.repeat(np.arange(len(self.widths)), self.widths))
        return jnp.where(stripes[None, None] == stripes[classes][..., None], logits, -1e30)


def _softmax_widths(layer: layers.Layer | None, width: int) -> list[int]:
    """The stripes of a layer whose outputs all come from softmaxes; else none."""
    if isinstance(layer, layers.Softmax | HiddenSoftmax):
        return [width]
    if isinstance(layer, BlockSoftmax):
        return list(layer.widths)
    if isinstance(layer, Nested | NestedFrames):
        inner, _ = models.source_of(layer.network, models.output_port(layer.network))
        return _softmax_widths(inner, width)
    if isinstance(layer, BlockArray):
        blocks = list(map(_softmax_widths, layer.blocks, layer.output_widths))
        return [width for block in blocks for width in block] if all(blocks) else []
    return []
