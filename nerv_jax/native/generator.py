"""Writes a kernel as an LLVM module: its loops over groups, blocks, steps and rows."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from nerv_jax.native import matrices, runtime
from nerv_jax.native.code import BIT, BYTE, INT, LONG, VOID, Code, Index, long, share
from nerv_jax.native.description import (
    Buffer,
    Kernel,
    Outer,
    Phase,
    Product,
    Span,
    Sweep,
    in_order,
)
from nerv_jax.native.division import LINE, Division, row_bytes
from nerv_jax.native.matrices import Matrix, Shape
from nerv_jax.native.sweeps import emit_sweep
from nerv_jax.native.threads import Team, emit_handler

_targets: dict[bytes, str] = {}


def array_shape(kernel: Kernel, buffer: Buffer, teams: int = 1) -> tuple[int, ...]:
    """The shape of an argument or a result. Each of `teams` makes a shared result of its own."""
    lead = {
        Span.SHARED: (teams,),
        Span.ROW: (kernel.rows,),
        Span.FRAME: (kernel.steps, kernel.rows),
    }
    return (*lead[buffer.span], buffer.width)


def course(kernel: Kernel) -> list[np.ndarray]:
    """The operand that follows the arguments: the count of steps, the first one, and the stride.

    With it, one module serves many lengths and both directions. A single step needs none.
    """
    way = (kernel.steps - 1, -1) if kernel.reverse else (0, 1)
    return [np.array([kernel.steps, *way], np.int32)] if kernel.steps > 1 else []


def target(kernel: Kernel, division: Division, places: Sequence[tuple[int, int]] = ()) -> str:
    """The FFI target, which takes the arguments and the `course`, and gives results and scratch.

    If arguments share an operand, `places` has the operand and the offset of each.
    """
    kernel = dataclasses.replace(kernel, steps=min(kernel.steps, 2), reverse=False)
    sweeps = [x for x in (*kernel.start, *kernel.work(), *kernel.finish) if isinstance(x, Sweep)]
    terms = list(in_order(store.value for sweep in sweeps for store in sweep.stores))
    # These compare by identity, but equal pickles mean equal structures. Terms go first, in order,
    # so that a deep one needs no recursion. The bytes are never loaded.
    key = hashlib.sha256(pickle.dumps((terms, kernel, division, places))).digest()
    if key not in _targets:
        _targets[key] = runtime.target(_module(kernel, division, places))
    return _targets[key]


def _module(kernel: Kernel, division: Division, places: Sequence[tuple[int, int]]) -> str:
    module = ir.Module()
    operands = len(kernel.arguments) + len(course(kernel))
    emit_handler(
        module,
        lambda code, team: _Generator(code, team, kernel, division).emit(),
        lambda code, team: _Generator(code, team, kernel, division).result_bytes(),
        division.threads,
        places or [(number, 0) for number in range(operands)],
        len(kernel.results) + 1,
    )
    return str(module)


@dataclass(frozen=True)
class _Place:
    """Where the loops are: the team, its group's first row and rows, and its block's steps."""

    team: Index = 0
    is_first_group: Any = None
    first_row: Index = 0
    rows: Index = 0
    first_step: Index = 0
    steps: Index = 1
    step: Index | None = None  # within the block; None for work on the whole block


class _Generator:
    def __init__(self, code: Code, team: Team, kernel: Kernel, division: Division) -> None:
        self._code, self._team, self._kernel, self._division = code, team, kernel, division
        pointers = map(team.pointer, itertools.count())
        self._arrays = {buffer: next(pointers) for buffer in kernel.arguments}
        way: list[Index] = [1, 0, 1]
        if course(kernel):
            start = next(pointers)
            numbers = (code.load(start, 4 * n, INT) for n in range(3))
            way = [code.variable(code.builder.sext(number, LONG)) for number in numbers]
        self._length, self._first_frame, self._stride = way
        self._arrays |= {buffer: next(pointers) for buffer in kernel.results}
        scratch = next(pointers)
        misfit = code.variable(code.builder.ptrtoint(scratch, LONG)) % LINE
        self._scratch = code.at(scratch, (LINE - misfit) % LINE)

    def result_bytes(self) -> list[Index]:
        division, rows = self._division, self._kernel.rows
        heights = {Span.SHARED: division.teams, Span.ROW: rows, Span.FRAME: self._length * rows}
        sizes = [heights[buffer.span] * row_bytes(buffer) for buffer in self._kernel.results]
        return [*sizes, division.scratch_bytes]

    def emit(self) -> None:
        code, division = self._code, self._division
        products = [item for item in self._kernel.work() if isinstance(item, Product)]
        products = [product for product in products if product.weight in division.offsets]
        if products:
            with self._team.phase() as part:
                for product in products:
                    weight, tile = self._arrays[product.weight], division.tiles[product]
                    matrices.emit_packing(
                        code, product, weight, self._packed(product), tile, part, division.threads
                    )
        with self._team.phase() if division.teams > 1 else contextlib.nullcontext(0) as team:
            first, last = share(division.groups, team, division.teams)
            with code.loop(first, last) as group:
                row = group * division.group_rows
                rows: Index = division.group_rows
                if self._kernel.rows % division.group_rows:
                    rows = code.minimum(rows, self._kernel.rows - row)
                self._group(_Place(team, code.compare(group, "==", first), row, rows))

    def _group(self, place: _Place) -> None:
        code, kernel, division = self._code, self._kernel, self._division
        with self._parts(True) as (part, parts):
            self._sweeps(
                kernel.start, dataclasses.replace(place, first_step=-1, step=0), part, parts
            )
            if kernel.rows % division.group_rows:
                with code.when(code.compare(part, "==", 0)):
                    self._clear_factors(place)
        blocks = (self._length + (division.block_steps - 1)) // division.block_steps
        with code.loop(0, blocks) as number:
            first, end = share(self._length, number, blocks)
            block = dataclasses.replace(place, first_step=first, steps=end - first)
            self._phases(kernel.before, block, True)
            if kernel.loop:
                self._steps(block)
            self._phases(kernel.after, block, True)
        self._phases(
            [kernel.finish], dataclasses.replace(place, first_step=self._length, step=0), True
        )

    def _steps(self, block: _Place) -> None:
        code, loop = self._code, self._kernel.loop
        if not any(isinstance(item, Product) for phase in loop for item in phase):
            with self._parts(True) as (part, parts), code.loop(0, block.steps) as step:
                sweeps = [item for item in loop[0] if isinstance(item, Sweep)]
                self._sweeps(sweeps, dataclasses.replace(block, step=step), part, parts)
        elif self._division.shares_steps:
            with code.loop(0, block.steps) as step:
                self._phases(loop, dataclasses.replace(block, step=step), True)
        else:
            with (
                self._parts(True) as (part, _),
                code.when(code.compare(part, "==", 0)),
                code.loop(0, block.steps) as step,
            ):
                self._phases(loop, dataclasses.replace(block, step=step), False)

    @contextlib.contextmanager
    def _parts(self, is_shared: bool, pieces: int = 1) -> Iterator[tuple[Index, int]]:
        if is_shared and self._division.members > 1:
            with self._team.phase(pieces) as part:
                yield part, self._division.members * pieces
        else:
            yield 0, 1

    def _phases(self, phases: Sequence[Phase], place: _Place, is_shared: bool) -> None:
        for phase in filter(None, phases):
            pieces = {item: self._division.pieces(item) for item in phase}
            for count in dict.fromkeys(pieces.values()):
                with self._parts(is_shared, count) as (part, parts):
                    for item in (item for item in pieces if pieces[item] == count):
                        self._item(item, place, part, parts)

    def _item(self, item: Sweep | Product | Outer, place: _Place, part: Index, parts: int) -> None:
        if isinstance(item, Sweep):
            self._sweeps([item], place, part, parts)
        elif isinstance(item, Product):
            self._product(item, place, part, parts)
        else:
            self._outer(item, place, part, parts)

    def _sweeps(self, sweeps: Sequence[Sweep], place: _Place, part: Index, parts: int) -> None:
        code = self._code
        steps = (0, place.steps) if place.step is None else None
        for sweep in sweeps:
            with (
                code.loop(*steps) if steps else contextlib.nullcontext(place.step) as step,
                code.loop(*share(place.rows, part, parts)) as row,
            ):
                address = functools.partial(self._row, dataclasses.replace(place, step=step), row)
                emit_sweep(code, sweep, self._division.machine.lanes, address)

    def _product(self, product: Product, place: _Place, part: Index, parts: int) -> None:
        division = self._division
        height = division.group_rows * (place.steps if place.step is None else 1)
        operand = self._matrix(product.operand, place, product.depth)
        result = self._matrix(product.result, place, product.width)
        matrices.emit_product(
            self._code, (operand, self._packed(product), result),
            Shape(product.heads, height, product.depth, product.width),
            division.tiles[product], division.machine.lanes, BIT(0), part, parts,
        )  # fmt: skip

    def _outer(self, outer: Outer, place: _Place, part: Index, parts: int) -> None:
        code, division = self._code, self._division
        left = self._matrix(outer.left, place, outer.height)
        start = code.at(self._arrays[outer.total], place.team * row_bytes(outer.total))
        total = Matrix(start, 4 * outer.height * outer.width, 4 * outer.width)
        is_first = code.builder.and_(place.is_first_group, code.compare(place.first_step, "==", 0))
        right = self._matrix(outer.right, place, outer.width)
        matrices.emit_product(
            code, (left._replace(row=4, column=left.row), right, total),
            Shape(outer.heads, outer.height, place.steps * division.group_rows, outer.width),
            division.tiles[outer], division.machine.lanes, code.builder.not_(is_first), part, parts,
            code.at(self._scratch, self._team.thread * division.room_bytes),
        )  # fmt: skip

    def _clear_factors(self, place: _Place) -> None:
        """A short group leaves rows unwritten, and they must add nothing to an outer product."""
        division = self._division
        outers = [item for item in self._kernel.work() if isinstance(item, Outer)]
        for buffer in dict.fromkeys(b for outer in outers for b in (outer.left, outer.right)):
            size = division.block_steps * division.group_rows * row_bytes(buffer)
            start = self._row(place, 0, buffer, True)
            self._code.call("llvm.memset.p0.i64", VOID, start, BYTE(0), long(size), BIT(0))

    def _row(self, place: _Place, row: Index, buffer: Buffer, for_writing: bool) -> Any:
        kernel, division, step = self._kernel, self._division, place.step or 0
        count = place.first_step + step
        if buffer in self._arrays:
            number: Index = 0 if buffer.span == Span.SHARED else place.first_row + row
            if buffer.span == Span.FRAME:
                number += (self._first_frame + self._stride * count) * kernel.rows
            return self._code.at(self._arrays[buffer], number * row_bytes(buffer))
        if buffer.span == Span.STATE:
            row += (count + int(for_writing)) % 2 * division.group_rows
        elif buffer.span == Span.BLOCK:
            row += step * division.group_rows
        start = division.offsets[buffer] + place.team * division.team_bytes
        return self._code.at(self._scratch, start + row * row_bytes(buffer))

    def _matrix(self, buffer: Buffer, place: _Place, head_columns: int) -> Matrix:
        return Matrix(self._row(place, 0, buffer, False), 4 * head_columns, row_bytes(buffer))

    def _packed(self, product: Product) -> Matrix:
        offset = self._division.offsets.get(product.weight)
        start = self._arrays[product.weight]  # without a place in the scratch, it comes packed
        if offset is not None:
            start = self._code.at(self._scratch, offset)
        return matrices.packed(start, product, self._division.tiles[product])
