"""How PyTorch and Flax lay out embeddings, linear layers, convolutions, norms and cells.

Every gate order is ours already: i, f, g, o and r, z, n.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from nerv_jax.errors import ParamError

Weights = dict[str, np.ndarray]
Settings = Mapping[str, Mapping[str, Any]]

RESET_FIRST = "GRU(reset_after=False)"
_CELL_OF_GATES = {4: "LSTM", 3: "GRU", 1: "RNN"}
_OTHER_NORMS = re.compile(r"(batch|group|instance|rms)_?norm", re.IGNORECASE)
_TORCH_CELL = re.compile(r"(.*?)weight_ih((?:_l(\d+))?(_reverse)?)")


@dataclass(frozen=True)
class Module:
    """One of their layers, or one direction of one level of a stack.

    Attributes:
        readings: by our kind of layer, its weights under our slots. A lone PyTorch `weight` has
            two readings, as an embedding and as a linear layer.
        stored: `(kind, our weights) -> their arrays by id`, if it can be exported to.
        reverse: whether it runs backwards, or None if the weights do not tell.
        settings: what else is known of it, such as its activation; under "unknown", what it has
            that we cannot judge.
        defaults: its framework's settings, where they are not ours.
        rank: its family and its place in it, if the source tells the order of its modules.
    """

    path: str
    ids: tuple[str, ...]
    readings: Mapping[str, Weights]
    stored: Callable[[str, Weights], Weights] | None = None
    level: int = 0
    reverse: bool | None = None
    suffix: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    rank: tuple[str, int] | None = None
    is_batch_norm: bool = False

    @property
    def name(self) -> str:
        return f"{self.path}[{self.suffix[1:]}]" if self.suffix else self.path

    @property
    def title(self) -> str:
        """For messages."""
        return repr(self.name) if self.name else "the module"

    @property
    def as_layer(self) -> str:
        """For messages: the layer of ours that it would fit."""
        kind, weights = next(iter(self.readings.items()))
        options = ["reset_after=False"] * (kind == RESET_FIRST)
        if kind == "Conv1d":
            size, stripe, width = weights["weight"].shape
            groups = width if self.is_batch_norm else self.settings.get("groups", 1)
            sizes = [stripe * groups, width, size]
            options += [f"groups={groups}"] * (groups != 1)
        elif "input_weight" in weights:
            sizes = [
                len(weights["input_weight"]),
                len(weights.get("projection", weights["recurrent_weight"])),
            ]
        else:
            sizes = list(weights.get("weight", weights.get("scale", np.empty(0))).shape)
        options += ["peepholes=True"] * ("peepholes" in weights)
        options += ["reverse=True"] * bool(self.reverse)
        layer = f"{kind.partition('(')[0]}({', '.join(map(str, [*sizes, *options]))})"
        if self.is_batch_norm:
            return f"a batch norm that no layer beside it is known to take in, and so {layer}"
        norm = self.settings.get("batch_norm")
        return f"{layer} with a bias, once {norm!r} is folded in" if norm else layer


def torch_arrays(prefix: str, suffix: str, kind: str, weights: Weights) -> Weights:
    """Our weights under the ids of a PyTorch module: `<prefix>weight_ih<suffix>` and so on."""
    if kind == "LayerNorm":
        return {prefix + slot.replace("scale", "weight"): x for slot, x in weights.items()}
    if kind in ("Embedding", "Affine", "Conv1d"):
        weight = weights["weight"] if kind == "Embedding" else weights["weight"].T
        return {prefix + slot: value for slot, value in (weights | {"weight": weight}).items()}
    recurrent_bias = np.zeros_like(weights["bias"])
    if kind == "GRU":
        recurrent_bias[-len(weights["candidate_bias"]) :] = weights["candidate_bias"]
    arrays = {
        "weight_ih": weights["input_weight"].T,
        "weight_hh": weights["recurrent_weight"].T,
        "bias_ih": weights["bias"],
        "bias_hh": recurrent_bias,
    }
    if "projection" in weights:
        arrays["weight_hr"] = weights["projection"].T
    return {prefix + name + suffix: value for name, value in arrays.items()}


def layer_norms(arrays: Mapping[str, np.ndarray], settings: Settings) -> Iterator[Module]:
    """A lone vector of scales, unless its name, class or statistics show another kind of norm."""
    for id, scale in arrays.items():
        found = re.fullmatch(r"(|.*[./])(weight|scale)", id)
        if not found or scale.ndim != 1 or _OTHER_NORMS.search(prefix := found[1]):
            continue
        statistics = (f"{prefix}running_mean", f"batch_stats/{prefix.partition('/')[2]}mean")
        kind = settings.get(id, {}).get("class", "LayerNorm")
        if "LayerNorm" not in kind or any(own in arrays for own in statistics):
            continue
        ids = {"scale": id} | ({"bias": f"{prefix}bias"} if f"{prefix}bias" in arrays else {})
        reading = {slot: arrays[own] for slot, own in ids.items()}
        defaults = {"epsilon": 1e-6} if id.rpartition("/")[2] == "scale" else {}  # Flax's
        stored = partial(_under, ids)
        yield Module(
            prefix[:-1], tuple(ids.values()), {"LayerNorm": reading}, stored, defaults=defaults
        )


def _under(ids: Mapping[str, str], kind: str, weights: Weights) -> Weights:
    return {ids[slot]: value for slot, value in weights.items()}


def plain_layers(arrays: Mapping[str, np.ndarray], settings: Settings) -> Iterator[Module]:
    """Embeddings, linear layers and convolutions."""
    for id, weight in arrays.items():
        found = re.fullmatch(r"(|.*[./])(weight|kernel|embedding)", id)
        if not found or weight.ndim not in (2, 3):
            continue
        prefix, name = found.groups()
        has_bias = name != "embedding" and f"{prefix}bias" in arrays
        bias = {"bias": arrays[f"{prefix}bias"]} if has_bias else {}
        readings = {}
        if name != "embedding" and "Transpose" not in settings.get(id, {}).get("class", ""):
            kind = "Affine" if weight.ndim == 2 else "Conv1d"
            readings[kind] = {"weight": weight.T if name == "weight" else weight, **bias}
        if name != "kernel" and not has_bias and weight.ndim == 2:
            readings["Embedding"] = {"weight": weight}
        stored = partial(torch_arrays, prefix, "") if name == "weight" else partial(_flax_plain, id)
        if readings:
            yield Module(prefix[:-1], (id, *(prefix + slot for slot in bias)), readings, stored)


def _flax_plain(id: str, kind: str, weights: Weights) -> Weights:
    ids = {"weight": id, "bias": id.removesuffix("kernel") + "bias"}
    return {ids[slot]: value for slot, value in weights.items()}


def torch_cells(arrays: Mapping[str, np.ndarray]) -> Iterator[Module]:
    """Cells, and each level and direction of a stack."""
    for found in filter(None, map(_TORCH_CELL.fullmatch, arrays)):
        prefix, suffix, level, reverse = found.groups()
        names = ("weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh")
        own = {name: arrays[id] for name in names if (id := prefix + name + suffix) in arrays}
        if "weight_hh" not in own or any(own[n].ndim != 2 for n in names[:3] if n in own):
            continue
        biases = own.get("bias_ih"), own.get("bias_hh")
        projection = own["weight_hr"].T if "weight_hr" in own else None
        if readings := cell_reading(own["weight_ih"].T, own["weight_hh"].T, *biases, projection):
            ids = tuple(prefix + name + suffix for name in own)
            stored = partial(torch_arrays, prefix, suffix)
            # A module of one direction may still be run backwards, by flipping its input.
            is_pair = f"{prefix}weight_ih_l{level}_reverse" in arrays
            direction = bool(reverse) if is_pair else None
            yield Module(prefix[:-1], ids, readings, stored, int(level or 0), direction, suffix)


def flax_cells(arrays: Mapping[str, np.ndarray]) -> Iterator[Module]:
    """Cells with a dense layer a gate (`ii`, `hf`, ...), or two in all (`dense_i`, `dense_h`)."""
    for id in arrays:
        found = re.fullmatch(r"(|.*/)(ii|ir|dense_i)/kernel", id)
        if not found:
            continue
        prefix = found[1]
        gates = {"ii": "ifgo", "ir": "rzn"}.get(found[2])
        sides = [
            [f"{prefix}{side}{gate}" for gate in gates] if gates else [f"{prefix}dense_{side}"]
            for side in "ih"
        ]
        sides[0] = [f"{path}_" if f"{path}_/kernel" in arrays else path for path in sides[0]]
        kernels = [arrays.get(f"{path}/kernel") for side in sides for path in side]
        if any(kernel is None or kernel.ndim != 2 for kernel in kernels):
            continue
        try:
            (input_weight, input_bias), (weight, bias) = (_joined(arrays, side) for side in sides)
        except ValueError:  # the names are those of a cell, but the shapes are not
            continue
        if readings := cell_reading(input_weight, weight, input_bias, bias, None):
            wanted = (f"{p}/{name}" for side in sides for p in side for name in ("kernel", "bias"))
            ids = tuple(id for id in wanted if id in arrays)
            way = re.search(r"(for|back)ward_rnn/", prefix)
            stored = partial(_flax_cell_arrays, sides, ids)
            yield Module(
                prefix[:-1], ids, readings, stored, reverse=way[1] == "back" if way else None
            )


def _joined(arrays: Mapping[str, np.ndarray], paths: list[str]) -> tuple[np.ndarray, np.ndarray]:
    kernels = [arrays[f"{path}/kernel"] for path in paths]
    biases = [
        arrays.get(f"{path}/bias", np.zeros(kernel.shape[1], kernel.dtype))
        for path, kernel in zip(paths, kernels, strict=True)
    ]
    return np.concatenate(kernels, axis=1), np.concatenate(biases)


def _flax_cell_arrays(
    sides: list[list[str]], ids: tuple[str, ...], kind: str, weights: Weights
) -> Weights:
    theirs = torch_arrays("", "", kind, weights)
    biases = [theirs["bias_ih"], theirs["bias_hh"]]
    if kind == "LSTM" and f"{sides[0][0]}/bias" not in ids:
        biases.reverse()
    arrays: Weights = {}
    for paths, kernel, bias in zip(sides, ("weight_ih", "weight_hh"), biases, strict=True):
        pieces = np.split(theirs[kernel].T, len(paths), axis=1), np.split(bias, len(paths))
        for path, kernel_piece, bias_piece in zip(paths, *pieces, strict=True):
            arrays |= {f"{path}/kernel": kernel_piece, f"{path}/bias": bias_piece}
    return arrays


def cell_reading(
    input_weight: np.ndarray,
    recurrent_weight: np.ndarray,
    input_bias: Any,
    recurrent_bias: Any,
    projection: np.ndarray | None,
) -> dict[str, Weights]:
    """The reading of a cell with a bias on each product, as PyTorch has; none if it is no cell."""
    hidden, width = (
        len(recurrent_weight if projection is None else projection),
        input_weight.shape[1],
    )
    kind = _CELL_OF_GATES.get(width // hidden) if hidden and not width % hidden else None
    # Two 16-bit biases are summed in float32, which is what our layers compute in.
    zeros: np.ndarray = np.zeros(
        width, np.float64 if input_weight.dtype == np.float64 else np.float32
    )
    first, second = (
        zeros if b is None else b.astype(zeros.dtype) for b in (input_bias, recurrent_bias)
    )
    if kind is None or not first.shape == second.shape == recurrent_weight.shape[1:] == (width,):
        return {}
    weights = {"input_weight": input_weight, "recurrent_weight": recurrent_weight}
    if kind == "GRU":  # the reset gate multiplies the candidate's recurrent bias, so it stays apart
        weights["candidate_bias"] = second[-hidden:]
        second = np.concatenate([second[:-hidden], zeros[-hidden:]])
    if projection is not None:
        weights["projection"] = projection
    return {kind: weights | {"bias": first + second}}


def checked_arrays(module: Module, kind: str, weights: Weights, layer: str) -> Weights:
    """Our weights as the arrays of `module`, unless it has no place for one that is not zero."""
    if module.stored is None:
        raise ParamError(
            f"Layer {layer!r} is not exported to {module.title}. Name both in exclude=."
        )
    arrays = module.stored(kind, weights)
    for id, value in arrays.items():
        if id not in module.ids and value.any():
            raise ParamError(
                f"Cannot export layer {layer!r}: {module.name!r} has no {id!r}, and ours is not "
                "zero. Export to a module that has this bias, such as linen's GRUCell for a GRU."
            )
    return {id: arrays[id] for id in module.ids}
