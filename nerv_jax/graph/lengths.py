"""Chooses the lengths that ragged batches share, weighing padding against compiling.

The native loop stops after the last real frame, so padding costs only the work round it. The choice
goes by shapes alone, and never by a clock, so that results repeat.
"""

import math
from collections.abc import Callable, Mapping

from nerv_jax.graph.wiring import Wiring
from nerv_jax.layers.base import Layer
from nerv_jax.layers.linear import Embedding
from nerv_jax.layers.recurrent import GRU, LSTM, RNN, Bidirectional

# Rough seconds in training. Without gradients all are about a third as many, so they serve too.
_COMPILING = 1.5
_A_VALUE, _A_WEIGHT, _A_PAIR = 4e-9, 6e-11, 1e-9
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
        if total(kept) - total(more) < _COMPILING:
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
    # As in attention, each frame may meet all of another sequence.
    pairs = sum(p.width or 1 for layer in framed for p in layer.input_ports() if p.kind == "whole")
    return lambda steps: steps * (_A_VALUE * values + _A_WEIGHT * weights + _A_PAIR * pairs * steps)


def _skips_weights(layer: Layer) -> bool:
    """Of a cell that the user wrote, it is not known here whether the native loop takes it."""
    own = layer.cell if isinstance(layer, Bidirectional) else layer
    return type(own) in (Embedding, RNN, GRU, LSTM)
