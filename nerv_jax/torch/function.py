"""The compiled loop as an operation of PyTorch's autograd."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from nerv_jax.compiler.derivatives import filled_in
from nerv_jax.compiler.step import cut, paired
from nerv_jax.errors import UsageError, check_kind
from nerv_jax.torch.checking import checked_tape
from nerv_jax.torch.compiled import Compiled
from nerv_jax.torch.loops import CPU, THREADS
from nerv_jax.torch.recording import Recording
from nerv_jax.torch.surroundings import Surroundings

_MOST_PROGRAMS = 256
_PROGRAMS: OrderedDict[Any, Compiled] = OrderedDict()


def run(cell: Callable[..., Any], carry: Any, xs: Any) -> tuple[Any, Any]:
    check_kind("cell", cell, Callable, "an nn.Module or a function")
    (states, structure), frames = jax.tree.flatten(carry), jax.tree.leaves(xs)
    steps = _checked_steps(states, frames)
    surroundings = Surroundings(cell)
    with THREADS.alone():
        recording = Recording().take(cell, carry, xs)
    tape = recording.tape
    if surroundings.change(recording.captured.values()):
        checked_tape(recording, cell, carry, xs)  # it refuses, unless another thread did that
    compiled = _compiled(recording, cell, carry, xs)
    carried = [*states, *recording.buffers]
    numbers = (torch.tensor(x, dtype=torch.float64, device=CPU) for x in recording.numbers)
    given = paired(tape.numbers + tape.carried + tape.frames, [*numbers, *carried, *frames])
    given |= recording.captured
    for name, (draw, shape, dtype) in tape.noise.items():
        given[name] = getattr(torch, draw)((steps, *shape), dtype=dtype, device=CPU)
    results = _Loop.apply(compiled, steps, *map(given.get, compiled.names))
    moved, outputs = cut(results, sum(compiled.moves))
    final, buffers = cut(filled_in(compiled.moves, moved, carried), len(states))
    for buffer, value in zip(recording.buffers, buffers, strict=True):
        buffer.copy_(value)
    return jax.tree.unflatten(structure, final), recording.output_structure.unflatten(outputs)


def _compiled(recording: Recording, cell: Any, carry: Any, xs: Any) -> Compiled:
    # With the code, so that each cell is checked, even if another one has the same tape.
    key = repr(recording.tape), torch.get_default_dtype(), getattr(cell, "__code__", type(cell))
    found = _PROGRAMS.pop(key, None) or Compiled(checked_tape(recording, cell, carry, xs))
    _PROGRAMS[key] = found
    if len(_PROGRAMS) > _MOST_PROGRAMS:
        _PROGRAMS.popitem(last=False)
    return found


def _checked_steps(states: Sequence[Any], frames: Sequence[Any]) -> int:
    for what, tensors in (("carry", states), ("xs", frames)):
        for tensor in tensors:
            check_kind(f"Each part of {what}", tensor, torch.Tensor, "a tensor")
            if not tensor.is_cpu or tensor.layout != torch.strided:
                raise UsageError(
                    f"nj.torch.scan takes dense tensors on the CPU, and {what} has one of "
                    f"{tensor.layout} on {tensor.device}. Convert it, or keep the Python loop."
                )
    lengths = {len(x) if x.ndim else 0 for x in frames}
    if len(lengths) != 1 or 0 in lengths:
        raise UsageError(
            "xs must hold tensors with one first axis of at least one step, not the shapes "
            f"{[tuple(x.shape) for x in frames]}. Without inputs, give torch.arange(steps)."
        )
    return lengths.pop()


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, compiled: Compiled, steps: int, *tensors: Any) -> tuple[Any, ...]:
        if compiled.has_gradients and any(context.needs_input_grad):
            results, saved = compiled.forward(tensors, steps)
            context.save_for_backward(*saved)
        else:
            results = compiled.evaluate(tensors, steps)
        context.call = compiled, steps
        context.set_materialize_grads(False)
        marks = zip(results, compiled.differentiable, strict=True)
        context.mark_non_differentiable(
            *(x for x, is_differentiable in marks if not is_differentiable)
        )
        return tuple(results)

    @staticmethod
    def backward(context: Any, *errors: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise UsageError(
                "nj.torch.scan has first derivatives only. Leave out create_graph=True, or keep "
                "the Python loop."
            )
        compiled, steps = context.call
        saved, is_needed = context.saved_tensors, context.needs_input_grad[2:]
        return None, None, *compiled.backward(saved, errors, steps, is_needed)
