"""Looking into, comparing and averaging checkpoints, an array at a time."""

from nerv_jax.formats.inspection.comparison import Diff, diff
from nerv_jax.formats.inspection.mean import average
from nerv_jax.formats.inspection.summary import Inspection, inspect

__all__ = ["Diff", "Inspection", "average", "diff", "inspect"]
