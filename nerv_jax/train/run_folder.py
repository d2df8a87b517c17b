"""Writing a run folder: one writer at a time, checkpoints in the background."""

import json
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import filelock
import jax

from nerv_jax.errors import FileError, FormatError, TargetExistsError, UsageError
from nerv_jax.files.atomic import recover, remove_drafts, write_bytes
from nerv_jax.files.paths import PathLike, os_errors
from nerv_jax.formats import orbax
from nerv_jax.formats import run_folder as layout
from nerv_jax.formats.api import load_model, load_params
from nerv_jax.graph.execution import Carry
from nerv_jax.graph.model import Model
from nerv_jax.graph.network import Network
from nerv_jax.train import curves, snapshot
from nerv_jax.train.state import History, TrainState

_LOCK = ".lock"
CACHE = "cache"


class RunFolder:
    """An open run folder. With several processes, all read it and process 0 writes."""

    def __init__(self, path: Path, writer: ThreadPoolExecutor, tensorboard: Any) -> None:
        self.path = path
        self.writes = jax.process_index() == 0
        self.model_metadata: Mapping[str, Any] = {}
        self.files: Mapping[str, bytes] = {}
        self._writer, self._tensorboard = writer, tensorboard
        self._pending: Future[None] | None = None
        self.best_loss: float | None = None

    @property
    def has_checkpoint(self) -> bool:
        recover(self.path / layout.LAST)
        return (self.path / layout.LAST).exists()

    def write_files(self) -> None:
        """Write `files`, once it is certain that they describe the run in this folder."""
        for name, content in self.files.items() if self.writes else ():
            write_bytes(self.path / name, content, overwrite=True)

    def restore(self, like: TrainState, network: Network, carry: Carry) -> TrainState:
        """The last checkpoint, which must be of this network and of `like`'s optimiser."""
        path = self.path / layout.LAST
        try:
            if (load_model(path).network if orbax.read_structure(path) else network) != network:
                raise UsageError("it holds another model.")
            state = snapshot.restore(load_params(path), orbax.read_extra(path), like, carry)
        except UsageError as error:
            raise UsageError(
                f"Cannot resume {self.path}: {error} Use the run's own settings, or a new folder."
            ) from None
        recover(self.path / layout.BEST)
        if (self.path / layout.BEST).exists():
            self.best_loss = orbax.read_extra(self.path / layout.BEST)["valid_loss"]
        if self.writes:  # a kill may have come between the checkpoint and its metrics
            self._write_history(state.history)
        return state

    def save(self, state: TrainState, model: Model, frozen: frozenset[str]) -> None:
        """Copy the state to the host now, and write it while training goes on."""
        if not self.writes:
            return
        self.wait()
        arrays, extra = snapshot.take(state, frozen)
        history, ends_epoch = state.history, not state.position.batches
        loss, best = history[-1].valid_loss if ends_epoch else None, None
        if ends_epoch and (self.best_loss is None or (loss is not None and loss <= self.best_loss)):
            self.best_loss, best = loss, snapshot.on_host(model.params, frozen)

        def write_checkpoint(name: str, repo: Any, extra: Any) -> None:
            held = Model(model.network, repo.select(list(model.params)), self.model_metadata)
            described = held if _can_save(model.network) else None
            orbax.write_repo(self.path / name, repo, extra=extra, model=described, overwrite=True)

        def write() -> None:
            # The last checkpoint decides where a resumed run goes on, so the best comes before it.
            if best is not None:
                write_checkpoint(layout.BEST, best, {"epoch": len(history), "valid_loss": loss})
            write_checkpoint(layout.LAST, arrays, extra)
            if ends_epoch:
                self._write_history(history)
                self._log(history[-1].to_dict())

        self._pending = self._writer.submit(write)

    def wait(self) -> None:
        """Finish the write that is under way, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write_history(self, history: History) -> None:
        if history:
            lines = "".join(json.dumps(report.to_dict()) + "\n" for report in history)
            write_bytes(self.path / layout.METRICS, lines.encode(), overwrite=True)
            picture = curves.picture(history, "png")
            write_bytes(self.path / "curves.png", picture, overwrite=True)

    def _log(self, line: dict[str, Any]) -> None:
        if self._tensorboard:
            log = self._tensorboard(str(self.path / "tensorboard"))
            for name, value in line.items():
                if name != "epoch" and value is not None:
                    log.add_scalar(name, value, line["epoch"])
            log.close()


@contextmanager
def open_run(path: PathLike, *, resume: bool, tensorboard: bool = False) -> Iterator[RunFolder]:
    """Lock a run folder. Unless `resume`, it must not hold a run that has saved anything."""
    folder = Path(path).expanduser()
    log = _summary_writer() if tensorboard else None
    with ExitStack() as stack:
        run = RunFolder(folder, stack.enter_context(ThreadPoolExecutor(1)), log)
        with os_errors(folder, "write"):
            _refuse_foreign(folder)
            if run.writes:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(folder))
            if not resume and (run.has_checkpoint or (folder / layout.BEST).exists()):
                raise TargetExistsError(
                    f"{folder} already holds a run. Continue it with resume=True (--resume), or "
                    "choose another folder."
                )
            if run.writes:
                marker = json.dumps({"version": layout.VERSION}).encode()
                write_bytes(folder / layout.MARKER, marker, overwrite=True)
                for place in (folder, folder / "checkpoints", *folder.glob(f"{CACHE}/*")):
                    remove_drafts(place)
        stack.callback(run.wait)
        yield run


def _refuse_foreign(folder: Path) -> None:
    if (folder / layout.MARKER).exists():
        layout.check_version(folder)
    elif folder.is_file() or any(not entry.name.startswith(".") for entry in folder.glob("*")):
        raise TargetExistsError(f"{folder} exists and is no run folder. Choose a new folder.")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise FileError(
            f"Another process is training in {folder}. Stop it first, or choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _summary_writer() -> Callable[[str], Any]:
    try:
        return import_module("tensorboardX").SummaryWriter
    except ImportError:
        raise UsageError(
            "TensorBoard logs need another package: pip install 'nerv-jax[tensorboard]'."
        ) from None


def _can_save(network: Network) -> bool:
    """A network that holds functions is left out of checkpoints; its parameters are not."""
    try:
        network.to_dict()
    except FormatError:
        return False
    return True
