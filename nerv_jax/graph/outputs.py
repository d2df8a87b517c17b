"""Which layers stand behind a network's outputs."""

from nerv_jax.graph.connections import OUTPUT, End
from nerv_jax.graph.nested import Nested, NestedFrames
from nerv_jax.graph.planned import Planned
from nerv_jax.layers.base import Layer
from nerv_jax.layers.losses import Loss, Penalty


def maker_of(network: Planned, source: End) -> Layer | None:
    """The layer that computes a port, looking into nested networks."""
    layer = network.wiring.layers.get(source.layer)
    if isinstance(layer, Nested | NestedFrames):
        return maker_of(layer.network, layer.network.wiring.feeds[OUTPUT][source.port].source)
    return layer


def output_makers(network: Planned) -> dict[str, Layer | None]:
    """The layer that computes each `<output>[k]`."""
    feeds = enumerate(network.wiring.feeds[OUTPUT], start=1)
    return {f"{OUTPUT}[{number}]": maker_of(network, feed.source) for number, feed in feeds}


def prediction_ports(network: Planned) -> list[str]:
    """The network's outputs, with what each loss layer judges in place of its loss."""
    wiring, ports = network.wiring, []
    for number, feed in enumerate(wiring.feeds[OUTPUT], start=1):
        layer = wiring.layers.get(feed.source.layer)
        if isinstance(layer, Loss):
            ports.append(str(wiring.feeds[feed.source.layer][0].source))
        elif not isinstance(layer, Penalty):
            ports.append(str(feed.source) if layer and not feed.delay else f"{OUTPUT}[{number}]")
    return list(dict.fromkeys(ports))
