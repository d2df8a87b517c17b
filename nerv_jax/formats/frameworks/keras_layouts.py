"""How Keras lays out its layers, under the ids that `formats/keras` gives them.

Its LSTM has our gate order and its `Dense` is Flax's. Its GRU has z, r, n where we have r, z, n.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nerv_jax.errors import UsageError
from nerv_jax.formats.frameworks.layouts import RESET_FIRST, Module, Settings, Weights, cell_reading

_SIGNS = {
    "recurrent_kernel": ("kernel", "recurrent_kernel", "bias"),
    "embeddings": ("embeddings",),
    "gamma": ("gamma", "beta"),
    "depthwise_kernel": ("depthwise_kernel", "bias"),
}


def keras_layers(arrays: Mapping[str, np.ndarray], settings: Settings) -> Iterator[Module]:
    """Recurrent layers, embeddings, layer norms and depthwise convolutions."""
    for id in arrays:
        path, _, sign = id.rpartition("/")
        known, reverse = settings.get(id, {}), None
        is_depthwise = (sign, known.get("class")) == ("kernel", "DepthwiseConv1D")
        if not (sign in _SIGNS or is_depthwise) or f"{path}/moving_mean" in arrays:
            continue
        names = _SIGNS.get(sign, (sign, "bias"))
        own = {name: arrays[f"{path}/{name}"] for name in names if f"{path}/{name}" in arrays}
        defaults: dict[str, Any] = {}
        if sign == "embeddings":
            readings = {"Embedding": {"weight": own[sign]}}
        elif is_depthwise or sign == "depthwise_kernel":
            weight = own[sign].reshape(len(own[sign]), 1, -1) if own[sign].ndim == 3 else None
            bias = {"bias": own["bias"]} if "bias" in own else {}
            readings = {} if weight is None else {"Conv1d": {"weight": weight, **bias}}
        elif sign == "gamma":
            slots = {"gamma": "scale", "beta": "bias"}
            is_ours = "LayerNorm" in known.get("class", "LayerNorm") and not known.get(
                "rms_scaling"
            )
            readings = {"LayerNorm": {slots[name]: own[name] for name in own}} if is_ours else {}
            defaults["epsilon"] = 1e-3
        else:
            if _is_cudnn(own):
                own = _from_cudnn(own)
            elif _has_hard_gates(known.get("version", "")):
                defaults["recurrent_activation"] = "hard_sigmoid"
            readings = _cell(own, known)
            ways = {"forward": False, "backward": True}
            reverse = ways.get(path.rpartition("/")[2], known.get("go_backwards"))
        if readings:
            ids = tuple(f"{path}/{name}" for name in own)
            yield Module(path, ids, readings, _refuse_export, reverse=reverse, defaults=defaults)


def _has_hard_gates(version: str) -> bool:
    """True before Keras 2.3, but for "2.2.4-tf", which TensorFlow 2 wrote too."""
    numbers = [int(x) for x in re.findall(r"[0-9]{1,9}", version)[:2]]
    return bool(numbers) and numbers < [2, 3] and version != "2.2.4-tf"


def _is_cudnn(own: Weights) -> bool:
    """`CuDNNLSTM` and `CuDNNGRU` keep both biases in one vector."""
    if len(own) < 3 or not own["kernel"].ndim == own["recurrent_kernel"].ndim == 2:
        return False
    hidden, width = own["recurrent_kernel"].shape
    is_gated = hidden > 0 and own["kernel"].shape[1] == width in (3 * hidden, 4 * hidden)
    return is_gated and own["bias"].shape == (2 * width,)


def _from_cudnn(own: Weights) -> Weights:
    """Each gate's matrix has the values of its transpose, poured into Keras's shape."""
    hidden, width = own["recurrent_kernel"].shape

    def turned(matrix: np.ndarray) -> np.ndarray:
        gates = np.split(matrix, width // hidden, axis=1)
        return np.hstack([gate.reshape(hidden, -1).T for gate in gates])

    return {name: x.reshape(2, width) if name == "bias" else turned(x) for name, x in own.items()}


def _cell(own: Weights, known: Mapping[str, Any]) -> dict[str, Weights]:
    kernel, recurrent, bias = map(own.get, _SIGNS["recurrent_kernel"])
    if kernel is None or recurrent is None or not kernel.ndim == recurrent.ndim == 2:
        return {}
    width = kernel.shape[1]
    if width != 3 * len(recurrent):
        first, second = bias if bias is not None and bias.shape == (2, width) else (bias, None)
        return cell_reading(kernel, recurrent, first, second, None)
    if recurrent.shape[1] != width or (bias is not None and bias.shape[-1:] != (width,)):
        return {}
    z, r, n = np.split(np.arange(width), 3)
    order = np.concatenate([r, z, n])
    biases = [] if bias is None else list(np.atleast_2d(bias)[:, order])
    first, second = [*biases, None, None][:2]
    after = cell_reading(kernel[:, order], recurrent[:, order], first, second, None)
    before = {slot: x for slot, x in after.get("GRU", {}).items() if slot != "candidate_bias"}
    # Without a bias or a config, nothing tells the two forms apart.
    reset_after = known.get("reset_after") if bias is None else len(biases) == 2
    return (after if reset_after is not False else {}) | (
        {RESET_FIRST: before} if before and not reset_after else {}
    )


def _refuse_export(kind: str, weights: Weights) -> Weights:
    raise UsageError("Weights are exported to PyTorch and Flax, and not to Keras. Leave out like=.")
