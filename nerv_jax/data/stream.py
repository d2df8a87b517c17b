"""One long sequence, cut into as many contiguous streams as the batch has slots."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from nerv_jax.data import gaps
from nerv_jax.data.batch import Batch, Batches
from nerv_jax.errors import DataError, check_count
from nerv_jax.graph.padding import as_array, check_no_gaps
from nerv_jax.ops.borders import SEQ_END, SEQ_NORM, SEQ_START

_SHORT_CHUNK_SHARE = 0.05


def chunk_stream(
    token_ids: Any,
    batch_size: int,
    chunk_size: int,
    *,
    targets: Any = None,
    jitter: float = 0.0,
    seed: int = 0,
    ignore: float | None = None,
) -> Batches:
    """Chunks `[chunk_size, batch_size]` of one long text, with state carried along each slot.

    Each token is the target of the one before, so n tokens give n - 1 frames. None is dropped:
    the last chunk is padded. With `targets`, one a frame, the input may be frames `[n, dim]`.
    `ignore` is as for `batch_sequences`.

    With `jitter`, chunk lengths vary from epoch to epoch with that deviation (and one in twenty
    is half as long), as in AWD-LSTM. They are padded to `chunk_size + 2 * jitter`.
    """
    check_count("batch_size", batch_size)
    check_count("chunk_size", chunk_size)
    frames = as_array(token_ids)
    if targets is None and (frames.ndim != 1 or (frames.size and frames.dtype.kind not in "iu")):
        raise DataError(
            f"chunk_stream takes integer ids [n], not {frames.dtype}{list(frames.shape)}. Encode "
            "text with a Vocabulary, or give targets= for frames."
        )
    inputs, wanted = (frames[:-1], frames[1:]) if targets is None else (frames, as_array(targets))
    if wanted.shape[:1] != inputs.shape[:1]:
        raise DataError(f"There are {len(inputs)} frames, but targets of shape {wanted.shape}.")
    if len(inputs) < batch_size:
        raise DataError(
            f"The text is too short for one batch: it gives {len(inputs)} frames, and batch_size "
            f"is {batch_size}. Use more text or a smaller batch_size."
        )
    check_no_gaps([inputs], "the input")
    (wanted,) = gaps.with_gaps([wanted], ignore)
    return _Stream(inputs, wanted, batch_size, chunk_size, jitter, seed, ignore)


class _Stream(Batches):
    def __init__(
        self,
        inputs: np.ndarray,
        targets: np.ndarray,
        slots: int,
        size: int,
        jitter: float,
        seed: int,
        ignore: float | None,
    ) -> None:
        self._inputs, self._targets, self._ignore = inputs, targets, ignore
        self._size, self._jitter, self._seed = size, jitter, seed
        self._steps = size + round(2 * jitter)
        self._lengths = (len(inputs) + np.arange(slots)[::-1]) // slots
        self._starts = np.cumsum(self._lengths) - self._lengths

    def __len__(self) -> int:
        return sum(1 for _ in self._spans(0))

    def epoch(self, number: int) -> Iterator[Batch]:
        for first, size in self._spans(number):
            time = first + np.arange(self._steps)[:, None]
            real = time < np.minimum(self._lengths, first + size)
            marks = SEQ_NORM + SEQ_START * (time == 0) + SEQ_END * (time == self._lengths - 1)
            index = np.where(real, self._starts + time, 0)
            flags = (marks * real).astype(np.int8)
            yield gaps.chunk(self._inputs[index], self._targets[index], flags, self._ignore)

    def _spans(self, epoch: int) -> Iterator[tuple[int, int]]:
        rng = np.random.default_rng([self._seed, epoch])
        first = 0
        for size in itertools.repeat(self._size):
            if first >= self._lengths[0]:
                return
            if self._jitter:
                mean = size / 2 if rng.random() < _SHORT_CHUNK_SHARE else size
                size = int(np.clip(rng.normal(mean, self._jitter), min(5, size), self._steps))
            yield first, size
            first += size
