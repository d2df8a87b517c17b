"""`export`: a model as a file that runs without this library."""

from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from nerv_jax.compiler.quantising import PRECISIONS
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import UsageError, check_choice, check_count, check_kind
from nerv_jax.exporting.signature import Signature
from nerv_jax.exporting.standalone import source, wasm
from nerv_jax.exporting.standalone.plan import plan
from nerv_jax.files.atomic import drafting
from nerv_jax.files.paths import PathLike, os_errors
from nerv_jax.late_names import optional
from nerv_jax.model import Model
from nerv_jax.native.emit.c.kernels import MACHINES

_COMPANIONS = {".c": ".h", ".wasm": ".mjs"}


def export(
    path: PathLike,
    model: Model,
    streaming: bool = False,
    outputs: Sequence[str] | None = None,
    *,
    frames: int | None = None,
    precision: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write `model` as ONNX (`.onnx`), a `jax.export` program (`.jax`), C (`.c`) or `.wasm`.

    The first two take `input1`, `input2`, ... as `[time, batch, dim]` or int32 ids `[time, batch]`,
    and `lengths` as int32 `[batch]`, for any time and batch. They give `output1`, `output2`, ...
    The others are a stream of one sequence, and come with a header (`.h`) or an ES module (`.mjs`).

    Args:
        streaming: one of the first two also takes the arrays of `Stream.state`, and gives the next.
        outputs: ports to give in place of the predictions.
        frames: a streaming ONNX file takes just so many in each call and row, and is faster for it.
            It has no `lengths`, and one array `state`.
        precision: for C and WebAssembly, as in `Model.stream`.
    """
    check_kind("model", model, Model, "a Model, such as load_model(path) gives")
    check_kind("streaming", streaming, bool | np.bool_ | int, "True or False")
    if frames is not None:
        check_count("frames", frames)
    precision = "float32" if precision is None else precision
    check_choice("precision", precision, PRECISIONS)
    with os_errors(path, "write"), drafting() as drafts, jax.enable_x64(False):
        targets, name = [drafts.add(path, overwrite=overwrite)], Path(path)
        suffix = name.suffix.lower()
        if suffix not in (".onnx", ".jax", *_COMPANIONS):
            raise UsageError(
                f"Cannot tell the format of {path}. End its name in .onnx, .jax, .c or .wasm."
            )
        try:
            if frames and not (streaming and suffix == ".onnx"):
                raise UsageError("Only a streaming .onnx file takes frames.")
            if suffix in _COMPANIONS:
                companion = name.with_suffix(_COMPANIONS[suffix])
                targets.append(drafts.add(companion, overwrite=overwrite))
                contents = (_as_c if suffix == ".c" else _as_wasm)(name, model, outputs, precision)
            elif precision != "float32":
                raise UsageError(f"Only .c and .wasm files take the precision {precision}.")
            elif suffix == ".onnx":
                contents = [_as_onnx(model, streaming, outputs, frames and int(frames))]
            else:
                contents = [_as_jax(model, streaming, outputs)]
        except UsageError as error:
            raise UsageError(f"Cannot export to {path}. {error}") from error.__cause__
        for target, content in zip(targets, contents, strict=True):
            target.write_bytes(content)


def _as_c(path: Path, model: Model, outputs: Sequence[str] | None, precision: str) -> list[bytes]:
    name, own = source.identifier(path.stem), plan(model, outputs, precision, MACHINES)
    return [source.source(own, name).encode(), source.header(own, name).encode()]


def _as_wasm(
    path: Path, model: Model, outputs: Sequence[str] | None, precision: str
) -> list[bytes]:
    optional("ziglang", "wasm", "WebAssembly")
    own = plan(model, outputs, precision, wasm.SIMD)
    return [wasm.binary(own), wasm.module(own, path.name).encode()]


def _as_jax(model: Model, streaming: bool, outputs: Sequence[str] | None) -> bytes:
    signature = Signature(model, outputs, streaming, Tuning())
    exporter = jax.export.export(jax.jit(signature.call), platforms=("cpu", "cuda", "tpu"))
    return bytes(exporter(*signature.arguments).serialize())


def _as_onnx(
    model: Model, streaming: bool, outputs: Sequence[str] | None, frames: int | None
) -> bytes:
    optional("onnx", "onnx", "ONNX")
    from nerv_jax.exporting.onnx import serialise

    return serialise(model, streaming, outputs, frames)
