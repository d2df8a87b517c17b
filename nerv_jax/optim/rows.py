"""The gradient of an embedding table, as the few rows that a chunk touched."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Rows(NamedTuple):
    """`values[n, dim]` for the distinct rows `ids[n]`; spare places hold an id past the table."""

    ids: Array
    values: Array

    @classmethod
    def summed(cls, ids: Array, values: Array, table_size: int) -> "Rows":
        """Repeated ids are summed here, so that a norm of the result is that of the whole table."""
        distinct, places = jnp.unique(
            ids.reshape(-1), return_inverse=True, size=ids.size, fill_value=table_size
        )
        flat = values.reshape(ids.size, -1)
        return cls(distinct, jax.ops.segment_sum(flat, places.reshape(-1), ids.size))

    def added_to(self, table: Array) -> Array:
        """`table[rows, dim]` with the values added."""
        return table.at[self.ids].add(self.values, mode="drop", indices_are_sorted=True)


def is_rows(value: object) -> bool:
    """For `is_leaf`."""
    return isinstance(value, Rows)
