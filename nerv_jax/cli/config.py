"""`nerv-jax config`."""

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from nerv_jax.errors import UsageError
from nerv_jax.files.atomic import write_bytes
from nerv_jax.late_names import function_for


def config(
    file: Annotated[Path, typer.Argument(help="TOML, protobuf text, binary or a Paddle script.")],
    to: Annotated[str, typer.Option(metavar="toml|text|binary", help="The spelling.")] = "toml",
    out: Annotated[Path | None, typer.Option(help="Write here instead of to stdout.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out.")] = False,
    allow_script: Annotated[
        bool, typer.Option("--allow-script", help="Run FILE if it is a Python script.")
    ] = False,
    config_args: Annotated[str, typer.Option(metavar="K=V,...", help="For the script.")] = "",
    message: Annotated[
        str | None, typer.Option(help="What FILE holds, such as ModelConfig. [default: detected]")
    ] = None,
    era: Annotated[
        str | None,
        typer.Option(metavar="float|double", help="Binary for Paddle up to 0.9, or for later."),
    ] = None,
    drop_unknown: Annotated[
        bool, typer.Option("--drop-unknown", help="Drop the fields that the schema lacks.")
    ] = False,
) -> None:
    """Spell a config as TOML, protobuf text or binary protobuf."""
    from nerv_jax.config.conversion import convert_config

    if to == "binary" and out is None and sys.stdout.isatty():
        raise UsageError("Binary would garble the terminal. Give --out FILE, or redirect it.")
    with warnings.catch_warnings():
        if allow_script:  # the converted config would state a guess as a fact
            warnings.simplefilter("error", function_for("a script's guess"))
        data = convert_config(
            file,
            to,
            message=message,
            era=era,
            drop_unknown=drop_unknown,
            allow_script=allow_script,
            config_args=config_args,
        )
    if out is None:
        sys.stdout.buffer.write(data)
        sys.stdout.flush()
    else:
        write_bytes(out, data, overwrite=overwrite)
