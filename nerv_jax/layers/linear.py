"""Layers with weights that act on each frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.errors import check_amount
from nerv_jax.layers.base import Context, DimWide, Layer, Param, Params, Port, as_widths, numbered
from nerv_jax.layers.dropout import check_rate, drop
from nerv_jax.layers.initialisers import constant, uniform
from nerv_jax.layers.registry import register
from nerv_jax.ops.cells import row
from nerv_jax.ops.lookup import take_rows


@register("Embedding")
@dataclass(frozen=True)
class Embedding(DimWide):
    """Row `id` of `weight[vocab_size, dim]` for ids `[time, batch]` (NERV's `select_linear`).

    In training, `dropout` removes whole words for a chunk.
    """

    vocab_size: int
    dim: int
    dropout: float = 0.0
    finite: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rate("dropout", self.dropout)

    def input_ports(self) -> Sequence[Port]:
        return [Port("ids", self.vocab_size, "ids")]

    def param_specs(self) -> Mapping[str, Param]:
        return {"weight": Param((self.vocab_size, self.dim), uniform(0.1))}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        rows = take_rows(params["weight"], inputs[0])
        if not self.dropout:
            return rows
        kept = drop(jnp.ones((self.vocab_size, 1), rows.dtype), self.dropout, context.chunk_key)
        return rows * take_rows(kept, inputs[0])


@register("Affine")
@dataclass(frozen=True)
class Affine(Layer):
    """`x @ weight[dim_in, dim_out] + bias[dim_out]`.

    Several input widths give as many ports, summed through `weight1`, `weight2`, ...
    With `transposed` a weight is stored `[dim_out, dim_in]`, as a tied embedding is.
    """

    dim_in: int | Sequence[int]
    dim_out: int
    bias: bool = True
    transposed: bool = False
    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        return numbered("input", as_widths(self.dim_in))

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.dim_out)]

    def param_specs(self) -> Mapping[str, Param]:
        widths = as_widths(self.dim_in)
        draw = uniform(sum(widths) ** -0.5)
        specs = {
            slot: Param((self.dim_out, width) if self.transposed else (width, self.dim_out), draw)
            for slot, width in zip(self._weight_slots(), widths, strict=True)
        }
        return specs | ({"bias": Param((self.dim_out,))} if self.bias else {})

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        subscripts = "...i,oi->...o" if self.transposed else "...i,io->...o"
        first, *rest = (
            jnp.einsum(subscripts, x, params[slot])
            for x, slot in zip(inputs, self._weight_slots(), strict=True)
        )
        total = sum(rest, first)
        return total + row(params["bias"], total) if self.bias else total

    def _weight_slots(self) -> list[str]:
        return [port.name for port in numbered("weight", as_widths(self.dim_in))]


@dataclass(frozen=True)
class _Sized(DimWide):
    dim: int
    finite: ClassVar[bool] = True


@register("Bias")
@dataclass(frozen=True)
class Bias(_Sized):
    """`x + bias[dim]`."""

    trainable: bool = True

    def param_specs(self) -> Mapping[str, Param]:
        return {"bias": Param((self.dim,), trainable=self.trainable)}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return inputs[0] + row(params["bias"], inputs[0])


@register("Scale")
@dataclass(frozen=True)
class Scale(_Sized):
    """`x * scale[dim]` (the window of NERV and TNet)."""

    trainable: bool = True

    def param_specs(self) -> Mapping[str, Param]:
        return {"scale": Param((self.dim,), constant(1.0), self.trainable)}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return inputs[0] * row(params["scale"], inputs[0])


@register("LayerNorm")
@dataclass(frozen=True)
class LayerNorm(_Sized):
    """`(x - mean) / sqrt(variance + epsilon) * scale[dim] + bias[dim]` over each frame."""

    epsilon: float = 1e-5
    bias: bool = True

    def param_specs(self) -> Mapping[str, Param]:
        bias = {"bias": Param((self.dim,))} if self.bias else {}
        return {"scale": Param((self.dim,), constant(1.0))} | bias

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        centred = inputs[0] - inputs[0].mean(axis=-1, keepdims=True)
        normal = centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + self.epsilon)
        scaled = normal * row(params["scale"], normal)
        return scaled + row(params["bias"], scaled) if self.bias else scaled


@register("RMSNorm")
@dataclass(frozen=True)
class RMSNorm(_Sized):
    """`x / sqrt(mean(x²) + epsilon) * scale[dim]` over each frame."""

    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        check_amount("The epsilon of RMSNorm", self.epsilon, may_be_zero=False)
        super().__post_init__()

    def param_specs(self) -> Mapping[str, Param]:
        return {"scale": Param((self.dim,), constant(1.0))}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        x = inputs[0]
        normal = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return normal * row(params["scale"], normal)
