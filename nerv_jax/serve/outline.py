"""The part of a network that is served, as one flat graph that can be rewritten."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from nerv_jax.errors import UsageError
from nerv_jax.graph.block_array import SequenceBlockArray
from nerv_jax.graph.connections import INPUT, OUTPUT, End, Feed
from nerv_jax.graph.nested import Nested
from nerv_jax.graph.network import Network
from nerv_jax.graph.outputs import prediction_ports
from nerv_jax.graph.planned import Planned
from nerv_jax.graph.residual import SequenceResidual
from nerv_jax.graph.schedule import Cycle
from nerv_jax.graph.wiring import Axis
from nerv_jax.layers.activations import Identity
from nerv_jax.layers.base import Layer
from nerv_jax.layers.combiners import Concat, Split
from nerv_jax.layers.losses import Loss, Penalty


class Input(NamedTuple):
    """An input that is read. `port` counts from 0 in the original network; ids have no `width`."""

    port: int
    axis: Axis
    width: int | None
    id_range: tuple[int, int] | None

    @property
    def name(self) -> str:
        return f"input{self.port + 1}"

    @property
    def frame(self) -> tuple[int, ...]:
        return () if self.width is None else (self.width,)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.int32 if self.width is None else jnp.result_type(float))


class Outline:
    """The layers that `outputs` need, with nested networks and block arrays opened up.

    An inner layer is called `outer/inner`, and reads the original network's parameter ids.
    Inputs are renumbered without gaps. By default the outputs are the predictions.
    """

    def __init__(self, network: Network, outputs: Sequence[str] | None) -> None:
        wiring = network.wiring
        makers = [wiring.layers.get(feed.source.layer) for feed in wiring.feeds[OUTPUT]]
        if outputs is None and any(isinstance(layer, Loss | Penalty) for layer in makers):
            outputs = prediction_ports(network)
        plan = network.plan(outputs)
        if not plan.outputs:
            raise UsageError("There is no output to serve. Name at least one port in outputs=.")
        self.inputs = [_described(network, plan.layers, end) for end in plan.inputs]
        self.param_layers = plan.layers
        self.axes = [given.axis for given in self.inputs]
        self.layers: dict[str, Layer] = {name: wiring.layers[name] for name in plan.layers}
        self.feeds = {name: list(wiring.feeds[name]) for name in plan.layers}
        self.feeds[OUTPUT] = list(plan.outputs)
        self._redirect({end: End(INPUT, k) for k, end in enumerate(plan.inputs)})
        # A cycle steps a layer with its own state as a whole, so such a layer stays closed.
        closed = cycle_members(network)
        while name := next(
            (n for n, layer in self.layers.items() if _opens(layer) and n not in closed), None
        ):
            closed |= self._open(name)

    def add(self, name: str, layer: Layer, feeds: Sequence[Feed]) -> str:
        """Add a layer under `name`, or a similar name if that is taken, and give the name."""
        names = itertools.chain([name], (f"{name}#{number}" for number in itertools.count(2)))
        name = next(free for free in names if free not in self.layers)
        self.layers[name], self.feeds[name] = layer, list(feeds)
        return name

    def network(self) -> Network:
        """The graph as it now stands."""
        connections = [
            (str(feed.source), str(End(name, port)), feed.delay, feed.initial and str(feed.initial))
            for name, feeds in self.feeds.items()
            for port, feed in enumerate(feeds)
        ]
        axes = {str(End(INPUT, port)): axis for port, axis in enumerate(self.axes)}
        return Network(self.layers, connections, axes)

    def _open(self, name: str) -> set[str]:
        """Put a layer's inner layers in its place. Gives those that lie in a cycle."""
        outer = self.layers[name]
        inner = outer.network if isinstance(outer, Nested) else _as_network(outer)
        ids, wiring = outer.param_ids(name), inner.wiring
        names = {
            own: self.add(
                f"{name}/{own}",
                with_ids(wiring.layers[own], {s: ids[i] for s, i in wiring.param_ids[own].items()}),
                [],
            )
            for own in inner.plan(None).layers
        }
        given = [self._undelayed(f"{name}/input", feed) for feed in self.feeds[name]]

        def moved(end: End) -> End:
            return given[end.port] if end.layer == INPUT else End(names[end.layer], end.port)

        def outside(feed: Feed) -> Feed:
            return Feed(moved(feed.source), feed.delay, feed.initial and moved(feed.initial))

        for own, new in names.items():
            self.feeds[new] = list(map(outside, wiring.feeds[own]))
        results = [self._undelayed(f"{name}/output", outside(f)) for f in wiring.feeds[OUTPUT]]
        del self.layers[name], self.feeds[name]
        self._redirect({End(name, port): end for port, end in enumerate(results)})
        return {names[own] for own in cycle_members(inner) if own in names}

    def _undelayed(self, name: str, feed: Feed) -> End:
        """Two delays in a row are not their sum at a border, so a layer stands between them."""
        return End(self.add(name, Identity(), [feed]), 0) if feed.delay else feed.source

    def _redirect(self, others: Mapping[End, End]) -> None:
        def moved(end: End) -> End:
            return others.get(end, end)

        for feeds in self.feeds.values():
            feeds[:] = [
                Feed(moved(f.source), f.delay, f.initial and moved(f.initial)) for f in feeds
            ]


def cycle_members(network: Planned) -> set[str]:
    """The layers that lie in a cycle."""
    layers = network.wiring.layers.items()
    ports = [str(End(name, 0)) for name, layer in layers if layer.output_ports()]
    stages = network.plan(ports).stages
    return {name for stage in stages if isinstance(stage, Cycle) for name in stage.names}


def with_ids(layer: Layer, ids: Mapping[str, str]) -> Layer:
    """The layer, reading these parameters. A copy skips its checks, which may run it."""
    layer = copy.copy(layer)
    object.__setattr__(layer, "ids", tuple(sorted(ids.items())))
    return layer


def _opens(layer: Layer) -> bool:
    return type(layer) in (Nested, SequenceBlockArray, SequenceResidual)


def _as_network(array: Layer) -> Network:
    assert isinstance(array, SequenceBlockArray)
    layers = {"split": Split(array.widths), "join": Concat(array.output_widths)}
    connections = [(INPUT, "split"), ("join", OUTPUT)]
    for number, name in enumerate(array.names, start=1):
        connections += [(f"split[{number}]", name), (name, f"join[{number}]")]
    return Network(layers | dict(zip(array.names, array.blocks, strict=True)), connections)


def _described(network: Network, layers: Sequence[str], end: End) -> Input:
    wiring = network.wiring
    readers = [reader for reader, _ in wiring.readers[end] if reader.layer in layers]
    ranges = [
        (port.least_id, width)
        for port, width in ((wiring.port(r), wiring.port_width(r)) for r in readers)
        if width and (port.kind == "ids" or (port.kind == "target" and width > 1))
    ]
    widths = [wiring.widths[end], *map(wiring.port_width, readers)]
    if ranges and wiring.widths[end] in (None, 1):
        least, classes = zip(*ranges, strict=True)
        return Input(end.port, wiring.axis(end), None, (max(least), min(classes)))
    if not (width := next(filter(None, widths), None)):
        raise UsageError(
            f"The width of {end} is open, and a served model needs to know it. Give its first "
            "layer a width, such as dim_in=."
        )
    return Input(end.port, wiring.axis(end), width, None)
