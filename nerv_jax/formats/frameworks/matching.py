"""Which of their modules belongs to which of our layers. What is not clear is never guessed."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nerv_jax import layers
from nerv_jax.errors import MissingKeyError, ParamError, listing, nearest
from nerv_jax.formats.frameworks.layouts import RESET_FIRST, Module, Weights
from nerv_jax.graph.network import Network

_KINDS = {
    layers.Embedding: "Embedding",
    layers.Affine: "Affine",
    layers.LSTM: "LSTM",
    layers.GRU: "GRU",
    layers.RNN: "RNN",
    layers.LayerNorm: "LayerNorm",
    layers.Conv1d: "Conv1d",
    layers.CausalConv: "Conv1d",
}


@dataclass(frozen=True, eq=False)
class Part:
    """One of our layers, or one direction of it. Its weights are `[in, out]` whatever it stores."""

    layer: str
    name: str
    kind: str
    ids: Mapping[str, str]
    shapes: Mapping[str, tuple[int, ...]]
    reverse: bool
    transposed: bool
    settings: Mapping[str, Any]

    def turned(self, weights: Weights) -> Weights:
        """From how the layer stores them to `[in, out]`, or back."""
        return weights | {"weight": weights["weight"].T} if self.transposed else weights

    def read(self, module: Module, *, fill_bias: bool = False) -> Weights | None:
        """The weights of `module` as the layer stores them, if they fit it."""
        if self.kind not in module.readings or module.reverse not in (None, self.reverse):
            return None
        weights = self.turned(dict(module.readings[self.kind]))
        if fill_bias and "bias" in self.shapes and self.kind != "LayerNorm":  # or an RMS norm
            weights.setdefault("bias", np.zeros(self.shapes["bias"], np.float32))
        return weights if {s: w.shape for s, w in weights.items()} == self.shapes else None


def in_order(network: Network) -> list[str]:
    """The names of all layers: those that run, in that order, and then the others."""
    return list(dict.fromkeys([*network.plan(None).layers, *network.layers]))


def parts_of(
    network: Network, prefix: str = "", outer: Mapping[str, str] | None = None
) -> Iterator[Part]:
    """The parts that have a counterpart in the frameworks, in the order in which they run."""
    for name in in_order(network):
        layer, full = network.layers[name], prefix + name
        ids = {slot: outer[id] if outer else id for slot, id in layer.param_ids(name).items()}
        if isinstance(inner := getattr(layer, "network", None), Network):
            yield from parts_of(inner, f"{full}.", ids)
            continue
        is_pair = isinstance(layer, layers.Bidirectional)
        cell = layer.cell if isinstance(layer, layers.Bidirectional) else layer
        shapes = {slot: spec.shape for slot, spec in cell.param_specs().items()}
        if type(cell) not in _KINDS or "weight1" in shapes:
            continue
        if isinstance(cell, layers.CausalConv):
            if is_pair or cell.reverse:
                continue
            shapes["weight"] = cell.size, 1, cell.dim
        for way in ("forward.", "backward.") if is_pair else ("",):
            yield Part(
                full,
                f"{full}.{way}"[:-1],
                _KINDS[type(cell)] if getattr(cell, "reset_after", True) else RESET_FIRST,
                {slot: ids[way + slot] for slot in shapes},
                shapes,
                way == "backward." or getattr(cell, "reverse", False),
                getattr(cell, "transposed", False),
                _settings(cell),
            )


def _settings(layer: layers.Layer) -> dict[str, Any]:
    if isinstance(layer, layers.LSTM | layers.GRU):
        return {"activation": "tanh", "recurrent_activation": "sigmoid"}
    if isinstance(layer, layers.CausalConv):
        layer = layers.Conv1d(layer.dim, layer.dim, layer.size, groups=layer.dim)
    if isinstance(layer, layers.Conv1d):
        padding = -layer.offsets[0], layer.offsets[-1]
        return {"stride": 1, "dilation": layer.dilation, "groups": layer.groups, "padding": padding}
    return {
        name: getattr(layer, name) for name in ("activation", "epsilon") if hasattr(layer, name)
    }


def check_names(parts: list[Part], names: Mapping[str, str]) -> None:
    """Refuse a key of `names` that is no layer with a counterpart."""
    known = list(dict.fromkeys(part.layer for part in parts))
    for layer in names:
        if layer not in known:
            raise MissingKeyError(
                f"names= has {layer!r}, which is no embedding, affine, convolution, LSTM, "
                f"GRU, RNN or LayerNorm layer of the network.{nearest(layer, known)}"
            )


def match(parts: list[Part], modules: list[Module], names: Mapping[str, str]) -> dict[Part, Module]:
    """Pairs by `names`, then by equal names, then by shapes and the order of numbered modules."""
    free = sorted(modules, key=_order)
    pairs: dict[Part, Module] = {}
    for part in (part for part in parts if part.layer in names):
        pairs[part] = _named(part, names[part.layer], free)
        free = [module for module in free if module is not pairs[part]]
    left = [part for part in parts if part not in pairs]
    # A module that has a layer's name but other shapes is of no use to any other layer.
    for layer in {part.layer for part in left}:
        own = [part for part in left if part.layer == layer]
        namesakes = [module for module in free if _starts(module.path, layer)]
        if namesakes and not any(_fits(part, module) for part in own for module in namesakes):
            left = [part for part in left if part.layer != layer]
            free = [module for module in free if not _starts(module.path, layer)]
    while left:
        rivals, candidates = _contest(left[0], left, free)
        pairs |= _settle(rivals, candidates)
        left = [part for part in left if part not in rivals]
    return {part: pairs[part] for part in parts if part in pairs}


def _named(part: Part, path: str, free: list[Module]) -> Module:
    under = [module for module in free if _is_under(module, path)]
    if not under:
        paths = sorted({module.path for module in free})
        raise MissingKeyError(
            f"No module {path!r} is left for {part.name!r}.{nearest(path, paths)}"
        )
    for module in under:
        if _fits(part, module):
            return module
    kind, weights = next(iter(under[0].readings.items()))
    raise ParamError(
        f"{part.name!r} is a {part.kind} with {dict(part.shapes)}, but {under[0].name!r} is a "
        f"{kind} with { {slot: w.shape for slot, w in weights.items()} }, or runs the other way. "
        "Change the layer, or names=."
    )


def _fits(part: Part, module: Module) -> bool:
    return part.read(module, fill_bias=True) is not None


def _could_be(part: Part, module: Module) -> bool:
    """Without a name to go by, a missing bias counts as a misfit."""
    return part.read(module, fill_bias=_is_under(module, part.layer)) is not None


def _contest(first: Part, parts: list[Part], free: list[Module]) -> tuple[list[Part], list[Module]]:
    """`first`, and all the parts and modules that compete with it through shared candidates."""
    rivals, size = [first], 0
    while len(rivals) > size:
        size = len(rivals)
        modules = [m for m in free if any(_could_be(part, m) for part in rivals)]
        rivals = [p for p in parts if p is first or any(_could_be(p, m) for m in modules)]
    return rivals, modules


def _settle(parts: list[Part], modules: list[Module]) -> dict[Part, Module]:
    if not modules:
        return {}
    by_name: dict[Part, Module] = {}
    for layer in {part.layer for part in parts}:
        own = [part for part in parts if part.layer == layer]
        by_name |= _paired_in_order(own, [module for module in modules if _is_under(module, layer)])
    left = [part for part in parts if part not in by_name]
    free = [module for module in modules if all(module is not m for m in by_name.values())]
    if not left:
        return by_name
    if len({_family(module) for module in modules}) == 1 and (
        pairs := _paired_in_order(parts, modules)
    ):
        if all(pairs[part] is module for part, module in by_name.items()):
            return pairs
    elif not free:
        return by_name
    elif len({_family(module) for module in free}) == 1 and (pairs := _paired_in_order(left, free)):
        return by_name | pairs
    raise ParamError(
        f"Cannot tell which of the modules {listing(module.name for module in modules)} belongs "
        f"to which of the layers {listing(part.name for part in parts)}: their shapes are equal. "
        f"Say so, as in names={{{left[0].layer!r}: {(free or modules)[0].path!r}}}."
    )


def _paired_in_order(parts: list[Part], modules: list[Module]) -> dict[Part, Module]:
    """Each part with the first module that fits it, if that uses up both; otherwise nothing."""
    pairs, free = {}, list(modules)
    for part in parts:
        fitting = [n for n, module in enumerate(free) if _could_be(part, module)]
        if not fitting:
            return {}
        pairs[part] = free.pop(fitting[0])
    return {} if free else pairs


def _steps(path: str) -> list[str]:
    steps = re.split(r"[./]", path) if path else []
    while steps[:1] in (["params"], ["module"], ["_orig_mod"]):  # linen, DataParallel, compile
        del steps[0]
    return steps


def _is_under(module: Module, path: str) -> bool:
    """A state dict's own names count too, whatever key a checkpoint holds it under."""
    _, _, own_id = module.ids[0].rpartition("/")
    return _starts(module.path, path) or ("." in own_id and _starts(own_id, path))


def _starts(path: str, start: str) -> bool:
    return _steps(path)[: len(_steps(start))] == _steps(start)


def _family(module: Module) -> str:
    """Modules whose names differ only in numbers and direction are taken to run in that order."""
    return module.rank[0] if module.rank else re.sub(r"\d+|forward|backward", "", module.path)


def _order(module: Module) -> tuple[object, ...]:
    numbers = [module.rank[1]] if module.rank else list(map(int, re.findall(r"\d+", module.path)))
    return _family(module), numbers, module.level, bool(module.reverse), "backward" in module.path
