"""Work for an idle core. Compilers release the GIL, so Python traces the next program meanwhile."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

_pending: ContextVar[list[Future[Any]] | None] = ContextVar("pending", default=None)


def started(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """On a thread of its own. A pool would take no work once the main thread has ended."""
    work: Future[Any] = Future()

    def run() -> None:
        try:
            work.set_result(function(*arguments))
        except BaseException as error:
            work.set_exception(error)

    threading.Thread(target=run, name="nerv-jax-compiler", daemon=False).start()
    return work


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
