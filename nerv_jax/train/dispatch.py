"""Many batches sent to the device at once, with the host always a stack ahead."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.compiler.cached import CachedJit
from nerv_jax.errors import DivergedError
from nerv_jax.native.target import LINE
from nerv_jax.train.devices import Devices
from nerv_jax.train.objective import LOSS, CheckedBatch, Sums
from nerv_jax.train.widening import Widening

Step = Callable[[Any, Any, CheckedBatch], tuple[Any, Sums]]
Form = tuple[Any, ...]
Table = Any  # `[batches, names, 2]`: each batch's `Sums`
_Loop = tuple[Any, Any, Table]  # what moves, the place in the stack, and the results

# On a CPU each call maps its working memory afresh, which can cost a tenth of one large step.
_LEAST_BATCHES = 2
_MOST_BATCHES = 64
_MOST_BYTES = 1 << 25
_MOST_SENT_BYTES = 1 << 22  # of a stack that is copied whole, however few its batches
# A device queues only so many launches, and they must last while the next stack is prepared.
_MOST_QUEUED = 16
# Calls of about these lengths hide the host's work, and keep Ctrl-C or a progress bar prompt.
_CALL_SECONDS, _WATCHED_SECONDS = 1.5, 0.3


class Many(NamedTuple):
    """`run(moving, fixed, stack, count)` is a step on the first `count` batches, donating `moving`.

    There is one program for a shape, whatever the count, so the grouping changes no result.
    `begin(moving, fixed, stack)` starts to compile it.
    """

    run: Callable[[Any, Any, CheckedBatch, int], tuple[Any, Table]]
    begin: Callable[[Any, Any, CheckedBatch], object]


def compile_many(step: Step, names: Iterable[str], devices: Devices) -> Many:
    """`step` on stacks, as suits the device. `names` are those of its sums."""
    names = list(names)

    def first(stack: CheckedBatch) -> tuple[Any, Any]:
        # One table and an unsigned place make the fewest kernels to compile.
        shape = len(stack.chunk.present), len(names), 2
        return np.uint32(0), np.zeros(shape, jnp.result_type(float))

    def one(loop: _Loop, fixed: Any, stack: CheckedBatch) -> _Loop:
        moving, index, sums = loop
        moving, new = step(moving, fixed, jax.tree.map(lambda x: x[index], stack))
        row = jnp.array([new[name] for name in names], sums.dtype)
        return moving, index + 1, lax.dynamic_update_index_in_dim(sums, row, index, 0)

    def in_one_call(moving: Any, fixed: Any, stack: CheckedBatch, count: Any) -> tuple[Any, Table]:
        loop = (moving, *first(stack))
        moving, _, sums = lax.while_loop(
            lambda loop: loop[1] < count, lambda loop: one(loop, fixed, stack), loop
        )
        return moving, sums

    compiled = functools.partial(CachedJit, donate_argnums=0, out_shardings=devices.everywhere)
    if _loops_on_device():
        looping = compiled(in_one_call)
        return Many(looping, lambda *given: looping.prepared(*given, 0))
    each = compiled(one)

    def placed(moving: Any, fixed: Any, stack: CheckedBatch) -> tuple[_Loop, Any, CheckedBatch]:
        return (moving, *devices.private_copy(first(stack))), fixed, devices.sent(stack)

    def in_a_queue(moving: Any, fixed: Any, stack: CheckedBatch, count: int) -> tuple[Any, Table]:
        loop, fixed, stack = placed(moving, fixed, stack)
        launch = each.prepared(loop, fixed, stack)
        for _ in range(count):
            loop = launch(loop, fixed, stack)
        return loop[0], loop[2]

    return Many(in_a_queue, lambda *given: each.prepared(*placed(*given)))


def _loops_on_device() -> bool:
    """A GPU's loops are driven by the host, which would wait at each trip to hear of the next."""
    return jax.default_backend() == "cpu"


class Stacker:
    """Groups consecutive batches of one shape into stacks, sized by that shape only."""

    def __init__(self, devices: Devices) -> None:
        # Processes must agree on the groups, so they cannot go by clocks.
        self._adapts = not devices.spans_processes
        self._limit = _LEAST_BATCHES if self._adapts else _MOST_BATCHES
        self._bytes = _MOST_BYTES if _loops_on_device() and devices.count == 1 else _MOST_SENT_BYTES
        self._most = _MOST_BATCHES if _loops_on_device() else _MOST_QUEUED

    def __call__(
        self, batches: Iterable[CheckedBatch], widening: Widening, is_watched: bool
    ) -> Iterator[tuple[CheckedBatch, list[CheckedBatch]]]:
        """Each stack, and its batches as they came."""
        wanted, before = _WATCHED_SECONDS if is_watched else _CALL_SECONDS, 0
        for like, group in self._groups(batches, widening):
            started = time.perf_counter()
            yield self.stacked(like, group), group
            # The caller has sent this stack, and waited for the one before it.
            if self._adapts and before:
                fitting = int(before * wanted / (time.perf_counter() - started))
                least = max(self._limit // 2, _LEAST_BATCHES)  # the wait may have been to compile
                self._limit = min(max(fitting, least), 4 * self._limit, self._most)
            before = len(group)

    def _groups(
        self, batches: Iterable[CheckedBatch], widening: Widening
    ) -> Iterator[tuple[CheckedBatch, list[CheckedBatch]]]:
        group: list[CheckedBatch] = []
        like: Any = None
        for batch in batches:
            shaped = widening.like(batch)
            if group and form_of(shaped) != form_of(like):
                yield like, group
                group = []
            # A source may reuse its buffers for the next batch.
            group.append(jax.tree.map(np.array, batch))
            like = shaped
            if len(group) >= min(self._limit, self._capacity(like)):
                yield like, group
                group = []
        if group:
            yield like, group

    def stacked(self, like: CheckedBatch, group: Iterable[CheckedBatch]) -> CheckedBatch:
        """The batches, padded to the shapes of `like`, at the start of a stack for those."""
        size = self._capacity(like)

        def stack(shaped: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
            found = _unwritten((size, *shaped.shape), jnp.result_type(shaped))
            for number, array in enumerate(arrays):
                if array.shape != shaped.shape:
                    found[number] = 0
                found[number][tuple(map(slice, array.shape))] = array
            return found

        return jax.tree.map(stack, like, *group)

    def _capacity(self, batch: CheckedBatch) -> int:
        size = 4 * sum(leaf.size for leaf in jax.tree.leaves(batch))
        return max(1, min(_MOST_BATCHES, self._bytes // size))


def _unwritten(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """XLA reads an aligned array in place, so the part that is not used costs nothing."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:size].view(dtype).reshape(shape)


def form_of(batch: CheckedBatch) -> Form:
    """What two batches share if one program takes both."""
    return batch.layout, *((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(batch))


class Tally:
    """Sums over batches in double precision, in an order that does not depend on the grouping."""

    def __init__(
        self, batches: int, sums: Iterable[tuple[str, float, float]], diverging: str | None
    ) -> None:
        self.batches = batches
        self._sums = {name: (total, count) for name, total, count in sums}
        self._waiting: tuple[Sequence[str], Table, int] | None = None
        self._diverging = diverging

    def add(self, names: Sequence[str], table: Table, count: int) -> None:
        """Take a call's results. They are read one call later, when the device is busy again."""
        self.settle()
        self._waiting = names, table, count

    def settle(self) -> None:
        """Wait for the results that are still on the device."""
        if self._waiting is None:
            return
        (names, table, count), self._waiting = self._waiting, None
        columns = zip(names, np.asarray(table).transpose(1, 2, 0), strict=True)
        for name, (totals, counts) in sorted(columns, key=lambda column: column[0]):
            for index in range(count):
                if name == LOSS and self._diverging and not math.isfinite(totals[index]):
                    raise diverged(
                        f"The loss became {totals[index]} at batch {self.batches + index + 1} of "
                        f"{self._diverging}."
                    )
                total, number = self._sums.get(name, (0.0, 0))
                self._sums[name] = total + float(totals[index]), number + float(counts[index])
        self.batches += count

    @property
    def sums(self) -> tuple[tuple[str, float, float], ...]:
        return tuple((name, *pair) for name, pair in self._sums.items())

    @property
    def count(self) -> int:
        count = self._sums.get(LOSS, (0.0, 0))[1]  # with gaps in the targets, no whole number
        return max(round(count), int(count > 0))

    def means(self) -> dict[str, float]:
        return {name: total / (count or 1) for name, (total, count) in self._sums.items()}


def diverged(what: str) -> DivergedError:
    """The error for numbers that stopped being finite."""
    return DivergedError(
        f"{what} Lower the learning rate, clip the gradient, or look for NaN in the data. "
        "The last checkpoint, and the state that was passed in, are unharmed."
    )
