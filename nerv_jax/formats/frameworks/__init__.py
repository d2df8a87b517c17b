"""Weights to and from PyTorch and Flax, and from Keras. None of them is imported here."""

import logging
import math
import sys
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nerv_jax.errors import NervWarning, ParamError, UsageError, listing
from nerv_jax.files.paths import PathLike
from nerv_jax.formats.api import save_params
from nerv_jax.formats.frameworks import layouts, matching, sources
from nerv_jax.formats.frameworks.finding import find_modules
from nerv_jax.formats.frameworks.layouts import Module, Weights
from nerv_jax.formats.frameworks.matching import Part
from nerv_jax.graph.checks import check_param
from nerv_jax.graph.network import Network
from nerv_jax.params.repo import ParamRepo
from nerv_jax.params.trees import repo_to_tree


@dataclass(frozen=True)
class ImportReport:
    """What `import_weights` did.

    Attributes:
        matched: our layer to their module.
        missing: our parameter ids that got no value.
        unused: their ids that went nowhere.
    """

    matched: Mapping[str, str]
    missing: tuple[str, ...]
    unused: tuple[str, ...]


def import_weights(
    network: Network, source: Any, names: Mapping[str, str] | None = None, *, strict: bool = False
) -> tuple[ParamRepo, ImportReport]:
    """Host parameters for the embedding, affine, recurrent and norm layers, and a report.

    `source` is a PyTorch module, state dict or nested checkpoint, linen variables, an NNX module or
    state, a Keras model, or a file of one of these. Layers find their modules by name, or else by
    shape; `names` (our layer to their module) settles what is ambiguous. Whatever is left unmatched
    gives a warning, or with `strict` an error; `network.init(key, params)` draws the parameters
    that are missing.
    """
    arrays, settings = sources.read_source(source)
    if all(id.endswith("/value") for id in arrays):  # as Orbax saves an NNX state
        arrays = {id.removesuffix("/value"): value for id, value in arrays.items()}
    arrays = _with_trained_matrices(arrays)
    modules = find_modules(arrays, settings)
    pairs = matching.match(_parts(network), modules, names or {})
    for part, module in pairs.items():
        _check_settings(part, module, strict)
    values: Weights = {}
    for part, module in pairs.items():
        for slot, value in (part.read(module, fill_bias=True) or {}).items():
            if not np.array_equal(values.setdefault(part.ids[slot], value), value, equal_nan=True):
                raise ParamError(
                    f"Layer {part.name!r} shares {part.ids[slot]!r} with another layer, but "
                    f"{module.name!r} has weights of its own. Untie the layers."
                )
    missing, unused = _unmatched(network, arrays, pairs)
    spare = [module for module in modules if not any(module is m for m in pairs.values())]
    if not pairs:
        _report_nothing(missing, unused, spare, strict)
    elif strict and (missing or _within_model(unused, pairs, spare)):
        left = _left_over("import_weights", missing, _within_model(unused, pairs, spare))
        raise ParamError(f"{left}{_described(spare)} Change the network, or give names=.")
    elif missing or unused:
        left = _left_over("import_weights", missing, unused)
        warnings.warn(left + _described(spare if missing else []), NervWarning, stacklevel=2)
    matched = {part.name: module.name for part, module in pairs.items()}
    return ParamRepo(values), ImportReport(matched, missing, unused)


def export_weights(
    network: Network,
    params: Mapping[str, Any],
    path: PathLike | None = None,
    *,
    like: Any = None,
    names: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> Any:
    """The weights of `network` that `import_weights` covers, in PyTorch's or Flax's layout.

    Without `like` the result is a PyTorch state dict of NumPy arrays, with a module for each layer.
    `names` renames these, and recurrent layers given one name become one stacked module.

    `like` is a model or a state of PyTorch or Flax, and is matched as by `import_weights`. The
    result then has its ids and structure (for an NNX module, its state of parameters).

    With `path`, such as a `.safetensors` file for PyTorch, the result is also saved.
    """
    if like is None:
        arrays = _new_state_dict(network, params, names or {})
    else:
        given, settings = sources.read_source(like)
        arrays = _with_trained_matrices(given)
        pairs = matching.match(_parts(network), find_modules(arrays, settings), names or {})
        for part, module in pairs.items():
            weights = _weights(network, params, part)
            arrays |= layouts.checked_arrays(module, part.kind, weights, part.name)
        _warn("export_weights", *_unmatched(network, arrays, pairs))
        arrays |= {raw: arrays[id] for id, raw in sources.weight_dropped(given).items()}
        arrays = {id: arrays[id] for id in given}
    arrays = {id: np.array(value, order="C") for id, value in arrays.items()}
    if path is not None:
        save_params(path, arrays, overwrite=overwrite)
    if like is None or sources.torch_tensors(like) is not None:
        return arrays
    return repo_to_tree(ParamRepo(arrays), sources.pytree(like))


def _with_trained_matrices(arrays: Weights) -> Weights:
    dropped = sources.weight_dropped(arrays)
    plain = {id: value for id, value in arrays.items() if id not in dropped.values()}
    return plain | {id: arrays[raw] for id, raw in dropped.items()}


def _check_settings(part: Part, module: Module, strict: bool) -> None:
    for name, ours in part.settings.items():
        theirs: Any = module.settings.get(name, ours)
        theirs = "identity" if theirs == "linear" else theirs
        if math.isclose(ours, theirs, rel_tol=1e-6) if name == "epsilon" else ours == theirs:
            continue
        can_change = part.kind in ("RNN", "LayerNorm")
        message = (
            f"{module.name!r} has {name}={theirs!r} and our {part.name!r} has {ours!r}, so their "
            "outputs would differ. "
        ) + ("Give the layer that value." if can_change else "Write it as a layers.Recurrent.")
        if strict or name != "epsilon":
            raise ParamError(message)
        warnings.warn(message, NervWarning, stacklevel=3)


def _parts(network: Network) -> list[Part]:
    if not isinstance(network, Network):
        raise UsageError(f"The first argument must be a Network, not a {type(network).__name__}.")
    return list(matching.parts_of(network))


def _new_state_dict(
    network: Network, params: Mapping[str, Any], names: Mapping[str, str]
) -> Weights:
    parts = _parts(network)
    matching.check_names(parts, names)
    parts = [part for part in parts if part.kind != layouts.RESET_FIRST]  # PyTorch has none
    paths = {part: names.get(part.layer, part.layer) for part in parts}
    arrays: Weights = {}
    levels: Counter[tuple[str, bool]] = Counter()
    for part, path in paths.items():
        suffix = f"_l{levels[path, part.reverse]}"
        levels[path, part.reverse] += 1
        if part.reverse and any(paths[other] == path and not other.reverse for other in parts):
            suffix += "_reverse"
        weights = _weights(network, params, part)
        own = layouts.torch_arrays(path and f"{path}.", suffix, part.kind, weights)
        if not arrays.keys().isdisjoint(own):
            raise UsageError(f"Two layers are named {path!r}, and only recurrent layers stack.")
        arrays |= own
    exported = {id for part in parts for id in part.ids.values()}
    _warn("export_weights", tuple(id for id in network.param_shapes if id not in exported), ())
    return arrays


def _weights(network: Network, params: Mapping[str, Any], part: Part) -> Weights:
    for id in part.ids.values():
        check_param(network.wiring, id, params[id])
    own = {slot: np.asarray(params[id]).reshape(part.shapes[slot]) for slot, id in part.ids.items()}
    return part.turned(own)


def _unmatched(
    network: Network, arrays: Weights, pairs: Mapping[Part, Module]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    ours = {id for part in pairs for id in part.ids.values()}
    theirs = {id for module in pairs.values() for id in module.ids}
    return (
        tuple(id for id in network.param_shapes if id not in ours),
        tuple(id for id in sorted(arrays) if id not in theirs),
    )


def _within_model(
    unused: tuple[str, ...], pairs: Mapping[Part, Module], spare: list[Module]
) -> tuple[str, ...]:
    """The unused ids, less what a checkpoint keeps beside its model, as the optimiser's state."""
    sections = {module.ids[0].partition("/")[0] for module in pairs.values()}
    if any("/" not in module.ids[0] for module in pairs.values()):
        return unused
    layers = {id for module in spare for id in module.ids}
    return tuple(id for id in unused if id in layers or id.partition("/")[0] in sections)


def _report_nothing(
    missing: tuple[str, ...], unused: tuple[str, ...], spare: list[Module], strict: bool
) -> None:
    message = (
        "import_weights matched no weight at all, so the network would keep its random ones. "
        f"{_left_over('It', missing, unused)}{_described(spare)} Check the layers' kinds and sizes."
    )
    if strict:
        raise ParamError(message)
    # Released programs go on after this, so it is no error. But those who filter the warning of a
    # partial import must still see it, and so must those who met it once before.
    logging.getLogger("nerv_jax").error("import_weights imported nothing.")
    caller = sys._getframe(2)
    warnings.warn_explicit(
        f"{message} Give strict=True to make this an error.",
        NervWarning,
        caller.f_code.co_filename,
        caller.f_lineno,
    )


def _described(modules: list[Module]) -> str:
    told = [f"{module.name!r} is {module.as_layer}" for module in modules[:6]]
    return f" Their {'; '.join(told)}." if told else ""


def _left_over(function: str, ours: tuple[str, ...], theirs: tuple[str, ...]) -> str:
    sides = [f"{side} {listing(ids)}" for side, ids in (("our", ours), ("their", theirs)) if ids]
    return f"{function} left {' and '.join(sides) or 'nothing'} unmatched."


def _warn(function: str, ours: tuple[str, ...], theirs: tuple[str, ...]) -> None:
    if ours or theirs:
        warnings.warn(_left_over(function, ours, theirs), NervWarning, stacklevel=3)
