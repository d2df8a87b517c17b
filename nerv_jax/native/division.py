"""Divides a kernel's work among threads, caches and registers, and lays out its scratch."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from nerv_jax.native.costs import CACHED_BYTES, Machine, matrix_bytes, phase_cycles
from nerv_jax.native.description import (
    Buffer,
    Kernel,
    Outer,
    Product,
    Span,
    Sweep,
    buffer_written,
    buffers_read,
)

LINE = 64  # bytes in a cache line
_WAKING_CYCLES = 150_000  # of work that make it worth waking a thread
_PRIVATE_WEIGHT_BYTES = 2 << 20  # beyond this, threads share out the columns rather than the rows
_MOST_PRIVATE_ROWS, _MOST_SHARED_ROWS = 32, 256
_PRIVATE_BLOCK_ROWS, _SHARED_BLOCK_ROWS = 96, 256
_TILES_A_COPY = 8  # that must read a panel to pay for copying it
_MOST_PIECES, _PIECE_PANELS, _PIECE_BYTES = 16, 8, 1 << 18
# Of an operand that stays in a cache while the other passes: the first, but with 16 lanes the
# second, since what the first holds of so wide a panel does not pay for storing the sums.
_PANEL_BYTES, _WIDE_PANEL_BYTES = 20 << 10, 88 << 10


class Tile(NamedTuple):
    """The sums that a product keeps in registers, and how deep it goes before it stores them.

    For each step of its depth, it fetches `fetched` bytes of the weight's next panel ahead. If it
    `copies`, the factors are not packed, and it gathers each panel of the right one before use.
    """

    rows: int
    columns: int
    depth: int
    fetched: int = 0
    copies: bool = False


@dataclass(frozen=True)
class Division:
    """How one kernel runs.

    The rows go in `groups` of `group_rows`. Either several `teams` of one thread each take groups
    of their own from start to end, or the `members` of one team share each phase of each group.

    Attributes:
        shares_steps: whether the members also share the phases of a single step.
        block_steps: the most steps in one block.
        offsets: where a weight's packed copy, or the first team's buffer, lies in the scratch.
        room_bytes: each thread's room for copies of panels. The rooms begin the scratch.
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
    room_bytes: int
    team_bytes: int
    scratch_bytes: int

    @property
    def threads(self) -> int:
        return self.teams * self.members

    def pieces(self, item: Sweep | Product | Outer) -> int:
        """Into how many parts each member's share of the item is cut."""
        if isinstance(item, Sweep) or matrix_bytes([item]) < self.members * _PIECE_BYTES:
            return 1
        panels = item.heads * _over(item.width, self.tiles[item].columns)
        return max(1, min(_MOST_PIECES, panels // (self.members * _PIECE_PANELS)))


def divide(kernel: Kernel, machine: Machine) -> Division:
    """The choices depend on the shapes and the machine alone, so results are repeatable."""
    weight_bytes = matrix_bytes(kernel.work())
    is_private = weight_bytes <= _PRIVATE_WEIGHT_BYTES
    teams, members, shares_steps = _threads(kernel, machine, is_private)
    most_rows = _MOST_PRIVATE_ROWS if is_private else _MOST_SHARED_ROWS
    group_rows = _over(kernel.rows, teams * _over(kernel.rows, teams * most_rows))
    groups = _over(kernel.rows, group_rows)
    teams = min(teams, groups)
    block_rows = _PRIVATE_BLOCK_ROWS if is_private else _SHARED_BLOCK_ROWS
    # A power of two for short loops, so that nearby lengths divide alike and share their code.
    block_steps = min(max(1, block_rows // group_rows), 1 << (kernel.steps - 1).bit_length())

    tiles: dict[Product | Outer, Tile] = {}
    for item in kernel.work():
        if isinstance(item, Outer):
            # Its left operand is not packed, and takes a line of the cache for each row.
            tile = _best_tile(item.height, item.width, block_steps * group_rows, machine, LINE)
            copies = weight_bytes > CACHED_BYTES and item.height >= _TILES_A_COPY * tile.rows
            tiles[item] = tile._replace(copies=copies)
    room_bytes = max((4 * t.columns * t.depth for t in tiles.values() if t.copies), default=0)
    room_bytes = _whole(room_bytes, 2 * LINE)
    offsets, end = {}, teams * members * room_bytes
    for item in kernel.work():
        if isinstance(item, Product):
            is_each_step = any(item in phase for phase in kernel.loop)
            height = group_rows * (1 if is_each_step else block_steps)
            tile = _best_tile(height, item.width, item.depth, machine, 0)
            # The processor follows one pass over the weights by itself, but it would leave the
            # first of several tiles to wait for the whole panel. They share the fetching instead.
            if height > tile.rows and weight_bytes > CACHED_BYTES:
                tile = tile._replace(fetched=_over(4 * tile.columns, _over(height, tile.rows)))
            tiles[item], offsets[item.weight] = tile, end
            columns = _whole(item.width, tile.columns)
            end += _whole(4 * item.heads * item.depth * columns, LINE)
    first = end
    # A product on a block works in whole tiles, and may pass its last row.
    overrun = max((tile.rows for tile in tiles.values()), default=0)
    heights = {Span.STEP: group_rows, Span.STATE: 2 * group_rows}
    heights[Span.BLOCK] = block_steps * group_rows + overrun
    for buffer in _buffers(kernel):
        if buffer.span in heights:
            offsets[buffer] = end
            end += heights[buffer.span] * row_bytes(buffer)
    team_bytes = _whole(end - first + LINE, 2 * LINE)
    return Division(
        machine, teams, members, shares_steps, groups, group_rows, block_steps, tiles, offsets,
        room_bytes, team_bytes, first + teams * team_bytes + 2 * LINE,
    )  # fmt: skip


def _threads(kernel: Kernel, machine: Machine, may_copy_weights: bool) -> tuple[int, int, bool]:
    """The teams, the members of each, and whether these share single steps."""

    def time(teams: int, members: int, shares_steps: bool) -> float:
        rows = _over(kernel.rows, teams)
        steps = min(kernel.steps, _over(_SHARED_BLOCK_ROWS, rows))
        block = phase_cycles(kernel.before + kernel.after, steps * rows, members, machine)
        step = phase_cycles(kernel.loop, rows, members if shares_steps else 1, machine)
        # Rows need no meetings, which a busy machine makes dearer than the model knows.
        return (block / steps + step) * (1.1 if members > 1 else 1)

    most = max(1, min(machine.cores, int(kernel.steps * time(1, 1, False) // _WAKING_CYCLES)))
    ways = [(min(most, kernel.rows) if may_copy_weights else 1, 1, False), (1, most, False)]
    ways += [(1, members, True) for members in range(2, most + 1)]
    return min(ways, key=lambda way: time(*way))


def row_bytes(buffer: Buffer) -> int:
    """A row of scratch is an odd number of lines, so that a column spreads over the cache."""
    size = buffer.width * buffer.dtype.itemsize
    is_scratch = buffer.span in (Span.STEP, Span.BLOCK, Span.STATE)
    return (_over(size, LINE) | 1) * LINE if is_scratch else size


def _best_tile(height: int, width: int, depth: int, machine: Machine, left_bytes: int) -> Tile:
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
        if rows * vectors <= machine.registers * 3 // 4  # the others hold the factors
    ]
    rows, vectors = min(shapes, key=total)
    columns = vectors * machine.lanes
    panel_bytes = _WIDE_PANEL_BYTES if machine.lanes >= 16 else _PANEL_BYTES
    deepest = depth if height <= rows else max(1, panel_bytes // (4 * columns + left_bytes))
    return Tile(rows, columns, _over(depth, _over(depth, deepest)))


def _buffers(kernel: Kernel) -> list[Buffer]:
    items = [*kernel.start, *kernel.work(), *kernel.finish]
    tasks = [t for item in items for t in (item.stores if isinstance(item, Sweep) else [item])]
    return list(dict.fromkeys(b for t in tasks for b in (*buffers_read(t), buffer_written(t))))


def _over(size: int, part: int) -> int:
    return math.ceil(size / part)


def _whole(size: int, part: int) -> int:
    return _over(size, part) * part
