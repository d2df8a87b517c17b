"""The compiled programs that all streams of one model share."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import jax
import numpy as np

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.graph.network import Network
from nerv_jax.graph.param_checks import needed_params
from nerv_jax.params.repo import ParamRepo
from nerv_jax.serve.outline import Outline
from nerv_jax.serve.pieces import Pieces
from nerv_jax.serve.single import SingleStep, kinds_of, may_be_native

if TYPE_CHECKING:
    from nerv_jax.compiler.packed import DirectCall

# The lengths of piece that are compiled. Any other is cut up, or padded by less than half.
_SIZES = (256, 64, 16, 4, 1)


def piece_size(frames: int) -> int:
    """The compiled length with which to begin on so many frames."""
    return next(size for size in _SIZES if 2 * frames > size)


@runtime_checkable
class Served(Protocol):
    """What serving needs of a `Model`."""

    @property
    def network(self) -> Network: ...

    @property
    def device_params(self) -> ParamRepo: ...

    @property
    def compiled(self) -> Callable[..., Any]: ...


class Programs:
    """A model's `Pieces` for one batch size, on NumPy arrays. It holds no state of a stream."""

    def __init__(self, model: Served, outputs: tuple[str, ...] | None, batch: int) -> None:
        outline, self.pieces, self._advance = _traced(model.network, outputs)
        wiring = model.network.wiring
        params = needed_params(wiring, outline.param_layers, model.device_params)
        self.batch = batch
        self._single, self.state_kinds, self.output_kinds = _for_one_frame(
            self.pieces, kinds_of(params), batch, may_be_native(params)
        )
        self._params, self._weights = params, self._single.prepare(params)
        self._is_direct = self._single.is_direct and not self.pieces.look_ahead
        if not self._is_direct:  # so that the first frame does not wait for the compiler
            self.advance(self.first_state(), self.blank(1), np.zeros(batch, np.int32))

    def first_state(self) -> list[np.ndarray]:
        return [np.zeros(kind.shape, kind.dtype) for kind in self.state_kinds.values()]

    def blank(self, steps: int) -> list[np.ndarray]:
        """Inputs of zeros."""
        return _blank(self.pieces, steps, self.batch)

    def direct(self) -> "DirectCall | None":
        """A caller for one stream, if a frame needs no XLA. Its last frame is the lengths."""
        return self._single.direct(self._weights) if self._is_direct else None

    def advance(
        self,
        state: Sequence[Any],
        inputs: Sequence[np.ndarray],
        lengths: np.ndarray,
        ending: np.ndarray | None = None,
    ) -> tuple[list[np.ndarray], np.ndarray, list[Any]]:
        """As `Pieces.advance`. The state is left where it was computed."""
        steps = next(len(x) for x, g in zip(inputs, self.pieces.inputs, strict=True) if g.axis)
        if steps == 1 and ending is None:
            state, outputs = self._single.run(self._weights, state, [*inputs, lengths])
            ready = outputs.pop() if self.pieces.look_ahead else lengths
        else:
            outputs, ready, state = self._advance(self._params, state, inputs, lengths, ending)
        ready = np.asarray(ready) if self.pieces.look_ahead else lengths
        return list(map(np.asarray, outputs)), ready, list(state)


# These two never see the parameters' values, so a model with new ones compiles nothing.
@functools.lru_cache(maxsize=32)
def _traced(network: Network, outputs: tuple[str, ...] | None) -> tuple[Outline, Pieces, Any]:
    outline = Outline(network, outputs)
    pieces = Pieces(outline, Tuning())
    return outline, pieces, jax.jit(pieces.advance)


@functools.lru_cache(maxsize=32)
def _for_one_frame(
    pieces: Pieces, params: Any, batch: int, native: bool
) -> tuple[SingleStep, dict[str, Any], list[Any]]:
    def step(params: Any, state: Sequence[Any], frames: Sequence[Any]) -> tuple[Any, Any]:
        outputs, ready, state = pieces.advance(params, state, frames[:-1], frames[-1])
        return state, [*outputs, ready] if pieces.look_ahead else outputs

    kinds = pieces.state_kinds(dict(params), batch)
    frames = [*_blank(pieces, 1, batch), np.zeros(batch, np.int32)]
    arguments = dict(params), list(kinds.values()), frames
    outputs = jax.eval_shape(step, *arguments)[1][: -1 if pieces.look_ahead else None]
    return SingleStep(step, arguments, native=native), kinds, outputs


def _blank(pieces: Pieces, steps: int, batch: int) -> list[np.ndarray]:
    return [
        np.zeros((steps,) * bool(given.axis) + (batch, *given.frame), given.dtype)
        for given in pieces.inputs
    ]
