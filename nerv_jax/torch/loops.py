"""A step as a loop on tensors, compiled once for any number of steps.

If kernels can do all of it, they are called directly. Otherwise XLA runs it in pieces of one
length, and skips the steps that fill the last piece.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from nerv_jax.compiler import choice, portable
from nerv_jax.compiler.opening import values_only
from nerv_jax.compiler.placement import steps_taken
from nerv_jax.compiler.plan import Plan, TwoLoops
from nerv_jax.compiler.step import Operation, Step, Value, free_values, needed, paired
from nerv_jax.compiler.translation import Part, translated
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import UsageError
from nerv_jax.native import calls, machine
from nerv_jax.native.kernel import Kernel
from nerv_jax.native.openmp import Runtime
from nerv_jax.native.passes import planned
from nerv_jax.native.program import Unsupported
from nerv_jax.native.target import Target
from nerv_jax.native.terms import Home, computed

THREADS = Runtime(torch._C.__file__, torch.get_num_threads)
CPU = torch.device("cpu")
_STEPS = 64  # of a piece, and those that a kernel is planned for

# From the step's arguments and the number of steps to the results, which share no memory.
Loop = Callable[[Sequence[Any], int], list[Any]]


def loop_of(step: Step, reverse: bool) -> Loop:
    with jax.enable_x64():
        plan = choice.native_plan(step, _STEPS, Tuning())
        try:
            return Direct(plan, reverse)
        except Unsupported:
            return Pieces(step, plan, reverse)


def zeros(value: Value, *lead: int) -> Any:
    return torch.zeros((*lead, *value.shape), dtype=_torch_type(value.dtype), device=CPU)


class Direct:
    """One kernel for the loop, one for what comes of constants alone, and one to finish sums."""

    def __init__(self, plan: Plan | TwoLoops | str, reverse: bool) -> None:
        if not isinstance(plan, Plan):
            raise Unsupported("it is not one native loop")
        placed, target = plan.placement, plan.kernel.target
        self._step, self._loop = step, loop = placed.step, placed.loop
        if placed.before or placed.contractions or not {*step.outputs} <= {*loop.outputs}:
            raise Unsupported("some of it runs for all steps at once")
        tail = list(placed.tail)
        self._once = _once(placed.once, [*loop.constants, *free_values(tail, ())], target)
        self._tail = _once(tail, step.sums, target)
        self._main = _Call(loop, plan.sources, plan.kernel, reverse)

    def __call__(self, tensors: Sequence[Any], steps: int) -> list[Any]:
        step, loop = self._step, self._loop
        fixed = paired(step.constants, tensors[: len(step.constants)])
        fixed |= self._once(fixed)
        found = self._main(fixed | paired(step.arguments, tensors), steps)
        final, outputs, sums = loop.by_result(found)
        stacked, totals = paired(loop.outputs, outputs), paired(loop.sums, sums)
        totals |= self._tail(totals | fixed)
        return [*final, *_apart(step.outputs, stacked), *_apart(step.sums, totals)]


def _apart(values: Sequence[Value], known: dict[Value, Any]) -> list[Any]:
    """A value that is wanted twice gets a copy."""
    return [known[v].clone() if v in values[:n] else known[v] for n, v in enumerate(values)]


def _once(
    operations: Sequence[Operation], wanted: Sequence[Value], target: Target
) -> Callable[[dict[Value, Any]], dict[Value, Any]]:
    """From known values to the `wanted` ones that the operations make."""
    made = [value for operation in operations for value in operation.outputs if value in wanted]
    if not made:
        return lambda _: {}
    operations = needed(operations, made)
    step = Step(operations, (), (), free_values(operations, ()), (), made)
    program, sources = translated(step, 1)
    call = _Call(step, sources, planned(program, target), reverse=False)
    return lambda known: paired(made, (x[0] for x in call(known, 1)))


class _Call:
    """The kernel of a step, on tensors that are new at each call."""

    def __init__(self, step: Step, sources: Sequence[Part], kernel: Kernel, reverse: bool) -> None:
        self._arguments = [part.value for part in sources]
        self._literals = {
            value: _tensor(np.array(value.literal, value.dtype, order="C"))
            for value in self._arguments
            if value.literal is not None
        }
        self._kernel, self._entry = kernel, machine.loaded(kernel).address
        self._flags = calls.PACK | calls.REVERSE * reverse
        arrays = kernel.program.results
        self._made = [
            (a.home == Home.OUTPUT, kernel.shape_of(a, 1), _torch_type(a.dtype)) for a in arrays
        ]
        self._unfinished = [
            (number, kernel.is_for_each_team(array), _torch_type(value.dtype))
            for number, (array, value) in enumerate(zip(arrays, step.results, strict=True))
            if kernel.is_for_each_team(array) or array.dtype != value.dtype
        ]

    def __call__(self, known: dict[Value, Any], steps: int) -> list[Any]:
        kernel, known = self._kernel, known | self._literals
        given = [_dense(known[value]) for value in self._arguments]
        made = [
            torch.empty((steps, *shape[1:]) if is_stacked else shape, dtype=dtype, device=CPU)
            for is_stacked, shape, dtype in self._made
        ]
        own = torch.empty(kernel.scratch_bytes + kernel.packed_bytes, dtype=torch.uint8, device=CPU)
        addresses = [own.data_ptr(), own.data_ptr() + kernel.scratch_bytes]
        addresses += [x.data_ptr() for x in (*given, *made)]
        THREADS.run(self._entry, kernel.division.threads, steps, self._flags, addresses)
        for number, is_for_each_team, dtype in self._unfinished:
            total = functools.reduce(torch.add, made[number]) if is_for_each_team else made[number]
            made[number] = total.to(dtype)
        return made


def _dense(tensor: Any) -> Any:
    """With its values in a row at `data_ptr()`. Autograd has zeros that lie nowhere."""
    if tensor.is_neg() or not _address(tensor):
        tensor = tensor.to_dense()
        tensor = torch.empty_like(tensor, memory_format=torch.contiguous_format).copy_(tensor)
        if tensor.numel() and not _address(tensor):
            raise UsageError(
                "nj.torch.scan got a tensor without memory of its own, as under vmap or "
                "vectorize=True. Give it plain tensors, or keep the Python loop."
            )
    return tensor.contiguous()


def _address(tensor: Any) -> int:
    try:
        return int(tensor.data_ptr())
    except RuntimeError:  # it is sparse, or stands for a batch of tensors
        return 0


class Pieces:
    """One program of XLA's, called for each piece."""

    def __init__(self, step: Step, plan: Plan | TwoLoops | str, reverse: bool) -> None:
        def run(is_real: Any, *arrays: Any) -> list[Any]:
            if not isinstance(plan, str):
                return plan.run(arrays, reverse, is_real)
            taken = steps_taken(is_real)
            return portable.run(values_only(step), _STEPS, reverse, Tuning(), arrays, taken)

        self._step, self._reverse, self._run = step, reverse, jax.jit(run)

    def __call__(self, tensors: Sequence[Any], steps: int) -> list[Any]:
        step = self._step
        constants, states, frames = step.by_argument(list(map(_array, tensors)))
        outputs = [np.empty((steps, *value.shape), value.dtype) for value in step.outputs]
        totals = [np.zeros(value.shape, computed(value.dtype)) for value in step.sums]
        THREADS.dismiss()
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            for start in range(0, steps, _STEPS)[:: -1 if self._reverse else 1]:
                real = min(_STEPS, steps - start)
                piece = (_filled_up(x[start : start + real]) for x in frames)
                results = self._run(np.arange(_STEPS) < real, *constants, *states, *piece)
                states, stacked, sums = step.by_result(list(map(np.asarray, results)))
                for whole, part in zip(outputs, stacked, strict=True):
                    whole[start : start + real] = part[:real]
                for total, part in zip(totals, sums, strict=True):
                    total += part
        rounded = (x.astype(v.dtype, copy=False) for x, v in zip(totals, step.sums, strict=True))
        return list(map(_tensor, [*map(np.array, states), *outputs, *rounded]))


def _filled_up(frames: np.ndarray) -> np.ndarray:
    """With the last frame, so that what runs for all steps at once makes no NaN of its own."""
    return frames if len(frames) == _STEPS else frames.take(range(_STEPS), 0, mode="clip")


def _torch_type(dtype: np.dtype) -> Any:
    return getattr(torch, dtype.name)


def _array(tensor: Any) -> np.ndarray:
    """On the tensor's own memory."""
    if tensor.dtype == torch.bfloat16:  # which NumPy itself lacks
        return _array(tensor.view(torch.int16)).view(jnp.bfloat16)
    return _dense(tensor).numpy(force=True)


def _tensor(array: np.ndarray) -> Any:
    """On the array's own memory."""
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
