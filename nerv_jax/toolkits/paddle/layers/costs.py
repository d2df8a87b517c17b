"""Paddle v1's cost layers, with its CRF and CTC."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from nerv_jax.errors import check_choice
from nerv_jax.layers.base import Context, Param, Params, Port, Whole
from nerv_jax.layers.losses import Loss
from nerv_jax.layers.registry import register
from nerv_jax.layers.sequence_losses import CTC, Viterbi
from nerv_jax.ops.crf import crf_loss
from nerv_jax.toolkits.paddle.layers.frames import ACTIVATIONS

CROSS_ENTROPY = "multi-class-cross-entropy"
SELF_NORMALISED = "multi_class_cross_entropy_with_selfnorm"
COSTS = (
    *(CROSS_ENTROPY, SELF_NORMALISED, "square_error", "smooth_l1", "huber_regression"),
    *("soft_binary_class_cross_entropy", "multi_binary_label_cross_entropy"),
    *("huber_classification", "rank-cost", "sum_cost"),
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_scaled_gradient(factor: float, x: Array) -> Array:
    return x


_with_scaled_gradient.defjvp(lambda factor, x, tangent: (x[0], factor * tangent[0]))


@register("PaddleCost")
@dataclass(frozen=True)
class PaddleCost(Loss):
    """The cost that Paddle calls `cost`, `[..., 1]` from a prediction `[..., dim]` and a label.

    Attributes:
        coeff: scales the gradient, and not the value.
        constant: `delta` of the Huber regression, or `alpha` of self-normalisation.
        weighted: a port `weight[..., 1]` multiplies the value.
        from_logits: a last port brings the cross entropy, worked out from the logits.
    """

    cost: str
    dim: int
    coeff: float = 1.0
    constant: float = 0.0
    weighted: bool = False
    from_logits: bool = False
    excludes_other_outputs: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        check_choice("cost", self.cost, COSTS)
        labels = {
            CROSS_ENTROPY: [Port("target", self.dim, "ids")],
            SELF_NORMALISED: [Port("target", self.dim, "ids")],
            "multi_binary_label_cross_entropy": [Port("target", self.dim, "target")],
            "rank-cost": [Port("right", 1), Port("target", 1)],
            "sum_cost": [],
        }.get(self.cost, [Port("target", self.dim)])
        extras = [Port("weight", 1)] * self.weighted + [Port("value", 1)] * self.from_logits
        return [Port("prediction", self.dim), *labels, *extras]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        terms = inputs[-1] if self.from_logits else self._terms(*inputs)
        value = terms.sum(axis=-1, keepdims=True)
        if self.weighted:
            value *= inputs[-1 - self.from_logits]
        return _with_scaled_gradient(self.coeff, value)

    def _terms(self, p: Array, y: Any = None, *rest: Array) -> Array:
        match self.cost:
            case "sum_cost":
                return p
            case "square_error":
                return jnp.square(p - y)
            case "smooth_l1":
                return optax.huber_loss(p, y, delta=1.0)
            case "huber_regression":
                return optax.huber_loss(p, y, delta=self.constant)
            case "huber_classification":
                z = (2 * y - 1) * p
                return jnp.where(z < -1, -4 * z, jnp.square(jax.nn.relu(1 - z)))
            case "rank-cost":
                lead = p - y
                clipped = lead + lax.stop_gradient(jnp.clip(lead, -40, 40) - lead)
                return ACTIVATIONS["softrelu"](lead) - rest[0] * clipped
            case "soft_binary_class_cross_entropy":
                return -jax.scipy.special.xlogy(y, p) - jax.scipy.special.xlog1py(1 - y, -p)
            case "multi_binary_label_cross_entropy":
                is_on = (y if y.ndim == p.ndim else jax.nn.one_hot(y, self.dim)) > 0.5
                return -jnp.log(jnp.where(is_on, p, 1 - p))
        labels = jnp.where(y < 0, p.shape[-1], y)  # a stray id gives NaN, and must not wrap round
        own = -jnp.log(jnp.take_along_axis(p, labels[..., None], axis=-1))
        if self.cost == CROSS_ENTROPY:
            return own
        log_total = jnp.log(p.sum(axis=-1, keepdims=True))
        return own + log_total + self.constant * jnp.square(log_total)


def _transitions(classes: int) -> Mapping[str, Param]:
    return {"weight": Param((classes + 2, classes))}


@register("PaddleCRF")
@dataclass(frozen=True)
class PaddleCRF(Loss):
    """`-log P(tags)`, `[batch, 1]`, from scores `[time, batch, classes]` and tags `[time, batch]`.

    The rows of `weight[classes + 2, classes]` score the first tag, the last, and each transition.
    """

    classes: int
    coeff: float = 1.0
    weighted: bool = False
    finite: ClassVar[bool] = True
    excludes_other_outputs: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        ports = [Port("scores", self.classes, "whole"), Port("target", 1, "whole")]
        return ports + [Port("weight", 1)] * self.weighted

    def param_specs(self) -> Mapping[str, Param]:
        return _transitions(self.classes)

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        (scores, valid), tags = inputs[0], inputs[1].values[..., 0].astype(jnp.int32)
        tags = jnp.where(tags < 0, self.classes, tags)  # Paddle has no unknown tags
        value = crf_loss(scores, valid, tags, params["weight"], context.tuning)[:, None]
        return _with_scaled_gradient(self.coeff, value * inputs[2] if self.weighted else value)


@register("PaddleViterbi")
@dataclass(frozen=True)
class PaddleViterbi(Viterbi):
    """The best tags under `PaddleCRF`, as integers `[time, batch, 1]`."""

    def param_specs(self) -> Mapping[str, Param]:
        return _transitions(self.classes)


@register("PaddleCTC")
@dataclass(frozen=True)
class PaddleCTC(CTC):
    """`CTC`, also of `probabilities`. `per_frame` divides the gradient, only, by the length."""

    probabilities: bool = False
    per_frame: bool = False
    excludes_other_outputs: ClassVar[bool] = True

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        (scores, valid), shift = inputs[0], jnp.zeros(())
        if self.probabilities:  # they need not sum to one, and CTC would make them
            least = jnp.finfo(scores.dtype).tiny
            scores = jnp.log(jnp.maximum(jnp.where(valid[..., None], scores, 1), least))
            shift = jnp.where(valid, jax.nn.logsumexp(scores, axis=-1), 0).sum(axis=0)[:, None]
        loss = super().apply(params, [Whole(scores, valid), inputs[1]], context) - shift
        if not self.per_frame:
            return loss
        finite = jnp.where(jnp.isfinite(loss), loss, 0)
        change = (finite - lax.stop_gradient(finite)) / jnp.maximum(valid.sum(axis=0), 1)[:, None]
        return lax.stop_gradient(loss) + change
