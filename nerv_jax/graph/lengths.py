"""Chooses the lengths that ragged batches share, weighing padding against compiling.

The native loop stops after the last real frame, so padding costs only the work round it. The choice
goes by shapes alone, and never by a clock, so that results repeat.
"""

import math
from collections.abc import Callable, Mapping

from nerv_jax.graph.wiring import Wiring
from nerv_jax.layers.attention import Attention
from nerv_jax.layers.base import Layer
from nerv_jax.layers.linear import Embedding
from nerv_jax.layers.recurrent import GRU, LSTM, RNN, Bidirectional

# Rough seconds in training. Without gradients all are about a third as many, so they serve too.
_COMPILING = 0.5  # for each layer
_A_VALUE, _A_WEIGHT = 4e-9, 6e-11
USUAL_PASSES = 8  # over data that is evaluated


def shared_lengths(
    wiring: Wiring, counts: Mapping[int, int], slots: int, passes: int
) -> dict[int, int]:
    """What to pad each length to, for so many `passes` over the `counts` of batches by length.

    A length is kept once that saves more than it takes to compile. More passes only add lengths.
    """
    seconds = _seconds_a_slot(wiring)

    def padded(kept: list[int]) -> dict[int, int]:
        return {length: min(top for top in kept if top >= length) for length in counts}

    def total(kept: list[int]) -> float:
        return passes * slots * sum(counts[n] * seconds(top) for n, top in padded(kept).items())

    kept = [max(counts)]
    while True:
        more = min(([*kept, length] for length in sorted(counts)), key=total)
        if total(kept) - total(more) < _COMPILING * max(len(wiring.layers), 2):
            return padded(kept)
        kept = more


def _seconds_a_slot(wiring: Wiring) -> Callable[[int], float]:
    """Of so many steps of padding."""
    values = sum(width or 1 for end, width in wiring.widths.items() if wiring.axis(end))
    framed = [layer for name, layer in wiring.layers.items() if wiring.axes[name]]
    specs = (
        s for layer in framed if not _skips_weights(layer) for s in layer.param_specs().values()
    )
    weights = sum(math.prod(spec.shape) for spec in specs)
    pairs = sum(map(_seconds_a_pair, framed))
    return lambda steps: steps * (_A_VALUE * values + _A_WEIGHT * weights + pairs * steps)


def _seconds_a_pair(layer: Layer) -> float:
    """As in attention, each frame may meet each of another sequence."""
    width = sum(port.width or 1 for port in layer.input_ports() if port.kind == "whole")
    is_product = isinstance(layer, Attention) and layer.score == "dot"
    return width * (2 * _A_WEIGHT if is_product else _A_VALUE / 2)


def _skips_weights(layer: Layer) -> bool:
    """Of a cell that the user wrote, it is not known here whether the native loop takes it."""
    own = layer.cell if isinstance(layer, Bidirectional) else layer
    return type(own) in (Embedding, RNN, GRU, LSTM)
