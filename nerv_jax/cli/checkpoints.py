"""The commands for files of weights: `inspect`, `diff`, `average`, `convert` and `export`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import nerv_jax
from nerv_jax.cli import graph_options
from nerv_jax.errors import UsageError
from nerv_jax.late_names import WRITABLE

_Select = Annotated[
    list[str] | None,
    typer.Option("--select", metavar="GLOB", help="Only these ids. May be repeated."),
]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the target if it exists.")]
_Format = Annotated[
    str | None,
    typer.Option(
        "--to",
        metavar="FORMAT",
        help=f"{', '.join(WRITABLE)}. By default the suffix decides; without one, Orbax.",
    ),
]


def inspect(
    file: Annotated[Path, typer.Argument(help="A checkpoint or model in any format.")],
    select: _Select = None,
    statistics: Annotated[
        bool, typer.Option("--stats/--no-stats", help="Without statistics no array is read.")
    ] = True,
    as_json: _Json = False,
) -> None:
    """List the parameters of a checkpoint, with their statistics."""
    _print(nerv_jax.inspect(file, select, statistics=statistics), as_json)


def diff(
    first: Annotated[Path, typer.Argument(help="A checkpoint or model in any format.")],
    second: Annotated[Path, typer.Argument(help="Another, in the same format or not.")],
    select: _Select = None,
    tolerance: Annotated[
        float, typer.Option(help="The absolute error allowed. Above 0, dtypes may differ too.")
    ] = 0.0,
    as_json: _Json = False,
) -> None:
    """Compare two checkpoints; exit with 1 if they differ."""
    result = nerv_jax.diff(first, second, select, tolerance=tolerance)
    _print(result, as_json)
    if not result.equal:
        raise typer.Exit(1)


def average(
    files: Annotated[list[Path], typer.Argument(help="Checkpoints of one model, oldest first.")],
    out: Annotated[Path, typer.Option(help="Where to write the mean.")],
    to: _Format = None,
    overwrite: _Overwrite = False,
) -> None:
    """Average the parameters of several checkpoints."""
    nerv_jax.average(files, out, to, overwrite=overwrite)


def convert(
    source: Annotated[Path, typer.Argument(help="A checkpoint or model in any format.")],
    target: Annotated[Path, typer.Argument(help="The file or folder to write.")],
    to: _Format = None,
    select: _Select = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Leave these ids out.")
    ] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Rename an id, or several: 'encoder_*=enc/*'."),
    ] = None,
    transpose: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Transpose these matrices.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Cast floating-point arrays, to bfloat16 for example.")
    ] = None,
    arrays_only: Annotated[
        bool, typer.Option("--arrays-only", help="Leave out the network and the metadata.")
    ] = False,
    state: graph_options.State = None,
    fixed: graph_options.Fixed = None,
    shapes: graph_options.Shapes = None,
    trainable: graph_options.Trainable = None,
    overwrite: _Overwrite = False,
) -> None:
    """Write a checkpoint or model in another format.

    Options that name ids may be repeated, and use the ids of the source.
    """
    if state or fixed or shapes or trainable:
        if select or exclude or rename or transpose or dtype or arrays_only:
            raise UsageError(
                "--state, --fixed, --shapes and --trainable make a whole model of an ONNX file. "
                "Convert it with those alone, and change its arrays in a second step."
            )
        model = graph_options.opened(source, state, fixed, shapes, trainable)
        nerv_jax.save_model(target, model, to, overwrite=overwrite)
        return
    nerv_jax.convert(
        source,
        target,
        to,
        select=select,
        exclude=exclude,
        rename=_renames(rename or []),
        transpose=transpose,
        dtype=dtype,
        arrays_only=arrays_only,
        overwrite=overwrite,
    )


def export(
    model: Annotated[Path, typer.Argument(help="A model in any format, or a run folder.")],
    out: Annotated[Path, typer.Argument(help="A file that ends in .onnx, .jax, .c or .wasm.")],
    streaming: Annotated[
        bool, typer.Option("--streaming", help="Also take and give the state, to run in pieces.")
    ] = False,
    frames: Annotated[
        int | None, typer.Option(help="For streaming ONNX: the frames of every call and row.")
    ] = None,
    output: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PORT", help="Give this port in place of the predictions. May be repeated."
        ),
    ] = None,
    precision: Annotated[
        str | None, typer.Option(help="For C and WebAssembly: float32, bfloat16 or int8.")
    ] = None,
    state: graph_options.State = None,
    fixed: graph_options.Fixed = None,
    shapes: graph_options.Shapes = None,
    overwrite: _Overwrite = False,
) -> None:
    """Write a model as ONNX, as a jax.export program, or as a stream in C or WebAssembly."""
    loaded = graph_options.opened(model, state, fixed, shapes)
    nerv_jax.export(
        out,
        loaded,
        streaming,
        output or None,
        frames=frames,
        precision=precision,
        overwrite=overwrite,
    )


def _renames(options: list[str]) -> dict[str, str]:
    renames: dict[str, str] = {}
    for option in options:
        old, equals, new = option.rpartition("=")
        if not (old and equals and new) or old in renames:
            raise UsageError(f"Cannot use --rename {option!r}. Give OLD=NEW, once for each OLD.")
        renames[old] = new
    return renames


def _print(report: Any, as_json: bool) -> None:
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
