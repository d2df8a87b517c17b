"""Paddle v1's layers that look across the frames of a sequence.

Subsequences and strided windows lie on a time axis of their own, with one frame each. Their
*spans* `[windows, batch, 2]` say at which real frame of the sequence each starts and ends.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.errors import check_choice
from nerv_jax.layers.base import Context, DimWide, Layer, Param, Params, Port, SequenceLayer, Whole
from nerv_jax.layers.registry import register
from nerv_jax.layers.splice import WindowLayer
from nerv_jax.ops.borders import select, zero_padding


@dataclass(frozen=True)
class WholeSequenceLayer(SequenceLayer):
    """A layer without state that needs its sequences whole."""

    finite: ClassVar[bool] = True

    @property
    def reads_future(self) -> bool:
        return True

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Any, None]:
        return self.apply(params, inputs, context), None


def ranks(valid: Array) -> Array:
    """Each frame's place among the real frames of its slot, from 0."""
    return jnp.cumsum(valid, axis=0, dtype=jnp.int32) - 1


def _window_of(valid: Array, spans: Whole) -> Array:
    """`[time, batch]`: the window of each real frame; for padding, one past the last."""
    ends = lax.cummax(zero_padding(spans.valid, spans.values[..., 1]))
    if jax.export.is_symbolic_dim(ends.shape[0]):  # a bisection must know its length
        return ((ends[:, None] <= ranks(valid)[None]) | ~valid[None]).sum(axis=0)
    search = jax.vmap(lambda a, b: jnp.searchsorted(a, b, side="right"), in_axes=1, out_axes=1)
    return jnp.where(valid, search(ends, ranks(valid).astype(ends.dtype)), ends.shape[0])


def _by_window(reduce: Any, values: Array, window: Array, count: int) -> Array:
    return jax.vmap(lambda x, ids: reduce(x, ids, count), in_axes=1, out_axes=1)(values, window)


def _at(values: Array, steps: Array) -> Array:
    steps = steps if steps.ndim == values.ndim else steps[..., None]
    return jnp.take_along_axis(values, steps, axis=0, mode="fill", fill_value=0)


def spoiled(spans: Array) -> Array:
    """`[1, batch, 1]`: zero, or NaN for a sequence whose spans do not fit it."""
    return 0 * spans.sum(axis=(0, 2), keepdims=True)


@register("PaddleContext")
@dataclass(frozen=True)
class PaddleContext(DimWide, WindowLayer):
    """Frames `t + start`, ... `length` of them, joined. Outside a sequence: zeros or `padding`."""

    dim: int
    start: int
    length: int
    learned_padding: bool = False

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.dim * self.length)]

    def param_specs(self) -> Mapping[str, Param]:
        rows = max(0, -self.start) + max(0, self.start + self.length - 1)
        return {"padding": Param((rows, self.dim))} if self.learned_padding else {}

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(range(self.start, self.start + self.length))

    def join(self, params: Params, frames: Array, beyond: Array) -> Array:
        padding: Any = 0
        if self.learned_padding:
            rows = max(0, -self.start) + beyond - (beyond > 0)
            padding = jnp.take(params["padding"], rows, axis=0, mode="clip")
        return jnp.where(beyond[..., None] == 0, frames, padding).reshape(*frames.shape[:2], -1)


@register("PaddleSpans")
@dataclass(frozen=True)
class PaddleSpans(WholeSequenceLayer):
    """Spans from the `lengths` of subsequences; NaN if they do not add up to the sequence.

    With a `stride`, only the number of lengths is read, and the short window is the last one
    unless `short_first`.
    """

    stride: int = 0
    short_first: bool = False

    def input_ports(self) -> Sequence[Port]:
        return [Port("lengths", 1), Port("frames", None, "whole")]

    def output_ports(self) -> Sequence[Port]:
        return [Port("spans", 2)]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        valid, total = context.frames.valid, inputs[1].valid.sum(axis=0)[None]
        if self.stride:
            ends = (ranks(valid) + 1) * self.stride - self.short_first * (-total % self.stride)
            spans = jnp.clip(jnp.stack([ends - self.stride, ends], axis=-1), 0, total[..., None])
            fits = valid.sum(axis=0) == -(-total[0] // self.stride)
        else:
            lengths = zero_padding(valid, inputs[0][..., 0])
            ends = jnp.cumsum(lengths, axis=0)
            spans = jnp.stack([ends - lengths, ends], axis=-1)
            fits = (ends[-1] == total[0]) & (lengths >= 0).all(axis=0)
        return jnp.where(fits[None, :, None], spans.astype(float), jnp.nan)


@register("PaddleRootPool")
@dataclass(frozen=True)
class PaddleRootPool(Layer):
    """`[time, batch, dim]` to `[batch, dim]`: the sum, divided by the root of the length."""

    finite: ClassVar[bool] = True

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", None, "whole")]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        values, valid = inputs[0]
        count = jnp.maximum(valid.sum(axis=0), 1).astype(values.dtype)
        return zero_padding(valid, values).sum(axis=0) / jnp.sqrt(count)[:, None]


@register("PaddleWindowPool")
@dataclass(frozen=True)
class PaddleWindowPool(WholeSequenceLayer):
    """One frame for each span: its "last", "first", "max", "sum", "mean" or "root" mean."""

    mode: str

    def input_ports(self) -> Sequence[Port]:
        check_choice("pooling mode", self.mode, ("last", "first", "max", "sum", "mean", "root"))
        return [Port("input", None, "whole"), Port("spans", 2)]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        (values, valid), spans = inputs
        window, count = _window_of(valid, Whole(spans, context.frames.valid)), spans.shape[0]
        if self.mode in ("sum", "mean", "root"):
            power = {"sum": 0, "root": 0.5, "mean": 1}[self.mode]
            lengths = jnp.maximum(spans[..., 1:] - spans[..., :1], 1)
            pooled = _by_window(jax.ops.segment_sum, values, window, count) / lengths**power
            return pooled + spoiled(spans)
        steps = jnp.broadcast_to(jnp.arange(values.shape[0])[:, None, None], values.shape)
        if self.mode == "max":  # the first of tied steps gets the gradient
            top = _by_window(jax.ops.segment_max, lax.stop_gradient(values), window, count)
            steps = jnp.where(values < _at(top, window), values.shape[0], steps)
        pick = jax.ops.segment_max if self.mode == "last" else jax.ops.segment_min
        return _at(values, _by_window(pick, steps, window, count)) + spoiled(spans)


@register("PaddleWindowExpand")
@dataclass(frozen=True)
class PaddleWindowExpand(DimWide, WholeSequenceLayer):
    """Row `k` of `rows[windows, batch, dim]` at every frame of `like` that lies in span `k`."""

    dim: int

    def input_ports(self) -> Sequence[Port]:
        return [Port("rows", self.dim, "whole"), Port("like"), Port("spans", 2, "whole")]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        rows, _, spans = inputs
        return _at(rows.values, _window_of(context.frames.valid, spans)) + spoiled(spans.values)


@register("PaddleSequenceSoftmax")
@dataclass(frozen=True)
class PaddleSequenceSoftmax(WholeSequenceLayer):
    """The softmax of `[time, batch, 1]` over each sequence or, if `nested`, over each span."""

    nested: bool = False

    @property
    def pools(self) -> bool:
        return True

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", 1)] + [Port("spans", 2, "whole")] * self.nested

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", 1)]

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        scores, valid = inputs[0], context.frames.valid
        if not self.nested:
            return jax.nn.softmax(select(valid, scores, jnp.finfo(scores.dtype).min), axis=0)
        window, count = _window_of(valid, inputs[1]), inputs[1].valid.shape[0]
        top = _by_window(jax.ops.segment_max, lax.stop_gradient(scores), window, count)
        weights = jnp.exp(zero_padding(valid, scores - _at(top, window)))
        totals = _at(_by_window(jax.ops.segment_sum, weights, window, count), window)
        return weights / select(valid, totals, 1.0) + spoiled(inputs[1].values)


@register("PaddleBatchNorm")
@dataclass(frozen=True)
class PaddleBatchNorm(DimWide, WholeSequenceLayer):
    """`[time, batch, dim]` with mean 0 and variance 1 over all the real frames of the batch."""

    dim: int
    epsilon: float = 1e-5

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        valid = context.frames.valid

        def mean(x: Array) -> Array:
            return zero_padding(valid, x).sum((0, 1), keepdims=True) / jnp.maximum(valid.sum(), 1)

        centred = zero_padding(valid, inputs[0] - mean(inputs[0]))
        return centred * lax.rsqrt(mean(centred**2) + self.epsilon)
