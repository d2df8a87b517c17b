"""Parameters as a table."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.markup import BLUE, MOST_ROWS, RED, size_text, svg, table, tag
from nerv_jax.params.placement import placement_of

_MOST_VALUES = 50_000
_BINS, _BAR, _HEIGHT = 24, 4, 18


def repo_html(repo: Mapping[str, Any]) -> str:
    """A row for each id, with a histogram of its values (of an even sample, if they are many)."""
    arrays = [value for value in repo.values() if placement_of(value)]
    caption = f"{len(repo)} parameters, {sum(value.size for value in arrays):,} values, "
    caption += size_text(sum(value.nbytes for value in arrays))
    if len(repo) > MOST_ROWS:
        caption += f". The first {MOST_ROWS} are shown; use select() for others"
    rows = (_row(id, value) for id, value in itertools.islice(repo.items(), MOST_ROWS))
    head = ("id", "shape", "dtype", "placement", "size", "min", "values", "max")
    return table(head, rows, caption, right=(4, 5))


def _row(id: str, value: Any) -> list[object]:
    if not placement_of(value) or isinstance(value, jax.core.Tracer):
        return [id, "", type(value).__name__, "", "", "", repr(value), ""]
    place = "host"
    if isinstance(value, jax.Array):
        devices = value.devices()
        place = str(next(iter(devices))) if len(devices) == 1 else f"{len(devices)} devices"
    shape = " × ".join(map(str, value.shape)) or "scalar"
    return [id, shape, value.dtype, place, size_text(value.nbytes), *_distribution(value)]


def _distribution(value: Any) -> list[object]:
    is_real = any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer, bool))
    if not is_real or not value.size:
        return ["", "", ""]
    flat = np.asarray(value).reshape(-1)
    is_finite = np.isfinite(flat)
    bad = flat.size - np.count_nonzero(is_finite)
    note = tag("b", f" {bad:,} not finite" if bad else "", style=f"color:{RED}")
    if bad == flat.size:
        return ["", note, ""]
    flat = flat[is_finite] if bad else flat
    low, high = float(flat.min()), float(flat.max())
    sample = flat[:: -(-flat.size // _MOST_VALUES)].astype(np.float64)
    places = (sample / 2 - low / 2) / (high / 2 - low / 2) if high > low else sample * 0 + 0.5
    counts = np.histogram(places, _BINS, (0, 1))[0]
    heights = np.ceil(_HEIGHT * counts / counts.max())
    bars = (
        tag("rect", x=_BAR * k, y=_HEIGHT - height, width=_BAR - 1, height=height, fill=BLUE)
        for k, height in enumerate(heights)
    )
    picture = svg(_BINS * _BAR, _HEIGHT, *bars, label="histogram")
    return [f"{low:.3g}", tag("span", picture, note), f"{high:.3g}"]
