"""Which input of a network gets its output back, and in what form."""

import warnings
from typing import Any

from nerv_jax.decode.stepwise import Stepwise
from nerv_jax.errors import NervWarning, UsageError, listing
from nerv_jax.graph.connections import INPUT, End, resolve
from nerv_jax.graph.network import Network
from nerv_jax.graph.outputs import prediction_ports
from nerv_jax.graph.wiring import Wiring
from nerv_jax.layers.activations import Softmax
from nerv_jax.layers.combiners import Concat
from nerv_jax.layers.distributions import Distribution


def decoder_of(
    network: Network, output: str | None, fed: str | None = None, sources: int = 0
) -> Stepwise:
    """The decoder that feeds `output`, or the first prediction, to an input on its axis.

    With as many `sources` as inputs, it fills the first columns of an input, and a source the rest.
    """
    wiring = network.wiring
    plan = network.plan([output or prediction_ports(network)[0]])
    scores = plan.outputs[0].source
    if isinstance(wiring.layers.get(scores.layer), Softmax):
        scores = wiring.feeds[scores.layer][0].source
    ends = [end for end in plan.inputs if wiring.axis(end) == wiring.axis(scores)]
    if not ends or wiring.axis(scores) is None:
        return Stepwise(network, plan.inputs[-1], scores)  # which says why there is none
    if fed is not None:
        if (named := resolve(fed, wiring.layers, "output")) not in ends:
            raise UsageError(f"fed is {fed!r}, but {scores} can go to {listing(map(str, ends))}.")
        ends = [named]
    loss = distribution_of(wiring, scores)
    width = loss.dim if loss else wiring.widths[scores]
    widths = {end: _taken_width(wiring, end) for end in ends}
    framed = [end for end in ends if not takes_ids(wiring, end)]
    wider = [end for end in framed if width and (widths[end] or 0) > width]
    if wider and sources == len(plan.inputs):
        assert width
        network = _with_columns_apart(network, _first(wider), width)
        return Stepwise(network, network.wiring.inputs[-1], scores)
    fitting = [end for end in ends if widths[end] == width]
    if not (fitting := fitting or [end for end in ends if end not in framed and not loss]):
        raise UsageError(
            f"{scores} gives {width} values a frame, so it cannot be fed to {ends[0]}, which takes "
            f"{widths[ends[0]]}. Name the port to feed back with output=."
            + " If it fills the first columns, give a source with the others."
            * bool(wider)
        )
    return Stepwise(network, _first(fitting), scores)


def takes_ids(wiring: Wiring, end: End) -> bool:
    return any(wiring.port(reader).kind == "ids" for reader, _ in wiring.readers[end])


def distribution_of(wiring: Wiring, scores: End) -> Distribution | None:
    """The loss that makes a distribution of the port, if there is one."""
    readers = (wiring.layers.get(x.layer) for x, _ in wiring.readers.get(scores, ()) if not x.port)
    return next((layer for layer in readers if isinstance(layer, Distribution)), None)


def _taken_width(wiring: Wiring, end: End) -> int | None:
    """Of its frames, or the number of its ids."""
    readers = (x for x, _ in wiring.readers[end] if wiring.port(x).kind == "ids")
    return next(map(wiring.port_width, readers), wiring.widths[end])


def _first(ends: list[End]) -> End:
    if ends[1:]:
        warnings.warn(
            f"Any of {listing(map(str, ends))} could take the output, so it is fed to the first. "
            f"Say which is meant, as in fed='{ends[0]}'.",
            NervWarning,
            stacklevel=4,
        )
    return ends[0]


def _with_columns_apart(network: Network, end: End, width: int) -> Network:
    """`end` keeps its later columns, and a new last input takes the first."""
    wiring, name = network.wiring, f"the columns of {end}"
    first = str(End(INPUT, len(wiring.inputs)))
    connections: list[tuple[Any, ...]] = [
        (name, *own[1:]) if resolve(own.source, wiring.layers, "output") == end else own
        for own in network.connections
    ]
    connections += [(first, f"{name}[1]"), (str(end), f"{name}[2]")]
    layers = {name: Concat((width, (wiring.widths[end] or 0) - width)), **network.layers}
    return Network(layers, connections, {**network.axes, first: wiring.axis(end)})
