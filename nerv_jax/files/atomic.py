"""Writes that leave either the old file or the new one, whenever they are interrupted."""

import ctypes
import glob
import os
import platform
import secrets
import shutil
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from nerv_jax.errors import TargetExistsError
from nerv_jax.files.paths import PathLike, os_errors

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_SYNC_FILE_RANGE_WRITE = 2
_ZERO = ctypes.c_int64(0)
_FLUSH_SECONDS = 0.02


@contextmanager
def atomic_target(path: PathLike, *, overwrite: bool) -> Iterator[Path]:
    """Yield an unused absolute path beside `path`; the file or folder made there replaces it.

    The caller decides whether an existing folder is one that may be replaced.
    """
    target = Path(path).expanduser().resolve()
    recover(target)
    _refuse_existing(target, overwrite)
    stem = f".{target.name[:50]}.{zlib.crc32(platform.node().encode()):08x}"
    draft = target.with_name(f"{stem}.{os.getpid()}.{secrets.token_hex(4)}.draft")
    try:
        with os_errors(path, "write"):
            target.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(target.parent, stem)
            with _flushing(draft):
                yield draft
            _sync_tree(draft)
            _refuse_existing(target, overwrite)
            _publish(draft, target)
            _sync(target.parent)
    finally:
        for leftover in draft.parent.glob(f"{glob.escape(draft.name)}*"):  # Orbax adds a suffix
            _remove(leftover)


def write_bytes(path: PathLike, data: bytes, *, overwrite: bool) -> None:
    """Write a whole file atomically."""
    with atomic_target(path, overwrite=overwrite) as draft:
        draft.write_bytes(data)


def reserve(file: IO[bytes], size: int) -> None:
    """Claim the space of a file that will have `size` bytes, which makes writing it quicker."""
    # Not os.posix_fallocate, which writes the whole file where the file system cannot do this.
    if allocate := _system_call("fallocate"):
        allocate(file.fileno(), 0, _ZERO, ctypes.c_int64(size))


def recover(path: PathLike) -> None:
    """Put back a folder that a replacement, killed between its two renames, had set aside."""
    target = Path(path).expanduser().resolve()
    if target.name and not target.exists() and _aside(target).exists():
        _aside(target).rename(target)


def remove_drafts(folder: Path) -> None:
    """Delete what killed writes left in `folder`. Only for a folder that nobody else writes."""
    for draft in folder.glob(".*.draft*"):
        _remove(draft)


@contextmanager
def _flushing(draft: Path) -> Iterator[None]:
    """Start a growing file on its way to disk while it is written, so the last flush is short."""
    start_writing, written = _system_call("sync_file_range"), threading.Event()

    def flush() -> None:
        while start_writing and not written.wait(_FLUSH_SECONDS):
            with suppress(OSError), draft.open("rb") as file:  # not there yet, or a folder
                start_writing(file.fileno(), _ZERO, _ZERO, _SYNC_FILE_RANGE_WRITE)

    thread = threading.Thread(target=flush, daemon=True)
    thread.start()
    try:
        yield
    finally:
        written.set()
        thread.join()


def _system_call(name: str) -> Any:
    """A function of the C library that Python does not offer, or None."""
    return getattr(ctypes.CDLL(None), name, None) if os.name == "posix" else None


def _remove_abandoned(folder: Path, stem: str) -> None:
    """Delete the drafts of this target that processes of this machine left when they died."""
    for draft in folder.glob(f"{glob.escape(stem)}.*.draft*") if os.name == "posix" else ():
        try:
            os.kill(int(draft.name.removeprefix(stem).split(".")[1]), 0)  # only asks if it lives
        except ProcessLookupError:
            with suppress(OSError):
                _remove(draft)
        except (PermissionError, ValueError, OverflowError):
            continue


def _refuse_existing(target: Path, overwrite: bool) -> None:
    if target.exists() and not overwrite:
        raise TargetExistsError(
            f"{target} exists. Choose another name, or replace it with overwrite=True "
            "(--overwrite on the command line)."
        )


def _publish(draft: Path, target: Path) -> None:
    if not target.exists() or not (draft.is_dir() or target.is_dir()):
        draft.replace(target)
    elif draft.is_file():
        raise TargetExistsError(f"{target} is a folder, which a file never replaces. Name a file.")
    elif not _exchange(draft, target):
        aside = _aside(target)
        _remove(aside)
        target.rename(aside)
        draft.rename(target)
        _remove(aside)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system can."""
    renameat2 = _system_call("renameat2")
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def _aside(target: Path) -> Path:
    return target.with_name(f".{target.name[:200]}.replaced")


def _sync_tree(path: Path) -> None:
    for entry in [*(path.rglob("*") if path.is_dir() else ()), path]:
        _sync(entry)


def _sync(path: Path) -> None:
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()
