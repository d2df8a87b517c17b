"""`Stream`: a model that takes its sequences a few frames at a time."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nerv_jax.errors import DataError, check_count, check_kind, listing
from nerv_jax.serve import frames
from nerv_jax.serve.programs import Programs, Served, piece_size

_MOST_DIRECT = 4  # frames that are sooner run one by one than handed to XLA


class Stream:
    """What `Model.stream` gives. Its pieces, with `flush()`, equal the whole sequence's result.

    One stream belongs to one thread at a time. Separate streams may run side by side.

    >>> import jax, nerv_jax as nj
    >>> net = nj.sequential(context=nj.layers.Splice(3, [-1, 0, 1]), gru=nj.layers.GRU(9, 2))
    >>> stream = nj.Model(net, net.init(jax.random.key(0))).stream()
    >>> stream(np.ones((4, 3))).shape, stream.flush().shape
    ((3, 2), (1, 2))
    """

    _state: list[Any]

    def __init__(
        self, model: Served, batch_size: int | None = None, *, outputs: Sequence[str] | None = None
    ) -> None:
        check_kind("model", model, Served, "a Model")
        if batch_size is not None:
            check_count("batch_size", batch_size)
        ports = None if outputs is None else (outputs,) if isinstance(outputs, str) else (*outputs,)
        batch = int(batch_size or 1)
        self._opener = functools.partial(Stream, model, batch_size, outputs=ports)
        self._programs: Programs = model.compiled(Programs, ports, batch)
        self._rows = () if batch_size is None else (batch,)
        self._ready, self._ones = np.zeros(batch, np.int32), np.ones(batch, np.int32)
        self._start(self._programs.first_state())

    def __call__(self, *inputs: Any, lengths: Any = None) -> Any:
        """Take any number of frames, and give those that are ready: an array an output.

        Args:
            inputs: `[frames, dim]` or ids `[frames]` a port, and with a batch size
                `[frames, batch, ...]`. A per-sequence input comes with every piece.
            lengths: `[batch]`, how many of the frames are real in each row. 0 pauses a row.
        """
        programs, x = self._programs, inputs[0] if len(inputs) == 1 and lengths is None else None
        if type(x) is np.ndarray and x.shape == self._plain_frame and x.dtype.kind == "f":
            outputs, self._ready = self._run_directly([x, self._ones]), self._ones
            return self._given(outputs)
        arrays, steps, counts = frames.checked(programs.pieces.inputs, inputs, lengths, self._rows)
        parts, done = [], 0
        while done < steps:
            size = piece_size(steps - done)
            size = 1 if self._direct and size <= _MOST_DIRECT else size
            piece = [
                frames.padded(x[done : done + size], size) if given.axis else x
                for given, x in zip(programs.pieces.inputs, arrays, strict=True)
            ]
            parts.append(self._advance(piece, np.minimum(np.maximum(counts - done, 0), size), size))
            done += size
        return self._joined(parts)

    def flush(self, rows: Any = None) -> Any:
        """End the sequence, or those of `rows`, and give the frames that waited for look-ahead.

        The next frame of such a row starts a new sequence.
        """
        programs, ending = self._programs, frames.chosen_rows(rows, self._programs.batch)
        if not self.look_ahead:
            self.reset(ending)
            return self._joined([])
        blank, none = programs.blank(self.look_ahead), np.zeros(programs.batch, np.int32)
        outputs, ready, self._state = programs.advance(self._state, blank, none, ending)
        return self._joined([(outputs, ready)])

    def reset(self, rows: Any = None) -> None:
        """Drop the sequence, or those of `rows`, with any frames that wait."""
        chosen, state = frames.chosen_rows(rows, self._programs.batch), list(self.state.values())
        for array in state:
            array[chosen] = 0
        self._keep(state)

    def copy(self) -> "Stream":
        """A stream that goes on from here by itself."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin._start(self._state)
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> "Stream":
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._opener, (), self.state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.state = state

    @property
    def look_ahead(self) -> int:
        """How many frames the outputs are behind the inputs until `flush()`."""
        return self._programs.pieces.look_ahead

    @property
    def ready(self) -> np.ndarray:
        """`[batch]`: how many frames of the last result are real in each row. The rest are 0."""
        return self._ready.copy()

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of the state: arrays `[batch, ...]` by name, which may also be assigned.

        All zeros start a sequence. The names are those of `export(..., streaming=True)`.
        """
        return dict(zip(self._programs.state_kinds, map(np.array, self._state), strict=True))

    @state.setter
    def state(self, arrays: Mapping[str, Any]) -> None:
        check_kind("state", arrays, Mapping, "the arrays by name that stream.state gave")
        kinds, repair = self._programs.state_kinds, "Use the state of a stream of this network."
        if set(arrays) != set(kinds):
            raise DataError(f"The state has {listing(arrays)}, not {listing(kinds)}. {repair}")
        given = {name: np.asarray(arrays[name]) for name in kinds}
        for name, kind in kinds.items():
            x = given[name]
            if x.shape != kind.shape or not np.can_cast(x.dtype, kind.dtype, "same_kind"):
                raise DataError(
                    f"{name!r} is {x.dtype}{list(x.shape)}, but this stream needs "
                    f"{kind.dtype}{list(kind.shape)}, with the batch first. {repair}"
                )
        given = {name: given[name].astype(kind.dtype) for name, kind in kinds.items()}
        # A row that has seen no frame would start anew, and drop what it was given.
        is_given = np.any([x.reshape(len(x), -1).any(axis=1) for x in given.values()], axis=0)
        for row in np.flatnonzero(is_given & (given["state.seen"] <= 0)):
            if self._programs.pieces.keeps_frames:
                raise DataError(
                    f"Row {row} of the state has seen no frame, but is not all zeros. A network "
                    "with splices or delays starts from zeros, or from a state that a stream gave."
                )
            given["state.seen"][row] = 1
        self._keep(list(given.values()))

    def __repr__(self) -> str:
        batch = self._rows[0] if self._rows else None
        return f"Stream(batch_size={batch}, look_ahead={self.look_ahead})"

    def _start(self, state: list[Any]) -> None:
        self._direct, (first, *others) = self._programs.direct(), self._programs.pieces.inputs
        # One frame of this shape needs no further check, and goes straight to the kernel.
        is_plain = self._direct and first.width and not (first.port or others)
        self._plain_frame = (1, *self._rows, first.width) if is_plain else None
        self._keep(state)

    def _keep(self, state: list[Any]) -> None:
        """The kernel writes to its own arrays. No other array of a state is ever written to."""
        self._state = self._direct.states if self._direct else state
        for own, array in zip(self._state, state, strict=True) if self._direct else ():
            own[...] = array

    def _advance(self, piece: list[np.ndarray], lengths: np.ndarray, size: int) -> frames.Part:
        if self._direct and size == 1:
            return self._run_directly([*piece, lengths]), lengths
        outputs, ready, state = self._programs.advance(self._state, piece, lengths)
        self._keep(state)
        return outputs, ready

    def _run_directly(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        assert self._direct
        for own, array in zip(self._direct.frames, arrays, strict=True):
            own[...] = array
        self._direct.run()
        return [y.copy() for y in self._direct.outputs]

    def _joined(self, parts: list[frames.Part]) -> Any:
        outputs, self._ready = frames.joined(parts, self._programs.output_kinds)
        return self._given(outputs)

    def _given(self, outputs: list[np.ndarray]) -> Any:
        outputs = outputs if self._rows else [y[:, 0] for y in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
