"""The usual call of a streaming file: all rows are full and under way, and all inputs are good.

On a short piece a runtime's time goes by the number of nodes, and most nodes of the general
graph serve rows that start, pause or end. So a file tests for the usual call, and has a branch
without them.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.exporting.onnx.cells import Operator, use_operators
from nerv_jax.exporting.onnx.graph import operator, reduced
from nerv_jax.exporting.signature import SEEN, Signature
from nerv_jax.graph.connections import INPUT
from nerv_jax.graph.run import Carry
from nerv_jax.layers.activations import Identity, ReLU, Sigmoid, Tanh
from nerv_jax.layers.base import Context, Outputs, Params
from nerv_jax.layers.dropout import Dropout
from nerv_jax.layers.linear import Affine, Embedding
from nerv_jax.model import Model
from nerv_jax.ops.borders import Borders
from nerv_jax.serve.outline import Outline
from nerv_jax.serve.pieces import Pieces, leading, run
from nerv_jax.serve.windows import Window, lagging


@dataclass(frozen=True)
class _InnerWindow(Window):
    """Away from both ends of a sequence, each offset is a slice."""

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        assert self.lags
        line = inputs[0].values
        steps, batch, _ = line.shape
        if self.kept:
            line = jnp.concatenate([state.swapaxes(0, 1), line])
            state = lax.slice_in_dim(line, steps, steps + self.kept).swapaxes(0, 1)
        starts = (self.kept + self.lags[0] - self.lags[1] + offset for offset in self.offsets)
        parts = [lax.slice_in_dim(line, start, start + steps) for start in starts]
        if not self.layer:
            return parts[0], state
        frames = lax.concatenate(parts, 2).reshape(steps, batch, len(parts), self.dim)
        return self.layer.join(params, frames, jnp.zeros(frames.shape[:3], jnp.int32)), state


@dataclass(frozen=True)
class _Lookup(Embedding):
    """For ids that are in range."""

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Array:
        table, (ids,) = params["weight"], inputs
        return operator("Gather", [table, ids], [((*ids.shape, self.dim), table.dtype)])[0]


_KEEP_FINITE = (Affine, Dropout, Identity, ReLU, Sigmoid, Tanh, _Lookup)


def exchange(
    outline: Outline, params: Params, streaming: bool, window: type[Window] = _InnerWindow
) -> None:
    """Put in the layers for full rows of good inputs."""
    use_operators(outline, params, streaming, full=True)
    for name, layer in outline.layers.items():
        if type(layer) is Window:
            outline.layers[name] = window(**_fields(layer))
        elif type(layer) is Embedding and _reads_given_ids(outline, name):
            outline.layers[name] = _Lookup(**_fields(layer))
    if all(np.isfinite(value).all() for value in params.values()):
        _trust_inputs(outline)


def _fields(layer: Any) -> dict[str, Any]:
    return {field.name: getattr(layer, field.name) for field in dataclasses.fields(layer)}


def _reads_given_ids(outline: Outline, name: str) -> bool:
    source = outline.feeds[name][0].source
    return source.layer == INPUT and outline.inputs[source.port].width is None


def _trust_inputs(outline: Outline) -> None:
    """Operators stop watching for NaN where only layers that make none lie before them.

    A NaN in the state of an earlier operator reached theirs in the call that brought it.
    """
    trusted = {INPUT}
    for name in outline.network().plan(None).layers:
        layer = outline.layers[name]
        if not all(feed.source.layer in trusted for feed in outline.feeds[name]):
            continue
        if isinstance(layer, Operator) and not layer.has_relu:
            outline.layers[name] = dataclasses.replace(layer, meets_nan=False)
            trusted.add(name)
        elif type(layer) in _KEEP_FINITE or getattr(layer, "keeps_finite", False):
            trusted.add(name)


class FullPieces(Pieces):
    """For rows whose frames are all real, that have seen `least_seen` frames and do not end."""

    def least_seen(self, params: Params) -> int:
        """An operator treats its first frame like any other."""
        first = jax.eval_shape(functools.partial(self.first_state, batch=1), dict(params))
        plain = all(isinstance(self._outline.layers[name], Operator) for name in first["layers"])
        return 0 if plain and not first["lines"] else self.most_seen

    def advance_all(
        self, params: Params, state: Sequence[Array], inputs: Sequence[Array], lengths: Array
    ) -> tuple[list[Array], list[Array]]:
        """The outputs and the next state."""
        pairs, (batch,) = list(zip(self.inputs, inputs, strict=True)), lengths.shape
        steps = next(x.shape[0] for given, x in pairs if given.axis)
        fresh = self.first_state(params, batch)
        old = jax.tree.unflatten(jax.tree.structure(fresh), state)
        no = jnp.zeros((steps, batch), bool)
        start = (
            no if self.least_seen(params) else leading(lengths, steps, old["seen"] == 0, False)[1]
        )
        axes = [lagging(self._axis, lag) for lag in {0, *self.clocks}]
        borders = dict.fromkeys(axes, Borders(jnp.ones_like(no), start, no))
        arrays = [*inputs, *[jnp.zeros((steps, batch), jnp.int32)] * len(self.clocks)]
        carry = Carry({}, old["layers"], old["lines"])
        outputs, carry = run(self.network, self._tuning, params, arrays, borders, carry)
        seen = lax.clamp(self.most_seen, lengths, self.most_seen)  # one node; a fill takes two
        held = {given.name: x for given, x in pairs if not given.axis}
        new = {"seen": seen, "layers": carry.layers, "lines": carry.lines, "held": held}
        return outputs, jax.tree.leaves(jax.tree.map(lambda a, b: a.astype(b.dtype), new, fresh))


class UsualCall(Signature):
    """`call` gives what a streaming `Signature`'s does, for the arguments that it `fits`."""

    _PIECES = FullPieces
    _pieces: FullPieces

    def __init__(self, model: Model, outputs: Sequence[str] | None) -> None:
        super().__init__(model, outputs, True, Tuning(reference=True), exchange)

    def fits(self, *arguments: Any) -> Array:
        inputs, (lengths, state, *final) = self._parted(arguments)
        pairs = list(zip(self._inputs, inputs, strict=True))
        steps = jnp.asarray(next(x.shape[0] for given, x in pairs if given.axis))
        tests = [_over_all("ReduceMin", lengths) == steps, steps > 0]
        for given, x in pairs:
            if given.id_range:
                least, classes = given.id_range
                tests += [_over_all("ReduceMin", x) >= least, _over_all("ReduceMax", x) < classes]
            else:  # what passes is too small to overflow in a product with weights
                tests.append(_over_all("ReduceSumSquare", x) < np.inf)
        least_seen = self._pieces.least_seen(self._params)
        if least_seen or any(given.id_range for given in self._inputs):
            tests.append(_over_all("ReduceMin", state[SEEN]) >= least_seen)
        tests += [_over_all("ReduceMax", ends.astype(np.int32)) == 0 for ends in final]
        return functools.reduce(jnp.logical_and, tests)

    def call(self, *arguments: Any) -> tuple[Any, ...]:
        inputs, (lengths, state, *_) = self._parted(arguments)
        before = [state[name] for name in self._state]
        outputs, after = self._pieces.advance_all(self._params, before, inputs, lengths)
        following = dict(zip(self._state, after, strict=True))
        if not (room := self._pieces.look_ahead):
            return *outputs, following
        outputs = [jnp.pad(y, [(0, room)] + [(0, 0)] * (y.ndim - 1)) for y in outputs]
        return *outputs, following, _as_many(lengths, outputs[0].shape[0] - room)

    def _parted(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        return arguments[: len(self._inputs)], arguments[len(self._inputs) :]


def _as_many(lengths: Array, steps: Any) -> Array:
    """Only the shortest row is known to have just as many frames as there are."""
    return lax.clamp(0, lengths, jnp.asarray(steps))


def _over_all(name: str, x: Array) -> Array:
    return reduced(name, x, tuple(range(x.ndim)))
