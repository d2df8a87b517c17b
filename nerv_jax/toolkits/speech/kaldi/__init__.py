"""Kaldi nnet1 models, binary (`FORMAT`) and text (`FORMAT_TEXT`)."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from nerv_jax.formats.registry import Format
from nerv_jax.toolkits.speech.tnet import dialect

if TYPE_CHECKING:
    from nerv_jax.model import Model


def _read(path: Path) -> "Model":
    from nerv_jax.toolkits.speech.kaldi.reader import read_model

    return read_model(path)


def _write(path: Path, model: "Model", *, binary: bool) -> None:
    from nerv_jax.toolkits.speech.kaldi.writer import write_model

    write_model(path, model, binary=binary)


FORMAT = Format(
    lambda path, head: head.startswith(b"\0B<"),
    read_model=_read,
    write_model=functools.partial(_write, binary=True),
)
FORMAT_TEXT = Format(
    lambda path, head: dialect(head) == "kaldi",
    read_model=_read,
    write_model=functools.partial(_write, binary=False),
)
