"""Finds an axis along which sequences never meet: the batch, or one from `vmap`."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from nerv_jax.native import functions
from nerv_jax.native.kernel import Kernel
from nerv_jax.native.program import Assign, Program, assigns, products
from nerv_jax.native.terms import Array, Axis, Home, counters

_LEAST_SHARE = 0.9  # of the work; what has no rows is done again for each group of them
Node = tuple[Assign, Axis] | tuple[Array, int]


def find_rows(kernel: Kernel) -> Kernel:
    """Axes of assignments and of written arrays that index each other are one. Take the first."""
    program = kernel.program
    every = assigns(program.items)
    classes = _classes(program)
    work = {a: a.points * (1 + functions.cost([a.value])) for a in assigns(program.work)}
    for first in classes:
        chosen = list(first)
        for other in classes:  # parts that meet only in the arguments
            if _size(other) == _size(first) and _is_apart(chosen + other, ()):
                chosen += other
        share = sum(work.get(owner, 0) for owner, _ in chosen if isinstance(owner, Assign))
        if share >= _LEAST_SHARE * sum(work.values()) and _is_apart(chosen, every):
            return kernel.with_program(_marked(program, chosen))
    return kernel


def _marked(program: Program, nodes: list[Node]) -> Program:
    rows: dict[Any, Any] = dict(nodes)
    program = program.with_assigns(lambda a: dataclasses.replace(a, row=rows.get(a)))
    return dataclasses.replace(program, rows=_size(nodes), row_axes=dict(_in_arrays(nodes)))


def _classes(program: Program) -> list[list[Node]]:
    """The sets of axes that are never cut, shifted or summed, from the outermost in."""
    parents: dict[Node, Node] = {}
    spoilt: list[Node] = []

    def find(node: Node) -> Node:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = parents[parent]
            node = parent
        return node

    for assign in assigns(program.items):
        for place in (assign.place, *assign.reads):
            for number, index in enumerate(() if place.array.is_given else place.indices):
                if index.axis and index.axis.size == place.array.shape[number]:
                    parents[find((assign, index.axis))] = find((place.array, number))
                else:
                    spoilt += [(place.array, number), *((assign, a) for a in counters((index,)))]
    for product in products(program.items):  # tiles write whole rows and panels
        exact = product.height if product.is_total else []
        spoilt += [(product.assign, axis) for axis in (product.width, *exact)]
    ruled_out = set(map(find, spoilt))
    classes: dict[Node, list[Node]] = defaultdict(list)
    for node in list(parents):
        if (root := find(node)) not in ruled_out:
            classes[root].append(node)

    def place_in_arrays(nodes: list[Node]) -> float:
        places = [sum(n > 1 for n in x.shape[:a]) for x, a in _in_arrays(nodes)]
        return sum(places) / len(places)

    return sorted((own for own in classes.values() if _is_apart(own, ())), key=place_in_arrays)


def _is_apart(nodes: Collection[Node], every: Collection[Assign]) -> bool:
    """Whether no row needs another. Only a total may gather them, as each team has its own."""
    owners = {owner for owner, _ in nodes}
    if len(owners) < len(nodes):
        return False
    if any(assign.array.home == Home.TOTAL and assign not in owners for assign in every):
        return False
    writers = (owner for owner in owners if isinstance(owner, Assign))
    return all(own.array in owners or own.array.home == Home.TOTAL for own in writers)


def _in_arrays(nodes: Collection[Node]) -> list[tuple[Array, int]]:
    return [(x, a) for x, a in nodes if isinstance(x, Array) and isinstance(a, int)]


def _size(nodes: Collection[Node]) -> int:
    array, axis = _in_arrays(nodes)[0]
    return array.shape[axis]
