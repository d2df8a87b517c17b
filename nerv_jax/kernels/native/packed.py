"""A kernel for one step, whose constants are worked out and packed once, ahead of all calls."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.kernels.compiler.step import Step, Value, evaluate, paired
from nerv_jax.kernels.native import runtime, threads
from nerv_jax.kernels.native.description import Product, Span
from nerv_jax.kernels.native.division import LINE, Tile
from nerv_jax.kernels.native.generator import array_shape, generate
from nerv_jax.kernels.native.plan import Plan, plan
from nerv_jax.kernels.native.translation import Argument


@dataclass(frozen=True)
class PackedPlan(Plan):
    """Its weights have no place in the scratch, which tells the generator that they come packed."""

    @classmethod
    def of(cls, step: Step) -> "PackedPlan":
        """Raises `Unsupported` as `plan` does."""
        found = plan(step, 1, False, forced=True)
        division = found.division
        offsets = {b: at for b, at in division.offsets.items() if b.span != Span.SHARED}
        first = min(offsets.values(), default=0)
        division = dataclasses.replace(
            division,
            offsets={buffer: at - first for buffer, at in offsets.items()},
            scratch_bytes=division.scratch_bytes - first,
        )
        return cls(found.placement, found.rows, found.arguments, found.kernel, division)

    def tables(self, constants: Sequence[Any]) -> list[Any]:
        """The kernel's arguments that no call changes."""
        placement, tiles = self.placement, self.division.tiles
        fixed = [own for own in self.arguments if self._is_fixed(own)]
        known = paired(placement.step.constants, constants)
        arrays = evaluate(placement.once, known, [own.value for own in fixed])
        products = {item.weight: item for item in tiles if isinstance(item, Product)}
        return [
            _panels(table, product, tiles[product]) if product else table
            for own, table in zip(fixed, map(self._table, fixed, arrays), strict=True)
            for product in [products.get(own.buffer)]
        ]

    def run_with(self, tables: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        """As `run`. Frames and outputs have a time axis of one step."""

        def call(loop: Step, arrays: Sequence[Any]) -> list[Any]:
            known = paired(loop.arguments, arrays)
            given = self._merged(tables, lambda own: self._table(own, known[own.value]))
            *results, _ = jax.ffi.ffi_call(self._target, self._result_kinds)(*given)
            return list(map(self._array, loop.results, self.kernel.results, results))

        return self.placement.run(call, arrays)

    @functools.cached_property
    def needs_no_xla(self) -> bool:
        """Whether the kernel is the whole step, on one thread, with arrays laid out as given."""
        placement, loop = self.placement, self.placement.loop
        if placement.before or placement.after or self.division.threads > 1:
            return False
        if not set(loop.outputs).issuperset(placement.step.outputs):
            return False
        return all(map(self._is_plain, (*loop.states, *loop.frames, *loop.results)))

    @functools.cached_property
    def _target(self) -> str:
        return runtime.target(generate(self.kernel, self.division))

    @property
    def _result_kinds(self) -> list[jax.ShapeDtypeStruct]:
        shapes = [(array_shape(self.kernel, own), own.dtype) for own in self.kernel.results]
        scratch = (self.division.scratch_bytes,), np.dtype(np.uint8)
        return [jax.ShapeDtypeStruct(*kind) for kind in (*shapes, scratch)]

    def _is_fixed(self, argument: Argument) -> bool:
        loop = self.placement.loop
        return argument.value not in (*loop.states, *loop.frames)

    def _is_plain(self, value: Value) -> bool:
        """Whether its table is the array itself: all row axes are there, in order and in front."""
        axes = self.rows.axes(value)
        long = [axis for axis, size in enumerate(value.shape) if size > 1]
        return axes == long[: len(self.rows.sizes)] and len(axes) == len(self.rows.sizes)

    def _merged(self, tables: Sequence[Any], changing: Callable[[Argument], Any]) -> list[Any]:
        fixed = iter(tables)
        return [next(fixed) if self._is_fixed(own) else changing(own) for own in self.arguments]


class DirectCall:
    """Calls a plan that `needs_no_xla` on NumPy arrays of its own, without the GIL.

    Fill `frames`, call `run()` and read `outputs`. The `states` move on in place, which is safe
    as the kernel copies them all before it writes any.
    """

    def __init__(self, found: PackedPlan, tables: Sequence[np.ndarray]) -> None:
        step, loop = found.placement.step, found.placement.loop
        self.states = [aligned(value.shape, value.dtype) for value in step.states]
        self.frames = [aligned(value.shape, value.dtype) for value in step.frames]
        made = {value: aligned(value.shape, value.dtype) for value in loop.outputs}
        self.outputs = [made[value] for value in step.outputs]
        known = paired([*step.states, *step.frames], self.states + self.frames)
        arguments = found._merged(tables, lambda own: known[own.value])
        scratch = aligned((found.division.scratch_bytes,), np.uint8)
        results = [*self.states, *map(made.__getitem__, loop.outputs), scratch]
        frame = threads.call_frame(*([x.ctypes.data for x in own] for own in (arguments, results)))
        self._alive = arguments, results, frame
        handler, address = runtime.handler(found._target), ctypes.c_void_p(frame.ctypes.data)
        self.run = functools.partial(handler, address)


def aligned(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Zeros that begin at a line of the cache."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:size].view(dtype).reshape(shape)


def _panels(table: Any, product: Product, tile: Tile) -> Any:
    """`[heads, panels, depth, tile.columns]`, as `matrices.emit_packing` lays a weight out."""
    heads, depth, width = product.heads, product.depth, product.width
    if product.transposed:
        table = table.reshape(heads, width, depth).swapaxes(1, 2)
    table = jnp.pad(
        table.reshape(heads, depth, width), [(0, 0), (0, 0), (0, -width % tile.columns)]
    )
    return table.reshape(heads, depth, -1, tile.columns).swapaxes(1, 2)
