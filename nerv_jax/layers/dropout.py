"""Dropout, which acts only when the network is given a random key."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.errors import UsageError
from nerv_jax.layers.base import Context, Layer, Params
from nerv_jax.layers.registry import register


def check_rate(name: str, rate: float) -> None:
    """Refuse what is no probability of dropping."""
    if not 0 <= rate < 1:
        raise UsageError(f"{name} is the share to drop, from 0 to below 1, not {rate!r}.")


def drop(x: Array, rate: float, key: Array | None, shape: tuple[int, ...] | None = None) -> Array:
    """`x` with a share `rate` zeroed and the rest scaled up; the mask has `shape` or that of x."""
    if key is None or rate == 0:
        return x
    kept = keep_mask(key, 1 - rate, x.shape if shape is None else shape)
    return jnp.where(kept, x / (1 - rate), 0)


@register("Dropout")
@dataclass(frozen=True)
class Dropout(Layer):
    """`x * mask / (1 - rate)` in training. `variational` keeps one mask a slot and chunk."""

    rate: float
    variational: bool = False
    finite: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rate("The rate of Dropout", self.rate)

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        x = inputs[0]
        if self.variational:
            return drop(x, self.rate, context.chunk_key, (1,) * (x.ndim - 2) + x.shape[-2:])
        return drop(x, self.rate, context.key)


def keep_mask(key: Array, share: float, shape: tuple[int, ...]) -> Array:
    """Booleans of `shape`, each true with probability `share`.

    `jax.random.bernoulli` runs twenty rounds of Threefry for each element, which is a tenth of a
    training step on a CPU. Here Threefry only makes the seeds, and each element is a keyed hash of
    its index, which the compiler fuses into the multiplication that uses it. It also follows that a
    mask is the corner of any larger one with the same key, so padding a batch does not change it.
    """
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
