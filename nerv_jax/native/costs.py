"""A rough model of a processor, in cycles. It only has to rank the ways to run a kernel."""

from collections.abc import Sequence
from typing import NamedTuple

from nerv_jax.native.description import Kernel, Outer, Phase, Product, Sweep, cost

_MEETING_CYCLES = 500  # for threads to wait for each other, and fetch each other's results
CACHED_BYTES = 384 << 10  # of weights that stay in a core's own cache
_CACHED_RATE, _SHARED_RATE = 24, 12  # bytes a cycle, from that cache and from the next
_PACKING_RATE = 1.5
_XLA_STEP_CYCLES, _XLA_PRODUCT_CYCLES = 200, 1500  # what its loop spends on calls, at each step


class Machine(NamedTuple):
    """The floats in a vector, the vector registers, and the threads that may be used."""

    lanes: int
    registers: int
    cores: int


def matrix_bytes(items: Sequence[Sweep | Product | Outer]) -> int:
    """Of the weights that the items read, and the weight gradients that they write."""
    return 4 * sum(
        item.heads * item.width * (item.depth if isinstance(item, Product) else item.height)
        for item in items
        if not isinstance(item, Sweep)
    )


def phase_cycles(phases: Sequence[Phase], rows: int, threads: int, machine: Machine) -> float:
    """For `threads` threads to share the phases on `rows` rows, at two instructions a cycle."""
    items: list[Sweep | Product | Outer] = [item for phase in phases for item in phase]
    size = matrix_bytes(items) / threads
    reading = size / (_CACHED_RATE if size <= CACHED_BYTES else _SHARED_RATE)
    products = max(reading, rows * size / 4 / machine.lanes / 2)
    vectors = sum(
        _instructions(item) * -(-item.stores[0].length // machine.lanes)
        for item in items
        if isinstance(item, Sweep)
    )
    meetings = len(phases) * _MEETING_CYCLES * (threads > 1)
    return products + -(-rows // threads) * vectors / 2 + meetings


def disadvantage(kernel: Kernel, threads: int, machine: Machine) -> str | None:
    """Why XLA's own loop would be faster, if it would."""
    work = kernel.work()
    products = [item for item in work if isinstance(item, Product)]
    phases = [*kernel.before, *kernel.loop, *kernel.after]
    rows = -(-kernel.rows // threads)
    native = kernel.steps * min(
        phase_cycles(phases, rows, 1, machine), phase_cycles(phases, kernel.rows, threads, machine)
    )
    # XLA fills its vectors across rows, and is taken to do the same work half as well.
    elements = sum(_instructions(s) * s.stores[0].length for s in work if isinstance(s, Sweep))
    portable = kernel.rows * elements / machine.lanes / threads + _XLA_STEP_CYCLES
    if matrices := [item for item in work if not isinstance(item, Sweep)]:
        portable += _XLA_PRODUCT_CYCLES + 2 * phase_cycles(
            [matrices], kernel.rows, threads, machine
        )
    if native > kernel.steps * portable:
        return "its rows are too short to fill the vectors"
    if native + matrix_bytes(products) / _PACKING_RATE / threads > kernel.steps * portable:
        return "it has too few frames to pay for packing the weights"
    return None


def _instructions(sweep: Sweep) -> int:
    return sweep.repeats * (cost(store.value for store in sweep.stores) + 2 * len(sweep.stores))
