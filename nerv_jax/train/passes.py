"""One pass over the data, for training or for evaluation."""

import contextlib
import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from nerv_jax.train.dispatch import Form, Stacker, Step, Tally, compile_many, form_of
from nerv_jax.train.objective import LOSS, CheckedBatch, Objective
from nerv_jax.train.state import Position
from nerv_jax.train.update import StepState
from nerv_jax.train.widening import Widening


class Pass:
    """Runs a step over batches. The step's first argument is a `StepState`, which is donated.

    Args:
        joins_lengths: whether ragged batches may be padded further, so as to share a program.
    """

    def __init__(
        self,
        step: Step,
        objective: Objective,
        devices: Devices,
        progress: bool,
        joins_lengths: bool,
    ) -> None:
        self._objective, self._devices, self._joins_lengths = objective, devices, joins_lengths
        self._many = compile_many(step, objective.names, devices)
        self._stacker = Stacker(devices)
        self._progress = progress and jax.process_index() == 0
        self._known: set[Form] = set()  # of stacks that have run

    def run(
        self,
        moving: StepState,
        fixed: Any,
        data: Iterable[Any],
        tally: Tally,
        label: str,
        *,
        epoch: int | None = None,
        position: Position | None = None,
        after_call: Callable[[StepState, CheckedBatch, int], None] | None = None,
        stretch: Callable[[int], int] | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> StepState:
        """Take the batches after `position`, adding their results to `tally`.

        `after_call` is also told how many are done. No call spans batches whose numbers, from 0,
        differ in their `stretch`. `meanwhile` is called while a new program is compiled.
        """
        position = position or Position()
        data = [data] if isinstance(data, Batch) else data
        items = data.epoch(epoch or 0) if isinstance(data, Batches) else data
        batches, widening = self._prepared(items, label), self._widening(data, epoch)
        _skip(batches, position)
        total = (operator.length_hint(data) or None) if self._progress else None
        bar = progress_bar(
            label, total, unit="batch", show=self._progress, delay=0.5, done=position.batches
        )
        done = position.batches
        with bar:
            parts = (
                self._stacker(own, widening, bar.is_live) for own in _cut(batches, done, stretch)
            )
            for stack, group in itertools.chain.from_iterable(parts):
                is_new = form_of(stack) not in self._known
                with bar.waiting("compiling") if is_new else contextlib.nullcontext():
                    arguments = self._arguments(moving, fixed, stack)
                    if is_new:
                        self._many.begin(*arguments)
                        self._begin_each(moving, fixed, widening.expected(group[0]))
                        if meanwhile:
                            meanwhile()
                    moving, sums = self._many.run(*arguments, len(group))
                self._known.add(form_of(stack))
                tally.add(self._objective.names, sums, len(group))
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

    def begin(self, moving: StepState, fixed: Any, data: Iterable[Any], label: str) -> None:
        """Start to compile what `run` will need, as far as `data` shows that without harm."""
        if isinstance(data, Batches | Sequence):
            widening = self._widening(data, None)
            for first in self._prepared(itertools.islice(data, 1), label):
                self._begin_each(moving, fixed, [widening.like(first), *widening.expected(first)])

    def _begin_each(self, moving: StepState, fixed: Any, batches: list[CheckedBatch]) -> None:
        for batch in batches:
            self._many.begin(*self._arguments(moving, fixed, self._stacker.stacked(batch, [])))

    def _arguments(
        self, moving: StepState, fixed: Any, stack: CheckedBatch
    ) -> tuple[StepState, Any, CheckedBatch]:
        slots = self._devices.slots_for(stack.chunk.present.shape[-1])
        carry = fitted_carry(self._objective, moving.carry, slots)
        if carry is not moving.carry:
            moving = moving._replace(carry=self._devices.private_copy(carry))
        return moving, fixed, self._devices.spread(self._objective.wiring, stack, lead=1)

    def _widening(self, data: Iterable[Any], epoch: int | None) -> Widening:
        return Widening.of(data, self._objective, epoch) if self._joins_lengths else Widening()

    def _prepared(self, data: Iterable[Any], label: str) -> Iterator[CheckedBatch]:
        for number, item in enumerate(data, start=1):
            try:
                yield self._objective.prepare(as_batch(item))
            except DataError as error:
                raise DataError(f"Batch {number} of {label}: {error}") from None


def _cut(
    batches: Iterator[CheckedBatch], done: int, stretch: Callable[[int], int] | None
) -> Iterator[Iterator[CheckedBatch]]:
    numbers = itertools.count(done)
    return (
        part for _, part in itertools.groupby(batches, lambda _: stretch and stretch(next(numbers)))
    )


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
