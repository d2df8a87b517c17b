"""Reads and writes at an index from the data. Whatever it holds, they stay inside the array."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.compiler.rules.layout import picked
from nerv_jax.compiler.rules.table import Translator, part_types, rule
from nerv_jax.compiler.step import Operation
from nerv_jax.native.program import Unsupported
from nerv_jax.native.tensors import Shape, Tensor, contents, filled
from nerv_jax.native.terms import BOOL, Clamped, Index, Indices, Term, select

_JOINS = {"scatter": None, "scatter-add": "add", "scatter-max": "max", "scatter-min": "min"}
_JOINS |= {"scatter-mul": "mul", "scatter-sub": "add"}


class _Windows:
    """Where the elements of many windows lie in an array of shape `whole`.

    Args:
        starts: for some axes of the array, the windows' start; each has the windows' `shape`.
        moved: for some axes of the array, the axis of `shape` that runs along it.
    """

    def __init__(
        self, whole: Shape, shape: Shape, starts: dict[int, Tensor], moved: dict[int, int]
    ) -> None:
        self._whole, self._shape, self._starts, self._moved = whole, shape, starts, moved

    def _choices(self, axis: int) -> int:
        return self._whole[axis] - (
            self._shape[self._moved[axis]] - 1 if axis in self._moved else 0
        )

    def place(self, i: Indices) -> Indices:
        places = [
            i[self._moved[a]] if a in self._moved else Index() for a in range(len(self._whole))
        ]
        for axis, start in self._starts.items():
            places[axis] += Index.of(Clamped(start.at(i), self._choices(axis)))
        return tuple(places)

    def is_inside(self) -> Tensor:
        def at(i: Indices) -> Term:
            tests = (_is_below(x.at(i), self._choices(axis)) for axis, x in self._starts.items())
            return functools.reduce(operator.and_, tests)

        return Tensor(self._shape, BOOL, at) if self._starts else filled(self._shape, True, BOOL)

    def read(self, translator: Translator, x: Tensor) -> Tensor:
        """At once, so that a later write to `x` can be made in place."""
        x = translator.stored(x)
        return contents(
            translator.copied(Tensor(self._shape, x.dtype, lambda i: x.at(self.place(i))))
        )


def _is_below(index: Term, size: int) -> Term:
    return (index >= 0) & (index <= min(size - 1, np.iinfo(index.dtype).max))


@rule("dynamic_slice", by_parts=True, rounds=False)
def _slice(translator: Translator, operation: Operation, x: Tensor, *starts: Tensor) -> Tensor:
    return _one_window(translator, x, operation.outputs[0].shape, starts).read(translator, x)


@rule("dynamic_update_slice", by_parts=True, rounds=False)
def _update(translator: Translator, _: Operation, x: Tensor, new: Tensor, *at: Tensor) -> Tensor:
    windows, new = _one_window(translator, x, new.shape, at), translator.stored(new)
    array = translator.copied(x)
    translator.assign(array, new, windows.place)
    return contents(array)


@rule("gather", by_parts=True, rounds=False)
def _gather(translator: Translator, operation: Operation, x: Tensor, indices: Tensor) -> Tensor:
    options, (result,) = operation.options, operation.outputs
    own = options["dimension_numbers"]
    windows = _many_windows(
        translator, x, indices, result.shape, own.offset_dims, own.collapsed_slice_dims,
        own.start_index_map, own.operand_batching_dims, own.start_indices_batching_dims,
    )  # fmt: skip
    found = windows.read(translator, x)
    if options["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return found
    if part_types(result.dtype)[1:]:
        raise Unsupported(f"it has no gather of {result.dtype} that fills")
    filling = filled((), np.asarray(options["fill_value"]).item(), result.dtype)
    return translator.mapped(select, windows.is_inside(), found, filling)


@rule("scatter-max scatter-min scatter-mul")
@rule("scatter scatter-add scatter-sub", by_parts=True)
def _scatter(
    translator: Translator, operation: Operation, x: Tensor, indices: Tensor, new: Tensor
) -> Tensor:
    options, how = operation.options, _JOINS[operation.name]
    if 0 in new.shape:
        return x
    if how is None and not _overwrites(options["update_jaxpr"]):
        raise Unsupported("it has no scatter that applies a function")
    if jnp.issubdtype(x.dtype, jnp.bool_) and how:
        how = "or" if how in ("add", "max") else "and"
    own = options["dimension_numbers"]
    windows = _many_windows(
        translator, x, indices, new.shape, own.update_window_dims, own.inserted_window_dims,
        own.scatter_dims_to_operand_dims, own.operand_batching_dims,
        own.scatter_indices_batching_dims,
    )  # fmt: skip
    new = translator.mapped(operator.neg, new) if operation.name == "scatter-sub" else new
    new, array = translator.stored(new), translator.copied(x)
    guard = None if options["mode"] == lax.GatherScatterMode.CLIP else windows.is_inside()
    translator.assign(array, new, windows.place, how, adds=True, guard=guard)
    return contents(array)


def _overwrites(function: Any) -> bool:
    return function is None or (not function.eqns and function.outvars == function.invars[1:])


def _one_window(
    translator: Translator, x: Tensor, shape: Shape, starts: Sequence[Tensor]
) -> _Windows:
    own = (translator.broadcast(translator.stored(start), shape) for start in starts)
    return _Windows(x.shape, shape, dict(enumerate(own)), {a: a for a in range(len(shape))})


def _many_windows(
    translator: Translator,
    x: Tensor,
    indices: Tensor,
    shape: Shape,
    within: Sequence[int],
    collapsed: Sequence[int],
    indexed: Sequence[int],
    batched: Sequence[int],
    batched_indices: Sequence[int],
) -> _Windows:
    """From the dimension numbers, which a gather and a scatter have under different names."""
    if 0 in x.shape:
        raise Unsupported("it indexes an empty array")
    across = [axis for axis in range(len(shape)) if axis not in within]
    spanned = [axis for axis in range(len(x.shape)) if axis not in (*collapsed, *batched)]
    moved = dict(zip(spanned, map(int, within), strict=True))
    moved |= {int(a): across[own] for a, own in zip(batched, batched_indices, strict=True)}
    starts = {}
    for number, axis in enumerate(indexed):
        start = translator.stored(picked(translator, indices, len(across), Index(number)))
        starts[int(axis)] = translator.broadcast(start, shape, across)
    return _Windows(x.shape, shape, starts, moved)
