"""One pass over the data, for training or for evaluation."""

import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.data.batch import Batch, Batches, as_batch
from nerv_jax.errors import DataError
from nerv_jax.graph.execution import fresh_carry
from nerv_jax.graph.run import Carry
from nerv_jax.params.repo import ParamRepo
from nerv_jax.progress import progress_bar
from nerv_jax.train.devices import Devices
from nerv_jax.train.dispatch import Stacker, Step, Tally, compile_many
from nerv_jax.train.objective import LOSS, CheckedBatch, Objective
from nerv_jax.train.state import Position
from nerv_jax.train.update import StepState


class Pass:
    """Runs a step over batches. The step's first argument is a `StepState`, which is donated."""

    def __init__(self, step: Step, objective: Objective, devices: Devices, progress: bool) -> None:
        self._objective, self._devices = objective, devices
        self._many = compile_many(step, objective.names, devices)
        self._stacker = Stacker(adapts=not devices.spans_processes)
        self._progress = progress and jax.process_index() == 0

    def run(
        self,
        moving: StepState,
        fixed: Any,
        data: Iterable[Any],
        tally: Tally,
        label: str,
        *,
        epoch: int = 0,
        position: Position | None = None,
        after_call: Callable[[StepState, CheckedBatch, int], None] | None = None,
        stretch: Callable[[int], int] | None = None,
    ) -> StepState:
        """Take the batches after `position`, adding their results to `tally`.

        `after_call` is also told how many are done. No call spans batches whose numbers, from 0,
        differ in their `stretch`.
        """
        position = position or Position()
        data = [data] if isinstance(data, Batch) else data
        batches = self._prepared(data.epoch(epoch) if isinstance(data, Batches) else data, label)
        _skip(batches, position)
        total = (operator.length_hint(data) or None) if self._progress else None
        bar = progress_bar(
            label, total, unit="batch", show=self._progress, delay=0.5, done=position.batches
        )
        done = position.batches
        with bar:
            for stack, group in self._stacks(batches, done, stretch):
                slots = self._devices.slots_for(stack.chunk.present.shape[-1])
                carry = fitted_carry(self._objective, moving.carry, slots)
                if carry is not moving.carry:
                    moving = moving._replace(carry=self._devices.private_copy(carry))
                stack = self._devices.spread(self._objective.wiring, stack, lead=1)
                moving, sums = self._many(moving, fixed, stack, len(group))
                tally.add(sums, len(group))
                done += len(group)
                if after_call:
                    after_call(moving, group[-1], done)
                if tally.count:
                    bar.set_postfix_str(f"loss {tally.means()[LOSS]:.3f}", refresh=False)
                    bar.update(tally.batches - bar.n)
            tally.settle()
        if not tally.count:
            raise DataError(
                f"The data for {label} has no real frames. If it is a generator, it is used up "
                "after one pass: give a list, or an object that can be iterated again."
            )
        return moving

    def _stacks(
        self, batches: Iterator[CheckedBatch], done: int, stretch: Callable[[int], int] | None
    ) -> Iterator[tuple[CheckedBatch, list[CheckedBatch]]]:
        if stretch is None:
            return self._stacker(batches)
        numbers = itertools.count(done)
        parts = itertools.groupby(batches, lambda _: stretch(next(numbers)))
        return itertools.chain.from_iterable(self._stacker(part) for _, part in parts)

    def _prepared(self, data: Iterable[Any], label: str) -> Iterator[CheckedBatch]:
        for number, item in enumerate(data, start=1):
            try:
                yield self._objective.prepare(as_batch(item))
            except DataError as error:
                raise DataError(f"Batch {number} of {label}: {error}") from None


def batch_mark(batch: CheckedBatch) -> int:
    """A checksum by which a resumed run knows its place in the same data."""
    mark = 0
    for leaf in jax.tree.leaves(batch):
        mark = zlib.crc32(np.ascontiguousarray(leaf).tobytes(), mark)
    return mark


def _skip(batches: Iterator[CheckedBatch], position: Position) -> None:
    if position.batches:
        last = next(itertools.islice(batches, position.batches - 1, None), None)
        if last is None or batch_mark(last) != position.mark:
            raise DataError(
                f"The run stopped after batch {position.batches} of an epoch, and this data has "
                "another batch there. Resume with the same data, seed, batch size and chunk size."
            )


def fitted_carry(objective: Objective, carry: Carry | None, slots: int) -> Carry:
    """`carry` cut or padded to `slots`, or a fresh one; the same object if it fits already."""
    if carry is not None:
        if all(len(leaf) == slots for leaf in jax.tree.leaves(carry)):
            return carry
        return jax.tree.map(
            lambda x: jnp.pad(x[:slots], [(0, max(slots - len(x), 0))] + [(0, 0)] * (x.ndim - 1)),
            carry,
        )
    params = {
        id: jax.ShapeDtypeStruct(shape, jnp.result_type(float))
        for id, shape in objective.network.param_shapes.items()
    }
    plan = objective.plan(Tuning())
    shapes = jax.eval_shape(lambda p: fresh_carry(objective.wiring, plan, p, slots), params)
    return jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)


def only_carry() -> StepState:
    """What moves in evaluation."""
    nothing: Any = None
    return StepState(ParamRepo(), nothing, nothing, nothing, nothing)
