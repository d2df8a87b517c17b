"""Paths as users give them, and the system's refusals in the library's words."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nerv_jax.errors import FileError, MissingFileError, NervError, nearest

PathLike = str | os.PathLike[str]


def existing(path: PathLike) -> Path:
    """`path` with `~` expanded, or an error that offers the nearest name in its folder."""
    found = Path(path).expanduser()
    if found.exists():
        return found
    siblings = sorted(entry.name for entry in found.parent.glob("*"))
    hint = nearest(found.name, siblings)
    repair = hint if "Did you mean" in hint else " Check the path."
    raise MissingFileError(f"{found}: no such file or folder.{repair}")


@contextmanager
def os_errors(path: PathLike, action: str) -> Iterator[None]:
    """Turn an `OSError` into a `FileError` that names `path` and the `action` (a verb)."""
    try:
        yield
    except (NervError, BrokenPipeError):
        raise
    except OSError as error:
        raise FileError(
            f"{path}: cannot {action} it: {error.strerror or error}. "
            "Check the path, its permissions and the free space."
        ) from error
