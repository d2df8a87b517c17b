"""One progress bar for notebooks, terminals and log files."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

_LOG_INTERVAL_SECONDS = 30.0
_USUAL_SIZE = {"ncols": 79, "nrows": 24}


class Bar(tqdm):
    """Redrawn in place, and cleared when closed."""

    monitor_interval = 0  # tqdm's thread is for bars that skip updates

    @property
    def is_live(self) -> bool:
        """Whether somebody may be watching."""
        return not self.disable

    @contextlib.contextmanager
    def waiting(self, cause: str) -> Iterator[None]:
        """Name a wait at once. Its time is left out of the speed, and so of the time to come."""
        if self.disable:
            yield
            return
        usual, began = self.bar_format, time.time()
        try:
            if self.is_live:
                self.bar_format, self.delay = f"{{desc}}: {cause}", 0
                self.refresh()
            yield
        finally:
            waited, self.bar_format = time.time() - began, usual
            self.start_t, self.last_print_t = self.start_t + waited, self.last_print_t + waited
        if self.is_live:
            self.refresh()


class _LogLines(Bar):
    """A whole line now and then, without carriage returns, for output that goes to a file."""

    @property
    def is_live(self) -> bool:
        return False

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if msg is None:
            print(self, file=sys.stderr, flush=True)


def progress_bar(
    description: str,
    total: int | None,
    *,
    unit: str = "it",
    show: bool = True,
    delay: float = 0.0,
    done: int = 0,
) -> Bar:
    """A bar on stderr that appears after `delay` seconds. A log gets lines only for long work."""
    options: dict[str, Any] = {
        "desc": description,
        "total": total,
        "initial": done,
        "unit": unit,
        "unit_scale": unit == "B",
        "disable": not show,
        "leave": False,
        "miniters": 1,
    }
    if "ipykernel" in sys.modules or sys.stderr.isatty():
        return Bar(**options, delay=delay, **({"dynamic_ncols": True} if _width() else _USUAL_SIZE))
    pause = _LOG_INTERVAL_SECONDS
    return _LogLines(**options, delay=pause, mininterval=pause, ascii=True, ncols=100)


def _width() -> int:
    """The terminal of a container may have no size, and tqdm would then draw nothing."""
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns
    except (OSError, ValueError):
        return 0
