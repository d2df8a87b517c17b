"""The two ways in which a stream's frames are computed. Each holds the state of one stream."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nerv_jax.compiler.packed import PackedWeights, Runner
from nerv_jax.serve import frames
from nerv_jax.serve.frames import Part
from nerv_jax.serve.outline import Input
from nerv_jax.serve.programs import Programs, blank

# The lengths of piece that XLA compiles. Any other is cut up, or padded by less than half.
_SIZES = (256, 64, 16, 4, 1)


class NativeRoad:
    """One kernel for any number of frames, which moves the state in place."""

    def __init__(self, programs: Programs, weights: PackedWeights) -> None:
        self._runner, self._pieces = runner, pieces = Runner(weights), programs.pieces
        self.state: Sequence[Any] = runner.states
        self._valid = runner.frames[len(pieces.inputs)]
        self._valid[...] = 1  # as `shortcut` needs it between calls
        self._outputs = runner.outputs[: -1 if pieces.look_ahead else None]

    def set_state(self, state: Sequence[Any]) -> None:
        for own, array in zip(self.state, state, strict=True):
            own[...] = array

    def advance(self, arrays: Sequence[np.ndarray], steps: int, counts: np.ndarray) -> list[Part]:
        runner, parts = self._runner, []
        try:
            for done in range(0, steps, runner.capacity):
                size = min(steps - done, runner.capacity)
                for given, own, x in zip(self._pieces.inputs, runner.frames, arrays, strict=False):
                    own[:size] = x[done : done + size] if given.axis else x
                self._valid[:size] = np.arange(done, done + size)[:, None] < counts
                runner.run(size)
                parts.append(self._part(size))
        finally:
            self._valid[:steps] = 1
        return parts

    def drain(self, ending: np.ndarray) -> list[Part]:
        runner, steps, parts = self._runner, self._pieces.look_ahead, []
        try:
            self._valid[:steps] = 0
            for done in range(0, steps, runner.capacity):
                size = min(steps - done, runner.capacity)
                runner.frames[-1][:size] = np.arange(done + 1, done + size + 1)[:, None] * ending
                runner.run(size)
                parts.append(self._part(size))
        finally:
            self._valid[:steps], runner.frames[-1][:steps] = 1, 0
        return parts

    def shortcut(self, rows: tuple[int, ...]) -> Callable[[Sequence[Any]], Any] | None:
        """A call with no check but those that a usual piece needs.

        It gives the outputs; or their parts, if not all frames are ready; or None for another
        piece. There is none if a port is left out, or has one value a sequence.
        """
        runner, inputs = self._runner, self._pieces.inputs
        if any(given.port != number or not given.axis for number, given in enumerate(inputs)):
            return None
        sources, results = (
            [x if rows else x[:, 0] for x in arrays] for arrays in (runner.frames, self._outputs)
        )
        fill, *others = map(_filler, inputs, sources)
        count, run, only = len(inputs), runner.run, None if results[1:] else results[0]
        first_ready = runner.outputs[-1][0] if self._pieces.look_ahead else None
        all_ready = self._valid[0].tobytes()

        def call(xs: Sequence[Any]) -> Any:
            if len(xs) != count or not (steps := fill(xs[0])):
                return None
            if others and any(own(x) != steps for own, x in zip(others, xs[1:], strict=True)):
                return None
            run(steps)
            if first_ready is not None and first_ready.tobytes() != all_ready:
                return [self._part(steps)]
            return tuple(y[:steps].copy() for y in results) if only is None else only[:steps].copy()

        return call

    def _part(self, steps: int) -> Part:
        """A row's real frames follow each other, but may begin late."""
        is_ready = (self._runner.outputs[-1] if self._pieces.look_ahead else self._valid)[:steps]
        outputs = [y[:steps] for y in self._outputs]
        if is_ready[0].all() or not self._pieces.look_ahead:
            return [y.copy() for y in outputs], is_ready.sum(0, np.int32)
        order = np.argsort(is_ready == 0, axis=0, kind="stable")
        return [y[order, np.arange(y.shape[1])] for y in outputs], is_ready.sum(0, np.int32)


def _filler(given: Input, source: np.ndarray) -> Callable[[Any], int]:
    """Copies a usual piece into `source`, and gives its frames; or 0 for any other."""
    capacity, shape, rank = len(source), source.shape[1:], source.ndim
    kinds, ids = ("iu", range(*given.id_range)) if given.id_range else ("f", None)

    def fill(x: Any) -> int:
        if type(x) is not np.ndarray or x.ndim != rank or x.shape[1:] != shape:
            return 0
        if not 0 < (steps := len(x)) <= capacity or x.dtype.kind not in kinds:
            return 0
        if ids and not (min(own := x.ravel().tolist()) in ids and max(own) in ids):
            return 0
        source[:steps] = x
        return steps

    return fill


class XlaRoad:
    """A program for each of a few lengths. The state is left where it was computed."""

    def __init__(self, programs: Programs) -> None:
        self._programs, self._pieces = programs, programs.pieces
        self.state: Sequence[Any] = [
            np.zeros(k.shape, k.dtype) for k in programs.state_kinds.values()
        ]
        # So that the first frame does not wait for the compiler.
        batch = programs.batch
        programs.advance(
            self.state, blank(self._pieces, (1,), batch), np.zeros(batch, np.int32), None
        )

    def set_state(self, state: Sequence[Any]) -> None:
        self.state = state

    def advance(self, arrays: Sequence[np.ndarray], steps: int, counts: np.ndarray) -> list[Part]:
        parts, done = [], 0
        while done < steps:
            size = next(size for size in _SIZES if 2 * (steps - done) > size)
            piece = [
                frames.padded(x[done : done + size], size) if given.axis else x
                for given, x in zip(self._pieces.inputs, arrays, strict=True)
            ]
            parts.append(self._run(piece, np.minimum(np.maximum(counts - done, 0), size), None))
            done += size
        return parts

    def drain(self, ending: np.ndarray) -> list[Part]:
        room = blank(self._pieces, (self._pieces.look_ahead,), len(ending))
        return [self._run(room, np.zeros(len(ending), np.int32), ending)]

    def _run(self, piece: Sequence[np.ndarray], lengths: np.ndarray, ending: Any) -> Part:
        outputs, ready, self.state = self._programs.advance(self.state, piece, lengths, ending)
        return list(map(np.array, outputs)), np.asarray(ready)
