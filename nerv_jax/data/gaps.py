"""Targets that are to be ignored: an id of the user's choice, or among real values NaN."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from nerv_jax.data.batch import Batch
from nerv_jax.errors import DataError, check_kind
from nerv_jax.graph.padding import first_gap
from nerv_jax.ops.borders import UNLABELLED


def with_gaps(targets: Sequence[Any], ignore: float | None, *, per_frame: bool = True) -> Any:
    """The targets of each sequence, checked. Real values that are ignored become NaN."""
    check_kind("ignore", ignore, Real | None, "a number, such as -100 or np.nan")
    is_real, is_nan = isinstance(ignore, float | np.floating), ignore != ignore
    if not is_nan and (gap := first_gap(targets, per_frame=per_frame)):
        raise DataError(
            f"Sequence {gap[0]} has no target{gap[1]}, but NaN. To leave missing targets out of "
            "the loss, give ignore=np.nan."
        )
    if is_nan and any(x.size for x in targets) and all((x != x).all() for x in targets):
        raise DataError("Every target is missing, so there is nothing to learn or to measure.")
    if ignore is None or is_nan:
        return targets
    are_ids = all(x.ndim == per_frame and (x.dtype.kind in "iu" or not x.size) for x in targets)
    if not are_ids and not is_real:
        raise DataError(
            f"ignore={ignore!r} is for labels that are integer ids, and these are not. For real "
            "values give ignore=np.nan, or the float that marks a missing one, such as -999.0."
        )
    mark = float(ignore)  # so that it is rounded as the targets were
    return targets if are_ids else [np.where(x == mark, np.nan, x) for x in targets]


def ignored(targets: np.ndarray, ignore: float, lead: int) -> np.ndarray:
    """Over the `lead` first axes of what `with_gaps` gave, where no value at all is left."""
    is_gap = np.isnan(targets) if targets.dtype.kind == "f" else targets == ignore
    return is_gap.all(axis=tuple(range(lead, targets.ndim)))


def unlabelled(
    targets: np.ndarray, flags: np.ndarray, ignore: float
) -> tuple[np.ndarray, np.ndarray]:
    """`targets[time, batch, ...]` with -1 for an ignored id, and the real frames without one."""
    is_ignored = ignored(targets, ignore, 2) & (flags != 0)
    if targets.dtype.kind in "iu" and targets.ndim == 2:
        targets = np.where(is_ignored, -1, targets.astype(np.int32))
    return targets, is_ignored


def chunk(
    inputs: np.ndarray, targets: np.ndarray, flags: np.ndarray, ignore: float | None
) -> Batch:
    """A batch whose flags also mark the frames without a target."""
    if ignore is not None:
        targets, is_ignored = unlabelled(targets, flags, ignore)
        flags[is_ignored] |= UNLABELLED
    return Batch(inputs, targets, flags)
