"""Writes a traced model as ONNX."""

import re
from collections.abc import Sequence

import jax
from onnx import checker, helper

from nerv_jax import __version__
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import UsageError
from nerv_jax.graph.model import Model
from nerv_jax.serve.onnx import arithmetic, control, indexing, layout
from nerv_jax.serve.onnx.cells import use_operators
from nerv_jax.serve.onnx.graph import Graph, NoForm, Tensor
from nerv_jax.serve.signature import SCOPE, Signature

_OPSET, _IR_VERSION = 18, 8
_RULES = arithmetic.RULES | layout.RULES | indexing.RULES | control.RULES


def serialise(model: Model, streaming: bool, outputs: Sequence[str] | None) -> bytes:
    """The bytes of a checked ONNX file."""
    signature = Signature(model, outputs, streaming, Tuning(reference=True), use_operators)
    closed = jax.make_jaxpr(signature.call)(*signature.arguments)
    inputs = [Tensor.of(*pair) for pair in zip(signature.input_names, closed.in_avals, strict=True)]
    graph = Graph(_RULES, inputs)
    try:
        results = graph.convert(closed, inputs)
    except NoForm as missing:
        found = re.search(rf"{SCOPE}(\d+)", missing.scopes)
        who = f"Layer {signature.layers[int(found[1])]!r}" if found else "The network"
        raise UsageError(
            f"{who} uses the operation {missing}, which has no ONNX form. Write it with other "
            "operations, or export to a .jax file."
        ) from None
    if graph.constant_bytes >= checker.MAXIMUM_PROTOBUF - (1 << 24):
        raise UsageError("The weights pass the 2 GiB that an ONNX file holds. Export to .jax.")
    proto = helper.make_model(
        graph.finish(results, signature.output_names),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="nerv-jax",
        producer_version=__version__,
    )
    data = proto.SerializeToString()
    checker.check_model(data, full_check=True)
    return bytes(data)
