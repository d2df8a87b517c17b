"""`Trainer`: a network, an optimiser, and the loops around them."""

import copy
import dataclasses
import functools
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from nerv_jax.compiler.cached import CachedJit
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.data.batch import Batch, Batches, as_batch
from nerv_jax.decode.host_metrics import HostMetric, measured
from nerv_jax.errors import (
    DivergedError,
    UsageError,
    WiringError,
    check_choice,
    check_count,
    check_kind,
    listing,
)
from nerv_jax.files.paths import PathLike
from nerv_jax.formats.run_layout import TUNING
from nerv_jax.graph.network import Network
from nerv_jax.graph.param_checks import needed_params
from nerv_jax.layers.base import Context
from nerv_jax.layers.initialisers import halves
from nerv_jax.model import Model
from nerv_jax.optim.adapter import as_rule
from nerv_jax.optim.schedule import EpochSchedule
from nerv_jax.params.ids import Patterns, match_ids
from nerv_jax.params.repo import ParamRepo
from nerv_jax.train.description import describe
from nerv_jax.train.devices import Devices
from nerv_jax.train.dispatch import Step, Tally, diverged
from nerv_jax.train.filling import filled_or_compiled
from nerv_jax.train.fit import Stopping, Training, Watcher, fit
from nerv_jax.train.infinities import check_not_diverged, infinite_ids
from nerv_jax.train.measures import Measure
from nerv_jax.train.monitor import Monitor
from nerv_jax.train.objective import LOSS, CheckedBatch, Objective, Sums
from nerv_jax.train.passes import Pass, batch_mark, fitted_carry, only_carry
from nerv_jax.train.run_folder import RunFolder, open_run
from nerv_jax.train.state import Average, Evaluation, History, Position, Report, TrainState
from nerv_jax.train.step_calls import OnStep, StepCalls
from nerv_jax.train.trials import choose
from nerv_jax.train.tuned import TunedUpdate, read_choices
from nerv_jax.train.update import EpochConstants, StepState, Update

if TYPE_CHECKING:
    from nerv_jax.config.classes import TrainerConfig


class Trainer:
    """Trains in chunks: state is carried from one to the next, and gradients stop at their edge.

    Args:
        optimizer: one of `nj.optim`, or any Optax optimiser.
        loss: `(outputs, targets, mask)` to a value a frame `[time, batch]` or a value a sequence
            `[batch]`. By default the outputs are the loss.
            A function with a fourth argument named `params` also gets the `ParamRepo`.
        metrics: name to a function of the same form, reported as its mean; or to an `ErrorRate`
            or a `SequenceMetric`, which only evaluation reports.
        outputs: the ports that those functions see. By default the network's outputs, with the
            prediction in place of a loss layer. One output or target is passed bare.
        frozen: ids or globs of parameters that must not move.
        reduction: the gradient is of the loss's "sum", or of its mean over "batch" slots (the
            default, unless the optimiser has its own) or over "tokens".
        clip_errors: the limit on each element of the summed loss's errors that flow back in time.
        schedule: changes the learning rate between epochs.
        tuning: overrides the choice of kernels for training steps. Their products are in
            bfloat16 on a GPU that has it and float32 elsewhere; evaluation is always in float32.
        data_parallel: divide the batch among all devices, of all processes.
        progress: show progress bars on stderr.
        monitor: the validation figure that picks the best epoch, and that `patience` and
            `schedule` go by: "loss", the name of an `ErrorRate`, or "min NAME" or "max NAME".
        on_step: in `epoch` and `fit`, is called after `every` so many steps with the state and a
            dict of the mean "loss" and metrics since the last call, or since the epoch began.
    """

    def __init__(
        self,
        network: Network,
        optimizer: optax.GradientTransformation | optax.MultiSteps,
        *,
        loss: Measure | None = None,
        metrics: Mapping[str, Measure | HostMetric] | None = None,
        outputs: Sequence[str] | None = None,
        frozen: Patterns = (),
        reduction: str | None = None,
        clip_errors: float | None = None,
        schedule: EpochSchedule | None = None,
        tuning: Tuning | None = None,
        data_parallel: bool = False,
        progress: bool = True,
        monitor: str = "loss",
        on_step: OnStep | None = None,
        every: int = 100,
    ) -> None:
        check_kind("network", network, Network, "a Network, such as model.network")
        check_kind("metrics", metrics or {}, Mapping, "a dict from name to function")
        wanted = "an EpochSchedule (an Optax schedule is the optimiser's learning rate)"
        check_kind("schedule", schedule, EpochSchedule | None, wanted)
        self.network = network
        self._progress = progress
        self._rule = as_rule(optimizer)
        self._schedule = schedule or EpochSchedule()
        check_count("every", every)
        self._on_step, self._every = on_step, every
        given = dict(metrics or {})
        if reserved := {LOSS, "perplexity"} & set(given):
            raise UsageError(f"The metric name {reserved.pop()!r} is taken. Choose another.")
        self._monitor = Monitor.named(monitor, given)
        self._host_metrics = {k: v for k, v in given.items() if isinstance(v, HostMetric)}
        measures = {k: v for k, v in given.items() if not isinstance(v, HostMetric)}
        self._objective = Objective(network, loss, measures, outputs)
        self._devices = Devices(data_parallel)
        reduction = reduction or self._rule.reduction or "batch"
        check_choice("reduction", reduction, ("sum", "batch", "tokens"))
        if clip_errors is not None and not clip_errors > 0:
            raise UsageError(f"clip_errors must be above 0, or None, not {clip_errors}.")
        specs = network.wiring.params
        static = [id for id, spec in specs.items() if not spec.trainable]
        self._update = Update(
            self._objective,
            self._rule,
            frozenset(match_ids(frozen, specs, "the network") + static),
            reduction,
            clip_errors,
            (tuning or Tuning()).for_training(),
        )
        self._stops_early = self._update.tuning.stops_loops_early and self._devices.count == 1
        self._use(TunedUpdate(self._update, self._devices.count, {}))
        self._evaluation = self._pass(self._evaluate_batch, self._stops_early)

    @classmethod
    def from_config(
        cls, config: "TrainerConfig", vocab_size: int | None = None, **options: Any
    ) -> "Trainer":
        """The trainer that a config describes; `options` are further arguments of `Trainer`."""
        from nerv_jax.config.recipe import trainer_options

        network = config.model_config.build(vocab_size)
        optimizer = config.optimization_config.build()
        return cls(network, optimizer, **trainer_options(config) | options)

    def init(self, key: Array, params: Mapping[str, Array] | None = None) -> TrainState:
        """A state with `params`, and the other parameters drawn; `state.drawn` lists those."""
        check_kind("key", key, jax.Array, "a random key, such as jax.random.key(0)")
        draw_key, dropout_key = halves(key)
        whole = self.network.init(draw_key, params)
        masters = whole.replace(self._checked(whole))
        drawn = tuple(id for id in whole if id not in (params or {}))
        if params and drawn and self._progress:
            print(f"Drawn afresh, as they were not given: {listing(drawn)}", file=sys.stderr)
        opt_state = filled_or_compiled(self._update.first_opt_state, masters)
        return TrainState(masters, opt_state, dropout_key, _zero(), drawn=drawn)

    def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Array]:
        """One update; gives the new state and the batch's mean loss, without waiting for either.

        `epoch` is faster, as it sends many batches at once and updates parameters in place.
        """
        check_kind("state", state, TrainState, "the result of trainer.init")
        data = self._objective.prepare(as_batch(batch))
        slots = self._devices.slots_for(len(data.chunk.present))
        moving, fixed = self._parts(state)
        if (carry := fitted_carry(self._objective, state.carry, slots)) is not state.carry:
            moving = moving._replace(carry=carry)
            if self._devices.everywhere:
                moving, fixed = self._devices.private_copy((moving, fixed))
        data = self._devices.spread(self.network.wiring, data, lead=0)
        moving, loss = self._one_step(moving, fixed, data)
        return dataclasses.replace(_moved(state, moving), key=fixed.key), loss

    def epoch(
        self, state: TrainState, train: Iterable[Batch], valid: Iterable[Batch] | None = None
    ) -> tuple[TrainState, Report]:
        """One pass over `train`, any iterable of batches, and then over `valid` if it is given."""
        return self._epoch(state, train, valid, None)

    def evaluate(self, params: Mapping[str, Array], data: Iterable[Batch]) -> Evaluation:
        """The loss and metrics over every real frame of `data`, in float32, without dropout."""
        fixed = self._placed(params)
        if self._host_metrics and not isinstance(data, Batches):  # it is gone through twice
            data = [data] if isinstance(data, Batch) else list(map(copy.deepcopy, data))
        tally = self._tally(fixed, data)
        metrics = tally.means()
        if self._host_metrics:
            metrics |= measured(self._host_metrics, Model(self.network, ParamRepo(fixed)), data)
        return Evaluation(metrics.pop(LOSS), tally.count, metrics)

    def fit(
        self,
        state: TrainState,
        train: Iterable[Batch],
        valid: Iterable[Batch] | None = None,
        *,
        epochs: int,
        run: PathLike | None = None,
        callback: Callable[[TrainState, Report], object] | None = None,
        patience: int | None = None,
        resume: bool = False,
        checkpoint_minutes: float = 10.0,
        tensorboard: bool = False,
    ) -> tuple[TrainState, History]:
        """Train until `state.epoch` is `epochs`; gives the last state and all reports.

        Args:
            run: a new folder for checkpoints, metrics and curves; `load_model(run)` gives the
                best epoch. Ctrl-C and SIGTERM save before they stop.
            callback: gets the state and report after each epoch, and returns True to stop.
            patience: stop after this many epochs without a better `monitor`.
            resume: go on from the last checkpoint in `run`, if there is one, and not `state`.
            checkpoint_minutes: the time between checkpoints within an epoch.
            tensorboard: also log to `run/tensorboard` (needs the extra `tensorboard`).
        """
        stopping = Stopping(epochs, patience, callback, self._monitor)
        if resume and isinstance(valid, Iterator):  # resuming goes through it once more
            valid = list(map(copy.deepcopy, valid))
        training = self.training_on(train, valid)
        if run is None:
            if resume or tensorboard:
                raise UsageError("resume and tensorboard need a run folder. Give run=.")
            return fit(training, state, stopping)
        with open_run(run, resume=resume, tensorboard=tensorboard) as folder:
            self.share_tuning(folder)
            return fit(training, state, stopping, folder, checkpoint_minutes)

    def tune(self, batch: Batch) -> Tuning:
        """Time the choices of kernels that `tuning` leaves open, and keep the fastest.

        Each is checked against the reference, and costs a compilation. The choice holds for
        training on batches of this shape on this device, and `fit` records it in its run folder.
        Give the result as `tuning=` to use it for every shape.
        """
        data = self._objective.prepare(as_batch(batch))
        data = self._devices.spread(self.network.wiring, data, lead=0)
        name = self._tuned.name_of(data)
        if name not in self._tuned.choices:
            shows = self._progress and jax.process_index() == 0
            self._use(self._tuned.adding({name: choose(self._update, self._devices, data, shows)}))
        return self._tuned.at(name).tuning

    def model(self, state: TrainState) -> Model:
        """The model that validation sees: with averaged weights, if they are being averaged."""
        params = state.average.params if state.average else state.params
        if self._rule.averaged and not state.average:
            params = self._update.keeping_frozen(
                params, self._rule.averaged(state.opt_state, params)
            )
        return Model(self.network, _like(state.params, params))

    def describe(self, chunk_size: int = 35, batch_size: int = 20) -> str:
        """The schedule of a training step, and the kernels chosen for this device and shape.

        For each cycle it says what was hoisted and what stayed, which loop runs it, and why.
        """
        check_count("batch_size", batch_size)
        update = self._tuned.at(self._tuned.name(self._devices.slots_for(batch_size), [chunk_size]))
        return describe(update, chunk_size, batch_size, self._devices.count)

    def training_on(self, train: Iterable[Batch], valid: Iterable[Batch] | None) -> Training:
        """This trainer and its data, as `fit` sees them. For the library's own use."""
        return Training(
            network=self.network,
            epoch=lambda state, watcher: self._epoch(state, train, valid, watcher),
            valid_loss=None if valid is None else functools.partial(self._loss_on, valid),
            model=self.model,
            fresh_carry=lambda: fitted_carry(self._objective, None, 1),
            anyone=self._devices.anyone,
        )

    def share_tuning(self, folder: RunFolder, batch: Batch | None = None) -> None:
        """Take a resumed run's choices, tune for a `batch`, and record all. For the library."""
        file = folder.path / TUNING
        if folder.has_checkpoint and file.exists():
            tuned = self._tuned.adding(read_choices(file))
            if tuned.choices != self._tuned.choices:
                self._use(tuned)
        if batch is not None:
            self.tune(batch)
        if self._tuned.choices or file.exists():
            folder.keep(TUNING, self._tuned.to_json())

    def _tally(self, fixed: Mapping[str, Array], data: Iterable[Batch]) -> Tally:
        tally = Tally(0, (), None)
        self._evaluation.run(only_carry(), fixed, data, tally, "evaluation")
        return tally

    def _loss_on(self, data: Iterable[Batch], params: Mapping[str, Array]) -> float:
        """As `evaluate` gives it, without the decoding that metrics may need."""
        return self._tally(self._placed(params), data).means()[LOSS]

    def _placed(self, params: Mapping[str, Array]) -> dict[str, Array]:
        fixed = self._checked(params)
        return self._devices.private_copy(fixed) if self._devices.everywhere else fixed

    def _use(self, tuned: TunedUpdate) -> None:
        def one_step(*arguments: Any) -> tuple[StepState, Array]:
            moving, sums = tuned(*arguments)
            return moving, sums[LOSS][0] / jnp.where(sums[LOSS][1], sums[LOSS][1], 1)

        self._tuned = tuned
        self._one_step = CachedJit(one_step, out_shardings=self._devices.everywhere)
        # What was tuned holds for one shape, which further padding would change.
        self._training = self._pass(tuned, self._stops_early and not tuned.choices)

    def _pass(self, step: Step, joins_lengths: bool) -> Pass:
        return Pass(step, self._objective, self._devices, self._progress, joins_lengths)

    def _epoch(
        self,
        state: TrainState,
        train: Iterable[Batch],
        valid: Iterable[Batch] | None,
        watcher: Watcher | None,
    ) -> tuple[TrainState, Report]:
        check_kind("state", state, TrainState, "the result of trainer.init")
        position, label = state.position, f"epoch {state.epoch + 1}"
        started = time.perf_counter() - position.seconds
        tally = Tally(position.batches, position.sums, label)
        moving, fixed = self._parts(state)
        if not position.batches:
            moving = moving._replace(carry=None)
        moving, fixed = self._devices.private_copy((moving, fixed))

        def snapshot(moving: StepState, last: CheckedBatch) -> TrainState:
            tally.settle()
            here = Position(
                tally.batches, batch_mark(last), time.perf_counter() - started, tally.sums
            )
            return dataclasses.replace(_moved(state, moving), position=here)

        calls = None
        if self._on_step:
            calls = StepCalls(self._on_step, self._every, int(state.step) - position.batches, tally)

        def after_call(moving: StepState, last: CheckedBatch, done: int) -> None:
            if calls and calls.is_due(done):  # the next call would donate what the user keeps
                calls.call(snapshot(self._devices.private_copy(moving), last))
            if watcher:
                watcher(functools.partial(snapshot, moving, last))

        def begin_validation() -> None:
            if valid is not None:
                self._evaluation.begin(
                    only_carry(), self._placed(state.params), valid, "evaluation"
                )

        try:
            moving = self._training.run(
                moving, fixed, train, tally, label,
                epoch=state.epoch, position=position, after_call=after_call,
                stretch=calls.due if calls else None, meanwhile=begin_validation,
            )  # fmt: skip
        except DivergedError as error:
            if ids := infinite_ids(state.params):
                raise DivergedError(
                    f"{error} Or a label needs what an infinity in {listing(sorted(ids))} forbids."
                ) from None
            raise
        speed = tally.count / (time.perf_counter() - started)
        moved = _moved(state, moving._replace(carry=None))
        return self._finish(moved, state.params, tally, speed, valid)

    def _finish(
        self,
        state: TrainState,
        before: ParamRepo,
        tally: Tally,
        speed: float,
        valid: Iterable[Batch] | None,
    ) -> tuple[TrainState, Report]:
        rate = self._rule.learning_rate and self._rule.learning_rate(state.opt_state)
        if self._rule.end_epoch:
            opt_state, params = self._rule.end_epoch(state.opt_state, state.params)
            kept = self._update.keeping_frozen(state.params, params)
            state = dataclasses.replace(state, opt_state=opt_state, params=kept)
        check_not_diverged(before, state.params, f"epoch {state.epoch + 1}")
        result = None if valid is None else self.evaluate(self.model(state).params, valid)
        if result and not math.isfinite(result.loss):
            raise diverged(f"The validation loss is {result.loss} after epoch {state.epoch + 1}.")
        metrics = tally.means()
        report = Report(
            state.epoch + 1,
            metrics.pop(LOSS),
            result.loss if result else None,
            None if rate is None else float(rate) * self._rate_scale(state),
            speed,
            metrics,
            result.metrics if result else {},
        )
        history = History([*state.history, report])
        average = state.average
        if average is None and self._schedule.starts_averaging(self._monitor.costs(history)):
            average = Average(state.params, _zero())
        return dataclasses.replace(
            state, history=history, position=Position(), average=average
        ), report

    def _parts(self, state: TrainState) -> tuple[StepState, EpochConstants]:
        if self.network.objection and (isinstance(state.step, jax.core.Tracer) or not state.step):
            raise WiringError(self.network.objection)
        moving = StepState(state.params, state.opt_state, state.step, state.carry, state.average)
        return moving, EpochConstants(state.key, self._rate_scale(state), state.epoch)

    def _rate_scale(self, state: TrainState) -> float:
        return float(self._schedule.rate_scale(state.epoch, self._monitor.costs(state.history)))

    def _checked(self, params: Mapping[str, Array]) -> dict[str, Array]:
        return needed_params(self.network.wiring, list(self.network.layers), params)

    def _evaluate_batch(
        self, moving: StepState, params: Any, data: CheckedBatch
    ) -> tuple[StepState, Sums]:
        tuning = dataclasses.replace(self._update.tuning, precision="float32")
        with tuning.products():
            _, (sums, carry) = self._objective(params, data, moving.carry, Context(tuning))
        return moving._replace(carry=carry), sums


def _zero() -> Array:
    return jax.device_put(np.int32(0))


def _moved(state: TrainState, moving: StepState) -> TrainState:
    return dataclasses.replace(
        state, **moving._replace(params=_like(state.params, moving.params))._asdict()
    )


def _like(original: ParamRepo, params: ParamRepo) -> ParamRepo:
    """`params` with the metadata of `original`; `jit` may return none."""
    return original.map(lambda id, _: params[id])
