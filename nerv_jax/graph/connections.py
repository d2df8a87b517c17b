"""Connections as users spell them, resolved to numbered ports."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from nerv_jax.errors import WiringError, nearest
from nerv_jax.layers.base import Layer

INPUT = "<input>"
OUTPUT = "<output>"


class Connection(NamedTuple):
    """`target` at step t gets `source` at step t - `delay`; a negative delay reads the future.

    Across a sequence border it gets zeros, or the per-sequence port named by `initial`.
    """

    source: str
    target: str
    delay: int = 0
    initial: str | None = None


class End(NamedTuple):
    """One port; `index` counts from 0, though names count from 1."""

    layer: str
    port: int

    def __str__(self) -> str:
        return f"{self.layer}[{self.port + 1}]"


class Feed(NamedTuple):
    """What arrives at an input port."""

    source: End
    delay: int = 0
    initial: End | None = None

    def __str__(self) -> str:
        return f"{self.source}@{self.delay}" + (f" from {self.initial}" if self.initial else "")


def as_connection(item: Any) -> Connection:
    """A checked `Connection` from a tuple or list."""
    if isinstance(item, list | tuple) and 2 <= len(item) <= 4:
        source, target, delay, initial = Connection(*item)
        names = (source, target, "" if initial is None else initial)
        if all(isinstance(name, str) for name in names) and hasattr(delay, "__index__"):
            return Connection(source, target, int(delay), initial)
    raise WiringError(
        f"{item!r} is no connection. Write (source, target), (source, target, delay) or "
        "(source, target, delay, initial), with port names and a whole number."
    )


def resolve(name: str, layers: Mapping[str, Layer], side: Literal["input", "output"]) -> End:
    """The port that `name`, `name[k]` or `name.port` means on the given side of a layer."""
    layer, number, port = name, 1, None
    if name not in layers:
        if numbered := re.fullmatch(r"(.*)\[([0-9]{1,9})\]", name, re.DOTALL):
            layer, number = numbered[1], int(numbered[2])
        elif "." in name:
            layer, port = name.rsplit(".", 1)
    if number < 1:
        raise WiringError(f"There is no port {name!r}: ports count from 1.")
    if layer == (INPUT if side == "output" else OUTPUT) and port is None:
        return End(layer, number - 1)
    if layer in (INPUT, OUTPUT):
        raise WiringError(
            f"{name!r} cannot be used here: {INPUT}[k] is a source and {OUTPUT}[k] a target."
        )
    if layer not in layers:
        raise WiringError(f"{name!r} names no layer.{nearest(layer, layers)}")
    ports = layers[layer].input_ports() if side == "input" else layers[layer].output_ports()
    names = [candidate.name for candidate in ports]
    if port in names:
        return End(layer, names.index(port))
    if port is None and number <= len(ports):
        return End(layer, number - 1)
    known = ", ".join(f"{layer}[{k}] ({label})" for k, label in enumerate(names, start=1))
    raise WiringError(f"Layer {layer!r} has no {side} port {name!r}. It has {known or 'none'}.")


def resolve_feeds(
    layers: Mapping[str, Layer], connections: Iterable[Connection]
) -> dict[str, Sequence[Feed]]:
    """For each layer, and for `<output>`, what feeds each of its input ports."""
    fed: dict[End, Feed] = {}
    for source, target, delay, initial in connections:
        end = resolve(target, layers, "input")
        start = None if initial is None else resolve(initial, layers, "output")
        feed = Feed(resolve(source, layers, "output"), delay, start)
        if start and not delay:
            raise WiringError(f"The connection to {end} has an initial value but no delay.")
        if end in fed:
            raise WiringError(
                f"Port {end} is fed twice, by {fed[end].source} and {feed.source}. "
                "Remove one, or join them with a Sum or Concat layer."
            )
        fed[end] = feed
    counts = {name: len(layer.input_ports()) for name, layer in layers.items()}
    counts[OUTPUT] = 1 + max((end.port for end in fed if end.layer == OUTPUT), default=0)
    for name, count in counts.items():
        for end in (End(name, port) for port in range(count)):
            if end not in fed:
                raise WiringError(f"Port {end} is not connected. Add (source, '{end}').")
    return {name: [fed[End(name, k)] for k in range(count)] for name, count in counts.items()}
