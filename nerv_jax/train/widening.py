"""Further padding for ragged batches, so that they share a program."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import jax

from nerv_jax.data.whole import Bucketed
from nerv_jax.errors import DataError
from nerv_jax.graph.lengths import USUAL_PASSES, shared_lengths
from nerv_jax.train.objective import CheckedBatch, Objective


@dataclass(frozen=True)
class Widening:
    """For the shapes of a batch, a sample of those that it is padded to. By default, none."""

    samples: dict[tuple[Any, ...], CheckedBatch] = field(default_factory=dict)

    @classmethod
    def of(cls, data: Iterable[Any], objective: Objective, epoch: int | None) -> "Widening":
        """For an epoch of training, or else for evaluation.

        Only batches of our own making are padded: in others, a loss may count on having no padding.
        """
        if not isinstance(data, Bucketed) or len(data.counts) < 2:
            return cls()
        try:
            samples = {length: objective.prepare(data.sample(length)) for length in data.counts}
        except DataError:  # the pass will say which batch is at fault
            return cls()
        slots = len(samples[max(samples)].chunk.present)
        passes = USUAL_PASSES if epoch is None else epoch + 1
        shared = shared_lengths(objective.wiring, data.counts, slots, passes)
        return cls({_shapes(samples[length]): samples[top] for length, top in shared.items()})

    def like(self, batch: CheckedBatch) -> CheckedBatch:
        """A batch with the shapes that this one is to have."""
        if not self.samples or batch.layout.is_unpadded:
            return batch
        return self.samples.get(_shapes(batch), batch)._replace(layout=batch.layout)

    def expected(self, batch: CheckedBatch) -> list[CheckedBatch]:
        """One of each shape that is to come, if the others are laid out as `batch` is."""
        tops = {_shapes(sample): sample for sample in self.samples.values()}.values()
        return [] if batch.layout.is_unpadded else [x._replace(layout=batch.layout) for x in tops]


def _shapes(batch: CheckedBatch) -> tuple[Any, ...]:
    return tuple(leaf.shape for leaf in jax.tree.leaves(batch))
