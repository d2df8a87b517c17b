"""The widths that layers leave open, worked out from the connections."""

from collections.abc import Iterable, Mapping

from nerv_jax.errors import WiringError
from nerv_jax.graph.connections import End, Feed
from nerv_jax.layers.base import Layer, Port


class Widths:
    """Ports that must be equally wide form a group, in which at most one width is declared."""

    def __init__(self, layers: Mapping[str, Layer], edges: Iterable[tuple[End, Feed]]) -> None:
        self._layers = layers
        self._parents: dict[object, object] = {}
        self._declared: dict[object, tuple[int, End]] = {}
        loose = []
        for end, feed in edges:
            if self._port(end, "input").kind in ("values", "whole"):
                self._join(feed.source, end, self._node(end, "input"))
            else:
                loose.append((feed.source, end))
            if feed.initial:
                self._join(feed.initial, end, self._node(feed.source, "output"))
        for source, end in loose:
            self._check_ids_or_target(source, end)

    def given(self, source: End) -> int | None:
        """The width of an output port, or of a network input."""
        return self._width(self._node(source, "output"))

    def taken(self, end: End) -> int | None:
        """The width that an input port wants, or its number of classes."""
        return self._width(self._node(end, "input"))

    def _port(self, end: End, side: str) -> Port:
        layer = self._layers.get(end.layer)
        if layer is None:
            return Port(str(end))
        return (layer.input_ports() if side == "input" else layer.output_ports())[end.port]

    def _node(self, end: End, side: str) -> object:
        width = self._port(end, side).width
        node = end.layer if width is None and end.layer in self._layers else (side, end)
        if node not in self._parents:
            self._parents[node] = node
            if width is not None:
                self._declared[node] = width, end
        return node

    def _group(self, node: object) -> object:
        while (parent := self._parents[node]) != node:
            self._parents[node], node = self._parents[parent], parent
        return node

    def _width(self, node: object) -> int | None:
        declared = self._declared.get(self._group(node))
        return declared[0] if declared else None

    def _join(self, source: End, end: End, node: object) -> None:
        nodes = self._node(source, "output"), node
        given, wanted = (self._declared.get(self._group(node)) for node in nodes)
        if given and wanted and given[0] != wanted[0]:
            raise _mismatch(source, _told(given, source), end, _told(wanted, end))
        self._parents[self._group(node)] = self._group(nodes[0])
        if settled := given or wanted:
            self._declared[self._group(node)] = settled

    def _check_ids_or_target(self, source: End, end: End) -> None:
        given, wanted = self.given(source), self.taken(end)
        if self._port(end, "input").kind == "ids" and given not in (None, 1):
            raise _mismatch(source, given, end, "ids, of width 1")
        if given not in (None, 1, wanted or given):
            raise _mismatch(source, given, end, f"{wanted}, or ids of width 1")


def _told(declared: tuple[int, End], end: End) -> str:
    width, origin = declared
    return str(width) if origin == end else f"{width} (the width of {origin})"


def _mismatch(source: End, given: object, end: End, wanted: object) -> WiringError:
    return WiringError(
        f"Width mismatch: {source} gives {given}, but {end} takes {wanted}. "
        "Change the size of one of them."
    )
