"""What a replacement takes over from the old file or folder: access rights, and others' files."""

import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from nerv_jax.errors import TargetExistsError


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
