"""The values and states of one chunk, and the stages that add to them."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, export

from nerv_jax.graph.calls import as_taken, call_layer
from nerv_jax.graph.connections import End, Feed
from nerv_jax.graph.cycle import Member, State, inner_delays, push, run_cycle
from nerv_jax.graph.schedule import Cycle, FusedLoss
from nerv_jax.graph.wiring import Axis, Wiring
from nerv_jax.layers.base import Context, Params, Whole
from nerv_jax.layers.linear import Affine
from nerv_jax.layers.losses import Loss, SoftmaxCrossEntropy
from nerv_jax.ops import shifts
from nerv_jax.ops.borders import UNLABELLED, Borders, zero_padding
from nerv_jax.ops.recurrence import clip_errors, recur


class Carry(NamedTuple):
    """What passes from chunk to chunk. Leaves are `[batch, ...]`; all zeros is a fresh start.

    Attributes:
        open: for each time axis, which slots are in mid-sequence.
        layers: the state of each recurrent layer, by name.
        lines: the last frames of each delayed connection.
    """

    open: dict[str, Array]
    layers: dict[str, Any]
    lines: dict[str, Array]


export.register_namedtuple_serialization(Carry, serialized_name="nerv_jax.Carry")


class Chunk(NamedTuple):
    """One run's data. `present[batch]` marks the slots that hold a sequence, even an empty one.

    A caller who knows an axis's `Borders` may give them in place of its flags.
    """

    inputs: Sequence[Array | None]
    flags: Mapping[str, Any]
    present: Array


def slot_params(wiring: Wiring, name: str, params: Params) -> dict[str, Array]:
    """A layer's parameters by slot, from the network's by id."""
    specs = wiring.layers[name].param_specs()
    ids = wiring.param_ids[name]
    return {slot: jnp.reshape(params[id], specs[slot].shape) for slot, id in ids.items()}


class Run:
    """The values and states of one chunk, as its stages add them."""

    def __init__(
        self, wiring: Wiring, params: Params, chunk: Chunk, before: Carry, context: Context
    ) -> None:
        self.wiring, self.params, self.chunk, self.context = wiring, params, chunk, context
        self.before, self.after = before, Carry({}, {}, {})
        self.batch = chunk.present.shape[0]
        self.borders: dict[Axis, Borders] = {}
        self.values: dict[End, Array] = {}
        self.delayed: dict[Feed, Array] = {}
        self.ports: Mapping[End, Any] = {}  # inputs that are given, whatever feeds them

    def for_frame(
        self,
        state: State,
        axis: Axis,
        borders: Borders,
        values: dict[End, Array],
        ports: Mapping[End, Any],
    ) -> "Run":
        """A run over one step of `axis`, which also sees the per-sequence values of this one."""
        run = Run(self.wiring, self.params, self.chunk, Carry({}, *state), self.context)
        run.borders, run.values, run.ports = {axis: borders}, self.values | values, ports
        return run

    def valid(self, axis: Axis) -> Array:
        return self.chunk.present if axis is None else self.borders[axis].valid

    def labelled(self, axis: str) -> Array:
        flags = self.chunk.flags[axis]
        return flags.valid if isinstance(flags, Borders) else flags & UNLABELLED == 0

    def counted(self, source: End) -> Array:
        """Where an output means something: for a loss, not at an ignored label."""
        axis = self.wiring.axis(source)
        if axis and isinstance(self.wiring.layers.get(source.layer), Loss):
            return self.valid(axis) & self.labelled(axis)
        return self.valid(axis)

    def take_inputs(self, ends: Sequence[End], is_whole: bool = False) -> None:
        borders_of = Borders.of_whole if is_whole else Borders.from_flags
        for end in ends:
            axis = self.wiring.axis(end)
            if axis is not None and isinstance(self.chunk.flags[axis], Borders):
                self.borders[axis] = self.chunk.flags[axis]
            elif axis is not None and axis not in self.borders:
                was_open = self.before.open.get(axis, jnp.zeros(self.batch, bool))
                flags = self.chunk.flags[axis]
                self.borders[axis], self.after.open[axis] = borders_of(flags, was_open)
            self.values[end] = zero_padding(
                self.valid(axis), jnp.asarray(self.chunk.inputs[end.port])
            )

    def state_of(self, name: str) -> Any:
        if (state := self.before.layers.get(name)) is not None:
            return state
        params = slot_params(self.wiring, name, self.params)
        return self.wiring.layers[name].initial_state(params, self.batch)

    def single(self, name: str) -> None:
        axis, state = self.wiring.axes[name], self.state_of(name)
        params = slot_params(self.wiring, name, self.params)
        context = dataclasses.replace(self.context_of(name), borders=self.borders.get(axis))
        outputs, state = call_layer(
            self.wiring, name, params, self._inputs(name), state, context, self.valid(axis)
        )
        self.values |= {End(name, port): y for port, y in enumerate(outputs)}
        if state is not None:
            self.after.layers[name] = state

    def fused_loss(self, stage: FusedLoss) -> None:
        affine, loss = self.wiring.layers[stage.affine], self.wiring.layers[stage.loss]
        assert isinstance(affine, Affine) and isinstance(loss, SoftmaxCrossEntropy)
        rank = self.valid(self.wiring.axes[stage.loss]).ndim
        (x,) = as_taken(self.wiring, stage.affine, self._inputs(stage.affine), rank)
        unread_logits = jnp.zeros((*x.shape[:-1], affine.dim_out))
        ports = [unread_logits, self.input(End(stage.loss, 1))]
        target = as_taken(self.wiring, stage.loss, ports, rank)[1]
        params = slot_params(self.wiring, stage.affine, self.params)
        context = self.context_of(stage.loss)
        self.values[End(stage.loss, 0)] = loss.after(affine, params, x, target, context)

    def cycle(self, cycle: Cycle, start: Array | int = 0) -> dict[str, Array]:
        """Run the cycle from this step of its chunk on, and give its delay lines."""
        members = {name: self._member(name, cycle) for name in cycle.names}
        initial = State(
            {
                name: self.wiring.layers[name].initial_state(member.params, self.batch)
                for name, member in members.items()
            },
            {
                str(feed): self.initial_line(feed, self.wiring.widths[feed.source] or 1)
                for feed in inner_delays(self.wiring, cycle)
            },
        )
        state = State(
            {name: self.before.layers.get(name, first) for name, first in initial.layers.items()},
            {key: self.before.lines.get(key, first) for key, first in initial.lines.items()},
        )
        borders = self.borders[self.wiring.axes[cycle.names[0]]]
        outputs, state = run_cycle(
            self.wiring, cycle, members, initial, state, borders, self.context, start
        )
        self.values |= outputs
        self.after.layers.update({n: s for n, s in state.layers.items() if s is not None})
        return state.lines

    def read(self, feed: Feed) -> Array:
        """What a feed from a finished layer delivers over the whole chunk."""
        if not feed.delay:
            return self.values[feed.source]
        if feed not in self.delayed:
            self.delayed[feed] = clip_errors(self._delay(feed), self.context.clip_errors)
        return self.delayed[feed]

    def _delay(self, feed: Feed) -> Array:
        source = self.values[feed.source]
        values = source.reshape(*source.shape[:2], -1).astype(float)  # ids wait as floats too
        borders = self.borders[self.wiring.axis(feed.source)]
        initial = self.initial_line(feed, values.shape[-1])
        line = self.before.lines.get(str(feed), initial)
        tuning, ahead = self.context.tuning, feed.delay < 0
        if tuning.reference:
            line, values = recur(
                lambda old, x: (push(old, x), old[:, 0]),
                initial, line, values, borders, tuning, reverse=ahead,
            )  # fmt: skip
        elif ahead:
            values = shifts.delay(values[::-1], line, initial[:, 0], borders.flipped())[0][::-1]
        else:
            values, line = shifts.delay(values, line, initial[:, 0], borders)
        if not ahead:
            self.after.lines[str(feed)] = line
        return values.reshape(source.shape).astype(source.dtype)

    def initial_line(self, feed: Feed, width: int) -> Array:
        shape = (self.batch, abs(feed.delay), width)
        if feed.initial is None:
            return jnp.zeros(shape)
        first = self.values[feed.initial].reshape(self.batch, 1, width)
        return jnp.broadcast_to(first, shape).astype(float)

    def _member(self, name: str, cycle: Cycle) -> Member:
        member = Member(slot_params(self.wiring, name, self.params), self.context_of(name), {}, {})
        for port, feed in enumerate(self.wiring.feeds[name]):
            if feed.source.layer in cycle.names:
                continue
            if self.wiring.axis(feed.source) is None:
                member.always[port] = self.read(feed)
            elif isinstance(value := self.input(End(name, port)), Whole):
                member.always[port] = value
            else:
                member.each[port] = value
        return member

    def _inputs(self, name: str) -> list[Any]:
        return [self.input(End(name, port)) for port in range(len(self.wiring.feeds[name]))]

    def input(self, end: End) -> Any:
        if end in self.ports:
            return self.ports[end]
        feed = self.wiring.feeds[end.layer][end.port]
        value, axis = self.read(feed), self.wiring.axis(feed.source)
        if self.wiring.port(end).kind == "whole":
            return Whole(value, self.valid(axis))
        if axis and self.wiring.port(end).kind == "target":
            return zero_padding(self.labelled(axis), value)
        if axis is None and (own := self.wiring.axes[end.layer]):
            return jnp.broadcast_to(value, (self.valid(own).shape[0], *value.shape))
        return value

    def context_of(self, name: str) -> Context:
        # Keys follow names, so adding a layer leaves the other layers' masks alone.
        return self.context.fold_in(name_number(name))


def name_number(name: str) -> int:
    """A number for `fold_in` that is the same in every process."""
    return zlib.crc32(name.encode(errors="surrogatepass")) >> 1
