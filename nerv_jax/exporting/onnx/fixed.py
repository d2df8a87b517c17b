"""A streaming file for pieces of one length, in rows that never pause.

It is a graph without branches, and its state is one array: on a short piece a runtime's time goes
by the number of nodes, inputs and outputs.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import UsageError
from nerv_jax.exporting.onnx.graph import alike, operator, reduced
from nerv_jax.exporting.onnx.usual import FullPieces, exchange
from nerv_jax.exporting.signature import SEEN, Signature
from nerv_jax.graph.run import Carry
from nerv_jax.layers.base import Context, Outputs, Params
from nerv_jax.layers.splice import Splice
from nerv_jax.model import Model
from nerv_jax.ops.borders import Borders
from nerv_jax.serve.pieces import run
from nerv_jax.serve.windows import Window

_HALF = 1 << 16  # a float holds half of an int32 exactly


@dataclass(frozen=True)
class _PastWindow(Window):
    """It looks only back. Its state comes with the count of the frames seen before."""

    starts_at_zero: ClassVar[bool] = True

    @property
    def keeps_finite(self) -> bool:
        """What it has kept was checked when it came."""
        return self.layer is None or type(self.layer) is Splice

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        (line, _), _, *initial = inputs
        (steps, batch, width), (kept, seen) = line.shape, state
        if self.kept:  # the first frame stands for those before it
            line = line.astype(kept.dtype)
            past = alike("Where", seen == 0, lax.slice_in_dim(line, 0, 1), kept.swapaxes(0, 1))
            line = jnp.concatenate([past, line])
            kept = lax.slice_in_dim(line, steps, None).swapaxes(0, 1)
        places = np.add.outer(np.arange(steps), self.offsets).astype(np.int32)
        kind = (*places.shape, batch, width), line.dtype
        frames = operator("Gather", [line, self.kept + places], [kind])[0].swapaxes(1, 2)
        beyond = jnp.minimum(seen.astype(jnp.int32) + places[:, None], 0)
        if self.layer:
            return self.layer.join(params, frames, beyond), (kept, seen)
        return jnp.where(beyond == 0, frames.squeeze(2), initial[0] if initial else 0), (kept, seen)


class FixedCall(Signature):
    """`call(*inputs, state)` gives the outputs and the next state.

    The state is `[1, batch, size]`, as the cells' operators have theirs. Its first number is 0, or
    NaN once the row has had a bad input.
    """

    _PIECES = FullPieces
    _pieces: FullPieces

    def __init__(self, model: Model, outputs: Sequence[str] | None, frames: int) -> None:
        own = functools.partial(exchange, window=_PastWindow)
        super().__init__(model, outputs, True, Tuning(reference=True), own, frames)
        if self._pieces.look_ahead:
            raise UsageError("The network looks ahead, so its pieces vary. Give no frames.")
        self._counts = self._pieces.least_seen(self._params) > 0
        count, (batch,) = len(self._inputs), self._state[SEEN].shape
        if odd := [name for name, kind in self._state.items() if kind.dtype.kind == "c"]:
            raise UsageError(f"{odd[0]} is complex. Keep its real and imaginary parts apart.")
        parts = jax.eval_shape(lambda: _as_floats(self._kept(self._first(batch))))
        self._sizes = [1, *(part.shape[2] for part in parts)]
        state = jax.ShapeDtypeStruct((1, batch, sum(self._sizes)), np.float32)
        self.arguments = [*self.arguments[:count], state]
        self.input_names = [*self.input_names[:count], "state"]
        self.output_names = [*self.output_names[: -len(self._state)], "next_state"]

    def call(self, *arguments: Any) -> tuple[Any, ...]:
        (*inputs, packed), batch = arguments, arguments[-1].shape[1]
        mark, *parts = lax.split(packed, self._sizes, 2)
        for number, given in enumerate(self._inputs):
            inputs[number], mark = _checked(inputs[number], given.id_range, given.axis, mark)
        first = self._first(batch)
        old = first | _from_floats(parts, self._kept(first))
        outputs, new = self._advance_all(inputs, first, old)
        marked = [
            alike("Add", mark, y) if y.ndim == 3 and y.dtype == np.float32 else spoilt
            for y, spoilt in zip(outputs, self._marked(outputs, mark[0, :, 0] != 0), strict=True)
        ]
        return *marked, lax.concatenate([mark, *_as_floats(new)], 2)

    def _first(self, batch: Any) -> dict[str, Any]:
        first = self._pieces.first_state(self._params, batch)
        return first | {"seen": first["seen"].astype(np.float32)}

    def _kept(self, state: dict[str, Any]) -> dict[str, Any]:
        return {part: state[part] for part in ("layers", "lines", *["seen"] * self._counts)}

    def _advance_all(
        self, inputs: Sequence[Array], first: dict[str, Any], old: dict[str, Any]
    ) -> tuple[list[Array], dict[str, Any]]:
        pieces, seen = self._pieces, old["seen"].reshape(1, -1, 1)
        steps = next(len(x) for given, x in zip(self._inputs, inputs, strict=True) if given.axis)
        no, begins = jnp.zeros((steps, seen.shape[1]), bool), old["seen"] == 0
        start = begins[None] & (np.arange(steps) == 0)[:, None]
        states = pieces.begun(old["layers"], first["layers"], begins)
        windows = [n for n, layer in pieces.network.layers.items() if isinstance(layer, Window)]
        states |= {name: (states.get(name), seen) for name in windows}
        arrays = [*inputs, *[jnp.zeros(no.shape, np.int32)] * len(pieces.clocks)]
        borders = {self._axes[0]: Borders(jnp.ones_like(no), start, no)}
        carry = Carry({}, states, old["lines"])
        outputs, carry = run(pieces.network, self._tuning, self._params, arrays, borders, carry)
        states = dict(carry.layers) | {name: carry.layers[name][0] for name in windows}
        seen = alike("Min", np.float32(pieces.most_seen), seen + steps).reshape(-1)
        layers = {name: states[name] for name in first["layers"]}
        new = self._kept({"layers": layers, "lines": carry.lines, "seen": seen})
        return outputs, jax.tree.map(lambda x, like: x.astype(like.dtype), new, self._kept(first))


def _checked(x: Array, id_range: Any, is_timed: Any, mark: Array) -> tuple[Array, Array]:
    """The input with its ids in range, and the mark with NaN for each row that is bad."""
    if id_range:
        given, x = x, lax.clamp(id_range[0], x, id_range[1] - 1)
        faults = alike("Where", given == x, np.float32(0), np.float32(np.nan))
        faults = reduced("ReduceSum", faults, (0,), keepdims=True) if is_timed else faults[None]
        return x, mark + faults[..., None]
    if x.dtype != np.float32:
        return x, mark
    # What passes is too small to overflow in a product with weights.
    size = reduced("ReduceSumSquare", x if is_timed else x[None], (0, 2), keepdims=True)
    return x, mark * size


def _is_halved(x: Array) -> bool:
    return x.dtype in (np.int32, np.uint32)


def _as_floats(state: Any) -> list[Array]:
    """Parts of `[1, batch, size]`."""
    leaves = jax.tree.leaves(state)
    parts = (part for x in leaves for part in (jnp.divmod(x, _HALF) if _is_halved(x) else [x]))
    return [x.astype(np.float32).reshape(1, x.shape[0], -1) for x in parts]


def _from_floats(parts: Sequence[Array], like: Any) -> Any:
    rest = iter(parts)

    def leaf(x: Array) -> Array:
        first, *low = (
            next(rest).reshape(x.shape).astype(x.dtype) for _ in range(1 + _is_halved(x))
        )
        return first * _HALF + low[0] if low else first

    return jax.tree.map(leaf, like)
