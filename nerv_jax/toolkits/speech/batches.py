"""Minibatches of single frames, shuffled across utterances."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nerv_jax.data.batch import Batch, Batches
from nerv_jax.graph.padding import sequence_flags
from nerv_jax.toolkits.speech.streaming import Frames, Stream

_SHUFFLED_FRAMES = 32768  # the size of Kaldi's randomizer


class FrameBatches(Batches):
    """Batches `[1, batch_size, ...]`, with a frame in each slot.

    Args:
        inputs: an array `[time, dim]` for each utterance.
        targets: for each kind of target, an array `[time]` for each utterance.
        prepare: maps numbered utterances to what the network takes. It runs in every epoch, so
            that spliced frames never all lie in memory.
        seed: None keeps the order.
        drop_rest: leave out a last batch that is not full, as Kaldi does, if it has others.
    """

    def __init__(
        self,
        inputs: Sequence[np.ndarray],
        targets: Sequence[Sequence[np.ndarray]],
        prepare: Callable[[Stream[int]], Stream[int]],
        batch_size: int,
        seed: int | None,
        *,
        drop_rest: bool,
    ) -> None:
        self._inputs, self._targets, self._prepare, self._seed = inputs, targets, prepare, seed
        total = sum(map(len, inputs))
        self._size = min(batch_size, total)
        self._count = total // self._size if drop_rest else -(-total // self._size)

    def __len__(self) -> int:
        return self._count

    def epoch(self, number: int) -> Iterator[Batch]:
        done = 0
        for window in self._windows(number):
            for first in range(0, len(window[0]), self._size):
                if (done := done + 1) <= self._count:
                    yield self._batch([column[first : first + self._size] for column in window])

    def _windows(self, epoch: int) -> Iterator[list[np.ndarray]]:
        rng = None if self._seed is None else np.random.default_rng([self._seed, epoch])
        order = rng.permutation if rng else np.arange
        queues = [Frames() for _ in range(1 + len(self._targets))]
        size = -(-_SHUFFLED_FRAMES // self._size) * self._size

        def window(count: int) -> list[np.ndarray]:
            rows = order(count)
            return [queue.take(count)[rows] for queue in queues]

        for index, frames in self._prepare((n, self._inputs[n]) for n in order(len(self._inputs))):
            for queue, rows in zip(
                queues, [frames, *(t[index] for t in self._targets)], strict=True
            ):
                queue.add(rows)
            while len(queues[0]) >= size:
                yield window(size)
        yield window(len(queues[0]))

    def _batch(self, columns: list[np.ndarray]) -> Batch:
        spare = self._size - len(columns[0])
        present = np.arange(self._size) < len(columns[0])
        inputs, *targets = (
            np.pad(c, [(0, spare)] + [(0, 0)] * (c.ndim - 1))[None] for c in columns
        )
        flags = sequence_flags([1] * len(columns[0]), 1, self._size)
        return Batch(inputs, tuple(targets), flags, present)
