"""Runs a graph node by node. What follows from shapes and constants is worked out on the way."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.formats.onnx.replay.graph import Graph, Node
from nerv_jax.formats.onnx.replay.table import (
    OPERATORS,
    Counted,
    Unknown,
    is_known,
    narrowed,
    refusals,
    within_limit,
)

MAX_STEPS = 200_000  # nodes in one call, with those of each trip of a loop that is written out
MAX_FOLDED_BYTES = MAX_ALL_ELEMENTS = 2**30
MAX_NESTED_TRIPS = 10**7
_FAILURES = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, AssertionError)
_LEAST_FILLED = 16


class NodeError(Exception):
    """Says which node failed, and why."""


class PastLimit(NodeError):
    """No other way to run the node would help."""


class _Stored(NamedTuple):
    id: str


@dataclass
class Replay:
    """One call of a graph.

    Attributes:
        used: the ids of the weights that were read.
    """

    opset: int
    weights: Mapping[str, Any]
    used: set[str] = field(default_factory=set)
    steps: int = 0
    folded_bytes: int = 0
    elements: int = 0
    trips: int = 1

    def __call__(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        with (
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            np.errstate(all="ignore"),
        ):
            results = Body(self, graph, ChainMap())(*inputs)
        if any(isinstance(y, Counted) for y in results):
            raise NodeError("the size of what NonZero gives would depend on the data")
        return results

    def looked_up(self, names: Iterable[str], values: Mapping[str, Any]) -> list[Any]:
        try:
            found = [values[name] if name else None for name in names]
            self.used.update(x.id for x in found if isinstance(x, _Stored))
            return [self.weights[x.id] if isinstance(x, _Stored) else x for x in found]
        except KeyError as error:
            raise NodeError(f"nothing makes {error.args[0]!r:.100} before it is read") from None

    @contextmanager
    def repeating(self, trips: int) -> Iterator[None]:
        outer, self.trips = self.trips, self.trips * trips
        try:
            if self.trips > MAX_NESTED_TRIPS:
                raise PastLimit(f"nested loops pass the limit of {MAX_NESTED_TRIPS:,} trips")
            yield
        finally:
            self.trips = outer

    def count(self, values: Sequence[Any]) -> None:
        self.steps += 1
        self.folded_bytes += sum(
            x.nbytes for x in values if isinstance(x, np.ndarray) and 0 not in x.strides
        )
        if self.steps > MAX_STEPS or self.folded_bytes > MAX_FOLDED_BYTES:
            raise PastLimit(
                f"one call runs more than {MAX_STEPS:,} nodes, or works out more than 1 GiB of "
                "constants, which are the limits"
            )
        self.elements += sum(x.size for x in values if isinstance(x, jax.Array))
        if self.elements > MAX_ALL_ELEMENTS:
            raise PastLimit(f"one call's values pass the limit of {MAX_ALL_ELEMENTS:,} elements")


@dataclass(frozen=True)
class Body:
    """A graph with the values around it, as a function. Rules get their graphs in this form."""

    replay: Replay
    graph: Graph
    around: ChainMap[str, Any]

    def __call__(self, *inputs: Any) -> list[Any]:
        graph, replay = self.graph, self.replay
        values = self.around.new_child(dict(graph.constants))
        values.update({name: _Stored(id) for name, id in graph.weights.items()})
        values.update(zip(graph.inputs, inputs, strict=True))
        replay.count(())
        for node in graph.nodes:
            values.update(self._outputs(node, values))
        return replay.looked_up(graph.outputs, values)

    def giving(self, outputs: Iterable[int]) -> "Body":
        return replace(self, graph=self.graph.giving(self.graph.outputs[n] for n in outputs))

    def _outputs(self, node: Node, values: ChainMap[str, Any]) -> dict[str, Any]:
        inputs = self.replay.looked_up(node.inputs, values)
        for reason in refusals(node):
            raise NodeError(f"{reason} is not taken")
        own = OPERATORS[node.operator]
        options = {
            name: Body(self.replay, x, values) if isinstance(x, Graph) else x
            for name, x in node.attributes.items()
        }
        more = {"opset": self.replay.opset, "results": len(node.outputs)}
        options |= {name: x for name, x in more.items() if name in own.parameters}
        try:
            if node.operator != "Shape" and any(isinstance(x, Counted) for x in inputs):
                raise Unknown("the size of what NonZero gives it would depend on the data")
            given = inputs if node.graphs or is_known(inputs) else list(map(_beside_jax, inputs))
            found = own.rule(*given, **options)
            results = list(map(_settled, found if isinstance(found, tuple) else [found]))
            self.replay.count(results)
            return {name: results[number] for number, name in enumerate(node.outputs) if name}
        except (*_FAILURES, NotImplementedError) as error:
            shapes = [list(x.shape) for x in inputs if hasattr(x, "shape")]
            cause = str(error).partition("\n")[0].rstrip(".")
            raise NodeError(
                f"the {node.operator} node {node.name or node.outputs[0]!r:.100} fails on inputs "
                f"of shapes {str(shapes)[1:-1]:.200}: {cause:.300}"
            ) from error


def _beside_jax(x: Any) -> Any:
    """A float that fills an array need not be kept as one."""
    if isinstance(x, list):
        return list(map(_beside_jax, x))
    is_large = isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.size > _LEAST_FILLED
    return jnp.full(x.shape, x.flat[0]) if is_large and not any(x.strides) else narrowed(x)


def _settled(x: Any) -> Any:
    """A sequence is a list, and an empty optional None."""
    if x is None or isinstance(x, list | Counted):
        return x
    x = np.asarray(x) if is_known(x) else x
    within_limit(x.shape)
    is_wide = x.dtype.itemsize == 8 and (x.dtype.kind == "f" or not is_known(x))
    return x.astype(f"{x.dtype.kind}4") if is_wide else x
