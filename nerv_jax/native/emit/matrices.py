"""Emits matrix products, as loops round tiles of sums held in registers."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nerv_jax.native.emit import arithmetic
from nerv_jax.native.emit.code import POINTER, Code, Count, Module, Value, share
from nerv_jax.native.emit.packing import each_panel, emit_pairing
from nerv_jax.native.kernel import Run, Tiling, over, whole, words_a_row
from nerv_jax.native.target import LINE, Target
from nerv_jax.native.terms import BOOL, INT64, UINT32

_UNROLL = 2
_SUMS_IN_FLIGHT = 8  # that keep the multipliers busy


class Operands(NamedTuple):
    """Where a product's three arrays begin, and what varies from call to call.

    Attributes:
        adds: whether the result holds sums already.
        room: the thread's own place for a panel, if the tile copies them.
        is_exact: whether the right factor is the caller's, so that no row's end may be passed.
    """

    left: Value
    right: Value
    result: Value
    steps: Count
    rows: Count
    adds: Value
    room: Value
    is_exact: bool


class _TileForm(NamedTuple):
    """All that a tile's code depends on. Strides are in bytes."""

    dtype: np.dtype
    lanes: int
    rows: int
    columns: int
    left_row: int
    left_step: int
    right_step: int
    result_row: int
    fetched: int
    fetches_left: bool
    is_exact: bool
    packs: int
    instructions: str


def emit_product(
    code: Code,
    tiling: Tiling,
    width: int,
    dtype: np.dtype,
    target: Target,
    given: Operands,
    part: Count,
    parts: int,
) -> None:
    """One part of the product."""
    tile, size, lanes = tiling.tile, dtype.itemsize, target.lanes(dtype)
    instructions = (
        target.byte_products if tile.packs == 4 else "bf16" * target.has_bfloat16_products
    )
    height, depth = tiling.heights[-1], tiling.depths[-1]

    def extent(run: Run) -> Count:
        return run.size * (given.steps if run.has_steps else 1)

    counts = [given.rows if run.is_row else extent(run) for run in tiling.heads]
    is_rounded = height.has_steps and not tile.is_exact
    tall = (extent(height) + (tile.rows - 1) * is_rounded) // tile.rows
    panels = math.prod(run.size for run in tiling.heads) * over(width, tile.columns)
    # With few panels the parts would be uneven, so they take rows instead.
    is_tall = is_rounded or height.size >= 8 * parts * tile.rows
    by_rows = is_tall and panels % parts > 0 and panels < 8 * parts
    first, last = share(tall, part, parts) if by_rows else (0, tall)
    ranges = [(tile.rows, first * tile.rows, last * tile.rows)] if last != 0 else []
    done, is_first = tall * tile.rows, 1 - code.minimum(part if by_rows else 0, 1)
    for count in () if is_rounded else _lower_tiles(height, tile.rows):
        more = (extent(height) - done) // count * count
        ranges.append((count, done, done + more * is_first))  # the first part takes these too
        done = done + more
    right_step = size * (tile.columns if tile.copies else depth.right)
    own = (0, 1) if by_rows else (part, parts)

    with (
        _loops(code, [extent(run) for run in tiling.depths[:-1]]) as outer,
        code.loop(0, extent(depth), tile.depth) as k,
    ):
        length = code.value(code.minimum(extent(depth) - k, tile.depth))
        goes_on = given.adds | code.compare(sum(outer, k), "gt", 0)
        makes_pairs, trips, left_step = tile.packs > 1 and tile.copies, length, size * depth.left
        if makes_pairs:
            paired = code.at(given.room, size * tile.columns * tile.depth)
            trips, left_step = (length + 1) // 2, size * words_a_row(height.size)
            source = code.at(given.left, size * _offsets([*outer, k], tiling.depths)[0])
            with code.loop(0, size * height.size, size * lanes) as column:
                places = code.at(source, column), code.at(paired, column)
                emit_pairing(
                    code, places[0], size * depth.left, length, lanes, places[1], left_step
                )
        for heads, panel, columns in each_panel(code, counts, width, tile.columns, *own):
            at = _offsets([*heads, *outer, k], [*tiling.heads, *tiling.depths])
            right = code.at(given.right, size * (at[1] + panel * tiling.panel_stride))
            step, wide = size * depth.right, whole(columns, lanes)
            if makes_pairs:
                emit_pairing(code, right, step, length, wide, given.room, right_step)
            elif tile.copies:
                with code.loop(0, length) as n:
                    copy = code.load(code.at(right, n * step), dtype, wide)
                    code.store(code.at(given.room, n * right_step), copy)
            right = given.room if tile.copies else right
            with _loops(code, [extent(run) for run in tiling.heights[:-1]]) as counters:
                more = _offsets(counters, tiling.heights[:-1])
                left = paired if makes_pairs else code.at(given.left, size * (at[0] + more[0]))
                sums = code.at(given.result, size * (at[2] + more[2] + panel * tile.columns))
                for count, top, bottom in ranges:
                    form = _TileForm(
                        dtype, lanes, count, columns, size * height.left, left_step,
                        right_step, size * height.result, tile.fetched, tile.copies, given.is_exact,
                        tile.packs, instructions,
                    )  # fmt: skip
                    with code.loop(top, bottom, count) as row:
                        ahead = size * tiling.panel_stride + length * tile.fetched * (
                            row // tile.rows
                        )
                        code.call(
                            _tile(code.module, form), None,
                            code.at(left, row * form.left_row), right,
                            code.at(sums, row * form.result_row),
                            code.at(right, ahead), trips, goes_on,
                        )  # fmt: skip


def _lower_tiles(height: Run, rows: int) -> list[int]:
    """The heights of the tiles for what whole ones leave over."""
    if not height.has_steps or height.size % rows == 0:
        return [height.size % rows] * (height.size % rows > 0)
    least = math.gcd(height.size, rows)
    return [rows // 2 // least * least] * (rows // 2 >= 2 * least) + [least]


def _offsets(counters: Sequence[Count], runs: Sequence[Run]) -> list[Count]:
    """In the left factor, the right one and the result."""
    pairs = list(zip(counters, runs, strict=True))
    return [sum(counter * run[side] for counter, run in pairs) for side in (1, 2, 3)]


@contextlib.contextmanager
def _loops(code: Code, counts: Sequence[Count]) -> Iterator[list[Count]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(code.loop(0, count)) for count in counts]


def _multiplied(form: _TileForm, left: Value, right: Value, total: Value) -> Value:
    code = total.code
    if form.packs == 1:
        return arithmetic.fma(left, right, total)
    if form.packs == 4:
        return code.byte_products(form.instructions, total, left, right)
    if form.instructions:
        return code.pair_products(total, left, right)
    words = [code.bitcast(code.spread(x, form.lanes), UINT32) for x in (left, right)]
    for halves in ([x << 16 for x in words], [x & 0xFFFF0000 for x in words]):
        total = arithmetic.fma(*(code.bitcast(x, form.dtype) for x in halves), total)
    return total


def _tile(module: Module, form: _TileForm) -> Code:
    """The function `(left, right, result, later, depth, adds)` for one tile.

    It fetches ahead from `later` and, if `fetches_left`, the lines that the next tiles need.
    """
    if (name := ".".join(map(str, ("tile", *form)))) in module.functions:
        return module.functions[name]
    code = Code(module, name, [POINTER] * 4 + [INT64, BOOL])
    a, b, c, later, depth, adds = code.parameters
    dtype, lanes, size = form.dtype, form.lanes, form.dtype.itemsize
    counts = {start: min(lanes, form.columns - start) for start in range(0, form.columns, lanes)}
    cells = [(row, start) for row in range(form.rows) for start in counts]
    if len(counts) > form.rows:  # whichever side has fewer values stays in registers
        cells.sort(key=lambda cell: cell[1])
    # Few sums would wait for themselves, so alternate steps of the depth have their own.
    chains = max(1, min(4, _SUMS_IN_FLIGHT // len(cells)))
    zero, unroll = code.constant(0, dtype, lanes), max(_UNROLL, chains)
    sums = [{cell: code.slot(zero) for cell in cells} for _ in range(chains)]
    for row in range(form.rows):
        for offset in sorted({*range(0, size * form.columns, LINE), size * (form.columns - 1)}):
            code.prefetch(code.at(c, row * form.result_row + offset), cache=1, for_writing=True)

    def multiply(k: Count, more: int) -> None:
        lefts, rights = code.at(a, k * form.left_step), code.at(b, k * form.right_step)
        left: dict[int, Value] = {}
        right: dict[int, Value] = {}
        for row, start in cells:
            if start not in right:
                place = code.at(rights, more * form.right_step + size * start)
                vector = code.load(place, dtype, counts[start] if form.is_exact else lanes)
                right[start] = code.resized(vector, lanes)
            if row not in left:
                left[row] = code.load(
                    code.at(lefts, more * form.left_step + row * form.left_row), dtype
                )
            total = sums[more % chains][row, start]
            total.set(_multiplied(form, left[row], right[start], total.get()))

    unrolled = depth - depth % unroll
    with code.loop(0, unrolled, unroll) as k:
        for offset in range(0, unroll * form.fetched, LINE):
            code.prefetch(code.at(later, k * form.fetched + offset), cache=2, for_writing=False)
        for more in range(unroll):
            if form.fetches_left:
                place = code.at(a, (k + more) * form.left_step + LINE)
                code.prefetch(place, cache=2, for_writing=False)
            multiply(k, more)
    with code.loop(unrolled, depth) as k:
        multiply(k, 0)
    places = {
        (row, start): code.at(c, row * form.result_row + size * start) for row, start in cells
    }
    for cell, total in sums[0].items():
        total.set(sum((chain[cell].get() for chain in sums[1:]), total.get()))
    with code.when(adds):
        for cell, total in sums[0].items():
            old = code.load(places[cell], dtype, counts[cell[1]])
            total.set(total.get() + code.resized(old, lanes))
    for cell, total in sums[0].items():
        code.store(places[cell], code.resized(total.get(), counts[cell[1]]))
    return code
