"""ONNX files: their weights as a checkpoint, and their graph as a model."""

from pathlib import Path
from typing import TYPE_CHECKING

from nerv_jax.formats.onnx.checkpoint import open_arrays
from nerv_jax.formats.onnx.reading import recognise
from nerv_jax.formats.registry import Format

if TYPE_CHECKING:
    from nerv_jax.model import Model


def _read_model(path: Path) -> "Model":
    from nerv_jax.formats.onnx.models import guessed_model  # JAX is slow to import

    return guessed_model(path)


FORMAT = Format(recognise, open_arrays, read_model=_read_model)
