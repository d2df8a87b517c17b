"""Chunks as NERV's readers describe them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nerv_jax.data.batch import Batch
from nerv_jax.errors import DataError
from nerv_jax.ops.borders import SEQ_END, SEQ_NORM, SEQ_START

_KEYS = ("input", "seq_len", "seq_start", "seq_end")


def nerv_chunks(chunks: Iterable[Mapping[str, Any]]) -> list[Batch]:
    """Batches from NERV's form, in which a slot holds a piece of one sequence and then padding.

    A chunk maps `input` and `output` to `[time, batch, ...]` (or a list of these, one a port),
    `seq_len` to each slot's number of real frames, and `seq_start` and `seq_end` to whether a
    sequence starts or ends there. The batch has the `flags`, `flags_pack` and `mask` of these.
    """
    return [_batch(number, chunk) for number, chunk in enumerate(chunks)]


def _batch(number: int, chunk: Mapping[str, Any]) -> Batch:
    for key in _KEYS:
        if key not in chunk:
            raise DataError(f"Chunk {number} has no {key!r}. It needs {', '.join(_KEYS)}.")
    whole = Batch(chunk["input"], chunk.get("output"))
    steps, slots = whole.flags.shape
    length, start, end = (np.asarray(chunk[key]) for key in _KEYS[1:])
    for key, value in zip(_KEYS[1:], (length, start, end), strict=True):
        if value.shape != (slots,):
            raise DataError(
                f"Chunk {number}: {key} has shape {list(value.shape)}, but the input has {slots} "
                "slots. Give one value a slot, and the input as [time, batch, ...]."
            )
    if ((length < 0) | (length > steps)).any():
        raise DataError(f"Chunk {number}: seq_len {length.tolist()} is not within 0 to {steps}.")
    time = np.arange(steps)[:, None]
    starts, ends = (time == 0) & (start != 0), (time == length - 1) & (end != 0)
    flags = (time < length) * (SEQ_NORM + SEQ_START * starts + SEQ_END * ends)
    return Batch(whole.inputs, whole.targets, flags.astype(np.int8))
