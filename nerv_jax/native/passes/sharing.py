"""Divides a kernel's work among threads, and its rows and steps into parts that fit the caches."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from nerv_jax.native.kernel import Division, Kernel, over, whole
from nerv_jax.native.passes import costs
from nerv_jax.native.program import (
    Item,
    Nest,
    Product,
    While,
    arrays_used,
    arrays_written,
    nests,
    products,
)
from nerv_jax.native.terms import FLOAT32, Array, Axis, Home

_WAKING_CYCLES = 150_000  # of work that make it worth waking a thread
_MEETING_CYCLES = 500  # for threads to wait for each other, and fetch each other's results
_HANDING_RATE = 4  # bytes a cycle, from one core's cache to another's
_PRIVATE_WEIGHT_BYTES = 2 << 20  # beyond this, threads share out the columns rather than the rows
_ENOUGH_ROWS, _MOST_PRIVATE_ROWS, _MOST_SHARED_ROWS = 16, 32, 256
_PRIVATE_BLOCK_ROWS, _SHARED_BLOCK_ROWS = 96, 256
_SCALAR_BLOCK_STEPS = 512
_TILE_ROWS = 6  # usually, so that a short block leaves no rows over
# With more weights than one core's cache holds, even a single frame gains from shared columns.
_RELAY_BYTES, _RELAY_ROWS, _MOST_RELAYED = 1 << 20, 24, 4
_GROUP_BYTES = 32 << 10


class Phase(NamedTuple):
    """Items between two meetings of a team: products, or nests that are cut along `axes`."""

    items: list[Item]
    axes: list[Axis | None]

    @property
    def is_shared(self) -> bool:
        return isinstance(self.items[0], Product) or self.axes[0] is not None


def share_among_threads(kernel: Kernel) -> Kernel:
    program = kernel.program
    totals = (a for a in program.results if a.home == Home.TOTAL and a not in program.row_axes)
    shared_bytes = max(costs.matrix_bytes(program.work), sum(map(_bytes, totals)))
    is_private = shared_bytes <= _PRIVATE_WEIGHT_BYTES
    # With enough rows each, a stream's threads do better to read all the weights than to meet.
    is_tall = kernel.keeps_weights and program.rows >= _ENOUGH_ROWS * kernel.target.threads
    teams, members, shares_steps = _threads(kernel, is_private or is_tall)
    rows = _group_rows(kernel, teams, members, is_private)
    steps = _block_steps(kernel, rows, is_private)
    division = Division(min(teams, over(program.rows, rows)), members, shares_steps, rows, steps)
    relay, time = _relay(kernel) if kernel.keeps_weights else ((), math.inf)
    if (
        relay
        and shared_bytes <= _RELAY_BYTES
        and time < _time(kernel, teams, members, shares_steps)
    ):
        steps = max(1, _RELAY_ROWS // program.rows)
        division = Division(group_rows=program.rows, block_steps=steps, relay=relay)
    return dataclasses.replace(kernel, division=division)


def least_shared_steps(kernel: Kernel, cycles: int) -> float:
    """Of a call that gives its threads at least so many cycles to share."""
    if kernel.division.relay:
        return max(3 * kernel.division.block_steps, cycles / step_cycles(kernel))
    # Even a call of one step must pass over the weights.
    reading = costs.cycles(products(kernel.program.work), kernel.target, 0, 0, 1)
    return 0 if reading >= cycles else cycles / step_cycles(kernel)


def _relay(kernel: Kernel) -> tuple[tuple[int, ...], float]:
    """The best places at which threads take over, and the cycles of a step then."""
    program = kernel.program
    cycles = [
        costs.cycles(part, kernel.target, program.rows, steps, 1) / steps
        for part, steps in zip(program.parts, itertools.cycle((_RELAY_ROWS, 1)), strict=False)
    ]

    def time(cuts: tuple[int, ...]) -> float:
        edges = itertools.pairwise((0, *cuts, len(cycles)))
        return max(sum(cycles[start:stop]) for start, stop in edges) * (1 + 0.1 * len(cuts))

    counts = range(min(_most_threads(kernel), _MOST_RELAYED if len(cycles) < 16 else 2))
    best = min(
        (c for n in counts for c in itertools.combinations(range(1, len(cycles)), n)), key=time
    )
    return best, time(best)


def step_cycles(kernel: Kernel) -> float:
    """For one thread to do all rows."""
    return _time(kernel, 1, 1, False)


def _most_threads(kernel: Kernel) -> int:
    """How many threads have enough work to be worth waking."""
    worth = int(kernel.program.steps * step_cycles(kernel) // _WAKING_CYCLES)
    return max(1, min(kernel.target.threads, worth))


def can_share_steps(kernel: Kernel) -> bool:
    """Members could not agree on when an inner loop ends, as one of them changes its flag."""
    return not any(isinstance(item, While) for item in kernel.program.looped)


def phases(kernel: Kernel, items: Sequence[Item], members: int, rows: int) -> list[Phase]:
    """Nests that are all cut along the rows need no meeting between them, nor do uncut ones."""
    found, blocked = list[Phase](), set(kernel.program.blocked)
    for item in items:
        axis = _cut(kernel, item, members, rows) if isinstance(item, Nest) else None
        if found and _continues(found[-1], item, axis, item in blocked):
            found[-1].items.append(item)
            found[-1].axes.append(axis)
        else:
            found.append(Phase([item], [axis]))
    return found


def is_scalar(item: Item) -> bool:
    """Whether, on a block, its vectors can lie along time. It is then a phase of its own."""
    return isinstance(item, Nest) and all(assign.is_scalar for assign in item.assigns)


def _continues(phase: Phase, item: Item, axis: Axis | None, is_blocked: bool) -> bool:
    last = phase.items[-1]
    if isinstance(last, Product) or isinstance(item, Product):
        is_apart = set(arrays_written(*phase.items)).isdisjoint(arrays_used(item))
        is_apart &= set(arrays_written(item)).isdisjoint(arrays_used(*phase.items))
        return type(last) is type(item) and is_apart
    if is_blocked and (is_scalar(last) or is_scalar(item)):
        return False
    if isinstance(last, Nest) and isinstance(item, Nest) and axis:
        return axis == item.row and phase.axes[-1] is not None and phase.axes[-1] == last.row
    return axis is None and phase.axes[-1] is None


def _cut(kernel: Kernel, nest: Nest, members: int, rows: int) -> Axis | None:
    """The axis along which members share the nest."""
    if members == 1:
        return None
    free = [a for a in nest.assigns[0].axes if all(x.is_apart_along(a) for x in nest.assigns)]
    if nest.row in free and rows >= members:
        return nest.row
    if costs.nest_cycles(nest, kernel.target, rows) < 4 * _MEETING_CYCLES:
        return None
    # A part's size is not known ahead, so a cut across vectors would leave single elements.
    long = (axis for axis in free if axis != nest.row and axis.size >= members)
    return min(long, key=lambda axis: axis == nest.vector, default=None)


def _threads(kernel: Kernel, may_copy_weights: bool) -> tuple[int, int, bool]:
    """The teams, the members of each, and whether these share single steps."""
    most, program = _most_threads(kernel), kernel.program
    teams = min(most, program.rows) if may_copy_weights else 1
    ways = [(1, 1, False), (teams, 1, False), (1, most, False)]
    if can_share_steps(kernel):
        ways += [(1, members, True) for members in range(2, most + 1)]
    return min(ways, key=lambda way: _time(kernel, *way))


def _time(kernel: Kernel, teams: int, members: int, shares_steps: bool) -> float:
    program = kernel.program
    rows = over(program.rows, teams)
    steps = min(program.steps, over(_SHARED_BLOCK_ROWS, rows))

    def stage(items: Sequence[Item], times: int, threads: int) -> float:
        own = phases(kernel, items, threads, rows)
        shared = [item for phase in own if phase.is_shared for item in phase.items]
        alone = [item for phase in own if not phase.is_shared for item in phase.items]
        handed = {x for x in arrays_used(*alone) if x.is_own}.intersection(arrays_used(*shared))
        return (
            times * sum(map(_bytes, handed)) / _HANDING_RATE * (threads > 1)
            + costs.cycles(shared, kernel.target, rows, times, threads)
            + costs.cycles(alone, kernel.target, rows, times, 1)
            + len(own) * _MEETING_CYCLES * (threads > 1)
        )

    block = stage(program.blocked, steps, members)
    step = stage(program.looped, 1, members if shares_steps else 1)
    # Rows need no meetings, which a busy machine makes dearer than the model knows.
    return (block / steps + step) * (1.1 if members > 1 else 1)


def _group_rows(kernel: Kernel, teams: int, members: int, is_private: bool) -> int:
    """As many as fit the first cache, but enough for tiles to use a weight well."""
    program = kernel.program
    own = (array for array in arrays_used(*program.work) if array.is_own)
    row_bytes = sum(_bytes(array) for array in own if array in program.row_axes)
    row_bytes = (row_bytes + costs.matrix_bytes(program.work, by_rows=True)) // program.rows
    most = max(members, _GROUP_BYTES // max(1, row_bytes))
    if any(p.assign.row in (*p.height, *p.depth) for p in products(program.work)):
        most = max(most, _MOST_PRIVATE_ROWS if is_private else _MOST_SHARED_ROWS)
    rows = over(program.rows, teams * over(program.rows, teams * most))
    lanes = kernel.target.lanes(FLOAT32)
    is_along_rows = any(nest.order == (nest.row,) for nest in nests(program.work))
    return min(program.rows, whole(rows, lanes)) if is_along_rows and rows > 2 * lanes else rows


def _block_steps(kernel: Kernel, rows: int, is_private: bool) -> int:
    program = kernel.program
    blocked = program.blocked
    # A power of two for short loops, so that nearby lengths divide alike and share their code.
    most = 1 << (program.steps - 1).bit_length()
    if not blocked:
        return 1

    def height(product: Product) -> int:
        axes = product.depth if product.is_total else product.height
        return math.prod(rows if axis == product.assign.row else axis.size for axis in axes)

    wanted = _PRIVATE_BLOCK_ROWS if is_private else _SHARED_BLOCK_ROWS
    step_bytes = sum(
        _bytes(array) * rows // program.rows if array in program.row_axes else _bytes(array)
        for array in arrays_used(*blocked)
        if array.is_own
    )
    wanted = min((wanted // height(p) for p in products(blocked)), default=_SCALAR_BLOCK_STEPS)
    fitting = kernel.target.block_bytes // max(1, step_bytes)
    return max(1, min(wanted, most, fitting // _TILE_ROWS * _TILE_ROWS or fitting))


def _bytes(array: Array) -> int:
    return math.prod(array.shape) * array.dtype.itemsize
