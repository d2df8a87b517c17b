"""Layers without parameters that keep the width of `[..., dim]`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from nerv_jax.layers.base import Context, DimWide, Layer, Params
from nerv_jax.layers.registry import register
from nerv_jax.ops.recurrence import clip_errors

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "silu": jax.nn.silu,
    "softmax": jax.nn.softmax,
    "logsoftmax": jax.nn.log_softmax,
}


@dataclass(frozen=True)
class _Activation(DimWide):
    dim: int | None = None  # the network works it out if it is left open
    finite: ClassVar[bool] = True
    _function: ClassVar[str]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return ACTIVATIONS[self._function](inputs[0])


@register("Identity")
class Identity(_Activation):
    """`x[..., dim]` unchanged."""

    _function = "identity"


@register("Sigmoid")
class Sigmoid(_Activation):
    """`1 / (1 + exp(-x))` on `[..., dim]`."""

    _function = "sigmoid"


@register("Tanh")
class Tanh(_Activation):
    """`tanh(x)` on `[..., dim]`."""

    _function = "tanh"


@register("ReLU")
class ReLU(_Activation):
    """`max(x, 0)` on `[..., dim]`."""

    _function = "relu"


@register("GELU")
class GELU(_Activation):
    """`x * Φ(x)` on `[..., dim]`, exact."""

    _function = "gelu"


@register("SiLU")
class SiLU(_Activation):
    """`x * σ(x)` on `[..., dim]`, also called swish."""

    _function = "silu"


@register("Softmax")
class Softmax(_Activation):
    """Probabilities over the last axis of `[..., dim]`."""

    _function = "softmax"


@register("LogSoftmax")
class LogSoftmax(_Activation):
    """Log-probabilities over the last axis of `[..., dim]`."""

    _function = "logsoftmax"


@register("ClipErrors")
@dataclass(frozen=True)
class ClipErrors(Layer):
    """`x[..., dim]` unchanged; each element of the error that flows back is kept in ±`limit`."""

    limit: float
    finite: ClassVar[bool] = True

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return clip_errors(inputs[0], self.limit)
