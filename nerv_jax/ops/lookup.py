"""Rows of a table by id."""

import jax.numpy as jnp
from jax import Array


def take_rows(table: Array, ids: Array) -> Array:
    """`table[ids]`, with NaN for an id out of range where plain indexing would clamp or wrap."""
    return jnp.take(table, jnp.where(ids < 0, len(table), ids), axis=0, mode="fill")
