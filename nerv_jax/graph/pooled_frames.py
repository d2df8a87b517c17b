"""Pooling at the frame where a recurrence has only begun, which ignores the rest of a sequence."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from nerv_jax.errors import WiringError
from nerv_jax.graph.connections import OUTPUT, End
from nerv_jax.graph.nested import Nested, NestedFrames
from nerv_jax.graph.schedule import Cycle, components
from nerv_jax.graph.wiring import Wiring
from nerv_jax.layers.base import Layer
from nerv_jax.layers.combiners import Concat, Split
from nerv_jax.layers.linear import Affine
from nerv_jax.layers.parallel import CausalConv
from nerv_jax.layers.pooling import Pool
from nerv_jax.layers.recurrent import Bidirectional, Cell, LinearRecurrence


class _Recurrence(NamedTuple):
    name: str
    final_frame: str  # "last", or "first" if it runs backward


# The nearest recurrences behind the first half of a port's columns, and behind the second.
_Halves = tuple[frozenset[_Recurrence], frozenset[_Recurrence]]
_NONE: _Halves = frozenset(), frozenset()
_FRAMES = {"last": ("last", "last"), "first": ("first", "first"), "ends": ("last", "first")}


def check_pooled_frames(wiring: Wiring) -> None:
    """Refuse a `Pool` that takes a recurrence at its start, unless its final state is taken too."""
    pools = {
        name: layer
        for name, layer in wiring.layers.items()
        if isinstance(layer, Pool) and layer.mode in _FRAMES
    }
    if not pools:
        return
    behind = _halves_by_port(wiring, [], "")
    fed = {name: behind.get(wiring.feeds[name][0].source, _NONE) for name in pools}
    taken = {name: list(zip(fed[name], _FRAMES[pools[name].mode], strict=True)) for name in pools}
    for name, pool in pools.items():
        if pool.literal:
            continue
        others = [part for other in pools if other != name for part in taken[other]]
        finished = {one for half, frame in others for one in half if one.final_frame == frame}
        for half, frame in taken[name]:
            begun = {one for one in half if one.final_frame != frame} - finished
            # Where both directions are mixed into each half, "ends" gets both final states.
            if begun and (pool.mode != "ends" or begun == half):
                raise WiringError(
                    f"Layer {name!r} takes the {frame} frame, where {min(begun).name!r} has read "
                    f"that frame only. For the state after the whole sequence, {_repair(fed[name])}"
                    f'. If that frame is meant, give Pool("{pool.mode}", literal=True).'
                )


def _repair(halves: _Halves) -> str:
    frames = tuple({one.final_frame for one in half} for half in halves)
    for mode, wanted in _FRAMES.items():
        if all(own <= {frame} for own, frame in zip(frames, wanted, strict=True)):
            return f'use Pool("{mode}")'
    return 'put Pool("ends") straight after a forward and a backward half'


def _halves_by_port(wiring: Wiring, inputs: Sequence[_Halves], path: str) -> dict[End, _Halves]:
    found = dict(zip(wiring.inputs, inputs, strict=False))
    for stage in components(wiring):
        if isinstance(stage, Cycle):
            own = _of_one(path + stage.names[0], stage.reverse)
            found |= {end: own for end in wiring.widths if end.layer in stage.names}
            continue
        given = [found.get(feed.source, _NONE) for feed in wiring.feeds[stage.name]]
        outputs = _after(wiring.layers[stage.name], given, path + stage.name)
        found |= {End(stage.name, port): halves for port, halves in enumerate(outputs)}
    return found


def _after(layer: Layer, inputs: list[_Halves], name: str) -> list[_Halves]:
    """The halves of each output port."""
    count = len(layer.output_ports())
    if isinstance(layer, Nested | NestedFrames):
        wiring = layer.network.wiring
        inner = _halves_by_port(wiring, inputs, f"{name}.")
        return [inner.get(feed.source, _NONE) for feed in wiring.feeds[OUTPUT]]
    if isinstance(layer, Bidirectional):
        return [(_of_one(name, False)[0], _of_one(name, True)[0])] * count
    if isinstance(layer, Cell | LinearRecurrence) and not isinstance(layer, CausalConv):
        return [_of_one(name, getattr(layer, "reverse", False))] * count
    if isinstance(layer, Concat):
        return [_joined(inputs, layer.dims)]
    if isinstance(layer, Split):
        return _split(inputs[0], layer.dims)
    if hasattr(layer, "blocks") and hasattr(layer, "output_widths"):  # a BlockArray, a level up
        array: Any = layer
        blocks = zip(array.blocks, _split(inputs[0], array.widths), array.names, strict=True)
        stripes = [_after(block, [x], f"{name}.{own}")[0] for block, x, own in blocks]
        return [_joined(stripes, array.output_widths)]
    if layer.pools or not inputs:
        return [_NONE] * count
    first, second = (frozenset().union(*column) for column in zip(*inputs, strict=True))
    return [(first | second,) * 2 if isinstance(layer, Affine) else (first, second)] * count


def _of_one(name: str, reverse: bool) -> _Halves:
    return (frozenset([_Recurrence(name, "first" if reverse else "last")]),) * 2


def _sides(widths: Sequence[int]) -> list[tuple[bool, bool]]:
    """Whether each stripe reaches into the first half of all columns, and into the second."""
    edges = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [(2 * start < sum(widths), 2 * stop > sum(widths)) for start, stop in edges]


def _joined(stripes: Sequence[_Halves], widths: Sequence[int]) -> _Halves:
    if len(stripes) == 1:
        return stripes[0]
    first, second = (
        frozenset().union(*(a | b for a, b in itertools.compress(stripes, reaches)))
        for reaches in zip(*_sides(widths), strict=True)
    )
    return first, second


def _split(halves: _Halves, widths: Sequence[int]) -> list[_Halves]:
    return [
        (halves[0 if first else 1], halves[1 if second else 0]) for first, second in _sides(widths)
    ]
