"""The compiled loop as an operation of PyTorch's autograd."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from nerv_jax.compiler.step import cut
from nerv_jax.errors import UsageError, check_kind
from nerv_jax.torch.checking import checked_tape
from nerv_jax.torch.pieces import Pieces
from nerv_jax.torch.recording import Recording
from nerv_jax.torch.surroundings import Surroundings
from nerv_jax.torch.tape import Name
from nerv_jax.torch.threads import alone

_MOST_PROGRAMS = 256
_PROGRAMS: OrderedDict[Any, Pieces] = OrderedDict()


def run(cell: Callable[..., Any], carry: Any, xs: Any) -> tuple[Any, Any]:
    check_kind("cell", cell, Callable, "an nn.Module or a function")
    (states, structure), frames = jax.tree.flatten(carry), jax.tree.leaves(xs)
    steps = _checked_steps(states, frames)
    surroundings = Surroundings(cell)
    with alone():
        recording = Recording().take(cell, carry, xs)
    tape = recording.tape
    if surroundings.change(recording.captured.values()):
        checked_tape(recording, cell, carry, xs)  # it refuses, unless another thread did that
    pieces = _compiled(recording, cell, carry, xs, steps)
    given = dict(
        zip([*tape.carried, *tape.frames], [*states, *recording.buffers, *frames], strict=True)
    )
    given |= recording.captured
    for name, (draw, shape, dtype) in tape.noise.items():
        given[name] = getattr(torch, draw)((steps, *shape), dtype=dtype)
    call = pieces, list(given), np.array(recording.numbers, np.float64), steps
    final, buffers, outputs = cut(
        _Loop.apply(*call, *given.values()), len(states), len(recording.buffers)
    )
    for buffer, value in zip(recording.buffers, buffers, strict=True):
        buffer.copy_(value)
    return jax.tree.unflatten(structure, final), recording.output_structure.unflatten(outputs)


def _compiled(recording: Recording, cell: Any, carry: Any, xs: Any, steps: int) -> Pieces:
    # With the code, so that each cell is checked, even if another one has the same tape.
    key = repr(recording.tape), torch.get_default_dtype(), getattr(cell, "__code__", type(cell))
    pieces = _PROGRAMS.pop(key, None) or Pieces(checked_tape(recording, cell, carry, xs), steps)
    _PROGRAMS[key] = pieces
    if len(_PROGRAMS) > _MOST_PROGRAMS:
        _PROGRAMS.popitem(last=False)
    return pieces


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
    def forward(
        context: Any, pieces: Pieces, names: list[Name], numbers: Any, steps: int, *tensors: Any
    ) -> tuple[Any, ...]:
        keeps = bool(pieces.wanted) and any(context.needs_input_grad)
        given = dict(zip(names, map(_array, tensors), strict=True))
        carried, outputs, derivatives = pieces.forward(given, numbers, steps, keeps)
        kept, structure = jax.tree.flatten(derivatives)
        results = [*map(torch.from_dlpack, carried), *(_joined(own, steps) for own in outputs)]
        # As tensors, so that autograd frees them after the backward pass.
        context.save_for_backward(*map(torch.from_dlpack, kept))
        context.call = pieces, names, steps, structure
        context.set_materialize_grads(False)
        marks = zip(results, pieces.tape.differentiable, strict=True)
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
        pieces, names, steps, structure = context.call
        derivatives = structure.unflatten(map(_array, context.saved_tensors))
        given = [x if x is None else _array(x) for x in errors]
        found = pieces.backward(derivatives, given, steps)
        gradients = [
            _gradient(found[name], steps) if is_needed else None
            for name, is_needed in zip(names, context.needs_input_grad[4:], strict=True)
        ]
        return None, None, None, None, *gradients


def _array(tensor: Any) -> np.ndarray:
    """On the tensor's own memory."""
    if tensor.dtype == torch.bfloat16:  # which NumPy itself lacks
        return _array(tensor.view(torch.int16)).view(jnp.bfloat16)
    return tensor.numpy(force=True)


def _joined(pieces: Sequence[Any], steps: int) -> Any:
    first, *others = map(torch.from_dlpack, pieces)
    if not others and len(first) == steps:
        return first
    return torch.cat([first[len(first) * len(pieces) - steps :], *others])


def _gradient(found: Any, steps: int) -> Any:
    return _joined(found, steps) if isinstance(found, list) else torch.from_dlpack(found)
