"""Putting a finished file or folder in another's place, with its rights and others' files."""

import ctypes
import os
import shutil
import stat
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from nerv_jax.errors import TargetExistsError

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# The files of a folder that its replacement may delete, as relative paths; None refuses it.
OwnFiles = Callable[[Path], Collection[Path] | None]


def standing(path: Path) -> Path:
    """`path`; or, between the two renames of its replacement, the old folder that was set aside."""
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises for some paths)
        with suppress(OSError, ValueError):
            if (aside := _aside(Path(os.path.realpath(path)))).is_dir():
                return aside
    return path


def remove(path: Path) -> None:
    """Delete a file or a folder of our own making, as far as the system allows."""
    with suppress(OSError):
        if path.is_symlink() or not path.is_dir():
            path.unlink()
            return
        for folder, _, _ in os.walk(path):
            with suppress(OSError):
                Path(folder).chmod(0o700)  # it may have taken after a read-only one
        shutil.rmtree(path, ignore_errors=True)


def replace(target: Path, draft: Path, own_files: OwnFiles | None) -> None:
    """Move `draft` to `target`. An old folder is left at `draft`, for the caller to delete."""
    old = standing(target)
    if not old.exists():
        draft.replace(target)
    elif draft.is_dir():
        _replace_by_folder(target, draft, own_files, old)
    elif old.is_dir():
        raise TargetExistsError(f"{target} is a folder, which a file never replaces. Name a file.")
    else:
        copy_access(old, draft)
        draft.replace(target)


def _replace_by_folder(target: Path, draft: Path, own_files: OwnFiles | None, old: Path) -> None:
    known = set()
    if old.is_dir() and own_files:
        known = set(own_files(old) or ())
        copy_inner_access(old, draft, known)
        known |= carry_over(old, draft, known)
    copy_access(old, draft)
    mode = draft.stat().st_mode
    with suppress(OSError):
        draft.chmod(mode | 0o700)  # or it could not be moved
    if old != target or not _exchange(draft, target):
        aside = _aside(target)
        if old == target:
            remove(aside)
            target.rename(aside)
        try:
            draft.rename(target)
        except OSError:
            aside.rename(target)
            raise
        with suppress(OSError):
            aside.chmod(0o700)
        aside.rename(draft)  # so that a half-deleted folder is never taken for the checkpoint
    if draft.is_dir() and own_files:  # now the old folder, which may have gained a file
        carry_over(draft, target, known.union(own_files(draft) or ()))
    with suppress(OSError):
        target.chmod(mode)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, where the system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def _aside(target: Path) -> Path:
    name = os.fsencode(target.name)
    short = target.name if len(name) <= 200 else f"{target.name[:50]}.{zlib.crc32(name):08x}"
    return target.with_name(f".{short}.replaced")


def leaves(folder: Path) -> Iterator[Path]:
    """The files, links and empty folders below `folder`. Links are not followed."""
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.is_symlink() and any(entry.iterdir()):
            yield from leaves(entry)
        else:
            yield entry


def copy_access(old: Path, new: Path) -> None:
    """Give `new` the owner, group and mode of `old`, as far as the system allows."""
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    if old.is_dir() != new.is_dir():  # whoever could read the one can read the other
        mode = mode & 0o666 | ((mode & 0o444) >> 2 if new.is_dir() else 0)
    if os.name == "posix":
        for owner in (-1, status.st_uid):  # only root may set the second
            with suppress(OSError):
                os.chown(new, owner, status.st_gid)
    with suppress(OSError):  # some file systems have no modes
        new.chmod(mode)


def copy_inner_access(old: Path, new: Path, own: Collection[Path]) -> None:
    """Entries take after their namesakes, and new files after the most private of `own`."""
    files = [old / name for name in own if (old / name).is_file()]
    strictest = min(files, key=lambda file: (file.stat().st_mode & 0o77).bit_count(), default=None)
    for entry in new.rglob("*"):
        namesake = old / entry.relative_to(new)
        if namesake.exists() and namesake.is_dir() == entry.is_dir():
            copy_access(namesake, entry)
        elif strictest and entry.is_file():
            copy_access(strictest, entry)


def carry_over(old: Path, new: Path, known: Collection[Path]) -> set[Path]:
    """Link all of `old` but the `known` into `new`, and give their relative paths.

    They stay in `old` too, so that at no moment they are only in a draft.
    """
    names = {leaf.relative_to(old) for leaf in leaves(old)}.difference(known)
    for name in sorted(names):
        source, place = old / name, new / name
        is_folder = source.is_dir() and not source.is_symlink()
        if is_folder and place.is_dir():
            continue
        if place.exists() or any((new / above).is_file() for above in name.parents):
            raise TargetExistsError(
                f"{source} is no part of the checkpoint in {old}, and the new one needs its "
                "name. Move it, or name a new path."
            )
        for folder in [*reversed(name.parents), *[name] * is_folder]:
            if not (new / folder).exists():
                (new / folder).mkdir()
        if source.is_symlink():
            place.symlink_to(source.readlink())
        elif not is_folder:
            try:
                os.link(source, place)
            except OSError:  # a file system without hard links
                shutil.copy2(source, place)
    for folder in {above for name in names for above in (name, *name.parents[:-1])}:
        if (old / folder).is_dir() and not (old / folder).is_symlink():
            copy_access(old / folder, new / folder)
    return names
