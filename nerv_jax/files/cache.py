"""The disk cache of machine code. Whatever is wrong with it, the caller only sees a miss."""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
from pathlib import Path

import platformdirs

from nerv_jax import __version__

VARIABLE = "NERV_JAX_CACHE"
MOST_BYTES = 512 << 20
_OFF = ("0", "off", "false", "no")
_FORMAT = 1
_SHARES = 16  # no entry takes more than one, and a process looks at the size after writing one
_BLOCK_BYTES = 4096
_SEAL_BYTES = hashlib.sha256().digest_size
_OURS = re.compile(r"[0-9a-f]{64}(\.\w+)?")  # an entry, or its draft

_room: dict[Path, int] = {}  # what this process may write before it looks again


def key_of(*parts: object) -> str:
    """The name of what depends on `parts`, by their `repr`, and on the library's version."""
    return hashlib.sha256(repr((_FORMAT, __version__, *parts)).encode()).hexdigest()


def folder() -> Path | None:
    """Where the entries lie, or None if the cache is off."""
    chosen = os.environ.get(VARIABLE, "").strip()
    if chosen.lower() in _OFF:
        return None
    with contextlib.suppress(RuntimeError):  # there may be no home folder
        given = Path(chosen).expanduser()
        usual = platformdirs.user_cache_path("nerv-jax")
        found = given / "nerv-jax" if given.is_absolute() else usual
        return found if found.is_absolute() else None
    return None


def read(key: str) -> bytes | None:
    """What was written under `key`, if it is whole and nobody else could have written it."""
    if (place := folder()) is None:
        return None
    try:
        if not _is_private(place.stat()):
            return None
        with (place / key).open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            seal, content = file.read(_SEAL_BYTES), file.read(MOST_BYTES // _SHARES)
    except OSError:
        return None
    if seal != _seal(key, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(place / key)  # so it is the last to be dropped
    return content


def write(key: str, content: bytes) -> None:
    """Keep `content` if that is possible, and drop what has been unused for longest."""
    if (place := folder()) is None or len(content) > MOST_BYTES // _SHARES:
        return
    with contextlib.suppress(OSError):
        place.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_own(place.stat()):
            return
        place.chmod(place.stat().st_mode & stat.S_IRWXU)
        size = _on_disk(_SEAL_BYTES + len(content))
        if _room.get(place, 0) < size:
            _room[place] = MOST_BYTES // _SHARES
            _shrink(place, MOST_BYTES - max(size, _room[place]))
        _room[place] -= size
        # It is not flushed to the disk, since the seal shows what a crash has cut short.
        handle, name = tempfile.mkstemp(prefix=f"{key}.", dir=place)
        try:
            with os.fdopen(handle, "wb") as draft:
                draft.write(_seal(key, content) + content)
            Path(name).replace(place / key)
        finally:
            Path(name).unlink(missing_ok=True)


def _seal(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _is_own(status: os.stat_result) -> bool:
    return os.name != "posix" or status.st_uid == os.geteuid()


def _is_private(status: os.stat_result) -> bool:
    is_open = os.name == "posix" and status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return _is_own(status) and not is_open


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _shrink(place: Path, most: int) -> None:
    entries = []
    for path in place.iterdir():
        with contextlib.suppress(OSError):  # another process may be at the same work
            if _OURS.fullmatch(path.name):
                status = path.stat()
                entries.append((status.st_mtime_ns, _on_disk(status.st_size), path))
    for _, size, path in sorted(entries, reverse=True):
        if (most := most - size) < 0:
            with contextlib.suppress(OSError):
                path.unlink()
