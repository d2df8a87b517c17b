"""Paddle v1's cost layers, and its linear-chain CRF."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from nerv_jax.errors import check_choice
from nerv_jax.kernels.borders import Borders, select
from nerv_jax.kernels.recurrence import recur
from nerv_jax.layers.base import Context, Param, Params, Port
from nerv_jax.layers.losses import Loss
from nerv_jax.layers.registry import register
from nerv_jax.toolkits.paddle.layers.frames import ACTIVATIONS
from nerv_jax.toolkits.paddle.layers.sequences import WholeSequenceLayer, ranks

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
        own = -jnp.log(jnp.take_along_axis(p, y[..., None], axis=-1, wrap_negative_indices=False))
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
        first, last, moves = params["weight"][:1], params["weight"][1:2], params["weight"][2:]

        def step(state: Any, frame: Any) -> tuple[Any, None]:
            (paths, own, tag_before), (x, tag, is_first) = state, frame
            entering = jax.nn.logsumexp(paths[:, :, None] + moves[None], axis=1)
            own_entering = select(is_first, first, (tag_before[:, :, None] * moves[None]).sum(1))
            own += ((own_entering + x) * tag).sum(axis=-1)
            return (select(is_first, first, entering) + x, own, tag), None

        marked = jax.nn.one_hot(tags, self.classes)
        marked /= marked.sum(axis=-1, keepdims=True)  # NaN for a tag out of range
        zeros = (jnp.zeros_like(scores[0]), jnp.zeros(valid.shape[1]), jnp.zeros_like(scores[0]))
        borders = Borders.unbroken(*valid.shape)._replace(valid=valid)
        frames = (scores, marked, ranks(valid) == 0)
        (paths, own, tag), _ = recur(step, zeros, zeros, frames, borders, context.tuning)
        value = jax.nn.logsumexp(paths + last, axis=-1) - own - (last * tag).sum(axis=-1)
        value = jnp.where(valid.any(axis=0), value, 0)[:, None]
        return _with_scaled_gradient(self.coeff, value * inputs[2] if self.weighted else value)


@register("PaddleViterbi")
@dataclass(frozen=True)
class PaddleViterbi(WholeSequenceLayer):
    """The best tags under `PaddleCRF`, as integers `[time, batch, 1]`."""

    classes: int

    def input_ports(self) -> Sequence[Port]:
        return [Port("scores", self.classes)]

    def output_ports(self) -> Sequence[Port]:
        return [Port("ids", 1)]

    def param_specs(self) -> Mapping[str, Param]:
        return _transitions(self.classes)

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        weight, scores = lax.stop_gradient((params["weight"], inputs[0]))
        borders, tuning = context.frames, dataclasses.replace(context.tuning, reference=True)

        def forward(best: Array, frame: Any) -> tuple[Array, Any]:
            x, is_first = frame
            ways = best[:, :, None] + weight[None, 2:]
            best = select(is_first, weight[:1], ways.max(axis=1)) + x
            return best, (ways.argmax(axis=1), (best + weight[1:2]).argmax(axis=1))

        def backward(tag: Array, frame: Any) -> tuple[Array, Array]:
            came_from, best_last, is_last = frame
            tag = jnp.where(is_last, best_last, tag)[:, None]
            return jnp.take_along_axis(came_from, tag, axis=1)[:, 0], tag

        zeros, no_tag = jnp.zeros_like(scores[0]), jnp.zeros(scores.shape[1], jnp.int32)
        _, ways = recur(forward, zeros, zeros, (scores, borders.start), borders, tuning)
        is_last = borders.end | (ranks(borders.valid) == borders.valid.sum(axis=0)[None] - 1)
        return recur(backward, no_tag, no_tag, (*ways, is_last), borders, tuning, reverse=True)[1]
