"""Gives each recurrence a loop of its own, and does what lies between them for a block of steps.

A product that no state waits for then uses its weight for many steps at once, and a costly
function of one number gets vectors along time.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from nerv_jax.native import functions
from nerv_jax.native.kernel import Kernel
from nerv_jax.native.program import (
    Assign,
    Item,
    Product,
    While,
    arrays_read,
    arrays_written,
    assigns,
    substituted,
)
from nerv_jax.native.tensors import Builder, contents
from nerv_jax.native.terms import Array, Home, Substitution, lookups

_COSTLY, _LONG_STEPS = 16, 64


def split_loop(kernel: Kernel) -> Kernel:
    program, items = kernel.program, kernel.program.looped
    needs = _needs(items)
    cyclic = _in_cycles(needs)

    def parity(number: int) -> int | None:
        """0 for a block, 1 for a loop, and None where either will do."""
        item = items[number]
        if number in cyclic or isinstance(item, While) or _states(arrays_written(item)):
            return 1
        if isinstance(item, Product):
            return 0 if item.has_weight or item.is_total else None
        assert isinstance(item, Assign)
        is_long = program.steps >= _LONG_STEPS and item.is_scalar
        return 0 if is_long and functions.cost([item.value]) >= _COSTLY else None

    places = _places(needs, list(map(parity, range(len(items)))))
    parts: list[list[Item]] = [[] for _ in range(1 + max(places, default=0))]
    homes = {a: p for x, p in zip(items, places, strict=True) for a in _states(arrays_written(x))}
    copiers, copies = [Builder() for _ in parts], dict[Array, Array]()
    for item, place in zip(items, places, strict=True):
        # A state is gone by the end of a block, so its loop copies any that is read later.
        late = [state for state in _states(arrays_read(item)) if homes[state] < place]
        for state in (state for state in late if state not in copies):
            copies[state] = copiers[homes[state]].copied(contents(state))
        change = Substitution(arrays={state: copies[state] for state in late})
        parts[place].append(substituted(item, change) if late else item)
    whole = [copier.items + part for copier, part in zip(copiers, parts, strict=True)]
    return kernel.with_program(dataclasses.replace(program, parts=whole))


def _states(arrays: Sequence[Array]) -> list[Array]:
    return [array for array in arrays if array.home == Home.STATE]


def _needs(items: Sequence[Item]) -> list[set[int]]:
    """For each item those that it waits for, in this step or the one before."""
    writers: dict[Array, list[int]] = defaultdict(list)
    for number, item in enumerate(items):
        for array in (array for array in arrays_written(item) if array.is_own):
            writers[array].append(number)
    needs = [
        {
            writer
            for array in (*arrays_read(item), *arrays_written(item))
            for writer in writers[array]
            if writer < number or array.home == Home.STATE
        }
        for number, item in enumerate(items)
    ]
    for number, item in enumerate(items):  # a whole copy would be too dear for a read at an index
        reads = (read for assign in assigns([item]) for read in assign.reads)
        for state in _states([read.array for read in reads if lookups(read.indices)]):
            for writer in writers[state]:
                needs[writer].add(number)
    return needs


def _in_cycles(needs: Sequence[set[int]]) -> set[int]:
    ancestors, last = [0] * len(needs), None
    while ancestors != last:
        last = list(ancestors)
        for number, own in enumerate(needs):
            for other in own:
                ancestors[number] |= ancestors[other] | 1 << other
    return {number for number, own in enumerate(ancestors) if own >> number & 1}


def _places(needs: Sequence[set[int]], parities: Sequence[int | None]) -> list[int]:
    """Each item's part: the first that it can be in, or else the loop right after that."""
    places, last = [0] * len(needs), None
    while places != last:
        last = list(places)
        for number, parity in enumerate(parities):
            first = max((places[other] for other in needs[number]), default=0)
            places[number] = first + (parity is not None and first % 2 != parity)
    latest = [max(places, default=0)] * len(needs)
    for number in reversed(range(len(needs))):
        if parities[number] is None:  # in a loop it fuses with its readers
            places[number] = min(places[number] | 1, latest[number])
        for other in needs[number]:
            latest[other] = min(latest[other], places[number])
    return places
