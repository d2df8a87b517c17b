"""Paths as users give them, and the system's refusals in the library's words."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nerv_jax.errors import (
    FileError,
    MissingFileError,
    NervError,
    UsageError,
    check_kind,
    nearest,
)

PathLike = str | os.PathLike[str]

# `Path` makes one slash of a URL's two. A single letter is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:(/|$)")
_REPAIRS = {
    errno.EISDIR: "Name a file.",
    errno.ENOTDIR: "A part of the path is a file, where a folder is needed.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.ELOOP: "A link on the path leads back to itself; remove it.",
}


def local(path: PathLike) -> Path:
    """`path` with `~` expanded. A URL is refused, as is text that can be no path."""
    found = expanded(path)
    if _URL.match(os.fspath(path)):
        raise UsageError(
            f"{path} is a URL, and only local paths are supported. Copy the data here, or mount "
            "it. For a local folder of that name, give its absolute path."
        )
    return found


def existing(path: PathLike) -> Path:
    """`path` with `~` expanded, or an error that offers the nearest name in its folder."""
    found = expanded(path)
    with os_errors(found, "read"):
        try:
            found.stat()
        except FileNotFoundError:
            local(path)
            raise MissingFileError(f"{found}: no such file or folder.{_hint(found)}") from None
        except OSError as error:
            if error.errno in (errno.ENOTDIR, errno.ELOOP):
                raise MissingFileError(explained(error, found, "read")) from None
            raise
    return found


def is_there(path: Path) -> bool:
    """Whether `path` exists. Unlike `Path.exists`, a path that never could is an `OSError`."""
    with suppress(FileNotFoundError):
        return bool(path.stat())
    return False


@contextmanager
def os_errors(path: PathLike, action: str) -> Iterator[None]:
    """Turn an `OSError` into a `FileError` that names `path` and the `action` (a verb)."""
    try:
        yield
    except (NervError, BrokenPipeError):
        raise
    except OSError as error:
        raise FileError(explained(error, path, action)) from error


def explained(error: OSError, path: PathLike, action: str) -> str:
    """The message for the system's refusal of an `action` on `path`."""
    repair = _REPAIRS.get(error.errno or 0, "Check the path, its permissions and the free space.")
    return f"{path}: cannot {action} it: {error.strerror or error}. {repair}"


def expanded(path: PathLike) -> Path:
    """`path` with `~` expanded."""
    check_kind("A path", path, str | os.PathLike, "text or a Path")
    if "\0" in os.fspath(path):
        raise UsageError(f"{path!r:.100} is no path: it holds a NUL character.")
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise MissingFileError(f"{path}: no such home folder. Give the full path.") from None


def _hint(missing: Path) -> str:
    if missing.is_symlink():
        return f" It is a link to {missing.readlink()}, which is gone."
    hint = nearest(missing.name, sorted(entry.name for entry in missing.parent.glob("*")))
    return hint if "Did you mean" in hint else " Check the path."
