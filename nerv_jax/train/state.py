"""What training keeps, and what it reports."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax import Array

from nerv_jax.graph.run import Carry
from nerv_jax.params.repo import ParamRepo
from nerv_jax.train.curves import curves_html

_LARGEST_EXPONENT = 709.0


def perplexity(loss: float) -> float:
    """`exp(loss)`, infinite where that overflows."""
    return math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)


@dataclass(frozen=True)
class Evaluation:
    """The mean `loss` and `metrics` over `tokens` real frames (or sequences, if pooled)."""

    loss: float
    tokens: int
    metrics: dict[str, float] = field(default_factory=dict, hash=False)

    @property
    def perplexity(self) -> float:
        """`exp(loss)`, which is meaningful for a cross-entropy."""
        return perplexity(self.loss)


@dataclass(frozen=True)
class Report:
    """One epoch, counted from 1. Losses are means over real frames, without penalties.

    The training figures are running means, with dropout on. `learning_rate` is None for an
    optimiser that does not tell it, and `tokens_per_second` includes any compilation.
    """

    epoch: int
    train_loss: float
    valid_loss: float | None
    learning_rate: float | None
    tokens_per_second: float
    train_metrics: dict[str, float] = field(default_factory=dict, hash=False)
    valid_metrics: dict[str, float] = field(default_factory=dict, hash=False)

    @property
    def train_perplexity(self) -> float:
        """`exp(train_loss)`."""
        return perplexity(self.train_loss)

    @property
    def valid_perplexity(self) -> float | None:
        """`exp(valid_loss)`, or None without validation."""
        return None if self.valid_loss is None else perplexity(self.valid_loss)

    def to_dict(self) -> dict[str, Any]:
        """The line of `metrics.jsonl`; an infinite number becomes None, which JSON can hold."""
        line = {
            "epoch": self.epoch,
            "train_loss": self.train_loss,
            "valid_loss": self.valid_loss,
            "train_perplexity": self.train_perplexity,
            "valid_perplexity": self.valid_perplexity,
            "learning_rate": self.learning_rate,
            "tokens_per_second": self.tokens_per_second,
            **{f"train_{name}": value for name, value in self.train_metrics.items()},
            **{f"valid_{name}": value for name, value in self.valid_metrics.items()},
        }
        return {k: v if v is not None and math.isfinite(v) else None for k, v in line.items()}


class History(tuple[Report, ...]):
    """The reports of all epochs so far. A notebook shows it as curves."""

    @property
    def valid_losses(self) -> list[float]:
        """Those of the epochs that had validation."""
        return [report.valid_loss for report in self if report.valid_loss is not None]

    def _repr_html_(self) -> str:
        return curves_html([report.to_dict() for report in self])


class Average(NamedTuple):
    """The mean of the parameters over the last `steps` steps."""

    params: ParamRepo
    steps: Array


class Position(NamedTuple):
    """How far an unfinished epoch has come. `mark` is a checksum of the last batch taken."""

    batches: int = 0
    mark: int = 0
    seconds: float = 0.0
    sums: tuple[tuple[str, float, float], ...] = ()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    """All that training needs to go on. It is a pytree, and no call changes one in place.

    Attributes:
        key: dropout's keys come from this and `step`, the number of updates so far.
        carry: the recurrent state after the last batch, or None.
        average: the mean of the weights, once an `EpochSchedule` has started averaging.
        history: a report for each finished epoch.
        drawn: the ids that `init` drew, as opposed to those that it was given.
    """

    params: ParamRepo
    opt_state: Any
    key: Array
    step: Array
    carry: Carry | None = None
    average: Average | None = None
    history: History = field(default=History(), metadata={"static": True})
    position: Position = field(default=Position(), metadata={"static": True})
    drawn: tuple[str, ...] = field(default=(), metadata={"static": True})

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self.history)
