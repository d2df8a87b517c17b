"""Loss layers: a prediction and a target in, a positive loss `[..., 1]` out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from nerv_jax.errors import check_count
from nerv_jax.layers.base import Context, Layer, Params, Port, Whole
from nerv_jax.layers.linear import Affine
from nerv_jax.layers.registry import register
from nerv_jax.ops import softmax
from nerv_jax.ops.cells import row
from nerv_jax.ops.lookup import take_rows
from nerv_jax.ops.sampled import draw_classes, sampled_cross_entropy


@dataclass(frozen=True)
class Loss(Layer):
    """Base of layers whose first input is a prediction, which is what a model shows of them."""

    # The factor that makes a loss of the output: -1 for a log-likelihood.
    sign: ClassVar[float] = 1.0
    # True: in a network with such an output, those that are no losses are not minimised.
    excludes_other_outputs: ClassVar[bool] = False

    def output_ports(self) -> Sequence[Port]:
        return [Port("loss", 1)]

    def check_sequences(self, inputs: Sequence[Whole]) -> None:
        """Raise `DataError` on the host, before a run; for a loss whose ports are all "whole".

        `values` is None for a port that no network input feeds directly.
        """


@dataclass(frozen=True)
class LossOfLogits(Loss):
    """A loss that takes the softmax itself, so a network refuses one before it unless `literal`."""

    literal: bool = field(default=False, kw_only=True, compare=False, metadata={"unsaved": True})


@register("SoftmaxCrossEntropy")
@dataclass(frozen=True)
class SoftmaxCrossEntropy(LossOfLogits):
    """`-log softmax(logits[..., classes])[target]`, for ids `[...]` or dense targets.

    With `samples`, training estimates the normaliser from that many classes, half of them drawn
    among the chunk's targets. Without a random key the loss is always exact.
    """

    classes: int | None = None
    samples: int = 0
    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        check_count("samples", self.samples, least=0)
        return [Port("logits", self.classes), Port("target", self.classes, "target")]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        logits, target = inputs
        if target.ndim == logits.ndim:
            terms = jnp.where(target == 0, 0, jax.nn.log_softmax(logits)) * target
            return -terms.sum(axis=-1, keepdims=True)
        if not self.samples or context.chunk_key is None:
            return softmax.cross_entropy(logits, target)[..., None]
        classes = logits.shape[-1]
        drawn, expected = draw_classes(context.chunk_key, self.samples, classes, target)
        own = jnp.take_along_axis(logits, target[..., None], axis=-1)[..., 0]
        loss = sampled_cross_entropy(own, logits[..., drawn], target, drawn, expected)
        return loss[..., None]

    def after(
        self, affine: Affine, params: Params, x: Array, target: Array, context: Context
    ) -> Array:
        """The loss of `affine`'s output, without keeping the logits; `params` are the affine's."""
        if target.ndim == x.ndim:
            return self.apply({}, [affine.apply(params, [x], context), target], context)
        weight = params["weight"]
        bias = params["bias"] if affine.bias else jnp.zeros(affine.dim_out, weight.dtype)
        if not self.samples or context.chunk_key is None:
            return softmax.output_cross_entropy(
                x, weight, bias, target, affine.transposed, context.tuning
            )[..., None]
        drawn, expected = draw_classes(context.chunk_key, self.samples, len(bias), target)
        # One gather, so that the table's gradient is built once.
        wanted = jnp.concatenate([drawn, target.reshape(-1)])
        rows = take_rows(weight if affine.transposed else weight.T, wanted)
        own = (x * rows[self.samples :].reshape(x.shape)).sum(axis=-1) + bias[target]
        others = x @ rows[: self.samples].T + row(bias[drawn], x)
        return sampled_cross_entropy(own, others, target, drawn, expected)[..., None]


@dataclass(frozen=True)
class LossOfValues(Loss):
    """The mean of a term for each real value of the target. A missing one, NaN, adds nothing."""

    def terms(self, prediction: Array, target: Array) -> Array:
        """`[..., dim]`, like the target."""
        raise NotImplementedError

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        prediction, target = inputs
        is_missing = jnp.isnan(target)
        terms = self.terms(prediction, jnp.where(is_missing, 0, target))
        return jnp.where(is_missing, 0, terms).mean(axis=-1, keepdims=True)


@register("SquaredError")
@dataclass(frozen=True)
class SquaredError(LossOfValues):
    """The mean over `[..., dim]` of `(prediction - target)²`. A class id means its one-hot row.

    A target of NaN is missing, and adds nothing.
    """

    dim: int | None = None
    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        return [Port("prediction", self.dim), Port("target", self.dim, "target")]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        prediction, target = inputs
        if target.ndim < prediction.ndim:
            target = jax.nn.one_hot(target, prediction.shape[-1], dtype=prediction.dtype)
        return super().apply(params, [prediction, target], context)

    def terms(self, prediction: Array, target: Array) -> Array:
        return jnp.square(prediction - target)


@register("Penalty")
@dataclass(frozen=True)
class Penalty(Layer):
    """`scale` times the mean square of `[..., dim]`: minimised, but left out of reported losses."""

    scale: float
    finite: ClassVar[bool] = True

    def output_ports(self) -> Sequence[Port]:
        return [Port("penalty", 1)]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return self.scale * jnp.square(inputs[0]).mean(axis=-1, keepdims=True)
