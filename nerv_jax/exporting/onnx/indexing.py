"""Rules for operations whose indices are data. Each reads or writes rows of a flat table."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from nerv_jax.exporting.onnx.bits import total_order
from nerv_jax.exporting.onnx.dtypes import narrowing, ordering
from nerv_jax.exporting.onnx.graph import (
    Graph,
    NoForm,
    Rule,
    Tensor,
    held,
    operator,
    spelt_out,
    type_number,
)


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
    numbers, inside = jnp.zeros(batch, jnp.int32), []
    within = jnp.zeros((), jnp.int32)
    for place, axis in enumerate(cut):
        start: Any = 0
        if axis in paired:
            start = lax.broadcasted_iota(jnp.int32, batch, paired[axis])
        elif axis in starts:
            start = jnp.clip(starts[axis], 0, x.shape[axis] - sizes[axis])
            inside.append(start == starts[axis])
        numbers = numbers * x.shape[axis] + start if place else jnp.broadcast_to(start, batch)
        within = within[..., None] * x.shape[axis] + jnp.arange(sizes[axis])[(None,) * place]
    numbers = numbers[(..., *[None] * len(cut))]
    if within.size != 1:
        numbers += within[(None,) * len(batch)]
    whole = [x.shape[axis] for axis in order[len(cut) :]]
    table = x.transpose(order).reshape(math.prod(x.shape[axis] for axis in cut), *whole)
    fits = functools.reduce(jnp.logical_and, inside or [jnp.ones(batch, bool)])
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
    if new.size == 0:
        return x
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
    if equation.outvars[0].aval.shape == x.shape:
        return x
    axes = tuple(range(len(x.shape)))
    dims, sizes = lax.GatherDimensionNumbers(axes, (), axes), equation.outvars[0].aval.shape

    def function(x: Array, *starts: Array) -> Array:
        moving = tuple(axis for axis in axes if sizes[axis] != x.shape[axis])
        indices = jnp.stack([starts[axis] for axis in moving])
        return _gather(x, indices, dims._replace(start_index_map=moving), sizes, None, None)

    return graph.traced(function, x, *starts)


def _dynamic_update(x: Array, new: Array, *starts: Array) -> Array:
    if new.shape == x.shape:
        return new
    axes = tuple(range(x.ndim))
    dims = lax.ScatterDimensionNumbers(axes, (), axes)
    return _scatter("none", x, jnp.stack(starts), new, dims, lax.GatherScatterMode.CLIP)


def _ranked(
    graph: Graph, key: Tensor, count: Any, axis: int, arrays: Sequence[Tensor], largest: int
) -> tuple[list[str], str]:
    """TopK keeps ties in their order. It has none for NaN, so it is given integers."""
    _, places = graph.nodes("TopK", 2, key, graph.sizes([count]), axis=axis, largest=largest)
    return [graph.node("GatherElements", x, places, axis=axis) for x in arrays], places


def _top_k(graph: Graph, equation: Any, x: Tensor) -> list[str]:
    count, axis = equation.params["k"], equation.params.get("axis", -1)
    values, places = _ranked(graph, graph.traced(total_order, x)[0], count, axis, [x], largest=1)
    return [*values, graph.node("Cast", places, to=type_number(np.int32))]


def _sort(graph: Graph, equation: Any, *inputs: Tensor) -> list[Tensor]:
    """Stable passes, from the last key to the first. For a sort, -0 and 0 are equal."""
    axis, arrays = equation.params["dimension"], list(inputs)
    for number in reversed(range(equation.params["num_keys"])):
        (key,) = graph.traced(lambda x: jnp.where(x == 0, 0, total_order(x)), arrays[number])
        names, _ = _ranked(graph, key, key.shape[axis], axis, arrays, largest=0)
        arrays = list(map(Tensor.of, names, arrays))
    return arrays


def _scatter_any(reduction: str, x: Array, indices: Array, new: Array, *options: Any) -> Array:
    """ScatterElements does not combine booleans, and its max and min pass over NaN."""
    if x.dtype == bool:
        return _scatter(reduction, x.astype(int), indices, new.astype(int), *options) != 0
    y = _scatter(reduction, x, indices, new, *options)
    if reduction not in ("max", "min") or x.dtype != np.float32:
        return y
    return jnp.where(_scatter_any("max", x != x, indices, new != new, *options), np.nan, y)


def _take(graph: Graph, equation: Any, *inputs: Tensor) -> list[Tensor]:
    options, dtype = equation.params, equation.outvars[0].aval.dtype
    filling = np.asarray(
        0 if options["fill_value"] is None else options["fill_value"], dtype
    ).astype(held(dtype))
    chosen = options["dimension_numbers"], options["slice_sizes"], options["mode"], filling
    return graph.traced(lambda x, indices: _gather(x, indices, *chosen), *inputs)


def _indexed(rule: Rule, indices: slice) -> Rule:
    """The rule for these inputs as indices. A uint32 held as negative lies past the end."""

    def with_signed_indices(graph: Graph, equation: Any, *inputs: Tensor) -> Any:
        name, given = equation.primitive.name, list(inputs)
        if name in ("scatter-max", "scatter-min") and equation.invars[0].aval.dtype == np.uint32:
            raise NoForm(f"{name!r} on uint32")
        if name == "scatter" and equation.params["update_jaxpr"] is not None:
            raise NoForm("'scatter' of a function")
        for number in range(len(given))[indices]:
            if equation.invars[number].aval.dtype == np.uint32:
                (given[number],) = graph.traced(_not_negative, given[number])
        return rule(graph, equation, *given)

    return with_signed_indices


def _not_negative(indices: Array) -> Array:
    return jnp.where(indices < 0, np.iinfo(np.int32).max, indices)


_REDUCTIONS = {"": "none", "-add": "add", "-max": "max", "-min": "min", "-mul": "mul"}
_SCATTERS = {
    f"scatter{ending}": spelt_out(functools.partial(_scatter_any, own), "dimension_numbers", "mode")
    for ending, own in _REDUCTIONS.items()
}
RULES: dict[str, Rule] = {
    **narrowing({name: _indexed(rule, slice(1, 2)) for name, rule in _SCATTERS.items()}),
    **ordering({"sort": _sort, "top_k": _top_k}),
    "dynamic_slice": _indexed(_dynamic_slice, slice(1, None)),
    "dynamic_update_slice": _indexed(spelt_out(_dynamic_update), slice(2, None)),
    "gather": _indexed(_take, slice(1, 2)),
}
