"""The order of work: whole-chunk layers, fused losses, and one scan for each cycle."""

import graphlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nerv_jax.errors import WiringError, listing
from nerv_jax.graph.components import component_numbers
from nerv_jax.graph.connections import INPUT, End, Feed
from nerv_jax.graph.wiring import Wiring
from nerv_jax.layers.linear import Affine
from nerv_jax.layers.losses import SoftmaxCrossEntropy


class Single(NamedTuple):
    """A layer that runs once for the whole chunk."""

    name: str


class FusedLoss(NamedTuple):
    """An affine layer whose logits only a softmax loss reads."""

    affine: str
    loss: str


class Cycle(NamedTuple):
    """Layers that feed each other through delays, in their order within one step."""

    names: tuple[str, ...]
    reverse: bool


class Wavefront(NamedTuple):
    """Stacked recurrences in one scan. Each level is a step behind the level before it."""

    levels: tuple[tuple[Single | Cycle, ...], ...]
    reverse: bool

    @property
    def name(self) -> str:
        """That of its first layer."""
        return names_in(self)[0]


Stage = Single | FusedLoss | Cycle | Wavefront


def names_in(stage: Stage) -> tuple[str, ...]:
    """The layers of a stage, in their order."""
    if isinstance(stage, Wavefront):
        return tuple(name for level in stage.levels for part in level for name in names_in(part))
    return stage.names if isinstance(stage, Cycle) else tuple(stage)


class Schedule(NamedTuple):
    """What must run for some outputs, and the inputs and layers that this touches."""

    stages: tuple[Stage, ...]
    outputs: tuple[Feed, ...]
    inputs: tuple[End, ...]
    layers: tuple[str, ...]


def components(wiring: Wiring) -> list[Single | Cycle]:
    """All strongly connected components, checked, each after those that feed it."""
    reads = {name: layers_of(wiring.feeds[name]) for name in wiring.layers}
    labels = component_numbers(reads)
    members: dict[int, list[str]] = {}
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for name, sources in reads.items():
        members.setdefault(labels[name], []).append(name)
        sorter.add(labels[name], *sorted({labels[source] for source in sources} - {labels[name]}))
    return [
        _cycle(wiring, group) if len(group) > 1 or group[0] in reads[group[0]] else Single(group[0])
        for group in (members[label] for label in sorter.static_order())
    ]


def plan(
    wiring: Wiring, order: Sequence[Single | Cycle], outputs: Sequence[Feed], fuse: bool
) -> Schedule:
    """The part of `order` that `outputs` need."""
    feeds = list(outputs)
    needed = set(layers_of(feeds))
    stages: list[Stage] = []
    layers: list[str] = []
    for stage in reversed(order):
        names = names_in(stage)
        if needed.intersection(names):
            stages.insert(0, stage)
            layers[:0] = names
            own = [feed for name in names for feed in wiring.feeds[name]]
            feeds += own
            needed.update(layers_of(own))
    read = [end for feed in feeds for end in (feed.source, feed.initial) if end]
    for single in [s for s in stages if fuse and isinstance(s, Single)]:
        if affine := _fusable(wiring, single.name, stages, read):
            stages[stages.index(single)] = FusedLoss(affine, single.name)
            stages.remove(Single(affine))
    inputs = tuple(end for end in wiring.inputs if end in read)
    return Schedule(tuple(stages), tuple(outputs), inputs, tuple(layers))


def describe(wiring: Wiring, schedule: Schedule) -> list[str]:
    """A line for each stage."""

    def label(name: str) -> str:
        return f"{name} ({type(wiring.layers[name]).__name__})"

    def line(stage: Stage) -> str:
        if isinstance(stage, FusedLoss):
            return f"fused loss: {label(stage.affine)}, {label(stage.loss)}"
        if isinstance(stage, Cycle):
            way = "backward" if stage.reverse else "forward"
            return f"{way} scan: " + ", ".join(map(label, stage.names))
        if isinstance(stage, Wavefront):
            levels = ([name for part in level for name in names_in(part)] for level in stage.levels)
            return "wavefront: " + " | ".join(", ".join(map(label, names)) for names in levels)
        layer = wiring.layers[stage.name]
        kind = "own recurrence" if layer.reads_past or layer.reads_future else "whole chunk"
        return f"{kind}: {label(stage.name)}"

    return [f"{number}. {line(stage)}" for number, stage in enumerate(schedule.stages, start=1)]


def layers_of(feeds: Iterable[Feed]) -> list[str]:
    ends = (end for feed in feeds for end in (feed.source, feed.initial))
    return [end.layer for end in ends if end and end.layer != INPUT]


def _cycle(wiring: Wiring, group: list[str]) -> Cycle:
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    past = [f"layer {name!r}" for name in group if wiring.layers[name].reads_past]
    future = [f"layer {name!r}" for name in group if wiring.layers[name].reads_future]
    for name in group:
        sorter.add(name)
        for port, feed in enumerate(wiring.feeds[name]):
            end, inside = End(name, port), feed.source.layer in group
            if (inside and wiring.port(end).kind == "whole") or (
                feed.initial and feed.initial.layer in group
            ):
                raise WiringError(
                    f"{end} needs a whole sequence from the cycle {listing(group)}, which it is "
                    "part of. Feed it from outside the cycle."
                )
            if inside and feed.delay:
                (past if feed.delay > 0 else future).append(f"{feed.source} -> {end}")
                if wiring.widths[feed.source] is None:
                    raise WiringError(f"The width of {feed.source} is unknown. Give it as dim=.")
            elif inside:
                sorter.add(name, feed.source.layer)
    try:
        names = tuple(sorter.static_order())
    except graphlib.CycleError as error:
        path = error.args[1]
        port = [feed.source.layer for feed in wiring.feeds[path[1]]].index(path[0])
        raise WiringError(
            f"The cycle {' -> '.join(path)} has no delay. Delay one of its connections, such as "
            f"('{wiring.feeds[path[1]][port].source}', '{End(path[1], port)}', 1)."
        ) from None
    if past and future:
        raise WiringError(
            f"The cycle {listing(group)} mixes past and future: {past[0]} reads the past and "
            f"{future[0]} the future. Give all its delays one sign."
        )
    return Cycle(names, reverse=bool(future))


def _fusable(wiring: Wiring, name: str, stages: list[Stage], read: list[End]) -> str | None:
    if type(wiring.layers[name]) is not SoftmaxCrossEntropy:
        return None
    logits = wiring.feeds[name][0]
    source = logits.source.layer
    fusable = (
        Single(source) in stages
        and type(wiring.layers[source]) is Affine
        and len(wiring.feeds[source]) == 1
        and not logits.delay
        and read.count(logits.source) == 1
        and wiring.axes[source] == wiring.axes[name]
    )
    return source if fusable else None
