"""Runs a schedule on one chunk."""

import itertools
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from nerv_jax.compiler import report
from nerv_jax.graph.connections import End
from nerv_jax.graph.run import Carry, Chunk, Run, slot_params
from nerv_jax.graph.schedule import Cycle, FusedLoss, Schedule, Single, Stage, names_in
from nerv_jax.graph.wavefront import run_wavefront
from nerv_jax.graph.wiring import Wiring
from nerv_jax.layers.base import Context, Params
from nerv_jax.ops.borders import zero_padding


def fresh_carry(wiring: Wiring, schedule: Schedule, params: Params, batch: int) -> Carry:
    """A carry in which no sequence has begun, of the structure that `execute` returns."""
    layers = {
        name: wiring.layers[name].initial_state(slot_params(wiring, name, params), batch)
        for name in schedule.layers
    }
    feeds = [feed for name in schedule.layers for feed in wiring.feeds[name]]
    axes = {wiring.axis(end) for end in schedule.inputs}
    return Carry(
        {axis: jnp.zeros(batch, bool) for axis in axes if axis},
        {name: state for name, state in layers.items() if state is not None},
        {
            str(feed): jnp.zeros((batch, feed.delay, wiring.widths[feed.source] or 1))
            for feed in (*feeds, *schedule.outputs)
            if feed.delay > 0
        },
    )


def execute(
    wiring: Wiring,
    schedule: Schedule,
    params: Params,
    chunk: Chunk,
    carry: Carry | None,
    context: Context,
    given: Mapping[str, Array] | None = None,
    is_whole: bool = False,
) -> tuple[list[Array], Carry]:
    """The schedule's outputs, zero on padding, and the next carry.

    `given` holds outputs of layers that the caller has computed already. `is_whole` promises that
    `padding.are_whole` holds for all flags.
    """
    run = Run(wiring, params, chunk, carry or Carry({}, {}, {}), context)
    run.take_inputs(schedule.inputs, is_whole and not context.tuning.reference)
    for stage in schedule.stages:
        if given and isinstance(stage, Single) and stage.name in given:
            run.values[End(stage.name, 0)] = given[stage.name]
        else:
            with report.naming(names_in(stage)[0]):
                _run_stage(run, stage)
    outputs = [zero_padding(run.counted(feed.source), run.read(feed)) for feed in schedule.outputs]
    return outputs, run.after


def _run_stage(run: Run, stage: Stage) -> None:
    if isinstance(stage, Single):
        run.single(stage.name)
    elif isinstance(stage, FusedLoss):
        run.fused_loss(stage)
    elif isinstance(stage, Cycle):
        lines = run.cycle(stage)
        run.after.lines.update({} if stage.reverse else lines)
    elif not run_wavefront(run, stage):
        for part in itertools.chain(*stage.levels):
            _run_stage(run, part)
