"""Attention over the frames of another time axis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from nerv_jax.errors import WiringError, check_choice
from nerv_jax.layers.base import Context, Layer, Param, Params, Port
from nerv_jax.layers.initialisers import uniform
from nerv_jax.layers.registry import register


@register("Attention")
@dataclass(frozen=True)
class Attention(Layer):
    """The mean of `values[frames, batch, dim_values]`, weighted by how well `keys` fit a query.

    `query` is `[(time,) batch, dim]`: per frame of any axis, also inside a cycle, or per sequence.
    `keys[frames, batch, dim]` and `values` lie on one axis and are read whole. The score of a
    frame is `tanh(key + query) @ weight[dim]` ("additive") or `key @ query / √dim` ("dot").
    Project keys and queries with `Affine` layers, so that the keys' product is made only once.

    The outputs are `context[..., dim_values]` and `weights[..., frames]`, the softmax of the
    scores. Padding has weight zero, and a sequence without frames gives zeros.
    """

    dim: int
    dim_values: int
    score: str = "additive"
    finite: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_choice("attention score", self.score, ("additive", "dot"))
        super().__post_init__()

    def input_ports(self) -> Sequence[Port]:
        return [
            Port("query", self.dim),
            Port("keys", self.dim, "whole"),
            Port("values", self.dim_values, "whole"),
        ]

    def output_ports(self) -> Sequence[Port]:
        return [Port("context", self.dim_values), Port("weights")]

    def param_specs(self) -> Mapping[str, Param]:
        if self.score == "dot":
            return {}
        return {"weight": Param((self.dim,), uniform(self.dim**-0.5))}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> list[Array]:
        query, (keys, valid), (values, values_valid) = inputs
        if valid.shape != values_valid.shape:
            raise WiringError(
                f"its keys have {len(valid)} frames and its values {len(values_valid)}. Take both "
                "from one time axis."
            )
        leading = tuple(range(query.ndim - 2))
        if self.score == "dot":
            scores = jnp.einsum("...bd,sbd->...bs", query, keys) * self.dim**-0.5
        else:
            hidden = jnp.tanh(query[..., None, :, :] + jnp.expand_dims(keys, leading))
            scores = (hidden @ params["weight"]).swapaxes(-1, -2)
        real = jnp.expand_dims(valid.T, leading)
        weights = jax.nn.softmax(jnp.where(real, scores, jnp.finfo(scores.dtype).min)) * real
        # As a step of its own, the transposition is hoisted out of a cycle.
        return [jnp.einsum("...bs,bsd->...bd", weights, values.swapaxes(0, 1)), weights]
