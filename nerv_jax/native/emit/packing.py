"""Emits the copies of a product's factors into panels, in which tiles read them in order."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from nerv_jax.native.emit import arithmetic
from nerv_jax.native.emit.nests import load
from nerv_jax.native.emit.writer import Count, Value, Writer, share
from nerv_jax.native.kernel import Packing, over
from nerv_jax.native.terms import FLOAT32, UINT32


def emit_packing(
    code: Writer, packing: Packing, weight: Value, target: Value, part: Count, parts: int
) -> None:
    """One part of the weight's copy in panels."""
    (depth, down), (width, along) = packing.depth, packing.width
    dtype = packing.weight.dtype
    old, new = dtype.itemsize, max(4, dtype.itemsize)
    sizes = [size for size, _ in packing.outer]

    packs, within = packing.packs, down // packing.packs  # from one part of a word to the next

    def elements(start: Value, offset: Count, lanes: int) -> Value:
        value = load(code, code.at(start, old * offset), dtype, lanes)
        return arithmetic.to_bfloat16(value) if packing.rounds else value

    def read(start: Value, k: Count, column: Count, lanes: int) -> Value:
        """Along the width if that lies together, and otherwise along the depth."""
        offset = k * down + column * along
        if along == 1 or lanes == 1:
            return _words([elements(start, offset + n * within, lanes) for n in range(packs)])
        run = elements(start, offset, packs * lanes)
        return _words([code.shuffle(run, run, range(n, run.lanes, packs)) for n in range(packs)])

    def write(start: Value, k: Count, column: Count, value: Value) -> None:
        code.store(code.at(start, new * (k * packing.columns + column)), value)

    for heads, panel, columns in each_panel(code, sizes, width, packing.columns, part, parts):
        place = packing.offset + panel * (packing.columns * along)
        number: Count = 0
        for head, (size, stride) in zip(heads, packing.outer, strict=True):
            place, number = place + head * stride, number * size + head
        number = number * over(width, packing.columns) + panel
        source = code.at(weight, old * place)
        into = code.at(target, number * (new * depth * packing.columns))
        if along == 1:
            with code.loop(0, depth) as k:
                write(into, k, 0, read(source, k, 0, columns))
            continue
        # Transposed, in squares of four, and the edges one by one.
        wide, deep = (columns - columns % 4, depth - depth % 4) if down == packs else (0, 0)
        if wide and deep:
            with code.loop(0, deep, 4) as k, code.loop(0, wide, 4) as column:
                square = _transposed(code, [read(source, k, column + n, 4) for n in range(4)])
                for n, vector in enumerate(square):
                    write(into, k + n, column, vector)
        for across, span in (((wide, columns), (0, depth)), ((0, wide), (deep, depth))):
            if range(*across) and range(*span):
                with code.loop(*across) as column, code.loop(*span) as k:
                    write(into, k, column, read(source, k, column, 1))


def _transposed(code: Writer, vectors: list[Value]) -> list[Value]:
    for _ in range(2):
        vectors = [
            code.shuffle(vectors[n], vectors[n + 2], lanes)
            for n in range(2)
            for lanes in ([0, 4, 1, 5], [2, 6, 3, 7])
        ]
    return vectors


def emit_pairing(
    code: Writer, source: Value, step: int, rows: Value, lanes: int, target: Value, target_step: int
) -> None:
    """Rows of `lanes` rounded floats, `step` bytes apart, two to a word. A last one gets zeros."""
    with code.loop(0, (rows + 1) // 2) as k:
        second = code.minimum(2 * k + 1, rows - 1)
        low, high = (code.load(code.at(source, n * step), FLOAT32, lanes) for n in (2 * k, second))
        high = code.select(code.compare(2 * k + 1, "lt", rows), high, 0)
        code.store(code.at(target, k * target_step), _words([low, high]))


def _words(parts: Sequence[Value]) -> Value:
    """One float, two rounded ones or four bytes to a word, with the first in the lowest bits."""
    code = parts[0].code
    if len(parts) == 4:
        wide = (code.cast(code.cast(x, np.dtype("u1")), UINT32) for x in parts)
        return functools.reduce(operator.or_, (x << 8 * n for n, x in enumerate(wide)))
    if len(parts) == 2:
        return code.bitcast(parts[0], UINT32) >> 16 | code.bitcast(parts[1], UINT32)
    return parts[0]


def each_panel(
    code: Writer, heads: Sequence[Count], width: int, columns: int, part: Count, parts: int
) -> Iterator[tuple[list[Count], Count, int]]:
    """Within a loop over one part's panels: the heads, the panel and its width, for each width."""
    full, rest = divmod(width, columns)
    each = full + (rest > 0)
    with code.loop(*share(math.prod(heads) * each, part, parts)) as number:
        panel, number, places = number % each, number // each, list[Count]()
        for count in reversed(heads):
            places.insert(0, number % count)
            number = number // count
        for relation, own in (("lt", columns * (full > 0)), ("eq", rest)):
            if own:
                with code.when(not (full and rest) or code.compare(panel, relation, full)):
                    yield places, panel, own
