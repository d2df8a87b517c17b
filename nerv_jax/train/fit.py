"""Epochs until something says stop, with checkpoints by time and on a signal."""

import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from nerv_jax.errors import NervWarning, UsageError, check_count
from nerv_jax.graph.network import Network
from nerv_jax.graph.run import Carry
from nerv_jax.model import Model
from nerv_jax.params.repo import ParamRepo
from nerv_jax.train.infinities import infinite_ids
from nerv_jax.train.monitor import Monitor
from nerv_jax.train.run_folder import RunFolder
from nerv_jax.train.state import History, Report, TrainState

# Called between dispatches with a function that gives the state in mid-epoch.
Watcher = Callable[[Callable[[], TrainState]], None]


@dataclass(frozen=True)
class Training:
    """What `fit` needs of a trainer and its data.

    Attributes:
        epoch: trains for one epoch, and validates if there is a `valid_loss`.
        valid_loss: of any parameters, on the validation data.
        fresh_carry: a carry of any batch size, which shows the structure of a stored one.
        anyone: whether any process has a wish, so that all act on it at the same step.
    """

    network: Network
    epoch: Callable[[TrainState, Watcher | None], tuple[TrainState, Report]]
    valid_loss: Callable[[ParamRepo], float] | None
    model: Callable[[TrainState], Model]
    fresh_carry: Callable[[], Carry]
    anyone: Callable[[bool], bool]


@dataclass(frozen=True)
class Stopping:
    """The reasons for which `fit` ends."""

    epochs: int
    patience: int | None
    callback: Callable[[TrainState, Report], object] | None
    monitor: Monitor = field(default_factory=Monitor)

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs)
        if self.patience is not None:
            check_count("patience", self.patience)

    def is_done(self, history: History) -> bool:
        since = self.monitor.epochs_since_best(history)
        is_stale = self.patience is not None and since >= self.patience
        return len(history) >= self.epochs or is_stale


def fit(
    training: Training,
    state: TrainState,
    stopping: Stopping,
    folder: RunFolder | None = None,
    checkpoint_minutes: float = 0.0,
) -> tuple[TrainState, History]:
    """See `Trainer.fit`."""
    if stopping.patience and not training.valid_loss:
        raise UsageError("Early stopping (patience) needs validation data.")
    if stopping.monitor != Monitor() and not training.valid_loss:
        raise UsageError("monitor is a figure of validation, so it needs validation data.")
    if folder:
        folder.monitor = stopping.monitor
    if folder and folder.has_checkpoint:
        state = folder.restore(state, training.network, training.fresh_carry(), training.valid_loss)
        if stopping.is_done(state.history):
            warnings.warn(
                f"Training already ended after {state.epoch} epochs, so {folder.path} stays as it "
                "is. To go on, raise epochs (it is the total) or patience.",
                NervWarning,
                stacklevel=3,
            )
    elif stopping.is_done(state.history):
        raise UsageError(
            f"This state's training already ended after {state.epoch} epochs, so fit would make no "
            "step. To go on, raise epochs (it is the total) or patience. On new data, start from "
            "trainer.init(key, state.params)."
        )
    with ExitStack() as stack:
        saver = None
        if folder:
            signals = stack.enter_context(_caught_signals())
            saver = _Saver(
                training, folder, 60 * checkpoint_minutes, signals, infinite_ids(state.params)
            )
        while not stopping.is_done(state.history):
            state, report = training.epoch(state, saver.in_epoch if saver else None)
            if saver:
                saver.save(state)
            if stopping.callback and _is_true(stopping.callback(state, report)):
                break
        if folder and saver:
            folder.finish(state.history)
            saver.stop_if_asked()
    return state, state.history


def _is_true(answer: object) -> bool:
    """Only a boolean stops: a lambda may return a count of bytes written, or any object."""
    return answer is True or (getattr(answer, "dtype", None) == "bool" and bool(answer))


class _Saver:
    def __init__(
        self,
        training: Training,
        folder: RunFolder,
        seconds: float,
        signals: list[int],
        infinite: frozenset[str],
    ) -> None:
        self._training, self._folder, self._infinite = training, folder, infinite
        self._seconds, self._signals = seconds, signals
        self._saved_at = time.monotonic()

    def in_epoch(self, current: Callable[[], TrainState]) -> None:
        anyone = self._training.anyone
        stops = anyone(bool(self._signals))
        if stops or anyone(time.monotonic() - self._saved_at >= self._seconds):
            self.save(current())
        if stops:
            self._stop()

    def stop_if_asked(self) -> None:
        if self._training.anyone(bool(self._signals)):
            self._stop()

    def save(self, state: TrainState) -> None:
        self._folder.save(state, self._training.model(state), self._infinite)
        self._saved_at = time.monotonic()

    def _stop(self) -> None:
        self._folder.wait()
        warnings.warn(
            f"Interrupted. The run is saved in {self._folder.path}; continue it with resume=True "
            "(--resume).",
            NervWarning,
            stacklevel=2,
        )
        if signal.SIGINT in self._signals:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Note the first Ctrl-C or SIGTERM; a second one has its usual effect."""
    caught: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if is_main}

    def put_back() -> None:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def note(number: int, _: Any) -> None:
        caught.append(number)
        put_back()

    for number in earlier:
        signal.signal(number, note)
    try:
        yield caught
    finally:
        put_back()
