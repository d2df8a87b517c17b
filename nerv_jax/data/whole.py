"""Whole sequences, one a slot, in batches of similar length."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from nerv_jax.data.batch import Batch, Batches
from nerv_jax.errors import DataError, check_choice, check_count
from nerv_jax.graph import padding
from nerv_jax.graph.wiring import TIME


def batch_sequences(
    inputs: Sequence[Any],
    targets: Sequence[Any] | None = None,
    batch_size: int = 32,
    *,
    labels: str | None = None,
    shuffle: bool = True,
    seed: int = 0,
) -> Batches:
    """Batches of sequences that are never cut, padded to two lengths for each doubling.

    Args:
        inputs: arrays `[time, dim]`, or ids `[time]`.
        targets: one for each sequence.
        labels: what a target is. "frame": `[time]` or `[time, dim]`, a label a frame.
            "sequence": a number or a vector. "free": ids of any length, as for CTC, which are
            batched as `[batch, longest]` with -1 for padding. The first two are told apart by
            shape if this is left out.
        shuffle: give each epoch its own batches and order.
    """
    check_count("batch_size", batch_size)
    arrays = padding.as_sequences(inputs, "inputs")
    if not arrays:
        raise DataError("There are no sequences to batch.")
    columns: list[Any] = [arrays]
    axes: list[str | None] = [TIME]
    if targets is not None:
        if len(targets) != len(arrays):
            raise DataError(f"There are {len(arrays)} sequences but {len(targets)} targets.")
        labels = labels or _guess_labels(arrays, targets)
        check_choice("labels", labels, ("frame", "sequence", "free"))
        columns.append(_target_column(arrays, targets, labels))
        axes.append(TIME if labels == "frame" else None)
    return WholeSequences(columns, axes, batch_size, seed if shuffle else None, labels == "free")


def _guess_labels(arrays: list[np.ndarray], targets: Sequence[Any]) -> str:
    shapes = [np.shape(target) for target in targets]
    if all(shape[:1] == (len(array),) for shape, array in zip(shapes, arrays, strict=True)):
        return "frame"
    is_vector = len(shapes[0]) == 1 and np.asarray(targets[0]).dtype.kind == "f"
    return "sequence" if not shapes[0] or (is_vector and len(set(shapes)) == 1) else "frame"


def _target_column(arrays: list[np.ndarray], targets: Sequence[Any], labels: str) -> Any:
    if labels == "sequence":
        for number, target in enumerate(map(np.asarray, targets)):
            if target.shape != np.shape(targets[0]) or target.dtype.kind in "OUS":
                raise DataError(
                    f"targets[{number}] is {target.dtype}{list(target.shape)}, but labels of "
                    "sequences must be numbers, or vectors of one size."
                )
        return np.asarray(targets)
    wanted = padding.as_sequences(targets, "targets")
    if labels == "frame":
        repair = " If that is meant, give labels='sequence' or labels='free'."
        padding.check_frame_targets(arrays, wanted, repair)
        return wanted
    padded = np.full((len(wanted), max(1, *map(len, wanted))), -1, np.int32)
    for number, ids in enumerate(wanted):
        if ids.size and (ids.ndim != 1 or ids.dtype.kind not in "iu"):
            raise DataError(f"With labels='free', targets[{number}] must be integer ids [n].")
        padded[number, : len(ids)] = ids
    return padded


class Bucketed(Batches):
    """Groups sequences of one padded length; `seed` shuffles within and among the groups."""

    def __init__(self, lengths: Iterable[int], slots: int, seed: int | None) -> None:
        self._buckets = np.array([padding.bucket_length(length) for length in lengths])
        self._slots, self._seed = min(slots, len(self._buckets)), seed

    def __len__(self) -> int:
        return -(-len(self._buckets) // self._slots)

    def epoch(self, number: int) -> Iterator[Batch]:
        order, firsts = np.arange(len(self._buckets)), np.arange(len(self)) * self._slots
        if self._seed is not None:
            rng = np.random.default_rng([self._seed, number])
            order, firsts = rng.permutation(order), rng.permutation(firsts)
        order = order[np.argsort(self._buckets[order], kind="stable")]
        for first in firsts:
            chosen = order[first : first + self._slots]
            yield self._batch(chosen, np.arange(self._slots) < len(chosen))

    @abc.abstractmethod
    def _batch(self, chosen: np.ndarray, present: np.ndarray) -> Batch: ...


class WholeSequences(Bucketed):
    """One column for each port, on the time axis named in `axes`; the first is the input."""

    def __init__(
        self,
        columns: list[Any],
        axes: list[str | None],
        slots: int,
        seed: int | None,
        free: bool = False,
    ) -> None:
        super().__init__(map(len, columns[0]), slots, seed)
        self._columns, self._axes, self._free = columns, axes, free

    def _batch(self, chosen: np.ndarray, present: np.ndarray) -> Batch:
        arrays, flags = padding.pad_batch(self._columns, self._axes, chosen, self._slots)
        if self._free:
            arrays[-1][~present] = -1
        return Batch(arrays[0], tuple(arrays[1:]), flags[TIME], present)
