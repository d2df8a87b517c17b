"""Ragged sequences as padded arrays, in a bounded number of shapes."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from nerv_jax.errors import DataError
from nerv_jax.ops.borders import SEQ_END, SEQ_NORM, SEQ_START

_SHORTEST = 8
_MOST_CHOICES = 512


def bucket_length(length: int) -> int:
    """The next of 8, 12, 16, 24, 32, 48, ...: two shapes for each doubling."""
    if length <= _SHORTEST:
        return _SHORTEST
    step = 1 << ((length - 1).bit_length() - 2)
    return -(-length // step) * step


def fitted_lengths(lengths: Sequence[int], count: int) -> np.ndarray:
    """Each length raised to one of at most `count`, which are chosen to give the least sum."""
    ordered = np.sort(np.maximum(lengths, 1))
    tops = np.unique(ordered)
    tops = tops[:: -(len(tops) // _MOST_CHOICES + 1)][::-1]  # thinned, keeping the longest
    upto = np.searchsorted(ordered, tops, side="right")
    # `[j, k]`: the frames of the sequences above top j, if they are padded to top k.
    frames = np.where(upto[:, None] <= upto, (upto - upto[:, None]) * tops, np.inf)
    least = upto * tops
    below: list[np.ndarray] = []
    for _ in range(min(count, len(tops)) - 1):
        totals = least[:, None] + frames
        least, below = totals.min(axis=0), [totals.argmin(axis=0), *below]
    chosen = [len(tops) - 1]
    for choices in below:
        chosen.append(choices[chosen[-1]])
    tops = tops[chosen[::-1]]
    return tops[np.searchsorted(tops, lengths)]


def sequence_flags(lengths: Sequence[int] | np.ndarray, steps: int, batch: int) -> np.ndarray:
    """Flags `[steps, batch]` for one whole sequence in each of the first slots."""
    sizes = np.zeros(batch, np.int32)
    sizes[: len(lengths)] = lengths
    time = np.arange(steps, dtype=np.int32)[:, None]
    marks = (time < sizes) * np.int8(SEQ_NORM) + (time == sizes - 1) * np.int8(SEQ_END)
    marks[:1] += (sizes > 0) * np.int8(SEQ_START)
    return marks


def are_whole(flags: Any) -> bool:
    """Whether these are known to be `sequence_flags`, but for labels that are ignored."""
    if not isinstance(flags, np.ndarray) or not len(flags):
        return False
    marks = flags & (SEQ_NORM | SEQ_START | SEQ_END)
    return np.array_equal(marks, sequence_flags(np.count_nonzero(marks, axis=0), *marks.shape))


def as_sequences(sequences: Sequence[Any], what: str) -> list[np.ndarray]:
    """Arrays `[time, ...]` of one frame shape and type, which empty ones take from the others."""
    arrays = list(map(as_array, sequences))
    filled = [array for array in arrays if array.size] or arrays[:1]
    for number, array in enumerate(arrays):
        if array.ndim == 0 or array.dtype.kind in "OUS":
            raise DataError(
                f"{what}[{number}] is no sequence of numbers. Give a list of arrays, each "
                "[time] ids or [time, dim] frames."
            )
        if array.size and array.shape[1:] != filled[0].shape[1:]:
            raise DataError(
                f"{what}[{number}] has frames of shape {list(array.shape[1:])}, and others have "
                f"{list(filled[0].shape[1:])}. All must be alike."
            )
    if not arrays:
        return []
    dtype = np.result_type(*{array.dtype for array in filled})
    empty = np.zeros((0, *filled[0].shape[1:]), dtype)
    return [array.astype(dtype, copy=False) if array.size else empty for array in arrays]


def as_array(sequence: Any) -> np.ndarray:
    """With NaN for each gap. What is no array of numbers has the type object."""
    try:
        return unmasked(sequence)
    except (TypeError, ValueError):  # its parts differ in length, or are no numbers
        return np.array(None)


def unmasked(values: Any) -> np.ndarray:
    """`np.asarray`, with NaN for what is masked, None or pandas's NA."""
    if isinstance(values, list | tuple) and values and np.ma.isMaskedArray(values[0]):
        values = np.ma.stack(values)
    if np.ma.is_masked(values):
        return np.where(values.mask, np.nan, values.data)
    array = np.asarray(values)
    if array.dtype != object:
        return array
    # As from a table whose columns differ in type.
    cells = [np.nan if type(x).__name__ in ("NoneType", "NAType") else x for x in array.flat]
    are_numbers = all(isinstance(x, Real | np.bool_) for x in cells)
    return np.reshape(cells, array.shape) if are_numbers else array


def first_gap(column: Sequence[Any], *, per_frame: bool = True) -> tuple[int, str] | None:
    """The first sequence that holds NaN, and words for where."""
    for number, array in enumerate(map(np.asarray, column)):
        if array.dtype.kind == "f" and np.isnan(array).any():
            axes = zip(
                ("step", "column")[not per_frame :], np.argwhere(np.isnan(array))[0], strict=False
            )
            place = ", ".join(f"{axis} {index}" for axis, index in axes)
            return number, place and f" at {place}"
    return None


def check_no_gaps(column: Sequence[Any], what: str, *, per_frame: bool = True) -> None:
    """Refuse inputs that are missing, since a recurrence would carry NaN to all later frames."""
    if gap := first_gap(column, per_frame=per_frame):
        raise DataError(
            f"Sequence {gap[0]} of {what} has no value{gap[1]}, but NaN, which a network cannot "
            "read. Fill each gap, as with the last known value or 0, and add a column that marks "
            "what was filled. Only targets may have gaps, with ignore=np.nan."
        )


def pad_sequences(arrays: Sequence[np.ndarray], steps: int, batch: int) -> np.ndarray:
    """`[steps, batch, ...]` with one sequence a slot, and zeros after it."""
    padded = np.zeros((steps, batch, *arrays[0].shape[1:]), arrays[0].dtype)
    if padded.ndim == 2:  # short rows of ids, for which a loop would be most of the work
        is_real = np.arange(steps) < np.array(list(map(len, arrays)))[:, None]
        padded.T[: len(arrays)][is_real] = np.concatenate(arrays)
        return padded
    for slot, array in enumerate(arrays):
        padded[: len(array), slot] = array
    return padded


def pad_slots(values: Sequence[Any] | np.ndarray, batch: int) -> np.ndarray:
    """`[batch, ...]` from one value a sequence, and zeros after them."""
    stacked = np.asarray(values)
    spare = np.zeros((batch - len(stacked), *stacked.shape[1:]), stacked.dtype)
    return np.concatenate([stacked, spare])


def pad_batch(
    columns: Sequence[Sequence[Any]],
    axes: Sequence[str | None],
    chosen: Any,
    batch: int,
    padded_length: Callable[[int], int] | Mapping[str, int] = bucket_length,
) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """The `chosen` sequences of each column as one padded array, and the flags by time axis."""
    arrays, flags = [], {}
    for column, axis in zip(columns, axes, strict=True):
        values = [column[index] for index in chosen]
        if axis is None:
            arrays.append(pad_slots(values, batch))
            continue
        lengths = [len(value) for value in values]
        steps = padded_length(max(lengths)) if callable(padded_length) else padded_length[axis]
        flags[axis] = sequence_flags(lengths, steps, batch)
        arrays.append(pad_sequences(values, steps, batch))
    return arrays, flags


def check_frame_targets(inputs: Sequence[Any], targets: Sequence[Any], repair: str = "") -> None:
    """Refuse targets that are not one for each frame of `inputs`."""
    if len(inputs) != len(targets):
        raise DataError(f"There are {len(inputs)} sequences but {len(targets)} targets.")
    for number, (frames, labels) in enumerate(zip(inputs, targets, strict=True)):
        if len(frames) != len(labels):
            raise DataError(
                f"Sequence {number} has {len(frames)} frames but {len(labels)} targets.{repair}"
            )


def lengths_by_axis(columns: list[Any], axes: list[str | None]) -> dict[str, np.ndarray]:
    """The length of each sequence by time axis, on which all columns must agree."""
    lengths: dict[str, np.ndarray] = {}
    for number, (column, axis) in enumerate(zip(columns, axes, strict=True), start=1):
        if len(column) != len(columns[0]):
            raise DataError(
                f"Input {number} has {len(column)} sequences, and input 1 has {len(columns[0])}."
            )
        if axis:
            own = np.array([len(sequence) for sequence in column], int)
            for index in np.flatnonzero(own != lengths.setdefault(axis, own)):
                raise DataError(
                    f"Sequence {index} has {own[index]} frames in input {number}, and "
                    f"{lengths[axis][index]} in an earlier input on the same time axis."
                )
    return lengths
