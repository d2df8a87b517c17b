"""The function that an exported file holds, with the names and free sizes of its arrays."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import NervError, UsageError
from nerv_jax.graph.param_checks import needed_params
from nerv_jax.layers.base import Layer, Params
from nerv_jax.model import Model
from nerv_jax.serve.outline import Outline
from nerv_jax.serve.pieces import Pieces, leading, run
from nerv_jax.serve.windows import Retiming

# Traced operations carry this, and then the place of their layer in `Signature.layers`.
SCOPE = "nerv_layer_"
SEEN = "state.seen"
_SIZE_ERRORS = (TypeError, jax.errors.InconclusiveDimensionOperation)


class Signature:
    """`call(*inputs, *lengths)` gives a tuple of outputs.

    A streaming one also takes and gives a dict of state, and after that, if it looks ahead, takes
    `final[batch]` and gives `ready[batch]`. `exchange` may put other layers into the outline.

    Attributes:
        arguments: the shapes and types of what `call` takes.
        input_names: of the leaves of `arguments`; `output_names` likewise.
    """

    _PIECES = Pieces

    def __init__(
        self,
        model: Model,
        outputs: Sequence[str] | None,
        streaming: bool,
        tuning: Tuning,
        exchange: Callable[[Outline, Params, bool], None] | None = None,
        frames: int | None = None,
    ) -> None:
        outline = Outline(model.network, outputs)
        own = needed_params(model.network.wiring, outline.param_layers, model.params)
        self._params: dict[str, Any] = {id: np.asarray(value) for id, value in own.items()}
        self._inputs, self._tuning = outline.inputs, tuning
        self._pieces = self._PIECES(outline, tuning) if streaming else None
        if not streaming:
            Retiming(outline, streaming=False)
        if exchange:
            exchange(outline, self._params, streaming)
        self.layers = list(outline.layers)
        for number, name in enumerate(self.layers):
            outline.layers[name] = _watched(outline.layers[name], name, number)
        self._network = self._pieces.network if self._pieces else outline.network()

        self._axes = list(dict.fromkeys(given.axis for given in self._inputs if given.axis))
        ends = [str(number + 1) if number else "" for number in range(len(self._axes))]
        batch, *times = jax.export.symbolic_shape(", ".join(["batch", *("time" + e for e in ends)]))
        time = dict(zip(self._axes, times, strict=True))
        self.arguments: list[Any] = []
        for given in self._inputs:
            lead = (frames or time[given.axis], batch) if given.axis else (batch,)
            self.arguments.append(jax.ShapeDtypeStruct(lead + given.frame, given.dtype))
        self.arguments += [jax.ShapeDtypeStruct((batch,), np.int32)] * len(ends)
        self.input_names = [given.name for given in self._inputs] + ["lengths" + e for e in ends]
        count = len(self._network.plan(None).outputs)
        self.output_names = [f"output{number}" for number in range(1, count + 1)]
        if self._pieces:
            self._state = self._pieces.state_kinds(self._params, batch)
            self.arguments.append(self._state)
            self.input_names += sorted(self._state)
            self.output_names += [f"next_{name}" for name in sorted(self._state)]
        if self._pieces and self._pieces.look_ahead:
            self.arguments.append(jax.ShapeDtypeStruct((batch,), bool))
            self.input_names.append("final")
            self.output_names.append("ready")

    def call(self, *arguments: Any) -> tuple[Any, ...]:
        inputs, rest = arguments[: len(self._inputs)], arguments[len(self._inputs) :]
        steps = {given.axis: x.shape[0] for given, x in zip(self._inputs, inputs, strict=True)}
        lengths = {
            axis: jax.lax.clamp(0, n, jnp.asarray(steps[axis]))
            for axis, n in zip(self._axes, rest, strict=False)
        }
        spoilt = self._rows_with_bad_ids(inputs, lengths)
        if self._pieces:
            return self._advance(self._pieces, inputs, lengths[self._axes[0]], spoilt, *rest[1:])
        borders = {axis: leading(n, steps[axis], True, True) for axis, n in lengths.items()}
        outputs = run(self._network, self._tuning, self._params, inputs, borders)[0]
        return tuple(self._marked(outputs, spoilt))

    def _rows_with_bad_ids(
        self, inputs: Sequence[Array], lengths: dict[str, Array]
    ) -> Array | None:
        """`bool[batch]`, or None without ids. A layer's own NaN may be lost in a later one."""
        rows = []
        for given, ids in zip(self._inputs, inputs, strict=True):
            if not given.id_range:
                continue
            least, classes = given.id_range
            bad = (ids < least) | (ids >= classes)
            if given.axis:
                bad = (bad & leading(lengths[given.axis], ids.shape[0], True, True).valid).any(0)
            elif self._pieces:  # a row that pauses keeps the value that it had
                bad &= lengths[self._axes[0]] > 0
            rows.append(bad)
        return functools.reduce(jnp.logical_or, rows) if rows else None

    def _marked(self, outputs: Sequence[Array], spoilt: Array | None) -> Sequence[Array]:
        """The outputs with NaN, or for integers the lowest int32, in the rows that are spoilt."""
        if spoilt is None:
            return outputs
        wiring, marked = self._network.wiring, []
        for y, feed in zip(outputs, self._network.plan(None).outputs, strict=True):
            lead = 1 if wiring.axis(feed.source) else 0
            rows = jnp.expand_dims(spoilt, [axis for axis in range(y.ndim) if axis != lead])
            if jnp.issubdtype(y.dtype, jnp.floating):  # runtimes multiply faster than they select
                marked.append(y * jnp.where(rows, np.nan, 1).astype(y.dtype))
            elif y.dtype == np.int32:
                marked.append(jnp.where(rows, np.iinfo(np.int32).min, y))
            else:
                raise UsageError(
                    f"{feed.source} gives {y.dtype}, which has no value that could mark an id out "
                    "of range or another bad input. Let it give float32 or int32."
                )
        return marked

    def _advance(
        self,
        pieces: Pieces,
        inputs: Sequence[Array],
        lengths: Array,
        spoilt: Array | None,
        state: dict[str, Array],
        final: Array | None = None,
    ) -> tuple[Any, ...]:
        if pieces.look_ahead:
            inputs = [
                jnp.pad(x, [(0, pieces.look_ahead)] + [(0, 0)] * (x.ndim - 1)) if given.axis else x
                for given, x in zip(self._inputs, inputs, strict=True)
            ]
        if spoilt is not None:  # a row stays spoilt until it ends: its count is kept negative
            spoilt |= state[SEEN] < 0
            state = state | {SEEN: abs(state[SEEN])}
        before = [state[name] for name in self._state]
        outputs, ready, after = pieces.advance(self._params, before, inputs, lengths, final)
        following = dict(zip(self._state, after, strict=True))
        if spoilt is not None:
            following[SEEN] = jnp.where(spoilt, -following[SEEN], following[SEEN])
        return *self._marked(outputs, spoilt), following, *[ready][: pieces.look_ahead]


def _watched(layer: Layer, name: str, number: int) -> Layer:
    """A copy that marks its operations, and is refused by name if it needs fixed sizes."""

    def run(*arguments: Any) -> Any:
        try:
            with jax.named_scope(f"{SCOPE}{number}"):
                return layer.run(*arguments)
        except NervError:
            raise
        except _SIZE_ERRORS as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise UsageError(
                f"Layer {name!r} fails when time and batch are left free: "
                f"{cause}. Write x.shape[0] for len(x), and use jax.numpy."
            ) from error

    return with_run(layer, run)


def with_run(layer: Layer, run: Callable[..., Any]) -> Layer:
    """A copy that calls `run` in place of its own."""
    twin = copy.copy(layer)
    object.__setattr__(twin, "run", run)
    return twin
