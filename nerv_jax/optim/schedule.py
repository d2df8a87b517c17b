"""What changes between epochs: the learning rate, and the start of weight averaging."""

from collections.abc import Sequence
from dataclasses import dataclass

from nerv_jax.errors import UsageError


@dataclass(frozen=True)
class EpochSchedule:
    """Scales any optimiser's updates from epoch to epoch.

    Where the trainer has a `monitor`, that stands for the validation loss.

    Attributes:
        decay_after: this many epochs run at the full rate, ...
        decay_divisor: ... and each later one divides it by this.
        plateau_divisor: divides the rate whenever the validation loss misses its best.
        average_patience: once the validation loss is worse than the best from more than this
            many epochs back, all later weights are averaged (NT-ASGD).
    """

    decay_after: int = 0
    decay_divisor: float = 1.0
    plateau_divisor: float = 1.0
    average_patience: int | None = None

    def __post_init__(self) -> None:
        for name in ("decay_divisor", "plateau_divisor"):
            if not getattr(self, name) >= 1:
                raise UsageError(f"{name} divides the rate, so it must be at least 1.")

    def rate_scale(self, epochs_done: int, valid_losses: Sequence[float]) -> float:
        """The factor on the rate for the next epoch."""
        misses = sum(loss >= min(valid_losses[:k]) for k, loss in enumerate(valid_losses) if k)
        decays = max(epochs_done + 1 - max(self.decay_after, 1), 0)
        return self.decay_divisor**-decays * self.plateau_divisor**-misses

    def starts_averaging(self, valid_losses: Sequence[float]) -> bool:
        """Whether the newest validation loss triggers averaging."""
        if self.average_patience is None:
            return False
        older = valid_losses[: max(len(valid_losses) - 1 - self.average_patience, 0)]
        return bool(older) and valid_losses[-1] > min(older)
