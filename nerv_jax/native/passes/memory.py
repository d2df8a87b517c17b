"""Lays the kernel's own arrays out, and gives them and the packed weights their places."""

import dataclasses
import math
from collections import Counter

from nerv_jax.native.kernel import Kernel, Layout, Packing, over, whole, words_a_row
from nerv_jax.native.passes.sharing import phases
from nerv_jax.native.passes.vectors import choose_vectors
from nerv_jax.native.program import Nest, Product, arrays_used, products
from nerv_jax.native.target import LINE
from nerv_jax.native.terms import Array, Home

_STACK_BYTES = 64  # of an array that may live in registers


def lay_out(kernel: Kernel) -> Kernel:
    ordered, innermost = choose_vectors(kernel)
    kernel = kernel.with_program(
        kernel.program.with_lists(
            lambda items: [ordered[x] if isinstance(x, Nest) else x for x in items]
        )
    )
    lasting = _lasting_a_block(kernel)
    own = (array for array in arrays_used(*kernel.program.items) if array.is_own)
    layouts = {a: _layout(kernel, a, innermost[a], a in lasting) for a in own}
    return dataclasses.replace(kernel, layouts=layouts)


def _lasting_a_block(kernel: Kernel) -> set[Array]:
    """The arrays that one phase fills for all the steps of a block, before another reads them."""
    program, division = kernel.program, kernel.division
    counts = Counter(array for loop in program.parts[1::2] for array in arrays_used(*loop))
    for part in program.parts[::2]:
        for phase in phases(kernel, part, division.members, division.group_rows):
            counts.update(arrays_used(*phase.items) * (1 + isinstance(phase.items[0], Product)))
    return {array for array, count in counts.items() if count > 1 and array.home == Home.SCRATCH}


def _layout(kernel: Kernel, array: Array, innermost: int, lasts_block: bool) -> Layout:
    shape, strides, size = list(array.shape), [0] * len(array.shape), 1
    if (row := kernel.program.row_axes.get(array)) is not None:
        shape[row] = kernel.division.group_rows
    for axis in sorted(range(len(shape)), key=lambda a: (a != innermost, a == row, -a)):
        strides[axis] = size
        size *= shape[axis]
        if axis == innermost and size * array.dtype.itemsize >= 2 * LINE:
            # A row begins a line of the cache, and a column spreads over the cache's sets.
            lines = over(size * array.dtype.itemsize, LINE)
            size = (lines + (lines % 4 == 0)) * LINE // array.dtype.itemsize
    return Layout(tuple(strides), size, lasts_block)


def allocate(kernel: Kernel) -> Kernel:
    division, offsets = kernel.division, dict[Array | Packing, int]()
    packed = 0
    for packing in kernel.packings:
        offsets[packing] = packed
        count = math.prod(size for size, _ in (*packing.outer, packing.depth))
        count *= whole(packing.width[0], packing.columns)
        packed += whole(count * max(4, packing.weight.dtype.itemsize), LINE)

    # A product on a block works in whole tiles, and may pass its last row.
    overrun: Counter[Array] = Counter()
    room = 0
    for product, tiling in kernel.tilings.items():
        height, tile = tiling.heights[-1], tiling.tile
        if height.has_steps:
            overrun |= {product.left.array: tile.rows * height.left * product.packs}
            overrun |= {product.assign.array: tile.rows * height.result}
        if tile.copies:
            columns = tile.columns + (tile.packs > 1) * words_a_row(height.size)
            room = max(room, whole(product.right.dtype.itemsize * columns * tile.depth, LINE))

    steps = division.block_steps * (1 + len(division.relay))  # a block for each thread of a relay
    is_shared = division.threads > division.teams
    tiled, end = set(arrays_used(*products(kernel.program.items))), 0
    stack = kernel.target.stack_bytes
    for array, layout in kernel.layouts.items():
        count = layout.size * (steps if layout.lasts_block else 1) + overrun[array]
        size = count * array.dtype.itemsize
        if size > min(_STACK_BYTES, stack) or layout.lasts_block or array in tiled or is_shared:
            offsets[array] = end
            end += whole(size, LINE)
        else:
            stack -= size
    team = whole(end + LINE, 2 * LINE)  # a tile's last vector may pass the last array
    scratch = division.threads * room + division.teams * team + LINE
    return dataclasses.replace(
        kernel,
        offsets=offsets,
        room_bytes=room,
        team_bytes=team,
        scratch_bytes=scratch,
        packed_bytes=packed + LINE,
    )
