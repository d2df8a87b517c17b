"""The command `export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import nerv_jax


def export(
    model: Annotated[Path, Argument(help="A model in any format, or a run folder.")],
    out: Annotated[Path, Argument(help="A file that ends in .onnx or .jax.")],
    streaming: Annotated[
        bool, Option("--streaming", help="Also take and give the state, to run in pieces.")
    ] = False,
    output: Annotated[
        list[str] | None,
        Option(metavar="PORT", help="Give this port in place of the predictions. May be repeated."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUT if it exists.")] = False,
) -> None:
    """Write a model as ONNX or as a jax.export program, with time and batch free."""
    loaded = nerv_jax.load_model(model)
    nerv_jax.export(out, loaded, streaming, output or None, overwrite=overwrite)
