"""Two options of Nematus that only rescale weights, applied once so that all else is plain."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from nerv_jax.errors import FormatError
from nerv_jax.toolkits.translation.model.network import (
    OUTPUT_MATRIX,
    TRANSPOSED_OUTPUT_MATRIX,
    Architecture,
)
from nerv_jax.toolkits.translation.model.options import DROPOUT_RATES

Weights = dict[str, np.ndarray]

_SCALE = "_wns"
_EPSILON = 1e-5
_READ_SOURCE_WORDS = ("encoder_W", "encoder_Wx", "encoder_r_W", "encoder_r_Wx")
_READ_TARGET_WORDS = ("decoder_W", "decoder_Wx", "ff_logit_prev_W")
_TABLES = ("Wemb", "Wemb_dec")


def scale_shapes(
    weights: Weights, needed: Mapping[str, tuple[int, ...]], options: Mapping[str, Any]
) -> dict[str, tuple[int, ...]]:
    """The scales that a model with weight normalisation needs beside its `needed` weights."""
    if not options.get("weight_normalisation") and not any(k.endswith(_SCALE) for k in weights):
        return {}
    plain = (*_TABLES, OUTPUT_MATRIX, TRANSPOSED_OUTPUT_MATRIX)
    shapes = {key: shape[1:] for key, shape in needed.items() if shape[1:] and key not in plain}
    return {key + _SCALE: shape for key, shape in (shapes | {"decoder_U_att": (1,)}).items()}


def fold_weight_norm(weights: Weights) -> Weights:
    """Each matrix divided by its columns' norms and by its scale, which is dropped."""
    folded = {key: value for key, value in weights.items() if not key.endswith(_SCALE)}
    for key, value in folded.items():
        if key + _SCALE in weights:
            scale = weights[key + _SCALE].reshape(1, -1)
            matrix = value.reshape(-1, scale.size)
            norms = np.sqrt(np.square(matrix).sum(axis=0, keepdims=True) + _EPSILON)
            folded[key] = (matrix / (norms * scale)).reshape(value.shape)
    return folded


def has_old_dropout(options: Mapping[str, Any]) -> bool:
    """Before model version 0.1, Nematus scaled activations when running, not when training."""
    return bool(options.get("use_dropout")) and options.get("model_version", 0) < 0.1


def fold_old_dropout(
    weights: Weights, arch: Architecture, options: Mapping[str, Any], where: object
) -> Weights:
    """Each matrix times the share of its input that training kept. The output matrix is untied."""
    for name in DROPOUT_RATES[:2]:
        if name not in options:
            raise FormatError(f"{where}: its options have use_dropout but no {name}. Add it.")
    embedding, hidden, source, target = (1 - options.get(name, 0) for name in DROPOUT_RATES)
    if arch.output_matrix in _TABLES:
        weights = weights | {OUTPUT_MATRIX: np.ascontiguousarray(weights[arch.output_matrix].T)}
    # A table may be shared, so its own factor goes to the matrices that read it.
    factors = dict.fromkeys(_READ_SOURCE_WORDS, embedding * source)
    factors |= dict.fromkeys(_READ_TARGET_WORDS, embedding * target)
    return {
        key: value * np.float32(factors.get(key, hidden)) if _is_product(key) else value
        for key, value in weights.items()
    }


def _is_product(key: str) -> bool:
    return re.search("_[WU]", key) is not None and not key.endswith(("_lns", "_lnb"))
