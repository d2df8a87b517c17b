"""Divides a kernel's work among threads, caches and registers, and lays out its scratch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from nerv_jax.kernels.native.description import (
    Buffer,
    Kernel,
    Outer,
    Product,
    Span,
    Sweep,
    buffer_written,
    buffers_read,
    cost,
)

LINE = 64  # bytes in a cache line
# In cycles: what it takes to be worth waking a thread, and worth a meeting of threads.
_WAKING_CYCLES = 150_000
_MEETING_CYCLES = 6_000
_PRIVATE_WEIGHT_BYTES = 1 << 21  # beyond this, threads share out the weights rather than the rows
_MOST_PRIVATE_ROWS, _MOST_SHARED_ROWS = 32, 256
_PRIVATE_BLOCK_ROWS, _SHARED_BLOCK_ROWS = 96, 256
_PANEL_BYTES = 20 << 10  # of weights that stay in the first cache while rows pass


class Machine(NamedTuple):
    """The floats in a vector, the vector registers, and the threads that may be used."""

    lanes: int
    registers: int
    cores: int


class Tile(NamedTuple):
    """The sums that a product keeps in registers, and how deep it goes before it stores them."""

    rows: int
    columns: int
    depth: int


@dataclass(frozen=True)
class Division:
    """How one kernel runs.

    The rows go in `groups` of `group_rows`. Either several `teams` of one thread each take groups
    of their own from start to end, or the `members` of one team share each phase of each group.

    Attributes:
        shares_steps: whether the members also share the phases of a single step.
        block_steps: the steps in one block.
        offsets: where a weight's packed copy, or the first team's buffer, lies in the scratch.
    """

    machine: Machine
    teams: int
    members: int
    shares_steps: bool
    groups: int
    group_rows: int
    block_steps: int
    tiles: dict[Product | Outer, Tile]
    offsets: dict[Buffer, int]
    team_bytes: int
    scratch_bytes: int

    @property
    def threads(self) -> int:
        return self.teams * self.members


def divide(kernel: Kernel, machine: Machine) -> Division:
    """The choices depend on the shapes and the machine alone, so results are repeatable."""
    work, rows = kernel.work(), kernel.rows
    matrices = [item for item in work if not isinstance(item, Sweep)]
    row_cycles = sum(cycles(item, machine) for item in work)
    step_cycles = rows * sum(cycles(item, machine) for phase in kernel.loop for item in phase)
    threads = max(1, min(machine.cores, int(kernel.steps * rows * row_cycles // _WAKING_CYCLES)))
    sharers = min(threads, int(step_cycles // (_MEETING_CYCLES * max(1, len(kernel.loop)))))
    weight_bytes = 4 * sum(_multiplications(item) for item in matrices)
    if rows >= threads and (
        weight_bytes <= _PRIVATE_WEIGHT_BYTES
        or (
            kernel.loop
            and sharers < 2
            and any(not isinstance(i, Sweep) for p in kernel.loop for i in p)
        )
    ):
        teams, members = threads, 1
    elif rows > sharers and weight_bytes <= _PRIVATE_WEIGHT_BYTES:
        teams, members = min(rows, threads), 1
    else:
        teams, members = 1, sharers if sharers > 1 else threads
    is_private = weight_bytes <= _PRIVATE_WEIGHT_BYTES
    most_rows = _MOST_PRIVATE_ROWS if is_private else _MOST_SHARED_ROWS
    group_rows = _over(rows, teams * _over(rows, teams * most_rows))
    groups = _over(rows, group_rows)
    teams = min(teams, groups)
    block_rows = _PRIVATE_BLOCK_ROWS if is_private else _SHARED_BLOCK_ROWS
    block_steps = _over(kernel.steps, _over(kernel.steps, max(1, block_rows // group_rows)))

    tiles: dict[Product | Outer, Tile] = {}
    for item in matrices:
        if isinstance(item, Outer):
            tiles[item] = _best_tile(item.height, item.width, block_steps * group_rows, machine)
        else:
            is_each_step = any(item in phase for phase in kernel.loop)
            height = group_rows * (1 if is_each_step else block_steps)
            tiles[item] = _best_tile(height, item.width, item.depth, machine)

    offsets, end = {}, 0
    for item in matrices:
        if isinstance(item, Product):
            offsets[item.weight] = end
            end += _whole(
                4 * item.heads * item.depth * _whole(item.width, tiles[item].columns), LINE
            )
    first = end
    # A product on a block works in whole tiles, and may pass its last row.
    heights = {Span.STEP: group_rows, Span.STATE: 2 * group_rows}
    heights[Span.BLOCK] = block_steps * group_rows + max(
        (t.rows for t in tiles.values()), default=0
    )
    for buffer in _buffers(kernel):
        if buffer.span in heights:
            offsets[buffer] = end
            end += heights[buffer.span] * row_bytes(buffer)
    team_bytes = _whole(end - first + LINE, 2 * LINE)
    return Division(
        machine, teams, members, sharers > 1, groups, group_rows, block_steps, tiles, offsets,
        team_bytes, first + teams * team_bytes + 2 * LINE,
    )  # fmt: skip


def row_bytes(buffer: Buffer) -> int:
    """A row of scratch is an odd number of lines, so that a column spreads over the cache."""
    size = buffer.width * buffer.dtype.itemsize
    is_scratch = buffer.span in (Span.STEP, Span.BLOCK, Span.STATE)
    return (_over(size, LINE) | 1) * LINE if is_scratch else size


def cycles(item: Sweep | Product | Outer, machine: Machine) -> float:
    """About what one row of one step takes, at two vector instructions a cycle."""
    if not isinstance(item, Sweep):
        return _multiplications(item) / machine.lanes / 2
    instructions = cost(store.value for store in item.stores) + 2 * len(item.stores)
    return item.repeats * _over(item.stores[0].length, machine.lanes) * instructions / 2


def _multiplications(item: Product | Outer) -> int:
    return item.heads * item.width * (item.depth if isinstance(item, Product) else item.height)


def _best_tile(height: int, width: int, depth: int, machine: Machine) -> Tile:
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

    all_vectors = _over(width, machine.lanes)
    shapes = [
        (rows, vectors)
        for rows in range(1, min(height, 12) + 1)
        for vectors in range(1, min(all_vectors, 8) + 1)
        if rows * vectors + min(rows, vectors) + 1 <= machine.registers
    ]
    rows, vectors = min(shapes, key=total)
    columns = vectors * machine.lanes
    deepest = depth if height <= rows else max(64, _PANEL_BYTES // (4 * columns))
    return Tile(rows, columns, _over(depth, _over(depth, deepest)))


def _buffers(kernel: Kernel) -> list[Buffer]:
    items = [*kernel.start, *kernel.work(), *kernel.finish]
    tasks = [t for item in items for t in (item.stores if isinstance(item, Sweep) else [item])]
    return list(dict.fromkeys(b for t in tasks for b in (*buffers_read(t), buffer_written(t))))


def _over(size: int, part: int) -> int:
    return math.ceil(size / part)


def _whole(size: int, part: int) -> int:
    return _over(size, part) * part
