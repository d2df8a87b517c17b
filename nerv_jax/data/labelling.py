"""The targets of whole sequences: what kind they are, and how a network takes them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nerv_jax.data import gaps
from nerv_jax.data.batch import Batch
from nerv_jax.errors import DataError
from nerv_jax.graph import padding
from nerv_jax.graph.wiring import Wiring

Column = list[np.ndarray]


def guess(inputs: Sequence[Column], targets: Sequence[Any]) -> str:
    """Whether targets are of each "frame" or of each "sequence", by their shapes."""
    shapes = [np.shape(target) for target in targets]
    if _beside(inputs, [shape[0] if shape else -1 for shape in shapes]) is not None:
        return "frame"
    is_vector = len(shapes[0]) == 1 and padding.as_array(targets[0]).dtype.kind == "f"
    return "sequence" if not shapes[0] or (is_vector and len(set(shapes)) == 1) else "frame"


def column(
    inputs: Sequence[Column], targets: Sequence[Any], kind: str, ignore: float | None
) -> Any:
    """A list of arrays for labels of frames, and else one array."""
    if kind == "sequence":
        targets = list(map(padding.as_array, targets))
        for number, target in enumerate(targets):
            if target.shape != np.shape(targets[0]) or target.dtype.kind in "OUS":
                raise DataError(
                    f"targets[{number}] is {target.dtype}{list(target.shape)}, but labels of "
                    "sequences must be numbers, or vectors of one size."
                )
        return np.asarray(gaps.with_gaps(targets, ignore, per_frame=False))
    wanted = gaps.with_gaps(padding.as_sequences(targets, "targets"), ignore)
    if kind == "frame":
        repair = " If that is meant, give labels='sequence' or labels='free'."
        frames = _beside(inputs, list(map(len, wanted))) or inputs[-1]
        padding.check_frame_targets(frames, wanted, repair)
        return wanted
    if ignore is not None:
        wanted = [ids[ids != ignore] for ids in wanted]
    padded = np.full((len(wanted), max(1, *map(len, wanted))), -1, np.int32)
    for number, ids in enumerate(wanted):
        if ids.size and (ids.ndim != 1 or ids.dtype.kind not in "iu"):
            raise DataError(f"With labels='free', targets[{number}] must be integer ids [n].")
        padded[number, : len(ids)] = ids
    return padded


def without_ignored(columns: list[Any], ignore: float) -> list[Any]:
    """The columns without the sequences whose one label, in the last, is `ignore`."""
    kept = np.flatnonzero(~gaps.ignored(columns[-1], ignore, 1))
    if not len(kept):
        raise DataError(f"Every label is {ignore}, so there are no sequences to batch.")
    return [[own[n] for n in kept] if isinstance(own, list) else own[kept] for own in columns]


def as_taken(batch: Batch, wiring: Wiring, *, is_pooled: bool = False) -> Batch:
    """`batch`, with a target that `batch_sequences` laid out turned as its port takes it.

    A target that no port takes goes to a function, of outputs that may be pooled.
    """
    port = len(batch.inputs) + len(batch.targets) - 1
    has_port, flags = port < len(wiring.inputs), batch.flags
    if batch.layout == "guessed" and (
        wiring.axis(wiring.inputs[port]) is None if has_port else is_pooled
    ):
        vectors = batch.targets[-1][: batch.lengths.max()].T
        present = batch.present & ~gaps.ignored(vectors, np.nan, 1)
        return Batch(batch.inputs, vectors, flags, present).with_layout("sequence")
    if batch.layout != "free" or not has_port:
        return batch
    end, target = wiring.inputs[port], batch.targets[-1]
    if wiring.axis(end) not in (None, *map(wiring.axis, wiring.inputs[:port])):
        flags = flags if isinstance(flags, Mapping) else {str(wiring.inputs[0]): flags}
        own = padding.sequence_flags((target >= 0).sum(axis=1), target.shape[1], len(target))
        return Batch(batch.inputs, np.maximum(target.T, 0), {**flags, str(end): own}, batch.present)
    return batch


def could_be_vectors(targets: Column, ignore: float | None) -> bool:
    """Whether targets that were taken for a number a frame may be a vector a sequence."""
    if targets[0].ndim != 1 or len(set(map(len, targets))) > 1:
        return False
    return ignore is None or not any(ignore in own for own in targets)  # NaN is in none


def is_per_frame(batch: Batch) -> bool | None:
    """Whether the targets have a time axis; None where only their shapes can tell."""
    return None if batch.layout is None else batch.layout in ("frame", "guessed")


def _beside(inputs: Sequence[Column], lengths: list[int]) -> Column | None:
    return next((own for own in inputs if list(map(len, own)) == lengths), None)
