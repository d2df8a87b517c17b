"""A translation model from the members of its `.npz` or `.bin`, and those members from a model.

`model.metadata["translation"]` holds what is written back beside the weights: Marian's `options`
as text, and `decoder_c_tt`. `rescaled` says that the options beside the file changed its weights,
so that a copy of its arrays alone would be another model. A model can be saved without any of it.
"""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from nerv_jax.errors import FormatError, NervWarning, check_version
from nerv_jax.formats import registry
from nerv_jax.model import Model
from nerv_jax.params.repo import ParamRepo, adopt
from nerv_jax.toolkits.translation.model import detection, folding, options
from nerv_jax.toolkits.translation.model.folding import Weights
from nerv_jax.toolkits.translation.model.network import RIGHT_LEFT, Architecture
from nerv_jax.toolkits.translation.npz_converter import NpzConverter

_VERSION = 1
# It cancels in the softmax, but Marian takes it as the cue to rename the other keys.
_ENERGY_BIAS = "decoder_c_tt"
_NOT_WEIGHTS = rf"special:.*|adam_.*|history_errs|uidx|zipped_params|{_ENERGY_BIAS}"
_WEIGHT_STEMS = r"Wemb|(en|de)coder_|ff_"


def read_model(path: Path) -> Model:
    """The model in an `.npz` or a Marian `.bin`. Parameter ids are the file's keys."""
    with NpzConverter(path, strict=True) as converter:
        members = converter.to_repo()
    text = None
    if options.MEMBER in members:
        text = members[options.MEMBER].tobytes().decode(errors="surrogateescape")
        settings = options.parse_marian(text, f"{path}, {options.MEMBER}")
    else:
        settings = options.read_beside(path)
    detection.refuse_foreign(members, settings, path)
    if not detection.is_translation_model(members):
        raise registry.no_network(path)

    stored = _weights(members, path)
    arch = detection.detect(_shapes(stored), settings, path)
    needed = arch.network().param_shapes
    scales = folding.scale_shapes(stored, needed, settings)
    detection.check_weights(_shapes(stored), needed | scales, path)
    weights = folding.fold_weight_norm(stored)
    if old_dropout := folding.has_old_dropout(settings):
        weights = folding.fold_old_dropout(weights, arch, settings, path)
        arch = detection.detect(_shapes(weights), settings, path)

    notes = {
        "version": _VERSION,
        "rescaled": old_dropout,
        "options": text,
        _ENERGY_BIAS: members[_ENERGY_BIAS].tolist() if _ENERGY_BIAS in members else [0.0],
    }
    metadata = {key: members.metadata[key] for key in weights if key in members}
    return Model(arch.network(), adopt(weights, metadata), {"translation": notes})


def model_arrays(model: Model) -> ParamRepo:
    """The members of a file from which Marian, and `read_model`, build `model`."""
    notes, where = _notes(model), "The translation model"
    members = _weights(model.params, where)
    settings = {"right-left": RIGHT_LEFT in model.network.layers}
    arch = detection.detect(_shapes(members), settings, where)
    detection.check_weights(_shapes(members), arch.network().param_shapes, where)
    if model.network != arch.network():
        raise FormatError(
            f"{where} has a changed network, and this format holds only weights. Write an Orbax "
            "folder, or put the parameters back with the network that was loaded."
        )
    if arch.is_stacked:
        message = "Marian and Amun cannot run Nematus's stacked layers; the file is written anyway."
        warnings.warn(message, NervWarning, stacklevel=2)
    if options.marian_type(arch) == "nematus" and arch.target_table == "Wemb":
        # Marian fails on a table that source and target share in this type, so it gets two.
        members["Wemb_dec"] = members["Wemb"]
        arch = detection.detect(_shapes(members), settings, where)
    members["decoder_U_att"] = members["decoder_U_att"].reshape(-1, 1)
    if not arch.s2s:
        members[_ENERGY_BIAS] = np.array(notes.get(_ENERGY_BIAS, [0.0]), np.float32)
    text = _options_text(arch, notes).encode(errors="surrogateescape")
    return adopt(members | {options.MEMBER: np.frombuffer(text, np.int8)})


def _notes(model: Model) -> Mapping[str, Any]:
    """`model.metadata["translation"]`, if this release can read it."""
    notes = model.metadata.get("translation", {})
    check_version("The translation model", notes.get("version", _VERSION), _VERSION)
    return notes


def _options_text(arch: Architecture, notes: Mapping[str, Any]) -> str:
    """The options that were read, byte for byte, if they still describe the model."""
    fresh = options.for_marian(arch)
    if not (text := notes.get("options")):
        return fresh
    old, new = (options.parse_marian(item, options.MEMBER) for item in (text, fresh))
    return text if all(old.get(name) == value for name, value in new.items()) else fresh


def _weights(members: Mapping[str, Any], where: object) -> Weights:
    """The floating-point members that are weights, as float32 on the host."""
    weights = {}
    for key, value in members.items():
        if re.fullmatch(_NOT_WEIGHTS, key):
            continue
        if not jnp.issubdtype(value.dtype, jnp.floating):
            if re.match(_WEIGHT_STEMS, key):
                raise FormatError(
                    f"{where}: {key!r} holds {value.dtype}, not floating-point numbers. If the "
                    "model is quantised, use the one that it was made from."
                )
            continue
        with np.errstate(over="ignore"):
            weights[key] = np.asarray(value, np.float32, order="C")
        if not np.isfinite(weights[key]).all():
            raise FormatError(
                f"{where}: {key!r} holds NaN or infinity. Take an earlier checkpoint."
            )
    return weights


def _shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    return {key: value.shape for key, value in weights.items()}
