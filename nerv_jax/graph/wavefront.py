"""A stack of recurrences as one scan, in which each level is a step behind the one before it.

Within a step no level waits for another, so their products can run as one. Each level takes its
frame as a chunk of one step, with the carry that passes between any two chunks.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.compiler.scan import scan
from nerv_jax.compiler.step import Builder, Value, free_values, needed
from nerv_jax.graph.connections import End
from nerv_jax.graph.cycle import State
from nerv_jax.graph.run import Run
from nerv_jax.graph.schedule import Cycle, Single, Wavefront, names_in
from nerv_jax.layers.base import Whole
from nerv_jax.layers.dropout import Dropout
from nerv_jax.ops.borders import Borders, fill_padding, select

Values = dict[End, Array]


class _Frames(NamedTuple):
    """What a level reads at each step.

    A step without a real frame is `idle`. It computes on copies of real frames and keeps its state,
    since zeros could turn a zero gradient into NaN.
    """

    ports: Values
    dropout_scales: dict[str, Array]
    borders: Borders
    idle: Array
    time: Array


def run_wavefront(run: Run, wave: Wavefront) -> bool:
    """Add the wavefront's outputs and states to `run`, unless its stages must go one by one."""
    inside = set(names_in(wave))
    steps = len(run.valid(run.wiring.axes[wave.name]))
    if steps == 1:
        return False
    levels = [_Level(run, stages, inside) for stages in wave.levels]
    states, frames = [level.first_state() for level in levels], [x.frames() for x in levels]

    def in_turn(key: Array | None) -> tuple[Values, list[State]]:
        values: Values = {}
        after: list[State] = []
        for level, state, own in zip(levels, states, frames, strict=True):
            first = jax.tree.map(lambda x: x[0], own)
            borders = first.borders._replace(valid=jnp.ones_like(first.borders.valid))
            state, made = level.step(state, first._replace(borders=borders), values, key)
            values, after = values | made, [*after, state]
        return values, after

    key = run.context.key
    if key is not None and _reads_its_argument(in_turn, key):
        return False  # a layer would draw other random numbers a frame at a time
    examples, kinds = lax.stop_gradient(in_turn(key))
    maker = {name: number for number, level in enumerate(levels) for name in level.names}
    # The later levels overwrite the earlier, so each queue is as long as its last reader needs.
    queues = {
        end: [examples[end]] * (number - maker[end.layer])
        for number, level in enumerate(levels)
        for end in level.handed
    }

    def step(carry: Any, now: list[_Frames]) -> tuple[Any, Values]:
        (states, queues), after = carry, []
        values: Values = {}
        for number, (level, old, frame) in enumerate(zip(levels, states, now, strict=True)):
            handed = {end: queues[end][number - maker[end.layer] - 1] for end in level.handed}
            new, made = level.step(old, frame, handed, key)
            after.append(select(frame.idle, old, _cast(new, old)))
            values |= made
        return (after, {end: [values[end], *queue[:-1]] for end, queue in queues.items()}), values

    lag = len(levels) - 1
    starts = [lag - number if wave.reverse else number for number in range(len(levels))]
    skewed = [_padded(own, start, lag - start) for own, start in zip(frames, starts, strict=True)]
    (states, _), values = scan(
        step,
        (_cast(states, kinds), queues),
        skewed,
        reverse=wave.reverse,
        tuning=run.context.tuning,
    )
    run.values |= {end: y[starts[maker[end.layer]] :][:steps] for end, y in values.items()}
    for state in states:
        run.after.layers.update(state.layers)
        run.after.lines.update({} if wave.reverse else state.lines)
    return True


class _Level:
    def __init__(self, run: Run, stages: Sequence[Single | Cycle], inside: set[str]) -> None:
        self._run, self._stages, wiring = run, stages, run.wiring
        self.names = [name for stage in stages for name in names_in(stage)]
        self._axis = wiring.axes[self.names[0]]
        feeds = {End(n, port): f for n in self.names for port, f in enumerate(wiring.feeds[n])}
        self._inner = [feed for feed in feeds.values() if feed.source.layer in inside]
        self.handed = [feed.source for feed in self._inner if feed.source.layer not in self.names]
        self._outer = {
            end: run.input(end)
            for end, feed in feeds.items()
            if feed.source.layer not in inside and wiring.axis(feed.source) is not None
        }

    def first_state(self) -> State:
        run, widths = self._run, self._run.wiring.widths
        layers = {name: run.state_of(name) for name in self.names}
        lines = {
            str(feed): run.before.lines.get(
                str(feed), run.initial_line(feed, widths[feed.source] or 1)
            )
            for feed in self._inner
            if feed.delay
        }
        return State({name: state for name, state in layers.items() if state is not None}, lines)

    def frames(self) -> _Frames:
        run, wiring = self._run, self._run.wiring
        valid, start, end = run.borders[self._axis]
        ports = {
            port: fill_padding(valid, x)
            for port, x in self._outer.items()
            if not isinstance(x, Whole)
        }
        scales = {}
        for name in (stage.name for stage in self._stages if isinstance(stage, Single)):
            if type(layer := wiring.layers[name]) is Dropout and run.context.key is not None:
                ones = jnp.ones((*valid.shape, wiring.widths[End(name, 0)] or 1))
                scales[name] = layer.apply({}, [ones], run.context_of(name))
        idle = jnp.broadcast_to(~valid.any(axis=1, keepdims=True), valid.shape)
        return _Frames(
            ports, scales, Borders(valid | idle, start, end), idle, jnp.arange(len(idle))
        )

    def step(
        self, state: State, frame: _Frames, handed: Values, key: Array | None
    ) -> tuple[State, Values]:
        """The next state and the outputs. `key` is for the layers outside cycles."""
        ports, borders, values = jax.tree.map(
            lambda x: x[None], (frame.ports, frame.borders, handed)
        )
        run = self._run.for_frame(state, self._axis, borders, values, self._outer | ports)
        for stage in self._stages:
            if isinstance(stage, Cycle):
                run.context = self._run.context
                run.after.lines.update(run.cycle(stage, frame.time))
            elif stage.name in frame.dropout_scales:
                port = End(stage.name, 0)
                run.values[port] = run.input(port) * frame.dropout_scales[stage.name][None]
            else:
                run.context = dataclasses.replace(self._run.context, key=key)
                run.single(stage.name)
        made = {end: y[0] for end, y in run.values.items() if end.layer in self.names}
        return State(run.after.layers, run.after.lines), made


def _padded(frames: _Frames, ahead: int, behind: int) -> _Frames:
    """With idle steps at both ends."""

    def pad(x: Array, **how: Any) -> Array:
        return jnp.pad(x, [(ahead, behind)] + [(0, 0)] * (x.ndim - 1), **how)

    valid, idle = (pad(x, constant_values=True) for x in (frames.borders.valid, frames.idle))
    copies = jax.tree.map(lambda x: pad(x, mode="edge"), frames)
    return copies._replace(borders=copies.borders._replace(valid=valid), idle=idle)


def _cast(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), tree, like)


def _reads_its_argument(function: Any, argument: Array) -> bool:
    builder, given = Builder(), Value(jax.typeof(argument))
    results = builder.emit(function, given)
    return given in free_values(needed(builder.operations, results), results)
