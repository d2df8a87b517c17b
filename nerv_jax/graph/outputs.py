"""Which layers stand behind a network's outputs."""

from nerv_jax.errors import WiringError
from nerv_jax.graph.connections import OUTPUT, End
from nerv_jax.graph.nested import Nested, NestedFrames
from nerv_jax.graph.planned import Planned
from nerv_jax.layers.activations import Identity, Softmax
from nerv_jax.layers.base import Layer
from nerv_jax.layers.dropout import Dropout
from nerv_jax.layers.losses import Loss, LossOfLogits, Penalty, SoftmaxCrossEntropy


def maker_of(network: Planned, source: End) -> Layer | None:
    """The layer that computes a port, looking into nested networks."""
    layer = network.wiring.layers.get(source.layer)
    if isinstance(layer, Nested | NestedFrames):
        return maker_of(layer.network, layer.network.wiring.feeds[OUTPUT][source.port].source)
    return layer


def check_logits(network: Planned) -> None:
    """Refuse a softmax before a loss that takes its own, and one class, whose loss is always 0."""
    wiring = network.wiring
    for name, layer in wiring.layers.items():
        if not isinstance(layer, LossOfLogits) or layer.literal:
            continue
        source, passed = wiring.feeds[name][0].source, set()
        if isinstance(layer, SoftmaxCrossEntropy) and wiring.widths.get(source) == 1:
            raise WiringError(
                f"Layer {name!r} has one class, so its loss is always 0. For yes or no, give it "
                "two logits."
            )
        while (
            isinstance(wiring.layers.get(source.layer), Identity | Dropout) and source not in passed
        ):
            passed.add(source)
            source = wiring.feeds[source.layer][0].source
        if isinstance(maker_of(network, source), Softmax):
            raise WiringError(
                f"Layer {name!r} takes logits, but {source.layer!r} gives it a softmax's output, "
                "which it would normalise again. Feed it what that softmax gets. If both are "
                f"meant, as to resume such a run, give {name!r} literal=True."
            )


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
