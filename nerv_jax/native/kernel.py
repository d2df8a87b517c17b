"""A program with every choice made: its threads, where its arrays lie, and its tiles."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nerv_jax.native.program import Product, Program, arrays_read, nests, products
from nerv_jax.native.target import LINE, Target
from nerv_jax.native.terms import Array, Axis, Home, Index, Read


class Division(NamedTuple):
    """How threads share a kernel. It depends on shapes and the target alone, so results repeat.

    The rows go in groups of `group_rows`. Either several `teams` of one thread each take groups
    of their own from start to end, or the `members` of one team share each phase of each group.
    Or threads relay the blocks: each does some of the program's parts, a block behind the last.

    Attributes:
        relay: where in the parts each thread but the first takes over.
        shares_steps: whether the members also share the phases of a single step.
        block_steps: the most steps in one block.
    """

    teams: int = 1
    members: int = 1
    shares_steps: bool = False
    group_rows: int = 1
    block_steps: int = 1
    relay: tuple[int, ...] = ()

    @property
    def threads(self) -> int:
        return self.teams * self.members + len(self.relay)


class Layout(NamedTuple):
    """An array's `strides` and `size`, in elements. One that lasts a block has a size a step."""

    strides: tuple[int, ...]
    size: int
    lasts_block: bool = False


class Run(NamedTuple):
    """Axes of a product that go as one loop, with its stride in each of the three arrays.

    If it `has_steps`, its size is for each step of the block.
    """

    size: int = 1
    left: int = 0
    right: int = 0
    result: int = 0
    has_steps: bool = False
    is_row: bool = False


class Tile(NamedTuple):
    """The sums that a product keeps in registers, and how deep it goes before it stores them.

    For each step of its depth, it fetches `fetched` bytes of the weight's next panel ahead. If it
    `copies`, it gathers each panel of the right factor before use. It multiplies words that each
    hold `packs` steps of the depth, as bfloat16 or int8; if it copies, it makes them itself. Unless
    it `is_exact`, a height that is known only at run time is rounded up to whole tiles.
    """

    rows: int
    columns: int
    depth: int
    fetched: int = 0
    copies: bool = False
    packs: int = 1
    is_exact: bool = False


class Packing(NamedTuple):
    """A weight's copy in panels: `[*outer, panels, depth, columns]`.

    `outer`, `depth` and `width` are each a size and a stride in the weight, from `offset` on.
    An element is a word that holds `packs` steps of the depth.
    """

    weight: Array
    offset: int
    outer: tuple[tuple[int, int], ...]
    depth: tuple[int, int]
    width: tuple[int, int]
    columns: int
    rounds: bool
    packs: int


class Tiling(NamedTuple):
    """A product as loops round a tile. The last of `heights` and of `depths` are the tile's own."""

    heads: tuple[Run, ...]
    heights: tuple[Run, ...]
    depths: tuple[Run, ...]
    tile: Tile
    panel_stride: int
    packing: Packing | None
    pieces: int  # into how many parts each member's share is cut


@dataclass(frozen=True, eq=False)
class Kernel:
    """What the passes fill in, and `emit` writes out.

    Attributes:
        keeps_weights: whether one call's packed weights will serve many later ones.
        offsets: where a packing lies among the packed weights, or an array in a team's scratch.
            An array of the kernel's own that has none is small, and lies on the stack.
        room_bytes: each thread's room for copies of panels. The rooms begin the scratch.
    """

    program: Program
    target: Target
    keeps_weights: bool = False
    division: Division = field(default_factory=Division)
    layouts: Mapping[Array, Layout] = field(default_factory=dict)
    tilings: Mapping[Product, Tiling] = field(default_factory=dict)
    offsets: Mapping[Array | Packing, int] = field(default_factory=dict)
    room_bytes: int = 0
    team_bytes: int = 0
    scratch_bytes: int = 0
    packed_bytes: int = 0

    def with_program(self, program: Program) -> "Kernel":
        return dataclasses.replace(self, program=program)

    @property
    def groups(self) -> int:
        return over(self.program.rows, self.division.group_rows)

    @property
    def packings(self) -> list[Packing]:
        return list(dict.fromkeys(t.packing for t in self.tilings.values() if t.packing))

    @functools.cached_property
    def only_packed(self) -> set[Array]:
        """The arguments that a call does not read once the weights are packed."""
        items = self.program.items
        direct = [p for p in products(items) if not self.tilings[p].packing]
        return set(self.program.arguments).difference(arrays_read(*nests(items), *direct))

    def summary(self) -> str:
        division, threads = self.division, self.division.threads
        sharing = "layers" if division.relay else "rows" if division.teams > 1 else "columns"
        shared = f"{threads} threads that share the {sharing}" if threads > 1 else "one thread"
        return f"with vectors of {self.target.vector_bytes} bytes on {shared}"

    def is_for_each_team(self, array: Array) -> bool:
        """Whether each team adds up a copy of its own, along a further, leading axis."""
        is_shared = array.home == Home.TOTAL and array not in self.program.row_axes
        return is_shared and self.division.teams > 1

    def shape_of(self, array: Array, steps: int) -> tuple[int, ...]:
        """The shape of an argument or a result in a call."""
        if array.home in (Home.FRAME, Home.OUTPUT):
            return (steps, *array.shape)
        return (self.division.teams,) * self.is_for_each_team(array) + array.shape

    def size_of(self, axis: Axis, row: Axis | None) -> int:
        return self.division.group_rows if axis == row else axis.size

    def layout_of(self, array: Array) -> Layout:
        if array.is_own:
            return self.layouts[array]
        sizes = (math.prod(array.shape[axis + 1 :]) for axis in range(len(array.shape)))
        return Layout(tuple(sizes), math.prod(array.shape))

    def flat(self, place: Read) -> Index:
        """The place in elements from the array's start."""
        pairs = zip(place.indices, self.layout_of(place.array).strides, strict=True)
        return sum((index * stride for index, stride in pairs), Index())


def over(size: int, part: int) -> int:
    return -(-size // part)


def whole(size: int, part: int) -> int:
    return over(size, part) * part


def words_a_row(height: int) -> int:
    """Of a left factor's copy in pairs: an odd number of lines, which spread over the cache."""
    return (over(4 * height, LINE) | 1) * LINE // 4
