"""An ONNX file's graph as plain data, with its stored tensors and what its ends declare."""

import functools
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nerv_jax.errors import FormatError
from nerv_jax.files.paths import PathLike, local
from nerv_jax.formats.headers import reading
from nerv_jax.formats.onnx.checkpoint import inner_scope, stored_weights, weight_ids
from nerv_jax.formats.onnx.reading import MAX_NESTING, MAX_NODES, read_onnx, subgraphs
from nerv_jax.formats.onnx.replay.graph import Graph, Node
from nerv_jax.formats.onnx.replay.table import DTYPES

_OWN_DOMAINS = ("", "ai.onnx")
_MOST_ENDS = 1000
_OLDEST_OPSET = 7  # before it, operators broadcast by other rules
# These have no rule, as `onnx` defines them by operators that have.
DEFINED: tuple[str, ...] = (
    "Attention",
    "CausalConvWithState",
    "LinearAttention",
    "RotaryEmbedding",
)
DEFINED += ("GeGLU", "GroupedMatMul", "SwiGLU")


class Declared(NamedTuple):
    """An input or an output. A free size is its name, and a shape of any rank None."""

    dtype: np.dtype | None
    shape: tuple[int | str, ...] | None


class Source(NamedTuple):
    """The graph's `weights` are all its stored tensors, whose values are in `arrays` by id.

    Attributes:
        refused: the types of tensor that are not taken.
    """

    path: Path
    opset: int
    graph: Graph
    arrays: Mapping[str, np.ndarray]
    declared: Mapping[str, Declared]
    refused: list[str]


def read_source(path: PathLike) -> Source:
    return source_of(local(path), read_onnx(path))


def source_of(path: Path, model: Any) -> Source:
    opsets = [own.version for own in model.opset_import if own.domain in _OWN_DOMAINS]
    if opsets and max(opsets) < _OLDEST_OPSET:
        raise FormatError(
            f"{path} has opset {max(opsets)}, and the oldest that runs here is {_OLDEST_OPSET}. "
            "Convert it with onnx.version_converter."
        )
    from onnx import checker

    with reading(path, RuntimeError, checker.ValidationError, IndexError):
        model = _spelt_out(_without_functions(path, model))
        reader = _Reader(weight_ids(stored_weights(model)))
        graph = reader.graph(model.graph, "")
    if len(graph.inputs) + len(graph.outputs) > _MOST_ENDS:
        raise FormatError(
            f"{path} has more than {_MOST_ENDS} inputs and outputs, which is the limit. Export it "
            "with its state in fewer arrays."
        )
    declared = {own.name: _declared(own.type) for own in (*model.graph.output, *model.graph.input)}
    opset = max(opsets, default=_OLDEST_OPSET)
    return Source(path, opset, graph, reader.arrays, declared, reader.refused)


def _without_functions(path: Path, model: Any) -> Any:
    """A few functions that call each other may stand for any number of nodes, so count first."""
    from onnx import inliner

    functions = {(own.domain, own.name, own.overload): own for own in model.functions}

    @functools.cache
    def in_function(key: tuple[str, str, str], depth: int) -> Counter[str]:
        return in_body(functions[key], depth) + Counter(bytes=functions[key].ByteSize())

    def in_body(body: Any, depth: int) -> Counter[str]:
        total = Counter(nodes=len(body.node))
        for node in body.node if depth <= MAX_NESTING else ():
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                total += in_function(key, depth + 1)
            for _, graph in subgraphs(node):
                total += in_body(graph, depth + 1)
        if depth > MAX_NESTING or total["nodes"] > MAX_NODES or total["bytes"] > 2**30:
            raise FormatError(
                f"The functions of {path} stand for more than {MAX_NODES} nodes or 1 GiB, or lie "
                f"more than {MAX_NESTING} deep, which are the limits. Export it in parts."
            )
        return total

    if not functions:
        return model
    in_body(model.graph, 0)
    return inliner.inline_local_functions(model)


def _spelt_out(model: Any) -> Any:
    """If the types of its inputs cannot be told, an operator stays, and is refused."""
    from onnx import helper, inliner, shape_inference

    def bodies(body: Any) -> list[Any]:
        inner = (graph for node in body.node for _, graph in subgraphs(node))
        return [body, *(own for graph in inner for own in bodies(graph))]

    if not any(node.op_type in DEFINED for body in bodies(model.graph) for node in body.node):
        return model
    for body in bodies(model.graph):
        stored = ((own.name, own.data_type, own.dims) for own in body.initializer)
        body.ClearField("value_info")
        body.value_info.extend(helper.make_tensor_value_info(*own) for own in stored)
    try:
        typed, chosen = shape_inference.infer_shapes(model), [("", name) for name in DEFINED]
        return inliner.inline_selected_functions(typed, chosen, inline_schema_functions=True)
    except (RuntimeError, shape_inference.InferenceError):
        return model


class _Reader:
    def __init__(self, ids: Mapping[tuple[str, str], str]) -> None:
        self._ids = ids
        self.arrays: dict[str, np.ndarray] = {}
        self.refused: list[str] = []

    def graph(self, body: Any, scope: str) -> Graph:
        stored = {own.name: self._array(own) for own in body.initializer}
        stored |= {own.values.name: self._dense(own) for own in body.sparse_initializer}
        nodes = []
        for number, node in enumerate(body.node):
            graphs = dict(subgraphs(node))
            attributes = {
                own.name: self.graph(own.g, inner_scope(scope, number, node, own.name))
                if own.name in graphs
                else self._attribute(own)
                for own in node.attribute
            }
            name = node.op_type if node.domain in _OWN_DOMAINS else f"{node.domain}.{node.op_type}"
            if name == "Constant" and (value := _constant(attributes)) is not None:
                stored[node.output[0]] = value
            else:
                nodes.append(Node(name, node.name, _given(node.input), [*node.output], attributes))
        weights = {name: id for name in stored if (id := self._ids.get((scope, name)))}
        self.arrays |= {id: stored.pop(name) for name, id in weights.items()}
        # Old files list their weights among the inputs.
        inputs = [own.name for own in body.input if own.name not in weights]
        outputs = [own.name for own in body.output]
        return Graph(inputs, outputs, nodes, stored, weights).giving(outputs)

    def _attribute(self, attribute: Any) -> Any:
        from onnx import helper

        if attribute.HasField("t"):
            return self._array(attribute.t)
        if attribute.HasField("sparse_tensor"):
            return self._dense(attribute.sparse_tensor)
        return _plain(helper.get_attribute_value(attribute))

    def _array(self, tensor: Any) -> np.ndarray:
        from onnx import numpy_helper

        if tensor.data_type not in DTYPES:
            self.refused.append(f"tensors of the type {tensor.DataType.Name(tensor.data_type)}")
            return np.zeros(())
        with np.errstate(over="ignore"):
            return numpy_helper.to_array(tensor).astype(DTYPES[tensor.data_type], copy=False)

    def _dense(self, sparse: Any) -> np.ndarray:
        values, places = self._array(sparse.values), self._array(sparse.indices)
        dense = np.zeros(sparse.dims, values.dtype)
        if places.ndim == 1:
            dense.reshape(-1)[places] = values
        else:
            dense[tuple(places.T)] = values
        return dense


def _given(names: Any) -> list[str]:
    """Without the inputs at the end that are left out."""
    given = list(names)
    while given and not given[-1]:
        given.pop()
    return given


def _plain(value: Any) -> Any:
    """No rule reads a type or a list of tensors, so they leave only a mark."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, int | float) else None


def _constant(attributes: Mapping[str, Any]) -> np.ndarray | None:
    match list(attributes.items()):
        case [("value" | "sparse_value", np.ndarray() as value)]:
            return value
        case [("value_float" | "value_floats", value)]:
            return np.array(value, np.float32)
        case [("value_int" | "value_ints", value)]:
            return np.array(value, np.int64)
    return None


def _declared(kind: Any) -> Declared:
    tensor = kind.tensor_type
    sizes = (own.dim_value if own.dim_value > 0 else str(own.dim_param) for own in tensor.shape.dim)
    return Declared(
        DTYPES.get(tensor.elem_type), tuple(sizes) if tensor.HasField("shape") else None
    )
