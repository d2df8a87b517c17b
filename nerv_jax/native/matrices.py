"""Emits matrix products: weights packed into panels, and tiles of sums held in registers."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from nerv_jax.native.arithmetic import Arithmetic
from nerv_jax.native.code import (
    BIT,
    INT,
    LONG,
    POINTER,
    REAL,
    VOID,
    Code,
    Index,
    long,
    share,
)
from nerv_jax.native.description import Product
from nerv_jax.native.division import LINE, Tile

_UNROLL = 2


class Matrix(NamedTuple):
    """An address, and the bytes from one head, row and column to the next.

    A packed matrix lies in panels of a tile's columns, `panel` bytes apart.
    """

    start: Any
    head: int
    row: int
    column: int = 4
    panel: int | None = None


class Shape(NamedTuple):
    """`[heads, height, depth] @ [heads, depth, width]`. An unknown height is in whole tiles."""

    heads: int
    height: Index
    depth: Index
    width: int


def packed(start: Any, product: Product, tile: Tile) -> Matrix:
    panel = 4 * tile.columns * product.depth
    return Matrix(start, panel * -(-product.width // tile.columns), 4 * tile.columns, 4, panel)


def emit_product(
    code: Code,
    matrices: tuple[Matrix, Matrix, Matrix],
    shape: Shape,
    tile: Tile,
    lanes: int,
    adds: Any,
    part: Index,
    parts: int,
    room: Any = None,
) -> None:
    """One part of `c = a @ b`, or of `c += a @ b` if `adds`. Rows of `b` may be overrun.

    If the tile `copies`, `room` is the thread's own place for a panel.
    """
    a, b, c = matrices
    tall = (
        shape.height // tile.rows
        if isinstance(shape.height, int)
        else (shape.height + (tile.rows - 1)) // tile.rows
    )
    low = shape.height % tile.rows if isinstance(shape.height, int) else 0
    panels = shape.heads * -(-shape.width // tile.columns)
    # With few panels the parts would be uneven, so they take rows instead.
    is_tall = not isinstance(tall, int) or tall >= 8 * parts
    by_rows = is_tall and panels % parts > 0 and panels < 8 * parts
    rows = share(tall, part, parts) if by_rows else (0, tall)
    with code.loop(0, shape.depth, tile.depth) as k:
        depth = long(code.minimum(shape.depth - k, tile.depth))
        goes_on = code.builder.or_(adds, code.compare(k, ">", 0))
        own = (0, panels) if by_rows else share(panels, part, parts)
        for head, panel, columns in _panels(code, shape.width, tile, own):
            left = code.at(a.start, head * a.head + k * a.column)
            right = code.at(
                b.start, head * b.head + k * b.row + panel * (b.panel or 4 * tile.columns)
            )
            sums = code.at(c.start, head * c.head + panel * (4 * tile.columns))
            right_row = 4 * tile.columns if tile.copies else b.row
            if tile.copies:
                kind = ir.VectorType(REAL, -(-columns // lanes) * lanes)
                with code.loop(0, code.variable(depth)) as n:
                    code.store(room, n * right_row, code.load(right, n * b.row, kind))
                right = room

            ranges = [(tile.rows, rows)]
            if low:  # the first part takes the short tile too
                ranges.append((low, (tall, tall + 1 - code.minimum(part if by_rows else 0, 1))))
            for height, numbers in ranges:
                strides = (a.row, a.column, right_row, c.row, tile.fetched, tile.copies)
                function = _tile(code.module, height, columns, lanes, *strides)
                with code.loop(*numbers) as number:
                    first = number * tile.rows
                    places = [code.at(left, first * a.row), right, code.at(sums, first * c.row)]
                    ahead = (b.panel or 0) + number * tile.fetched * code.variable(depth)
                    code.builder.call(function, [*places, code.at(right, ahead), depth, goes_on])


def emit_packing(
    code: Code, product: Product, weight: Any, target: Matrix, tile: Tile, part: Index, parts: int
) -> None:
    """One part of the weight's copy in panels."""
    depth, width = product.depth, product.width
    own = share(product.heads * -(-width // tile.columns), part, parts)
    for head, panel, columns in _panels(code, width, tile, own):
        step = 4 * tile.columns * (depth if product.transposed else 1)
        source = code.at(weight, head * (4 * depth * width) + panel * step)
        into = code.at(target.start, head * target.head + panel * (target.panel or 0))
        if product.transposed:
            _emit_transpose(code, source, 4 * depth, into, target.row, columns, depth)
            continue
        with code.loop(0, depth) as k:
            code.store(
                into,
                k * target.row,
                code.load(source, k * (4 * width), ir.VectorType(REAL, columns)),
            )


def _emit_transpose(
    code: Code, source: Any, source_row: int, target: Any, target_row: int, rows: int, columns: int
) -> None:
    """In squares of four, and the edges one by one."""
    four = ir.VectorType(REAL, 4)
    tall, wide = rows - rows % 4, columns - columns % 4
    with code.loop(0, wide, 4) as column, code.loop(0, tall, 4) as row:
        vectors = [code.load(source, (row + n) * source_row + column * 4, four) for n in range(4)]
        for _ in range(2):
            vectors = [
                code.shuffle(vectors[n], vectors[n + 2], lanes)
                for n in range(2)
                for lanes in ([0, 4, 1, 5], [2, 6, 3, 7])
            ]
        for n, vector in enumerate(vectors):
            code.store(target, (column + n) * target_row + row * 4, vector)
    for row_range, column_range in (((tall, rows), (0, columns)), ((0, tall), (wide, columns))):
        if range(*row_range) and range(*column_range):
            with code.loop(*row_range) as row, code.loop(*column_range) as column:
                value = code.load(source, row * source_row + column * 4, REAL)
                code.store(target, column * target_row + row * 4, value)


def _panels(
    code: Code, width: int, tile: Tile, own: tuple[Index, Index]
) -> Iterator[tuple[Index, Index, int]]:
    """Within a loop over `own` panels: the head, the panel and its width, for each width."""
    whole, rest = divmod(width, tile.columns)
    each = whole + (rest > 0)
    with code.loop(*own) as number:
        head, panel = number // each, number % each
        for relation, columns in (("<", tile.columns * (whole > 0)), ("==", rest)):
            if columns:
                is_such = code.when(code.compare(panel, relation, whole))
                with is_such if whole and rest else contextlib.nullcontext():
                    yield head, panel, columns


def _tile(
    module: Any,
    rows: int,
    columns: int,
    lanes: int,
    a_row: int,
    a_step: int,
    b_step: int,
    c_row: int,
    fetched: int,
    fetches_left: bool,
) -> Any:
    """The function `(a, b, c, later, depth, adds)` for one tile of this size and these strides.

    It fetches ahead from `later` and, if `fetches_left`, the lines of `a` that the next tiles need.
    That cannot fault, so these may lie past a buffer's end.
    """
    name = f"tile.{rows}.{columns}.{a_row}.{a_step}.{b_step}.{c_row}.{fetched}.{fetches_left}"
    if name in module.globals:
        return module.globals[name]
    code = Code(module, name, VOID, [POINTER] * 4 + [LONG, BIT])
    code.function.linkage = "internal"
    code.function.attributes.add("noinline")
    a, b, c, later, depth, adds = code.parameters
    builder, arithmetic, kind = code.builder, Arithmetic(code, lanes), ir.VectorType(REAL, lanes)
    starts = range(0, columns, lanes)
    cells = [(row, start) for row in range(rows) for start in starts]
    if len(starts) > rows:  # whichever side has fewer values stays in registers
        cells.sort(key=lambda cell: cell[1])
    sums = {cell: code.slot(kind(None)) for cell in cells}
    for row in range(rows):
        for offset in {*range(0, 4 * columns, LINE), 4 * columns - 4}:
            _prefetch(code, code.at(c, row * c_row + offset), cache=1, for_writing=True)

    def multiply(k: Index) -> None:
        left: dict[int, Any] = {}
        right: dict[int, Any] = {}
        for row, start in cells:
            if start not in right:
                right[start] = code.load(b, k * b_step + 4 * start, kind)
            if row not in left:
                left[row] = code.spread(code.load(a, k * a_step + row * a_row, REAL), lanes)
            total = builder.load(sums[row, start])
            builder.store(arithmetic.fma(left[row], right[start], total), sums[row, start])

    unrolled = depth - depth % _UNROLL
    with code.loop(0, unrolled, _UNROLL) as k:
        for offset in range(0, _UNROLL * fetched, LINE):
            _prefetch(code, code.at(later, k * fetched + offset), cache=2, for_writing=False)
        for more in range(_UNROLL):
            if fetches_left:
                _prefetch(code, code.at(a, (k + more) * a_step + LINE), cache=2, for_writing=False)
            multiply(k + more)
    with code.loop(unrolled, depth) as k:
        multiply(k)
    with code.when(adds):
        for (row, start), place in sums.items():
            old = code.load(
                c, row * c_row + 4 * start, ir.VectorType(REAL, min(lanes, columns - start))
            )
            builder.store(builder.fadd(builder.load(place), code.resized(old, lanes)), place)
    for (row, start), place in sums.items():
        code.store(
            c,
            row * c_row + 4 * start,
            code.resized(builder.load(place), min(lanes, columns - start)),
        )
    builder.ret_void()
    return code.function


def _prefetch(code: Code, address: Any, *, cache: int, for_writing: bool) -> None:
    code.call("llvm.prefetch.p0", VOID, address, INT(int(for_writing)), INT(4 - cache), INT(1))
