"""Spares deep recursions, such as JAX's tracing, a fault of CPython's.

It keeps frames in blocks of 16 KiB, and maps and unmaps one each time the stack crosses a block's
end. That takes about a fifteenth of the time to trace and lower a training step.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def with_room(function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Result:
    """The call, under a frame so large that it gets a block with room for all that follow."""
    return function(*arguments, **keywords)


with_room.__code__ = with_room.__code__.replace(co_stacksize=1 << 15)
