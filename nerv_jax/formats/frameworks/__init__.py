"""Weights to and from PyTorch and Flax, and from Keras and ONNX. None is imported here."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nerv_jax.errors import ParamError, UsageError, listing
from nerv_jax.files.paths import PathLike
from nerv_jax.formats.api import save_params
from nerv_jax.formats.frameworks import layouts, pairing, sources
from nerv_jax.formats.frameworks.exclusions import Exclusions
from nerv_jax.formats.frameworks.layouts import Weights
from nerv_jax.formats.frameworks.matching import Part
from nerv_jax.graph.network import Network
from nerv_jax.graph.param_checks import check_param
from nerv_jax.params.ids import Patterns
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
    network: Network,
    source: Any,
    names: Mapping[str, str] | None = None,
    *,
    exclude: Patterns | None = None,
    strict: bool = True,
) -> tuple[ParamRepo, ImportReport]:
    """Host parameters with which `network` gives the outputs of `source`, and a report.

    `source` is a PyTorch module, state dict or nested checkpoint, linen variables, an NNX module or
    state, a Keras model, a file of one of these, or an ONNX file. Layers find their modules by
    name, or else by shape; `names` (our layer to their module) settles what is ambiguous. A batch
    norm is folded into the layer beside it; `names={"conv": "conv+bn"}` says which, if need be.

    A weight without a counterpart is an error, and so is any difference that the source shows,
    unless `exclude` names the layer, ours or theirs. `strict=False` takes the layers that match,
    whatever lies around them. `network.init(key, params)` draws the parameters that are missing.
    """
    _check_network(network)
    found = sources.read_source(source)
    if all(id.endswith("/value") for id in found.arrays):  # as Orbax saves an NNX state
        found = found._replace(arrays={id[: -len("/value")]: x for id, x in found.arrays.items()})
    if found.modules is None:
        arrays = sources.without_weight_norm(_with_trained_matrices(found.arrays))
        found = found._replace(arrays=arrays)
    pairs, missing, unused = pairing.pair(
        "import_weights", network, found, names or {}, Exclusions(exclude), strict=strict
    )
    values: Weights = {}
    for part, module in pairs.items():
        for slot, value in (part.read(module, fill_bias=True) or {}).items():
            value = value.reshape(network.param_shapes[part.ids[slot]])
            if not np.array_equal(values.setdefault(part.ids[slot], value), value, equal_nan=True):
                raise ParamError(
                    f"Layer {part.name!r} shares {part.ids[slot]!r} with another layer, but "
                    f"{module.name!r} has weights of its own. Untie the layers."
                )
    matched = {part.name: module.name for part, module in pairs.items()}
    return ParamRepo(values), ImportReport(matched, missing, unused)


def export_weights(
    network: Network,
    params: Mapping[str, Any],
    path: PathLike | None = None,
    *,
    like: Any = None,
    names: Mapping[str, str] | None = None,
    exclude: Patterns | None = None,
    strict: bool = True,
    overwrite: bool = False,
) -> Any:
    """The weights of `network` in PyTorch's or Flax's layout.

    Without `like` the result is a PyTorch state dict of NumPy arrays, with a module for each layer.
    `names` renames these, and recurrent layers given one name become one stacked module.

    `like` is a model or a state of PyTorch or Flax, and is matched and checked as by
    `import_weights`. The result then has its ids and structure (for an NNX module, its state of
    parameters), and its own values wherever `exclude` or `strict=False` leaves a gap.

    With `path`, such as a `.safetensors` file for PyTorch, the result is also saved.
    """
    _check_network(network)
    excluded = Exclusions(exclude)
    if like is None:
        arrays = _new_state_dict(network, params, names or {}, excluded, strict)
    else:
        given = sources.read_source(like)
        if given.modules is not None:
            raise UsageError("Weights are not put into an ONNX file. nj.export writes a new one.")
        arrays = _with_trained_matrices(given.arrays)
        found = given._replace(arrays=arrays)
        paired = pairing.pair(
            "export_weights", network, found, names or {}, excluded, strict=strict
        )
        for part, module in paired.pairs.items():
            weights = _weights(network, params, part)
            arrays |= layouts.checked_arrays(module, part.kind, weights, part.name)
        arrays |= {raw: arrays[id] for id, raw in sources.weight_dropped(given.arrays).items()}
        arrays = {id: arrays[id] for id in given.arrays}
        _check_ties(like, arrays)
    arrays = {id: np.array(value, order="C") for id, value in arrays.items()}
    if path is not None:
        save_params(path, arrays, overwrite=overwrite)
    if like is None or sources.torch_tensors(like) is not None:
        return arrays
    return repo_to_tree(ParamRepo(arrays), sources.pytree(like))


def _check_network(network: Network) -> None:
    if not isinstance(network, Network):
        raise UsageError(f"The first argument must be a Network, not a {type(network).__name__}.")


def _with_trained_matrices(arrays: Weights) -> Weights:
    dropped = sources.weight_dropped(arrays)
    plain = {id: value for id, value in arrays.items() if id not in dropped.values()}
    return plain | {id: arrays[raw] for id, raw in dropped.items()}


def _check_ties(like: Any, arrays: Weights) -> None:
    for id, first in sources.tied(like).items():
        if not np.array_equal(arrays[id], arrays[first], equal_nan=True):
            raise ParamError(
                f"Their {id!r} and {first!r} are one tensor, which would get two different values. "
                "Untie them there, or tie our layers."
            )


def _new_state_dict(
    network: Network,
    params: Mapping[str, Any],
    names: Mapping[str, str],
    excluded: Exclusions,
    strict: bool,
) -> Weights:
    excluded.check_used([*network.layers, *network.param_shapes])
    parts = list(filter(_is_in_pytorch, pairing.chosen_parts(network, names, excluded)))
    exported = {id for part in parts for id in part.ids.values()}
    missing = tuple(id for id in network.param_shapes if id not in exported)
    if (lost := pairing.unexcused(network, missing, excluded)) and (strict or not parts):
        raise ParamError(
            f"Cannot export {listing(lost)}: PyTorch has no module that computes their layer, as "
            "for peepholes or reset_after=False. Name the layer in exclude= to leave it out, or "
            "export the whole model to ONNX."
        )
    paths = {part: names.get(part.layer, part.layer) for part in parts}
    arrays: Weights = {}
    levels: Counter[tuple[str, bool]] = Counter()
    first_levels: dict[str, Part] = {}
    for part, path in paths.items():
        suffix = f"_l{levels[path, part.reverse]}"
        levels[path, part.reverse] += 1
        if part.reverse and any(paths[other] == path and not other.reverse for other in parts):
            suffix += "_reverse"
        weights = _weights(network, params, part)
        own = layouts.torch_arrays(path and f"{path}.", suffix, part.kind, weights)
        first = first_levels.setdefault(path, part)
        is_alike = (first.kind, first.settings) == (part.kind, part.settings)
        if not (is_alike and arrays.keys().isdisjoint(own)):
            raise UsageError(
                f"Two layers are named {path!r}, and only recurrent layers of one kind stack."
            )
        arrays |= own
    return arrays


def _is_in_pytorch(part: Part) -> bool:
    activation = part.settings.get("activation", "tanh")
    is_plain = part.kind != layouts.RESET_FIRST and "peepholes" not in part.shapes
    return is_plain and activation in ("tanh", "relu")


def _weights(network: Network, params: Mapping[str, Any], part: Part) -> Weights:
    for id in part.ids.values():
        check_param(network.wiring, id, params[id])
    own = {slot: np.asarray(params[id]).reshape(part.shapes[slot]) for slot, id in part.ids.items()}
    return part.turned(own)
