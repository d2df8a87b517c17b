"""An ONNX graph as a recurrent layer, and the form in which a saved model holds it."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.errors import FormatError, ParamError, check_version
from nerv_jax.formats.onnx.replay.graph import Graph, as_json, graph_from
from nerv_jax.formats.onnx.replay.running import NodeError, Replay
from nerv_jax.formats.onnx.replay.table import narrowed, within_limit
from nerv_jax.layers.base import Outputs, Param, Params, Port
from nerv_jax.layers.recurrent import Cell
from nerv_jax.layers.registry import register

VERSION = 1


class Input(NamedTuple):
    """One call's value of a port or of a state. With `classes` it is an id below that."""

    name: str
    shape: Sequence[int]
    dtype: str
    classes: int | None = None


class Weight(NamedTuple):
    id: str
    shape: Sequence[int]
    trains: bool


class Frame(NamedTuple):
    """One call of a graph, which takes the `inputs` and the `states`, and gives outputs of these
    `widths` and the next states."""

    opset: int
    graph: Graph
    inputs: Sequence[Input]
    states: Sequence[Input]
    widths: Sequence[int] = ()
    weights: Sequence[Weight] = ()

    def __call__(self, params: Params, states: Sequence[Any], frames: Sequence[Any]) -> Any:
        """The next states and the outputs, for one sequence."""
        given = [_as_taken(x, own) for x, own in zip(frames, self.inputs, strict=True)]
        results = Replay(self.opset, params)(self.graph, [*given, *states])
        results = [jnp.asarray(narrowed(y)) for y in results]
        outputs, following = results[: len(self.widths)], results[len(self.widths) :]
        return (
            [y.reshape(x.shape).astype(x.dtype) for x, y in zip(states, following, strict=True)],
            [y.ravel().astype(np.float32) for y in outputs],
        )

    def to_text(self) -> str:
        return json.dumps(self._asdict(), default=as_json, separators=(",", ":"))


def _as_taken(x: Any, own: Input) -> Any:
    is_rounded = x.dtype.kind == "f" and np.dtype(own.dtype).kind in "iu"
    return (jnp.rint(x) if is_rounded else x).astype(own.dtype).reshape(own.shape)


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> tuple[Frame, Callable[..., Any]]:
    """The frame, and its call for a batch, which is traced once for each batch size."""
    try:
        data = json.loads(text)
        frame = Frame(
            data["opset"],
            graph_from(data["graph"]),
            [Input(*own) for own in data["inputs"]],
            [Input(*own) for own in data["states"]],
            data["widths"],
            [Weight(*own) for own in data["weights"]],
        )
        for own in (*frame.inputs, *frame.states):
            within_limit(own.shape)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise FormatError(f"its graph is damaged ({error!s:.100}). Copy it again.") from None
    return frame, jax.jit(jax.vmap(jax.jit(frame.__call__), (None, 0, 0)))


@register("OnnxGraph")
@dataclass(frozen=True, repr=False)
class OnnxGraph(Cell):
    """What `onnx_model` makes. Its slots are the ids of the file's weights.

    Attributes:
        frame: a `Frame` as text.
        values: the file's weights, which take the place of random first values.
    """

    version: int
    frame: str
    values: Mapping[str, np.ndarray] | None = field(
        default=None, compare=False, metadata={"unsaved": True}
    )

    def __post_init__(self) -> None:
        check_version("Its ONNX graph", self.version, VERSION)
        super().__post_init__()

    @property
    def _frame(self) -> Frame:
        return _parsed(self.frame)[0]

    @property
    def reads_past(self) -> bool:
        return bool(self._frame.states) and not self.reverse

    def input_ports(self) -> Sequence[Port]:
        return [
            Port(own.name, own.classes, "ids")
            if own.classes
            else Port(own.name, math.prod(own.shape))
            for own in self._frame.inputs
        ]

    def output_ports(self) -> Sequence[Port]:
        return list(map(Port, self._frame.graph.outputs, self._frame.widths))

    def param_specs(self) -> Mapping[str, Param]:
        return {
            own.id: Param(tuple(own.shape), functools.partial(self._first, own.id), own.trains)
            for own in self._frame.weights
        }

    def _first(self, id: str, *_: Any) -> Any:
        if self.values is None:
            raise ParamError(
                f"{id!r} belongs to an ONNX graph, and cannot be drawn at random. Give the "
                "model's parameters to init(key, params=...); in a larger network each id has the "
                "name of its layer before it, as in 'vad.' + id."
            )
        return jnp.asarray(self.values[id])

    def initial_state(self, params: Params, batch: int) -> Any:
        return {own.name: jnp.zeros((batch, *own.shape), own.dtype) for own in self._frame.states}

    def step(self, params: Params, state: Any, *inputs: Any) -> tuple[Any, Outputs]:
        frame, call = _parsed(self.frame)
        names = [own.name for own in frame.states]
        try:
            following, outputs = call(dict(params), [state[name] for name in names], inputs)
        except NodeError as error:
            raise FormatError(f"A stored ONNX graph does not run: {error}.") from None
        return dict(zip(names, following, strict=True)), outputs

    def __repr__(self) -> str:
        frame = self._frame
        ends = {"inputs": frame.inputs, "state": frame.states}
        parts = (f"{side}={ {x.name: tuple(x.shape) for x in own} }" for side, own in ends.items())
        return f"OnnxGraph({', '.join(parts)}, outputs={[p.name for p in self.output_ports()]})"
