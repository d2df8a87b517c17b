"""A training step's schedule and kernel choices, in words."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.compiler import report
from nerv_jax.errors import NervError, check_count
from nerv_jax.graph import schedule
from nerv_jax.graph.connections import End
from nerv_jax.graph.execution import execute
from nerv_jax.graph.run import Chunk
from nerv_jax.graph.wiring import Wiring
from nerv_jax.layers.base import Context
from nerv_jax.ops.borders import SEQ_NORM
from nerv_jax.train.update import Update


def describe(update: Update, chunk_size: int, batch_size: int, devices: int) -> str:
    """The stages of the step with their loops, and below them what was chosen for it."""
    check_count("chunk_size", chunk_size)
    tuning, wiring = update.tuning, update.objective.wiring
    plan = update.objective.plan(tuning)
    choices = {
        "device": f"{devices} x {jax.devices()[0].device_kind}",
        "products": tuning.precision,
        "recurrences": "the reference interpreter"
        if tuning.reference
        else f"compiled for {chunk_size} steps of {batch_size} sequences; a portable loop takes "
        f"{tuning.unroll_for(chunk_size)} of {chunk_size} steps an iteration, with widths padded "
        f"to a multiple of {tuning.padded(1)}",
        "fused loss": f"in blocks beyond {tuning.logit_limit():,} logits",
        "updated by rows": ", ".join(update.row_tables().values()) or "nothing",
        "frozen": ", ".join(sorted(update.frozen)) or "nothing",
    }
    with report.collecting(report.obstacle(devices)) as loops:
        try:
            _trace(update, plan, chunk_size, batch_size)
        except (NervError, TypeError, ValueError) as error:  # the inputs here are only a guess
            choices["not traced"] = str(error)
    lines = []
    for stage, line in zip(plan.stages, schedule.describe(wiring, plan), strict=True):
        name = stage.names[0] if isinstance(stage, schedule.Cycle) else getattr(stage, "name", "")
        lines += [line, *(f"   {detail}" for detail in loops.get(name, ()))]
    return "\n".join([*lines, *(f"{name}: {choice}" for name, choice in choices.items())])


def _trace(update: Update, plan: schedule.Schedule, steps: int, batch: int) -> None:
    """Trace the gradient of the network's outputs on inputs of the declared widths."""
    wiring, tuning = update.objective.wiring, update.tuning
    inputs = [_example(wiring, end, steps, batch) for end in wiring.inputs]
    axes = {axis for end in plan.inputs if (axis := wiring.axis(end))}
    flags = {axis: np.full((steps, batch), SEQ_NORM, np.int8) for axis in axes}
    params = {
        id: jax.ShapeDtypeStruct(spec.shape, np.float32) for id, spec in wiring.params.items()
    }
    frozen = {id: params.pop(id) for id in update.frozen}

    def total(params: Any, scale: Any, frozen: Any, inputs: Any, flags: Any) -> Any:
        key = jax.random.key(0)
        context = Context(tuning, key, key, clip_errors=update.clip_errors)
        chunk = Chunk(inputs, flags, jnp.ones(batch, bool))
        outputs, _ = execute(wiring, plan, params | frozen, chunk, None, context)
        return scale * sum(y.real.sum() for y in outputs)

    with tuning.products():
        jax.eval_shape(jax.grad(total, (0, 1)), params, 1.0, frozen, inputs, flags)


def _example(wiring: Wiring, end: End, steps: int, batch: int) -> Any:
    lead = (steps, batch) if wiring.axis(end) else (batch,)
    readers = [reader for reader, _ in wiring.readers[end]]
    if any(wiring.port(reader).kind in ("ids", "target") for reader in readers):
        return jax.ShapeDtypeStruct(lead, np.int32)
    return jax.ShapeDtypeStruct((*lead, wiring.widths.get(end) or 1), np.float32)
