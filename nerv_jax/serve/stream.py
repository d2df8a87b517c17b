"""`Stream`: a model that takes its sequences a few frames at a time."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nerv_jax.compiler.quantising import PRECISIONS
from nerv_jax.errors import DataError, check_choice, check_count, check_kind, listing
from nerv_jax.native.pool import MOST_THREADS
from nerv_jax.serve import frames
from nerv_jax.serve.programs import Programs, Served
from nerv_jax.serve.roads import NativeRoad, XlaRoad


class Stream:
    """What `Model.stream` gives. Its pieces, with `flush()`, equal the whole sequence's result.

    One stream belongs to one thread at a time. Separate streams may run side by side.

    >>> import jax, nerv_jax as nj
    >>> net = nj.sequential(context=nj.layers.Splice(3, [-1, 0, 1]), gru=nj.layers.GRU(9, 2))
    >>> stream = nj.Model(net, net.init(jax.random.key(0))).stream()
    >>> stream(np.ones((4, 3))).shape, stream.flush().shape
    ((3, 2), (1, 2))
    """

    def __init__(
        self,
        model: Served,
        batch_size: int | None = None,
        precision: str | None = None,
        threads: int | None = None,
        *,
        outputs: Sequence[str] | None = None,
    ) -> None:
        check_kind("model", model, Served, "a Model")
        for name, count in (("batch_size", batch_size), ("threads", threads)):
            if count is not None:
                check_count(name, count)
        precision = "float32" if precision is None else precision
        check_choice("precision", precision, PRECISIONS)
        ports = None if outputs is None else (outputs,) if isinstance(outputs, str) else (*outputs,)
        batch, threads = int(batch_size or 1), threads and min(int(threads), MOST_THREADS)
        self._opener = functools.partial(
            Stream, model, batch_size, precision, threads, outputs=ports
        )
        self._programs: Programs = model.compiled(Programs, ports, batch, precision, threads)
        self._rows = () if batch_size is None else (batch,)
        self._ready: np.ndarray | int = 0
        self._open()

    def __call__(self, *inputs: Any, lengths: Any = None) -> Any:
        """Take any number of frames, and give those that are ready: an array an output.

        Args:
            inputs: `[frames, dim]` or ids `[frames]` a port, and with a batch size
                `[frames, batch, ...]`. A per-sequence input comes with every piece.
            lengths: `[batch]`, how many of the frames are real in each row. 0 pauses a row.
        """
        shortcut = self._shortcut if lengths is None else None
        if shortcut and (found := shortcut(inputs)) is not None:
            if type(found) is list:
                return self._joined(found)
            self._ready = len(inputs[0])
            return found
        checked = frames.checked(self._programs.pieces.inputs, inputs, lengths, self._rows)
        return self._joined(self._road.advance(*checked))

    def flush(self, rows: Any = None) -> Any:
        """End the sequence, or those of `rows`, and give the frames that waited for look-ahead.

        The next frame of such a row starts a new sequence.
        """
        ending = frames.chosen_rows(rows, self._programs.batch)
        parts = self._road.drain(ending) if self.look_ahead else []
        self.reset(ending)
        return self._joined(parts)

    def reset(self, rows: Any = None) -> None:
        """Drop the sequence, or those of `rows`, with any frames that wait."""
        chosen, state = frames.chosen_rows(rows, self._programs.batch), list(self.state.values())
        for array in state:
            array[chosen] = 0
        self._road.set_state(state)

    def describe(self) -> str:
        """What runs where and in which precision, and why if there is no native kernel."""
        return self._programs.describe()

    def copy(self) -> "Stream":
        """A stream that goes on from here by itself."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin._open()
        twin._road.set_state(self._road.state)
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
        return np.full(self._programs.batch, self._ready, np.int32)

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of the state: arrays `[batch, ...]` by name, which may also be assigned.

        All zeros start a sequence. The names are those of `export(..., streaming=True)`.
        """
        return dict(zip(self._programs.state_kinds, map(np.array, self._road.state), strict=True))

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
        for row in np.flatnonzero(given["state.seen"] < 0):
            raise DataError(
                f"Row {row} of the state has a negative state.seen, as an exported file marks one "
                "that was given a bad id. Zero all the arrays of that row, to start it anew."
            )
        # A row that has seen no frame would start anew, and drop what it was given.
        is_given = np.any([x.reshape(len(x), -1).any(axis=1) for x in given.values()], axis=0)
        for row in np.flatnonzero(is_given & (given["state.seen"] == 0)):
            if self._programs.pieces.keeps_frames:
                raise DataError(
                    f"Row {row} of the state has seen no frame, but is not all zeros. A network "
                    "with splices or delays starts from zeros, or from a state that a stream gave."
                )
            given["state.seen"][row] = 1
        self._road.set_state(list(given.values()))

    def __repr__(self) -> str:
        batch = self._rows[0] if self._rows else None
        return f"Stream(batch_size={batch}, look_ahead={self.look_ahead})"

    def _open(self) -> None:
        programs, weights = self._programs, self._programs.weights
        self._road = (
            XlaRoad(programs) if isinstance(weights, str) else NativeRoad(programs, weights)
        )
        self._shortcut = (
            self._road.shortcut(self._rows) if isinstance(self._road, NativeRoad) else None
        )

    def _joined(self, parts: list[frames.Part]) -> Any:
        outputs, self._ready = frames.joined(parts, self._programs.output_kinds)
        outputs = outputs if self._rows else [y[:, 0] for y in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
