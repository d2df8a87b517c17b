"""Orders the work, and joins assignments on the same axes into one pass over memory."""

from collections import defaultdict
from collections.abc import Sequence

from nerv_jax.native.kernel import Kernel
from nerv_jax.native.program import Assign, Item, Nest, arrays_read, arrays_written
from nerv_jax.native.terms import Array, Read, Substitution, Term


def fuse(kernel: Kernel) -> Kernel:
    return kernel.with_program(kernel.program.with_lists(_fused))


def _fused(items: Sequence[Item]) -> list[Item]:
    """Each item as early as the products ahead of it allow, so that threads meet seldom."""
    groups: dict[int, list[_Group]] = defaultdict(list)
    others: dict[int, list[Item]] = defaultdict(list)
    written: dict[Array, int] = {}
    used: dict[Array, int] = {}
    for item in items:
        reads, writes = arrays_read(item), arrays_written(item)
        level = max([*(written.get(a, 0) for a in reads), *(used.get(a, 0) for a in writes)])
        if isinstance(item, Assign):
            _join(groups[level], item)
        else:
            others[level].append(item)
            level += 1
        written |= dict.fromkeys(writes, level)
        used |= {array: max(level, used.get(array, 0)) for array in reads + writes}
    return [
        item
        for level in sorted({*groups, *others})
        for item in (*(Nest(tuple(g.assigns), g.axes) for g in groups[level]), *others[level])
    ]


class _Group:
    def __init__(self, first: Assign) -> None:
        self.axes, self._row, self._scatters = first.axes, first.row, first.scatters
        self.assigns: list[Assign] = []
        self._writes: dict[Array, list[Assign]] = defaultdict(list)
        self._reads: dict[Array, set[Read]] = defaultdict(set)
        self._values: dict[Term, Term] = {}
        self.add(first)

    def add(self, assign: Assign) -> None:
        """What the group has just written comes from a register."""
        if known := {read: self._values[read] for read in assign.reads if read in self._values}:
            assign = assign.substituted(Substitution(known))
        self.assigns.append(assign)
        self._writes[assign.array].append(assign)
        for read in assign.reads:
            self._reads[read.array].add(read)
        if assign.how is None:
            self._values[assign.place] = assign.value

    def holds_up(self, assign: Assign) -> bool:
        return any(self._meetings(assign))

    def can_take(self, assign: Assign) -> bool:
        if (assign.axes, assign.row) != (self.axes, self._row) or assign.scatters or self._scatters:
            return False
        after_write, after_read, rewritten = self._meetings(assign)
        return (
            not rewritten
            and all(read in self._values for read in after_write)
            and all(read is assign.place and assign.how is None for read in after_read)
        )

    def _meetings(self, assign: Assign) -> tuple[list[Read], list[Read], list[Assign]]:
        """Its reads of what we write, and our reads and writes of what it writes."""
        writes, place = self._writes, assign.place
        return (
            [r for r in assign.reads if any(_overlap(r, w.place) for w in writes.get(r.array, ()))],
            [read for read in self._reads.get(assign.array, ()) if _overlap(read, place)],
            [other for other in writes.get(assign.array, ()) if _overlap(other.place, place)],
        )


def _join(groups: list[_Group], assign: Assign) -> None:
    """The group that it waits for is best, and then the latest, which lies nearest its readers."""
    chosen = None
    for group in reversed(groups):
        waits = group.holds_up(assign)
        if (waits or chosen is None) and group.can_take(assign):
            chosen = group
        if waits:
            break
    if chosen:
        chosen.add(assign)
    else:
        groups.append(_Group(assign))


def _overlap(first: Read, second: Read) -> bool:
    pairs = zip(first.indices, second.indices, strict=True)
    return all(a.bounds[0] <= b.bounds[1] and b.bounds[0] <= a.bounds[1] for a, b in pairs)
