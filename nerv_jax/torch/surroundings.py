"""The Python values round a cell. If a step changes one, a later step may not be like the first."""

import collections
import contextlib
import functools
import random
import types
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


class Surroundings:
    """The random generators, and the cell's outer variables with their attributes."""

    def __init__(self, cell: Any) -> None:
        self._cell = cell
        self._before = dict(self._values())

    def change(self, read: Collection[Any]) -> str | None:
        """What is no longer as it was. A tensor may be replaced, unless the step has `read` it."""
        after = dict(self._values())
        for what, old in self._before.items():
            new = after.get(what)
            if isinstance(old, torch.Tensor):
                if old is not new and any(old is tensor for tensor in read):
                    return what
            elif old is not new and (type(old) is not type(new) or old != new):
                return what
        return None

    def _values(self) -> Iterator[tuple[str, Any]]:
        state: Any = np.random.get_state()
        yield "the state of NumPy's random", (state[1].tobytes(), state[2:])
        yield "the state of Python's random", random.getstate()
        for what, value in _variables(self._cell):
            if isinstance(value, int | float | torch.Tensor):
                yield what, value
            elif isinstance(value, list | dict | collections.deque):
                items = value.values() if isinstance(value, dict) else value
                yield what, [id(item) for item in items if isinstance(item, torch.Tensor)]


def _variables(cell: Any) -> Iterator[tuple[str, Any]]:
    roots = {}
    if isinstance(cell, functools.partial):
        roots = {f"argument {n}": x for n, x in enumerate(cell.args)} | cell.keywords
        cell = cell.func
    roots["self"] = getattr(cell, "__self__", cell)
    function = getattr(cell, "forward", cell)
    if code := getattr(function, "__code__", None):
        roots |= {x: function.__globals__[x] for x in code.co_names if x in function.__globals__}
        for name, holder in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                roots[name] = holder.cell_contents
    for root, value in roots.items():
        yield root, value
        if isinstance(value, torch.nn.Module):
            for path, module in value.named_modules(prefix=root):
                own = (pair for pair in vars(module).items() if pair[0] not in _BOOKKEEPING)
                for name, attribute in (*own, *module.named_buffers(recurse=False)):
                    yield f"{path}.{name}", attribute
        elif not isinstance(value, type | types.ModuleType):
            yield from ((f"{root}.{name}", x) for name, x in getattr(value, "__dict__", {}).items())
