"""Chooses what the forward loop keeps for the backward one: the fewest bytes that will do."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from nerv_jax.compiler.safety import CONTROL_FLOW, is_cheap, obstacle
from nerv_jax.compiler.step import Operation, Value

_SOURCE, _SINK = 0, 1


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
    edges: dict[tuple[int, int], float] = {(entry[v], entry[v] + 1): v.bytes or 1 for v in values}
    edges |= {(_SOURCE, entry[value]): math.inf for value in roots}
    edges |= {(entry[a] + 1, entry[b]): math.inf for a, b in links}
    edges |= {(entry[value] + 1, _SINK): math.inf for value in residuals if value in entry}
    late = _behind_least_cut(edges)
    return [value for value in values if entry[value] + 1 in late and entry[value] not in late]


def _behind_least_cut(edges: Mapping[tuple[int, int], float]) -> set[int]:
    """The nodes that still reach the sink under a largest flow, which shortest paths build up.

    SciPy's would add a tenth to the time of a short job, by its import.
    """
    spare: dict[int, dict[int, float]] = defaultdict(dict)  # by head, and then by tail
    for (tail, head), size in edges.items():
        spare[head][tail] = size
    while True:
        onward, queue = {_SINK: _SINK}, [_SINK]
        for head in queue:
            tails = [tail for tail, size in spare[head].items() if size and tail not in onward]
            onward |= dict.fromkeys(tails, head)
            queue += tails
            if _SOURCE in onward:
                break
        else:
            return set(onward)
        path = [(_SOURCE, onward[_SOURCE])]
        while (node := path[-1][1]) != _SINK:
            path.append((node, onward[node]))
        flow = min(spare[head][tail] for tail, head in path)
        for tail, head in path:
            spare[head][tail] -= flow
            spare[tail][head] = spare[tail].get(head, 0) + flow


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
