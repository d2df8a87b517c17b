"""Removes work that nothing needs, and copies that need not be made."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

from nerv_jax.native.kernel import Kernel
from nerv_jax.native.program import (
    Assign,
    Item,
    Nest,
    Program,
    While,
    arrays_used,
    arrays_written,
    assigns,
    products,
    substituted,
    walk,
)
from nerv_jax.native.tensors import domain
from nerv_jax.native.terms import Array, Home, Read, Substitution, lookups, number


def drop_unused(kernel: Kernel) -> Kernel:
    """Keeps what the results are made from."""
    program = kernel.program
    needs: dict[Array, list[Array]] = {}
    for assign in assigns(program.items):
        needs.setdefault(assign.array, []).extend(read.array for read in assign.reads)
    for loop in (item for item in walk(program.items) if isinstance(item, While)):
        for array in arrays_written(loop):
            needs[array].append(loop.flag)
    live, pending = set(), list(program.results)
    while pending:
        if (array := pending.pop()) not in live:
            live.add(array)
            pending += needs.get(array, ())

    def kept(item: Item) -> Item:
        if not isinstance(item, Nest):
            return item
        return dataclasses.replace(item, assigns=tuple(a for a in item.assigns if a.array in live))

    def cleaned(items: Sequence[Item]) -> list[Item]:
        return [kept(item) for item in items if not live.isdisjoint(arrays_written(item))]

    return kernel.with_program(program.with_lists(cleaned))


def add_directly(kernel: Kernel) -> Kernel:
    """What would make an array just for adding it to a total adds to the total itself."""
    program = kernel.program
    reads = Counter(read.array for assign in assigns(program.items) for read in assign.reads)
    inner = set(arrays_written(*(item for item in program.looped if isinstance(item, While))))
    changes: dict[Item, Assign | None] = {}
    for adding in (item for item in program.looped if isinstance(item, Assign)):
        term, total = adding.value, adding.array
        if total.home != Home.TOTAL or not isinstance(term, Read) or term.array in inner:
            continue
        if term.array.home != Home.SCRATCH or reads[term.array] > 1:
            continue
        if adding.indices != domain(total.shape)[1] or adding.points != math.prod(term.array.shape):
            continue
        if any(index.parts and not index.axis for index in term.indices):
            continue
        writers = [x for x in program.looped if isinstance(x, Assign) and x.array is term.array]
        zeros = [x for x in writers[:1] if x.value is number(0, total.dtype) and not x.how]
        rest = writers[len(zeros) :]
        is_one_window = (
            len(rest) == len(zeros) == 1
            and rest[0].guard is None
            and not any(term.axes for term in lookups(rest[0].indices))
        )
        if not (all(x.how == "add" for x in rest) or (is_one_window and not rest[0].how)):
            continue
        changes |= dict.fromkeys([adding, *zeros])
        for writer in rest:
            places = dict(zip(term.indices, writer.indices, strict=True))
            indices = tuple(places[index] if index.parts else index for index in adding.indices)
            changes[writer] = dataclasses.replace(
                writer, array=total, indices=indices, how="add", adds=True
            )
    loop = [new for item in program.looped if (new := changes.get(item, item))]
    return kernel.with_program(dataclasses.replace(program, parts=[[], loop]))


def update_in_place(kernel: Kernel) -> Kernel:
    """A copy of an array that nothing else needs is that array, so a write at an index is cheap."""
    program = kernel.program
    if not any(assign.scatters for assign in assigns(program.items)) and not any(
        isinstance(item, While) for item in program.looped
    ):
        return kernel  # fusion takes care of plain copies
    for loop in range(1, len(program.parts), 2):
        parts = list(program.parts)
        parts[loop] = _without_copies(program, parts[loop])
        program = dataclasses.replace(program, parts=parts)
    return kernel.with_program(program)


def _without_copies(program: Program, original: Sequence[Item]) -> list[Item]:
    outside = _uses(program.items) - _uses(original)
    outside.update(a for p in products(original) for a in (p.assign.array, p.right.array))
    items: list[Item] = [
        While(x.flag, _without_copies(program, x.body)) if isinstance(x, While) else x
        for x in original
    ]
    for place in reversed(range(len(items))):
        copy, later = items[place], items[place + 1 :]
        if not isinstance(copy, Assign) or not (source := _copied(copy)):
            continue
        if copy.array.home != Home.SCRATCH or outside[copy.array] or not source.is_own:
            continue
        if copy.array in arrays_used(*items[:place]):
            continue
        if any(source in arrays_used(item) for item in later):
            free, later = _apart_from(copy, later)
            # Only the copy back may touch it, and the copy may not change after that.
            back, *others = [item for item in later if source in arrays_used(item)] or [copy]
            if others or not isinstance(back, Assign) or _copied(back) is not copy.array:
                continue
            if back.array is not source or source in arrays_written(*free):
                continue
            if copy.array in arrays_written(*later[later.index(back) :]):
                continue
            later = free + [item for item in later if item is not back]
        elif source.home == Home.STATE or outside[source]:
            continue
        renaming = Substitution(arrays={copy.array: source})
        items[place:] = [
            substituted(x, renaming) if copy.array in arrays_used(x) else x for x in later
        ]
    return items


def _apart_from(first: Item, later: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """The later items that can run ahead of what `first` writes, and the others."""
    free, bound = list[Item](), list[Item]()
    written, used = set(arrays_written(first)), set(arrays_written(first))
    for item in later:
        if written.isdisjoint(arrays_used(item)) and used.isdisjoint(arrays_written(item)):
            free.append(item)
        else:
            bound.append(item)
            written.update(arrays_written(item))
            used.update(arrays_used(item))
    return free, bound


def _uses(items: Sequence[Item]) -> Counter[Array]:
    flags = [item.flag for item in walk(items) if isinstance(item, While)]
    return Counter(flags + [r.array for a in assigns(items) for r in (a.place, *a.reads)])


def _copied(assign: Assign) -> Array | None:
    """The array of which the assignment makes a whole copy."""
    value, array = assign.value, assign.array
    if not isinstance(value, Read) or assign.how or assign.scatters:
        return None
    is_whole = value.indices == assign.indices == domain(array.shape)[1]
    is_alike = (value.array.shape, value.array.dtype) == (array.shape, array.dtype)
    return value.array if is_whole and is_alike else None
