"""Shell commands in the place of files. Whether one may run is for the caller to settle."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nerv_jax.errors import FileError

_ENDED_BY_ITS_READER = (141, -13)  # SIGPIPE, as `cat` gets in `cat list | head`
_GRACE_SECONDS = 2


class Typed(str):
    """An argument of the command line. Its user wrote it, so a command in it may run."""


@contextmanager
def piped(command: str, *, writing: bool) -> Iterator[Any]:
    """The output of `command`, or its input. If any stage of it fails, that is an error."""
    # Without pipefail, `broken | gzip` would pass for a success.
    shell = [bash, "-o", "pipefail"] if (bash := shutil.which("bash")) else ["/bin/sh"]
    ends: dict[str, Any] = {"stdin" if writing else "stdout": subprocess.PIPE}
    process = subprocess.Popen([*shell, "-c", command], **ends)
    pipe: Any = process.stdin if writing else process.stdout
    try:
        yield pipe
        pipe.close()
        status = process.wait()
    except BaseException as error:
        with suppress(OSError):
            pipe.close()
        try:
            status = process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            status = 0
        is_cut_off = writing and isinstance(error, BrokenPipeError)
        # Output that ends too soon is the command's failure, and no damaged file.
        if isinstance(error, Exception) and (is_cut_off or not writing):
            _check(command, status)
        if is_cut_off:
            raise FileError(
                f"The command {command!r} ended before it had read all that was written. Check it."
            ) from None
        raise
    _check(command, status)


def _check(command: str, status: int) -> None:
    if status and status not in _ENDED_BY_ITS_READER:
        how = f"failed with status {status}" if status > 0 else f"was ended by signal {-status}"
        hint = "Check that its programs are on the PATH" if status == 127 else "See what it printed"
        raise FileError(f"The command {command!r} {how}. {hint}.") from None
