"""Ragged sequences end to end in the batch slots, with borders anywhere in a chunk."""

import functools
import heapq
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nerv_jax.data import gaps
from nerv_jax.data.batch import Batch, Batches
from nerv_jax.data.corpus import Corpus
from nerv_jax.errors import DataError, check_count
from nerv_jax.graph.padding import as_sequences, check_frame_targets, check_no_gaps
from nerv_jax.ops.borders import SEQ_END, SEQ_NORM, SEQ_START

# Shuffling blocks, and then within each, keeps memory flat however large the corpus is.
_SHUFFLE_BLOCK = 1 << 16


def pack_sequences(
    sequences: Sequence[Any] | Corpus,
    batch_size: int,
    chunk_size: int,
    *,
    targets: Sequence[Any] | None = None,
    shuffle: bool = False,
    seed: int = 0,
    ignore: float | None = None,
) -> Batches:
    """Chunks `[chunk_size, batch_size]` of independent sequences, packed without gaps.

    A sequence is an array of ids, each the target of the one before, so begin and end a sentence
    with the vocabulary's `eos_id`; a `Corpus` has its lines in this form. With `targets`, one a
    frame, sequences may be frames `[time, dim]`. `shuffle` gives each epoch its own order.
    `ignore` is as for `batch_sequences`.
    """
    check_count("batch_size", batch_size)
    check_count("chunk_size", chunk_size)
    if isinstance(sequences, Corpus):
        if targets is not None:
            raise DataError("A Corpus is its own targets. Leave targets= out.")
        flat = sequences.tokens[:-1], sequences.tokens[1:], sequences.offsets
    else:
        flat = _flattened(as_sequences(sequences, "sequences"), targets, ignore)
    return Packed(*flat, batch_size, chunk_size, seed if shuffle else None, ignore)


def _flattened(
    arrays: list[np.ndarray], targets: Sequence[Any] | None, ignore: float | None
) -> tuple[Any, Any, Any]:
    if targets is not None:
        check_no_gaps(arrays, "the input")
        wanted = gaps.with_gaps(as_sequences(targets, "targets"), ignore)
        check_frame_targets(arrays, wanted)
    elif any(a.size and (a.ndim != 1 or a.dtype.kind not in "iu") for a in arrays):
        raise DataError("pack_sequences takes arrays of integer ids. For frames, give targets=.")
    else:
        arrays, wanted = [a[:-1] for a in arrays], [a[1:] for a in arrays]
    offsets = np.cumsum([0, *map(len, arrays)])
    if not offsets[-1]:
        raise DataError("There is nothing to predict: give at least one sequence of two ids.")
    return np.concatenate(arrays), np.concatenate(wanted), offsets


class _Place(NamedTuple):
    """A sequence's `length` frames from `start` in the flat arrays lie in `slot` from `time`."""

    time: int
    slot: int
    start: int
    length: int


class Packed(Batches):
    """Sequence k is `inputs[offsets[k]:offsets[k + 1]]`. Each goes to the first free slot."""

    def __init__(
        self,
        inputs: np.ndarray,
        targets: np.ndarray,
        offsets: np.ndarray,
        slots: int,
        steps: int,
        seed: int | None,
        ignore: float | None = None,
    ) -> None:
        self._inputs, self._targets, self._offsets = inputs, targets, offsets
        self._slots, self._steps, self._seed, self._ignore = slots, steps, seed, ignore

    def __len__(self) -> int:
        return self._count

    @functools.cached_property
    def _count(self) -> int:
        return -(-max(place.time + place.length for place in self._places(0)) // self._steps)

    def epoch(self, number: int) -> Iterator[Batch]:
        return (batch for batch, _ in self.with_positions(number))

    def with_positions(self, epoch: int) -> Iterator[tuple[Batch, np.ndarray]]:
        """Each batch with `[time, batch]`: where its frames lie in the flat arrays."""
        places, first = self._places(epoch), 0
        running: list[_Place] = []
        waiting = next(places, None)
        while waiting or running:
            while waiting and waiting.time < first + self._steps:
                running.append(waiting)
                waiting = next(places, None)
            index, flags = self._laid_out(running, first)
            yield gaps.chunk(self._inputs[index], self._targets[index], flags, self._ignore), index
            first += self._steps
            running = [place for place in running if place.time + place.length > first]

    def _laid_out(self, places: list[_Place], first: int) -> tuple[np.ndarray, np.ndarray]:
        time, slot, start, length = np.array(places).T
        within = first + np.arange(self._steps)[:, None] - time
        steps, which = np.nonzero((within >= 0) & (within < length))
        within = within[steps, which]
        index = np.zeros((self._steps, self._slots), np.int64)
        flags = np.zeros(index.shape, np.int8)
        index[steps, slot[which]] = start[which] + within
        flags[steps, slot[which]] = (
            SEQ_NORM + SEQ_START * (within == 0) + SEQ_END * (within == length[which] - 1)
        )
        return index, flags

    def _places(self, epoch: int) -> Iterator[_Place]:
        free = [(0, slot) for slot in range(self._slots)]
        for start, stop in self._bounds(epoch):
            if stop > start:
                time, slot = free[0]
                heapq.heapreplace(free, (time + stop - start, slot))
                yield _Place(time, slot, start, stop - start)

    def _bounds(self, epoch: int) -> Iterator[list[int]]:
        rng = None if self._seed is None else np.random.default_rng([self._seed, epoch])
        blocks = np.arange(0, len(self._offsets) - 1, _SHUFFLE_BLOCK)
        for block in rng.permutation(blocks) if rng else blocks:
            edges = self._offsets[block : block + _SHUFFLE_BLOCK + 1]
            bounds = np.stack([edges[:-1], edges[1:]], axis=1)
            yield from (rng.permutation(bounds) if rng else bounds).tolist()
