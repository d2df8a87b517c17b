"""`diff`: how two checkpoints differ."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nerv_jax.errors import UsageError
from nerv_jax.formats.inspection import text
from nerv_jax.formats.inspection.sources import Checkpoint, name_of, opened
from nerv_jax.markup import MOST_ROWS, table
from nerv_jax.params.blocks import blocks, widened
from nerv_jax.params.dtypes import is_number
from nerv_jax.params.ids import Patterns, match_ids


@dataclass(frozen=True, repr=False)
class Diff:
    """The result of `diff`, which prints a line for each difference.

    `shapes` and `dtypes` hold the pairs that differ. `errors` has the largest absolute error of
    every id that is in both with one shape.
    """

    names: tuple[str, str]
    only_first: tuple[str, ...]
    only_second: tuple[str, ...]
    shapes: Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]
    dtypes: Mapping[str, tuple[str, str]]
    errors: Mapping[str, float]
    tolerance: float

    @property
    def largest_error(self) -> float:
        """The largest of `errors`, or 0."""
        return max(self.errors.values(), default=0.0)

    @property
    def equal(self) -> bool:
        """Equal ids and shapes, errors within the tolerance and, if that is 0, equal dtypes."""
        if self.only_first or self.only_second or self.shapes:
            return False
        return self.largest_error <= self.tolerance and not (self.dtypes and not self.tolerance)

    def __bool__(self) -> bool:
        """True if there is a difference."""
        return not self.equal

    def to_dict(self) -> dict[str, Any]:
        """What `nerv-jax diff --json` prints."""
        fields = ["equal", "largest_error", "tolerance", "only_first", "only_second"]
        fields += ["shapes", "dtypes", "errors"]
        return text.strict_json({field: getattr(self, field) for field in fields})

    def __repr__(self) -> str:
        rows = [(text.shown(id), what) for id, what in self._differences()]
        return "\n".join([*text.table(rows, left=2), self._summary()])

    def _repr_html_(self) -> str:
        rows, summary = self._differences(), self._summary()
        if len(rows) > MOST_ROWS:
            summary += f". The first {MOST_ROWS} of {len(rows)} differences are shown"
        return table(("id", "difference"), rows[:MOST_ROWS], summary)

    def _differences(self) -> list[tuple[str, str]]:
        found = [(id, f"only in {self.names[0]}") for id in self.only_first]
        found += [(id, f"only in {self.names[1]}") for id in self.only_second]
        found += [(id, f"shapes {a} and {b}") for id, (a, b) in self.shapes.items()]
        found += [(id, f"dtypes {a} and {b}") for id, (a, b) in self.dtypes.items()]
        found += [
            (id, f"largest error {e:.3g}") for id, e in self.errors.items() if e > self.tolerance
        ]
        return sorted(found)

    def _summary(self) -> str:
        verdict = f"equal within {self.tolerance:g}" if self.tolerance else "equal"
        summary = f"{verdict if self.equal else 'different'}: "
        summary += f"{text.counted(len(self.errors), 'array')} compared"
        if self.largest_error:
            worst = max(self.errors, key=self.errors.__getitem__)
            summary += f", largest error {self.largest_error:.3g} in {text.shown(worst)}"
        return summary


def diff(
    first: Checkpoint,
    second: Checkpoint,
    ids: Patterns | None = None,
    *,
    tolerance: float = 0.0,
    progress: bool = True,
) -> Diff:
    """Compare two files, repos or models, in any formats: ids, shapes, dtypes and values.

    NaN equals NaN. With a `tolerance` on the absolute error, dtypes may differ too.
    """
    if not tolerance >= 0:
        raise UsageError(f"The tolerance must be a number of at least 0, not {tolerance!r}.")
    names = name_of(first, "the first"), name_of(second, "the second")
    with opened(first) as left, opened(second) as right:
        known = {*left.entries, *right.entries, *left.unread, *right.unread}
        chosen = sorted(known) if ids is None else match_ids(ids, known, " or ".join(names))
        for name, side in zip(names, (left, right), strict=True):
            side.check_readable(name, "compare the others with ids= (--select)", set(chosen))
        pairs = {
            id: (left.entries[id], right.entries[id])
            for id in chosen
            if id in left.entries and id in right.entries
        }
        errors: dict[str, float] = {}
        comparable = left.select(id for id, (a, b) in pairs.items() if a.shape == b.shape)
        with comparable.with_progress("diff", progress) as watched:
            for batch in watched.batches():
                found = list(map(largest_error, watched.read(batch), right.read(batch)))
                errors.update(zip(batch, found, strict=True))
    return Diff(
        names,
        tuple(id for id in chosen if id not in right.entries),
        tuple(id for id in chosen if id not in left.entries),
        {id: (a.shape, b.shape) for id, (a, b) in pairs.items() if a.shape != b.shape},
        {id: (str(a.dtype), str(b.dtype)) for id, (a, b) in pairs.items() if a.dtype != b.dtype},
        errors,
        float(tolerance),
    )


def largest_error(first: np.ndarray, second: np.ndarray) -> float:
    """The largest `|first - second|` of two C-order arrays of one shape.

    NaN equals NaN, and is infinitely far from any number; so is text from other text.
    """
    if not (is_number(first.dtype) and is_number(second.dtype)):
        same = first.dtype == second.dtype and first.tobytes() == second.tobytes()
        return 0.0 if same else math.inf
    return max((_block_error(a, b) for a, b in blocks(first, second)), default=0.0)


def _block_error(a: np.ndarray, b: np.ndarray) -> float:
    if a.dtype == b.dtype and a.tobytes() == b.tobytes():
        return 0.0
    if a.dtype.kind in "iu" and b.dtype.kind in "iu":  # float64 would merge large neighbours
        return float(np.abs(a.astype(object) - b.astype(object)).max())
    a, b = widened(a), widened(b)
    with np.errstate(all="ignore"):
        errors = np.abs(a - b)
    errors[np.isnan(errors)] = np.inf
    errors[(a == b) | (np.isnan(a) & np.isnan(b))] = 0.0
    return float(errors.max())
