"""A network that feeds its own output back, run one step at a time as a search needs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import UsageError
from nerv_jax.graph.connections import End, Feed
from nerv_jax.graph.cycle import Member, push, step_members
from nerv_jax.graph.network import Network
from nerv_jax.graph.run import slot_params
from nerv_jax.graph.schedule import Schedule
from nerv_jax.layers.base import Context, Params, Whole
from nerv_jax.ops.borders import SEQ_NORM, select

# What a decoder reads of the encoder, by port: a `Whole`, or `[1, batch, dim]` for one value a
# sequence; and its own inputs that are known for every step, `[time, batch, ...]`.
# So the batch is the second axis of every leaf.
Memory = dict[str, Any]


class Past(NamedTuple):
    """A decoder between two steps. Leaves are `[batch, ...]`.

    Attributes:
        layers: the layers' own states, by name.
        lines: `[batch, delay, dim]` by delayed feed, oldest first.
        values: by port, what the next half of a step reads of the half before.
        time: the number of the step, if there are known inputs to read.
    """

    layers: dict[str, Any]
    lines: dict[str, Array]
    values: dict[str, Array]
    time: Array | None = None


class Prompts(NamedTuple):
    """What is fed before a decoder chooses for itself: `values[time, batch, ...]`, and flags."""

    values: Any
    flags: Any


@dataclass(frozen=True)
class Stepwise:
    """The decoder of `network`: the layers that `scores` needs on the time axis of `fed`.

    The others are its encoder, and run once. A step is `step`, a choice, and `after`. Equal
    networks share their compiled searches, as a model does with its fine-tuned self.

    Attributes:
        fed: the network input that gets what was chosen. If `scores` reads it without a delay
            (`reads_present`), it gets the choice of the step before, and at first a prompt.
        scores: the port to choose from.
        shown: a port whose values the search can keep, such as the weights of attention.
        probabilities: the scores are probabilities, and not logits. They are not normalised.
    """

    network: Network
    fed: End
    scores: End
    shown: End | None = None
    probabilities: bool = False

    def __post_init__(self) -> None:
        wiring, axis = self.network.wiring, self.network.wiring.axis(self.fed)
        plan = self.network.plan([str(self.scores)])
        if axis is None or wiring.axis(self.scores) != axis or self.fed not in plan.inputs:
            raise UsageError(
                f"{self.scores} cannot be fed back: it must have a value for each frame of an "
                "input that it needs. A model that pools gives its answer at once, by predict."
            )
        for name in plan.layers:
            layer, ports = wiring.layers[name], wiring.layers[name].input_ports()
            pools_itself = layer.pools and all(port.kind != "whole" for port in ports)
            for port, feed in zip(ports, wiring.feeds[name], strict=True):
                if self._is_inner(feed.source):
                    is_bad = port.kind == "whole" or feed.delay < 0
                    is_bad |= layer.reads_future or pools_itself
                else:
                    is_bad = name in self._order and bool(feed.delay)
                if is_bad:
                    raise UsageError(
                        f"Layer {name!r} cannot be run step by step. A decoder's layers read the "
                        "present and past of their own time axis, and other axes undelayed. Put "
                        'a source on its own, as with axes={"<input>[1]": "source"}.'
                    )

    @property
    def reads_present(self) -> bool:
        """Whether the scores of a step depend on that step's own `fed`."""
        return self.scores == self.fed or self.scores.layer in self._on_present

    @cached_property
    def sources(self) -> list[End]:
        """The network's other inputs that the scores need."""
        return [end for end in self._plan.inputs if end != self.fed]

    @cached_property
    def known(self) -> list[End]:
        """The sources on the decoder's own axis, which have a frame for every step."""
        return list(filter(self._is_inner, self.sources))

    def encode(
        self, params: Params, inputs: Sequence[Any], flags: Any, prompts: Prompts | None, batch: int
    ) -> tuple[Memory, Past]:
        """Run the encoder on `inputs` by port, and the decoder on the prompts."""
        wiring = self.network.wiring
        outer = [feed.source for feed in self._feeds if not self._is_inner(feed.source)]
        ends = list(dict.fromkeys([*outer, *(f.initial for f in self._delayed if f.initial)]))
        known = {}
        if ends:
            values, _ = self.network.apply(params, inputs, None, flags, outputs=[*map(str, ends)])
            known = dict(zip(ends, values, strict=True))

        def remembered(end: End) -> Any:
            axis = wiring.axis(end)
            return Whole(known[end], flags[axis] & SEQ_NORM != 0) if axis else known[end][None]

        def line(feed: Feed) -> Array:
            width = wiring.widths[feed.source] or 1
            first = known[feed.initial].reshape(batch, 1, width) if feed.initial else 0
            return jnp.zeros((batch, feed.delay, width)) + first

        memory = {str(end): remembered(end) for end in outer}
        memory |= {str(end): jnp.asarray(inputs[end.port]) for end in self.known}
        past = Past(
            {
                name: wiring.layers[name].initial_state(slot_params(wiring, name, params), batch)
                for name in self._order
            },
            {str(feed): line(feed) for feed in self._delayed},
            {},
            jnp.zeros(batch, jnp.int32) if self.known else None,
        )
        if prompts is None:
            return memory, past
        if self.reads_present:
            past = past._replace(values={str(self.fed): prompts.values[0]})
            prompts = Prompts(prompts.values[1:], prompts.flags[1:])

        def forced(old: Past, frame: Prompts) -> tuple[Past, None]:
            new = self.after(params, memory, self.step(params, memory, old, batch)[2], frame.values)
            return select(frame.flags & SEQ_NORM != 0, new, old), None

        return memory, lax.scan(forced, past, prompts)[0] if len(prompts.flags) else past

    def step(
        self, params: Params, memory: Memory, past: Past, batch: int
    ) -> tuple[Array, Array | None, Past]:
        """The scores `[batch, classes]`, the shown port, and what `after` takes."""
        place = past.time, jnp.arange(batch)
        frames = {str(end): memory[str(end)].at[place].get(mode="clip") for end in self.known}
        past = past._replace(values=past.values | frames)
        now, past = self._run(self._early, params, memory, past, batch)
        late = [feed for name in self._late for feed in self.network.wiring.feeds[name]]
        wanted = {str(feed.source) for feed in (*late, *self._delayed)}
        scores, shown = now[str(self.scores)], now[str(self.shown)] if self.shown else None
        past = past._replace(values={port: now[port] for port in wanted & now.keys()})
        return jnp.log(scores) if self.probabilities else scores, shown, past

    def after(self, params: Params, memory: Memory, past: Past, chosen: Array) -> Past:
        """The past of the next step, once ids `[batch]` or frames `[batch, dim]` are chosen."""
        fed, batch = {str(self.fed): chosen}, len(chosen)
        past = past if self.reads_present else past._replace(values=past.values | fed)
        now, past = self._run(self._late, params, memory, past, batch)
        lines = {
            str(feed): push(
                past.lines[str(feed)], now[str(feed.source)].reshape(batch, -1).astype(float)
            )
            for feed in self._delayed
        }
        time = None if past.time is None else past.time + 1
        return Past(past.layers, lines, fed if self.reads_present else {}, time)

    def _run(
        self, names: Sequence[str], params: Params, memory: Memory, past: Past, batch: int
    ) -> tuple[dict[str, Array], Past]:
        wiring = self.network.wiring
        known = {port: x if isinstance(x, Whole) else x[0] for port, x in memory.items()}
        known |= past.values

        def member(name: str) -> Member:
            feeds = {port: f for port, f in enumerate(wiring.feeds[name]) if not f.delay}
            given = {n: known[str(f.source)] for n, f in feeds.items() if str(f.source) in known}
            # A chunk of one step gains nothing from the step compiler.
            context = Context(Tuning(reference=True))
            return Member(slot_params(wiring, name, params), context, {}, given)

        oldest = {feed: line[:, 0] for feed, line in past.lines.items()}
        members, valid = {name: member(name) for name in names}, jnp.ones(batch, bool)
        now, states = step_members(wiring, members, oldest, past.layers, valid)
        states = {n: _like(past.layers[n], state) for n, state in states.items()}
        values = past.values | {str(end): value for end, value in now.items()}
        return values, past._replace(layers=past.layers | states)

    def _is_inner(self, end: End) -> bool:
        return self.network.wiring.axis(end) == self.network.wiring.axis(self.fed)

    @cached_property
    def _plan(self) -> Schedule:
        ports = [str(end) for end in (self.scores, self.shown) if end]
        return self.network.plan(ports)

    @cached_property
    def _order(self) -> list[str]:
        return [name for name in self._plan.layers if self._is_inner(End(name, 0))]

    @cached_property
    def _feeds(self) -> list[Feed]:
        feeds = self.network.wiring.feeds
        return list(dict.fromkeys(feed for name in self._order for feed in feeds[name]))

    @cached_property
    def _delayed(self) -> list[Feed]:
        return [feed for feed in self._feeds if feed.delay]

    @cached_property
    def _on_present(self) -> list[str]:
        """The layers that read `fed` by some way without a delay."""
        found: list[str] = []
        for name in self._order:
            sources = [feed.source for feed in self.network.wiring.feeds[name] if not feed.delay]
            if any(source == self.fed or source.layer in found for source in sources):
                found.append(name)
        return found

    @cached_property
    def _late(self) -> list[str]:
        """The layers that must wait for the choice."""
        return [] if self.reads_present else self._on_present

    @cached_property
    def _early(self) -> list[str]:
        return [name for name in self._order if name not in self._late]


def _like(old: Any, new: Any) -> Any:
    return jax.tree.map(lambda a, b: b.astype(a.dtype), old, new)
