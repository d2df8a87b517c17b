"""Weights to and from PyTorch and Flax. Neither is imported unless the caller has done so."""

import os
import sys
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nerv_jax.errors import NervWarning, ParamError, UsageError, listing
from nerv_jax.files.paths import PathLike
from nerv_jax.formats.api import load_params, save_params
from nerv_jax.formats.frameworks import layouts, matching
from nerv_jax.formats.frameworks.layouts import Weights
from nerv_jax.formats.frameworks.matching import Part
from nerv_jax.graph.checks import check_param
from nerv_jax.graph.network import Network
from nerv_jax.params.dtypes import NUMBERS
from nerv_jax.params.repo import ParamRepo
from nerv_jax.params.trees import repo_to_tree, tree_to_repo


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
    network: Network, source: Any, names: Mapping[str, str] | None = None
) -> tuple[ParamRepo, ImportReport]:
    """Host parameters for the embedding, affine, LSTM and GRU layers of `network`, and a report.

    `source` is a PyTorch module or state dict, linen variables, an NNX module or state, or a file
    of one of these. Layers find their modules by name, or else by shape; `names` (our layer to
    their module) settles what is ambiguous. Whatever is left unmatched also gives a warning;
    `network.init(key, params)` draws the parameters that are missing.
    """
    arrays = _flat(load_params(source) if isinstance(source, str | os.PathLike) else source)
    if all(id.endswith("/value") for id in arrays):  # as Orbax saves an NNX state
        arrays = {id.removesuffix("/value"): value for id, value in arrays.items()}
    pairs = _match(network, arrays, names)
    values: Weights = {}
    for part, module in pairs.items():
        for slot, value in (part.read(module, fill_bias=True) or {}).items():
            if not np.array_equal(values.setdefault(part.ids[slot], value), value, equal_nan=True):
                raise ParamError(
                    f"Layer {part.name!r} shares {part.ids[slot]!r} with another layer, but "
                    f"{module.name!r} has weights of its own. Untie the layers."
                )
    missing, unused = _unmatched(network, arrays, pairs)
    _warn("import_weights", missing, unused)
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
    """The embedding, affine, LSTM and GRU weights of `network` in PyTorch's or Flax's layout.

    Without `like` the result is a PyTorch state dict of NumPy arrays, with a module for each layer.
    `names` renames these, and recurrent layers given one name become one stacked module.

    `like` is anything that `import_weights` takes but a file, and is matched in the same way. The
    result then has its ids and structure (for an NNX module, its state of parameters).

    With `path`, such as a `.safetensors` file for PyTorch, the result is also saved.
    """
    if like is None:
        arrays = _new_state_dict(network, params, names or {})
    else:
        arrays = _flat(like)
        pairs = _match(network, arrays, names)
        for part, module in pairs.items():
            weights = _weights(network, params, part)
            arrays |= layouts.checked_arrays(module, part.kind, weights, part.name)
        _warn("export_weights", *_unmatched(network, arrays, pairs))
    arrays = {id: np.array(value, order="C") for id, value in arrays.items()}
    if path is not None:
        save_params(path, arrays, overwrite=overwrite)
    if like is None or _torch_tensors(like) is not None:
        return arrays
    return repo_to_tree(ParamRepo(arrays), _pytree(like))


def _match(
    network: Network, arrays: Weights, names: Mapping[str, str] | None
) -> dict[Part, layouts.Module]:
    return matching.match(_parts(network), layouts.find_modules(arrays), names or {})


def _parts(network: Network) -> list[Part]:
    if not isinstance(network, Network):
        raise UsageError(f"The first argument must be a Network, not a {type(network).__name__}.")
    return list(matching.parts_of(network))


def _new_state_dict(
    network: Network, params: Mapping[str, Any], names: Mapping[str, str]
) -> Weights:
    parts = _parts(network)
    matching.check_names(parts, names)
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
    network: Network, arrays: Weights, pairs: Mapping[Part, layouts.Module]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    ours = {id for part in pairs for id in part.ids.values()}
    theirs = {id for module in pairs.values() for id in module.ids}
    return (
        tuple(id for id in network.param_shapes if id not in ours),
        tuple(id for id in sorted(arrays) if id not in theirs),
    )


def _warn(function: str, ours: tuple[str, ...], theirs: tuple[str, ...]) -> None:
    sides = [f"{side} {listing(ids)}" for side, ids in (("our", ours), ("their", theirs)) if ids]
    if sides:
        warnings.warn(
            f"{function} left {' and '.join(sides)} unmatched.", NervWarning, stacklevel=3
        )


def _flat(source: Any) -> Weights:
    if (tensors := _torch_tensors(source)) is not None:
        return {id: _from_torch(tensor) for id, tensor in tensors.items()}
    return {id: np.asarray(value) for id, value in tree_to_repo(_pytree(source)).items()}


def _torch_tensors(source: Any) -> Mapping[str, Any] | None:
    if (torch := sys.modules.get("torch")) is None:
        return None
    state = source.state_dict() if isinstance(source, torch.nn.Module) else source
    if not isinstance(state, Mapping):
        return None
    return {id: value for id, value in state.items() if isinstance(value, torch.Tensor)} or None


def _from_torch(tensor: Any) -> np.ndarray:
    data = tensor.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()
    return data.view(NUMBERS[str(tensor.dtype).removeprefix("torch.")]).reshape(tensor.shape)


def _pytree(source: Any) -> Any:
    nnx = sys.modules.get("flax.nnx")
    return nnx.state(source, nnx.Param) if nnx and isinstance(source, nnx.Module) else source
