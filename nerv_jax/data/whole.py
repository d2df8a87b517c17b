"""Whole sequences, one a slot, in batches of similar length."""

import abc
import functools
import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nerv_jax.data import gaps, labelling
from nerv_jax.data.batch import Batch, Batches
from nerv_jax.errors import DataError, check_choice, check_count
from nerv_jax.graph import padding
from nerv_jax.graph.connections import INPUT
from nerv_jax.graph.wiring import TIME
from nerv_jax.ops.borders import UNLABELLED


def batch_sequences(
    inputs: Sequence[Any],
    targets: Sequence[Any] | None = None,
    batch_size: int = 32,
    *,
    labels: str | None = None,
    shuffle: bool = True,
    seed: int = 0,
    ports: int | None = None,
    ignore: float | None = None,
    shapes: int | None = None,
) -> Batches:
    """Batches of sequences that are never cut, padded to two lengths for each doubling.

    Args:
        inputs: arrays `[time, dim]`, or ids `[time]`. For a network with several inputs, tuples
            of these or of numbers, such as `(source, decoder_input)`, each of its own length.
        targets: one for each sequence.
        labels: what a target is. "frame": `[time]` or `[time, dim]`, a label a frame (of any one
            input). "sequence": a number or a vector. "free": ids of any length, as for CTC, which
            are batched as `[batch, longest]` with -1 for padding. The first two are told apart
            by shape if this is left out, and where both fit, by whether the network pools.
        shuffle: give each epoch its own batches and order.
        ports: the size of the tuples. Needed only if all their arrays are of one shape, since a
            tuple is then read as the frames of one sequence.
        ignore: a label, such as -100, that adds nothing to loss, count or metrics. Its frame is
            still read. A sequence with this for its one label is left out. `np.nan` leaves out
            the real values that are missing, also where they are only some of a frame's.
        shapes: pad to at most this many lengths instead, those that waste least. Each costs a
            compilation on a GPU, or in `Trainer.step`. On a CPU, an epoch joins lengths by itself.
    """
    check_count("batch_size", batch_size)
    if shapes is not None:
        check_count("shapes", shapes)
    columns = _input_columns(list(inputs), ports)
    if not len(columns[0]):
        raise DataError("There are no sequences to batch.")
    for number, column in enumerate(columns, start=1):
        padding.check_no_gaps(column, f"input {number}", per_frame=isinstance(column, list))
    count, layout = len(columns), None
    if targets is not None:
        if len(targets) != len(columns[0]):
            raise DataError(f"There are {len(columns[0])} sequences but {len(targets)} targets.")
        framed = [column for column in columns if isinstance(column, list)]
        kind = labels or labelling.guess(framed, targets)
        check_choice("labels", kind, ("frame", "sequence", "free"))
        columns.append(labelling.column(framed, targets, kind, ignore))
        is_open = kind == "frame" and not labels and labelling.could_be_vectors(columns[-1], ignore)
        layout = "guessed" if is_open else kind
        if kind == "sequence" and ignore is not None:
            columns = labelling.without_ignored(columns, ignore)
    elif ignore is not None:
        raise DataError("ignore= is for labels. Give them as targets.")
    axes = [TIME if isinstance(column, list) else None for column in columns]
    return WholeSequences(
        columns, axes, batch_size, seed if shuffle else None, count, layout, ignore, shapes
    )


def _input_columns(inputs: list[Any], ports: int | None) -> list[Any]:
    """A list of arrays for each input of frames, and an array for each of numbers."""
    if ports is None:
        are_tuples = all(isinstance(item, tuple) for item in inputs)
        ports = len(inputs[0]) if are_tuples and _differ_in_shape(inputs) else None
    if ports is None:
        try:
            return [padding.as_sequences(inputs, "inputs")]
        except DataError as error:
            raise DataError(f"{error} Several inputs go in a tuple for each sequence.") from None
    check_count("ports", ports)
    for number, item in enumerate(inputs):
        if not isinstance(item, tuple | list) or len(item) != ports:
            raise DataError(f"inputs[{number}] is no tuple of {ports}, one for each input.")
    columns: list[Any] = []
    for port in range(ports):
        column, what = [item[port] for item in inputs], f"Input {port + 1} of inputs"
        if port and all(np.isscalar(value) for value in column):
            columns += padding.as_sequences([column], what)
        else:
            columns.append(padding.as_sequences(column, what))
    return columns


def _differ_in_shape(items: list[Any]) -> bool:
    lengths = {operator.length_hint(x, -1) for item in items for x in item}
    return len(lengths) > 1 or len({np.shape(x) for item in items[:1] for x in item}) > 1


class Bucketed(Batches):
    """Groups sequences of one padded length; `seed` shuffles within and among the groups."""

    def __init__(
        self, lengths: Sequence[int], slots: int, seed: int | None, shapes: int | None = None
    ) -> None:
        if shapes:
            self._buckets = padding.fitted_lengths(lengths, shapes)
        else:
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
            yield self._batch(chosen, self._buckets[chosen].max())

    @functools.cached_property
    def counts(self) -> dict[int, int]:
        """How many batches of each padded length an epoch has."""
        tops = np.maximum.reduceat(np.sort(self._buckets), np.arange(len(self)) * self._slots)
        return Counter(tops.tolist())

    def sample(self, bucket: int) -> Batch:
        """A batch with the shapes of those that are padded to this length."""
        return self._batch(self._buckets.argmin(0, keepdims=True), bucket)

    def _present(self, chosen: np.ndarray) -> np.ndarray:
        return np.arange(self._slots) < len(chosen)

    @abc.abstractmethod
    def _batch(self, chosen: np.ndarray, bucket: int) -> Batch: ...


class WholeSequences(Bucketed):
    """One column for each port: of sequences, or of one value each where `axes` has None.

    The first `inputs` are the inputs. Columns are padded in proportion to their mean lengths, so
    several give as few shapes as one. `layout` is as for `Batch`.
    """

    def __init__(
        self,
        columns: list[Any],
        axes: Sequence[str | None],
        slots: int,
        seed: int | None,
        inputs: int = 1,
        layout: str | None = None,
        ignore: float | None = None,
        shapes: int | None = None,
    ) -> None:
        self._columns, self._inputs, self._layout, self._ignore = columns, inputs, layout, ignore
        framed = [port for port, axis in enumerate(axes) if axis]
        self._lengths = {port: np.array(list(map(len, columns[port]))) for port in framed}
        most = max(own.sum() for own in self._lengths.values()) + 1
        self._shares = {port: (own.sum() + 1) / most for port, own in self._lengths.items()}
        scaled = [np.ceil(self._lengths[port] / self._shares[port]) for port in framed]
        super().__init__(np.max(scaled, axis=0).astype(int).tolist(), slots, seed, shapes)
        self._longest = {k: padding.bucket_length(int(x.max())) for k, x in self._lengths.items()}
        last = self._lengths[framed[-1]]
        self._beside_last = [k for k in framed if np.array_equal(self._lengths[k], last)]

    def _batch(self, chosen: np.ndarray, bucket: int) -> Batch:
        arrays, flags, present = [], {}, self._present(chosen)
        for port, column in enumerate(self._columns):
            if port not in self._lengths:
                arrays.append(padding.pad_slots(column[chosen], self._slots))
                continue
            steps = min(math.ceil(bucket * self._shares[port]), self._longest[port])
            own = [column[number] for number in chosen.tolist()]
            arrays.append(padding.pad_sequences(own, steps, self._slots))
            flags[port] = padding.sequence_flags(self._lengths[port][chosen], steps, self._slots)
        if self._layout == "free":
            arrays[-1][~present] = -1
        elif self._ignore is not None and (last := len(arrays) - 1) in flags:
            arrays[last], is_ignored = gaps.unlabelled(arrays[last], flags[last], self._ignore)
            for port in self._beside_last:
                flags[port][is_ignored] |= UNLABELLED
        by_port = {f"{INPUT}[{port + 1}]": marks for port, marks in flags.items()}
        return Batch(
            tuple(arrays[: self._inputs]),
            tuple(arrays[self._inputs :]),
            flags[0] if self._inputs == 1 else by_port,
            present,
        ).with_layout(self._layout)
