"""Writing a run folder: one writer at a time, checkpoints in the background."""

import dataclasses
import json
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
import jax

from nerv_jax.errors import FileError, FormatError, TargetExistsError, UsageError
from nerv_jax.files import atomic
from nerv_jax.files.paths import PathLike, is_there, local, os_errors
from nerv_jax.files.replacing import remove, standing
from nerv_jax.formats import orbax
from nerv_jax.formats import run_layout as layout
from nerv_jax.formats.run_folder import VERSION, check_version, saved
from nerv_jax.graph.network import Network
from nerv_jax.graph.run import Carry
from nerv_jax.late_names import optional
from nerv_jax.model import Model
from nerv_jax.params.repo import ParamRepo
from nerv_jax.train import curves, snapshot
from nerv_jax.train.monitor import Monitor
from nerv_jax.train.state import History, TrainState

# Another device or batch size rounds a loss otherwise, by less than this.
_SAME_LOSS = 1e-4


class RunFolder:
    """An open run folder. With several processes, all read it and process 0 writes.

    Until the first `save`, nothing that was in the folder is changed.
    """

    def __init__(self, path: Path, writer: ThreadPoolExecutor, tensorboard: Any) -> None:
        self.path = path
        self.writes = jax.process_index() == 0
        self.model_metadata: Mapping[str, Any] = {}
        self.monitor = Monitor()
        self.best_cost: float | None = None
        # The model that the best checkpoint holds, where only a part of it trains.
        self.whole: Callable[[Model], Model] | None = None
        self.changes_settings = False
        self.is_taken_over = False
        self._writer, self._tensorboard = writer, tensorboard
        self._pending: Future[None] | None = None
        self._files: dict[str, bytes] = {}
        self.provisional: list[Path] = []  # what to delete if the run fails before it saves

    @property
    def has_checkpoint(self) -> bool:
        return saved(self.path, layout.LAST) is not None

    def keep(self, name: str, content: bytes) -> None:
        """Write a file that describes the run. A resumed run does so at its first `save`."""
        if self.writes and not self.has_checkpoint and not (self.path / name).exists():
            self.provisional.append(self.path / name)
            atomic.write_bytes(self.path / name, content, overwrite=False)
        else:
            self._files[name] = content

    @contextmanager
    def cache(self) -> Iterator[Path]:
        """A folder for `Corpus.read`. The other processes get a temporary one."""
        if not self.writes:
            # What is mapped from it stays readable after it is deleted.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                yield Path(scratch)
            return
        folder = self.path / layout.CACHE / "process-0"

        def entries() -> list[Path]:
            return [x for x in (folder.parent, folder, *folder.glob("[!.]*")) if x.exists()]

        before = entries()
        yield folder
        self.provisional += [entry for entry in entries() if entry not in before]

    def restore(
        self,
        like: TrainState,
        network: Network,
        carry: Carry,
        valid_loss: Callable[[ParamRepo], float] | None,
    ) -> TrainState:
        """The last checkpoint, which must be of this network, optimiser and validation."""
        try:
            with os_errors(self.path, "read"):
                last = orbax.open_checkpoint(standing(self.path / layout.LAST))
                if last.structure and Network.from_dict(dict(last.structure.network)) != network:
                    raise UsageError("it holds another model.")
                state = snapshot.restore(last.arrays.to_repo(), last.extra, like, carry)
                place = saved(self.path, layout.BEST)
                best = orbax.open_checkpoint(place) if place else None
                if best and best.extra.get("valid_loss") is not None:
                    now = valid_loss(best.arrays.to_repo()) if valid_loss else None
                    _check_validation(best.extra["valid_loss"], now)
                    self.best_cost = self._cost_of(best.extra, state.history)
        except UsageError as error:
            raise UsageError(
                f"Cannot resume {self.path}: {error} Use the run's own settings, or a new folder."
            ) from None
        if self.changes_settings:
            with os_errors(self.path, "read"):
                earlier = layout.EARLIER_CONFIG.format(int(state.step))
                if not (self.path / earlier).exists():  # it is written before its successor
                    self._files = {earlier: (self.path / layout.CONFIG).read_bytes()} | self._files
        return state

    def finish(self, history: History) -> None:
        """End a run. If it had nothing left to train, its folder's settings stay as they were."""
        self._files.clear()
        self._take_over(history)

    def _take_over(self, history: History) -> None:
        """Make the folder that of this run, now that nothing can refuse it any more."""
        if self.is_taken_over or not self.writes:
            return
        self.is_taken_over = True
        own = layout.MARKER, layout.BEST, layout.LAST, layout.METRICS, layout.CURVES, *self._files
        with os_errors(self.path, "write"):
            for name in own:
                atomic.tidy(self.path / name)
        for name, content in self._files.items():
            atomic.write_bytes(self.path / name, content, overwrite=True)
        self._write_history(history)  # a kill may have come between a checkpoint and its metrics

    def save(self, state: TrainState, model: Model, infinite: frozenset[str]) -> None:
        """Copy the state to the host now, and write it while training goes on."""
        if not self.writes:
            return
        self.wait()
        arrays, extra = snapshot.take(state, infinite)
        history, ends_epoch = state.history, not state.position.batches
        cost, best = self.monitor.cost(history[-1]) if ends_epoch else None, None
        if ends_epoch and (self.best_cost is None or (cost is not None and cost <= self.best_cost)):
            self.best_cost = cost
            best = Model(
                model.network, snapshot.on_host(model.params, infinite), self.model_metadata
            )
            best = self.whole(best) if self.whole else best
        last = Model(model.network, arrays.select(list(model.params)), self.model_metadata)

        self._take_over(History(history[:-1] if ends_epoch else history))

        def write_checkpoint(name: str, held: Model, repo: Any, extra: Any) -> None:
            described = held if _can_save(held.network) else None
            orbax.write_repo(self.path / name, repo, extra=extra, model=described, overwrite=True)

        def write() -> None:
            # The last checkpoint decides where a resumed run goes on, so the best comes before it.
            if best is not None:
                notes = {
                    "epoch": len(history),
                    "valid_loss": history[-1].valid_loss,
                    "monitor": list(dataclasses.astuple(self.monitor)),
                }
                write_checkpoint(layout.BEST, best, best.params, notes)
            write_checkpoint(layout.LAST, last, arrays, extra)
            if ends_epoch:
                self._write_history(history)
                self._log(history[-1].to_dict())

        self._pending = self._writer.submit(write)

    def wait(self) -> None:
        """Finish the write that is under way, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _cost_of(self, notes: Mapping[str, Any], history: History) -> float:
        """The monitored figure of the best checkpoint, which a kill may leave an epoch ahead."""
        epoch, own = notes["epoch"], list(dataclasses.astuple(self.monitor))
        costs = self.monitor.costs(History(history[epoch - 1 :])) or [math.inf]
        cost = notes["valid_loss"] if self.monitor == Monitor() else costs[0]
        # Not every folder names its monitor, but no later epoch can have been better by it.
        if notes.get("monitor", own) != own or min(costs[1:], default=cost) < cost:
            raise UsageError("its best epoch was chosen by another monitor.")
        return cost

    def _write_history(self, history: History) -> None:
        if history:
            lines = "".join(json.dumps(report.to_dict()) + "\n" for report in history)
            atomic.write_bytes(self.path / layout.METRICS, lines.encode(), overwrite=True)
            picture = curves.picture([report.to_dict() for report in history], "png")
            atomic.write_bytes(self.path / layout.CURVES, picture, overwrite=True)

    def _log(self, line: dict[str, Any]) -> None:
        if self._tensorboard:
            with os_errors(self.path / layout.TENSORBOARD, "write"):
                log = self._tensorboard.SummaryWriter(str(self.path / layout.TENSORBOARD))
            for name, value in line.items():
                if name != "epoch" and value is not None:
                    log.add_scalar(name, value, line["epoch"])
            log.close()


@contextmanager
def open_run(path: PathLike, *, resume: bool, tensorboard: bool = False) -> Iterator[RunFolder]:
    """Lock a run folder. Unless `resume`, it must not hold a run that has saved anything."""
    folder = local(path)
    log = optional("tensorboardX", "tensorboard", "A TensorBoard log") if tensorboard else None
    with ExitStack() as stack:
        run = RunFolder(folder, stack.enter_context(ThreadPoolExecutor(1)), log)
        with os_errors(folder, "write"):
            _refuse_foreign(folder)
            if run.writes:
                stack.enter_context(atomic.making_folder(folder))
                stack.enter_context(_locked(run))
            if not resume and (run.has_checkpoint or saved(folder, layout.BEST)):
                raise TargetExistsError(
                    f"{folder} already holds a run. Continue it with resume=True (--resume), or "
                    "choose another folder."
                )
            if not (folder / layout.MARKER).exists():
                run.keep(layout.MARKER, json.dumps({"version": VERSION}).encode())
        stack.callback(run.wait)
        yield run


def _check_validation(recorded: float, now: float | None) -> None:
    """The best checkpoint's own loss tells other data from the same data in other batches."""
    if now is None:
        raise UsageError(
            "it chooses its best epoch by validation, and cannot go on without validation data "
            "(--valid)."
        )
    if not math.isclose(recorded, now, rel_tol=_SAME_LOSS, abs_tol=_SAME_LOSS / 100):
        raise UsageError(
            f"its best epoch had the validation loss {recorded:.6g} and now has {now:.6g}, so the "
            "validation data or the loss is another, and epochs cannot be compared."
        )


def _refuse_foreign(folder: Path) -> None:
    if not is_there(folder):
        return
    # Listed first, as process 0 may be filling the folder, and it writes the marker first.
    is_free = folder.is_dir() and all(entry.name.startswith(".") for entry in folder.iterdir())
    if folder.is_dir() and (folder / layout.MARKER).exists():
        check_version(folder)
        if set(json.loads((folder / layout.MARKER).read_bytes())) == {"version"}:
            return
    elif is_free:
        return
    raise TargetExistsError(f"{folder} exists and is no run folder. Choose a new folder.")


@contextmanager
def _locked(run: RunFolder) -> Iterator[None]:
    """Hold the folder; and if the run fails before it saves, take back all that it added."""
    file = run.path / layout.LOCK
    is_new = not (run.path / layout.MARKER).exists()
    if is_new and file.exists() and file.stat().st_size:  # locking would empty it
        raise TargetExistsError(f"{file} belongs to another program. Choose a new folder.")
    made = [] if file.exists() else [file]
    lock = filelock.FileLock(file)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FileError(
            f"Another process is training in {run.path}. Stop it first, or choose another folder."
        ) from None
    try:
        yield
    except Exception:
        for path in () if run.is_taken_over else reversed([*made, *run.provisional]):
            remove(path)
        raise
    finally:
        lock.release()


def _can_save(network: Network) -> bool:
    """A network that holds functions is left out of checkpoints; its parameters are not."""
    try:
        network.to_dict()
    except FormatError:
        return False
    return True
