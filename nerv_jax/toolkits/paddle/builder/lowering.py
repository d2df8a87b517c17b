"""Paddle's layers and groups as the layers and connections of one network.

A group's layers join the network around it, with a delayed connection for each memory, and the
schedule finds the cycle. Only what works on a whole sequence within one step becomes a network of
its own, inside a `PaddleInnerSequence`.
"""

from collections.abc import Collection, Hashable
from typing import Any

from nerv_jax import layers
from nerv_jax.errors import ConfigError, NervError, listing
from nerv_jax.graph.connections import INPUT, OUTPUT
from nerv_jax.graph.network import Network
from nerv_jax.graph.wiring import TIME
from nerv_jax.toolkits.paddle.builder.layer_types import Chain
from nerv_jax.toolkits.paddle.builder.levels import Levels
from nerv_jax.toolkits.paddle.builder.survey import POOLS, ROOT, SEQUENCE_COSTS, SILENT, Survey
from nerv_jax.toolkits.paddle.layers.frames import (
    PaddleActivation,
    PaddleColumns,
    PaddleLine,
    PaddleSparse,
)
from nerv_jax.toolkits.paddle.layers.groups import PaddleConstant, PaddleInnerSequence, PaddleRepeat
from nerv_jax.toolkits.paddle.layers.sequences import PaddleSpans

# A source port, its delay and its initial value.
Link = tuple[str, int, str | None]


class _LayerError(ConfigError):
    """A refusal that already names its layer."""


class Lowering:
    """A network in the making, whose per-sequence values are the rows of `scope`.

    Attributes:
        inputs: the Paddle layer behind each input port; None for the lengths of windows, and for
            what a beam search feeds back.
        logits: for a softmax layer, the port before its activation.
    """

    def __init__(
        self,
        survey: Survey,
        levels: Levels,
        sparse: Collection[str],
        scope: str = ROOT,
        target: str = "",
    ) -> None:
        self.survey, self.levels, self._sparse = survey, levels, sparse
        self._scope, self._target = scope, target
        self.layers: dict[str, layers.Layer] = {}
        self.feeds: dict[str, list[Link]] = {}
        self.inputs: list[str | None] = []
        self.logits: dict[str, str] = {}
        self._axes: dict[str, str | None] = {}
        self._axis_names: dict[Hashable, str] = {}
        self._sources: dict[str, str] = {}
        self._lengths: dict[Hashable, str] = {}
        self._open_memories: list[str] = []
        self._fed: dict[str, str] = {}

    def add(self, name: str, layer: layers.Layer, *sources: str) -> str:
        """Add a layer that `sources` feed, and give its name."""
        while name in self.layers or name in self.survey.layers:
            name += "'"
        layer = self._keeping_zeros(name, layer)
        self.layers[name], self.feeds[name] = layer, [(source, 0, None) for source in sources]
        return name

    def add_input(self, name: str) -> str:
        """Make the Paddle layer `name` the next input port."""
        axis = None if self.levels.is_row(name) else self.axis(self.levels.of(name), name)
        self._sources[name] = self._next_input(name, axis)
        return self._sources[name]

    def add_fed_input(self, group: str) -> None:
        """Make the ids that a generating group reads back the next input port."""
        axis = self.axis(self.levels.of(("steps", group)), group)
        self._fed[group] = self._next_input(None, axis)

    def axis(self, level: Hashable, name: str) -> str:
        """The time axis of `level`: "time" for the first, and else the first `name` offered."""
        taken = self._axis_names.values()
        return self._axis_names.setdefault(
            level, f"{name}'" if name in taken else name if taken else TIME
        )

    def source(self, name: str) -> str:
        """The port with the output of the Paddle layer `name`, which is added if need be."""
        if name not in self._sources:
            try:
                self._sources[name] = self._lowered(name)
            except _LayerError:
                raise
            except NervError as error:
                raise _LayerError(f"Cannot build the layer {name!r}: {error}") from None
        return self._sources[name]

    def spans(self, name: str, frames: str, stride: int = 0, short_first: bool = False) -> str:
        """A port with the spans of the windows or subsequences of `name`, found at `frames`."""
        if self._scope != ROOT:
            raise ConfigError("inside a group, windows and subsequences are not supported.")
        key = (self.levels.of(name), stride)
        if key not in self._lengths:
            label = f"{name}/{'windows' if stride else 'subsequences'}"
            axis = self.axis(self.levels.of_windows(name, stride), label)
            self._lengths[key] = self._next_input(None, axis)
        spans = PaddleSpans(stride, short_first and stride > 0)
        return self.add(f"{name}/spans", spans, self._lengths[key], frames)

    def network(self, outputs: list[str], first: dict[str, layers.Layer] | None = None) -> Network:
        """The network with the ports `outputs`, and the layers `first` before all others."""
        read = {
            port for links in self.feeds.values() for link in links for port in (link[0], link[2])
        }
        for port in self._axes:
            if port not in read and port not in outputs:  # Paddle lets an input go unread
                self.add("unread", layers.Identity(), port)
        feeds: dict[str, list[Link]] = {OUTPUT: [(port, 0, None) for port in outputs]}
        connections = [
            (source, f"{name}[{number}]", delay, initial)
            for name, links in (self.feeds | feeds).items()
            for number, (source, delay, initial) in enumerate(links, start=1)
        ]
        return Network((first or {}) | self.layers, connections, self._axes)

    def close_cycles(self) -> None:
        """Connect each memory, now that the layer that it remembers can be added."""
        while self._open_memories:
            name = self._open_memories.pop()
            _, delay, initial = self.feeds[name][0]
            self.feeds[name][0] = (
                self.source(self.survey.memories[name].layer_name),
                delay,
                initial,
            )

    def _keeping_zeros(self, name: str, layer: layers.Layer) -> layers.Layer:
        ids = {slot: id for slot, id in layer.param_ids(name).items() if id in self._sparse}
        if not ids or isinstance(layer, PaddleInnerSequence):  # whose own layers keep them
            return layer
        if isinstance(layer, layers.SequenceLayer | layers.Loss) or layer.pools:
            raise ConfigError(
                f"it cannot train the sparse parameter {listing(ids.values())}. Set is_static."
            )
        return PaddleSparse(layer, list(ids))

    def _next_input(self, name: str | None, axis: str | None) -> str:
        self.inputs.append(name)
        port = f"{INPUT}[{len(self.inputs)}]"
        self._axes[port] = axis
        return port

    def _lowered(self, name: str) -> str:
        survey, kind = self.survey, self.survey.types[name]
        scope, is_row = survey.scopes[name], self.levels.is_row(name)
        if scope == self._scope != ROOT:
            is_given = name != self._target if is_row else kind in ("agent", "scatter_agent")
            if is_given:
                return self.add_input(name)
        elif scope != self._scope and kind in (*POOLS, *SEQUENCE_COSTS):
            return self._named(name, self._inner_sequence(name))
        if kind == "gather_agent":
            inner = survey.links[name]
            port = self.source(inner) if self.levels.is_row(inner) else self._inner_sequence(inner)
            if inner in self.logits:
                self.logits[name] = self.logits[inner]
            return self._named(name, port)
        if name in survey.memories:
            return self._memory(name)
        if kind in ("agent", "scatter_agent"):
            (outer,) = survey.sources(name)
            if not self.levels.is_row(outer):
                return self.source(outer)
            repeat = PaddleRepeat(survey.width(name))
            return self._named(
                name, self.add(f"{name}/repeat", repeat, self.source(outer), self._steps(scope))
            )
        if kind in ("data", "recurrent_layer_group", *SILENT):
            raise ConfigError(f"a {kind} layer cannot be read here.")
        return self._named(name, Chain(self, name).output())

    def _named(self, name: str, port: str) -> str:
        """Give the last layer of a chain Paddle's own name, so that `outputs=[name]` finds it."""
        read = any(link[0] == port for links in self.feeds.values() for link in links)
        if port in self.layers and port.startswith(f"{name}/") and not read:
            self.layers[name], self.feeds[name] = self.layers.pop(port), self.feeds.pop(port)
        else:
            self.layers[name], self.feeds[name] = layers.Identity(), [(port, 0, None)]
        return name

    def _steps(self, group: str) -> str:
        """A port with one frame for each step of `group`."""
        if group in self._fed:
            return self._fed[group]
        for link in self.survey.groups[group].in_links:
            if not self.levels.is_row(link.link_name):
                return self.spans(link.layer_name, self.source(link.layer_name))
            if not self.levels.is_row(link.layer_name):
                return self.source(link.layer_name)
        raise ConfigError(f"the group {group!r} has no input that is a sequence.")

    def _memory(self, name: str) -> str:
        memory, group = self.survey.memories[name], self.survey.scopes[name]
        width, steps, initial = self.survey.width(name), self._steps(group), None
        if memory.layer_name == self.survey.choices.get(group):
            return steps
        if memory.boot_layer_name:
            initial = self.source(memory.boot_layer_name)
        elif memory.has("boot_with_const_id"):
            initial = self._constant(f"{name}/id", group, width, memory.boot_with_const_id)
        elif memory.boot_bias_parameter_name:
            bias = layers.Bias(width, ids={"bias": memory.boot_bias_parameter_name})
            initial = self._constant(f"{name}/zeros", group, width, 0.0)
            initial = self.add(f"{name}/bias", bias, initial)
            initial = self.add(
                f"{name}/boot", PaddleActivation(memory.boot_bias_active_type), initial
            )
        delay = -1 if self.survey.groups[group].reversed else 1
        self.layers[name] = PaddleRepeat(width)
        self.feeds[name] = [("", delay, initial), (steps, 0, None)]
        self._open_memories.append(name)
        return name

    def _constant(self, name: str, group: str, width: int, value: float) -> str:
        """A row of `value` for each sequence of `group`."""
        if group not in self._fed:
            return self.add(name, PaddleConstant(width, value), self._steps(group))
        # A search has no steps before it starts, so a static input tells the sequences.
        boots = (memory.boot_layer_name for memory in self.survey.groups[group].memories)
        if (outer := next(filter(None, boots), None)) is None:
            raise ConfigError("a beam search needs a StaticInput or a boot_layer.")
        if not self.levels.is_row(outer):
            return self.add(name, PaddleConstant(width, value), self.source(outer))
        columns = PaddleColumns(self.survey.width(outer), [(0, 1)] * width)
        return self.add(
            name, PaddleLine(0, value), self.add(f"{name}/like", columns, self.source(outer))
        )

    def _inner_sequence(self, target: str) -> str:
        """The layer `target` of a group, with all the sequence layers that it needs in a step."""
        survey, levels = self.survey, self.levels
        inner = Lowering(survey, levels, self._sparse, survey.scopes[target], target)
        output = inner.source(target)
        inner.close_cycles()
        names: list[Any] = inner.inputs
        ports = [self.source(n if levels.is_row(n) else survey.sources(n)[0]) for n in names]
        nested = {
            inner.axis(levels.of(name), name): (survey.links[name], port)
            for name, port in zip(names, ports, strict=True)
            if survey.types[name] == "scatter_agent" and not levels.is_row(name)
        }
        ports += [self.spans(outer, port) for outer, port in nested.values()]
        joins = not levels.is_row(target)
        if joins:
            axis = inner.axis(levels.of(target), target)
            if axis not in nested:
                raise ConfigError("a group can output a sequence a step only for a nested input.")
            ports.append(nested[axis][1])
        widths = [survey.width(name) for name in names]
        layer = PaddleInnerSequence(
            inner.network([output]), widths, survey.width(target), list(nested), joins
        )
        return self.add(f"{target}/steps", layer, *ports)
