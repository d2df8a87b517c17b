"""Draws parameters on the host, with JAX's values. JAX would compile a program for each shape."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax.params.trees import is_key

Initializer = Callable[[Array, tuple[int, ...]], Array]

_BLOCK = 2**14
_THREEFRY = "threefry2x32"
_PARITY = np.uint32(0x1BD11BDA)
_ROTATIONS = (17, 29, 16, 24), (13, 15, 26, 6)  # of the even turns, and of the odd ones


def uniform(scale: float) -> Initializer:
    """Draws from ±`scale`, with the values of `jax.random.uniform`."""
    return lambda key, shape: between(key, shape, -scale, scale)


def constant(value: float) -> Initializer:
    """Fills with `value`."""

    def fill(key: Array, shape: tuple[int, ...]) -> Array:
        if isinstance(key, jax.core.Tracer):
            return jnp.full(shape, value, jnp.float32)
        return jax.device_put(np.full(shape, value, np.float32))

    return fill


def by_fan_in(key: Array, shape: tuple[int, ...]) -> Array:
    """Draws a matrix from ±1/√rows, and gives zeros for a vector."""
    draw = constant(0.0) if len(shape) < 2 else uniform(shape[-2] ** -0.5)
    return draw(key, shape)


def between(key: Array, shape: tuple[int, ...], low: float, high: float) -> Array:
    """What `jax.random.uniform` draws in float32, on a device that multiplies and adds at once."""
    size, words = math.prod(shape), _words(key)
    # Within these limits the sum below is exact, so it is rounded once.
    if words is None or not 0 < size < 2**32 or low != -high or not 1e-20 < high < 1e20:
        return jax.random.uniform(key, shape, jnp.float32, low, high)
    values, limit = np.empty(size, np.float32), np.float64(np.float32(high))
    for start in range(0, size, _BLOCK):
        places = np.arange(start, min(start + _BLOCK, size), dtype=np.uint32)
        upper, lower = _threefry(words, places)
        values[start : start + _BLOCK] = ((upper ^ lower) >> 9) * (limit * 2**-22) - limit
    return _beside(key, values.reshape(shape))


def folded(key: Array, number: int) -> Array:
    """`jax.random.fold_in(key, number)`."""
    if (words := _words(key)) is None:
        return jax.random.fold_in(key, number)
    data = _beside(key, np.concatenate(_threefry(words, np.array([number], np.uint32))))
    return jax.random.wrap_key_data(data, impl=_THREEFRY) if is_key(key) else data


def halves(key: Array) -> tuple[Array, ...]:
    """`jax.random.split(key)`."""
    return tuple(jax.random.split(key)) if _words(key) is None else (folded(key, 0), folded(key, 1))


def _words(key: Array) -> np.ndarray | None:
    """Those of one known key, whose draws depend on their own places alone and not on the shape."""
    words = jax.random.key_data(key)
    is_known = not isinstance(words, jax.core.Tracer) and words.shape == (2,)
    by_place = jax.random.key_impl(key) == _THREEFRY and jax.threefry_partitionable.value
    return np.asarray(words) if is_known and by_place else None


def _beside(key: Array, values: np.ndarray) -> Array:
    return jax.device_put(values, key.sharding if getattr(key, "committed", False) else None)


def _threefry(words: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Threefry-2x32 of Salmon and others (2011), with 20 rounds, on the counters `(0, place)`."""
    keys = [words[0], words[1], words[0] ^ words[1] ^ _PARITY]
    first, second = np.full_like(places, keys[0]), places + keys[1]
    for turn in range(1, 6):
        for bits in _ROTATIONS[turn % 2]:
            first += second
            second = (second << bits | second >> 32 - bits) ^ first
        first += keys[turn % 3]
        second += keys[(turn + 1) % 3]
        second += turn
    return first, second
