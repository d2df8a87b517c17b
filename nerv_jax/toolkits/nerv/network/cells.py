"""NERV's gates and recurrent cells of 2016, as graphs of its simple layers.

The equations and the names of the sub-layers could not be checked against the original.
"""

from collections.abc import Callable
from dataclasses import replace

from nerv_jax.errors import nearest
from nerv_jax.graph.connections import INPUT, OUTPUT
from nerv_jax.toolkits.nerv.network.specs import Link, Port, Spec

Value = tuple[Port, int, int]  # a source, its shift and its width
_ACTIVATIONS = ("nerv.SigmoidLayer", "nerv.TanhLayer", "nerv.ReluLayer")


class Body:
    """The inside of the layer `outer`, wired a sub-layer at a time."""

    def __init__(self, outer: Spec) -> None:
        self.outer = outer
        self.specs: dict[str, Spec] = {}
        self.links: list[Link] = []
        self.inputs = [(Port(INPUT, n), 0, w) for n, w in enumerate(outer.dim_in, start=1)]

    def add(
        self, kind: str, name: str, *inputs: Value, width: int = 0, **settings: object
    ) -> Value:
        """A sub-layer, whose slots the outer layer binds as `<name>_<slot>`."""
        prefix, width = f"{name}_", width or inputs[0][2]
        bound = {
            slot.removeprefix(prefix): id
            for slot, id in self.outer.bound.items()
            if slot.startswith(prefix)
        }
        dim_in = tuple(value[2] for value in inputs)
        self.specs[name] = Spec(kind, f"{self.outer.id}.{name}", dim_in, (width,), bound, settings)
        self._feed(name, inputs)
        return Port(name, 1), 0, width

    def squashed(self, name: str, *inputs: Value, width: int, by: str = _ACTIVATIONS[0]) -> Value:
        return self.add(by, f"{name}Out", self.add("nerv.AffineLayer", name, *inputs, width=width))

    def product(self, name: str, first: Value, second: Value) -> Value:
        return self.add("nerv.ElemMulLayer", name, first, second)

    def total(self, name: str, *terms: Value, weights: tuple[int, ...] = (1, 1)) -> Value:
        return self.add("nerv.CombinerLayer", name, *terms, width=0, **{"lambda": weights})

    def giving(self, *outputs: Value) -> "Body":
        self._feed(OUTPUT, outputs)
        for slot in self.outer.bound:
            if not any(slot.startswith(f"{name}_") for name in self.specs):
                names = [f"{n}_ltp1" for n, s in self.specs.items() if s.kind == "nerv.AffineLayer"]
                raise self.outer.refusal(f"has no parameter {slot!r}.{nearest(slot, names)}"[:-1])
        return self

    def _feed(self, name: str, values: tuple[Value, ...]) -> None:
        for number, (source, shift, _) in enumerate(values, start=1):
            self.links.append(Link(source, Port(name, number), shift))


def _last(name: str, width: int) -> Value:
    return Port(name, 1), 1, width


def _gate(spec: Spec) -> Body:
    body = Body(replace(spec, bound={}))
    output = body.squashed("sum", *body.inputs, width=spec.dim_out[0])
    body.specs["sum"] = replace(body.specs["sum"], id=spec.id, bound=spec.bound)
    spec.expect(spec.dim_in, spec.dim_out[:1])
    return body.giving(output)


def _lstm(spec: Spec) -> Body:
    body, out = Body(spec), spec.dim_out[0]
    is_projected = spec.kind == "nerv.LSTMPLayer"
    size = spec.settings.get("cell_dim") if is_projected else out
    if not isinstance(size, int) or size < 1:
        raise spec.refusal("needs cell_dim, the width of its cell")
    is_open = len(spec.dim_in) > 1  # as under TNN, where the user wires the delays
    if is_open:
        spec.expect([spec.dim_in[0], out, size], [out, size])
        x, last_h, last_c = body.inputs
    else:
        spec.expect(spec.dim_in, [out])
        x, last_c = body.inputs[0], _last("cell", size)
        last_h = _last("projection" if is_projected else "state", out)
    end = "L" if is_open else ""
    i = body.squashed(f"inputGate{end}", x, last_h, last_c, width=size)
    f = body.squashed(f"forgetGate{end}", x, last_h, last_c, width=size)
    g = body.squashed(f"mainAffine{end}", x, last_h, width=size, by="nerv.TanhLayer")
    c = body.total("cell", body.product("kept", f, last_c), body.product("added", i, g))
    o = body.squashed(f"outputGate{end}", x, last_h, c, width=size)
    h = body.product("state", o, body.add("nerv.TanhLayer", "cellOut", c))
    if is_projected:
        h = body.add("nerv.ProjectionLayer", "projection", h, width=out)
    return body.giving(h, c) if is_open else body.giving(h)


def _input_and_state(body: Body, fed_back: str) -> tuple[Value, Value]:
    """From two ports, or from one and the last output of the sub-layer `fed_back`."""
    spec = body.outer
    spec.expect([spec.dim_in[0], spec.dim_out[0]][: len(spec.dim_in)], spec.dim_out[:1])
    return body.inputs[0], [*body.inputs, _last(fed_back, spec.dim_out[0])][1]


def _gru(spec: Spec) -> Body:
    body, size = Body(spec), spec.dim_out[0]
    x, last_h = _input_and_state(body, "state")
    r = body.squashed("resetGateL", x, last_h, width=size)
    z = body.squashed("updateGateL", x, last_h, width=size)
    reset = body.product("reset", r, last_h)
    n = body.squashed("mainAffineL", x, reset, width=size, by="nerv.TanhLayer")
    dropped, added = body.product("dropped", z, last_h), body.product("added", z, n)
    return body.giving(body.total("state", last_h, dropped, added, weights=(1, -1, 1)))


def _rnn(spec: Spec) -> Body:
    body, activation = Body(spec), spec.settings.get("activation", _ACTIVATIONS[0])
    if activation not in _ACTIVATIONS:
        raise spec.refusal(f"needs an activation among {', '.join(_ACTIVATIONS)}")
    inputs = _input_and_state(body, "mainOut")
    return body.giving(body.squashed("main", *inputs, width=spec.dim_out[0], by=activation))


BODIES: dict[str, Callable[[Spec], Body]] = {
    "nerv.LSTMGateLayer": _gate,
    "nerv.GateFLayer": _gate,
    "nerv.GateFFFLayer": _gate,
    "nerv.LSTMLayer": _lstm,
    "nerv.LSTMPLayer": _lstm,
    "nerv.GRULayer": _gru,
    "nerv.RNNLayer": _rnn,
}
