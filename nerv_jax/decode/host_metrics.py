"""Metrics that run on the host, over whole sequences without their padding."""

import abc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nerv_jax.data.batch import Batch, as_batch
from nerv_jax.data.labelling import as_taken, is_per_frame
from nerv_jax.errors import DataError
from nerv_jax.graph.wiring import Wiring
from nerv_jax.model import Model
from nerv_jax.ops.borders import SEQ_END, SEQ_NORM, SEQ_START


@dataclass
class Examples:
    """A list of sequences for each array of the batches; the first `inputs` are their inputs.

    `decoded` lets metrics share what they decode alike.
    """

    columns: list[list[np.ndarray]]
    inputs: int
    decoded: list[tuple[Any, Any]] = field(default_factory=list)


class HostMetric(abc.ABC):
    """One figure for a model and a whole data set."""

    @abc.abstractmethod
    def measure(self, model: Model, examples: Examples) -> float: ...


def measured(
    metrics: Mapping[str, HostMetric], model: Model, data: Iterable[Any]
) -> dict[str, float]:
    """Each metric's figure."""
    examples = Examples([], 0)
    for batch in map(as_batch, data):
        columns = _unpadded(as_taken(batch, model.network.wiring), model.network.wiring)
        examples.columns, examples.inputs = (
            examples.columns or [[] for _ in columns],
            len(batch.inputs),
        )
        for column, more in zip(examples.columns, columns, strict=True):
            column += more
    return {name: float(metric.measure(model, examples)) for name, metric in metrics.items()}


def _unpadded(batch: Batch, wiring: Wiring) -> list[list[np.ndarray]]:
    slots, columns = np.flatnonzero(batch.present), []
    for port, array in enumerate(map(np.asarray, (*batch.inputs, *batch.targets))):
        marks = _flags_of(batch, wiring, port, array)
        if marks is None:
            columns.append(list(array[slots]))
            continue
        marks = np.asarray(marks)
        real = marks & SEQ_NORM != 0
        for border in (SEQ_START, SEQ_END):
            if ((real & (marks & border != 0)).sum(axis=0) != real.any(axis=0)).any():
                raise DataError(
                    "A metric of sequences needs each whole, in a slot of its own. Batch the "
                    "validation data with batch_sequences."
                )
        columns.append([array[real[:, slot], slot] for slot in slots])
    return columns


def _flags_of(batch: Batch, wiring: Wiring, port: int, array: np.ndarray) -> Any:
    """The flags of an array, or None if it has one value a sequence."""
    if port >= len(wiring.inputs):
        is_framed = is_per_frame(batch) is not False and array.shape[:2] == batch.main_flags.shape
        return batch.main_flags if is_framed else None
    end = wiring.inputs[port]
    if (axis := wiring.axis(end)) is None or not isinstance(batch.flags, Mapping):
        return batch.flags if axis else None
    return batch.flags.get(str(end), batch.flags.get(axis))
