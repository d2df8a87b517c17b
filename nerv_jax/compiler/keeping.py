"""Chooses what the forward loop keeps for the backward one: the fewest bytes that will do."""

from collections.abc import Sequence

import numpy as np

from nerv_jax.compiler.safety import CONTROL_FLOW, is_cheap, obstacle
from nerv_jax.compiler.step import Operation, Value

_SOURCE, _SINK = 0, 1
_LARGEST = 1 << 12  # sizes are scaled to this, so that their sum fits SciPy's 32 bits
_UNCUT = 1 << 30


def kept_values(
    operations: Sequence[Operation],
    states: Sequence[Value],
    frames: Sequence[Value],
    residuals: Sequence[Value],
) -> list[Value]:
    """The values from which, with the frames and constants, cheap operations remake `residuals`.

    They are a minimum cut between what cannot be remade and the residuals. Of equal cuts the latest
    is taken, which leaves the least to do again: for an LSTM, its state and its four gates.
    """
    from scipy.sparse import csgraph, csr_array

    varying, roots = {*states, *frames}, list(states)
    links: list[tuple[Value, Value]] = []
    for operation in operations:
        if varying.isdisjoint(operation.inputs) and not _may_differ(operation):
            continue
        if _can_repeat(operation, varying):
            links += [(a, b) for a in operation.inputs if a in varying for b in operation.outputs]
        else:
            roots += operation.outputs
        varying.update(operation.outputs)
    values = list(dict.fromkeys([*roots, *(value for link in links for value in link)]))
    if not roots:
        return []

    # Each value is an edge from its `entry` node to the next, which costs its size to cut.
    entry = {value: 2 + 2 * number for number, value in enumerate(values)}
    unit = max(1, max(value.bytes for value in values) // _LARGEST)
    edges = {(entry[v], entry[v] + 1): max(1, -(-v.bytes // unit)) for v in values}
    edges |= {(_SOURCE, entry[value]): _UNCUT for value in roots}
    edges |= {(entry[a] + 1, entry[b]): _UNCUT for a, b in links}
    edges |= {(entry[value] + 1, _SINK): _UNCUT for value in residuals if value in entry}
    places = tuple(np.array(list(edges), np.int32).T)
    size = 2 + 2 * len(values)
    graph = csr_array((np.array(list(edges.values()), np.int32), places), shape=(size, size))
    spare = (graph - csgraph.maximum_flow(graph, _SOURCE, _SINK).flow) > 0
    late = set(csgraph.breadth_first_order(spare.T, _SINK, return_predecessors=False))
    return [value for value in values if entry[value] + 1 in late and entry[value] not in late]


def _may_differ(operation: Operation) -> bool:
    """Whether a second run on the same inputs could be told from the first."""
    inner = operation.name in CONTROL_FLOW
    return operation.has_effects or (not inner and operation.name in ("rng_uniform", "ffi_call"))


def _can_repeat(operation: Operation, varying: set[Value]) -> bool:
    if operation.name == "eq":
        # The derivative of a maximum looks for the value that won. One that is computed again
        # may round otherwise, and then none would be found.
        return not varying.issuperset(operation.inputs)
    if operation.name in CONTROL_FLOW:  # its results may hold a copy of every weight that it reads
        return not operation.has_effects
    return is_cheap(operation) and not obstacle(operation)
