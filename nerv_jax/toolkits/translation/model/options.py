"""The options that Marian keeps inside a model file, and Nematus beside it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from nerv_jax.errors import FormatError
from nerv_jax.files.text import read_text
from nerv_jax.toolkits.translation.model.network import Architecture

MEMBER = "special:model.yml"
# Marian would run a stacked model wrongly under any type that it knows.
_STACKED_TYPE = "nematus-stacked"

# Nematus's names for Marian's options. The rest of this package uses Marian's.
_FROM_NEMATUS = {
    "encoder": "enc-cell",
    "decoder": "dec-cell",
    "layer_normalisation": "layer-normalization",
    "tie_decoder_embeddings": "tied-embeddings",
    "tie_encoder_decoder_embeddings": "tied-embeddings-src",
    "enc_recurrence_transition_depth": "enc-cell-depth",
    "dec_base_recurrence_transition_depth": "dec-cell-base-depth",
    "enc_depth": "enc-depth",
    "dec_depth": "dec-depth",
}
_RUNNABLE = {
    "type": ("amun", "nematus", "s2s", _STACKED_TYPE),
    "enc-type": ("bidirectional",),
    "enc-cell": ("gru", "gru-nematus"),
    "dec-cell": ("gru", "gru-nematus", "gru_cond"),
    "skip": (False,),
}
_RUNNABLE_S2S = {
    "enc-cell": ("gru",),
    "dec-cell": ("gru",),
    "enc-depth": (1,),
    "dec-depth": (1,),
    "enc-cell-depth": (1,),
    "dec-cell-base-depth": (2,),
}
_DEPTHS = ("enc-depth", "dec-depth", "enc-cell-depth", "dec-cell-base-depth")
MAX_DEPTH = 99
DROPOUT_RATES = ("dropout_embedding", "dropout_hidden", "dropout_source", "dropout_target")


def parse_marian(text: str, where: object) -> dict[str, Any]:
    """Marian's YAML, which ends at the first NUL."""
    try:
        return _checked(yaml.safe_load(text.partition("\0")[0]), where)
    except (yaml.YAMLError, RecursionError) as error:
        raise _damaged(where, " ".join(str(error).split())) from None


def read_beside(model: Path) -> dict[str, Any]:
    """The options in `MODEL.json` (Nematus) or `MODEL.yml` (Marian); none if neither exists."""
    nematus, marian = (model.with_name(model.name + suffix) for suffix in (".json", ".yml"))
    if not nematus.is_file():
        return parse_marian(read_text(marian), marian) if marian.is_file() else {}
    text = read_text(nematus)
    try:
        options = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(nematus, error) from None
    if isinstance(options, dict):
        options = {_FROM_NEMATUS.get(name, name): value for name, value in options.items()}
    return _checked(options, nematus)


def foreign_option(options: Mapping[str, Any]) -> str | None:
    """The first option that describes a network which does not run here, as `name: value`."""
    runnable = _RUNNABLE | (_RUNNABLE_S2S if options.get("type") == "s2s" else {})
    for name, values in runnable.items():
        if options.get(name, values[0]) not in values:
            return f"{name}: {str(options[name]).lower()}"
    return None


def for_marian(arch: Architecture) -> str:
    """The YAML with which Marian builds this architecture."""
    kind = marian_type(arch)
    cell = "gru-nematus" if kind.startswith("nematus") else "gru"
    tied_source, tied_output = arch.target_table == "Wemb", arch.output_matrix == arch.target_table
    options = {
        "type": kind,
        "dim-vocabs": [arch.source_words, arch.target_words],
        "dim-emb": arch.embedding,
        "dim-rnn": arch.state,
        "enc-type": "bidirectional",
        "enc-cell": cell,
        "enc-cell-depth": arch.transitions[0] + 1,
        "enc-depth": arch.two_way_layers + arch.one_way_layers,
        "dec-cell": cell,
        "dec-cell-base-depth": arch.transitions[1] + 2,
        "dec-cell-high-depth": arch.transitions[2] + 1,
        "dec-depth": arch.upper_layers + 1,
        "skip": False,
        "layer-normalization": arch.norm is not None,
        "tied-embeddings": tied_output and not tied_source,
        "tied-embeddings-src": tied_source and not tied_output,
        "tied-embeddings-all": tied_source and tied_output,
        "right-left": arch.right_left,
    }
    return yaml.safe_dump(options) + "\0"


def marian_type(arch: Architecture) -> str:
    """The model type under which Marian knows this architecture."""
    if arch.is_stacked:
        return _STACKED_TYPE
    if arch.s2s:
        return "s2s"
    return "nematus" if arch.norm == "nematus" or any(arch.transitions) else "amun"


def _checked(options: Any, where: object) -> dict[str, Any]:
    if not isinstance(options, dict):
        raise _damaged(where, "they are no mapping from name to value")
    options = {name: value for name, value in options.items() if value is not None}
    for name, value in options.items():
        if name in _DEPTHS and not (isinstance(value, int) and 0 < value <= MAX_DEPTH):
            raise _damaged(where, f"{name} is {value!r:.40}, not a number from 1 to {MAX_DEPTH}")
        if name in ("model_version", *DROPOUT_RATES) and not isinstance(value, int | float):
            raise _damaged(where, f"{name} is {value!r:.40}, not a number")
    return options


def _damaged(where: object, cause: object) -> FormatError:
    return FormatError(f"{where}: the options cannot be read ({cause}). Copy the file again.")
