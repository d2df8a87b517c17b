"""A rough model of a processor, in cycles. It only has to rank the ways to run a kernel."""

import math
from collections.abc import Iterable, Sequence

from nerv_jax.native.kernel import over
from nerv_jax.native.program import Item, Nest, Product, nests, products
from nerv_jax.native.target import Target
from nerv_jax.native.terms import FLOAT32

CACHED_BYTES = 384 << 10  # of weights that stay in a core's own cache
_CACHED_RATE, _SHARED_RATE = 24, 12  # bytes a cycle, from that cache and from the next


def lanes_of(nest: Nest, target: Target) -> int:
    floats = (term.dtype for term in nest.terms if term.dtype.kind == "f")
    return min(map(target.lanes, floats), default=target.lanes(FLOAT32))


def nest_cycles(nest: Nest, target: Target, rows: int) -> float:
    """For so many rows, at two instructions a cycle."""
    sizes = [rows if axis == nest.row else axis.size for axis in nest.order]
    longest = max(sizes, default=1)
    trips = math.prod(sizes) / longest * math.ceil(longest / lanes_of(nest, target))
    return trips * nest.instructions / 2


def matrix_bytes(items: Iterable[Item], by_rows: bool = False) -> int:
    """Of the weights that products read, and the totals that they write.

    They are those that all rows share or, if `by_rows`, those in which each row has its own part.
    """
    sizes = {}
    for product in products(items):
        matrix = product.assign.place if product.is_total else product.right
        if not matrix.array.is_own and (product.assign.row in matrix.axes) == by_rows:
            size = math.prod(axis.size for axis in matrix.axes) // product.packs
            size *= product.assign.value.dtype.itemsize
            sizes[matrix.array, tuple(index.bounds for index in matrix.indices)] = size
    return sum(sizes.values())


def product_cycles(product: Product, target: Target, rows: int) -> float:
    vectors = over(product.width.size, target.lanes(product.right.dtype))
    share = rows / product.assign.row.size if product.assign.row else 1
    return share * product.assign.points / product.width.size * vectors / 2 / product.packs


def cycles(items: Sequence[Item], target: Target, rows: int, times: int, threads: int) -> float:
    """For the threads to share `times` the work on `rows` rows, in one pass over the weights."""
    size = matrix_bytes(items) / threads
    reading = size / (_CACHED_RATE if size <= CACHED_BYTES else _SHARED_RATE)
    tiled = sum(product_cycles(product, target, rows) for product in products(items))
    plain = sum(nest_cycles(nest, target, rows) for nest in nests(items))
    return max(reading, tiled * times / threads) + plain * times / threads
