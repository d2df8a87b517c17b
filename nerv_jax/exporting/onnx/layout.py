"""Rules for operations that only arrange values."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import export, lax

from nerv_jax.exporting.onnx.arithmetic import is_no_minus_zero
from nerv_jax.exporting.onnx.dtypes import narrowing
from nerv_jax.exporting.onnx.graph import Graph, Rule, Tensor, spelt_out


def _unchanged(graph: Graph, equation: Any, *inputs: Tensor) -> list[Tensor]:
    return list(inputs)


def _broadcast(graph: Graph, equation: Any, x: Tensor) -> Tensor:
    kind, places = equation.outvars[0].aval, list(equation.params["broadcast_dimensions"])
    if not x.stored:
        return Tensor.of(x.name, kind)._replace(stored=())
    if places != sorted(places):
        (x,) = graph.traced(lambda x: x.transpose(np.argsort(places).tolist()), x)
    sizes = dict(zip(sorted(places)[len(places) - len(x.stored) :], x.stored, strict=True))
    axes = range(min(sizes), kind.ndim)  # ONNX adds leading ones by itself
    new = [place for place, axis in enumerate(axes) if axis not in sizes]
    name = graph.node("Unsqueeze", x.name, graph.sizes(new)) if new else x.name
    return Tensor.of(name, kind)._replace(stored=tuple(sizes.get(a, 1) for a in axes))


def _reshape(graph: Graph, equation: Any, x: Tensor) -> Any:
    shape, order = equation.outvars[0].aval.shape, equation.params.get("dimensions")
    if not x.stored:
        return x._replace(shape=shape)
    if order is not None:
        return graph.traced(lambda x: x.transpose(order).reshape(shape), x)
    x = _origin(graph, x)
    if x.shape == shape:
        return graph.full(x)
    name = _reshaped(graph, x, shape)
    graph.origins[name] = x
    return name


def _origin(graph: Graph, x: Tensor) -> Tensor:
    return graph.origins.get(x.name, x) if x.stored == x.shape else x


def _reshaped(graph: Graph, x: Tensor, shape: tuple[Any, ...]) -> str:
    if shape[:-1] == x.shape and shape[-1:] == (1,):  # as for a mask; this needs no sizes
        return graph.node("Unsqueeze", x, graph.sizes([len(x.shape)]))
    # A 0 copies the input's size, which spares the nodes that would work it out.
    kept = [0 if x.shape[axis : axis + 1] == (size,) else size for axis, size in enumerate(shape)]
    if 0 not in shape and not any(map(export.is_symbolic_dim, kept)):
        return graph.node("Reshape", x, graph.sizes(kept))
    fixed = [-1 if export.is_symbolic_dim(size) else size for size in shape]
    if 0 not in shape and fixed.count(-1) == 1:
        return graph.node("Reshape", x, graph.sizes(fixed))
    return graph.node("Reshape", x, graph.sizes(shape), allowzero=1)


def _squeeze(graph: Graph, equation: Any, x: Tensor) -> str:
    name = graph.node("Squeeze", x, graph.sizes(equation.params["dimensions"]))
    graph.origins[name] = _origin(graph, x)
    return name


def _transpose(graph: Graph, equation: Any, x: Tensor) -> Any:
    order = [int(axis) for axis in equation.params["permutation"]]
    return x if order == sorted(order) else graph.node("Transpose", x, perm=order)


def _concatenate(graph: Graph, equation: Any, *inputs: Tensor) -> str:
    filled = (x for x in inputs if 0 not in x.shape)
    return graph.node("Concat", *filled, axis=equation.params["dimension"])


def _split(graph: Graph, equation: Any, x: Tensor) -> list[str]:
    sizes = equation.params["sizes"]
    return graph.nodes("Split", len(sizes), x, graph.sizes(sizes), axis=equation.params["axis"])


def _slice(graph: Graph, equation: Any, x: Tensor) -> Any:
    options, shape = equation.params, equation.outvars[0].aval.shape
    if not (axes := [axis for axis, size in enumerate(x.shape) if size != shape[axis]]):
        return x
    starts, limits = (
        [_from_an_end(options[name][axis], x.shape[axis]) for axis in axes]
        for name in ("start_indices", "limit_indices")
    )
    strides = [options["strides"][axis] if options["strides"] else 1 for axis in axes]
    return graph.node("Slice", x, *map(graph.sizes, (starts, limits, axes, strides)))


def _from_an_end(place: Any, size: Any) -> Any:
    """A place on an axis, as a fixed number if it lies at a fixed distance from either end."""
    if not export.is_symbolic_dim(place) or export.is_symbolic_dim(place - size):
        return place
    return place - size or np.iinfo(np.int64).max


def _reverse(graph: Graph, equation: Any, x: Tensor) -> Any:
    if not (axes := equation.params["dimensions"]):
        return x
    back, end = graph.sizes([-1] * len(axes)), graph.sizes([-(2**63)] * len(axes))
    return graph.node("Slice", x, back, end, graph.sizes(axes), back)


def _pad(graph: Graph, equation: Any, x: Tensor, value: Tensor) -> Any:
    """Pad is sure only to add to a filled array's ends, and writes 0 for -0."""
    config = equation.params["padding_config"]
    low, high, between = zip(*config, strict=True)
    adds = all(not export.is_symbolic_dim(size) and size >= 0 for size in (*low, *high))
    if adds and not any(between) and 0 not in x.shape and is_no_minus_zero(graph, value):
        return graph.node("Pad", x, graph.sizes([*low, *high]), value)
    return graph.traced(
        functools.partial(_padded, config, equation.outvars[0].aval.shape), x, value
    )


def _padded(config: Any, shape: Any, x: Any, value: Any) -> Any:
    """Each axis gets one more element, which is taken for all the padding."""
    for axis, (low, _, between) in enumerate(config):
        if config[axis] != (0, 0, 0):
            count = x.shape[axis]
            extra = jnp.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), value)
            place, off = jnp.divmod(jnp.arange(shape[axis]) - low, between + 1)
            place = jnp.where((off == 0) & (place >= 0) & (place < count), place, count)
            x = jnp.take(jnp.concatenate([x, extra], axis), place, axis, mode="clip")
    return x


def _iota(graph: Graph, equation: Any) -> Tensor:
    kind, axis = equation.outvars[0].aval, equation.params["dimension"]
    first, step = (graph.constant(number, kind.dtype) for number in (0, 1))
    name = graph.node("Range", first, graph.scalar(kind.shape[axis], kind.dtype), step)
    if later := kind.ndim - 1 - axis:
        name = graph.node("Unsqueeze", name, graph.sizes(range(1, later + 1)))
    return Tensor.of(name, kind)._replace(stored=(kind.shape[axis], *[1] * later))


def _empty(graph: Graph, equation: Any) -> Tensor:
    return graph.filled(equation.outvars[0].aval, 0)


def _size(graph: Graph, equation: Any) -> str:
    return graph.scalar(equation.params["dim"], equation.outvars[0].aval.dtype)


def _stack(*arguments: Any) -> Any:
    *arrays, axis = arguments
    return lax.concatenate([jnp.expand_dims(x, axis) for x in arrays], axis)


def _unstack(x: Any, axis: int) -> Any:
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


def _tile(graph: Graph, equation: Any, x: Tensor) -> str:
    return graph.node("Tile", x, graph.sizes(equation.params["reps"]))


RULES: dict[str, Rule] = {
    **dict.fromkeys(("copy", "name", "optimization_barrier", "stop_gradient"), _unchanged),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "device_put": _unchanged,
    "empty": _empty,
    **narrowing({"dim_as_value": _size, "iota": _iota}),
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": spelt_out(_stack, "axis"),
    "tile": _tile,
    "transpose": _transpose,
    "unstack": spelt_out(_unstack, "axis"),
}
