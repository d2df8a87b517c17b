"""What follows from the connections: each port's width and time axis, and the parameters."""

from collections.abc import Iterator, Mapping, Sequence

from nerv_jax.errors import WiringError
from nerv_jax.graph.connections import INPUT, OUTPUT, Connection, End, Feed, resolve, resolve_feeds
from nerv_jax.graph.widths import Widths
from nerv_jax.layers.base import Layer, Param, Port, SequenceLayer

TIME = "time"

# The name of a time axis, or None for one value a sequence.
Axis = str | None


class Wiring:
    """A checked graph.

    Attributes:
        feeds: for each layer and `<output>`, what arrives at each input port.
        readers: for each source port, the input ports that it feeds, and how.
        widths: of each source port, where it can be known.
        axes: of each layer and each `<input>[k]`.
    """

    def __init__(
        self,
        layers: Mapping[str, Layer],
        connections: Sequence[Connection],
        input_axes: Mapping[str, Axis],
    ) -> None:
        self.layers = layers
        self.feeds = resolve_feeds(layers, connections)
        self.readers: dict[End, list[tuple[End, Feed]]] = {}
        for end, feed in self.edges():
            self.readers.setdefault(feed.source, []).append((end, feed))
            if feed.initial:
                self.readers.setdefault(feed.initial, [])
        self.inputs = self._numbered_inputs()
        widths = Widths(layers, self.edges())
        counts = {name: len(layer.output_ports()) for name, layer in layers.items()}
        sources = [End(name, port) for name, count in counts.items() for port in range(count)]
        self.widths = {end: widths.given(end) for end in self.inputs + sources}
        self._taken_widths = {end: widths.taken(end) for end, _ in self.edges()}
        self.axes = self._infer_axes(input_axes)
        self._check_axes()
        self.param_ids = {name: layer.param_ids(name) for name, layer in layers.items()}
        self.params = self._shared_params()

    def edges(self) -> Iterator[tuple[End, Feed]]:
        """Every input port with its feed."""
        for name, feeds in self.feeds.items():
            yield from ((End(name, port), feed) for port, feed in enumerate(feeds))

    def port(self, end: End) -> Port:
        """The description of an input port."""
        if end.layer == OUTPUT:
            return Port(str(end))
        return self.layers[end.layer].input_ports()[end.port]

    def axis(self, source: End) -> Axis:
        """The time axis of a source port."""
        return self.axes[str(source) if source.layer == INPUT else source.layer]

    def port_width(self, end: End) -> int | None:
        """The width that an input port wants, or its number of classes."""
        return self._taken_widths[end]

    def _numbered_inputs(self) -> list[End]:
        used = {end for end in self.readers if end.layer == INPUT}
        inputs = [End(INPUT, port) for port in range(max(len(used), 1))]
        for end in inputs:
            if end not in used:
                raise WiringError(
                    f"Port {end} is not connected. Number inputs from 1, without gaps."
                )
        return inputs

    def _infer_axes(self, input_axes: Mapping[str, Axis]) -> dict[str, Axis]:
        declared = {str(resolve(name, {}, "output")): axis for name, axis in input_axes.items()}
        for name in declared.keys() - map(str, self.inputs):
            raise WiringError(f"axes= names {name}, which no connection uses.")
        # An undeclared target is per frame or per sequence as the prediction beside it is.
        followers = {
            str(end): self.readers[end][0][0].layer
            for end in self.inputs
            if str(end) not in declared
            and {self.port(reader).kind for reader, _ in self.readers[end]} == {"target"}
        }
        self.axes = dict.fromkeys([*self.layers, *followers])
        for end in self.inputs:
            if str(end) not in followers:
                self.axes[str(end)] = declared.get(str(end), self._usual_axis(end))
        pending = True
        while pending:
            pending = False
            for end, feed in self.edges():
                if end.layer == OUTPUT or self.port(end).kind == "whole":
                    continue
                if self.axes[end.layer] is None and (axis := self.axis(feed.source)):
                    self.axes[end.layer], pending = axis, True
        return self.axes | {name: self.axes[leader] for name, leader in followers.items()}

    def _usual_axis(self, source: End) -> Axis:
        wishes = {self.port(reader).axis or TIME for reader, _ in self.readers[source]}
        return TIME if len(wishes) > 1 else next(iter(wishes), None)

    def _check_axes(self) -> None:
        for end, feed in self.edges():
            axis, whole = self.axis(feed.source), self.port(end).kind == "whole"
            if axis is None and (whole or feed.delay):
                need = "is delayed" if feed.delay else "takes frames"
                raise WiringError(f"{end} {need}, but {feed.source} has one value a sequence.")
            if feed.initial and self.axis(feed.initial) is not None:
                raise WiringError(
                    f"The initial value of {end} must be per sequence, but {feed.initial} is per "
                    "frame. Pool it first."
                )
            if axis and not whole and end.layer != OUTPUT and axis != self.axes[end.layer]:
                raise WiringError(
                    f"{end} is fed on the time axis {axis!r}, and another port of that layer on "
                    f"{self.axes[end.layer]!r}. Pool or attend over one of them."
                )
        for name, layer in self.layers.items():
            if isinstance(layer, SequenceLayer) and self.axes[name] is None:
                raise WiringError(f"Layer {name!r} runs over time, but all its inputs are pooled.")

    def _shared_params(self) -> dict[str, Param]:
        params: dict[str, Param] = {}
        owners: dict[str, str] = {}
        for name, layer in self.layers.items():
            for slot, spec in layer.scaled_specs().items():
                id = self.param_ids[name][slot]
                first, owner = params.setdefault(id, spec), owners.setdefault(id, name)
                if not same_shape(first.shape, spec.shape):
                    raise WiringError(
                        f"Layers {owner!r} and {name!r} share {id!r}, but need shapes "
                        f"{first.shape} and {spec.shape}. Make the sizes equal."
                    )
        return params


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    """Equal but for axes of size one: formats differ on whether a bias is `[n]` or `[1, n]`."""
    return [n for n in first if n != 1] == [n for n in second if n != 1]
