"""Fourier transforms, their windows, overlap-add and resampling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.formats.onnx.replay.indexing import taken
from nerv_jax.formats.onnx.replay.networks import by_channel
from nerv_jax.formats.onnx.replay.table import (
    DTYPES,
    axis_in,
    known,
    number,
    numbers,
    operator,
    within_limit,
)

_ROUNDINGS: dict[str, Callable[..., Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
# Where the places `i` of `new` ones lie among `old` ones.
_COORDINATES = {
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, scale, old, new: (i + 0.5 - new / 2) / scale + old / 2 - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: ((i + 0.5) / scale - 0.5) * (new > 1),
    "tf_half_pixel_for_nn": lambda i, scale, old, new: (i + 0.5) / scale,
    "align_corners": lambda i, scale, old, new: i * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda i, scale, old, new: i / scale,
}


def _window(factors: Any, size: Any, /, *, periodic: int = 1, output_datatype: int = 1) -> Any:
    (count,) = within_limit([number(size, "size")])
    angles = 2 * np.pi * np.arange(count) / (count if periodic else count - 1)
    window = sum(factor * np.cos(n * angles) for n, factor in enumerate(factors))
    return np.asarray(window, DTYPES[output_datatype])


for _name, _factors in {"Hann": (0.5, -0.5), "Blackman": (0.42, -0.5, 0.08)}.items():
    operator(f"{_name}Window", output_datatype=DTYPES)(functools.partial(_window, _factors))


@operator("HammingWindow", extends="HannWindow")
def _hamming(
    size: Any, /, *, opset: int, alpha: float = 0.54, beta: float = 0.46, **how: Any
) -> Any:
    return _window((alpha, -beta) if opset >= 29 else (25 / 46, -21 / 46), size, **how)


@operator("MelWeightMatrix", output_datatype=DTYPES)
def _mel_bank(*settings: Any, output_datatype: int = 1) -> Any:
    """Triangles whose corners are rounded down to bins."""
    bands, length, rate, *ends = (known(x, "size").item() for x in settings)
    bins = np.arange(within_limit([length // 2 + 1, bands])[0])[:, None]
    least, most = np.log1p(np.array(ends) / 700)
    mels = np.linspace(least, most, bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < peak, (bins - low) / (peak - low), (high - bins) / (high - peak))
    return np.where(bins == peak, 1, np.maximum(slopes, 0)).astype(DTYPES[output_datatype])


@operator("DFT")
def _transform(
    x: Any,
    length: Any = None,
    /,
    axis: Any = None,
    *,
    opset: int,
    inverse: int = 0,
    onesided: int = 0,
) -> Any:
    axis = axis_in(x.ndim, (-2 if opset >= 20 else 1) if axis is None else axis)
    size = None if length is None else number(length, "length")
    is_real = x.shape[-1] == 1
    signal = x[..., 0] if is_real else lax.complex(x[..., 0], x[..., 1])
    if inverse and onesided:
        return jnp.fft.irfft(signal, size, axis)[..., None]
    y = (jnp.fft.ifft if inverse else jnp.fft.rfft if onesided else jnp.fft.fft)(signal, size, axis)
    return jnp.stack([y.real, y.imag], -1)


@operator("STFT")
def _short_transforms(
    x: Any, hop: Any, window: Any = None, length: Any = None, /, *, onesided: int = 1
) -> Any:
    x = x if x.ndim == 3 else x[..., None]
    size = number(length, "length") if window is None else len(window)
    starts = np.arange(0, x.shape[1] - size + 1, number(hop, "hop"))
    frames = taken(x, starts[:, None] + np.arange(within_limit([len(starts), size])[1]), 1)
    frames = frames if window is None else frames * window[:, None]
    return _transform(frames, opset=20, onesided=onesided)


@operator("Col2Im")
def _overlap_add(
    x: Any,
    image_shape: Any,
    block_shape: Any,
    /,
    *,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    sizes, block = within_limit(numbers(image_shape, "shape")), numbers(block_shape, "shape")
    rank = len(sizes)
    pads, ones = pads or [0] * 2 * rank, [1] * rank
    within_limit([math.prod(block), x.shape[2]])
    places: Any = 0
    is_in: Any = True
    for axis, (gap, stride) in enumerate(zip(dilations or ones, strides or ones, strict=True)):
        last = sizes[axis] + pads[axis + rank] - (block[axis] - 1) * gap
        own = np.add.outer(np.arange(block[axis]) * gap, range(-pads[axis], last, stride))
        own = np.expand_dims(own, [a for a in range(2 * rank) if a % rank != axis])
        places, is_in = places * sizes[axis] + own, is_in & (own >= 0) & (own < sizes[axis])
    places = np.where(is_in, places, math.prod(sizes)).astype(np.int32).ravel()
    x = x.reshape(len(x), -1, places.size)
    image = jnp.zeros((*x.shape[:2], math.prod(sizes)), x.dtype).at[:, :, places].add(x)
    return image.reshape(*x.shape[:2], *sizes)


@operator("Upsample", mode=("nearest", "linear"))
def _upsample(x: Any, /, scales: Any, *, mode: str = "nearest") -> Any:
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return _resize(x, None, np.asarray(known(scales, "scales")), opset=11, mode=mode, **options)


@operator(
    "Resize",
    mode=("nearest", "linear", "cubic"),
    coordinate_transformation_mode=_COORDINATES,
    nearest_mode=_ROUNDINGS,
    antialias=[0],
    keep_aspect_ratio_policy=["stretch"],
)
def _resize(
    x: Any,
    region: Any = None,
    scales: Any = None,
    sizes: Any = None,
    /,
    *,
    opset: int,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    if opset < 11:
        return _upsample(x, region, mode=mode)
    has_sizes = sizes is not None and sizes.size > 0
    wanted = known(sizes if has_sizes else scales, "size")
    for axis, own in zip(axes or range(x.ndim), wanted, strict=True):
        axis, old = axis_in(x.ndim, axis), x.shape[axis]
        scale = np.float32(own / old if has_sizes else own)
        (new,) = within_limit([int(own if has_sizes else np.float32(old) * scale)])
        if scale == 1:
            continue
        places = np.arange(new, dtype=np.float32)
        places = _COORDINATES[coordinate_transformation_mode](places, scale, old, new)
        if mode == "nearest":
            x = taken(x, np.clip(_ROUNDINGS[nearest_mode](places), 0, old - 1).astype(int), axis)
            continue
        taps = np.floor(places) + np.array([0, 1] if mode == "linear" else [-1, 0, 1, 2])[:, None]
        far, a = abs(taps - places), cubic_coeff_a
        near, outer = ((a + 2) * far - a - 3) * far**2 + 1, a * (((far - 5) * far + 8) * far - 4)
        shares = 1 - far if mode == "linear" else np.where(far <= 1, near, outer)
        if exclude_outside:
            shares *= (taps >= 0) & (taps < old)
            shares /= shares.sum(0)
        x = sum(
            taken(x, np.clip(tap, 0, old - 1).astype(int), axis) * by_channel(share, x, axis)
            for tap, share in zip(taps, shares.astype(np.float32), strict=True)
        )
    return x
