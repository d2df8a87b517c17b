"""The validation figure that picks the best epoch, stops early and lowers the rate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nerv_jax.errors import UsageError, check_choice, check_kind
from nerv_jax.train.objective import LOSS
from nerv_jax.train.state import History, Report


@dataclass(frozen=True)
class Monitor:
    """A figure's `name`, and the `sign` that makes lower better."""

    name: str = LOSS
    sign: float = 1.0

    @classmethod
    def named(cls, text: str, metrics: Mapping[str, Any]) -> "Monitor":
        """From "min NAME" or "max NAME"; the loss and an error rate need no such word."""
        check_kind("monitor", text, str, 'a name, such as "loss" or "max accuracy"')
        way, _, name = text.partition(" ")
        if text in metrics or way not in ("min", "max"):
            way, name = "", text
        check_choice("figure to monitor", name, [LOSS, *metrics])
        if not way and name != LOSS and not getattr(metrics[name], "is_error", False):
            raise UsageError(
                f'Is a high {name!r} good, or a low one? Give monitor="max {name}" or "min {name}".'
            )
        return cls(name, -1.0 if way == "max" else 1.0)

    def cost(self, report: Report) -> float | None:
        """Lower is better; None without validation. An epoch that lacks the figure is worst."""
        if report.valid_loss is None:
            return None
        value = {LOSS: report.valid_loss, **report.valid_metrics}.get(self.name, math.nan)
        return math.inf if math.isnan(value) else self.sign * value

    def costs(self, history: History) -> list[float]:
        """Those of the epochs that had validation."""
        return [cost for cost in map(self.cost, history) if cost is not None]

    def epochs_since_best(self, history: History) -> int:
        """How many validations have passed since the best."""
        costs = self.costs(history)
        return len(costs) - 1 - costs.index(min(costs)) if costs else 0
