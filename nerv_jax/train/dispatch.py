"""Many batches in one call to the device, with the host always a call ahead."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.errors import DivergedError
from nerv_jax.train.devices import Devices
from nerv_jax.train.objective import LOSS, CheckedBatch, Sums

Step = Callable[[Any, Any, CheckedBatch], tuple[Any, Sums]]

# On a CPU each call maps its working memory afresh, which can cost a tenth of one large step.
_LEAST_BATCHES = 2
_MOST_BATCHES = 64
_MOST_BYTES = 1 << 22
# Calls of about this length hide the host's work, and keep Ctrl-C and the progress bar prompt.
_CALL_SECONDS = 1.5


def compile_many(step: Step, names: Iterable[str], devices: Devices) -> Callable[..., Any]:
    """`(moving, fixed, stack, count)`: `step` on the first `count` batches, donating `moving`.

    The count is an argument, so short stacks need no compilation of their own.
    """
    names = list(names)

    def many(moving: Any, fixed: Any, stack: CheckedBatch, count: Any) -> tuple[Any, Sums]:
        def one(index: Any, loop: tuple[Any, Sums]) -> tuple[Any, Sums]:
            moved, sums = step(loop[0], fixed, jax.tree.map(lambda x: x[index], stack))
            return moved, jax.tree.map(lambda all, new: all.at[index].set(new), loop[1], sums)

        size = len(stack.chunk.present)
        sums = {name: (jnp.zeros(size), jnp.zeros(size, int)) for name in names}
        return lax.fori_loop(0, count, one, (moving, sums))

    return jax.jit(many, donate_argnums=0, out_shardings=devices.everywhere)


class Stacker:
    """Groups consecutive batches of one shape into stacks, sized by that shape only."""

    def __init__(self, adapts: bool) -> None:
        self._adapts = adapts  # processes must agree on the groups, so they cannot go by clocks
        self._limit = _LEAST_BATCHES if adapts else _MOST_BATCHES

    def __call__(
        self, batches: Iterable[CheckedBatch]
    ) -> Iterator[tuple[CheckedBatch, list[CheckedBatch]]]:
        group: list[CheckedBatch] = []
        for batch in batches:
            if group and _form(batch) != _form(group[0]):
                yield from self._timed(group)
                group = []
            # A source may reuse its buffers for the next batch.
            group.append(jax.tree.map(np.array, batch))
            if len(group) >= min(self._limit, _capacity(batch)):
                yield from self._timed(group)
                group = []
        if group:
            yield from self._timed(group)

    def _timed(
        self, group: list[CheckedBatch]
    ) -> Iterator[tuple[CheckedBatch, list[CheckedBatch]]]:
        size = _capacity(group[0])

        def stacked(*arrays: np.ndarray) -> np.ndarray:
            stack = np.zeros((size, *arrays[0].shape), jnp.result_type(arrays[0]))
            stack[: len(arrays)] = arrays
            return stack

        started = time.perf_counter()
        yield jax.tree.map(stacked, *group), group
        if self._adapts:
            seconds = time.perf_counter() - started
            if seconds < _CALL_SECONDS / 2:
                self._limit = min(2 * self._limit, _MOST_BATCHES)
            elif seconds > 2 * _CALL_SECONDS:
                self._limit = max(self._limit // 2, _LEAST_BATCHES)


def _form(batch: CheckedBatch) -> list[Any]:
    return [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(batch)]


def _capacity(batch: CheckedBatch) -> int:
    size = 4 * sum(leaf.size for leaf in jax.tree.leaves(batch))
    return max(1, min(_MOST_BATCHES, _MOST_BYTES // size))


class Tally:
    """Sums over batches in double precision, in an order that does not depend on the grouping."""

    def __init__(
        self, batches: int, sums: Iterable[tuple[str, float, float]], diverging: str | None
    ) -> None:
        self.batches = batches
        self._sums = {name: (total, count) for name, total, count in sums}
        self._waiting: tuple[Sums, int] | None = None
        self._diverging = diverging

    def add(self, sums: Sums, count: int) -> None:
        """Take a call's results. They are read one call later, when the device is busy again."""
        self.settle()
        self._waiting = sums, count

    def settle(self) -> None:
        """Wait for the results that are still on the device."""
        if self._waiting is None:
            return
        (sums, count), self._waiting = self._waiting, None
        for name, (totals, counts) in jax.device_get(sums).items():
            for index in range(count):
                if name == LOSS and self._diverging and not math.isfinite(totals[index]):
                    raise diverged(
                        f"The loss became {totals[index]} at batch {self.batches + index + 1} of "
                        f"{self._diverging}."
                    )
                total, number = self._sums.get(name, (0.0, 0))
                self._sums[name] = total + float(totals[index]), number + int(counts[index])
        self.batches += count

    @property
    def sums(self) -> tuple[tuple[str, float, float], ...]:
        return tuple((name, *pair) for name, pair in self._sums.items())

    @property
    def count(self) -> int:
        return int(self._sums.get(LOSS, (0.0, 0))[1])

    def means(self) -> dict[str, float]:
        return {name: total / max(count, 1) for name, (total, count) in self._sums.items()}


def diverged(what: str) -> DivergedError:
    """The error for numbers that stopped being finite."""
    return DivergedError(
        f"{what} Lower the learning rate, clip the gradient, or look for NaN in the data. "
        "The last checkpoint, and the state that was passed in, are unharmed."
    )
