"""The compiled programs that all streams of one model share."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nerv_jax.graph import checks
from nerv_jax.graph.model import Model
from nerv_jax.graph.network import Network
from nerv_jax.kernels.tuning import Tuning
from nerv_jax.serve.outline import Outline
from nerv_jax.serve.pieces import Pieces

# The lengths of piece that are compiled. Any other is cut up, or padded by less than half.
_SIZES = (256, 64, 16, 4, 1)


def piece_size(frames: int) -> int:
    """The compiled length with which to begin on so many frames."""
    return next(size for size in _SIZES if 2 * frames > size)


@functools.lru_cache(maxsize=32)
def _traced(network: Network, outputs: tuple[str, ...] | None) -> tuple[Outline, Pieces, Any]:
    """Kept apart from the parameters, so that a model with new ones compiles nothing."""
    outline = Outline(network, outputs)
    pieces = Pieces(outline, Tuning())
    return outline, pieces, jax.jit(pieces.advance)


class Programs:
    """A model's `Pieces` for one batch size, on NumPy arrays. It holds no state of a stream."""

    def __init__(self, model: Model, outputs: tuple[str, ...] | None, batch: int) -> None:
        outline, self.pieces, self._advance = _traced(model.network, outputs)
        wiring = model.network.wiring
        self._params = checks.needed_params(wiring, outline.param_layers, model.device_params)
        self.batch = batch
        self.state_kinds = self.pieces.state_kinds(self._params, batch)
        frame = self._params, self.first_state(), self.blank(1), np.zeros(batch, np.int32), None
        self.output_kinds = self._advance.eval_shape(*frame)[0]

    def first_state(self) -> list[np.ndarray]:
        return [np.zeros(kind.shape, kind.dtype) for kind in self.state_kinds.values()]

    def blank(self, steps: int) -> list[np.ndarray]:
        """Inputs of zeros."""
        return [
            np.zeros((steps,) * bool(given.axis) + (self.batch, *given.frame), given.dtype)
            for given in self.pieces.inputs
        ]

    def advance(
        self,
        state: Sequence[Any],
        inputs: Sequence[np.ndarray],
        lengths: np.ndarray,
        ending: np.ndarray | None = None,
    ) -> tuple[list[np.ndarray], np.ndarray, list[Any]]:
        """As `Pieces.advance`. The state is left where it was computed."""
        outputs, ready, state = self._advance(self._params, list(state), inputs, lengths, ending)
        ready = np.asarray(ready) if self.pieces.look_ahead else lengths
        return list(map(np.asarray, outputs)), ready, list(state)
