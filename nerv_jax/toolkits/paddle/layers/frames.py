"""Paddle v1's layers that act on each row, where ours have no equal."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from nerv_jax.errors import check_choice
from nerv_jax.layers.base import Context, DimWide, Layer, Outputs, Param, Params, Port, numbered
from nerv_jax.layers.dropout import check_rate
from nerv_jax.layers.initialisers import between
from nerv_jax.layers.registry import register
from nerv_jax.ops.lookup import take_rows
from nerv_jax.toolkits.paddle import years

Function = Callable[[Array], Array]


def _sloped_by_output(value: Function, slope: Callable[[Array, Array], Array]) -> Function:
    """`value`, with the tangent `slope(output, input tangent)`, which no clip can zero."""
    function = jax.custom_jvp(value)
    function.defjvps(lambda tangent, output, _: slope(output, tangent))
    return function


ACTIVATIONS: dict[str, Function] = {
    "": lambda x: x,
    "linear": lambda x: x,
    "sigmoid": _sloped_by_output(
        lambda x: jax.nn.sigmoid(jnp.clip(x, -40, 13)), lambda y, dx: y * (1 - y) * dx
    ),
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "softmax": _sloped_by_output(
        lambda x: jax.nn.softmax(jnp.maximum(x - x.max(axis=-1, keepdims=True), -64)),
        lambda y, dx: y * (dx - (y * dx).sum(axis=-1, keepdims=True)),
    ),
    "stanh": lambda x: 1.7159 * jnp.tanh(2 / 3 * x),
    "brelu": lambda x: jnp.where(x >= 24, 24, jax.nn.relu(x)),
    "softrelu": _sloped_by_output(
        lambda x: jax.nn.softplus(jnp.clip(x, -40, 40)), lambda y, dx: -jnp.expm1(-y) * dx
    ),
    "softsign": jax.nn.soft_sign,
    "abs": lambda x: x * jnp.sign(x),  # whose slope at zero is zero
    "square": jnp.square,
    "sqrt": jnp.sqrt,
    "log": jnp.log,
    "exponential": jnp.exp,
    "reciprocal": jnp.reciprocal,
}
_SINGULAR = ("sqrt", "log", "exponential", "reciprocal")


@register("PaddleParameters")
@dataclass(frozen=True)
class PaddleParameters(Layer):
    """Computes nothing. As a network's first layer, it says how each parameter starts.

    An entry is `(id, shape, mean, spread, is_uniform, trainable)`. That of a sparse parameter ends
    in the number of its values. `guess` is a default that the model's script left open.
    """

    entries: Sequence[Any]
    guess: str = field(default="", compare=False, metadata={"later": True})

    def check_params(self, params: Params, ids: Mapping[str, str]) -> None:
        if self.guess:
            shapes = {ids[id]: shape for id, shape, *_ in self.entries}
            years.refuse_guess(self.guess, params, shapes)

    def input_ports(self) -> Sequence[Port]:
        return []

    def output_ports(self) -> Sequence[Port]:
        return []

    def param_specs(self) -> Mapping[str, Param]:
        return {
            id: Param(
                tuple(shape),
                functools.partial(_draw, mean, spread, uniform, *count or [None]),
                trainable,
                may_be_flat=True,
            )
            for id, shape, mean, spread, uniform, trainable, *count in self.entries
        }

    def param_ids(self, name: str) -> dict[str, str]:
        return {entry[0]: entry[0] for entry in self.entries}


def _draw(
    mean: float, spread: float, uniform: bool, count: int | None, key: Array, shape: tuple[int, ...]
) -> Array:
    if uniform:
        values = between(key, shape, mean - spread, mean + spread)
    else:
        values = mean + spread * jax.random.normal(key, shape, jnp.float32)
    if count is None:
        return values
    ranks = jax.random.permutation(jax.random.fold_in(key, 1), values.size)
    return jnp.where(ranks.reshape(shape) < count, values, 0)


@register("PaddleSparse")
@dataclass(frozen=True)
class PaddleSparse(Layer):
    """`layer`, whose parameters in `slots` have no gradient where they are zero."""

    layer: Layer
    slots: Sequence[str]

    @property
    def finite(self) -> bool:  # type: ignore[override]
        return self.layer.finite

    def input_ports(self) -> Sequence[Port]:
        return self.layer.input_ports()

    def output_ports(self) -> Sequence[Port]:
        return self.layer.output_ports()

    def param_specs(self) -> Mapping[str, Param]:
        return self.layer.param_specs()

    def param_ids(self, name: str) -> dict[str, str]:
        return self.layer.param_ids(name)

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Outputs:
        masked = {slot: jnp.where(params[slot] == 0, 0, params[slot]) for slot in self.slots}
        return self.layer.apply({**params, **masked}, inputs, context)


@register("PaddleActivation")
@dataclass(frozen=True)
class PaddleActivation(Layer):
    """The activation that Paddle calls `function`, clips included, on `[..., dim]`."""

    function: str

    @property
    def finite(self) -> bool:  # type: ignore[override]
        return self.function not in _SINGULAR

    def input_ports(self) -> Sequence[Port]:
        check_choice("activation", self.function, ACTIVATIONS)
        return [Port("input")]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return ACTIVATIONS[self.function](inputs[0])


@register("PaddleDropout")
@dataclass(frozen=True)
class PaddleDropout(Layer):
    """`x * mask` in training, and `x * (1 - rate)` otherwise."""

    rate: float
    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        check_rate("drop_rate", self.rate)
        return [Port("input")]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        if context.key is None:
            return inputs[0] * (1 - self.rate)
        return inputs[0] * jax.random.bernoulli(context.key, 1 - self.rate, inputs[0].shape)


@register("PaddleTable")
@dataclass(frozen=True)
class PaddleTable(DimWide):
    """Row `id` of `weight[vocab_size, dim]`. Id -1 gives zeros."""

    vocab_size: int
    dim: int
    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        return [Port("ids", self.vocab_size, "ids", least_id=-1)]

    def param_specs(self) -> Mapping[str, Param]:
        return {"weight": Param((self.vocab_size, self.dim))}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return jnp.where(inputs[0][..., None] == -1, 0, take_rows(params["weight"], inputs[0]))


@register("PaddleColumns")
@dataclass(frozen=True)
class PaddleColumns(DimWide):
    """The column `ranges`, each `(start, end)`, of `[..., dim]`, joined."""

    dim: int
    ranges: Sequence[Sequence[int]]
    finite: ClassVar[bool] = True

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", sum(len(range(self.dim)[a:b]) for a, b in self.ranges))]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return jnp.concatenate([inputs[0][..., a:b] for a, b in self.ranges], axis=-1)


@register("PaddleGain")
@dataclass(frozen=True)
class PaddleGain(Layer):
    """`[..., dim]` times the one learned number `gain`."""

    finite: ClassVar[bool] = True

    def param_specs(self) -> Mapping[str, Param]:
        return {"gain": Param((1,))}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return inputs[0] * params["gain"][0]


@register("PaddleLine")
@dataclass(frozen=True)
class PaddleLine(Layer):
    """`slope * x + intercept` on `[..., dim]`."""

    slope: float
    intercept: float
    finite: ClassVar[bool] = True

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return self.slope * inputs[0] + self.intercept


@register("PaddleScaling")
@dataclass(frozen=True)
class PaddleScaling(Layer):
    """`weight[..., 1] * x[..., dim]`."""

    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        return [Port("weight", 1), Port("input")]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return inputs[0] * inputs[1]


@dataclass(frozen=True)
class _ToOneColumn(Layer):
    dim: int
    count: ClassVar[int] = 2

    def input_ports(self) -> Sequence[Port]:
        return numbered("input", [self.dim] * self.count)

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", 1)]


@register("PaddleCosine")
@dataclass(frozen=True)
class PaddleCosine(_ToOneColumn):
    """`scale` times the cosine of two rows `[..., dim]`, as `[..., 1]`; 0 for a row of zeros."""

    scale: float = 1.0
    finite: ClassVar[bool] = True

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        squares = [jnp.square(x).sum(axis=-1, keepdims=True) for x in inputs]
        a, b = (x / jnp.sqrt(jnp.where(s == 0, 1, s)) for x, s in zip(inputs, squares, strict=True))
        return self.scale * (a * b).sum(axis=-1, keepdims=True)


@register("PaddleMaxId")
class PaddleMaxId(_ToOneColumn):
    """The index of the largest of `[..., dim]`, as integers `[..., 1]`."""

    count = 1
    finite = True

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return inputs[0].argmax(axis=-1, keepdims=True)


@register("PaddleDiffers")
class PaddleDiffers(_ToOneColumn):
    """1 where two rows `[..., dim]` differ, and else 0, as `[..., 1]`."""

    finite = True

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return (inputs[0] != inputs[1]).any(axis=-1, keepdims=True).astype(float)
