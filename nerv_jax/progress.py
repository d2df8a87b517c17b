"""One progress bar for notebooks, terminals and log files."""

import sys
import time
from typing import Any

from tqdm import tqdm

_LOG_INTERVAL_SECONDS = 30.0


class _LogLines(tqdm):
    """A whole line now and then, without carriage returns, for output that goes to a file."""

    _printed_at = -_LOG_INTERVAL_SECONDS

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if msg is None and time.monotonic() - self._printed_at >= _LOG_INTERVAL_SECONDS:
            self._printed_at = time.monotonic()
            print(self, file=sys.stderr, flush=True)


def progress_bar(
    description: str,
    total: int | None,
    *,
    unit: str = "it",
    show: bool = True,
    delay: float = 0.0,
    done: int = 0,
) -> tqdm:
    """A bar on stderr that appears after `delay` seconds and is cleared when closed."""
    options: dict[str, Any] = {
        "desc": description,
        "total": total,
        "initial": done,
        "unit": unit,
        "unit_scale": unit == "B",
        "disable": not show,
        "leave": False,
    }
    if sys.stderr.isatty() or "ipykernel" in sys.modules:
        return tqdm(**options, delay=delay, dynamic_ncols=True)
    return _LogLines(**options, delay=max(delay, 1.0), ascii=True, ncols=100)
