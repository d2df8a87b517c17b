"""Targets that lack some values of a frame or of a sequence, which its flags cannot say."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax.ops.borders import zero_padding
from nerv_jax.train.measures import Measure


@dataclass
class SkippingGaps:
    """A function that gives a term for each value of its target loses those of missing values."""

    measure: Measure
    has_skipped: bool = False
    _is_tried: bool = False

    def __call__(self, outputs: Any, target: Array, mask: Array) -> Array:
        is_missing = jnp.isnan(target)
        terms = self.measure(outputs, jnp.where(is_missing, 0, target), mask)
        if jnp.shape(terms) != target.shape:
            self._check_copes(outputs, target, mask)
            return self.measure(outputs, target, mask)
        self.has_skipped = True
        return jnp.where(is_missing, 0, terms)

    def _check_copes(self, *arguments: Any) -> None:
        if self._is_tried:
            return
        self._is_tried = True
        outputs, target, mask = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), arguments)
        target[..., 0] = np.nan
        with jax.ensure_compile_time_eval():
            found = self.measure(*jax.tree.map(jnp.asarray, (outputs, target, mask)))
        if not isinstance(found, jax.core.Tracer) and np.isnan(found).any():
            raise ValueError(
                "it gives NaN where a target lacks some of its values. Return a term for each, "
                "without a sum or a mean over the last axis; the missing ones are then left out"
            )


def lacks_some(targets: Sequence[Any], rank: int) -> bool:
    """Whether they are one array, in which a frame or a sequence has values and gaps."""
    if [(type(y), y.ndim, y.dtype.kind) for y in targets] != [(np.ndarray, rank, "f")]:
        return False
    is_missing = np.isnan(targets[0])
    return bool(is_missing.any() and (is_missing.any(axis=-1) > is_missing.all(axis=-1)).any())


def known_count(mask: Array, target: Array | None) -> Array:
    """The frames or sequences of `mask`, each by the share of its target that is there."""
    if target is None or target.shape[: mask.ndim] != mask.shape:
        return mask.sum(dtype=float)
    is_known = ~jnp.isnan(target).reshape(*mask.shape, -1)
    return zero_padding(mask, is_known).sum(dtype=float) / is_known.shape[-1]
