"""Factors and solves one real matrix in a loop over its rows, for sizes too large to write out.

Each trip works on the whole matrix under a mask, so that all its work is in vectors.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax


def cholesky(a: Any) -> Any:
    """From the lower triangle. All of it is NaN unless the matrix is positive definite."""
    places = lax.iota(jnp.int32, len(a))

    def eliminate(rest: Any, k: Any) -> Any:
        row = _at(rest, k)
        square = _at(row, k)
        column = jnp.where(places >= k, row / jnp.sqrt(square), 0)
        return rest - column[:, None] * column[None], (column, square > 0)

    _, (columns, tests) = lax.scan(
        eliminate, jnp.where(places[:, None] >= places[None], a, a.T), places
    )
    return jnp.where(tests.all(), columns.T, jnp.nan)


def triangular_solve(
    a: Any,
    b: Any,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> Any:
    is_turned = transpose_a == left_side
    is_forward, places = lower != is_turned, lax.iota(jnp.int32, len(a))

    def substitute(rest: Any, frame: Any) -> Any:
        k, column = frame
        x = _at(rest, k) if unit_diagonal else _at(rest, k) / _at(column, k)
        is_left = places > k if is_forward else places < k
        return jnp.where(is_left[:, None], rest - column[:, None] * x[None], rest), x

    frames = places, a if is_turned else a.T
    _, x = lax.scan(substitute, b if left_side else b.T, frames, reverse=not is_forward)
    return x if left_side else x.T


def lu(a: Any) -> Any:
    """Both factors in one matrix, the pivots and the rows' order, as `lax.linalg.lu` gives them."""
    rows, columns = (lax.iota(jnp.int32, size) for size in a.shape)

    def eliminate(carry: Any, k: Any) -> Any:
        pivot = lax.argmax(jnp.where(rows >= k, abs(_at(carry[0], k, 1)), -1), 0, jnp.int32)
        rest, order = (_swapped(x, k, pivot) for x in carry)
        top = _at(rest, k)
        divisor = _at(top, k)
        factors = (_at(rest, k, 1) / jnp.where(divisor == 0, 1, divisor))[:, None]
        changed = jnp.where(columns[None] == k, factors, rest - factors * top[None])
        return (jnp.where((rows[:, None] > k) & (columns[None] >= k), changed, rest), order), pivot

    (both, order), pivots = lax.scan(eliminate, (a, rows), rows[: min(a.shape)])
    return both, pivots, order


def lu_pivots_to_permutation(pivots: Any, *, permutation_size: int) -> Any:
    order, frames = (
        lax.iota(jnp.int32, permutation_size),
        (lax.iota(jnp.int32, len(pivots)), pivots),
    )
    return lax.scan(lambda order, pair: (_swapped(order, *pair), None), order, frames)[0]


def _at(x: Any, place: Any, axis: int = 0) -> Any:
    return lax.dynamic_index_in_dim(x, place, axis, keepdims=False, allow_negative_indices=False)


def _swapped(x: Any, first: Any, second: Any) -> Any:
    places = lax.broadcasted_iota(jnp.int32, x.shape, 0)
    moved = jnp.where(places == second, _at(x, first)[None], x)
    return jnp.where(places == first, _at(x, second)[None], moved)
