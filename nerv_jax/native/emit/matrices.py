"""Emits matrix products, as loops round tiles of sums held in registers."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nerv_jax.native.emit.multiplying import instructions_for, multiply_add
from nerv_jax.native.emit.packing import each_panel, emit_pairing
from nerv_jax.native.emit.writer import POINTER, Count, Value, Writer, share
from nerv_jax.native.kernel import Run, Tile, Tiling, over, whole, words_a_row
from nerv_jax.native.target import LINE, Target
from nerv_jax.native.terms import BOOL, INT64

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

    def extent(self, run: Run) -> Count:
        return run.size * (self.steps if run.has_steps else 1)


class _TileForm(NamedTuple):
    """All that a tile's code depends on. Strides are in bytes.

    Attributes:
        right_line: from one cache line of the right factor's columns to the next.
    """

    dtype: np.dtype
    lanes: int
    rows: int
    columns: int
    left_row: int
    left_step: int
    right_step: int
    right_line: int
    result_row: int
    fetched: int
    fetches_left: bool
    is_exact: bool
    packs: int
    instructions: str
    most_sums: int
    unroll: int


def emit_product(
    code: Writer,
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
    (*heights, height), (*depths, depth) = tiling.heights, tiling.depths
    heads = [given.rows if run.is_row else given.extent(run) for run in tiling.heads]
    # With few panels the parts would be uneven, so they take rows instead.
    panels = math.prod(run.size for run in tiling.heads) * over(width, tile.columns)
    is_tall = (height.has_steps and not tile.is_exact) or height.size >= 8 * parts * tile.rows
    by_rows = is_tall and panels % parts > 0 and panels < 8 * parts
    of_rows, of_panels = ((part, parts), (0, 1)) if by_rows else ((0, 1), (part, parts))
    ranges = _row_ranges(code, tile, height, given.extent(height), *of_rows)
    makes_pairs, packing = tile.packs > 1 and tile.copies, tiling.packing
    form = _TileForm(
        dtype, lanes, tile.rows, tile.columns,
        left_row=size * height.left,
        left_step=size * (words_a_row(height.size) if makes_pairs else depth.left),
        right_step=size * (tile.columns if tile.copies else depth.right),
        right_line=LINE * (packing.depth[0] if packing and target.has_narrow_panels else 1),
        result_row=size * height.result,
        fetched=tile.fetched, fetches_left=tile.copies, is_exact=given.is_exact,
        packs=tile.packs, instructions=instructions_for(target, tile.packs),
        most_sums=target.most_sums,
        # GCC would spill the sums of a tall tile.
        unroll=1 if target.architecture == "c" and tile.rows > 1 else _UNROLL,
    )  # fmt: skip

    def copy(source: Value, step: int, length: Value, count: int, into: Value, to: int) -> None:
        if makes_pairs:
            emit_pairing(code, source, size * step, length, count, into, to)
            return
        with code.loop(0, length) as n:
            row = code.load(code.at(source, n * (size * step)), dtype, count)
            code.store(code.at(into, n * to), row)

    with (
        _loops(code, list(map(given.extent, depths))) as outer,
        code.loop(0, given.extent(depth), tile.depth) as k,
    ):
        length = code.value(code.minimum(given.extent(depth) - k, tile.depth))
        trips = (length + 1) // 2 if makes_pairs else length
        adds = given.adds | code.compare(sum(outer, k), "gt", 0)
        if makes_pairs:
            paired = code.at(given.room, size * tile.columns * tile.depth)
            source = code.at(given.left, size * _offsets([*outer, k], tiling.depths)[0])
            with code.loop(0, size * height.size, size * lanes) as column:
                into = code.at(paired, column)
                copy(code.at(source, column), depth.left, length, lanes, into, form.left_step)
        for head, panel, columns in each_panel(code, heads, width, tile.columns, *of_panels):
            at = _offsets([*head, *outer, k], [*tiling.heads, *tiling.depths])
            right = code.at(given.right, size * (at[1] + panel * tiling.panel_stride))
            if tile.copies:
                copy(right, depth.right, length, whole(columns, lanes), given.room, form.right_step)
                right = given.room
            with _loops(code, list(map(given.extent, heights))) as counters:
                more = _offsets(counters, heights)
                left = paired if makes_pairs else code.at(given.left, size * (at[0] + more[0]))
                sums = code.at(given.result, size * (at[2] + more[2] + panel * tile.columns))
                for rows, top, bottom in ranges:
                    function = _tile(code, form._replace(rows=rows, columns=columns))
                    with code.loop(top, bottom, rows) as row:
                        fetched = length * tile.fetched * (row // tile.rows)
                        code.call(
                            function, None, code.at(left, row * form.left_row), right,
                            code.at(sums, row * form.result_row),
                            code.at(right, size * tiling.panel_stride + fetched), trips, adds,
                        )  # fmt: skip


def _row_ranges(
    code: Writer, tile: Tile, height: Run, extent: Count, part: Count, parts: int
) -> list[tuple[int, Count, Count]]:
    """For each height of tile, the rows that this part does with it."""
    is_rounded = height.has_steps and not tile.is_exact
    tall = (extent + (tile.rows - 1) * is_rounded) // tile.rows
    first, last = share(tall, part, parts)
    ranges = [(tile.rows, first * tile.rows, last * tile.rows)] if last != 0 else []
    done, is_first = tall * tile.rows, 1 - code.minimum(part, 1)
    for count in () if is_rounded else _lower_tiles(height, tile.rows):
        more = (extent - done) // count * count
        ranges.append((count, done, done + more * is_first))  # the first part takes these too
        done = done + more
    return ranges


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
def _loops(code: Writer, counts: Sequence[Count]) -> Iterator[list[Count]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(code.loop(0, count)) for count in counts]


def _tile(code: Writer, form: _TileForm) -> Writer:
    """The function `(left, right, result, later, depth, adds)` for one tile.

    It fetches ahead from `later` and, if `fetches_left`, the lines that the next tiles need.
    """
    name = ".".join(map(str, ("tile", *form)))
    return code.function(name, [POINTER] * 4 + [INT64, BOOL], lambda own: _emit_tile(own, form))


def _emit_tile(code: Writer, form: _TileForm) -> None:
    a, b, c, later, depth, adds = code.parameters
    dtype, lanes, size = form.dtype, form.lanes, form.dtype.itemsize
    counts = {start: min(lanes, form.columns - start) for start in range(0, form.columns, lanes)}
    cells = [(row, start) for row in range(form.rows) for start in counts]
    if len(counts) > form.rows:  # whichever side has fewer values stays in registers
        cells.sort(key=lambda cell: cell[1])
    # Few sums would wait for themselves, so alternate steps of the depth have their own.
    chains = max(1, min(4, over(_SUMS_IN_FLIGHT, len(cells)), form.most_sums // len(cells)))
    zero, unroll = code.constant(0, dtype, lanes), max(form.unroll, chains)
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
                line, within = divmod(size * start, LINE)
                place = code.at(rights, more * form.right_step + line * form.right_line + within)
                vector = code.load(place, dtype, counts[start] if form.is_exact else lanes)
                right[start] = code.resized(vector, lanes)
            if row not in left:
                left[row] = code.load(
                    code.at(lefts, more * form.left_step + row * form.left_row), dtype
                )
            total = sums[more % chains][row, start]
            factors = left[row], right[start]
            total.set(multiply_add(form.packs, form.instructions, *factors, total.get()))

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
