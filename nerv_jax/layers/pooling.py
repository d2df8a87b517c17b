"""From frames to one value a sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from nerv_jax.errors import WiringError, check_choice
from nerv_jax.layers.base import Context, Layer, Params, Port
from nerv_jax.layers.registry import register
from nerv_jax.ops.borders import select, zero_padding


@register("Pool")
@dataclass(frozen=True)
class Pool(Layer):
    """`[time, batch, dim]` to `[batch, dim]`: the "last", "first", "mean", "sum" or "max" frame.

    "ends" is for `Bidirectional`: each direction's final state, which is the first half of the last
    frame and the second half of the first. Only real frames count; an empty sequence gives zeros.

    A network refuses a frame at which a recurrence has only begun, unless the pool is `literal`.
    """

    mode: str = "mean"
    literal: bool = field(default=False, kw_only=True, compare=False, metadata={"unsaved": True})
    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        check_choice("pooling mode", self.mode, ("last", "first", "mean", "sum", "max", "ends"))
        return [Port("input", None, "whole")]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        values, valid = inputs[0]
        if self.mode == "ends":
            if values.shape[-1] % 2:
                raise WiringError(f'"ends" takes two halves, but the width is {values.shape[-1]}.')
            halves = zip(("last", "first"), jnp.split(values, 2, axis=-1), strict=True)
            ends = [Pool(mode).apply(params, [(half, valid)], context) for mode, half in halves]
            return jnp.concatenate(ends, axis=-1)
        if self.mode in ("mean", "sum"):
            total = zero_padding(valid, values).sum(axis=0)
            count = jnp.maximum(valid.sum(axis=0), 1).astype(values.dtype)
            return total / count[:, None] if self.mode == "mean" else total
        if self.mode == "max":
            steps = select(valid, values, -jnp.inf).argmax(axis=0)
        elif self.mode == "first":
            steps = valid.argmax(axis=0)[:, None]
        else:
            steps = valid.shape[0] - 1 - valid[::-1].argmax(axis=0)[:, None]
        return zero_padding(valid.any(axis=0), jnp.take_along_axis(values, steps[None], axis=0)[0])
