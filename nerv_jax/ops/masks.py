"""Random masks that cost next to nothing.

`jax.random.bernoulli` runs twenty rounds of Threefry for each element, which is a tenth of a
training step on a CPU. Here Threefry only makes the seeds, and each element is a keyed hash of its
index, which the compiler fuses into the multiplication that uses it. It also follows that a mask
is the corner of any larger one with the same key, so padding a batch does not change it.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


def keep_mask(key: Array, share: float, shape: tuple[int, ...]) -> Array:
    """Booleans of `shape`, each true with probability `share`."""
    seeds = jax.random.bits(key, (len(shape) + 1,), jnp.uint32)
    bits = seeds[-1].reshape((1,) * len(shape))
    for axis, size in enumerate(shape):
        along = tuple(size if other == axis else 1 for other in range(len(shape)))
        bits = _mixed(bits ^ _mixed(lax.broadcasted_iota(jnp.uint32, along, axis) + seeds[axis]))
    return bits <= jnp.uint32(share * (2**32 - 1))


def _mixed(bits: Array) -> Array:
    """A bijection in which each input bit flips half the output bits (MurmurHash3's constants)."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
