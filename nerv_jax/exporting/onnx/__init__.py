"""Writes a traced model as ONNX."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import UsageError
from nerv_jax.exporting.onnx.cells import use_operators
from nerv_jax.exporting.onnx.fixed import FixedCall
from nerv_jax.exporting.onnx.graph import NoForm
from nerv_jax.exporting.onnx.usual import UsualCall
from nerv_jax.exporting.onnx.writer import Shortcut, model_bytes
from nerv_jax.exporting.signature import SCOPE, Signature
from nerv_jax.model import Model


def serialise(
    model: Model, streaming: bool, outputs: Sequence[str] | None, frames: int | None
) -> bytes:
    """The bytes of a checked ONNX file."""
    signature = (
        FixedCall(model, outputs, frames)
        if frames
        else Signature(model, outputs, streaming, Tuning(reference=True), use_operators)
    )

    def traced(function: Callable[..., Any]) -> Any:
        return jax.make_jaxpr(function)(*signature.arguments)

    closed, shortcut = traced(signature.call), None
    if streaming and not frames:
        usual = UsualCall(model, outputs)
        shortcut = Shortcut(traced(usual.fits), traced(usual.call))
    try:
        return model_bytes(closed, signature.input_names, signature.output_names, shortcut)
    except NoForm as missing:
        found = re.search(rf"{SCOPE}(\d+)", missing.scopes)
        who = f"Layer {signature.layers[int(found[1])]!r}" if found else "The network"
        raise UsageError(
            f"{who} uses the operation {missing}, which has no ONNX form. Write it with other "
            "operations, or export to a .jax file."
        ) from None
