"""Takes the products that no state waits for out of the loop, to be done for a block of steps."""

import dataclasses
from collections.abc import Iterable

from nerv_jax.native.kernel import Kernel
from nerv_jax.native.program import Item, Product, While, arrays_read, arrays_written
from nerv_jax.native.tensors import Builder, contents
from nerv_jax.native.terms import Array, Home, Substitution


def split_loop(kernel: Kernel) -> Kernel:
    program, items = kernel.program, kernel.program.loop
    writes = {item: {a for a in arrays_written(item) if a.is_own} for item in items}
    reads = {item: set(arrays_read(item)) for item in items}
    states = {a for item in items for a in reads[item] | writes[item] if a.home == Home.STATE}
    # An item also waits for those that wrote other parts of its arrays.
    needs = {item: reads[item] | writes[item] for item in items}

    def following(first: Iterable[Item]) -> set[Item]:
        found, arrays = set(first), set[Array]()
        for item in items:
            if item in found or needs[item] & arrays:
                found.add(item)
                arrays |= writes[item]
        return found

    def leading(last: Iterable[Item]) -> set[Item]:
        found, arrays = set(last), set[Array]()
        for item in reversed(items):
            if item in found or writes[item] & arrays:
                found.add(item)
                arrays |= needs[item] - states
        return found

    inner = [item for item in items if isinstance(item, While)]
    weighted = {item for item in items if isinstance(item, Product) and item.has_weight}
    totals = {item for item in items if isinstance(item, Product) and item.is_total}
    stateful = following([*inner, *(item for item in items if needs[item] & states)])
    before = leading(weighted - stateful)
    urgent = leading([*inner, *(item for item in items if writes[item] & states)])
    after = following((weighted - urgent - before) | totals)
    first, second, third = (
        [item for item in items if item in stage]
        for stage in (before, set(items) - before - after, after)
    )
    # A state is gone by the end of a block, so the loop copies any that is read then.
    builder = Builder()
    copies = {a: builder.copied(contents(a)) for a in arrays_read(*third) if a in states}
    change = Substitution(arrays=copies)
    late = dataclasses.replace(program, start=(), loop=third, finish=())
    third = list(late.with_assigns(lambda assign: assign.substituted(change)).loop)
    return kernel.with_program(
        dataclasses.replace(program, before=first, loop=builder.items + second, after=third)
    )
