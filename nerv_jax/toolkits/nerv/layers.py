"""The layers of NERV that differ from our own. `nerv_network` builds them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from nerv_jax.layers.base import Context, DimWide, Param, Params, Port
from nerv_jax.layers.linear import Bias, Scale
from nerv_jax.layers.losses import Loss, SquaredError
from nerv_jax.layers.registry import register
from nerv_jax.ops.cells import row
from nerv_jax.ops.recurrence import clip_errors

_LOG_FLOOR = math.log(1.1754944e-38)


@register("NervSoftmaxCE")
@dataclass(frozen=True)
class NervSoftmaxCE(Loss):
    """The log-likelihood `[..., 1]` of ids or dense targets under `logits[..., classes]`.

    This is the negative of a loss. Probabilities are floored at the smallest normal float32.
    The gradient is `target - softmax(logits)` whatever the floor and the sum of the target.
    """

    classes: int
    sign: ClassVar[float] = -1.0
    excludes_other_outputs: ClassVar[bool] = True
    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        return [Port("logits", self.classes), Port("target", self.classes, "target")]

    def output_ports(self) -> Sequence[Port]:
        return [Port("log_likelihood", 1)]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        logits, target = inputs[0], jax.lax.stop_gradient(inputs[1])
        normaliser = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        if target.ndim < logits.ndim:
            chosen = jnp.take_along_axis(logits, target[..., None], axis=-1)
            value = jnp.maximum(chosen - normaliser, _LOG_FLOOR)
        else:
            chosen = (target * logits).sum(axis=-1, keepdims=True)
            floored = jnp.maximum(logits - normaliser, _LOG_FLOOR)
            value = (target * floored).sum(axis=-1, keepdims=True)
        slope = chosen - normaliser
        return jax.lax.stop_gradient(value) + (slope - jax.lax.stop_gradient(slope))


@register("NervMSE")
class NervMSE(SquaredError):
    """`SquaredError` that sends no error back to the target."""

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return super().apply(params, [inputs[0], jax.lax.stop_gradient(inputs[1])], context)


@register("NervBias")
class NervBias(Bias):
    """`Bias` whose parameter gets no gradient, so that no training loop moves it."""

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return super().apply(jax.lax.stop_gradient(params), inputs, context)


@register("NervWindow")
class NervWindow(Scale):
    """`Scale` whose parameter gets no gradient, so that no training loop moves it."""

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return super().apply(jax.lax.stop_gradient(params), inputs, context)


@register("NervAffineRecurrent")
@dataclass(frozen=True)
class NervAffineRecurrent(DimWide):
    """`x + h @ weight[dim, dim] + bias[dim]`; the error sent back to `h` is kept in ±`clip`."""

    dim: int
    clip: float | None = None
    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", self.dim), Port("state", self.dim)]

    def param_specs(self) -> Mapping[str, Param]:
        return {"weight": Param((self.dim, self.dim)), "bias": Param((self.dim,))}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        x, h = inputs
        return x + row(params["bias"], x) + clip_errors(h, self.clip) @ params["weight"]
