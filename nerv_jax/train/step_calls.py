"""Calling the user every so many training steps."""

from collections.abc import Callable

from nerv_jax.train.dispatch import Tally
from nerv_jax.train.state import TrainState

OnStep = Callable[[TrainState, dict[str, float]], object]


class StepCalls:
    """For one epoch, whose first batch is step `first` + 1."""

    def __init__(self, function: OnStep, every: int, first: int, tally: Tally) -> None:
        self._function, self._every, self._first, self._tally = function, every, first, tally
        self._sums = tally.sums

    def due(self, batches: int) -> int:
        """How many calls all of training has earned after that many batches of the epoch."""
        return (self._first + batches) // self._every

    def is_due(self, batches: int) -> bool:
        return self.due(batches) > self.due(batches - 1)

    def call(self, state: TrainState) -> None:
        """Give the means since the last call; the tally must be settled."""
        before = {name: (total, count) for name, total, count in self._sums}
        self._sums, means = self._tally.sums, {}
        for name, total, count in self._sums:
            old_total, old_count = before.get(name, (0.0, 0))
            means[name] = (total - old_total) / (count - old_count or 1)
        self._function(state, means)
