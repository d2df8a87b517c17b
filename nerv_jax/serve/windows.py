"""Delays and splices as gathers, for sequences whose real frames come first in each slot.

In a stream each port has a *lag*: it has given that many frames fewer than the stream has taken.
Each lag is a time axis, and a `Window` carries frames from one to the next. So a network that
looks ahead becomes one that only looks back, and no frame of any layer is computed twice.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import UsageError
from nerv_jax.graph.connections import INPUT, OUTPUT, End, Feed
from nerv_jax.graph.schedule import Cycle, Single
from nerv_jax.graph.wiring import Wiring
from nerv_jax.layers.base import Context, Outputs, Param, Params, Port, SequenceLayer
from nerv_jax.layers.splice import WindowLayer
from nerv_jax.serve.outline import Outline

_REPAIR = "Run whole sequences with model(x), or stream only the outputs that come before it."


@dataclass(frozen=True)
class Window(SequenceLayer):
    """The frames at `t + offsets`, joined by `layer`. Without one it is a delayed connection.

    Attributes:
        lags: of the source and of the output, in a stream. The port `clock` then holds the number
            of frames that the stream had taken before this piece. While a stream is drained, that
            counts on past the end, and a second number is the end.
    """

    dim: int
    offsets: tuple[int, ...]
    lags: tuple[int, int] | None
    layer: WindowLayer | None = None
    has_initial: bool = False
    finite: ClassVar[bool] = True

    @property
    def kept(self) -> int:
        """How many of the source's frames a later piece may need."""
        return self.lags[1] - self.lags[0] - min(0, *self.offsets) if self.lags else 0

    def input_ports(self) -> Sequence[Port]:
        initial = [Port("initial", self.dim)] * self.has_initial
        return [Port("source", self.dim, "whole"), Port("clock"), *initial]

    def output_ports(self) -> Sequence[Port]:
        return self.layer.output_ports() if self.layer else [Port("output", self.dim)]

    def param_specs(self) -> Mapping[str, Param]:
        return self.layer.param_specs() if self.layer else {}

    def initial_state(self, params: Params, batch: int) -> Any:
        return jnp.zeros((batch, self.kept, self.dim)) if self.kept else None

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        (line, valid), clock, *initial = inputs
        count = valid.sum(axis=0, dtype=jnp.int32)
        first = own_first = jnp.zeros_like(count)
        if self.lags:
            seen = clock[0, :, 0].astype(jnp.int32)
            first, own_first = (jnp.maximum(seen - lag, 0) for lag in self.lags)
            if clock.shape[-1] > 1:
                end = clock[0, :, 1].astype(jnp.int32)
                first, own_first = jnp.minimum(first, end), jnp.minimum(own_first, end)
        if self.kept:
            line = jnp.concatenate([state.swapaxes(0, 1), line])
            state = _take(line, count[None] + jnp.arange(self.kept)[:, None]).swapaxes(0, 1)
        now = own_first[None] + jnp.arange(valid.shape[0])[:, None]
        wanted = now[..., None] + np.array(self.offsets, np.int32)[None, None]
        inside = jnp.maximum(jnp.minimum(wanted, (first + count - 1)[None, :, None]), 0)
        frames, beyond = _take(line, inside + (self.kept - first)[None, :, None]), wanted - inside
        if self.layer:
            return self.layer.join(params, frames, beyond), state
        return jnp.where(beyond == 0, frames[:, :, 0], initial[0] if initial else 0), state


def _take(line: Array, steps: Array) -> Array:
    """`line[steps[t, b, ...], b]`."""

    def one_slot(frames: Array, own: Array) -> Array:
        return frames.at[own].get(mode="clip", wrap_negative_indices=False)

    return jax.vmap(one_slot, 1, 1)(line, steps)  # so the compiler sees that slots never meet


class Retiming:
    """Rewrites an outline so that, outside cycles, only `Window` layers read other frames.

    Attributes:
        clocks: for a stream, the lag of each input that was added after the outline's own.
        look_ahead: the lag of the outputs.
    """

    def __init__(self, outline: Outline, *, streaming: bool) -> None:
        self._outline, self._streaming = outline, streaming
        network = outline.network()
        self._wiring = network.wiring
        self._lags: dict[str, int] = {INPUT: 0}
        self._window = functools.cache(self._new_window)
        self.clocks: list[int] = []
        plan = network.plan(None, Tuning(reference=True))
        for stage in plan.stages:
            assert isinstance(stage, Single | Cycle)
            if streaming:
                _check_bounded(self._wiring, stage)
            names = stage.names if isinstance(stage, Cycle) else (stage.name,)
            self._align(names)
            layer = outline.layers[names[0]]
            if isinstance(stage, Single) and isinstance(layer, WindowLayer):
                self._replace(stage.name, layer)
        if streaming:
            _check_ports(self._wiring)
        self._align([OUTPUT])
        self.look_ahead = self._lags[OUTPUT]

    def _align(self, names: Sequence[str]) -> None:
        """Bring all frames that the layers read from outside to one lag, which is then theirs."""
        feeds = self._outline.feeds
        ends = [
            End(name, port)
            for name in names
            for port, feed in enumerate(feeds[name])
            if feed.source.layer not in names and self._wiring.axis(feed.source)
        ]
        outer = [feeds[name][port] for name, port in ends]
        lag = max((self._lag(f.source, -f.delay) for f in outer), default=0)
        self._lags |= dict.fromkeys(names, lag)
        for (name, port), feed in zip(ends, outer, strict=True):
            if feed.delay or self._lags[feed.source.layer] != lag:
                feeds[name][port] = self._window(feed, lag)

    def _new_window(self, feed: Feed, lag: int) -> Feed:
        source = feed.source
        is_ids = source.layer == INPUT and self._outline.inputs[source.port].width is None
        width = 1 if is_ids else self._wiring.widths[source]
        if width is None and not self._streaming:
            return feed
        if width is None:
            raise UsageError(f"A stream must know the width of {source}. Give it as dim=.")
        lags, feeds = self._ports(source, lag)
        window = Window(width, (-feed.delay,), lags, has_initial=feed.initial is not None)
        feeds += [Feed(feed.initial)] if feed.initial else []
        name = self._outline.add(f"{_plain(source)}.delay", window, feeds)
        self._lags[name] = lag
        return Feed(End(name, 0))

    def _replace(self, name: str, layer: WindowLayer) -> None:
        source = self._outline.feeds[name][0].source
        self._lags[name] = self._lag(source, max(layer.offsets))
        lags, self._outline.feeds[name] = self._ports(source, self._lags[name])
        width = layer.input_ports()[0].width or 0
        self._outline.layers[name] = Window(width, tuple(layer.offsets), lags, layer, ids=layer.ids)

    def _lag(self, source: End, ahead: int) -> int:
        return self._lags[source.layer] + max(ahead, 0) if self._streaming else 0

    def _ports(self, source: End, lag: int) -> tuple[tuple[int, int] | None, list[Feed]]:
        if not self._streaming:
            return None, [Feed(source), Feed(source)]
        if lag not in self.clocks:
            self.clocks.append(lag)
            self._outline.axes.append(lagging(next(filter(None, self._outline.axes)), lag))
        clock = End(INPUT, len(self._outline.inputs) + self.clocks.index(lag))
        return (self._lags[source.layer], lag), [Feed(source), Feed(clock)]


def lagging(axis: str, lag: int) -> str:
    """The name of the time axis that is `lag` frames behind."""
    return f"{axis} - {lag}" if lag else axis


def _plain(source: End) -> str:
    if source.layer == INPUT:
        return f"input{source.port + 1}"
    return f"{source.layer}.{source.port + 1}" if source.port else source.layer


def _check_bounded(wiring: Wiring, stage: Single | Cycle) -> None:
    for name in stage.names if isinstance(stage, Cycle) else (stage.name,):
        layer = wiring.layers[name]
        if isinstance(stage, Cycle) and stage.reverse:
            cause = "lies in a cycle that runs backward"
        elif layer.pools and not getattr(layer, "ignores_frames", False):
            cause = "reads all frames at once"
        elif layer.reads_future and not isinstance(layer, WindowLayer):
            cause = "reads the future without bound"
        else:
            continue
        raise UsageError(
            f"Layer {name!r} ({type(layer).__name__}) {cause}, so it needs the whole sequence and "
            f"cannot stream. {_REPAIR}"
        )


def _check_ports(wiring: Wiring) -> None:
    for feed in wiring.feeds[OUTPUT]:
        if wiring.axis(feed.source) is None:
            raise UsageError(
                f"{feed.source} has one value a sequence, and a stream gives frames. Leave it out "
                "of outputs=."
            )
    if len(axes := {axis for end in wiring.inputs if (axis := wiring.axis(end))}) > 1:
        raise UsageError(
            f"A stream has one time axis, but the outputs need {' and '.join(sorted(axes))}. Open "
            "a stream for each, with outputs=."
        )
