"""A `Network` from NERV's layer table and connection list."""

from collections.abc import Mapping, Sequence
from typing import Any

from nerv_jax.errors import MissingKeyError, WiringError, listing, nearest
from nerv_jax.graph.connections import INPUT, OUTPUT
from nerv_jax.graph.network import Network
from nerv_jax.graph.param_checks import check_param
from nerv_jax.layers import Identity, Layer
from nerv_jax.toolkits.nerv.network.cells import BODIES
from nerv_jax.toolkits.nerv.network.simple import BUILDERS, Globals
from nerv_jax.toolkits.nerv.network.specs import (
    SUB_LAYERS,
    Link,
    Port,
    Spec,
    read_layers,
    read_links,
)

_GRAPHS = ("nerv.DAGLayer", "nerv.GraphLayer")
_Widths = Sequence[int] | None


def nerv_network(
    layers: Mapping[str, Mapping[str, Any]],
    connections: Sequence[Sequence[Any]] | Mapping[str, str],
    *,
    params: Mapping[str, Any] | None = None,
    dropout_rate: float = 0.0,
    dim_in: Sequence[int] | None = None,
    dim_out: Sequence[int] | None = None,
) -> Network:
    """The network that NERV's tables describe, with the parameter ids of its chunk files.

    Args:
        layers: `{class: {id: settings}}`, with NERV's class names, `dim_in`, `dim_out` and
            `params` (slot to id). Settings may also be the older pair `[params, settings]`.
        connections: `(source, target, shift)` triples, or `{source: target}`.
        params: the model's parameters. If given, all that the layers name must be there, with
            fitting shapes; a `SelectLinearLayer` takes its number of words from them.
        dropout_rate: NERV's global setting of that name.
        dim_in, dim_out: the widths of the graph's own ports, to be checked.

    As in NERV, a `SoftmaxCELayer` gives the log-likelihood, which is the negative of a loss.
    """
    flat = _FlatGraph(Globals(dropout_rate, params or {}))
    flat.add_graph("", read_layers(layers), read_links(connections), dim_in, dim_out)
    links = flat.without_borders()
    network = Network(flat.layers, [(str(source), str(to), shift) for source, to, shift in links])
    if params is not None:
        if absent := [id for id in network.param_shapes if id not in params]:
            raise MissingKeyError(
                f"The layers need {listing(absent)}, which params lacks."
                f"{nearest(absent[0], params)} Bind each slot to its id in the layer's params."
            )
        for id in network.param_shapes:
            check_param(network.wiring, id, params[id])
    return network


class _FlatGraph:
    """Nested graphs unfolded into one, so that the schedule sees every cycle whole.

    The layer `b` inside `a` is named `a.b`. Each port of `a` first becomes an identity layer.
    """

    def __init__(self, given: Globals) -> None:
        self.layers: dict[str, Layer] = {}
        self._given = given
        self._links: list[Link] = []
        self._borders: set[str] = set()

    def add_graph(
        self, prefix: str, specs: dict[str, Spec], links: list[Link], ins: _Widths, outs: _Widths
    ) -> None:
        def end(port: Port, is_source: bool) -> tuple[Port, int | None]:
            """Where `port` is in the flat graph, and its declared width."""
            if port.layer == (INPUT if is_source else OUTPUT):
                widths = ins if is_source else outs
                flat = Port(f"{prefix}{port}", 1) if prefix else port
            elif port.layer in specs:
                widths = specs[port.layer].dim_out if is_source else specs[port.layer].dim_in
                name = prefix + port.layer
                flat = Port(name, 1 if is_source else port.number)
                if specs[port.layer].kind not in BUILDERS:
                    flat = Port(f"{name}.{Port(OUTPUT if is_source else INPUT, port.number)}", 1)
            else:
                raise WiringError(f"'{prefix}{port}' names no layer.{nearest(port.layer, specs)}")
            if widths is not None and not 1 <= port.number <= len(widths):
                side = "source" if is_source else "target"
                raise WiringError(f"There is no {side} {prefix}{port}: it has {len(widths)} such.")
            return flat, widths[port.number - 1] if widths else None

        for link in links:
            (source, given), (target, taken) = end(link.source, True), end(link.target, False)
            if given and taken and given != taken:
                raise WiringError(
                    f"Width mismatch: {prefix}{link.source} gives {given}, but "
                    f"{prefix}{link.target} takes {taken}. Correct dim_out or dim_in."
                )
            self._links.append(Link(source, target, link.shift))
        connected = {port.layer for link in links for port in (link.source, link.target)}
        for id, spec in specs.items():
            if id in connected:
                self._add_layer(prefix + id, spec)

    def without_borders(self) -> list[Link]:
        """The links, less the identity layers that are fed once and without a shift."""
        links = self._links
        for name in sorted(self._borders):
            feeds = [link for link in links if link.target.layer == name]
            if len(feeds) == 1 and not feeds[0].shift and feeds[0].source.layer != name:
                del self.layers[name]
                links = [
                    link._replace(source=feeds[0].source) if link.source.layer == name else link
                    for link in links
                    if link.target.layer != name
                ]
        return links

    def _add_layer(self, name: str, spec: Spec) -> None:
        if spec.kind in BUILDERS:
            layer = BUILDERS[spec.kind](spec, self._given)
            if spec.bound and not layer.param_specs():
                raise spec.refusal("has no parameters, so remove its params")
            self._put(name, layer)
            return
        if spec.kind in BODIES:
            body = BODIES[spec.kind](spec)
            specs, links = body.specs, body.links
        elif spec.kind in _GRAPHS:
            tables = [spec.settings[key] for key in SUB_LAYERS if key in spec.settings]
            if not tables or "connections" not in spec.settings:
                raise spec.refusal("needs sub_layers (or lrepo) and connections")
            specs, links = read_layers(tables[0]), read_links(spec.settings["connections"])
        else:
            hint = nearest(spec.kind, [*BUILDERS, *BODIES, *_GRAPHS])
            raise WiringError(f"Layer {spec.id!r} has the unknown class {spec.kind!r}.{hint}")
        for side, widths in ((INPUT, spec.dim_in), (OUTPUT, spec.dim_out)):
            for number, width in enumerate(widths, start=1):
                self._borders.add(border := f"{name}.{Port(side, number)}")
                self._put(border, Identity(width))
        self.add_graph(f"{name}.", specs, links, spec.dim_in, spec.dim_out)

    def _put(self, name: str, layer: Layer) -> None:
        if name in self.layers:
            raise WiringError(f"{name!r} names a layer and a sub-layer of another. Rename one.")
        self.layers[name] = layer
