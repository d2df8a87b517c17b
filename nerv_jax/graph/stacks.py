"""Finds the stacks of recurrences in a schedule, each of which can run as one wavefront."""

from collections.abc import Sequence

from nerv_jax.graph.connections import End
from nerv_jax.graph.schedule import (
    Cycle,
    Schedule,
    Single,
    Stage,
    Wavefront,
    layers_of,
    names_in,
)
from nerv_jax.graph.wiring import Wiring
from nerv_jax.layers.base import SequenceLayer
from nerv_jax.layers.recurrent import Cell


def with_wavefronts(wiring: Wiring, schedule: Schedule) -> Schedule:
    """The schedule with a wavefront in place of each stack."""
    return schedule._replace(stages=tuple(_stacked(wiring, schedule.stages)))


def _stacked(wiring: Wiring, stages: Sequence[Stage]) -> list[Stage]:
    for place, first in enumerate(stages):
        reverse = _direction(wiring, first)
        if reverse is None or not (levels := _levels(wiring, stages[place:], reverse))[1:]:
            continue
        wave = Wavefront(levels, reverse)
        inside = set(names_in(wave))
        follows, ahead, behind = set(inside), [], []
        for stage in stages[place:]:
            if follows.isdisjoint([*names_in(stage), *_sources(wiring, stage)]):
                ahead.append(stage)
            elif inside.isdisjoint(names_in(stage)):
                behind.append(stage)
                follows.update(names_in(stage))
        return [*stages[:place], *_stacked(wiring, ahead), wave, *_stacked(wiring, behind)]
    return list(stages)


def _levels(
    wiring: Wiring, stages: Sequence[Stage], reverse: bool
) -> tuple[tuple[Single | Cycle, ...], ...]:
    """The first stage and the recurrences that it feeds, with the frame-wise layers between."""
    first = stages[0]
    assert isinstance(first, Single | Cycle)
    members, level = [first], dict.fromkeys(names_in(first), 0)
    left_out: set[str] = set()
    for stage in stages[1:]:
        sources = _sources(wiring, stage)
        if sources.isdisjoint(left_out | level.keys()):
            continue
        if (
            isinstance(stage, Single | Cycle)
            and sources.isdisjoint(left_out)
            and _can_follow(wiring, stage, set(level), reverse)
        ):
            own = max(level.get(name, 0) for name in sources) + (not _is_frame_wise(wiring, stage))
            level |= dict.fromkeys(names_in(stage), own)
            members.append(stage)
        else:
            left_out.update(names_in(stage))
    # What feeds no later recurrence is better done afterwards, for the whole chunk.
    read: set[str] = set()
    for member in members[::-1]:
        if _is_frame_wise(wiring, member) and read.isdisjoint(names_in(member)):
            members.remove(member)
        else:
            read |= _sources(wiring, member)
    return tuple(
        tuple(member for member in members if level[names_in(member)[0]] == number)
        for number in range(max(level.values()) + 1)
    )


def _can_follow(wiring: Wiring, stage: Single | Cycle, inside: set[str], reverse: bool) -> bool:
    """Whether a frame of the stage needs no more of the layers `inside` than a wave has by then."""
    if not _is_frame_wise(wiring, stage) and _direction(wiring, stage) != reverse:
        return False
    return all(
        wiring.port(End(name, port)).kind == "values"
        and wiring.axes[name] == wiring.axis(feed.source)
        and (feed.delay == 0 or (feed.delay > 0 and not reverse))
        and wiring.widths[feed.source] is not None
        for name in names_in(stage)
        for port, feed in enumerate(wiring.feeds[name])
        if feed.source.layer in inside
    )


def _direction(wiring: Wiring, stage: Stage) -> bool | None:
    """Whether a recurrence runs in reverse. None for what cannot be taken a frame at a time."""
    if isinstance(stage, Cycle):
        return stage.reverse
    layer = wiring.layers[stage.name] if isinstance(stage, Single) else None
    if isinstance(layer, Cell):
        return layer.reverse
    is_causal = isinstance(layer, SequenceLayer) and not (layer.reads_future or layer.pools)
    return False if is_causal else None


def _is_frame_wise(wiring: Wiring, stage: Single | Cycle) -> bool:
    return isinstance(stage, Single) and not isinstance(wiring.layers[stage.name], SequenceLayer)


def _sources(wiring: Wiring, stage: Stage) -> set[str]:
    return set(layers_of(feed for name in names_in(stage) for feed in wiring.feeds[name]))
