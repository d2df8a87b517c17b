"""A training step's schedule and kernel choices, in words."""

import jax

from nerv_jax.graph import schedule
from nerv_jax.train.update import Update


def describe(update: Update, chunk_size: int, devices: int) -> str:
    """The stages of the step, and below them what was chosen for it."""
    tuning = update.tuning
    stages = schedule.describe(update.objective.wiring, update.objective.plan(tuning))
    recurrences = (
        "the reference interpreter"
        if tuning.reference
        else f"hoisted scan, {tuning.unroll_for(chunk_size)} of {chunk_size} steps an iteration, "
        f"widths padded to a multiple of {tuning.padded(1)}"
    )
    choices = {
        "device": f"{devices} x {jax.devices()[0].device_kind}",
        "products": tuning.precision,
        "recurrences": recurrences,
        "fused loss": f"in blocks beyond {tuning.logit_limit():,} logits",
        "updated by rows": ", ".join(update.row_tables().values()) or "nothing",
        "frozen": ", ".join(sorted(update.frozen)) or "nothing",
    }
    return "\n".join([*stages, *(f"{name}: {choice}" for name, choice in choices.items())])
