"""All that the engine knows of `toolkits/`: names, which are imported when first needed.

A target is `module` or `module:attribute`, below `nerv_jax.toolkits`. To remove a toolkit, delete
its folder and its lines here, in `__init__.pyi` and in the table of commands in `cli/app.py`.
"""

import pkgutil
from typing import Any

from nerv_jax.errors import UsageError

# Modules that register layers; a saved network may need any of them.
LAYER_MODULES = [
    "nerv.layers",
    "paddle.layers",
    "speech.layers",
    "translation.layers",
]

# The classes that `nj.layers` offers beside its own.
PUBLIC_LAYERS = {
    "BlockDiagonal": "speech.layers.tnet",
    "BlockSoftmax": "speech.layers.tnet",
    "Copy": "speech.layers.tnet",
    "Log": "speech.layers.tnet",
    "Rbm": "speech.layers.tnet",
    "SharedAffine": "speech.layers.tnet",
    "SparseAffine": "speech.layers.tnet",
    "Transpose": "speech.layers.tnet",
    "BandConvolution": "speech.layers.kaldi",
    "BandPooling": "speech.layers.kaldi",
    "FramePooling": "speech.layers.kaldi",
    "HiddenSoftmax": "speech.layers.kaldi",
    "KlHmm": "speech.layers.kaldi",
    "LengthNorm": "speech.layers.kaldi",
    "ParametricReLU": "speech.layers.kaldi",
    "ClippedLSTM": "speech.layers.kaldi_sequences",
    "MultiBasis": "speech.layers.kaldi_sequences",
    "UtteranceMean": "speech.layers.kaldi_sequences",
    "UtteranceSummary": "speech.layers.kaldi_sequences",
}

# The update rules that `nj.optim` offers beside its own.
PUBLIC_RULES = {
    "kaldi": "speech.rule",
    "nerv": "nerv.rule",
}

# A `Format` and its suffixes; see `formats/registry.py`. Files are recognised in this order.
FORMATS = {
    "nerv": ("nerv.chunk_files:FORMAT", ".nerv"),
    "marian": ("translation.marian:FORMAT", ".bin"),
    "kaldi": ("speech.kaldi:FORMAT", ".nnet", ".kaldi"),
    "kaldi-text": ("speech.kaldi:FORMAT_TEXT",),
    "tnet": ("speech.tnet:FORMAT", ".nnet", ".tnet"),
    "paddle": ("paddle.formats:FORMAT",),
    "paddle-tar": ("paddle.formats:FORMAT_TAR", ".tar", ".tar.gz", ".tgz"),
    "paddle-merged": ("paddle.formats:FORMAT_MERGED", ".paddle"),
}

# Models that are stored as bare arrays; see `Family` in `formats/models.py`.
FAMILIES = [
    "translation.model.family:FAMILY",
]

# Functions that a config or a command of the engine may need, by what needs them.
FUNCTIONS = {
    "model_config.layers": "paddle.builder.network:build_network",
    "opt_config without a method": "paddle.builder.optimizer:build_paddle_optimizer",
    "a config script": "paddle.script.runner:run_script",
    "a script's guess": "paddle.years:GuessedDefault",
    "train --model": "speech.fine_tune:fine_tune",
    "score --source": "translation.translator:Translator",
}


def load(target: str) -> Any:
    """The module or attribute that a line of these tables names."""
    module, _, attribute = target.partition(":")
    return pkgutil.resolve_name(f"nerv_jax.toolkits.{module}:{attribute}")


def function_for(need: str) -> Any:
    """The function of `FUNCTIONS` for `need`."""
    if need not in FUNCTIONS:
        raise UsageError(f"This copy of nerv_jax lacks the toolkit for {need}.")
    return load(FUNCTIONS[need])
