"""Orders a step's tasks: what waits for the state, and which stores share a pass."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from nerv_jax.native.description import (
    Apply,
    Buffer,
    Kernel,
    Load,
    Outer,
    Phase,
    Product,
    Span,
    Store,
    Sweep,
    Task,
    Term,
    buffer_written,
    buffers_read,
    cost,
    in_order,
)
from nerv_jax.native.terms import Terms
from nerv_jax.native.translation import Translation

_CHEAP = 6  # instructions that are sooner done again than stored and loaded
_SHORTEST_PIECE = 8


def schedule(translation: Translation, steps: int, reverse: bool, rows: int) -> Kernel:
    """The kernel, with the products that no state waits for done for a block of steps at once."""
    terms = translation.terms
    before, loop, after = _stages(translation.tasks)
    copies, after = _without_states(after, terms)
    stages = [_phases(tasks, terms) for tasks in (before, loop + copies, after)]
    for item in (item for phase in stages[0] + stages[2] for item in phase):
        for task in item.stores if isinstance(item, Sweep) else [item]:
            for buffer in (*buffers_read(task), buffer_written(task)):
                buffer.span = Span.BLOCK if buffer.span == Span.STEP else buffer.span
    return Kernel(
        steps, reverse, rows,
        [argument.buffer for argument in translation.arguments], translation.results,
        _sweeps(translation.start), stages[0], stages[1], stages[2], _sweeps(translation.finish),
    )  # fmt: skip


def _stages(tasks: Sequence[Task]) -> tuple[list[Task], list[Task], list[Task]]:
    reads = {task: set(buffers_read(task)) - {buffer_written(task)} for task in tasks}
    states = {buffer_written(task) for task in tasks if buffer_written(task).span == Span.STATE}

    def following(first: set[Task], buffers: set[Buffer]) -> set[Task]:
        found, buffers = set(first), set(buffers)
        for task in tasks:
            if task in found or reads[task] & buffers:
                found.add(task)
                buffers.add(buffer_written(task))
        return found

    def leading(last: set[Task]) -> set[Task]:
        found, buffers = set(last), set()
        for task in reversed(tasks):
            if task in found or buffer_written(task) in buffers:
                found.add(task)
                buffers |= reads[task] - states
        return found

    products: set[Task] = {task for task in tasks if isinstance(task, Product)}
    before = leading(products - following(set(), states))
    urgent = leading({task for task in tasks if buffer_written(task) in states})
    outers: set[Task] = {task for task in tasks if isinstance(task, Outer)}
    after = following((products - urgent - before) | outers, set())
    loop = set(tasks) - before - after
    first, second, third = ([t for t in tasks if t in stage] for stage in (before, loop, after))
    return first, second, third


def _without_states(tasks: list[Task], terms: Terms) -> tuple[list[Task], list[Task]]:
    """A state is gone by the end of a block, so the loop copies any that is read then."""
    values = [task.value for task in tasks if isinstance(task, Store)]
    loads = [t for t in in_order(values) if isinstance(t, Load) and t.buffer.span == Span.STATE]
    copies = {t.buffer: Buffer(Span.BLOCK, t.buffer.width, t.buffer.dtype) for t in loads}
    moved: dict[Term, Term] = {
        t: terms.load(copies[t.buffer], t.column, t.is_uniform) for t in loads
    }
    stores: list[Task] = [
        Store(copy, 0, copy.width, terms.load(state, 0, False)) for state, copy in copies.items()
    ]
    return stores, [
        _with(task, terms, moved) if isinstance(task, Store) else task for task in tasks
    ]


def _phases(tasks: Sequence[Task], terms: Terms) -> list[Phase]:
    """Each task as early as it can be. A rank counts the products, then the passes, ahead of it."""
    ready: dict[Buffer, tuple[int, int]] = {}
    stores: dict[tuple[int, int], list[Store]] = defaultdict(list)
    products: dict[int, list[Product | Outer]] = defaultdict(list)
    for task in tasks:
        written = buffer_written(task)
        others = (b for b in buffers_read(task) if b is not written and b.span != Span.STATE)
        rank = max((ready.get(buffer, (0, 0)) for buffer in others), default=(0, 0))
        if isinstance(task, Store):
            stores[rank].append(task)
            ready[written] = max(ready.get(written, (0, 0)), (rank[0], rank[1] + 1))
        else:
            products[rank[0]].append(task)
            ready[written] = rank[0] + 1, 0
    passes = [_in_equal_pieces(stores[rank], terms) for rank in sorted(stores)]
    _share_between(passes, terms)
    by_rank = list(zip(sorted(stores), passes, strict=True))
    phases: list[Phase] = []
    for level in range(len(products) + 1):
        phases.append([s for rank, own in by_rank if rank[0] == level for s in _sweeps(own)])
        phases.append(products.get(level, []))
    return [phase for phase in phases if phase]


def _in_equal_pieces(stores: list[Store], terms: Terms) -> list[Store]:
    """Cut a store of all gates into one for each, which share terms with those that use them."""
    lengths = [store.length for store in stores if store.length >= _SHORTEST_PIECE]
    size = min(lengths, default=1)
    pieces = []
    for store in stores:
        if store.reduction or store.length % size or not lengths or cost([store.value]) <= _CHEAP:
            pieces.append(store)
            continue
        for start in range(0, store.length, size):
            pieces.append(
                Store(store.buffer, store.column + start, size, terms.shifted(store.value, start))
            )
    return pieces


def _share_between(passes: list[list[Store]], terms: Terms) -> None:
    """Let a pass leave a costly term in scratch, if a later one needs it."""
    sources: dict[Term, tuple[int, int]] = {}  # the pass that computes a term, and for what length
    loads: list[dict[Term, Term]] = [{} for _ in passes]
    spare: dict[np.dtype, Buffer] = {}

    @functools.cache
    def from_scratch(term: Term, source: int, length: int) -> Term:
        buffer = spare.setdefault(term.dtype, Buffer(Span.STEP, 0, term.dtype))
        passes[source].append(Store(buffer, buffer.width, length, term))
        buffer.width += length
        return terms.load(buffer, buffer.width - length, False)

    for number, stores in enumerate(passes):
        own: dict[Term, tuple[int, int]] = {}
        for store in sorted(stores, key=lambda store: -store.length):
            pending = [store.value]
            while pending:
                term = pending.pop()
                if term in own or term.is_uniform or not isinstance(term, Apply):
                    continue
                if sources.get(term, (0, 0))[1] >= store.length and cost([term]) > _CHEAP:
                    loads[number][term] = from_scratch(term, *sources[term])
                else:
                    own[term] = number, store.length
                    pending += term.arguments
        sources |= own
    for stores, own_loads in zip(passes, loads, strict=True):
        stores[:] = [_with(store, terms, own_loads) for store in stores]


def _with(store: Store, terms: Terms, others: dict[Term, Term]) -> Store:
    return dataclasses.replace(store, value=terms.replaced(store.value, others))


def _sweeps(stores: Sequence[Store]) -> list[Sweep]:
    """One sweep for each length, but a repeated one for what differs only in its columns."""
    alike: dict[Any, list[list[Store]]] = defaultdict(list)
    for group in _sharing(stores):
        alike[_form(group)].append(group)
    repeated = []
    single: dict[int, list[Store]] = defaultdict(list)
    for groups in alike.values():
        places = [_places(group) for group in groups]
        shifts = np.diff([[place.column for place in own] for own in places], axis=0)
        if len(groups) > 2 and (shifts == shifts[0]).all():
            repeated.append(
                Sweep(groups[0], len(groups), dict(zip(places[0], shifts[0].tolist(), strict=True)))
            )
        else:
            single[groups[0][0].length] += itertools.chain(*groups)
    return [*map(Sweep, single.values()), *repeated]


def _sharing(stores: Sequence[Store]) -> list[list[Store]]:
    """The stores in groups of one length that have no varying term in common."""
    groups: list[tuple[set[Any], list[int]]] = []
    for number, store in enumerate(stores):
        own = {(term, store.length) for term in in_order([store.value]) if not term.is_uniform}
        joined = [group for group in groups if not own.isdisjoint(group[0])]
        groups = [group for group in groups if own.isdisjoint(group[0])]
        members = sorted(itertools.chain([number], *(group[1] for group in joined)))
        groups.append((own.union(*(group[0] for group in joined)), members))
    return [[stores[number] for number in group] for group in sorted(g[1] for g in groups)]


def _form(stores: list[Store]) -> Any:
    """All about the stores but their columns."""
    numbers = {term: n for n, term in enumerate(in_order(store.value for store in stores))}

    def shape(term: Term) -> Any:
        if isinstance(term, Apply):
            return term.function, term.dtype, *map(numbers.get, term.arguments)
        return (term.buffer, term.is_uniform) if isinstance(term, Load) else term

    ends = ((s.buffer, s.length, s.reduction, numbers[s.value]) for s in stores)
    return *map(shape, numbers), *ends


def _places(stores: list[Store]) -> list[Load | Store]:
    loads = [term for term in in_order(s.value for s in stores) if isinstance(term, Load)]
    return [*loads, *stores]
