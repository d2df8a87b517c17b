"""An Optax transformation with what else a trainer may ask of an update rule."""

from collections.abc import Callable
from typing import Any

import optax

from nerv_jax.errors import check_amount


class Rule(optax.GradientTransformationExtraArgs):
    """`init` and `update` as in Optax, so it also works in `optax.chain` and in your own loop.

    The trainer passes `value` (the loss), `num_frames`, `num_sequences` (those that start in the
    batch) and `epoch` (from 0) to `update`, which must accept and may ignore them.

    Attributes:
        reduction: the gradient that the rule expects, unless the trainer is told otherwise:
            of the loss's "sum", or of its mean over the "batch" slots or over "tokens".
        learning_rate: `state -> rate`, for reports.
        end_epoch: `(state, params) -> (state, params)`, run outside `jit` after each epoch.
        averaged: `(state, params) -> params` to evaluate and save, if not the trained ones.
        takes_rows: `update` also takes `Rows` gradients, and then returns `Rows` updates.
    """

    reduction: str | None
    learning_rate: Callable[[Any], Any] | None
    end_epoch: Callable[[Any, Any], tuple[Any, Any]] | None
    averaged: Callable[[Any, Any], Any] | None
    takes_rows: bool

    def __new__(
        cls,
        init: Callable[..., Any],
        update: Callable[..., Any],
        *,
        reduction: str | None = None,
        learning_rate: Callable[[Any], Any] | None = None,
        end_epoch: Callable[[Any, Any], tuple[Any, Any]] | None = None,
        averaged: Callable[[Any, Any], Any] | None = None,
        takes_rows: bool = False,
    ) -> "Rule":
        rule = super().__new__(cls, init, update)
        rule.reduction, rule.learning_rate, rule.takes_rows = reduction, learning_rate, takes_rows
        rule.end_epoch, rule.averaged = end_epoch, averaged
        return rule


def check_settings(**settings: Any) -> None:
    """Refuse a negative or infinite setting. Schedules, arrays and None pass."""
    for name, value in settings.items():
        if isinstance(value, int | float):
            check_amount(name, value)
