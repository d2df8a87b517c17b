"""A chain of layers."""

from typing import Any

from nerv_jax.graph.connections import INPUT, OUTPUT
from nerv_jax.graph.nested import as_layer
from nerv_jax.graph.network import Network


def sequential(**layers: Any) -> Network:
    """Each layer's outputs feed the next one's first ports, in the order given.

    Ports that are left over, such as a loss layer's target, become further network inputs.

    >>> from nerv_jax.layers import LSTM, Affine
    >>> sequential(lstm=LSTM(3, 8), out=Affine(8, 2)).param_shapes["out.weight"]
    (8, 2)
    """
    chain = {name: as_layer(layer, name) for name, layer in layers.items()}
    connections = []
    sources, inputs = [f"{INPUT}[1]"], 1
    for name, layer in chain.items():
        for port in range(len(layer.input_ports())):
            if port == len(sources):
                inputs += 1
                sources.append(f"{INPUT}[{inputs}]")
            connections.append((sources[port], f"{name}[{port + 1}]"))
        sources = [f"{name}[{port + 1}]" for port in range(len(layer.output_ports()))]
    connections += [(source, f"{OUTPUT}[{k}]") for k, source in enumerate(sources, start=1)]
    return Network(chain, connections)
