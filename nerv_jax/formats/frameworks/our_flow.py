"""The flow of one of our networks. A layer with weights has the name of its `Part`."""

from collections.abc import Sequence

from nerv_jax import layers
from nerv_jax.formats.flow import CELL, CODE, INPUT, WEIGHTS, Flow
from nerv_jax.formats.frameworks.matching import in_order
from nerv_jax.graph import connections
from nerv_jax.graph.connections import OUTPUT, End, Feed
from nerv_jax.graph.network import Network

LOSS_OF_LOGITS = "a loss that includes the softmax"
_WORDS = {
    layers.Identity: "identity", layers.Dropout: "identity", layers.ClipErrors: "identity",
    layers.ReLU: "relu", layers.Tanh: "tanh", layers.Sigmoid: "sigmoid", layers.GELU: "gelu",
    layers.SiLU: "silu", layers.Softmax: "softmax", layers.LogSoftmax: "logsoftmax",
    layers.Concat: "concat", layers.Product: "product",
    layers.SoftmaxCrossEntropy: LOSS_OF_LOGITS, layers.CTC: LOSS_OF_LOGITS,
}  # fmt: skip
# The frameworks have no layer for these, and many ways to write them.
_SPELT_AS_CODE = (
    layers.Lambda, layers.Recurrent, layers.Penalty, layers.STFT, layers.ISTFT, layers.MelBank,
)  # fmt: skip


def flow_of(network: Network) -> Flow:
    """Inner networks are laid out flat."""
    flow = Flow()
    inputs = [flow.add(INPUT, "") for _ in network.wiring.inputs]
    flow.outputs = _network(flow, network, "", inputs)
    return flow


def _network(flow: Flow, network: Network, prefix: str, inputs: Sequence[int]) -> list[int]:
    steps = {End(connections.INPUT, port): step for port, step in enumerate(inputs)}

    def fed(feed: Feed, reader: str) -> int:
        is_late = feed.delay or feed.source not in steps
        return flow.add("a delay", prefix + reader) if is_late else steps[feed.source]

    for name in in_order(network):
        layer = network.layers[name]
        given = [fed(feed, name) for feed in network.wiring.feeds[name]]
        if isinstance(inner := getattr(layer, "network", None), Network):
            made = _network(flow, inner, f"{prefix}{name}.", given)
        elif isinstance(layer, layers.Split) and (halves := _halves(flow, given[0], layer.dims)):
            made = halves
        else:
            made = [_layer(flow, layer, prefix + name, given)] * len(layer.output_ports())
        steps |= {End(name, port): step for port, step in enumerate(made)}
    return [fed(feed, OUTPUT) for feed in network.wiring.feeds[OUTPUT]]


def _halves(flow: Flow, step: int, widths: Sequence[int] = (1, 1)) -> list[int]:
    """The two directions, if `step` joins them and `widths` part them again."""
    does, _, inputs, *_ = flow.steps[step]
    is_pair = does == "concat" and [flow.steps[own].does for own in inputs] == [CELL, CELL]
    return list(inputs) if is_pair and list(widths) == [widths[0]] * 2 else []


def _layer(flow: Flow, layer: layers.Layer, name: str, inputs: list[int]) -> int:
    if isinstance(layer, layers.Bidirectional):
        ways = [flow.add(CELL, f"{name}.{way}", *inputs) for way in ("forward", "backward")]
        return flow.add("concat", name, *ways)
    if isinstance(layer, layers.Pool) and layer.mode == "ends" and _halves(flow, inputs[0]):
        ends = zip(("last", "first"), _halves(flow, inputs[0]), strict=True)
        return flow.add("concat", name, *(flow.add(mode, name, half) for mode, half in ends))
    if layer.param_specs():
        is_cell = isinstance(layer, layers.Cell) and not isinstance(layer, layers.CausalConv)
        return flow.add(CELL if is_cell else WEIGHTS, name, *inputs)
    return flow.add(_does(layer), name, *(inputs[:1] if isinstance(layer, layers.Loss) else inputs))


def _does(layer: layers.Layer) -> str:
    if type(layer) in _WORDS:
        return _WORDS[type(layer)]
    if isinstance(layer, layers.Pool):
        return "total" if layer.mode == "sum" else layer.mode
    if isinstance(layer, layers.Sum) and set(layer.weights or [1]) in ({1}, {1 / layer.count}):
        return "sum" if set(layer.weights or [1]) == {1} else "average"
    if isinstance(layer, layers.Loss):
        return "identity"
    is_ours = type(layer).__module__.startswith("nerv_jax.")
    is_code = isinstance(layer, _SPELT_AS_CODE) or not is_ours
    return CODE if is_code else type(layer).__name__
