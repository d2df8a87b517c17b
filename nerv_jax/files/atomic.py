"""Writes that leave either the old file or the new one, whenever they are interrupted.

A write is made in a hidden, private folder beside its target, and then takes the target's place.
"""

import errno
import os
import platform
import re
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from nerv_jax.errors import NervError, TargetExistsError, UsageError
from nerv_jax.files.paths import PathLike, is_there, local, os_errors
from nerv_jax.files.replacing import OwnFiles, remove, replace, standing

_RETRIES = 5
_DRAFT = re.compile(
    r"\.(?P<name>.*)\.(?P<host>[0-9a-f]{8})\.(?P<process>\d{1,9})\.\w{8}\.draft",
    re.DOTALL,
)

_T = TypeVar("_T")


class _Write(NamedTuple):
    given: PathLike
    target: Path
    draft: Path
    overwrite: bool
    own_files: OwnFiles | None


class Drafts:
    """Several writes, of which none takes its place before all are made. See `drafting`."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._rooms: dict[Path, Path] = {}
        self._writes: list[_Write] = []

    def add(self, path: PathLike, *, overwrite: bool, own_files: OwnFiles | None = None) -> Path:
        """An unused absolute path, with the suffixes of `path`, for what is to replace it.

        Without `own_files`, no folder is replaced. What they do not list stays in the folder.
        """
        with os_errors(path, "write"):
            target = Path(os.path.realpath(local(path)))
            _check(target, overwrite, own_files)
            if target.parent not in self._rooms:
                self._cleanup.enter_context(making_folder(target.parent))
                prefix = f".{target.name[:50]}.{_host()}.{os.getpid()}."
                room = Path(tempfile.mkdtemp(".draft", prefix, target.parent))
                self._cleanup.callback(remove, room)
                self._rooms[target.parent] = room
        draft = self._rooms[target.parent] / f"{len(self._writes)}.{Path(path).name[-40:]}"
        self._writes.append(_Write(path, target, draft, overwrite, own_files))
        return draft

    def _publish(self) -> None:
        for write in self._writes:
            with os_errors(write.given, "write"):
                for entry in (*write.draft.rglob("*"), write.draft):
                    _sync(entry)
                _check(write.target, write.overwrite, write.own_files)  # it may have appeared
        for write in self._writes:
            with os_errors(write.given, "write"):
                replace(write.target, write.draft, write.own_files)
        for folder in self._rooms:
            _sync(folder)

    def _remove_abandoned(self) -> None:
        for folder in self._rooms:
            _remove_drafts(folder, _is_abandoned)


@contextmanager
def drafting() -> Iterator[Drafts]:
    """On leaving without an error, the drafts take their places. Else nothing has changed."""
    with ExitStack() as cleanup:
        drafts = Drafts(cleanup)
        try:
            yield drafts
        except OSError as error:
            if not isinstance(error, NervError):  # they may be what fills the disk
                drafts._remove_abandoned()
            raise
        drafts._publish()
        drafts._remove_abandoned()


@contextmanager
def atomic_target(
    path: PathLike, *, overwrite: bool, own_files: OwnFiles | None = None
) -> Iterator[Path]:
    """Yield an unused path; the file or folder made there replaces `path`. See `Drafts.add`."""
    with os_errors(path, "write"), drafting() as drafts:
        yield drafts.add(path, overwrite=overwrite, own_files=own_files)


def write_bytes(path: PathLike, data: bytes, *, overwrite: bool) -> None:
    """Write a whole file atomically."""
    with atomic_target(path, overwrite=overwrite) as draft:
        draft.write_bytes(data)


@contextmanager
def making_folder(folder: Path) -> Iterator[None]:
    """Make `folder` and its parents, and after an error take back those that are still empty."""
    missing = [place for place in (folder, *folder.parents) if not is_there(place)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for place in missing:
            with suppress(OSError):
                place.rmdir()
        raise


def steadily(paths: Collection[PathLike], read: Callable[[], _T]) -> _T:
    """`read()`, tried again if it fails while a folder at or in one of `paths` is replaced."""
    for _ in range(_RETRIES):
        before = list(map(_stamp, paths))
        try:
            return read()
        except NervError:
            if before == list(map(_stamp, paths)):
                raise
    return read()


def tidy(path: Path) -> None:
    """Undo what killed writes to `path` left. Only for one who holds the lock on it."""
    target = Path(os.path.realpath(path))
    if (old := standing(target)) != target:
        old.rename(target)
    _remove_drafts(target.parent, lambda draft: draft["name"] == target.name[:50])


def _check(target: Path, overwrite: bool, own_files: OwnFiles | None) -> None:
    old = standing(target)
    if not is_there(old):
        return
    if old.is_dir() and own_files is None:
        raise TargetExistsError(f"{target} is a folder, which a file never replaces. Name a file.")
    if not old.is_dir() and not old.is_file():
        raise TargetExistsError(f"{target} is a pipe or a device. Name a file.")
    if old.is_dir() and own_files and any(old.iterdir()) and own_files(old) is None:
        raise TargetExistsError(
            f"{target} is a folder that is not just a checkpoint, so it is never replaced. "
            "Name a new path, such as one inside it."
        )
    if not overwrite:
        raise TargetExistsError(
            f"{target} exists. Choose another name, or replace it with overwrite=True "
            "(--overwrite on the command line)."
        )
    with suppress(FileNotFoundError):  # a process may have no current folder
        if Path.cwd().is_relative_to(old):
            raise UsageError(f"{target} holds the current folder. Replace it from outside.")


def _stamp(path: PathLike) -> object:
    with suppress(OSError, NervError):
        folder = local(path)
        places = [folder, *sorted(entry for entry in folder.iterdir() if entry.is_dir())]
        return [(status.st_ino, status.st_ctime_ns) for status in map(Path.stat, places)]
    return None


def _host() -> str:
    return f"{zlib.crc32(platform.node().encode()):08x}"


def _is_abandoned(draft: re.Match[str]) -> bool:
    """Whether a process of this machine left it when it died."""
    if os.name == "posix" and draft["host"] == _host():
        try:
            os.kill(int(draft["process"]), 0)  # only asks if it lives
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False


def _remove_drafts(folder: Path, is_wanted: Callable[[re.Match[str]], bool]) -> None:
    for entry in folder.glob(".*.draft"):
        if (draft := _DRAFT.fullmatch(entry.name)) and is_wanted(draft):
            remove(entry)


def _sync(path: Path) -> None:
    if os.name != "posix":
        return
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # some file systems flush no folders, or nothing
        if not path.is_dir() and error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
