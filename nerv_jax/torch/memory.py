"""Where a tensor lies in its storage, so that a write in place reaches the views that share it."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax


class Place(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> "Place":
        return cls(tensor.storage_offset(), tuple(tensor.shape), tensor.stride())

    def addresses(self) -> np.ndarray:
        indices = zip(np.indices(self.shape, sparse=True), self.strides, strict=True)
        return np.asarray(sum((index * stride for index, stride in indices), self.offset))


def storage(tensor: Any) -> int:
    """Zero for a tensor without elements."""
    return int(tensor.untyped_storage().data_ptr())


@functools.lru_cache(maxsize=4096)
def overlap(first: Place, second: Place) -> bool:
    return bool(np.isin(first.addresses(), second.addresses()).any())


def overlaid(old: Any, written: Any, place: Place, written_place: Place) -> Any:
    """The value at `place` after `written` went to `written_place` of the same storage."""
    own, other = place.addresses(), written_place.addresses().ravel()
    order = np.argsort(other)
    source = order[np.searchsorted(other, own, sorter=order).clip(max=len(other) - 1)]
    is_new = other[source] == own
    if np.array_equal(own.ravel(), other):
        return written.reshape(old.shape)
    if own.ndim:  # most often a slice was written, which needs no table of indices
        box = tuple(slice(axis.min(), axis.max() + 1) for axis in np.nonzero(is_new))
        if np.array_equal(own[box].ravel(), other):
            starts = [int(side.start) for side in box]
            return lax.dynamic_update_slice(old, written.reshape(own[box].shape), starts)
    return jnp.where(is_new, written.ravel()[source], old)
