"""One training step, as a pure function."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.graph.connections import INPUT
from nerv_jax.graph.run import Carry
from nerv_jax.graph.schedule import Single
from nerv_jax.layers.base import Context
from nerv_jax.layers.linear import Embedding
from nerv_jax.ops.borders import SEQ_NORM, SEQ_START, zero_padding
from nerv_jax.ops.lookup import take_rows
from nerv_jax.optim.rows import Rows
from nerv_jax.optim.rule import Rule
from nerv_jax.params.repo import ParamRepo
from nerv_jax.train.objective import LOSS, CheckedBatch, Objective, Sums, mask_of
from nerv_jax.train.state import Average


class StepState(NamedTuple):
    """The arrays that a step replaces."""

    params: ParamRepo
    opt_state: Any
    step: Array
    carry: Any
    average: Average | None


class EpochConstants(NamedTuple):
    """The arrays that stay the same through an epoch."""

    key: Array
    rate_scale: Any
    epoch: Any


@dataclass(frozen=True, eq=False)
class Update:
    """The step of one trainer: gradients of the objective, then the rule."""

    objective: Objective
    rule: Rule
    frozen: frozenset[str]
    reduction: str
    clip_errors: float | None
    tuning: Tuning

    def __call__(
        self, moving: StepState, fixed: EpochConstants, data: CheckedBatch
    ) -> tuple[StepState, Sums]:
        params = moving.params
        key = jax.random.fold_in(fixed.key, moving.step)
        total, sums, carry, gradients = self._gradients(params, data, moving.carry, key)
        divisors = {"batch": data.chunk.present.sum(), "tokens": sums[LOSS][1]}
        divisor = divisors.get(self.reduction, 1)
        share = 1 / jnp.where(divisor, divisor, 1)
        frames, starts = self._counts(data)
        scaled = params.map(
            lambda id, value: _scaled(gradients.get(id, jnp.zeros_like(value)), share)
        )

        def value_fn(trial: ParamRepo) -> Array:
            trial = self.keeping_frozen(params, trial)
            given = trial, data, moving.carry, self._context(key)
            return share * self.tuning.compute(lambda: self.objective(*given)[0])

        updates, opt_state = self.rule.update(
            scaled,
            moving.opt_state,
            self.shown_to_rule(params),
            value=total * share,
            num_frames=frames,
            num_sequences=starts,
            epoch=fixed.epoch,
            grad=scaled,
            value_fn=value_fn,
            obj_fn=value_fn,
            grad_fn=lambda trial, _: jax.grad(value_fn)(trial),
        )
        moved = params.map(
            lambda id, value: (
                value
                if id in self.frozen
                else _added(value, _scaled(updates[id], fixed.rate_scale))
            )
        )
        average = moving.average and self._averaged(moving.average, moved)
        return StepState(moved, opt_state, moving.step + 1, carry, average), sums

    def first_opt_state(self, params: ParamRepo) -> Any:
        return self.rule.init(self.shown_to_rule(params))

    def keeping_frozen(self, old: ParamRepo, new: ParamRepo) -> ParamRepo:
        """`new`, with the frozen parameters of `old`."""
        return old.map(lambda id, value: value if id in self.frozen else new[id])

    def shown_to_rule(self, params: ParamRepo) -> ParamRepo:
        """Infinities, such as a mask's, become 0, or they would spread through decay and norms."""
        return params.map(lambda _, x: jnp.where(jnp.isinf(x), 0, x))

    def row_tables(self) -> dict[str, str]:
        """Layer name to parameter id, for the embeddings that can be updated by rows."""
        if not self.rule.takes_rows or self.tuning.reference or self.objective.loss_reads_params:
            return {}
        wiring, plan = self.objective.wiring, self.objective.plan(self.tuning)
        uses = Counter(id for ids in wiring.param_ids.values() for id in ids.values())
        tables = {}
        for name in (stage.name for stage in plan.stages if isinstance(stage, Single)):
            layer = wiring.layers[name]
            if type(layer) is Embedding and not layer.dropout:
                (feed,), id = wiring.feeds[name], wiring.param_ids[name]["weight"]
                reads_input = feed.source.layer == INPUT and not feed.delay
                if reads_input and uses[id] == 1 and id not in self.frozen:
                    tables[name] = id
        return tables

    def _gradients(
        self, params: ParamRepo, data: CheckedBatch, carry: Carry, key: Array
    ) -> tuple[Array, Sums, Carry, dict[str, Any]]:
        tables = self.row_tables()
        ids = {name: self._ids(name, data) for name in tables}
        # Rows are a gain only while they are fewer than the table's.
        tables = {name: id for name, id in tables.items() if ids[name].size < len(params[id])}
        rows = {name: take_rows(params[id], ids[name]) for name, id in tables.items()}
        dense = {id: params[id] for id in params.keys() - self.frozen - set(tables.values())}

        def total(dense: dict[str, Array], rows: dict[str, Array]) -> Any:
            return self.objective({**params, **dense}, data, carry, self._context(key), rows)

        gradient = jax.value_and_grad(total, argnums=(0, 1), has_aux=True)
        (value, (sums, carry)), (gradients, for_rows) = self.tuning.compute(
            lambda: gradient(dense, rows)
        )
        for name, id in tables.items():
            gradients[id] = Rows.summed(ids[name], for_rows[name], len(params[id]))
        return value, sums, carry, gradients

    def _context(self, key: Array) -> Context:
        return Context(self.tuning, key, key, clip_errors=self.clip_errors)

    def _averaged(self, average: Average, params: ParamRepo) -> Average:
        steps = average.steps + 1
        mean = jax.tree.map(
            lambda old, new: jnp.where(jnp.isinf(new), new, old + (new - old) / steps),
            average.params,
            params,
        )
        return Average(self.keeping_frozen(params, mean), steps)

    def _ids(self, name: str, data: CheckedBatch) -> Array:
        wiring = self.objective.wiring
        mask = mask_of(data.chunk, wiring.axes[name])
        ids = jnp.asarray(data.chunk.inputs[wiring.feeds[name][0].source.port])
        return zero_padding(mask, ids.reshape(mask.shape)).astype(jnp.int32)

    def _counts(self, data: CheckedBatch) -> tuple[Array, Array]:
        """Real frames, and sequences that start, on the axis of the first input."""
        first = self.objective.plan(self.tuning).inputs[0]
        axis = self.objective.wiring.axis(first)
        if axis is None:
            return data.chunk.present.sum(), data.chunk.present.sum()
        real = (data.chunk.flags[axis] & SEQ_NORM) != 0
        return real.sum(), (real & ((data.chunk.flags[axis] & SEQ_START) != 0)).sum()


def _scaled(value: Any, factor: Any) -> Any:
    if isinstance(value, Rows):
        return Rows(value.ids, _scaled(value.values, factor))
    return (value * factor).astype(value.dtype)


def _added(value: Array, update: Any) -> Array:
    if isinstance(update, Rows):
        return update.added_to(value)
    return (value + update).astype(value.dtype)
