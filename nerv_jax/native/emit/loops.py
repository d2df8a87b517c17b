"""Emits a kernel's loops over groups of rows, blocks and steps."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nerv_jax.native.emit import matrices, nests
from nerv_jax.native.emit.threads import Team
from nerv_jax.native.emit.writer import Count, Value, Writer, share
from nerv_jax.native.kernel import Kernel, Packing
from nerv_jax.native.passes.sharing import Phase, is_scalar, phases
from nerv_jax.native.program import (
    Assign,
    Item,
    Nest,
    Product,
    Program,
    While,
    arrays_used,
    assigns,
    products,
)
from nerv_jax.native.tensors import domain
from nerv_jax.native.terms import BOOL, Array, Axis, Home, Index, Read, Substitution, number, read


class Given(NamedTuple):
    """A call: where the arguments, the results and the packed weights begin, and its steps.

    Attributes:
        backwards: 1 for a loop that runs from the last frame to the first, and otherwise 0.
    """

    starts: Mapping[Array | Packing, Value]
    scratch: Value
    length: Value
    backwards: Count = 0


def emit_loops(code: Writer, team: Team, kernel: Kernel, given: Given) -> None:
    """The weights are packed by now, and all totals but the `opened_totals` are zero."""
    _Loops(code, team, kernel, given).emit()


def opened_totals(program: Program) -> set[Array]:
    """Those that one product makes whole, and so need no zeros to start from."""
    writers = Counter(assign.array for assign in assigns(program.items))
    return {
        p.assign.array
        for p in products(program.blocked)
        if p.is_total and writers[p.assign.array] == 1
        if math.prod(a.size for a in p.assign.place.axes) == math.prod(p.assign.array.shape)
    }


class _Place(NamedTuple):
    """Where the loops are: the team, its group's first row and rows, and its block's steps."""

    team: Count
    is_first_group: Value
    first_row: Count
    rows: Count
    first_step: Count = 0
    steps: Count = 1
    step: Count | None = 0  # within the block; None for work on the whole block
    slot: Count = 0  # which of a relay's copies of a block's arrays


class _Loops:
    def __init__(self, code: Writer, team: Team, kernel: Kernel, given: Given) -> None:
        self._code, self._team, self._kernel = code, team, kernel
        self._program, self._division = kernel.program, kernel.division
        self._length, self._backwards, self._scratch = given.length, given.backwards, given.scratch
        self._starts = dict(given.starts) | {
            array: code.room(layout.size * array.dtype.itemsize, array.dtype)
            for array, layout in kernel.layouts.items()
            if array not in kernel.offsets
        }
        self._opened = opened_totals(kernel.program)

    def emit(self) -> None:
        code, kernel, division = self._code, self._kernel, self._division
        with (
            code.when(self._length > 0),
            self._team.phase() if division.teams > 1 else contextlib.nullcontext(0) as team,
        ):
            first, last = share(kernel.groups, team, division.teams)
            with code.loop(first, last) as group:
                row = group * division.group_rows
                rows: Count = division.group_rows
                if self._program.rows % division.group_rows:
                    rows = code.minimum(rows, self._program.rows - row)
                self._group(_Place(team, code.compare(group, "eq", first), row, rows))

    def _group(self, place: _Place) -> None:
        code, program, division = self._code, self._program, self._division
        blocks = (self._length + (division.block_steps - 1)) // division.block_steps
        if division.relay:
            self._relay(place, blocks)
            return
        self._stage(program.start, place, True)
        if program.blocked:
            with code.loop(0, blocks) as number:
                self._block(place, number, blocks, range(len(program.parts)))
        else:
            self._steps(program.looped, place._replace(steps=self._length, step=None))
        self._stage(program.finish, place, True)

    def _relay(self, place: _Place, blocks: Value) -> None:
        code, program, threads = self._code, self._program, self._division.threads
        edges = itertools.pairwise((0, *self._division.relay, len(program.parts)))
        with self._team.phase() as part, code.when(code.compare(part, "eq", 0)):
            self._stage(program.start, place, False)
        with code.loop(0, blocks + (threads - 1)) as turn, self._team.phase() as part:
            for behind, own in enumerate(edges):
                number = code.value(turn) - behind
                with code.when(
                    code.compare(part, "eq", behind) & (number >= 0) & (number < blocks)
                ):
                    self._block(place._replace(slot=number % threads), number, blocks, range(*own))
        with self._team.phase() as part, code.when(code.compare(part, "eq", 0)):
            self._stage(program.finish, place, False)

    def _block(self, place: _Place, number: Count, blocks: Count, parts: range) -> None:
        first, end = (self._length * (number + n) // blocks for n in (0, 1))
        block = place._replace(first_step=first, steps=end - first, step=None)
        for index in parts:
            if index % 2:
                self._steps(self._program.parts[index], block)
            else:
                self._stage(self._program.parts[index], block, True)

    def _steps(self, loop: Sequence[Item], block: _Place) -> None:
        code, division = self._code, self._division
        if not loop:
            return
        own = phases(self._kernel, loop, division.members, division.group_rows)
        first = own[0].items[0]
        if len(own) == 1 and isinstance(first, Nest) and own[0].axes[0] in (None, first.row):
            self._phase(own[0], block, True)  # the members never need to meet
        elif division.shares_steps:
            with code.loop(0, block.steps) as step:
                self._stage(loop, block._replace(step=step), True)
        else:
            with self._parts(True, False), code.loop(0, block.steps) as step:
                self._stage(loop, block._replace(step=step), False)

    @contextlib.contextmanager
    def _parts(self, meets: bool, is_cut: bool, pieces: int = 1) -> Iterator[tuple[Count, int]]:
        """A part and the number of parts. What is not cut is done by whoever takes the first."""
        if not meets or self._division.members == 1:
            yield 0, 1
            return
        with (
            self._team.phase(pieces) as part,
            self._code.when(is_cut or self._code.compare(part, "eq", 0)),
        ):
            yield (part, self._division.members * pieces) if is_cut else (0, 1)

    def _stage(self, items: Sequence[Item], place: _Place, meets: bool) -> None:
        members = self._division.members if meets else 1
        for phase in phases(self._kernel, items, members, self._division.group_rows):
            self._phase(phase, place, meets)

    def _phase(self, phase: Phase, place: _Place, meets: bool) -> None:
        code, tilings = self._code, self._kernel.tilings
        if isinstance(phase.items[0], Product):
            own = products(phase.items)
            self._clear_spare_rows(own, place, meets)
            for pieces in dict.fromkeys(tilings[product].pieces for product in own):
                with self._parts(meets, True, pieces) as (part, parts):
                    for product in (p for p in own if tilings[p].pieces == pieces):
                        self._product(product, place, part, parts)
            return
        if is_scalar(phase.items[0]) and phase.items[0] in self._program.blocked:
            with self._parts(meets, False):
                self._along_time(assigns(phase.items), place)
            return
        with self._parts(meets, phase.is_shared) as (part, parts), self._each_step(place) as now:
            for item, axis in zip(*phase, strict=True):
                if isinstance(item, While):
                    with code.repeat() as go_on_if:
                        go_on_if(nests.load(code, self._start(now, item.flag), BOOL, 1))
                        self._stage(item.body, now, False)
                    continue
                assert isinstance(item, Nest)
                ranges: dict[Axis, tuple[Count, Count]] = {}
                if item.row:
                    ranges[item.row] = 0, place.rows
                if axis and parts > 1:
                    ranges[axis] = share(ranges.get(axis, (0, axis.size))[1], part, parts)
                self._nest(item, now, ranges)

    @contextlib.contextmanager
    def _each_step(self, place: _Place) -> Iterator[_Place]:
        if place.step is not None:
            yield place
            return
        with self._code.loop(0, place.steps) as step:
            yield place._replace(step=step)

    def _nest(self, nest: Nest, place: _Place, ranges: dict[Axis, tuple[Count, Count]]) -> None:
        starts = {array: self._start(place, array) for array in arrays_used(nest)}
        self._apart(nest, nests.Surroundings(starts, place.first_row, ranges))

    def _apart(self, nest: Nest, around: nests.Surroundings) -> None:
        with self._code.apart():
            nests.emit_nest(self._code, self._kernel, nest, around)

    def _along_time(self, scalars: Sequence[Assign], block: _Place) -> None:
        """As a nest over the block's steps, on arrays that have those as a further axis."""
        kernel, time = self._kernel, Axis(0, max(2, self._division.block_steps))
        arrays: dict[Array, Array] = {}

        def timed(place: Read) -> Read:
            array, layout = place.array, kernel.layout_of(place.array)
            if not (layout.lasts_block or array.home in (Home.FRAME, Home.OUTPUT)):
                return place
            arrays[view := Array(array.dtype, (time.size, layout.size), Home.CONSTANT)] = array
            return read(view, (Index.of(time), kernel.flat(place)))

        change = Substitution(
            {x: timed(x) for x in dict.fromkeys(x for a in scalars for x in a.reads)}
        )
        own = tuple(
            Assign(place.array, place.indices, change.term(a.value), (time,), a.how, a.adds)
            for a, place in ((assign, timed(assign.place)) for assign in scalars)
        )
        nest = Nest(own, (time,), time)
        starts = {a: self._start(block, arrays.get(a, a)) for a in arrays_used(nest)}
        self._apart(nest, nests.Surroundings(starts, 0, {time: (0, block.steps)}))

    def _clear_spare_rows(self, own: list[Product], place: _Place, meets: bool) -> None:
        """A short group leaves rows unwritten, and they must add nothing to a total."""
        summing = (product for product in own if product.assign.row in product.depth)
        factors = dict.fromkeys(x.array for p in summing for x in (p.left, p.right))
        if not factors or not self._program.rows % self._division.group_rows:
            return
        with self._parts(meets, False), self._each_step(place) as now:
            for array in factors:
                axes, indices = domain(array.shape)
                row = indices[self._program.row_axes[array]].axis
                assert row
                zeros = Assign(array, indices, number(0, array.dtype), axes, row=row)
                nest = Nest((zeros,), axes, None if axes[-1] == row else axes[-1])
                self._nest(nest, now, {row: (place.rows, self._division.group_rows)})

    def _product(self, product: Product, place: _Place, part: Count, parts: int) -> None:
        code, kernel, tiling = self._code, self._kernel, self._kernel.tilings[product]
        dtype = product.assign.value.dtype
        row = next((run for run in tiling.heads if run.is_row), None)
        starts = []
        for side, own in enumerate((product.left, product.right, product.assign.place), 1):
            if side == 2 and tiling.packing:
                start, offset = self._starts[tiling.packing], 0
            else:
                start, offset = self._start(place, own.array), kernel.flat(own).offset
            rows = place.first_row * row[side] if row and not own.array.is_own else 0
            starts.append(code.at(start, dtype.itemsize * (rows + offset)))
        adds = code.constant(product.assign.adds, BOOL)
        if product.assign.array in self._opened:
            adds = code.compare(place.first_step, "gt", 0)
            adds = adds if row else adds | ~place.is_first_group
        room = code.at(self._scratch, self._team.thread * kernel.room_bytes)
        is_exact = product.has_weight and not tiling.packing
        left, right, result = starts
        given = matrices.Operands(
            left, right, result, place.steps, place.rows, adds, room, is_exact
        )
        matrices.emit_product(
            code, tiling, product.width.size, dtype, kernel.target, given, part, parts
        )

    def _mirrored(self, number: Count, last: Count) -> Count:
        """`last - number` in a loop that runs backwards."""
        return self._backwards * last + (1 - 2 * self._backwards) * number

    def _start(self, place: _Place, array: Array) -> Value:
        """Where the array begins at this step, or for the block. Steps lie in the frames' order."""
        code, kernel, step = self._code, self._kernel, place.step
        step = 0 if step is None else self._mirrored(step, place.steps - 1)
        layout = kernel.layout_of(array)
        size = layout.size * array.dtype.itemsize
        if array in kernel.offsets:
            teams = self._division.threads * kernel.room_bytes + place.team * kernel.team_bytes
            start = code.at(code.at(self._scratch, teams), kernel.offsets[array])
            steps = place.slot * self._division.block_steps + step
            return code.at(start, steps * size) if layout.lasts_block else start
        if array.home in (Home.FRAME, Home.OUTPUT):
            frame = self._mirrored(place.first_step, self._length - place.steps) + step
            return code.at(self._starts[array], frame * size)
        return code.at(self._starts[array], place.team * size * kernel.is_for_each_team(array))
