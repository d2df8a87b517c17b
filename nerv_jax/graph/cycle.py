"""One cycle of the graph as one scan."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from nerv_jax.graph.calls import call_layer
from nerv_jax.graph.connections import End, Feed
from nerv_jax.graph.schedule import Cycle
from nerv_jax.graph.wiring import Wiring
from nerv_jax.layers.base import Context, Params, SequenceLayer
from nerv_jax.ops.borders import Borders
from nerv_jax.ops.recurrence import clip_errors, recur


class Member(NamedTuple):
    """A layer of a cycle with what it gets from outside, by port: `each` step or `always`."""

    params: Params
    context: Context
    each: dict[int, Array]
    always: dict[int, Any]


class State(NamedTuple):
    """The layers' own states by name, and `[batch, delay, dim]` by delayed feed, oldest first."""

    layers: dict[str, Any]
    lines: dict[str, Array]


def inner_delays(wiring: Wiring, cycle: Cycle) -> list[Feed]:
    """The delayed feeds that close the cycle. Ports with equal feeds share one delay line."""
    feeds = (feed for name in cycle.names for feed in wiring.feeds[name])
    return list(dict.fromkeys(f for f in feeds if f.delay and f.source.layer in cycle.names))


def push(line: Array, value: Array) -> Array:
    """A delay line one step later."""
    newest = value[:, None]
    return newest if line.shape[1] == 1 else jnp.concatenate([line[:, 1:], newest], axis=1)


def run_cycle(
    wiring: Wiring,
    cycle: Cycle,
    members: Mapping[str, Member],
    initial: State,
    state: State,
    borders: Borders,
    context: Context,
    start: Array | int = 0,
) -> tuple[dict[End, Array], State]:
    """Every output port of the cycle's layers as `[time, batch, dim]`, and the final state.

    `start` is the first frame's place in its chunk, on which the random keys depend.
    """
    delays = inner_delays(wiring, cycle)

    def step(old: State, frame: tuple[Any, Array, Array]) -> tuple[State, dict[End, Array]]:
        outside, valid, time = frame
        past = {str(f): clip_errors(old.lines[str(f)][:, 0], context.clip_errors) for f in delays}
        stepped = {name: members[name]._replace(each=outside[name]) for name in cycle.names}
        now, states = step_members(wiring, stepped, past, old.layers, valid, time)
        lines = {str(f): push(old.lines[str(f)], now[f.source]) for f in delays}
        return State(states, lines), now

    each = {name: member.each for name, member in members.items()}
    frames = (each, borders.valid, start + jnp.arange(borders.valid.shape[0]))
    state, outputs = recur(
        step, initial, state, frames, borders, context.tuning, reverse=cycle.reverse
    )
    return outputs, state


def step_members(
    wiring: Wiring,
    members: Mapping[str, Member],
    past: Mapping[str, Array],
    states: Mapping[str, Any],
    valid: Array,
    time: Array | int = 0,
) -> tuple[dict[End, Array], dict[str, Any]]:
    """One step of `members` in their order: every output port, and the layers' new states.

    `past` is what each delayed feed delivers, by its name, and a member's `each` is one step's.
    """
    now: dict[End, Array] = {}
    new_states = {}
    for name, member in members.items():
        given = member.always | member.each
        inputs = [
            given[port] if port in given else past[str(feed)] if feed.delay else now[feed.source]
            for port, feed in enumerate(wiring.feeds[name])
        ]
        outputs, new_states[name] = _step_layer(
            wiring, name, member, inputs, states.get(name), valid, time
        )
        now |= {End(name, port): y for port, y in enumerate(outputs)}
    return now, new_states


def _step_layer(
    wiring: Wiring,
    name: str,
    member: Member,
    inputs: list[Any],
    state: Any,
    valid: Array,
    time: Array | int,
) -> tuple[list[Array], Any]:
    context = dataclasses.replace(member.context, key=member.context.fold_in(time).key)
    layer = wiring.layers[name]
    if not isinstance(layer, SequenceLayer):
        return call_layer(wiring, name, member.params, inputs, state, context, valid)
    # A layer with its own state sees a chunk of one step; the cycle resets and holds that state.
    context = dataclasses.replace(context, borders=Borders.unbroken(1, valid.shape[0]))
    ports = layer.input_ports()
    inputs = [x if port.kind == "whole" else x[None] for x, port in zip(inputs, ports, strict=True)]
    outputs, state = call_layer(wiring, name, member.params, inputs, state, context, valid[None])
    return [y[0] for y in outputs], state
