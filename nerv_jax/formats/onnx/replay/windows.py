"""Operators that slide a window, on `[batch, channels, *places]`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.formats.onnx.replay.networks import by_channel, less_zero, quantised
from nerv_jax.formats.onnx.replay.table import along, operator

_PADDINGS = ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
Padding = list[tuple[int, int]]


class _Window(NamedTuple):
    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]

    @classmethod
    def of(cls, sizes: Sequence[int], strides: Any, dilations: Any) -> "_Window":
        return cls(sizes, strides or [1] * len(sizes), dilations or [1] * len(sizes))

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.sizes, self.dilations, strict=True)]

    def padding(self, places: Sequence[int], pads: Any, auto_pad: str) -> Padding:
        if not auto_pad.startswith("SAME"):
            return _pairs(None if auto_pad == "VALID" else pads, len(places))
        each = zip(places, self.strides, self.spans, strict=True)
        totals = [max(0, (-(-n // stride) - 1) * stride + span - n) for n, stride, span in each]
        return _halves(totals, auto_pad)


def _pairs(pads: Any, rank: int) -> Padding:
    return list(zip(pads[:rank], pads[rank:], strict=True)) if pads else [(0, 0)] * rank


def _halves(totals: Sequence[int], auto_pad: str) -> Padding:
    halves = [(total // 2, total - total // 2) for total in totals]
    return halves if auto_pad == "SAME_UPPER" else [(high, low) for low, high in halves]


@operator("Conv", auto_pad=_PADDINGS)
def _convolve(
    x: Any,
    weight: Any,
    bias: Any = None,
    /,
    *,
    auto_pad: str = "",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    window = _Window.of(weight.shape[2:], strides, dilations)
    padding = window.padding(x.shape[2:], pads, auto_pad)
    for axis, (size, stride, gap) in enumerate(zip(*window, strict=True)):
        (low, high), places = padding[axis], x.shape[2 + axis]
        if (room := places + low + high - window.spans[axis]) < 0:
            raise ValueError("its window is longer than its input")
        # On a short frame some taps only ever meet padding, and their weights need not be read.
        first = max(0, -((room // stride * stride - low) // gap))
        if first < (stop := min(size, (low + places - 1) // gap + 1)):
            weight = along(weight, 2 + axis, first, stop)
            padding[axis] = low - first * gap, high - (size - stop) * gap
    y = lax.conv_general_dilated(
        x, weight, window.strides, padding, None, window.dilations, feature_group_count=group
    )
    return y if bias is None else y + by_channel(bias, y)


@operator("ConvInteger", extends="Conv")
def _convolve_integers(
    x: Any, weight: Any, x_zero: Any = None, weight_zero: Any = None, /, **how: Any
) -> Any:
    weight = less_zero(weight, None if weight_zero is None else by_channel(weight_zero, weight, 0))
    return _convolve(less_zero(x, x_zero), weight, **how)


@operator("QLinearConv", extends="Conv")
def _convolve_quantised(*inputs: Any, **how: Any) -> Any:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = inputs
    y = _convolve_integers(x, weight, x_zero, weight_zero, **how)
    y = y + by_channel(bias[0], y) if bias else y
    return quantised(y * by_channel(x_scale * weight_scale, y), scale, zero)


@operator("ConvTranspose", auto_pad=_PADDINGS)
def _convolve_transposed(
    x: Any,
    weight: Any,
    bias: Any = None,
    /,
    *,
    auto_pad: str = "",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    window, rank = _Window.of(weight.shape[2:], strides, dilations), x.ndim - 2
    places, spans = np.array(x.shape[2:]), np.array(window.spans)
    more = np.array(output_padding or [0] * rank)
    whole = (places - 1) * window.strides + spans + more
    if output_shape or auto_pad.startswith("SAME"):
        excess = whole - (output_shape[-rank:] if output_shape else places * window.strides)
        cropped = np.array(_halves(np.maximum(excess, 0).tolist(), auto_pad))
        more -= np.minimum(excess, 0) * bool(output_shape)
    else:
        cropped = np.array(_pairs(None if auto_pad == "VALID" else pads, rank))
    # A stride spreads each place over so many phases, which are channels of a plain convolution.
    phases = np.where(np.equal(window.dilations, 1), window.strides, 1)
    sizes = (places - 1) * window.strides + spans + more - cropped.sum(1)
    first, skipped = np.divmod(cropped[:, 0], phases)
    counts, taps = -(-(skipped + sizes) // phases), -(-np.array(window.sizes) // phases)
    spread, reach = window.strides // phases, (taps - 1) * window.dilations
    padding = np.stack([reach - first, counts + first - (places - 1) * spread - 1], 1)
    y = lax.conv_general_dilated(
        x, _by_phase(weight, group, taps, phases), [1] * rank, padding.tolist(), spread.tolist(),
        window.dilations, feature_group_count=group,
    )  # fmt: skip
    y = y.reshape(len(y), group, *phases, -1, *counts)
    pairs = (axis for n in range(rank) for axis in (3 + rank + n, 2 + n))
    y = y.transpose(0, 1, 2 + rank, *pairs).reshape(len(y), -1, *counts * phases)
    y = lax.slice(y, (0, 0, *skipped.tolist()), (*y.shape[:2], *(skipped + sizes).tolist()))
    return y if bias is None else y + by_channel(bias, y)


def _by_phase(weight: Any, groups: int, taps: np.ndarray, phases: np.ndarray) -> Any:
    """A transposed convolution's weight as `[groups * phases * outputs, inputs, *taps]`."""
    rank, spare = len(taps), taps * phases - weight.shape[2:]
    weight = jnp.pad(weight, [(0, 0), (0, 0), *((0, size) for size in spare)])
    weight = weight.reshape(groups, -1, weight.shape[1], *np.stack([taps, phases], 1).ravel())
    of_taps, of_phases = (range(start, 3 + 2 * rank, 2) for start in (3, 4))
    weight = jnp.flip(weight, of_taps).transpose(0, *of_phases, 2, 1, *of_taps)
    return weight.reshape(-1, *weight.shape[-1 - rank :])


def _pool(
    kind: str,
    x: Any,
    /,
    *,
    kernel_shape: Any,
    auto_pad: str = "",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    p: int = 2,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
) -> Any:
    window, places = _Window.of(kernel_shape, strides, dilations), x.shape[2:]
    padding, counts, whole = window.padding(places, pads, auto_pad), np.ones(()), [(0, 0)] * 2
    for n, (low, high), span, size, stride, gap in zip(
        places, padding, window.spans, *window, strict=True
    ):
        last = (n + low + high - span + (stride - 1) * ceil_mode) // stride
        last -= bool(ceil_mode) and last * stride >= n + low  # no window starts in the padding
        whole.append((low, max(high, last * stride + span - n - low)))
        taps = np.arange(last + 1)[:, None] * stride + np.arange(size) * gap - low
        is_in = taps < n + high if count_include_pad else (taps >= 0) & (taps < n)
        counts = np.multiply.outer(counts, is_in.sum(1))

    def reduced(y: Any, first: Any, how: Any) -> Any:
        sizes, steps, gaps = ((1, 1, *own) for own in window)
        return lax.reduce_window(
            y, np.asarray(first, y.dtype), how, sizes, steps, whole, None, gaps
        )

    if kind == "Max":
        return reduced(x, -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min, lax.max)
    if kind == "Lp":
        return reduced(abs(x) ** p, 0, lax.add) ** (1 / p)
    return reduced(x, 0, lax.add) / counts.astype(np.float32)


for _kind in ("Max", "Average", "Lp"):
    operator(f"{_kind}Pool", auto_pad=_PADDINGS)(functools.partial(_pool, _kind))


@operator("GlobalAveragePool")
def _mean_of_all(x: Any, /) -> Any:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool")
def _length_of_all(x: Any, /, *, p: int = 2) -> Any:
    return (abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)


@operator("GlobalMaxPool")
def _greatest_of_all(x: Any, /) -> Any:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)
