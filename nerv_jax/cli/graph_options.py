"""The options of `onnx_model`, for the commands that open a model."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import nerv_jax
from nerv_jax.errors import UsageError

if TYPE_CHECKING:
    from nerv_jax.model import Model

_Given = list[str] | None
State = Annotated[
    _Given,
    Option(metavar="INPUT=OUTPUT", help="In an ONNX file, a state and what feeds it. Repeat it."),
]
Fixed = Annotated[
    _Given, Option(metavar="INPUT=VALUE", help="In an ONNX file, a constant input: sr=16000.")
]
Shapes = Annotated[
    _Given,
    Option(
        "--shapes", "--shape", metavar="INPUT=SIZES", help="In an ONNX file, one frame: x=1,576."
    ),
]
Trainable = Annotated[
    _Given, Option(metavar="GLOB", help="In an ONNX file, the only weights that are to train.")
]


def opened(
    path: Path, state: _Given, fixed: _Given, shapes: _Given, trainable: _Given = None
) -> "Model":
    if not (state or fixed or shapes or trainable):
        return nerv_jax.load_model(path)
    return nerv_jax.onnx_model(
        path,
        _pairs("--state", state, str, "INPUT=OUTPUT"),
        _pairs("--fixed", fixed, _numbers, "INPUT=VALUE, such as sr=16000"),
        _pairs("--shapes", shapes, _sizes, "INPUT=SIZES, such as input=1,576"),
        trainable=trainable or None,
    )


def _pairs(option: str, texts: _Given, parse: Callable[[str], Any], form: str) -> dict[str, Any]:
    pairs: dict[str, Any] = {}
    for text in texts or ():
        name, _, value = (part.strip() for part in text.rpartition("="))
        try:
            if not (name and value) or name in pairs:
                raise ValueError
            pairs[name] = parse(value)
        except (ValueError, RecursionError):
            raise UsageError(
                f"Cannot use {option} {text!r:.200}. Give {form}, once for each input."
            ) from None
    return pairs


def _numbers(text: str) -> Any:
    values = json.loads(f"[{text.lower()}]")
    return values if values[1:] else values[0]


def _sizes(text: str) -> list[int]:
    return [int(size) for size in re.split(r"[x×,\s]+", text.strip("()[], "))]
