"""Fine-tuning a speech model on labelled frames."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from nerv_jax.config import overrides
from nerv_jax.config.classes import OptimizationConfig, TrainerConfig
from nerv_jax.config.recipe import trainer_options
from nerv_jax.data.batch import Batches
from nerv_jax.data.whole import WholeSequences
from nerv_jax.errors import (
    ConfigError,
    DataError,
    FormatError,
    NervWarning,
    UsageError,
    check_choice,
    check_count,
    listing,
)
from nerv_jax.files.paths import PathLike
from nerv_jax.formats import registry
from nerv_jax.formats.api import load_model, save_model
from nerv_jax.graph.connections import OUTPUT
from nerv_jax.graph.network import Network
from nerv_jax.graph.wiring import TIME
from nerv_jax.layers import Dropout
from nerv_jax.model import Model
from nerv_jax.params.ids import match_ids
from nerv_jax.params.placement import HOST
from nerv_jax.toolkits.speech import models, streaming
from nerv_jax.toolkits.speech.batches import FrameBatches
from nerv_jax.toolkits.speech.features import reading
from nerv_jax.toolkits.speech.features.labels import LabelMap, open_labels
from nerv_jax.toolkits.speech.loss import FrameLoss
from nerv_jax.toolkits.speech.rule import kaldi, own_settings
from nerv_jax.train.fit import Stopping, fit
from nerv_jax.train.run_folder import open_run
from nerv_jax.train.state import History, Report, TrainState
from nerv_jax.train.trainer import Trainer

Labels = PathLike | Mapping[str, Any]

# nnet-train-frmshuff's defaults.
_LEARNING_RATE = 0.008
_FRAMES_A_BATCH = 256
_UTTERANCES_A_BATCH = 4
_MOST_UNLABELLED = 0.1  # an aligner fails on a few utterances; more is a mismatch of keys


def fine_tune(
    model: Model | PathLike,
    features: reading.Features,
    labels: Labels,
    out: PathLike | None = None,
    *,
    valid_features: reading.Features | None = None,
    valid_labels: Labels | None = None,
    label_map: LabelMap | None = None,
    feature_transform: Model | PathLike | None = None,
    epochs: int | None = None,
    config: TrainerConfig | None = None,
    settings: Iterable[str] = (),
    shuffle: bool = True,
    out_format: str | None = None,
    overwrite: bool = False,
    allow_commands: bool = False,
    on_epoch: Callable[[Report], object] | None = None,
    progress: bool = True,
    run: PathLike | None = None,
    resume: bool = False,
) -> tuple[Model, History]:
    """Minimise the cross-entropy of frames; gives the model and a report for each epoch.

    With held-out features the model is that of the best epoch, and otherwise of the last. If no
    layer that trains looks across frames, single frames are shuffled into batches. Other networks
    train on whole utterances.

    Args:
        features: what `read_features` takes, or arrays `[time, dim]` by key.
        labels: what `read_labels` takes, or classes `[time]` by key. They also serve for
            `valid_features` unless `valid_labels` is given.
        out: where the model is written: in `out_format`, else the format that the suffix names,
            else the one that it came in.
        feature_transform: a network to apply first, which does not train.
        config: its `opt_config`, `run` and `seed` are used, after the `settings` (`KEY=VALUE`).
            The rule is `optim.kaldi` unless `method` names another; `weight_decay` is its L2.
        allow_commands: run the shell commands in specifiers and in script files.
        on_epoch: is called with each report, whose metrics hold the frame "accuracy".
        run: a run folder, as for `Trainer.fit`; `load_model(run)` gives the whole best model.
        resume: go on from the last checkpoint in `run`, with the same model, data and settings.
    """
    settings = [settings] if isinstance(settings, str) else list(settings)
    has_rate = config is not None
    config = config or TrainerConfig(opt_config={"learning_rate": _LEARNING_RATE})
    config = config.override(settings)
    has_rate = has_rate or overrides.sets("opt_config.learning_rate", settings)
    epochs = config.run.epochs if epochs is None else epochs
    check_count("epochs", epochs)
    if config.has("model_config") or config.has("text"):
        raise ConfigError("The model comes from its file. Leave model_config and text out.")
    if valid_labels is not None and valid_features is None:
        raise UsageError("Held-out labels need their features (--valid).")
    if resume and run is None:
        raise UsageError("Resuming needs the run folder. Give run= (--run).")
    start = models.as_model(model)
    if out is not None:
        out_format = out_format or _format_for(out, model, start)
        _rehearse_saving(out, start, out_format, overwrite)
    frozen = _frozen(start, config.opt_config)
    task = _Task(start, models.as_transform(feature_transform, start), frozen, allow_commands)
    known = open_labels(labels, label_map, allow_commands)
    train = task.examples(features, known)
    options = _with_defaults(config.opt_config, task, train, has_rate)
    seed = config.seed % 2**32
    valid = None
    if valid_features is not None:
        if valid_labels is not None:
            known = open_labels(valid_labels, label_map, allow_commands)
        size = config.run.eval_batch_size or options.batch_size
        valid = task.batches(task.examples(valid_features, known), size, None, drop_rest=False)
    trainer = task.trainer(config.replace(opt_config=options), progress)
    batches = task.batches(train, options.batch_size, seed if shuffle else None, drop_rest=True)
    best = [start]

    def whole(part: Model) -> Model:
        params = start.params.to(HOST).replace(dict(part.params.to(HOST)))
        return dataclasses.replace(start, params=params)

    def after_epoch(state: TrainState, report: Report) -> None:
        if run is None and stopping.monitor.epochs_since_best(state.history) == 0:
            best[0] = whole(trainer.model(state))
        if on_epoch:
            on_epoch(report)

    params = start.params.select(list(trainer.network.param_shapes))
    state = trainer.init(jax.random.key(seed), params)
    training = trainer.training_on(batches, valid)
    stopping = Stopping(epochs, config.run.patience or None, after_epoch)
    if run is None:
        history, tuned = fit(training, state, stopping)[1], best[0]
    else:
        with open_run(run, resume=resume, tensorboard=config.run.tensorboard) as folder:
            folder.whole = whole
            history = fit(training, state, stopping, folder, config.run.checkpoint_minutes)[1]
        tuned = whole(load_model(run))
    if out is not None:
        save_model(out, tuned, out_format, overwrite=overwrite)
    return tuned, history


class _Examples(NamedTuple):
    """An array for each utterance."""

    frames: list[np.ndarray]
    classes: list[np.ndarray]
    weights: list[np.ndarray]


@dataclass
class _Task:
    """A model, cut where its training starts."""

    model: Model
    transform: Model | None
    frozen: set[str]
    allow_commands: bool

    def __post_init__(self) -> None:
        network = self.model.network
        self.loss = FrameLoss.of(network)
        self.head, self.tail = streaming.split(network, self.loss.port)
        if not _trains(network, self.loss.port, self.frozen, dropout_counts=False):
            raise UsageError("No parameter of the model trains: all are fixed or frozen.")
        if self.head and _trains(network, self.head, self.frozen, dropout_counts=True):
            self.head = self.tail = None

    def examples(self, features: reading.Features, labels: Any) -> _Examples:
        name, count = reading.name_of(features), sum(self.loss.widths)
        examples, unlabelled = _Examples([], [], []), []
        given = reading.read_utterances(features, allow_commands=self.allow_commands)
        for one in models.fitting(given, name, self.model, self.transform):
            classes = labels.of(one.key, len(one.frames), one.period)
            if classes is None:
                unlabelled.append(one.key)
            elif len(wrong := classes[(classes < 0) | (classes >= count)]):
                raise DataError(
                    f"{labels.name}: {one.key!r} has the class {wrong[0]}, but the model's are 0 "
                    f"to {count - 1}. Check the label map; Kaldi's alignments need ali-to-pdf."
                )
            elif len(classes):
                weights = np.full(len(classes), one.weight, np.float32)
                for column, array in zip(examples, (one.frames, classes, weights), strict=True):
                    column.append(array)
        missing = f"{labels.name} has no labels for {listing(unlabelled, 3) or 'any frame'}"
        if not examples.frames:
            raise DataError(f"{name}: there is nothing to use, as {missing}. Check the keys.")
        total = len(unlabelled) + len(examples.frames)
        if len(unlabelled) > _MOST_UNLABELLED * total:
            raise DataError(
                f"{name}: {missing}, which is {len(unlabelled)} of its {total} utterances. Check "
                "the keys, or give only the features that have labels."
            )
        if unlabelled:
            warnings.warn(f"{missing} of {name}, which are left out.", NervWarning, stacklevel=3)
        return examples

    def batches(self, data: _Examples, size: int, seed: int | None, *, drop_rest: bool) -> Batches:
        check_count("batch_size", size)
        if self.tail:
            targets = data.classes, data.weights
            return FrameBatches(data.frames, targets, self._fixed, size, seed, drop_rest=drop_rest)
        frames = [prepared for _, prepared in self._fixed(enumerate(data.frames))]
        return WholeSequences([frames, data.classes, data.weights], [TIME] * 3, size, seed)

    def trainer(self, config: TrainerConfig, progress: bool) -> Trainer:
        network, own = self.tail or self.model.network, config.opt_config
        options = trainer_options(config)
        options["frozen"] = sorted(self.frozen & network.param_shapes.keys())
        if own.method == "kaldi":
            rule: Any = kaldi(own.learning_rate, momentum=own.momentum, l2_penalty=own.weight_decay)
        else:
            rule, options["reduction"] = own.build(), own.reduction or "tokens"
        return Trainer(
            network,
            rule,
            loss=self.loss.loss,
            metrics={"accuracy": self.loss.accuracy},
            outputs=[OUTPUT if self.tail else self.loss.port],
            progress=progress,
            **options,
        )

    def _fixed(self, stream: streaming.Stream[int]) -> streaming.Stream[int]:
        stream = models.transformed(self.transform, stream)
        return streaming.run(self.model, stream, self.head) if self.head else stream


def _trains(network: Network, port: str, frozen: set[str], *, dropout_counts: bool) -> bool:
    """Whether training changes what the layers up to `port` compute."""
    names = network.plan([port]).layers
    ids = {id for name in names for id in network.wiring.param_ids[name].values()}
    drops = any(isinstance(network.layers[name], Dropout) for name in names)
    return bool(ids - frozen) or (dropout_counts and drops)


def _frozen(model: Model, options: OptimizationConfig) -> set[str]:
    specs = model.network.wiring.params
    rates = {id: own_settings(model.params, id).get("learn_rate_coef") for id in specs}
    fixed = {id for id, spec in specs.items() if not spec.trainable or rates[id] == 0}
    return fixed | set(match_ids(options.frozen, specs, "the network"))


def _with_defaults(
    options: OptimizationConfig, task: _Task, data: _Examples, has_rate: bool
) -> Any:
    method = options.method or "kaldi"
    check_choice("opt_config.method", method, ("kaldi", "sgd", "adam"))
    size = _FRAMES_A_BATCH if task.tail else _UTTERANCES_A_BATCH
    size = options.batch_size if options.has("batch_size") else size
    if method == "kaldi" and options.clip_norm:
        raise ConfigError("Kaldi's rule has no clip_norm. Set method to 'sgd' or 'adam'.")
    if has_rate:
        return options.replace(method=method, batch_size=size)
    if method != "kaldi":
        raise ConfigError(f"The method {method!r} needs a rate: --set learning_rate=VALUE.")
    # Kaldi's gradient is a sum, so larger batches than its own need a smaller rate.
    frames = size if task.tail else size * np.mean([len(classes) for classes in data.classes])
    rate = _LEARNING_RATE * _FRAMES_A_BATCH / max(float(frames), _FRAMES_A_BATCH)
    return options.replace(method=method, batch_size=size, learning_rate=rate)


def _format_for(out: PathLike, source: Model | PathLike, model: Model) -> str:
    if "kaldi" in model.metadata:
        family = "kaldi" if model.metadata["kaldi"].get("binary", True) else "kaldi-text"
    else:
        family = "tnet" if "tnet" in model.metadata else ""
    named, suffix = registry.name_for_target(out, None, model.metadata), Path(out).suffix.lower()
    from_folder = not isinstance(source, Model) and Path(source).expanduser().is_dir()
    names_none = named == "orbax" and suffix != ".orbax" and not from_folder
    return family if family and (suffix == ".nnet" or names_none) else named


def _rehearse_saving(out: PathLike, model: Model, format: str, overwrite: bool) -> None:
    """Refuse before training what would be refused after it."""
    write = registry.named(format).write_model
    if write is None:
        raise FormatError(f"Cannot write {out}: the format {format!r} holds no network.")
    with suppress(_Rehearsed), registry.new_target(out, overwrite=overwrite) as draft:
        with warnings.catch_warnings(action="ignore", category=NervWarning):
            write(draft, model)
        raise _Rehearsed


class _Rehearsed(Exception):
    """Leaves a write before its draft takes the target's place."""
