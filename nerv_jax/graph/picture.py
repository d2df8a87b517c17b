"""A network as a picture: a row for each layer, in the order of the schedule.

Connections that skip rows bend to the left and delayed ones to the right, so none crosses a box.
"""

from nerv_jax.graph.connections import INPUT, OUTPUT, End
from nerv_jax.graph.schedule import Cycle, components
from nerv_jax.graph.wiring import Wiring
from nerv_jax.markup import BLUE, ORANGE, Markup, block, svg, tag, text

_ROW, _BOX, _LETTER, _LANE = 44, 26, 7, 14
_LONGEST_NAME = 40

# Rows from and to, and the label of a connection that bends.
_Arc = tuple[int, int, str]


def network_html(wiring: Wiring) -> str:
    """Layers with their widths, connections with their delays, and a frame round each cycle."""
    stages = components(wiring)
    names = [name for s in stages for name in (s.names if isinstance(s, Cycle) else [s.name])]
    outputs = [End(OUTPUT, port) for port in range(len(wiring.feeds[OUTPUT]))]
    nodes: list[str | End] = [*wiring.inputs, *names, *outputs]
    rows = {node: row for row, node in enumerate(nodes)}
    labels = [_label(wiring, node) for node in nodes]

    def row_of(end: End) -> int:
        return rows[end if end.layer in (INPUT, OUTPUT) else end.layer]

    links = {(row_of(feed.source), row_of(end), feed.delay) for end, feed in wiring.edges()}
    skips = [(a, b, "") for a, b, delay in links if not delay and b != a + 1]
    skips += [(row_of(f.initial), row_of(end), "initial") for end, f in wiring.edges() if f.initial]
    delays = [(a, b, f"t{-delay:+d}") for a, b, delay in links if delay]
    left_lanes, right_lanes = _lanes(skips), _lanes(delays)
    width = _LETTER * max(len(name) + len(kind) for name, kind in labels) + 24
    left = _LANE * (max(left_lanes.values(), default=0) + 2)
    right = left + width

    parts = [_cycle_frame(s, rows, left, width) for s in stages if isinstance(s, Cycle)]
    for row, (name, kind) in enumerate(labels):
        is_port = isinstance(nodes[row], End)
        box = tag(
            "rect", x=left, y=_middle(row) - _BOX / 2, width=width, height=_BOX,
            rx=13 if is_port else 4, fill="currentColor", fill_opacity=0 if is_port else 0.06,
            stroke="currentColor", stroke_opacity=0.5,
        )  # fmt: skip
        caption = tag("tspan", name, font_weight="bold") + tag("tspan", kind, opacity=0.75)
        parts += [box, text(left + width / 2, _middle(row), Markup(caption), "middle")]
    centre = left + width / 2
    for a, b in sorted((a, b) for a, b, delay in links if not delay and b == a + 1):
        start, end = _middle(a) + _BOX / 2, _middle(b) - _BOX / 2
        parts.append(
            _arrow(f"M{centre} {start}V{end}", f"M{centre} {end}l-4 -7h8z", "currentColor")
        )
    parts += [
        _bend(arc, left, -_LANE * (lane + 1), "currentColor") for arc, lane in left_lanes.items()
    ]
    parts += [
        _bend(arc, right, 2.5 * _LANE * (lane + 1), ORANGE) for arc, lane in right_lanes.items()
    ]
    total = right + 2.5 * _LANE * (max(right_lanes.values(), default=-1) + 2)
    return block(svg(total, _ROW * len(nodes), *parts, label="the network's graph"))


def _label(wiring: Wiring, node: str | End) -> tuple[str, str]:
    if isinstance(node, End):
        return str(node), ""
    layer = wiring.layers[node]
    widths = (wiring.widths[End(node, port)] for port in range(len(layer.output_ports())))
    shown = ", ".join(str(width) for width in widths if width)
    name = node if len(node) <= _LONGEST_NAME else node[: _LONGEST_NAME - 1] + "…"
    own_cycle = " ↻" if layer.reads_past or layer.reads_future else ""
    return name, f" {type(layer).__name__}{own_cycle}" + (f" → {shown}" if shown else "")


def _middle(row: int) -> float:
    return _ROW * (row + 0.5)


def _lanes(arcs: list[_Arc]) -> dict[_Arc, int]:
    """The nearest lane for each arc in which it overlaps no other; short arcs choose first."""
    lanes: dict[_Arc, int] = {}
    for arc in sorted(arcs, key=lambda arc: (abs(arc[0] - arc[1]), arc)):
        low, high = sorted(arc[:2])
        taken = {
            n for other, n in lanes.items() if min(other[:2]) <= high and max(other[:2]) >= low
        }
        lanes[arc] = next(lane for lane in range(len(arcs)) if lane not in taken)
    return lanes


def _bend(arc: _Arc, x: float, reach: float, colour: str) -> Markup:
    # Leave below a box's middle and arrive above it, so that the two can be told apart.
    start, end = _middle(arc[0]) + 6, _middle(arc[1]) - 6
    tip = 7 if reach > 0 else -7
    arrow = _arrow(f"M{x} {start}h{reach}V{end}H{x}", f"M{x} {end}l{tip} -4v8z", colour)
    label = text(x + reach + 3, (start + end) / 2, arc[2], fill=colour) if reach > 0 else ""
    dashes = "4 3" if arc[2] else "none"
    return tag("g", tag("title", arc[2]), tag("g", arrow, stroke_dasharray=dashes), label)


def _arrow(line: str, head: str, colour: str) -> Markup:
    shaft = tag("path", d=line, fill="none", stroke=colour, stroke_linejoin="round")
    return tag("g", shaft, tag("path", d=head, fill=colour))


def _cycle_frame(cycle: Cycle, rows: dict[str | End, int], left: float, width: float) -> Markup:
    top, height = _ROW * rows[cycle.names[0]] + 2, _ROW * len(cycle.names) - 4
    title = tag("title", f"a cycle: one {'backward' if cycle.reverse else 'forward'} scan")
    return tag(
        "rect", title, x=left - 8, y=top, width=width + 16, height=height, rx=8, fill=BLUE,
        fill_opacity=0.15, stroke=BLUE,
    )  # fmt: skip
