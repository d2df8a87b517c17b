"""The weights of an ONNX file by id, wherever in its graphs they lie."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nerv_jax.formats.arrays import Arrays, Entry
from nerv_jax.formats.headers import reading, unique_ids, warn_skipped
from nerv_jax.formats.onnx.reading import read_onnx, subgraphs
from nerv_jax.params.dtypes import NUMBERS, is_float

if TYPE_CHECKING:
    import onnx

Place = tuple[str, str]  # the scope of a graph, and the name of a value in it


def inner_scope(scope: str, number: int, node: "onnx.NodeProto", attribute: str) -> str:
    """The scope of a graph in the node that has this `number`. The main graph's is empty."""
    return f"{scope}{node.op_type}_{number}/{attribute}/"


def stored_weights(model: "onnx.ModelProto") -> dict[Place, Any]:
    """The initializers, and the tensors of `Constant` nodes that are no shapes or mere numbers."""
    bodies = [("", model.graph), *((f"{own.name}/", own) for own in model.functions)]
    return {place: tensor for scope, body in bodies for place, tensor in _stored(scope, body)}


def weight_ids(weights: dict[Place, Any]) -> dict[Place, str]:
    """A weight's id is its name, after its scope if another graph has that name too."""
    uses = Counter(name for _, name in weights)
    return {(scope, name): scope * (uses[name] > 1) + name for scope, name in weights}


def dtype_of(tensor: Any) -> np.dtype | None:
    """None for what is no plain array: text, sparse tensors, and types of under 8 bits."""
    from onnx import TensorProto, helper

    if not isinstance(tensor, TensorProto):
        return None
    return NUMBERS.get(helper.tensor_dtype_to_np_dtype(tensor.data_type).name)


def _stored(scope: str, body: Any) -> Iterator[tuple[Place, Any]]:
    from onnx import helper

    for tensor in getattr(body, "initializer", ()):
        yield (scope, tensor.name), tensor
    for sparse in getattr(body, "sparse_initializer", ()):
        yield (scope, sparse.values.name), sparse
    for number, node in enumerate(body.node):
        for attribute, graph in subgraphs(node):
            yield from _stored(inner_scope(scope, number, node, attribute), graph)
        for own in node.attribute if node.op_type == "Constant" and node.output else ():
            if own.floats:
                tensor = helper.make_tensor("", own.t.FLOAT, [len(own.floats)], own.floats)
                yield (scope, node.output[0]), tensor
            elif own.HasField("sparse_tensor"):
                yield (scope, node.output[0]), own.sparse_tensor
            elif own.HasField("t") and _is_weight(own.t):
                yield (scope, node.output[0]), own.t


def _is_weight(tensor: "onnx.TensorProto") -> bool:
    dtype = dtype_of(tensor)
    is_quantity = dtype is None or is_float(dtype) or dtype.name in ("int8", "uint8")
    return len(tensor.dims) >= (1 if is_quantity else 2)


@contextmanager
def open_arrays(path: Path) -> Iterator[Arrays]:
    weights = stored_weights(read_onnx(path))
    tensors = unique_ids(path, zip(weight_ids(weights).values(), weights.values(), strict=True))
    entries = {
        id: Entry(tuple(tensor.dims), dtype)
        for id, tensor in tensors.items()
        if (dtype := dtype_of(tensor)) is not None
    }
    unread = [id for id in tensors if id not in entries]
    warn_skipped(path, unread, "text, sparse, or of a type that is not read here")

    def read(id: str) -> np.ndarray:
        from onnx import numpy_helper

        with reading(path, place=f"the tensor {id!r}"):
            return numpy_helper.to_array(tensors[id])

    yield Arrays.one_by_one(entries, read, unread)
