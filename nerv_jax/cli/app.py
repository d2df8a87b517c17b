"""The `nerv-jax` program. Commands import the library when they run, so `--help` is quick."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from nerv_jax import __version__
from nerv_jax.cli import checkpoints, config, language, speech, training, translation
from nerv_jax.errors import NervError
from nerv_jax.files.paths import explained

_COMMANDS: dict[str, Callable[..., None]] = {
    "train": training.train,
    "eval": language.evaluate,
    "score": language.score,
    "sample": language.sample,
    "rescore": language.rescore,
    "translate": translation.translate,
    "forward": speech.forward,
    "inspect": checkpoints.inspect,
    "diff": checkpoints.diff,
    "average": checkpoints.average,
    "convert": checkpoints.convert,
    "export": checkpoints.export,
    "config": config.config,
}

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for _name, _function in _COMMANDS.items():
    app.command(_name, cls=speech.Command if _name == "forward" else None)(_function)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nerv-jax {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train, run and convert recurrent and block-structured networks."""


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit. A refusal is one message on stderr and status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # text goes out as it comes in, in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    log, handler = logging.getLogger("nerv_jax"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [handler], False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(args=arguments, prog_name="nerv-jax")
    except NervError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        # The reader has gone, as with `| head`; stop Python's own flush from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        message = explained(error, error.filename, "use") if error.filename else error
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2)
