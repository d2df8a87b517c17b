"""Work for an idle core. Compilers release the GIL, so Python traces the next program meanwhile."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

_pending: ContextVar[list[Future[Any]] | None] = ContextVar("pending", default=None)


def started(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """On a thread of its own, so that no pool outlives the work or has to survive a fork."""
    worker = ThreadPoolExecutor(1, "nerv-jax-compiler")
    try:
        return worker.submit(function, *arguments)
    finally:
        worker.shutdown(wait=False)


def needed(work: Future[Any]) -> None:
    """Wait for `work`: now, or at the end of `postponing`."""
    if (pending := _pending.get()) is None:
        work.result()
    else:
        pending.append(work)


@contextlib.contextmanager
def postponing() -> Iterator[None]:
    """A block that goes on while the work that it has `needed` is done."""
    pending: list[Future[Any]] = []
    token = _pending.set(pending)
    try:
        yield
    finally:
        _pending.reset(token)
    for work in pending:
        work.result()
