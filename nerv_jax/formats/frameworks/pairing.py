"""A network and a source, matched and checked: the work that import and export share."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from nerv_jax.errors import ParamError
from nerv_jax.formats.flow import CELL
from nerv_jax.formats.frameworks import agreement, leftovers, matching, our_flow
from nerv_jax.formats.frameworks.exclusions import Exclusions
from nerv_jax.formats.frameworks.finding import find_modules
from nerv_jax.formats.frameworks.layouts import Module
from nerv_jax.formats.frameworks.matching import Part
from nerv_jax.formats.frameworks.sources import Source
from nerv_jax.graph.network import Network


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
    """The pairs, unless anything differs or is left over. `function` is for messages."""
    flow = our_flow.flow_of(network)
    their_ids = sorted([*source.arrays, *source.unread])
    steps = (step.name for step in (*flow.steps, *source.flow.steps))
    excluded.check_used([*network.param_shapes, *network.layers, *their_ids, *steps])
    modules = [m for m in _modules(source, strict) if not excluded.covers(m.name, *m.ids)]
    pairs = matching.match(chosen_parts(network, names, excluded), modules, names)
    for part, module in pairs.items():
        agreement.check_settings(part, module, strict=strict)

    taken = {id for module in pairs.values() for id in module.ids}
    filled = {id for part in pairs for id in part.ids.values()}
    missing = tuple(id for id in network.param_shapes if id not in filled)
    unused = tuple(id for id in their_ids if id not in taken)
    ours = unexcused(network, missing, excluded)
    theirs = leftovers.within_model(
        (id for id in unused if not excluded.covers(id)), pairs.values()
    )
    if not pairs or (strict and (ours or theirs)):
        spare = [module for module in modules if module.ids[0] not in taken]
        error = leftovers.refusal(function, ours, theirs, spare)
        raise error if pairs else ParamError(f"No weight at all has a counterpart: {error}")
    if strict:
        by_name = {part.name: module.name for part, module in pairs.items()}
        agreement.check_flows(flow, source.flow, by_name, excluded)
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
    """The flow knows a cell's direction best, as an earlier one may have reversed its input."""
    cells = [step for step in source.flow.steps if step.does == CELL and strict]
    ways = {step.name: step.reverse for step in cells if step.reverse is not None}
    modules = find_modules(source.arrays, source.settings)
    return [dataclasses.replace(m, reverse=ways.get(m.name, m.reverse)) for m in modules]
