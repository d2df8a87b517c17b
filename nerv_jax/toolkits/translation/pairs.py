"""Sentence pairs, one a slot, with the source on a time axis of its own."""

import numpy as np

from nerv_jax.data.batch import Batch
from nerv_jax.data.whole import Bucketed
from nerv_jax.graph import padding
from nerv_jax.graph.wiring import TIME

SOURCE = "source"


class SentencePairs(Bucketed):
    """Ids `[time]` of sources and targets, in batches of similar length; `seed` shuffles them."""

    def __init__(
        self, sources: list[np.ndarray], targets: list[np.ndarray], slots: int, seed: int | None
    ) -> None:
        # Both sides are padded alike, so the shapes are as few as with one time axis.
        super().__init__(list(map(max, map(len, sources), map(len, targets))), slots, seed)
        self._sides = {SOURCE: sources, TIME: targets}

    def _batch(self, chosen: np.ndarray, bucket: int) -> Batch:
        ids, flags = [], {}
        for axis, side in self._sides.items():
            sentences = [side[index] for index in chosen]
            ids.append(padding.pad_sequences(sentences, bucket, self._slots))
            flags[axis] = padding.sequence_flags(list(map(len, sentences)), bucket, self._slots)
        return Batch(ids[0], ids[1], flags, self._present(chosen))
