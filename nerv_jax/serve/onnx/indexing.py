"""Rules for operations whose indices are data. Each reads or writes rows of a flat table."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.serve.onnx.arithmetic import spelt_out
from nerv_jax.serve.onnx.graph import Graph, NoForm, Rule, Tensor, operator, type_number


class _Rows(NamedTuple):
    """An operand with its axes in `order` is `table[rows, *axes that are taken whole]`.

    `numbers[*batch, *window]` are the rows of each slice, and `fits[*batch]` says which slices
    did not have to be moved inside.
    """

    order: list[int]
    table: Array
    numbers: Array
    fits: Array


def _rows(
    x: Array, indices: Array, sizes: Sequence[Any], indexed: Any, paired: dict[int, int]
) -> _Rows:
    """`indices[*batch, k]` start slices of `sizes` on the `indexed` axes, as in XLA's gather."""
    batch = indices.shape[:-1]
    starts = dict(zip(indexed, jnp.unstack(indices, axis=-1), strict=True))
    cut = [a for a in range(x.ndim) if a in starts or a in paired or sizes[a] != x.shape[a]]
    order = cut + [axis for axis in range(x.ndim) if axis not in cut]
    numbers, fits = jnp.zeros(batch, jnp.int32), jnp.ones(batch, bool)
    within = jnp.zeros((), jnp.int32)
    for place, axis in enumerate(cut):
        start: Any = 0
        if axis in paired:
            start = lax.broadcasted_iota(jnp.int32, batch, paired[axis])
        elif axis in starts:
            start = jnp.clip(starts[axis], 0, x.shape[axis] - sizes[axis])
            fits &= start == starts[axis]
        numbers = numbers * x.shape[axis] + start if place else numbers + start
        within = within[..., None] * x.shape[axis] + jnp.arange(sizes[axis])[(None,) * place]
    numbers = numbers[(..., *[None] * len(cut))]
    if within.size != 1:
        numbers += within[(None,) * len(batch)]
    whole = [x.shape[axis] for axis in order[len(cut) :]]
    table = x.transpose(order).reshape(math.prod(x.shape[axis] for axis in cut), *whole)
    return _Rows(order, table, numbers, fits)


def _gather(x: Array, indices: Array, dims: Any, sizes: Any, mode: Any, filling: Any) -> Array:
    paired = dict(zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True))
    order, table, numbers, fits = _rows(x, indices, sizes, dims.start_index_map, paired)
    (y,) = operator("Gather", [table, numbers], [(numbers.shape + table.shape[1:], x.dtype)])
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        y = jnp.where(fits[(..., *[None] * x.ndim)], y, jnp.asarray(filling, x.dtype))
    y = y.transpose(*range(fits.ndim), *(fits.ndim + order.index(a) for a in range(x.ndim)))
    y = y.squeeze([fits.ndim + a for a in (*dims.collapsed_slice_dims, *paired)])
    return jnp.moveaxis(y, range(fits.ndim, y.ndim), dims.offset_dims)


def _scatter(reduction: str, x: Array, indices: Array, new: Array, dims: Any, mode: Any) -> Array:
    paired = dict(zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True))
    rank = indices.ndim - 1
    new = jnp.moveaxis(new, dims.update_window_dims, range(rank, new.ndim))
    new = jnp.expand_dims(new, [rank + a for a in (*dims.inserted_window_dims, *paired)])
    indexed = dims.scatter_dims_to_operand_dims
    order, table, numbers, fits = _rows(x, indices, new.shape[rank:], indexed, paired)
    count, whole = table.shape[0], table.shape[1:]
    if mode != lax.GatherScatterMode.CLIP:  # what is dropped goes to one more row
        numbers = jnp.where(fits[(..., *[None] * (numbers.ndim - rank))], numbers, count)
    new = new.transpose(*range(rank), *(rank + a for a in order)).reshape(numbers.size, *whole)
    places = jnp.broadcast_to(numbers.reshape(numbers.size, *[1] * len(whole)), new.shape)
    table = jnp.concatenate([table, jnp.zeros((1, *whole), x.dtype)])
    kind = table.shape, x.dtype
    (table,) = operator("ScatterElements", [table, places, new], [kind], reduction=reduction)
    y = lax.slice_in_dim(table, 0, count).reshape([x.shape[axis] for axis in order])
    return y.transpose(np.argsort(order).tolist())


def _dynamic_slice(graph: Graph, equation: Any, x: Tensor, *starts: Tensor) -> Any:
    axes = tuple(range(len(x.shape)))
    dims, sizes = lax.GatherDimensionNumbers(axes, (), axes), equation.outvars[0].aval.shape

    def function(x: Array, *starts: Array) -> Array:
        moving = tuple(axis for axis in axes if sizes[axis] != x.shape[axis]) or axes
        indices = jnp.stack([starts[axis] for axis in moving])
        return _gather(x, indices, dims._replace(start_index_map=moving), sizes, None, None)

    return graph.traced(function, x, *starts)


def _dynamic_update(x: Array, new: Array, *starts: Array) -> Array:
    axes = tuple(range(x.ndim))
    dims = lax.ScatterDimensionNumbers(axes, (), axes)
    return _scatter("none", x, jnp.stack(starts), new, dims, lax.GatherScatterMode.CLIP)


def _top_k(graph: Graph, equation: Any, x: Tensor) -> list[str]:
    count, axis = graph.sizes([equation.params["k"]]), equation.params.get("axis", -1)
    values, places = graph.nodes("TopK", 2, x, count, axis=axis)
    return [values, graph.node("Cast", places, to=type_number(np.int32))]


def _sort(graph: Graph, equation: Any, key: Tensor, *others: Tensor) -> list[str]:
    """TopK keeps ties in their order, so the sort is stable."""
    axis = equation.params["dimension"]
    if equation.params["num_keys"] != 1:
        raise NoForm("'sort' by several keys")
    ranked = graph.node("Cast", key, to=type_number(np.int32)) if key.dtype == bool else key
    _, places = graph.nodes("TopK", 2, ranked, graph.sizes([key.shape[axis]]), axis=axis, largest=0)
    return [graph.node("GatherElements", x, places, axis=axis) for x in (key, *others)]


_REDUCTIONS = {"": "none", "-add": "add", "-max": "max", "-min": "min", "-mul": "mul"}
RULES: dict[str, Rule] = {
    f"scatter{ending}": spelt_out(functools.partial(_scatter, own), "dimension_numbers", "mode")
    for ending, own in _REDUCTIONS.items()
}
RULES |= {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": spelt_out(_dynamic_update),
    "gather": spelt_out(_gather, "dimension_numbers", "slice_sizes", "mode", "fill_value"),
    "sort": _sort,
    "top_k": _top_k,
}
