"""Tells the architecture from keys, shapes and options, and checks every weight against it."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from nerv_jax.errors import FormatError, listing
from nerv_jax.toolkits.translation.model import options as known_options
from nerv_jax.toolkits.translation.model.network import (
    OUTPUT_MATRIX,
    TRANSPOSED_OUTPUT_MATRIX,
    Architecture,
    s2s_key,
)

Shapes = Mapping[str, tuple[int, ...]]

_FOREIGN_KEYS = {
    r"(en|de)coder_l\d+_(self|ffn|context)_.*": "a Transformer",
    r"(fusion_)?lm_.*": "a model with deep fusion of a language model",
    r"Wemb\d+": "a model with source factors",
    r"decoder_\d+_Wc_att": "a model with attention in its upper decoder layers",
    r"encoder\d+_.*": "a model with several encoders",
}
_SIGNS = r"(decoder_)?ff_(state|logit)_.*|decoder_(U|Wc)_att"
_STILL_CONVERTS = "Its arrays can still be read with load_params, and converted."


def refuse_foreign(keys: Collection[str], options: Mapping[str, Any], where: object) -> None:
    """Name a model of another kind, if its keys or its options show one."""
    option = known_options.foreign_option(options)
    for pattern, kind in _FOREIGN_KEYS.items():
        if signs := [key for key in keys if re.fullmatch(pattern, key)]:
            raise _foreign(where, f"{kind} ({option or f'it has {signs[0]!r}'})")
    if option:
        kind = "a Transformer" if "transformer" in option else "a model of another kind"
        raise _foreign(where, f"{kind} ({option})")


def is_translation_model(keys: Collection[str]) -> bool:
    """Whether there is any key that only these models have."""
    return any(re.fullmatch(_SIGNS, key) for key in keys)


def detect(shapes: Shapes, options: Mapping[str, Any], where: object) -> Architecture:
    """The architecture that the weights are meant to have, even if some are missing or misshapen.

    Each size is put to the vote, so that `check_weights` blames the matrix that is wrong.
    """
    s2s = any(key.startswith(("encoder_bi_", "decoder_ff_state_")) for key in shapes)

    def shape(key: str) -> tuple[int, ...]:
        return shapes.get(s2s_key(key) if s2s else key, shapes.get(key, ()))

    def sizes(axis: int, *keys: str) -> list[int]:
        return [shape(key)[axis] for key in keys if len(shape(key)) == 2]

    def vote(what: str, candidates: list[int]) -> int:
        if not any(candidates):
            raise FormatError(f"{where}: {what} is missing or empty. Copy the file again.")
        return Counter(filter(None, candidates)).most_common(1)[0][0]

    def highest(pattern: str, option: str = "", less: int = 0) -> int:
        found = (re.fullmatch(pattern.replace("#", r"(\d\d?)"), key) for key in shapes)
        return max([options.get(option, 0) - less, *(int(match[1]) for match in found if match), 0])

    inputs = sizes(0, "encoder_W", "encoder_r_W", "decoder_W", "ff_logit_prev_W")
    embedding = vote("the matrix 'encoder_W'", inputs + sizes(1, "Wemb"))
    recurrent = ("encoder_U", "encoder_r_U", "decoder_U")
    state = vote("the matrix 'encoder_U'", sizes(0, *recurrent, "decoder_U_nl"))
    if any(all(shape(key) == (state, n * state) for key in recurrent[:2]) for n in (3, 4)):
        raise _foreign(where, "a model with LSTM cells")
    listed = options.get("dim-vocabs") or [options.get("n_words_src"), options.get("n_words")]
    counts = [n for n in listed if isinstance(n, int)] if isinstance(listed, list) else []
    source_words = vote(
        f"the matrix 'Wemb' of shape (source words, {embedding})",
        (sizes(0, "Wemb") if sizes(1, "Wemb") == [embedding] else [])
        + counts[:1]
        + sizes(0, "Wemb"),
    )
    target_words = vote(
        "the vector 'ff_logit_b' of shape (target words,)",
        [max(shape("ff_logit_b"), default=0), *counts[1:2], *sizes(1, OUTPUT_MATRIX)]
        + sizes(0, TRANSPOSED_OUTPUT_MATRIX, "Wemb_dec")
        + ([] if shape("Wemb_dec") else [source_words]),
    )

    def may_be_tied(option: str) -> bool:
        return bool(options.get(option, True) or options.get("tied-embeddings-all"))

    shares_table = may_be_tied("tied-embeddings-src") and source_words == target_words
    target_table = "Wemb" if shares_table and not shape("Wemb_dec") else "Wemb_dec"
    stored = [key for key in (OUTPUT_MATRIX, TRANSPOSED_OUTPUT_MATRIX) if shape(key)]
    two_way_layers = max(highest("encoder_r_#_.*"), 1)
    transitions = (
        highest("encoder_.*_drt_#.*", "enc-cell-depth", 1),
        highest("decoder_.*_nl_drt_#.*", "dec-cell-base-depth", 2),
        highest(r"decoder_\d+_.*_drt_#.*"),
    )
    norm = _norm(shapes, options)
    return Architecture(
        source_words,
        target_words,
        embedding,
        state,
        norm,
        target_table,
        stored[0] if stored else target_table if may_be_tied("tied-embeddings") else OUTPUT_MATRIX,
        (0, 0, 0) if norm == "amun" else transitions,
        two_way_layers,
        max(highest("encoder_#_.*", "enc-depth") - two_way_layers, 0),
        max(highest("decoder_#_.*", "dec-depth") - 1, 0),
        deep_context=3 * state in sizes(0, "decoder_2_W", "decoder_2_Wx"),
        s2s=s2s,
        right_left=bool(options.get("right-left")),
    )


def check_weights(shapes: Shapes, needed: Shapes, where: object) -> None:
    """Refuse weights that are missing, misshapen or left over."""
    faults = [
        f"{key!r} {f'has shape {shapes[key]}' if key in shapes else 'is missing'}, and the model "
        f"needs shape {wanted}"
        for key, wanted in needed.items()
        if shapes.get(key) not in _spellings(wanted)
    ]
    if faults:
        more = f"; {len(faults) - 4} more do not fit" if len(faults) > 4 else ""
        raise FormatError(
            f"{where}: {'; '.join(faults[:4])}{more}. Take the weights from one whole checkpoint."
        )
    if unused := [key for key in shapes if key not in needed]:
        raise _foreign(where, f"a model of another kind ({listing(unused)} would go unused)")


def _norm(shapes: Shapes, options: Mapping[str, Any]) -> str | None:
    found = Counter(
        "amun" if "gamma" in key else "nematus"
        for key in shapes
        if re.search(r"_(gamma\d?|ln_?[sb])$", key)
    )
    if found:
        return found.most_common(1)[0][0]
    if not options.get("layer-normalization"):
        return None
    return "amun" if options.get("type") in ("amun", "s2s") else "nematus"


def _spellings(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [shape, (1, *shape), (*shape, 1)] if len(shape) == 1 else [shape]


def _foreign(where: object, kind: str) -> FormatError:
    return FormatError(
        f"{where} is {kind}. Only the attentional GRU models of dl4mt, Nematus, Amun and Marian "
        f"run here. {_STILL_CONVERTS}"
    )
