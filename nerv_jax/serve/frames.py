"""A stream's frames on the host: checked as they come in, and joined as they go out."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nerv_jax.errors import DataError, UsageError
from nerv_jax.graph.padding import unmasked
from nerv_jax.serve.outline import Input

# Outputs `[time, batch, dim]`, and how many of their frames are real in each row.
Part = tuple[list[np.ndarray], np.ndarray]


def checked(
    wanted: Sequence[Input], inputs: Sequence[Any], lengths: Any, rows: tuple[int, ...]
) -> tuple[list[np.ndarray], int, np.ndarray]:
    """The arrays with a batch axis, the most real frames of a row, and those of each row.

    `rows` is the caller's batch axis, if there is one.
    """
    if len(inputs) != wanted[-1].port + 1:
        raise DataError(
            f"The stream takes {wanted[-1].port + 1} input(s), but got {len(inputs)}. Give an "
            "array a port; for a loss and its target, name the loss in stream(outputs=)."
        )
    arrays = [_shaped(given, inputs[given.port], rows) for given in wanted]
    sizes = [len(x) for given, x in zip(wanted, arrays, strict=True) if given.axis]
    if len(set(sizes)) > 1:
        raise DataError(f"The inputs have {sizes} frames. Give each of them equally many.")
    counts = _counts(lengths, sizes[0], rows)
    for number, given in enumerate(wanted):
        if given.id_range:
            arrays[number] = _ids(given, arrays[number], counts)
    return arrays, int(counts.max()), counts


def chosen_rows(rows: Any, batch: int) -> np.ndarray:
    """`bool[batch]` from None (all), row numbers or such a mask."""
    if rows is None:
        return np.ones(batch, bool)
    given = np.atleast_1d(sorted(rows) if isinstance(rows, set | frozenset) else rows)
    if given.dtype == bool and given.shape == (batch,):
        return given
    if given.size and (given.dtype.kind not in "iu" or given.min() < 0 or given.max() >= batch):
        raise DataError(f"rows are numbers from 0 to {batch - 1}, or a mask of them, not {rows!r}.")
    return np.isin(np.arange(batch), given)


def padded(frames: np.ndarray, size: int) -> np.ndarray:
    """A copy with zeros up to `size` frames. A device may share it, and the caller reuse theirs."""
    piece = np.zeros((size, *frames.shape[1:]), frames.dtype)
    piece[: len(frames)] = frames
    return piece


def joined(parts: Sequence[Part], kinds: Sequence[Any]) -> Part:
    """Each row's real frames from all parts, in arrays as long as the longest row."""
    if len(parts) == 1:
        outputs, ready = parts[0]
        return [y[: ready.max()] for y in outputs], ready
    filled = np.zeros(kinds[0].shape[0], np.int32)
    longest = sum((ready for _, ready in parts), filled).max()
    results = [np.zeros((longest, *kind.shape), kind.dtype) for kind in kinds]
    for outputs, ready in parts:
        if np.ptp(filled) == 0:  # the rows are level, and what is not real in a part is zero
            count = ready.max()
            for result, y in zip(results, outputs, strict=True):
                result[filled[0] : filled[0] + count] = y[:count]
        else:
            steps, rows = np.nonzero(np.arange(len(outputs[0]))[:, None] < ready)
            for result, y in zip(results, outputs, strict=True):
                result[filled[rows] + steps, rows] = y[steps, rows]
        filled += ready
    return results, filled


def _shaped(given: Input, value: Any, rows: tuple[int, ...]) -> np.ndarray:
    what, lead = f"Input {given.port + 1}", int(bool(given.axis))
    try:
        x = unmasked(value)
    except jax.errors.TracerArrayConversionError:
        raise UsageError(
            "A stream keeps its state on the host, so it cannot run under jit, grad or vmap. "
            "There, use network.apply with a carry."
        ) from None
    except ValueError:
        raise DataError(
            f"{what} is ragged. Pad its rows to one length, and give lengths=."
        ) from None
    if x.dtype.kind in "OUScMm":
        raise DataError(f"{what} holds {x.dtype}. Give real numbers; a Vocabulary encodes text.")
    shapes = [rows + given.frame] + [rows, (*rows, 1)] * (given.width in (None, 1))
    is_empty = lead and x.shape == (0,)
    if not is_empty and (x.ndim < lead or x.shape[lead:] not in shapes):
        layout = ", ".join(map(str, ["frames"] * lead + [*shapes[0]]))
        hint = " For one frame, give x[None]." * (lead and x.shape == shapes[0])
        raise DataError(f"{what} has shape {list(x.shape)}, but the stream takes [{layout}].{hint}")
    x = x.reshape(*x.shape[:lead], *(rows or (1,)), *given.frame)
    return x if given.id_range else x.astype(given.dtype, copy=False)


def _counts(lengths: Any, steps: int, rows: tuple[int, ...]) -> np.ndarray:
    if lengths is None:
        return np.full(rows or 1, steps, np.int32)
    counts = np.atleast_1d(lengths)
    if counts.shape != (rows or (1,)) or counts.dtype.kind not in "iub":
        raise DataError(
            f"lengths is {counts.dtype}{list(counts.shape)}. Give a whole number for each of the "
            f"{(rows or (1,))[0]} rows."
        )
    for row in np.flatnonzero((counts < 0) | (counts > steps)):
        raise DataError(f"lengths[{row}] is {counts[row]}, but must be from 0 to {steps} frames.")
    return counts.astype(np.int32)


def _ids(given: Input, ids: np.ndarray, counts: np.ndarray) -> np.ndarray:
    assert given.id_range
    least, classes = given.id_range
    real = (np.arange(len(ids))[:, None] if given.axis else 0) < counts
    good = (ids >= least) & (ids < classes) & (ids == np.floor(ids))
    for place in np.argwhere(real & ~good):
        raise DataError(
            f"Input {given.port + 1} holds the id {ids[tuple(place)]}, but takes whole numbers "
            f"from {least} to {classes - 1}. Use the vocabulary that the network was built for."
        )
    return np.where(real, ids, 0).astype(np.int32)
