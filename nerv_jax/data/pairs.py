"""Sentence pairs, one a slot, with the source on a time axis of its own."""

from collections.abc import Iterator

import numpy as np

from nerv_jax.data.batch import Batch, Batches
from nerv_jax.graph import padding
from nerv_jax.graph.wiring import TIME

SOURCE = "source"


class SentencePairs(Batches):
    """Ids `[time]` of sources and targets, in batches of similar length; `seed` shuffles them."""

    def __init__(
        self, sources: list[np.ndarray], targets: list[np.ndarray], slots: int, seed: int | None
    ) -> None:
        self._sides, self._seed = {SOURCE: sources, TIME: targets}, seed
        self._slots = min(slots, len(sources))
        # Both sides are padded alike, so the shapes are as few as with one time axis.
        self._buckets = np.array(
            [
                padding.bucket_length(max(map(len, pair)))
                for pair in zip(sources, targets, strict=True)
            ]
        )

    def __len__(self) -> int:
        return -(-len(self._buckets) // self._slots)

    def epoch(self, number: int) -> Iterator[Batch]:
        order, firsts = np.arange(len(self._buckets)), np.arange(len(self)) * self._slots
        if self._seed is not None:
            rng = np.random.default_rng([self._seed, number])
            order, firsts = rng.permutation(order), rng.permutation(firsts)
        order = order[np.argsort(self._buckets[order], kind="stable")]
        for first in firsts:
            yield self._batch(order[first : first + self._slots])

    def _batch(self, chosen: np.ndarray) -> Batch:
        steps, ids, flags = self._buckets[chosen].max(), [], {}
        for axis, side in self._sides.items():
            sentences = [side[index] for index in chosen]
            ids.append(padding.pad_sequences(sentences, steps, self._slots))
            flags[axis] = padding.sequence_flags(list(map(len, sentences)), steps, self._slots)
        return Batch(ids[0], ids[1], flags, np.arange(self._slots) < len(chosen))
