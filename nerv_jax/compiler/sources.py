"""Finds the line of the user's own program behind an operation."""

import sysconfig
from pathlib import Path
from typing import Any

import jax

_OURS = tuple(f"{Path(file).parents[up]}/" for file, up in ((jax.__file__, 0), (__file__, 1)))
_INSTALLED = tuple(f"{sysconfig.get_path(name)}/" for name in ("purelib", "stdlib"))


def user_line(traceback: Any) -> str | None:
    """`file:line` of the innermost frame in no library or, failing that, not in JAX or here."""
    frames = [
        f for f in (traceback.frames if traceback else ()) if not f.file_name.startswith(_OURS)
    ]
    own = (frame for frame in frames if not frame.file_name.startswith((*_INSTALLED, "<frozen")))
    frame = next(own, None) or next(iter(frames), None)
    return frame and f"{frame.file_name}:{frame.line_num}"


def is_jaxs_own(jaxpr: Any) -> bool:
    return str(jaxpr.debug_info.func_filename).startswith(_OURS[0])
