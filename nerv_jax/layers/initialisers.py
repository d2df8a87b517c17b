"""Draws parameters of every shape by one program, where JAX would compile one for each shape."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import threefry_2x32

Initializer = Callable[[Array, tuple[int, ...]], Array]

_BLOCK = 2**14
_ONE = np.float32(1).view(np.uint32)  # with 23 random bits below it, a number from 1 to 2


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
    """What `jax.random.uniform` draws in float32."""
    words, size = jax.random.key_data(key), math.prod(shape)
    # Only then does a value depend on the key and on its own place alone, and not on the shape.
    by_place = jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value
    if isinstance(words, jax.core.Tracer) or not by_place or not 0 < size < 2**32:
        return jax.random.uniform(key, shape, jnp.float32, low, high)
    limits = np.float32(low), np.float32(high)
    values = np.empty(size, np.float32)
    for start in range(0, size, _BLOCK):
        block = _block(words, np.uint32(start), *limits)
        values[start : start + _BLOCK] = np.asarray(block)[: size - start]
    return jax.device_put(values.reshape(shape), block.sharding if block.committed else None)


@jax.jit
def _block(words: Array, start: Array, low: Array, high: Array) -> Array:
    """Scaling stays in XLA, since whether it rounds once or twice depends on the device."""
    places = start + jnp.arange(_BLOCK, dtype=jnp.uint32)
    upper, lower = threefry_2x32(words, jnp.stack([jnp.zeros_like(places), places]))
    fractions = ((upper ^ lower) >> 9 | _ONE).view(jnp.float32) - 1
    return jnp.maximum(low, fractions * (high - low) + low)
