"""An ONNX file as data: parsed, held to limits, and joined with the weights that lie beside it."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nerv_jax import late_names
from nerv_jax.errors import FormatError, MissingFileError
from nerv_jax.files.paths import PathLike, existing, os_errors
from nerv_jax.formats import registry
from nerv_jax.formats.headers import checked_shape, damaged, read_exactly, reading, size_of

if TYPE_CHECKING:
    import onnx

MAX_BYTES = 2**31 - 1  # of a file with its external weights: the most that a protobuf holds
MAX_NODES = 100_000
MAX_NESTING = 16  # of the subgraphs of If, Loop and Scan

# A version, and then the name of the producer or else a later field.
_SIGN = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
_NARROW = re.compile(r"(?:U?INT|FLOAT)([246])(?:E\dM\d)?")  # types that share their bytes


def recognise(path: Path, head: bytes) -> bool:
    """Whether a file begins as ONNX files do."""
    return bool(_SIGN.match(head))


def read_onnx(path: PathLike) -> "onnx.ModelProto":
    """The model in a file. Each of its tensors holds its own values, as many as its shape says."""
    found = _located(path)
    onnx = late_names.optional("onnx", "onnx", f"Reading {found}")
    from google.protobuf.message import DecodeError

    with os_errors(found, "read"), reading(found, DecodeError):
        left = _spend(found, MAX_BYTES, found.stat().st_size)
        model = onnx.ModelProto.FromString(found.read_bytes())
        if not model.HasField("graph") or not model.opset_import:
            raise damaged(found, "it has no graph, or names no set of operators")
        for tensor in _checked_tensors(found, model):
            with reading(found, place=f"the tensor {tensor.name!r:.100}"):
                if tensor.data_location == tensor.EXTERNAL:
                    left = _load_external(found, tensor, left)
                _check_values(tensor)
    return model


def subgraphs(node: "onnx.NodeProto") -> Iterator[tuple[str, "onnx.GraphProto"]]:
    """The graphs in the attributes of `node`, each with the attribute's name."""
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield attribute.name, graph


def _located(path: PathLike) -> Path:
    found = existing(path)
    with os_errors(found, "read"):
        if recognise(found, registry.head_of(found)):
            return found
    found, format = registry.identify(found)
    if format != "onnx":
        raise FormatError(f"{found} is no ONNX file: its format is {format!r}. Try load_model.")
    return found


def _checked_tensors(path: Path, model: "onnx.ModelProto") -> list["onnx.TensorProto"]:
    """Those of all graphs and functions, whose nodes are within the limits."""
    pending: list[tuple[Any, int]] = [(body, 0) for body in (model.graph, *model.functions)]
    attributes = [own for function in model.functions for own in function.attribute_proto]
    tensors, sparse, nodes = list[Any](), list[Any](), 0
    while pending:
        body, depth = pending.pop()
        if (nodes := nodes + len(body.node)) > MAX_NODES or depth > MAX_NESTING:
            raise FormatError(
                f"{path} has more than {MAX_NODES} nodes, or subgraphs more than {MAX_NESTING} "
                "deep, which are the limits. Export it with its loops kept as loops, or in parts."
            )
        tensors += getattr(body, "initializer", ())
        sparse += getattr(body, "sparse_initializer", ())
        for node in body.node:
            _check_text(node.name, node.op_type, node.domain, *node.input, *node.output)
            attributes += node.attribute
            for _, graph in subgraphs(node):
                _check_text(*(own.name for own in (*graph.input, *graph.output)))
                pending.append((graph, depth + 1))
    for own in attributes:
        _check_text(own.name)
        tensors += [own.t] if own.HasField("t") else own.tensors
        sparse += [own.sparse_tensor] if own.HasField("sparse_tensor") else own.sparse_tensors
    for own in sparse:
        _spend(path, MAX_BYTES, math.prod(checked_shape(own.dims)))
        tensors += [own.values, own.indices]
    _check_text(*(own.name for own in (*tensors, *model.graph.input, *model.graph.output)))
    return tensors


def _check_text(*names: str | bytes) -> None:
    for name in names:
        if isinstance(name, bytes):  # as protobuf gives what it cannot decode
            raise ValueError(f"the name {name!r:.100} is not UTF-8")


def _spend(path: Path, left: int, count: int) -> int:
    if count > left:
        raise FormatError(
            f"{path} holds more than 2 GiB with its weights, which is the limit. Load the "
            "checkpoint that it was exported from."
        )
    return left - count


def _load_external(path: Path, tensor: "onnx.TensorProto", left: int) -> int:
    """What is left of the limit. `onnx` would do this, but its older versions follow any link."""
    given = {entry.key: entry.value for entry in tensor.external_data}
    _check_text(location := given.get("location", ""))
    try:
        source = (path.parent / location).resolve()
    except RuntimeError:
        raise ValueError(f"{location!r:.100} is a link to itself") from None
    # In a download cache the model and its weights are both links into one folder.
    is_beside = source.is_relative_to(path.parent.resolve()) or (
        source.parent == path.resolve().parent and (path.parent / location).is_symlink()
    )
    if Path(location).is_absolute() or ".." in Path(location).parts or not is_beside:
        raise FormatError(
            f"{path} keeps {tensor.name!r:.100} in {location!r:.200}, which leads out of its "
            "folder, and no such file is read. Save the model with its weights beside it."
        )
    if not source.is_file():
        raise MissingFileError(
            f"{path} keeps its weights in {location!r:.200}, and its folder has no such file. "
            "Copy that file beside it."
        )
    length = _byte_count(tensor)
    left = _spend(path, left, length)
    if int(given.get("length", length)) != length:
        raise ValueError(f"it has {given['length']:.30} bytes and needs {length}")
    with os_errors(source, "read"), source.open("rb") as file:
        if not 0 <= (offset := int(given.get("offset", 0))) <= size_of(file):
            raise ValueError(f"it starts outside {location}")
        file.seek(offset)
        tensor.raw_data = read_exactly(file, length, f"its part of {location}")
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
    return left


def _bits(tensor: "onnx.TensorProto") -> int:
    """Of one element."""
    from onnx import helper

    if tensor.data_type not in helper.get_all_tensor_dtypes():
        raise ValueError(f"this version of the package onnx knows no type {tensor.data_type}")
    narrow = _NARROW.fullmatch(tensor.DataType.Name(tensor.data_type))
    return (
        int(narrow[1]) if narrow else 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    )


def _byte_count(tensor: "onnx.TensorProto") -> int:
    return -(-math.prod(checked_shape(tensor.dims)) * _bits(tensor) // 8)


def _check_values(tensor: "onnx.TensorProto") -> None:
    from onnx import helper

    needed, unit = _byte_count(tensor), "bytes"
    if tensor.HasField("raw_data"):
        held = len(tensor.raw_data)
    else:
        held = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
        if _bits(tensor) not in (2, 4):
            is_complex = tensor.data_type in (tensor.COMPLEX64, tensor.COMPLEX128)
            needed, unit = math.prod(tensor.dims) * (1 + is_complex), "values"
    if held != needed:
        raise ValueError(f"it has {held} {unit}, and its shape {list(tensor.dims)} needs {needed}")
