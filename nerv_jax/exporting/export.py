"""`export`: a model as a file that runs without this library."""

from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import UsageError, check_kind
from nerv_jax.exporting.signature import Signature
from nerv_jax.files.atomic import atomic_target
from nerv_jax.files.paths import PathLike
from nerv_jax.late_names import optional
from nerv_jax.model import Model


def export(
    path: PathLike,
    model: Model,
    streaming: bool = False,
    outputs: Sequence[str] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write `model` as ONNX (`.onnx`) or as a serialised `jax.export` program (`.jax`).

    The file takes `input1`, `input2`, ... as `[time, batch, dim]` or int32 ids `[time, batch]`,
    and `lengths` as int32 `[batch]`, for any time and batch. It gives `output1`, `output2`, ...

    Args:
        streaming: the file also takes the arrays of `Stream.state`, and gives the next ones.
        outputs: ports to give in place of the predictions.
    """
    check_kind("model", model, Model, "a Model, such as load_model(path) gives")
    check_kind("streaming", streaming, bool | np.bool_ | int, "True or False")
    with atomic_target(path, overwrite=overwrite) as draft, jax.enable_x64(False):
        suffix = Path(path).suffix.lower()
        if suffix not in (".onnx", ".jax"):
            raise UsageError(f"Cannot tell the format of {path}. End its name in .onnx or .jax.")
        serialise = _as_onnx if suffix == ".onnx" else _as_jax
        try:
            draft.write_bytes(serialise(model, streaming, outputs))
        except UsageError as error:
            raise UsageError(f"Cannot export to {path}. {error}") from error.__cause__


def _as_jax(model: Model, streaming: bool, outputs: Sequence[str] | None) -> bytes:
    signature = Signature(model, outputs, streaming, Tuning())
    exporter = jax.export.export(jax.jit(signature.call), platforms=("cpu", "cuda", "tpu"))
    return bytes(exporter(*signature.arguments).serialize())


def _as_onnx(model: Model, streaming: bool, outputs: Sequence[str] | None) -> bytes:
    optional("onnx", "onnx", "ONNX")
    from nerv_jax.exporting.onnx import serialise

    return serialise(model, streaming, outputs)
