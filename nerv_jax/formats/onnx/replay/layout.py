"""Operators that give shapes, make arrays from them, or only move elements."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.formats.onnx.replay.indexing import taken
from nerv_jax.formats.onnx.replay.table import (
    DTYPES,
    Counted,
    along,
    axis_in,
    is_known,
    known,
    library,
    number,
    numbers,
    operator,
    within_limit,
)


@operator("Identity Optional OptionalGetElement")
def _identity(x: Any = None, /, *, type: Any = None) -> Any:
    return x


@operator("OptionalHasElement")
def _has_element(x: Any = None, /) -> Any:
    return np.asarray(x is not None)


@operator("Shape")
def _shape(x: Any, /, *, start: int = 0, end: int | None = None) -> Any:
    return x.sizes[start:end] if isinstance(x, Counted) else np.array(x.shape[start:end], np.int64)


@operator("Size")
def _size(x: Any, /) -> Any:
    return np.int64(x.size)


@operator("ConstantOfShape")
def _filled(shape: Any, /, *, value: Any = None) -> Any:
    filling = np.float32(0) if value is None else value.reshape(())
    return np.broadcast_to(filling, within_limit(numbers(shape, "shape")))


@operator("Range")
def _range(start: Any, limit: Any, delta: Any, /, *, stash_type: int = 1) -> Any:
    first, end, step = (known(x, "length").item() for x in (start, limit, delta))
    (size,) = within_limit([max(0, -((first - end) // step))])
    return (first + np.arange(size) * step).astype(start.dtype)


@operator("EyeLike", dtype=DTYPES)
def _eye(x: Any, /, *, dtype: int = 0, k: int = 0) -> Any:
    return np.eye(x.shape[0], x.shape[1], k, DTYPES.get(dtype, x.dtype))


@operator("Trilu")
def _triangle(x: Any, k: Any = 0, /, *, upper: int = 1) -> Any:
    above = np.arange(x.shape[-1], dtype=np.int32) - np.arange(x.shape[-2], dtype=np.int32)[:, None]
    return library(x, k).where(above >= k if upper else above <= k, x, np.zeros((), x.dtype))


@operator("Reshape")
def _reshape(x: Any, shape: Any, /, *, allowzero: int = 0) -> Any:
    sizes = enumerate(numbers(shape, "shape"))
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


@operator("Flatten")
def _flatten(x: Any, /, *, axis: int = 1) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def _squeeze(x: Any, /, axes: Any = None) -> Any:
    return x.squeeze(tuple(numbers(() if axes is None else axes, "axes")) or None)


@operator("Unsqueeze")
def _unsqueeze(x: Any, /, axes: Any) -> Any:
    return library(x).expand_dims(x, tuple(numbers(axes, "axes")))


@operator("Transpose")
def _transpose(x: Any, /, *, perm: Any = None) -> Any:
    return x.transpose(perm)


@operator("Expand")
def _expand(x: Any, shape: Any, /) -> Any:
    sizes = np.broadcast_shapes(x.shape, tuple(numbers(shape, "shape")))
    return library(x).broadcast_to(x, within_limit(sizes))


@operator("Tile")
def _tile(x: Any, repeats: Any, /) -> Any:
    counts = numbers(repeats, "repeats")
    within_limit(size * count for size, count in zip(x.shape, counts, strict=True))
    return library(x).tile(x, counts)


@operator("Concat")
def concatenated(*xs: Any, axis: int) -> Any:
    within_limit([sum(x.size for x in xs)])
    return library(xs).concatenate([x for x in xs if x.size] or xs, axis)


@operator("Split", outputs=math.inf)
def split(
    x: Any, /, split: Any = None, *, results: int, axis: int = 0, num_outputs: int = 0
) -> tuple[Any, ...]:
    axis = axis_in(x.ndim, axis)
    sizes, size = numbers(() if split is None else split, "sizes"), x.shape[axis]
    if not sizes:
        each = -(-size // results)
        sizes = [max(0, min(each, size - each * part)) for part in range(results)]
    if sum(sizes) != size or min(sizes) < 0:
        raise ValueError(f"parts of {sizes} do not make {size}")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(along(x, axis, start, stop) for start, stop in edges)


@operator("Slice")
def _slice(x: Any, /, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    starts, ends = numbers(starts, "start"), numbers(ends, "end")
    axes = range(len(starts)) if axes is None else numbers(axes, "axes")
    steps = [1] * len(starts) if steps is None else numbers(steps, "steps")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = axis_in(x.ndim, axis)
        x = along(x, axis, max(start, -x.shape[axis]), end, step)
    return x


@operator("Pad", mode=("constant", "reflect", "edge", "wrap"))
def _pad(
    x: Any, /, pads: Any, value: Any = None, axes: Any = None, *, mode: Any = "constant"
) -> Any:
    axes = range(x.ndim) if axes is None else [axis_in(x.ndim, a) for a in numbers(axes, "axes")]
    pads, widths = numbers(pads, "padding"), [(0, 0)] * x.ndim
    for axis, low, high in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        size = x.shape[axis] + low + high
        x = along(x, axis, max(0, -low), max(0, x.shape[axis] + min(0, high)))
        widths[axis] = min(max(0, low), size), min(max(0, high), size)
    within_limit(size + sum(own) for size, own in zip(x.shape, widths, strict=True))
    if mode != "constant":
        for axis in (axis for axis, own in enumerate(widths) if any(own)):
            x = taken(x, np.pad(np.arange(x.shape[axis]), widths[axis], mode), axis)
        return x
    value = library(value).asarray(0 if value is None or not np.size(value) else value, x.dtype)
    if is_known(x, value):
        return np.pad(x, widths, constant_values=value.reshape(()))
    return lax.pad(x, value.reshape(()), [(*own, 0) for own in widths])


@operator("DepthToSpace", mode=("DCR", "CRD"))
def _depth_to_space(x: Any, /, *, blocksize: int, mode: str = "DCR") -> Any:
    (rows, _, height, width), n = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape(rows, n, n, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(rows, -1, n, n, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(rows, -1, height * n, width * n)


@operator("SpaceToDepth", mode=("DCR", "CRD"))
def _space_to_depth(x: Any, /, *, blocksize: int, mode: str = "DCR") -> Any:
    (rows, depth, height, width), n = x.shape, blocksize
    x = x.reshape(rows, depth, height // n, n, width // n, n)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(rows, -1, height // n, width // n)


@operator("SequenceEmpty SequenceConstruct")
def _sequence(*xs: Any, dtype: int = 1) -> list[Any]:
    return list(xs)


@operator("SequenceLength")
def _length(xs: list[Any], /) -> Any:
    return np.int64(len(xs))


@operator("SequenceAt")
def _item(xs: list[Any], place: Any, /) -> Any:
    return xs[number(place, "position")] if is_known(place) else taken(jnp.stack(xs), place, 0)


@operator("SequenceInsert")
def _insert(xs: list[Any], x: Any, place: Any = None, /) -> list[Any]:
    place = len(xs) if place is None else number(place, "position")
    return [*xs[:place], x, *xs[place:]]


@operator("SequenceErase")
def _erase(xs: list[Any], place: Any = -1, /) -> list[Any]:
    place = axis_in(len(xs), place)
    return xs[:place] + xs[place + 1 :]


@operator("ConcatFromSequence")
def _join_sequence(xs: list[Any], /, *, axis: int, new_axis: int = 0) -> Any:
    return concatenated(*(_unsqueeze(x, axis) if new_axis else x for x in xs), axis=axis)


@operator("SplitToSequence")
def _to_sequence(x: Any, sizes: Any = None, /, *, axis: int = 0, keepdims: int = 1) -> list[Any]:
    each = known(1 if sizes is None else sizes, "sizes")
    if not each.ndim:
        each = np.diff([*range(0, x.shape[axis], int(each)), x.shape[axis]])
    parts = split(x, each, results=len(each), axis=axis)
    return [part if keepdims or sizes is not None else part.squeeze(axis) for part in parts]
