"""A network as a pure function from a piece of each sequence and a state to frames and a state."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.graph.execution import execute, fresh_carry
from nerv_jax.graph.network import Network
from nerv_jax.graph.run import Carry, Chunk
from nerv_jax.layers.base import Context, Params
from nerv_jax.ops.borders import Borders, select, zero_padding
from nerv_jax.serve.outline import Outline
from nerv_jax.serve.windows import Retiming, Window, lagging


class Pieces:
    """The state is a list of arrays `[batch, ...]`, in which all zeros start a sequence.

    Attributes:
        look_ahead: how many frames wait for later ones.
        keeps_frames: whether splices or delays outside a cycle hold frames in the state.
    """

    def __init__(self, outline: Outline, tuning: Tuning) -> None:
        retiming = Retiming(outline, streaming=True)
        self.inputs, self.look_ahead = outline.inputs, retiming.look_ahead
        self.clocks, self._tuning = retiming.clocks, tuning
        self._outline, self._axis = outline, next(filter(None, outline.axes))
        windows = [layer for layer in outline.layers.values() if isinstance(layer, Window)]
        self.keeps_frames = any(window.kept for window in windows)
        # Further into a sequence nothing depends on the place, so the count never overflows.
        self.most_seen = 1 + self.look_ahead + max((w.kept for w in windows), default=0)

    @functools.cached_property
    def network(self) -> Network:
        """Built when it is first used, so that an exporter can exchange layers until then."""
        return self._outline.network()

    def state_kinds(self, params: Params, batch: Any) -> dict[str, jax.ShapeDtypeStruct]:
        """The name, shape and type of each array of the state."""
        kinds: dict[str, jax.ShapeDtypeStruct] = {}
        first = jax.eval_shape(functools.partial(self.first_state, batch=batch), dict(params))
        for path, kind in jax.tree.leaves_with_path(first):
            name = "state." + jax.tree_util.keystr(path, simple=True, separator=".")
            while name in kinds:
                name += "_"
            kinds[name] = jax.ShapeDtypeStruct(kind.shape, kind.dtype)
        return kinds

    def advance(
        self,
        params: Params,
        state: Sequence[Array],
        inputs: Sequence[Array],
        lengths: Array,
        ending: Array | None = None,
        drained: Array | None = None,
    ) -> tuple[list[Array], Array, list[Array]]:
        """The outputs, how many of their frames are ready in each row, and the next state.

        A row that is `ending` also gives what waited, for which the inputs must have room. Or it
        gives that over `look_ahead` calls of one frame that is not real, which `drained` counts
        from 1; the caller then clears its state.
        """
        fresh = self.first_state(params, lengths.shape[0])
        old = jax.tree.unflatten(jax.tree.structure(fresh), state)
        seen = old["seen"]
        begins = (seen == 0) & (lengths > 0)  # a row that waits to start stays all zeros
        old["layers"] = self.begun(old["layers"], fresh["layers"], begins)
        held = {
            given.name: select(lengths > 0, x, old["held"][given.name])
            for given, x in zip(self.inputs, inputs, strict=True)
            if given.axis is None
        }
        arrays = [held.get(given.name, x) for given, x in zip(self.inputs, inputs, strict=True)]
        steps = next(x.shape[0] for g, x in zip(self.inputs, inputs, strict=True) if g.axis)
        clock, now = seen, seen
        if drained is not None:
            now = seen + jnp.maximum(drained - 1, 0)
            clock = jnp.stack([now, seen], -1).astype(float)
        arrays += [jnp.broadcast_to(clock[None], (steps, *clock.shape))] * len(self.clocks)

        borders, counts = {}, {}
        for lag in {0, *self.clocks}:
            first, stop = jnp.maximum(seen - lag, 0), jnp.maximum(seen + lengths - lag, 0)
            if lag and drained is not None:
                first = jnp.clip(now - lag, 0, seen)
                stop = jnp.clip(seen + lengths + drained - lag, 0, seen + lengths)
            if lag and ending is not None:
                stop = jnp.where(ending, seen + lengths, stop)
            counts[lag] = stop - first if lag else lengths
            borders[lagging(self._axis, lag)] = leading(counts[lag], steps, first == 0, False)
        carry = Carry({}, old["layers"], old["lines"])
        outputs, carry = run(self.network, self._tuning, params, arrays, borders, carry)
        seen = jnp.minimum(seen + lengths, self.most_seen)
        new = {"seen": seen, "layers": carry.layers, "lines": carry.lines, "held": held}
        after = jax.tree.leaves(jax.tree.map(lambda a, b: a.astype(b.dtype), new, fresh))
        if ending is not None:
            after = [zero_padding(~ending, leaf) for leaf in after]
        return outputs, counts[self.look_ahead], after

    def begun(self, old: dict[str, Any], first: dict[str, Any], begins: Array) -> dict[str, Any]:
        """The layers' states, with the `first` in place of zeros in each row that `begins`."""
        layers = self._outline.layers
        own = (name for name in first if not getattr(layers[name], "starts_at_zero", False))
        return old | {name: select(begins, first[name], old[name]) for name in own}

    def first_state(self, params: Params, batch: Any) -> dict[str, Any]:
        network = self.network
        carry = fresh_carry(network.wiring, network.plan(None, self._tuning), params, batch)
        held = {g.name: jnp.zeros((batch, *g.frame), g.dtype) for g in self.inputs if not g.axis}
        seen = jnp.zeros(batch, jnp.int32)
        return {"seen": seen, "layers": carry.layers, "lines": carry.lines, "held": held}


def leading(counts: Array, steps: Any, starts: Array | bool, ends: bool) -> Borders:
    """The borders of slots whose first `counts[batch]` frames are real."""
    time = jax.lax.broadcasted_iota(jnp.int32, (steps, 1), 0)
    valid = time < counts[None]
    start = valid & (time == 0) & jnp.reshape(starts, (1, -1))
    return Borders(valid, start, time == counts[None] - 1 if ends else jnp.zeros_like(valid))


def run(
    network: Network,
    tuning: Tuning,
    params: Params,
    inputs: Sequence[Array],
    borders: Mapping[str, Borders],
    carry: Carry | None = None,
) -> tuple[list[Array], Carry]:
    """`Network.apply` for inputs that are checked already, and borders that are known."""
    wiring, plan = network.wiring, network.plan(None, tuning)
    present = jnp.ones(inputs[0].shape[1 if wiring.axis(wiring.inputs[0]) else 0], bool)
    chunk = Chunk(inputs, borders, present)
    return tuning.compute(lambda: execute(wiring, plan, params, chunk, carry, Context(tuning)))
