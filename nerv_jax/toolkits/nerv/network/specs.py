"""NERV's layer tables and connection lists, checked and brought to one form."""

import difflib
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nerv_jax.errors import NervWarning, WiringError, listing
from nerv_jax.graph.connections import as_connection

SUB_LAYERS = ("sub_layers", "lrepo", "layer_repo")

_SETTINGS = (
    *SUB_LAYERS, "dim_in", "dim_out", "params", "connections", "lambda", "compressed", "clip",
    "cell_dim", "activation", "param_type", "pr", "vocab",
)  # fmt: skip


@dataclass(frozen=True)
class Spec:
    """One layer of a table. `bound` maps a slot to a parameter id."""

    kind: str
    id: str
    dim_in: tuple[int, ...]
    dim_out: tuple[int, ...]
    bound: Mapping[str, str]
    settings: Mapping[str, Any]

    def refusal(self, cause: str) -> WiringError:
        return WiringError(f"Layer {self.id!r} ({self.kind}) {cause}.")

    def expect(self, dim_in: Sequence[int], dim_out: Sequence[int]) -> None:
        """Refuse widths other than these, which follow from the kind of layer."""
        if (self.dim_in, self.dim_out) != (tuple(dim_in), tuple(dim_out)):
            raise self.refusal(
                f"has dim_in={list(self.dim_in)} and dim_out={list(self.dim_out)}, but needs "
                f"dim_in={list(dim_in)} and dim_out={list(dim_out)}"
            )


class Port(NamedTuple):
    layer: str
    number: int  # from 1

    def __str__(self) -> str:
        return f"{self.layer}[{self.number}]"


class Link(NamedTuple):
    source: Port
    target: Port
    shift: int


def read_layers(table: Any) -> dict[str, Spec]:
    """The layers of `{class: {id: settings}}` by id. Settings may be `[params, settings]`."""
    groups = table.values() if isinstance(table, Mapping) else [None]
    if not all(isinstance(group, Mapping) for group in groups):
        raise WiringError(
            "A NERV layer table maps class to id to settings, as in "
            "{'nerv.SigmoidLayer': {'s0': {'dim_in': [3], 'dim_out': [3]}}}."
        )
    specs: dict[str, Spec] = {}
    for kind, group in table.items():
        for id, settings in group.items():
            if id in specs:
                raise WiringError(f"The id {id!r} names a {specs[id].kind} and a {kind}.")
            specs[id] = _spec(kind, id, settings)
    return specs


def read_links(connections: Any) -> list[Link]:
    """The connections of `{source: target}` or `[(source, target, shift), ...]`."""
    links = []
    if not isinstance(connections, Mapping | list | tuple):
        raise WiringError("NERV's connections are a list of (source, target, shift), or a dict.")
    for item in connections.items() if isinstance(connections, Mapping) else connections:
        source, target, shift, initial = as_connection(item)
        if initial is not None:
            raise WiringError(f"{item!r} is no NERV connection. Write (source, target, shift).")
        links.append(Link(_port(source), _port(target), shift))
    return links


def _spec(kind: str, id: str, settings: Any) -> Spec:
    is_pair = isinstance(settings, list | tuple) and len(settings) == 2
    bound, settings = settings if is_pair else (None, settings)
    if not isinstance(settings, Mapping):
        raise WiringError(f"The settings of layer {id!r} must be a dict, or [params, settings].")
    bound = bound or settings.get("params") or {}
    if not isinstance(bound, Mapping) or not all(isinstance(v, str) for v in bound.values()):
        raise WiringError(f"The params of layer {id!r} must map slots to ids: {{'ltp': 'w0'}}.")
    for key in ("dim_in", "dim_out"):
        widths = settings.get(key)
        if not isinstance(widths, list | tuple) or not widths or not all(map(_is_width, widths)):
            raise WiringError(f"Layer {id!r} needs {key}, a list of one width a port, such as [3].")
    _check_names(kind, id, settings)
    dim_in, dim_out = (tuple(map(int, settings[key])) for key in ("dim_in", "dim_out"))
    return Spec(kind, id, dim_in, dim_out, bound, settings)


def _check_names(kind: str, id: str, settings: Mapping[str, Any]) -> None:
    """NERV passes over a setting that it does not know, but a mistyped one was meant to count."""
    if settings.get("activation") and not kind.endswith("RNNLayer"):
        raise WiringError(
            f"Layer {id!r} ({kind}) takes no activation. Connect one as a layer of its own."
        )
    unknown = [key for key in settings if key not in _SETTINGS]
    for key in unknown:
        if meant := difflib.get_close_matches(str(key).lower(), _SETTINGS, n=1, cutoff=0.7):
            raise WiringError(f"Layer {id!r} has no setting {key!r}. Did you mean {meant[0]!r}?")
    if unknown:
        warnings.warn(f"Layer {id!r}: {listing(unknown)} is ignored.", NervWarning, stacklevel=2)


def _is_width(value: Any) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool) and value > 0


def _port(name: str) -> Port:
    numbered = re.fullmatch(r"(.+)\[([0-9]{1,9})\]", name)
    return Port(numbered[1], int(numbered[2])) if numbered else Port(name, 1)
