"""From a step to a native kernel, and the call of that kernel on JAX arrays."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.compiler.placement import Placement, place
from nerv_jax.compiler.precision import BFLOAT16
from nerv_jax.compiler.products import sides
from nerv_jax.compiler.safety import is_cheap
from nerv_jax.compiler.step import Builder, Operation, Step, Value, paired
from nerv_jax.native import runtime
from nerv_jax.native.costs import disadvantage
from nerv_jax.native.description import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    Buffer,
    Kernel,
    Span,
    Unsupported,
)
from nerv_jax.native.division import Division, divide
from nerv_jax.native.generator import array_shape, course, target
from nerv_jax.native.primitives import refusal
from nerv_jax.native.rows import Rows, find_rows, weight_and_operand
from nerv_jax.native.scheduling import schedule
from nerv_jax.native.translation import Argument, Translation


@dataclass(frozen=True)
class Plan:
    """XLA does what `placement` has taken out of the loop, and `kernel` the rest."""

    placement: Placement
    rows: Rows
    arguments: list[Argument]
    kernel: Kernel
    division: Division

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        """The results of the whole loop."""
        return self.placement.run(self._call, arrays)

    def summary(self) -> str:
        division, threads = self.division, self.division.threads
        sharing = "rows" if division.teams > 1 else "columns"
        shared = f"{threads} threads that share the {sharing}" if threads > 1 else "one thread"
        return f"with vectors of {division.machine.lanes} on {shared}"

    def _call(self, step: Step, arrays: Sequence[Any]) -> list[Any]:
        kernel, division, known = self.kernel, self.division, paired(step.arguments, arrays)
        given = [
            self._table(own, known.get(own.value, own.value.literal)) for own in self.arguments
        ]
        kinds = [
            jax.ShapeDtypeStruct(array_shape(kernel, buffer, division.teams), buffer.dtype)
            for buffer in kernel.results
        ]
        kinds.append(jax.ShapeDtypeStruct((division.scratch_bytes,), np.uint8))
        *tables, _ = jax.ffi.ffi_call(target(kernel, division), kinds)(*given, *course(kernel))
        return list(map(self._array, step.results, kernel.results, tables))

    def _table(self, argument: Argument, array: Any) -> Any:
        """An array with its row axes first and its others flattened."""
        buffer, value, order = argument
        shape = array_shape(self.kernel, buffer)
        if buffer.span == Span.SHARED:
            return jnp.transpose(array, order or range(len(value.shape))).reshape(shape)
        lead = int(buffer.span == Span.FRAME)
        axes = [lead + axis for axis in self.rows.axes(value)]
        array = jnp.moveaxis(array, axes, range(lead, lead + len(axes)))
        own = [1 if a is None else value.shape[a] for a in self.rows.places[value]]
        array = array.reshape(*shape[:lead], *own, buffer.width)
        return jnp.broadcast_to(array, (*shape[:lead], *self.rows.sizes, buffer.width)).reshape(
            shape
        )

    def _array(self, value: Value, buffer: Buffer, table: Any) -> Any:
        if buffer.span == Span.SHARED:
            return functools.reduce(jnp.add, table).reshape(value.shape)
        lead, axes = table.shape[:-2], self.rows.axes(value)
        # Along a row axis that the value lacks, every row has computed the same.
        own = [0 if axis is None else slice(None) for axis in self.rows.places[value]]
        array = table.reshape(*lead, *self.rows.sizes, buffer.width)[(..., *own, slice(None))]
        columns = [size for axis, size in enumerate(value.shape) if axis not in axes]
        array = array.reshape(*array.shape[:-1], *columns)
        return jnp.moveaxis(
            array, range(len(lead), len(lead) + len(axes)), [len(lead) + a for a in axes]
        )


def plan(step: Step, steps: int, reverse: bool, forced: bool) -> Plan:
    """Raises `Unsupported` if the step cannot run natively or, unless `forced`, is slower so."""
    machine = runtime.this_machine()
    if machine is None or sys.platform == "win32":
        raise Unsupported("it needs AVX2 or NEON, and a POSIX system")
    step = step.rewritten(_round_operands)
    placement = place(step, steps, lambda operation: bool(refusal(operation)))
    try:
        rows, translation = _translated(placement.loop)
    except Unsupported:
        # The trouble may lie in a product that the loop can do without.
        placement = place(step, steps, lambda op: op.name == "dot_general" or bool(refusal(op)))
        rows, translation = _translated(placement.loop)
    kernel = schedule(translation, steps, reverse, rows.count)
    division = divide(kernel, machine)
    if not forced and (reason := disadvantage(kernel, division.threads, machine)):
        raise Unsupported(reason)
    return Plan(placement, rows, translation.arguments, kernel, division)


def _translated(step: Step) -> tuple[Rows, Translation]:
    if not step.results:
        raise Unsupported("nothing in it needs a loop")
    for operation in step.operations:
        if reason := refusal(operation):
            raise Unsupported(reason)
    # An empty piece may be cut off and joined on, as `roll` does, but it has no buffer or term.
    working = (
        op for op in step.operations if op.name not in ("slice", "split", "concatenate", "pad")
    )
    for value in (
        *step.arguments,
        *step.results,
        *(v for op in working for v in op.inputs + op.outputs),
    ):
        if 0 in value.shape:
            raise Unsupported("it has an empty array")
        if value.dtype not in (FLOAT, INTEGER, BOOLEAN):
            raise Unsupported(f"it has no {value.dtype} values")
    plain = step.rewritten(functools.partial(_spell_out_product, step))
    rows = find_rows(plain)
    translation = Translation(plain, rows)
    rows.places.update(zip(step.results, map(rows.places.__getitem__, plain.results), strict=True))
    return rows, translation


def _round_operands(builder: Builder, operation: Operation) -> list[Value] | None:
    """A bfloat16 product is a float32 one of rounded operands."""
    if operation.name != "dot_general" or operation.options["precision"] is not BFLOAT16:
        return None
    if any(value.dtype != np.float32 for value in operation.inputs + operation.outputs):
        return None
    options = operation.options | {"precision": (lax.Precision.HIGHEST,) * 2}

    def product(*operands: Any) -> Any:
        return lax.dot_general_p.bind(*(lax.reduce_precision(x, 8, 7) for x in operands), **options)

    return builder.emit(product, *operation.inputs)


def _spell_out_product(step: Step, builder: Builder, operation: Operation) -> list[Value] | None:
    """A product that is neither with a weight nor a weight's gradient: multiply, then sum."""
    if operation.name != "dot_general":
        return None
    (result,) = operation.outputs
    first, second = sides(operation)
    if weight_and_operand(step, operation):
        if not is_cheap(operation):
            return None
    elif (
        step.sums.count(result) == step.results.count(result) == 1
        and all(result not in other.inputs for other in step.operations)
        and first.free
        and second.free
    ):
        return None
    heads, rank = len(first.heads), len(result.shape)
    whole = (*result.shape, *(first.value.shape[axis] for axis in first.summed))
    summed = range(rank, len(whole))

    def product(*operands: Any) -> Any:
        factors, start = [], heads
        for side, x in zip((first, second), operands, strict=True):
            places = (*range(heads), *range(start, start + len(side.free)), *summed)
            factors.append(
                lax.broadcast_in_dim(
                    x.transpose(side.heads + side.free + side.summed), whole, places
                )
            )
            start += len(side.free)
        return (factors[0] * factors[1]).sum(tuple(summed))

    return builder.emit(product, *operation.inputs)
