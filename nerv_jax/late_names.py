"""The only imports by name: of what lies later in the import order than the code that offers it.

A target is `module` or `module:attribute`, below `nerv_jax`. To remove a toolkit, delete its folder
and its lines here, in `__init__.pyi` and in the table of commands in `cli/app.py`.
"""

import ast
import pkgutil
from pathlib import Path
from typing import Any

from nerv_jax.errors import UsageError

# Modules that register layers. They are imported in turn until a saved layer's name is known.
LAYER_MODULES = [
    "graph.block_array",
    "graph.residual",
    "formats.onnx.layer",
    "toolkits.nerv.layers",
    "toolkits.paddle.layers",
    "toolkits.speech.layers",
    "toolkits.translation.layers",
]

# The classes that `nj.layers` offers beside its own.
PUBLIC_LAYERS = {
    "Residual": "graph.residual",
    "BlockDiagonal": "toolkits.speech.layers.tnet",
    "BlockSoftmax": "toolkits.speech.layers.tnet",
    "Copy": "toolkits.speech.layers.tnet",
    "Log": "toolkits.speech.layers.tnet",
    "Rbm": "toolkits.speech.layers.tnet",
    "SharedAffine": "toolkits.speech.layers.tnet",
    "SparseAffine": "toolkits.speech.layers.tnet",
    "Transpose": "toolkits.speech.layers.tnet",
    "BandConvolution": "toolkits.speech.layers.kaldi",
    "BandPooling": "toolkits.speech.layers.kaldi",
    "FramePooling": "toolkits.speech.layers.kaldi",
    "HiddenSoftmax": "toolkits.speech.layers.kaldi",
    "KlHmm": "toolkits.speech.layers.kaldi",
    "LengthNorm": "toolkits.speech.layers.kaldi",
    "ParametricReLU": "toolkits.speech.layers.kaldi",
    "ClippedLSTM": "toolkits.speech.layers.kaldi_sequences",
    "MultiBasis": "toolkits.speech.layers.kaldi_sequences",
    "UtteranceMean": "toolkits.speech.layers.kaldi_sequences",
    "UtteranceSummary": "toolkits.speech.layers.kaldi_sequences",
}

# The update rules that `nj.optim` offers beside its own.
PUBLIC_RULES = {
    "kaldi": "toolkits.speech.rule",
    "nerv": "toolkits.nerv.rule",
}

# A `Format` and its suffixes; see `formats/registry.py`. Recognition goes down this list, so
# formats with a sure sign and a light import come first.
FORMATS = {
    "torch": ("formats.torch:FORMAT", ".pt", ".pth"),
    "keras": ("formats.keras:FORMAT",),
    "npz": ("formats.npz:FORMAT", ".npz"),
    "safetensors": ("formats.safetensors:FORMAT", ".safetensors"),
    "msgpack": ("formats.msgpack:FORMAT", ".msgpack"),
    "shards": ("formats.shards:FORMAT",),
    "orbax": ("formats.orbax:FORMAT", ".orbax"),
    "run": ("formats.run_folder:FORMAT",),
    "onnx": ("formats.onnx:FORMAT",),
    "nerv": ("toolkits.nerv.chunk_files:FORMAT", ".nerv"),
    "marian": ("toolkits.translation.marian:FORMAT", ".bin"),
    "kaldi": ("toolkits.speech.kaldi:FORMAT", ".nnet", ".kaldi"),
    "kaldi-text": ("toolkits.speech.kaldi:FORMAT_TEXT",),
    "tnet": ("toolkits.speech.tnet:FORMAT", ".nnet", ".tnet"),
    "paddle": ("toolkits.paddle.formats.directory:FORMAT",),
    "paddle-tar": ("toolkits.paddle.formats.archive:FORMAT_TAR", ".tar", ".tar.gz", ".tgz"),
    "paddle-merged": ("toolkits.paddle.formats.merged:FORMAT_MERGED", ".paddle"),
}
WRITABLE = [name for name in FORMATS if name not in ("torch", "keras", "shards", "run", "onnx")]

# Models that are stored as bare arrays; see `Family` in `formats/models.py`.
FAMILIES = [
    "toolkits.translation.model.family:FAMILY",
]

# What brings a stored model up to date, by its toolkit's key in its or its parameters' metadata.
MIGRATIONS = {
    "paddle": "toolkits.paddle.formats.models:keeping_zeros",
}

# Functions that a config or a command of the engine may need, by what needs them.
FUNCTIONS = {
    "model_config.layers": "toolkits.paddle.builder.network:build_network",
    "opt_config without a method": "toolkits.paddle.builder.optimizer:build_paddle_optimizer",
    "a config script": "toolkits.paddle.script.runner:run_script",
    "a script's guess": "toolkits.paddle.years:GuessedDefault",
    "train --model": "toolkits.speech.fine_tune:fine_tune",
    "score --source": "toolkits.translation.translator:Translator",
}


def load(target: str) -> Any:
    """The module or attribute that a line of these tables names."""
    module, _, attribute = target.partition(":")
    return pkgutil.resolve_name(f"nerv_jax.{module}:{attribute}")


def in_stub() -> dict[str, str]:
    """The module of each name that `__init__.pyi` imports; none for a name that is a module."""
    stub = ast.parse(Path(__file__).with_name("__init__.pyi").read_bytes())
    lines = (line for line in stub.body if isinstance(line, ast.ImportFrom))
    return dict(sorted((alias.name, line.module or "") for line in lines for alias in line.names))


def offering(package: str, names: list[str], late: dict[str, str]) -> tuple[Any, Any]:
    """`__getattr__` and `__dir__` for a package whose public `names` gain the `late` ones."""

    def attribute(name: str) -> Any:
        if name not in late:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return load(f"{late[name]}:{name}" if late[name] else name)

    names += late
    return attribute, names.copy


def function_for(need: str) -> Any:
    """The function of `FUNCTIONS` for `need`."""
    if need not in FUNCTIONS:
        raise UsageError(f"This copy of nerv_jax lacks the toolkit for {need}.")
    return load(FUNCTIONS[need])


def optional(module: str, extra: str, user: str) -> Any:
    """A `module` that comes with one of our extras; `user` is what needs it."""
    try:
        return pkgutil.resolve_name(f"{module}:")
    except ImportError:
        raise UsageError(
            f"{user} needs the package {module}: pip install 'nerv-jax[{extra}]'."
        ) from None
