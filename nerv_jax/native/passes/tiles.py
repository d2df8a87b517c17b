"""Chooses each product's loops, its tile of registers, and how its weight is packed."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from nerv_jax.native.kernel import Kernel, Packing, Run, Tile, Tiling, over, whole
from nerv_jax.native.passes import costs
from nerv_jax.native.passes.products import has_few_uses
from nerv_jax.native.program import Product, products
from nerv_jax.native.target import LINE
from nerv_jax.native.terms import Axis

_FEW_ROWS = 6  # of a stream's tile, which is then wide enough for a single frame too
_NEAR_BYTES = 80 << 10  # of weights, much of which stays in the first cache
_TILES_A_COPY = 8  # that must read a panel to pay for copying it
_MOST_PIECES, _PIECE_PANELS, _PIECE_BYTES = 16, 8, 1 << 18
# Of an operand that stays in a cache while the other passes: the first, but with 64-byte vectors
# the second, since what the first holds of so wide a panel does not pay for storing the sums.
_PANEL_BYTES, _WIDE_PANEL_BYTES = 20 << 10, 88 << 10
_STREAM_PANEL_BYTES = 200 << 10  # whose few rows leave the second cache to it


def tile_products(kernel: Kernel) -> Kernel:
    program = kernel.program
    blocked = products(program.blocked)
    tilings = {p: _tiling(kernel, p, p in blocked) for p in products(program.items)}
    return dataclasses.replace(kernel, tilings=tilings)


def _tiling(kernel: Kernel, product: Product, is_blocked: bool) -> Tiling:
    heads, heights, depths = _runs(kernel, product, is_blocked)
    packs = product.packs
    if packs > 1:  # count the left factor in words
        heads, heights = (
            tuple(r._replace(left=r.left // packs) for r in own) for own in (heads, heights)
        )
        depths = (depths[0]._replace(size=depths[0].size // packs, right=packs * depths[0].right),)
    division, width = kernel.division, product.width.size
    itemsize = product.assign.value.dtype.itemsize
    height, depth = (
        run.size * (division.block_steps if run.has_steps else 1)
        for run in (heights[-1], depths[-1])
    )
    is_cached = costs.matrix_bytes(kernel.program.work) <= costs.CACHED_BYTES
    # A left factor that lies across the depth takes a line of the cache for each step of it.
    left_bytes = LINE * (depths[-1].left > 1)
    if kernel.keeps_weights and heights[-1].has_steps:  # a call may bring a single frame
        height = max(min(height, _FEW_ROWS), heights[-1].size)
    tile = _best_tile(kernel, itemsize, height, width, depth, left_bytes)
    if product.is_total:
        is_tall = height >= _TILES_A_COPY * tile.rows
        has_pairs = product.rounds and kernel.target.has_bfloat16_products and is_tall
        has_pairs &= (
            not (heads or heights[1:]) and heights[0].left == 1 and width >= 4 * tile.columns
        )
        tile, packs = tile._replace(copies=has_pairs or (is_tall and not is_cached)), 1 + has_pairs
    tile = tile._replace(packs=packs, is_exact=kernel.keeps_weights)
    panels = math.prod(run.size for run in heads) * over(width, tile.columns)
    pieces = max(1, min(_MOST_PIECES, panels // (division.members * _PIECE_PANELS)))
    if division.members == 1 or costs.matrix_bytes([product]) < division.members * _PIECE_BYTES:
        pieces = 1
    tiling = Tiling(heads, heights, depths, tile, tile.columns, None, pieces)
    if not product.has_weight or _is_read_in_place(kernel, product):
        return tiling
    # The processor follows one pass over the weights by itself, but it would leave the first of
    # several tiles to wait for the whole panel. They share the fetching instead.
    if height > tile.rows and not is_cached:
        tile = tile._replace(fetched=over(itemsize * tile.columns, over(height, tile.rows)))
    return _packed(kernel, product, tiling._replace(tile=tile))


def _runs(kernel: Kernel, product: Product, is_blocked: bool) -> list[tuple[Run, ...]]:
    """The heads, the heights and the depths."""
    places, row = (product.left, product.right, product.assign.place), product.assign.row
    strides = [dict(kernel.flat(place).parts) for place in places]

    def run(axis: Axis) -> Run:
        left, right, result = (own.get(axis, 0) for own in strides)
        return Run(kernel.size_of(axis, row), left, right, result, is_row=axis == row)

    heads = sorted(map(run, product.heads), key=lambda run: not run.is_row)
    heights, depths = list(map(run, product.height)), list(map(run, product.depth))
    if is_blocked:
        left, right, result = (kernel.layout_of(p.array).size * p.array.is_own for p in places)
        own = depths if product.is_total else heights if product.has_weight else heads
        own.append(Run(1, left, right, result, has_steps=True))
    most = kernel.division.block_steps
    return [tuple(heads), _merged(heights, most), _merged(depths, most)]


def _merged(runs: Sequence[Run], steps: int) -> tuple[Run, ...]:
    """Runs that follow each other in all three arrays as one, with the longest last."""
    merged: list[Run] = []
    for run in sorted(runs, key=lambda run: (run.has_steps, abs(run.left))):
        if run.size == 1 and not run.has_steps:
            continue
        for number, inner in enumerate(merged):
            if run[1:4] == tuple(inner.size * stride for stride in inner[1:4]):
                merged[number] = inner._replace(size=inner.size * run.size, has_steps=run.has_steps)
                break
        else:
            merged.append(run)
    return tuple(sorted(merged, key=lambda r: r.size * (steps if r.has_steps else 1))) or (Run(),)


def _is_read_in_place(kernel: Kernel, product: Product) -> bool:
    is_ready = dict(kernel.flat(product.right).parts)[product.width] == 1 and not product.rounds
    is_ready &= product.right.array.dtype == product.assign.value.dtype
    return has_few_uses(product, kernel.program.steps) and is_ready and not kernel.keeps_weights


def _packed(kernel: Kernel, product: Product, tiling: Tiling) -> Tiling:
    """With the right factor's strides as they are in its packed copy."""
    *outer, depth = *tiling.heads, *tiling.depths
    flat, width, columns = kernel.flat(product.right), product.width, tiling.tile.columns
    if kernel.target.has_narrow_panels:
        columns = LINE // product.assign.value.dtype.itemsize
    is_head = [number < len(tiling.heads) for number in range(len(outer))]
    sizes = [
        kernel.program.rows if run.is_row and head else run.size
        for run, head in zip(outer, is_head, strict=True)
    ]
    packing = Packing(
        product.right.array,
        flat.offset,
        tuple(zip(sizes, (run.right for run in outer), strict=True)),
        (depth.size, depth.right),
        (width.size, dict(flat.parts)[width]),
        columns,
        product.rounds,
        tiling.tile.packs,
    )
    matrix = depth.size * whole(width.size, columns)
    runs = [r._replace(right=matrix * math.prod(sizes[n + 1 :])) for n, r in enumerate(outer)]
    return tiling._replace(
        heads=tuple(runs[: len(tiling.heads)]),
        depths=(*runs[len(tiling.heads) :], depth._replace(right=columns)),
        panel_stride=depth.size * tiling.tile.columns,
        packing=packing,
    )


@functools.lru_cache(maxsize=256)
def _best_shape(height: int, all_vectors: int, most_sums: int, widths: range) -> tuple[int, int]:
    """The rows, and the vectors, which are one of the `widths`."""

    def time(rows: int, vectors: int) -> float:
        """For one k: two multiply-adds or loads a cycle, and each sum waits four for its last."""
        if not rows or not vectors:
            return 0
        return max(rows * vectors / 2, (rows + vectors) / 2, 4) + 0.3 + 0.1 * vectors + 0.02 * rows

    def total(shape: tuple[int, int]) -> float:
        (tall, low), (wide, narrow) = map(divmod, (height, all_vectors), shape)
        rows, vectors = shape
        return (
            tall * (wide * time(rows, vectors) + time(rows, narrow))
            + wide * time(low, vectors)
            + time(low, narrow)
        )

    shapes = [
        (rows, vectors)
        for rows in range(1, min(height, 12) + 1)
        for vectors in widths[: over(all_vectors, widths.step)]
        if rows * vectors <= most_sums
    ]
    return min(shapes, key=total)


def _best_tile(
    kernel: Kernel, itemsize: int, height: int, width: int, depth: int, left_bytes: int
) -> Tile:
    target = kernel.target
    lanes = max(1, target.vector_bytes // itemsize)
    widths = range(1, 9)
    if target.has_narrow_panels:
        unit = LINE // (lanes * itemsize)
        # A single row waits for the weights, which come soonest from further off in one run.
        is_near = costs.matrix_bytes(kernel.program.looped) <= _NEAR_BYTES
        widths = range(unit, max(unit, 8 if height > 1 else 12 * is_near) + 1, unit)
    rows, vectors = _best_shape(height, over(width, lanes), target.most_sums, widths)
    wide_bytes = _STREAM_PANEL_BYTES if kernel.keeps_weights else _WIDE_PANEL_BYTES
    panel_bytes = wide_bytes if target.vector_bytes >= 64 else _PANEL_BYTES
    deepest = max(1, panel_bytes // (vectors * target.vector_bytes + left_bytes))
    return Tile(
        rows, vectors * lanes, depth if height <= rows else over(depth, over(depth, deepest))
    )
