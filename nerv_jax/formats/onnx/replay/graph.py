"""A graph without its weights: what a saved model keeps of an ONNX file."""

import base64
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Node:
    """An empty name stands for an input or an output that is left out."""

    operator: str
    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]

    @property
    def graphs(self) -> list["Graph"]:
        return [own for own in self.attributes.values() if isinstance(own, Graph)]

    @property
    def reads(self) -> list[str]:
        """Its inputs, and what its graphs take from around them."""
        return [*filter(None, self.inputs), *(name for own in self.graphs for name in own.free)]


@dataclass(frozen=True, eq=False)
class Graph:
    """`constants` and `weights` give some names an array, or the id of a parameter."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    nodes: Sequence[Node]
    constants: Mapping[str, np.ndarray]
    weights: Mapping[str, str]

    @functools.cached_property
    def makers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @functools.cached_property
    def reads(self) -> set[str]:
        return {*self.outputs, *(name for node in self.nodes for name in node.reads)}

    @functools.cached_property
    def free(self) -> list[str]:
        """The names that it takes from the graphs around it."""
        return sorted(self.reads.difference(self.inputs, self.makers, self.constants, self.weights))

    def walk(self) -> Iterator["Graph"]:
        """This graph, and those inside it at any depth."""
        yield self
        for node in self.nodes:
            for own in node.graphs:
                yield from own.walk()

    def giving(self, outputs: Iterable[str]) -> "Graph":
        """With only what `outputs` need, in an order in which it can run."""
        outputs = list(outputs)
        needed = set(self._in_order(map(self.makers.get, outputs)))
        nodes = list(self._in_order(node for node in self.nodes if node in needed))
        reads = {*outputs, *(name for node in nodes for name in node.reads)}
        constants = {name: x for name, x in self.constants.items() if name in reads}
        weights = {name: id for name, id in self.weights.items() if name in reads}
        return Graph(self.inputs, outputs, nodes, constants, weights)

    def _in_order(self, roots: Iterable[Node | None]) -> Iterator[Node]:
        seen, pending = set(), [(node, False) for node in roots][::-1]
        while pending:
            node, is_ready = pending.pop()
            if node and is_ready:
                yield node
            elif node and node not in seen:
                seen.add(node)
                pending += [(node, True), *((self.makers.get(x), False) for x in node.reads[::-1])]

    def holding(self, arrays: Mapping[str, np.ndarray]) -> "Graph":
        """With the weights of these ids as constants, at any depth."""

        def changed(node: Node) -> Node:
            own = {k: x.holding(arrays) for k, x in node.attributes.items() if isinstance(x, Graph)}
            return dataclasses.replace(node, attributes={**node.attributes, **own})

        held = {name: arrays[id] for name, id in self.weights.items() if id in arrays}
        weights = {name: id for name, id in self.weights.items() if name not in held}
        nodes = list(map(changed, self.nodes))
        return Graph(self.inputs, self.outputs, nodes, {**self.constants, **held}, weights)


def as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        data = base64.b64encode(value.tobytes()).decode()
        return {"array": [value.dtype.str, value.shape, data]}
    fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return {"graph": fields} if isinstance(value, Graph) else fields


def graph_from(data: Mapping[str, Any]) -> Graph:
    inputs, outputs, nodes, constants, weights = data["graph"]
    nodes = [Node(operator, name, *ends, _values(own)) for operator, name, *ends, own in nodes]  # type: ignore[call-arg]
    return Graph(inputs, outputs, nodes, _values(constants), weights)


def _values(data: Mapping[str, Any]) -> dict[str, Any]:
    def value(own: Any) -> Any:
        if not isinstance(own, dict):
            return own
        if "graph" in own:
            return graph_from(own)
        dtype, shape, text = own["array"]
        return np.frombuffer(base64.b64decode(text), dtype).reshape(shape)

    return {name: value(own) for name, own in data.items()}
