"""Kaldi nnet1's components that act on each frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax.errors import UsageError, check_choice, check_count
from nerv_jax.layers.base import Context, Param, Params
from nerv_jax.layers.initialisers import constant
from nerv_jax.layers.registry import register
from nerv_jax.ops.cells import row
from nerv_jax.toolkits.speech.layers.tnet import Component, check_equal, quotient

_FLOOR = 1e-20


@register("HiddenSoftmax")
@dataclass(frozen=True)
class HiddenSoftmax(Component):
    """A softmax that is not the output layer, so that `no_softmax` leaves it in place."""

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return jax.nn.softmax(inputs[0])


@register("ParametricReLU")
@dataclass(frozen=True)
class ParametricReLU(Component):
    """`alpha[dim] * x` where `x ≥ 0`, and `beta[dim] * x` elsewhere."""

    def param_specs(self) -> Mapping[str, Param]:
        return {"alpha": Param((self.dim_in,), constant(1.0)), "beta": Param((self.dim_in,))}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        x = inputs[0]
        return x * jnp.where(x >= 0, row(params["alpha"], x), row(params["beta"], x))


@register("LengthNorm")
@dataclass(frozen=True)
class LengthNorm(Component):
    """`x / ‖x‖₂` for each frame, without an epsilon."""

    finite: ClassVar[bool] = False

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        return inputs[0] / jnp.linalg.norm(inputs[0], axis=-1, keepdims=True)


@register("KlHmm")
@dataclass(frozen=True)
class KlHmm(Component):
    """`-KL(x ‖ q)` for each column `q` of `counts[dim_in, dim_out]`, scaled to sum to 1."""

    def check(self) -> None:
        """Any two widths fit."""

    def param_specs(self) -> Mapping[str, Param]:
        return {"counts": Param((self.dim_in, self.dim_out), constant(1.0), trainable=False)}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        x, counts = inputs[0], params["counts"]
        states = counts / jnp.maximum(counts.sum(axis=0, keepdims=True), _FLOOR)
        own = (x * jnp.log(jnp.maximum(x, _FLOOR))).sum(axis=-1, keepdims=True)
        return x @ jnp.log(jnp.maximum(states, _FLOOR)) - own


def _window_count(total: int, size: int, step: int, kind: str) -> int:
    check_count(f"the size of a {kind}", size)
    return 1 + quotient(f"what is left after the first {kind}", total - size, "the step", step)


def _windows(total: int, size: int, step: int) -> np.ndarray:
    """Indices `[windows, size]`."""
    return np.arange(0, total - size + 1, step)[:, None] + np.arange(size)


@register("BandConvolution")
@dataclass(frozen=True)
class BandConvolution(Component):
    """A convolution along the `bands` of spliced frames, with patches of `size` every `step`.

    `weight` is `[frames size, filters]`, `bias` is `[filters]`, and the output is patch by patch.
    """

    size: int
    step: int
    bands: int

    def check(self) -> None:
        self.param_specs()

    def param_specs(self) -> Mapping[str, Param]:
        frames = quotient("the input width", self.dim_in, "the patch stride", self.bands)
        patches = _window_count(self.bands, self.size, self.step, "patch")
        filters = quotient("the output width", self.dim_out, "the number of patches", patches)
        return {"weight": Param((frames * self.size, filters)), "bias": Param((filters,))}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        x, starts = inputs[0], np.arange(0, self.dim_in, self.bands)
        columns = _windows(self.bands, self.size, self.step)[:, None] + starts[:, None]
        y = x[..., columns.reshape(len(columns), -1)] @ params["weight"]
        return (y + row(params["bias"], y)).reshape(*x.shape[:-1], -1)


@register("BandPooling")
@dataclass(frozen=True)
class BandPooling(Component):
    """The "max" or "mean" over `size` patches of `filters` values each, every `step` patches."""

    size: int
    step: int
    filters: int
    mode: str = "max"

    def check(self) -> None:
        check_choice("pooling mode", self.mode, ("max", "mean"))
        patches = quotient("the input width", self.dim_in, "the pool stride", self.filters)
        pools = _window_count(patches, self.size, self.step, "pool")
        check_equal("the output width", self.dim_out, "that of the pools", pools * self.filters)

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        lead = inputs[0].shape[:-1]
        patches = inputs[0].reshape(*lead, -1, self.filters)
        pools = patches[..., _windows(patches.shape[-2], self.size, self.step), :]
        return (pools.max(axis=-2) if self.mode == "max" else pools.mean(axis=-2)).reshape(
            *lead, -1
        )


@register("FramePooling")
@dataclass(frozen=True)
class FramePooling(Component):
    """Sums of spliced frames of `bands` values: pool k has `weight<k>[sizes[k]]` from `starts[k]`.

    `normalize` is only kept for writing it back.
    """

    bands: int
    starts: Sequence[int]
    sizes: Sequence[int]
    normalize: bool = False

    def check(self) -> None:
        frames = quotient("the input width", self.dim_in, "the feature width", self.bands)
        width = len(self.starts) * self.bands
        check_equal("the output width", self.dim_out, "that of the pools", width)
        for start, size in zip(self.starts, self.sizes, strict=True):
            if not 0 <= start < start + size <= frames:
                raise UsageError(
                    f"a pool of {size} frames at offset {start} is outside the {frames} frames."
                )

    def param_specs(self) -> Mapping[str, Param]:
        sizes = enumerate(self.sizes, start=1)
        return {f"weight{k}": Param((size,), constant(1 / size)) for k, size in sizes}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        frames = inputs[0].reshape(*inputs[0].shape[:-1], -1, self.bands)
        pools = [
            jnp.einsum("i,...id->...d", params[f"weight{k}"], frames[..., start : start + size, :])
            for k, (start, size) in enumerate(zip(self.starts, self.sizes, strict=True), start=1)
        ]
        return jnp.concatenate(pools, axis=-1)
