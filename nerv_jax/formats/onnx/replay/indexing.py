"""Reads and writes at indices. Known ones mostly name slices, which cost a kernel nothing.

A read outside an array, at an index from the data, gives NaN, and such a write is dropped.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from nerv_jax.formats.onnx.replay.table import (
    Counted,
    along,
    axis_in,
    is_known,
    known,
    library,
    narrowed,
    number,
    operator,
    within_limit,
)

_MOST_SLICES = 16
_WRITES = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}
_IN_NUMPY = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _inside(indices: Any, sizes: Any) -> Any:
    """Known indices, counted from the start."""
    if np.any((indices < -np.asarray(sizes)) | (indices >= sizes)):
        raise ValueError(f"an index lies outside {sizes} places")
    return indices % np.maximum(sizes, 1)


def _runs(indices: list[int]) -> list[range] | None:
    """The indices as a few evenly spaced runs."""
    runs: list[range] = []
    for index in indices:
        last = runs[-1] if runs else range(0)
        step = index - last[-1] if last else 0
        if step and (len(last) == 1 or step == last.step):
            runs[-1] = range(last.start, index + step, step)
        elif len(runs) == _MOST_SLICES:
            return None
        else:
            runs.append(range(index, index + 1))
    return runs


def taken(x: Any, indices: Any, axis: int) -> Any:
    shape = within_limit((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    if not is_known(indices):
        return jnp.take(x, indices, axis)
    indices = _inside(indices, x.shape[axis])
    if is_known(x):
        return np.take(x, indices, axis)
    if (sliced := _sliced(x, indices, axis)) is not None:
        return sliced
    return jnp.take(x, narrowed(indices), axis, mode="clip").reshape(shape)


def _sliced(x: Any, indices: np.ndarray, axis: int) -> Any:
    if not indices.size:
        return None
    if not indices.ndim:
        return along(x, axis, int(indices), int(indices) + 1).squeeze(axis)
    if indices.ndim > 1:  # windows, which lie either way round
        short = int(np.argmin(indices.shape))
        if indices.size // max(indices.shape) > _MOST_SLICES:
            return None
        parts = [_sliced(x, np.asarray(own), axis) for own in np.moveaxis(indices, short, 0)]
        return None if any(own is None for own in parts) else jnp.stack(parts, axis + short)
    if (runs := _runs(indices.tolist())) is None:
        return None
    parts = [along(x, axis, r.start, r.stop if r.stop >= 0 else None, r.step) for r in runs]
    return jnp.concatenate(parts, axis)


@operator("Gather")
def _gather(x: Any, indices: Any, /, *, axis: int = 0) -> Any:
    return taken(x, indices, axis_in(x.ndim, axis))


def _element_places(indices: Any, axis: int) -> tuple[Any, ...]:
    places: list[Any] = list(np.indices(indices.shape, np.int32, sparse=True))
    places[axis] = indices
    return tuple(places)


def _read(x: Any, places: tuple[Any, ...]) -> Any:
    if is_known(places):
        places = tuple(_inside(own, size) for own, size in zip(places, x.shape, strict=False))
    within_limit((*np.broadcast_shapes(*(own.shape for own in places)), *x.shape[len(places) :]))
    if is_known(x, places):
        return x[places]
    return jnp.asarray(x).at[tuple(map(narrowed, places))].get(mode="fill")


@operator("GatherElements")
def _gather_elements(x: Any, indices: Any, /, *, axis: int = 0) -> Any:
    return _read(x, _element_places(indices, axis))


@operator("GatherND")
def _gather_points(x: Any, indices: Any, /, *, batch_dims: int = 0) -> Any:
    rows = np.indices(indices.shape[:-1], np.int32, sparse=True)[:batch_dims]
    return _read(x, (*rows, *(indices[..., n] for n in range(indices.shape[-1]))))


def _written(x: Any, places: tuple[Any, ...], new: Any, reduction: str) -> Any:
    if is_known(places):
        places = tuple(_inside(own, size) for own, size in zip(places, x.shape, strict=False))
    if is_known(x, places, new):
        x = x.copy()
        if reduction == "none":
            x[places] = new
        else:
            _IN_NUMPY[reduction].at(x, places, new)
        return x
    if reduction == "none" and is_known(places) and (box := _box(places)):
        new = new.reshape(*map(len, box), *x.shape[len(box) :])
        return _replaced(x, box, new, 0)
    return getattr(jnp.asarray(x).at[tuple(map(narrowed, places))], _WRITES[reduction])(new)


def _box(places: tuple[np.ndarray, ...]) -> list[range] | None:
    """A range on each axis, if the places are all of that box in its own order."""
    flat = [own.ravel() for own in np.broadcast_arrays(*places)]
    box = [range(own.min(), own.max() + 1) for own in flat if own.size]
    if not box or math.prod(map(len, box)) != flat[0].size:
        return None
    order = np.ravel_multi_index([own - own.min() for own in flat], list(map(len, box)))
    return box if np.array_equal(order, np.arange(order.size)) else None


def _replaced(x: Any, box: list[range], new: Any, axis: int) -> Any:
    if axis == len(box):
        return new
    start, stop = box[axis].start, box[axis].stop
    middle = _replaced(along(x, axis, start, stop), box, new, axis + 1)
    parts = along(x, axis, 0, start), middle, along(x, axis, stop, None)
    return jnp.concatenate([part for part in parts if part.shape[axis]], axis)


@operator("ScatterND", reduction=_WRITES)
def _scatter_points(x: Any, indices: Any, new: Any, /, *, reduction: str = "none") -> Any:
    return _written(x, tuple(indices[..., n] for n in range(indices.shape[-1])), new, reduction)


@operator("Scatter ScatterElements", reduction=_WRITES)
def _scatter_elements(
    x: Any, indices: Any, new: Any, /, *, axis: int = 0, reduction: str = "none"
) -> Any:
    return _written(x, _element_places(indices, axis), new, reduction)


@operator("TensorScatter", mode=("linear", "circular"))
def _write_frames(
    cache: Any, new: Any, starts: Any = None, /, *, axis: int = -2, mode: str = "linear"
) -> Any:
    axis, rows = axis_in(cache.ndim, axis), np.arange(len(cache), dtype=np.int32)[:, None]
    places = np.arange(new.shape[axis], dtype=np.int32) + (0 if starts is None else starts[:, None])
    places = places % cache.shape[axis] if mode == "circular" else places
    cache, new = jnp.moveaxis(cache, axis, 1), jnp.moveaxis(new, axis, 1)
    return jnp.moveaxis(_written(cache, (rows, places), new, "none"), 1, axis)


@operator("OneHot")
def _one_hot(indices: Any, depth: Any, values: Any, /, *, axis: int = -1) -> Any:
    xp, size, axis = library(indices, values), number(depth, "depth"), axis % (indices.ndim + 1)
    within_limit((*indices.shape, size))
    indices = xp.expand_dims(indices.astype(np.int32), axis)
    classes = np.arange(size, dtype=np.int32).reshape(-1, *[1] * (indices.ndim - 1 - axis))
    return xp.where((indices == classes) | (indices == classes - size), values[1], values[0])


@operator("ReverseSequence")
def reversed_within(x: Any, lengths: Any, /, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    size = x.shape[time_axis]
    if is_known(lengths) and np.all(lengths == size):
        return along(x, time_axis, None, None, -1)
    time = np.arange(size, dtype=np.int32)[:, None]
    places = library(lengths).where(time < lengths, lengths - 1 - time, time)
    rows = np.arange(x.shape[batch_axis], dtype=np.int32)
    return _read(x, (rows[:, None], places.T) if time_axis else (places, rows))


@operator("NonZero")
def _non_zero(x: Any, /) -> Any:
    if not is_known(x):
        return Counted(jnp.stack([max(1, x.ndim), jnp.count_nonzero(x)]))
    return np.array(np.nonzero(np.atleast_1d(x)), np.int64)


@operator("Compress")
def _compress(x: Any, condition: Any, /, *, axis: int | None = None) -> Any:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_in(x.ndim, axis))
    return taken(x, np.flatnonzero(known(condition, "size")), axis)
