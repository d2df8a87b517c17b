"""Wirings that run, and are rarely what was meant."""

import warnings
from collections.abc import Iterator

from nerv_jax.errors import NervWarning
from nerv_jax.graph.connections import OUTPUT, End
from nerv_jax.graph.nested import Nested
from nerv_jax.graph.wiring import Wiring
from nerv_jax.layers.base import Layer, SequenceLayer
from nerv_jax.layers.pooling import Pool
from nerv_jax.layers.recurrent import Bidirectional, Cell


def warn_of_early_pooling(wiring: Wiring) -> None:
    """Warn where a `Pool` takes the frame at which a recurrence has only begun."""
    for name, pool in wiring.layers.items():
        if not isinstance(pool, Pool) or pool.mode not in ("first", "last"):
            continue
        for source, layer in _recurrences(wiring, wiring.feeds[name][0].source, set()):
            if isinstance(layer, Bidirectional):
                part, repair = f"one direction of {source!r}", "ends"
            elif isinstance(layer, Cell) and layer.reverse and pool.mode == "last":
                part, repair = f"{source!r}, which runs backward,", "first"
            else:
                continue
            warnings.warn(
                f"Layer {name!r} takes the {pool.mode} frame, where {part} has read that frame "
                f'only. For the state after the whole sequence, use Pool("{repair}").',
                NervWarning,
                stacklevel=3,
            )
            break


def _recurrences(wiring: Wiring, source: End, seen: set[str]) -> Iterator[tuple[str, Layer]]:
    """The nearest layers before a port that look across frames."""
    layer = wiring.layers.get(source.layer)
    if layer is None or source.layer in seen:
        return
    seen.add(source.layer)
    while not isinstance(layer, Nested) and isinstance(getattr(layer, "layer", None), Layer):
        layer = vars(layer)["layer"]  # a wrapper, such as Residual
    if isinstance(layer, Nested):
        inner = layer.network.wiring
        yield from _recurrences(inner, inner.feeds[OUTPUT][source.port].source, set())
    elif isinstance(layer, SequenceLayer):
        yield source.layer, layer
    elif not layer.pools:
        for feed in wiring.feeds[source.layer]:
            if not feed.delay:
                yield from _recurrences(wiring, feed.source, seen)
