"""Infinities that parameters are given, as for a CRF's forbidden moves, against divergence."""

from collections.abc import Mapping

import numpy as np
from jax import Array

from nerv_jax.errors import listing
from nerv_jax.train.dispatch import diverged


def infinite_ids(params: Mapping[str, Array]) -> frozenset[str]:
    """The parameters that hold an infinity."""
    return frozenset(id for id, (infinities, _) in _census(params).items() if infinities)


def check_not_diverged(before: Mapping[str, Array], after: Mapping[str, Array], when: str) -> None:
    """Refuse NaN and infinities that training has made."""
    found = _census(after)
    if any(map(any, found.values())):
        given = _census(before)
        if changed := [id for id in found if found[id] != given[id]]:
            raise diverged(f"The parameters {listing(changed)} stopped being finite in {when}.")


def _census(params: Mapping[str, Array]) -> dict[str, tuple[int, int]]:
    """On the host, which compiles nothing and is asked only once an epoch."""
    return {id: _count(np.asarray(value)) for id, value in params.items()}


def _count(values: np.ndarray) -> tuple[int, int]:
    odd = values[~np.isfinite(values)]
    return int(np.isinf(odd).sum()), int(np.isnan(odd).sum())
