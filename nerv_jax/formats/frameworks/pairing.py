"""A network and a source, matched and checked: the work that import and export share."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nerv_jax.errors import ParamError, listing
from nerv_jax.formats.flow import CELL
from nerv_jax.formats.frameworks import agreement, batch_norms, layouts, matching, our_flow
from nerv_jax.formats.frameworks.exclusions import Exclusions
from nerv_jax.formats.frameworks.keras_layouts import keras_layers
from nerv_jax.formats.frameworks.layouts import Module, Settings
from nerv_jax.formats.frameworks.matching import Part
from nerv_jax.formats.frameworks.sources import Source
from nerv_jax.graph.network import Network

_TRAINING_STATE = re.compile(
    r"(^|/)(optimi[sz]er(_\w+)?|opt_state|_?metrics|rngs?|_?seed_generator(_\d+)?)(/|$)"
)
_HOLDERS_OF_A_MODEL = ("params", "model", "state_dict", "model_state_dict")
_WEIGHT = re.compile(r"^batch_stats/|(weight|bias|kernel|scale|embedding)\w*$")


class Pairing(NamedTuple):
    """`missing` are our ids without a counterpart, and `unused` theirs."""

    pairs: dict[Part, Module]
    missing: tuple[str, ...]
    unused: tuple[str, ...]


def pair(
    function: str,
    network: Network,
    source: Source,
    names: Mapping[str, str],
    excluded: Exclusions,
    *,
    strict: bool,
) -> Pairing:
    """The pairs, unless anything differs or is left over. Only an import folds batch norms."""
    flow = our_flow.flow_of(network)
    their_ids = sorted([*source.arrays, *source.unread])
    steps = (own.name for own in (*flow.steps, *source.flow.steps, *(source.modules or ())))
    excluded.check_used([*network.param_shapes, *network.layers, *their_ids, *steps])
    found = _modules(source, strict)
    modules = [m for m in found if not excluded.covers(m.name, *m.ids)]
    folded = batch_norms.Folded(modules, source.flow, dict(names), {})
    if function == "import_weights":
        folded = batch_norms.folded(modules, source.flow, names, network.layers)
    pairs = matching.match(chosen_parts(network, names, excluded), folded.modules, folded.names)
    folded.check_no_guess(((part.layer, module) for part, module in pairs.items()), names)
    for part, module in pairs.items():
        agreement.check_settings(part, module, strict=strict)

    taken = {id for module in pairs.values() for id in module.ids}
    filled = {id for part in pairs for id in part.ids.values()}
    missing = tuple(id for id in network.param_shapes if id not in filled)
    unused = tuple(id for id in their_ids if id not in taken)
    ours = unexcused(network, missing, excluded)
    excused = {id for module in found if excluded.covers(module.name) for id in module.ids}
    theirs = [id for id in unused if id not in excused and not excluded.covers(id)]
    theirs = within_model(theirs, pairs.values()) if source.modules is None else theirs
    if not pairs or (strict and (ours or theirs)):
        spare = [module for module in folded.modules if module.ids[0] not in taken]
        error = refusal(function, ours, theirs, spare)
        raise error if pairs else ParamError(f"No weight at all has a counterpart: {error}")
    if strict:
        by_name = {part.name: module.name for part, module in pairs.items()}
        agreement.check_flows(flow, folded.flow, by_name, excluded)
    return Pairing(pairs, missing, unused)


def chosen_parts(network: Network, names: Mapping[str, str], excluded: Exclusions) -> list[Part]:
    """Our parts that are not excluded."""
    parts = list(matching.parts_of(network))
    matching.check_names(parts, names)
    return [part for part in parts if not excluded.covers(part.name, *part.ids.values())]


def unexcused(network: Network, ids: tuple[str, ...], excluded: Exclusions) -> list[str]:
    """Those of our `ids` that are not excluded, by themselves or with their layer."""
    owned = network.wiring.param_ids.items()
    excused = {id for name, own in owned if excluded.covers(name) for id in own.values()}
    return [id for id in ids if id not in excused and not excluded.covers(id)]


def _modules(source: Source, strict: bool) -> list[Module]:
    """The flow knows directions and padding best, as an earlier step may reverse or pad."""
    cells = [step for step in source.flow.steps if step.does == CELL and strict]
    ways = {step.name: step.reverse for step in cells if step.reverse is not None}
    padded = {step.name: {"padding": step.padding} for step in source.flow.steps if step.padding}
    return [
        dataclasses.replace(
            m,
            reverse=ways.get(m.name, m.reverse),
            settings={**m.settings, **padded.get(m.name, {})},
        )
        for m in (
            find_modules(source.arrays, source.settings)
            if source.modules is None
            else source.modules
        )
    ]


def find_modules(arrays: Mapping[str, np.ndarray], settings: Settings) -> list[Module]:
    """No array is in two of them: a cell's `kernel` is no linear layer."""
    modules: list[Module] = []
    used: set[str] = set()
    for module in itertools.chain(
        layouts.torch_cells(arrays),
        layouts.flax_cells(arrays),
        batch_norms.batch_norms(arrays, settings),
        keras_layers(arrays, settings),
        layouts.plain_layers(arrays, settings),
        layouts.layer_norms(arrays, settings),
    ):
        if used.isdisjoint(module.ids):
            own = settings.get(module.ids[0], {})
            rank = (own["family"], own["position"]) if "family" in own else None
            modules.append(dataclasses.replace(module, settings=own, rank=rank))
            used.update(module.ids)
    return modules


def within_model(unused: Iterable[str], matched: Collection[Module]) -> list[str]:
    """The unused ids, less what a checkpoint keeps beside its model, as the optimiser's state."""
    places = [module.ids[0].partition("/") for module in matched]
    sections = {section for section, _, _ in places}
    is_checkpoint = all(
        slash and (section in _HOLDERS_OF_A_MODEL or "." in rest) for section, slash, rest in places
    )

    def is_beside(id: str) -> bool:
        is_apart = is_checkpoint and id.partition("/")[0] not in sections
        return bool(_TRAINING_STATE.search(id)) or (is_apart and not _WEIGHT.search(id))

    return [id for id in unused if not is_beside(id)]


def refusal(
    function: str, ours: Sequence[str], theirs: Sequence[str], spare: Sequence[Module]
) -> ParamError:
    """The error for our ids and theirs that are left, with what their `spare` modules are."""
    sides = [f"{side} {listing(ids)}" for side, ids in (("our", ours), ("their", theirs)) if ids]
    told = [f"{module.title} is {module.as_layer}" for module in spare[:6]]
    paths = {id: module.path for module in spare for id in module.ids}
    owners = dict.fromkeys(
        paths.get(id) or re.sub(r"[./][^./]*$", "", id) for id in (*ours, *theirs)
    )
    return ParamError(
        f"{function} would leave {' and '.join(sides) or 'everything'} unmatched."
        + (f" There, {'; '.join(told)}." if told else "")
        + " Check the layers' kinds, sizes and directions, or give names=. To leave something out "
        f"on purpose, name it: exclude={list(owners)[:6]!r}."
    )
