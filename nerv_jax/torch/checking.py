"""Before a tape is compiled, makes sure that the cell's later steps would be like its first."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nerv_jax.torch.recording import NO_READING, Recording, here
from nerv_jax.torch.surroundings import Surroundings
from nerv_jax.torch.tape import Tape, refusal

_READERS = ("tolist", "numpy", "__array__", "__dlpack__")
_IN_THE_CARRY = "Put what changes from step to step in the carry, or in xs."


class _Watch(TorchFunctionMode):
    """Sees what a cell can do to a tensor with no ATen operation."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _READERS and self._recording.varies(arguments[0]):
            raise refusal(here(), "reads a tensor's value into Python", NO_READING)
        if name in ("register_hook", "retain_grad"):
            raise refusal(here(), f"calls {name}", "Use an autograd.Function instead.")
        if name == "__set__" and function.__self__ is torch.Tensor.data:
            raise refusal(here(), "assigns to .data", "Compute a new tensor instead.")
        return function(*arguments, **keywords or {})


def checked_tape(first: Recording, cell: Callable[..., Any], carry: Any, xs: Any) -> Tape:
    """The tape of a second recording, which has notes and must be the same as the `first`."""
    second, surroundings = Recording(first.buffers), Surroundings(cell)
    # Whether a call compiles must not change the random numbers that a seed gives.
    with torch.random.fork_rng(devices=[]), _Watch(second):
        second.take(cell, carry, xs)
    if what := surroundings.change(second.captured.values()):
        raise refusal(here(), f"changes {what} at each step", _IN_THE_CARRY)
    lines = [x.line for x in second.tape.notes.values() if x.results[0][1].kind == "c"]
    lines += [here() for _, dtype, _ in second.tape.kinds.values() if dtype.is_complex]
    if lines:  # JAX's gradients of them are the conjugates of PyTorch's
        raise refusal(lines[0], "has complex numbers", "Keep their two parts in real tensors.")
    if repr(first.tape) != repr(second.tape):
        raise refusal(_first_difference(first, second), "does not repeat itself", _IN_THE_CARRY)
    changed = [
        name
        for name, old, new in zip(first.tape.numbers, first.numbers, second.numbers, strict=True)
        if repr(old) != repr(new)
    ]
    for name, tensor in second.captured.items():
        if first.varies(tensor) or not _is_same(first.captured[name], tensor):
            changed.append(name)
    if changed or list(map(id, first.buffers)) != list(map(id, second.buffers)):
        tape = second.tape
        readers = (e for e in tape.entries if any(x in changed for x in e.arguments))
        line = next((tape.notes[entry.results[0]].line for entry in readers), here())
        raise refusal(line, "reads a value that it keeps outside the carry", _IN_THE_CARRY)
    return second.tape


def _first_difference(first: Recording, second: Recording) -> str:
    for old, new in itertools.zip_longest(first.tape.entries, second.tape.entries):
        if new and repr(old) != repr(new):
            return second.tape.notes[new.results[0]].line
    return here()


def _is_same(old: Any, new: Any) -> bool:
    return old is new or bool(((old == new) | (old.isnan() & new.isnan())).all())
