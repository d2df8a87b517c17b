"""A kernel for one step, whose constants are worked out and packed once, ahead of all calls."""

import ctypes
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.compiler.step import (
    Step,
    Value,
    cut,
    dependants,
    evaluate,
    free_values,
    paired,
)
from nerv_jax.native import runtime, threads
from nerv_jax.native.description import Product, Span
from nerv_jax.native.division import LINE, Tile
from nerv_jax.native.generator import array_shape, target
from nerv_jax.native.plan import Plan, plan
from nerv_jax.native.translation import Argument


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

    def prepare(self, constants: Sequence[Any]) -> list[Any]:
        """All that no call changes: one array for the kernel, then those that XLA's part reads.

        They are few, as each operand adds to the time of a call.
        """
        tables, derived = self._derive(constants)
        offsets = self._offsets(tables)
        joined = aligned(offsets[-1:], np.uint8)
        for table, offset in zip(tables, offsets, strict=False):
            joined[offset : offset + table.nbytes] = np.ravel(table).view(np.uint8)
        known = paired(self.placement.step.constants, constants)
        made = iter(derived)
        return [
            jax.device_put(joined),
            *(known[v] if v in known else next(made) for v in self._kept),
        ]

    def run_with(self, prepared: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        """As `run` on states and frames. Frames and outputs have a time axis of one step."""
        placement, (joined, *kept) = self.placement, prepared

        def call(loop: Step, arrays: Sequence[Any]) -> list[Any]:
            known = paired(loop.arguments, arrays)
            given = [self._table(own, known[own.value]) for own in self._changing]
            *results, _ = jax.ffi.ffi_call(self._target, self._result_kinds)(joined, *given)
            return list(map(self._array, loop.results, self.kernel.results, results))

        constants = dict.fromkeys(placement.loop.constants) | paired(self._kept, kept)
        rest = dataclasses.replace(
            placement,
            step=dataclasses.replace(placement.step, constants=list(constants)),
            once=[op for op in placement.once if self._weighted.isdisjoint(op.outputs)],
        )
        return rest.run(call, [*constants.values(), *arrays])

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
        kinds = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in self.placement.step.constants]
        offsets = iter(self._offsets(self._derive.eval_shape(kinds)[0]))
        places = [
            (1 + self._changing.index(own), 0) if own in self._changing else (0, next(offsets))
            for own in self.arguments
        ]
        return target(self.kernel, self.division, places)

    @property
    def _result_kinds(self) -> list[jax.ShapeDtypeStruct]:
        shapes = [(array_shape(self.kernel, own), own.dtype) for own in self.kernel.results]
        scratch = (self.division.scratch_bytes,), np.dtype(np.uint8)
        return [jax.ShapeDtypeStruct(*kind) for kind in (*shapes, scratch)]

    @functools.cached_property
    def _changing(self) -> list[Argument]:
        loop = self.placement.loop
        return [own for own in self.arguments if own.value in (*loop.states, *loop.frames)]

    @functools.cached_property
    def _fixed(self) -> list[Argument]:
        return [own for own in self.arguments if own not in self._changing]

    @functools.cached_property
    def _weighted(self) -> set[Value]:
        """The constants, and what is made from them alone."""
        constants = self.placement.step.constants
        return {*constants, *dependants(self.placement.once, constants)}

    @functools.cached_property
    def _kept(self) -> list[Value]:
        read = free_values([*self.placement.before, *self.placement.after], ())
        return [value for value in read if value in self._weighted]

    @functools.cached_property
    def _derive(self) -> Any:
        """`constants -> (the kernel's fixed arguments, the kept values that are no constants)`."""
        placement, fixed, tiles = self.placement, self._fixed, self.division.tiles
        products = {item.weight: item for item in tiles if isinstance(item, Product)}

        def derive(constants: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            known = paired(placement.step.constants, constants)
            wanted = [own.value for own in fixed] + [v for v in self._kept if v not in known]
            arrays, derived = cut(evaluate(placement.once, known, wanted), len(fixed))
            return [
                _panels(table, product, tiles[product]) if product else table
                for own, table in zip(fixed, map(self._table, fixed, arrays), strict=True)
                for product in [products.get(own.buffer)]
            ], derived

        return jax.jit(derive)

    @staticmethod
    def _offsets(tables: Sequence[Any]) -> list[int]:
        """Where each table begins in the joined array, and where that ends."""
        lines = (-(-table.size * table.dtype.itemsize // LINE) for table in tables)
        return [LINE * count for count in itertools.accumulate(lines, initial=0)]

    def _is_plain(self, value: Value) -> bool:
        """Whether its table is the array itself: all row axes are there, in order and in front."""
        axes = self.rows.axes(value)
        long = [axis for axis, size in enumerate(value.shape) if size > 1]
        return axes == long[: len(self.rows.sizes)] and len(axes) == len(self.rows.sizes)


class DirectCall:
    """Calls a plan that `needs_no_xla` on NumPy arrays of its own, without the GIL.

    Fill `frames`, call `run()` and read `outputs`. The `states` move on in place, which is safe
    as the kernel copies them all before it writes any.
    """

    def __init__(self, found: PackedPlan, prepared: Sequence[Any]) -> None:
        step, loop = found.placement.step, found.placement.loop
        self.states = [aligned(value.shape, value.dtype) for value in step.states]
        self.frames = [aligned(value.shape, value.dtype) for value in step.frames]
        made = {value: aligned(value.shape, value.dtype) for value in loop.outputs}
        self.outputs = [made[value] for value in step.outputs]
        known = paired([*step.states, *step.frames], self.states + self.frames)
        arguments = [np.asarray(prepared[0]), *(known[own.value] for own in found._changing)]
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
