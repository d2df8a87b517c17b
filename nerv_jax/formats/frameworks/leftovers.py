"""What found no counterpart, and whether a model is complete without it."""

import re
from collections.abc import Collection, Iterable, Sequence

from nerv_jax.errors import ParamError, listing
from nerv_jax.formats.frameworks.layouts import Module

_TRAINING_STATE = re.compile(
    r"(^|/)(optimi[sz]er(_\w+)?|opt_state|_?metrics|rngs?|_?seed_generator(_\d+)?)(/|$)"
)
_HOLDERS_OF_A_MODEL = ("params", "model", "state_dict", "model_state_dict")
_WEIGHT = re.compile(r"^batch_stats/|(weight|bias|kernel|scale|embedding)\w*$")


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
    owners = dict.fromkeys(re.sub(r"[./][^./]*$", "", id) for id in (*ours, *theirs))
    return ParamError(
        f"{function} would leave {' and '.join(sides) or 'everything'} unmatched."
        + (f" There, {'; '.join(told)}." if told else "")
        + " Check the layers' kinds, sizes and directions, or give names=. To leave something out "
        f"on purpose, name it: exclude={list(owners)[:6]!r}."
    )
