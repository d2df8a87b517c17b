"""`If`, `Loop` and `Scan`. A known condition picks its branch, and a counted loop is a scan."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.formats.onnx.replay.layout import concatenated
from nerv_jax.formats.onnx.replay.running import Body, NodeError, PastLimit
from nerv_jax.formats.onnx.replay.table import (
    Unknown,
    along,
    axis_in,
    is_known,
    library,
    narrowed,
    number,
    operator,
)

MAX_TRIPS = 10_000  # of a `Loop`
_FEW_TRIPS = 2  # that are always written out
_MOST_MASKED_TRIPS = 64
# `(states, frames) -> (next_states, outputs)`
Trip = Callable[[Sequence[Any], Sequence[Any]], tuple[Sequence[Any], Sequence[Any]]]


def _for_jax(values: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(narrowed(x)), values)


@operator("If", outputs=math.inf)
def _if(condition: Any, /, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    if is_known(condition):
        return tuple((then_branch if condition.item() else else_branch)())
    branches = (lambda own=own: _for_jax(own()) for own in (then_branch, else_branch))
    return tuple(lax.cond(condition.reshape(()), *branches))


def _repeated(trip: Trip, states: Sequence[Any], frames: Sequence[Any], count: int) -> list[Any]:
    """The last states and the stacked outputs. The trips are written out if they differ in their
    shapes, or need the numbers of an earlier one."""
    if count > _FEW_TRIPS or not count:
        try:
            return _scanned(trip, states, frames, count)
        except PastLimit:
            raise
        except (NodeError, TypeError):
            if not count:
                raise
    outputs = []
    for time in range(count):
        states, own = trip(states, [along(x, 0, time, time + 1).squeeze(0) for x in frames])
        outputs.append([y[None] for y in own])
    return [*states, *(concatenated(*own, axis=0) for own in zip(*outputs, strict=True))]


def _scanned(trip: Trip, states: Sequence[Any], frames: Sequence[Any], count: int) -> list[Any]:
    """A state that comes back as it was stays outside the loop, and so may stay known."""
    trial = [np.zeros(x.shape[1:], x.dtype) for x in frames]
    moves: list[bool] = []

    def look(own: Any) -> None:
        moves.extend(new is not old for new, old in zip(trip(states, own)[0], states, strict=True))

    jax.eval_shape(look, _for_jax(trial))

    def merged(moving: Sequence[Any]) -> list[Any]:
        found = iter(moving)
        return [next(found) if mark else x for mark, x in zip(moves, states, strict=True)]

    def step(moving: Any, own: Any) -> Any:
        following, outputs = trip(merged(moving), own)
        for mark, new, old in zip(moves, following, states, strict=True):
            if not mark and new is not old:
                raise TypeError("a state moves after the first trip")
        return _for_jax(([x for x, mark in zip(following, moves, strict=True) if mark], outputs))

    first = [x for x, mark in zip(states, moves, strict=True) if mark]
    last, outputs = lax.scan(step, _for_jax(first), _for_jax(list(frames)), count)
    return [*merged(last), *outputs]


@operator("Scan", outputs=math.inf)
def _scan(
    *inputs: Any,
    opset: int,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Any = None,
    scan_input_directions: Any = None,
    scan_output_axes: Any = None,
    scan_output_directions: Any = None,
) -> tuple[Any, ...]:
    if opset < 9:
        raise ValueError("it has the form of opset 8; convert the file to a later opset")
    kept = len(inputs) - num_scan_inputs

    def arranged(xs: Sequence[Any], axes: Any, directions: Any, is_input: bool) -> list[Any]:
        found, zeros = [], [0] * len(xs)
        for x, axis, back in zip(xs, axes or zeros, directions or zeros, strict=True):
            ends = (axis_in(x.ndim, axis), 0)[:: 1 if is_input else -1]
            x = along(x, ends[0], None, None, -1 if back else 1)
            found.append(library(x).moveaxis(x, *ends))
        return found

    def trip(states: Sequence[Any], own: Sequence[Any]) -> Any:
        results = body(*states, *own)
        return results[:kept], results[kept:]

    frames = arranged(inputs[kept:], scan_input_axes, scan_input_directions, True)
    (count,) = {len(x) for x in frames}
    with body.replay.repeating(count):
        results = _repeated(trip, inputs[:kept], frames, count)
    outputs = arranged(results[kept:], scan_output_axes, scan_output_directions, False)
    return *results[:kept], *outputs


@operator("Loop", outputs=math.inf)
def _loop(most: Any = None, goes_on: Any = None, /, *first: Any, body: Body) -> tuple[Any, ...]:
    def trip(states: Sequence[Any], own: Sequence[Any]) -> Any:
        results = body(own[0], np.asarray(True), *states)[1:]
        return results[: len(first)], results[len(first) :]

    count = _trips(most, goes_on, first, body)
    if count is not None:
        with body.replay.repeating(count):
            return tuple(_repeated(trip, first, [np.arange(count)], count))
    if len(body.graph.outputs) > 1 + len(first):
        raise Unknown("the length of its outputs would depend on the data")
    is_bounded = most is not None and is_known(most)
    with body.replay.repeating(min(most.item(), MAX_TRIPS) if is_bounded else MAX_TRIPS):
        return tuple(_until_done(most, goes_on, first, body))


def _trips(most: Any, goes_on: Any, first: Sequence[Any], body: Body) -> int | None:
    """By running only what the condition needs. None if the data decides."""
    if not is_known(most, goes_on):
        return None
    limit = math.inf if most is None else max(0, number(most, "count"))
    needed: list[int] = []
    while goes_on is not None:
        counting = body.giving([0, *(1 + n for n in needed)])
        reads = [n for n, name in enumerate(body.graph.inputs[2:]) if name in counting.graph.reads]
        if set(reads) <= set(needed):
            break
        needed = sorted({*needed, *reads})
    count, states = 0, list(first)
    while count < limit and (goes_on is None or goes_on.item()):
        if count == MAX_TRIPS:
            raise PastLimit(f"a Loop has more than {MAX_TRIPS:,} trips, which is the limit")
        if goes_on is not None:
            goes_on, *following = counting(np.asarray(count), np.asarray(True), *states)
            if not is_known(goes_on):
                return None
            for place, x in zip(needed, following, strict=True):
                states[place] = x
        count += 1
    return count


def _until_done(most: Any, goes_on: Any, first: Sequence[Any], body: Body) -> list[Any]:
    """A short loop makes all its trips, some in vain, and so has a gradient. Floats turn to NaN
    if a long one has not ended at the limit."""
    limit = _for_jax(np.asarray(MAX_TRIPS + 1) if most is None else most).reshape(())

    def is_due(carry: Any) -> Any:
        return carry[1] & (carry[0] < limit)

    def trip(carry: Any) -> Any:
        again, *states = _for_jax(body(carry[0], np.asarray(True), *carry[2]))
        return carry[0] + 1, again.reshape(()) | (goes_on is None), states

    def masked(carry: Any, _: None) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(is_due(carry), a, b), trip(carry), carry), None

    starts = np.asarray(True) if goes_on is None else goes_on.reshape(())
    carry = _for_jax((np.asarray(0), starts, list(first)))
    if most is not None and is_known(most) and most.item() <= _MOST_MASKED_TRIPS:
        return lax.scan(masked, carry, length=max(0, most.item()))[0][2]
    carry = lax.while_loop(lambda own: is_due(own) & (own[0] < MAX_TRIPS), trip, carry)
    return [jnp.where(is_due(carry), np.nan, x) if x.dtype.kind == "f" else x for x in carry[2]]
