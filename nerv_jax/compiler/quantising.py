"""Rewrites a step's large weights and their products for fewer bits. Sums stay float32."""

import functools
import math
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.compiler.products import Side, sides
from nerv_jax.compiler.step import Builder, Operation, Step, Value, dependants

PRECISIONS = ("float32", "bfloat16", "int8")
_LEAST_DEPTH, _LEAST_WIDTH, _LEAST_WEIGHTS = 16, 8, 4096  # below these, nothing would be gained
_MOST_DEPTH = 1 << 16  # whose sum fits 32 bits
_LEAST_FREQUENCIES = 4  # of a basis; weights around a mean all peak at 0
_LEVELS, _WORD = 127, 4
_ROUNDER = 1.5 * 2**23  # adding this rounds to an integer, which lands in the last bits


def narrowed(step: Step, weights: Collection[Value], precision: str, is_unsigned: bool) -> Step:
    """Only what is made from `weights` changes. With `is_unsigned`, int8 inputs are
    stored 128 higher, for a processor that multiplies unsigned bytes by signed ones."""
    learnt = dependants(step.operations, weights) - step.varying
    quantised: dict[tuple[Value, tuple[int, ...]], list[Value]] = {}

    def rule(builder: Builder, operation: Operation) -> list[Value] | None:
        if _is_lookup(operation) and operation.inputs[0] in learnt:
            if operation.outputs[0] in learnt:
                return None
            return builder.emit(functools.partial(_rows, operation, precision), *operation.inputs)
        if operation.name != "dot_general" or learnt.isdisjoint(operation.inputs):
            return None
        weight, operand = sorted(sides(operation), key=lambda side: side.value not in learnt)
        depth, width = (_size(weight, axes) for axes in (weight.summed, weight.free))
        is_large = depth * width * _size(weight, weight.heads) >= _LEAST_WEIGHTS
        is_large &= _LEAST_DEPTH <= depth <= _MOST_DEPTH and width >= _LEAST_WIDTH
        is_plain = all(v.dtype == np.float32 for v in (*operation.inputs, *operation.outputs))
        if operand.value in learnt or not (is_large and is_plain):
            return None
        factors = []
        for side in (operand, weight):
            key = side.value, side.heads + side.summed
            if key not in quantised:
                is_raised = is_unsigned and side is operand
                prepare = functools.partial(_prepared, side, precision, is_raised)
                quantised[key] = builder.emit(prepare, side.value)
            factors += quantised[key]
        is_weight_first = weight.value is operation.inputs[0]
        product = functools.partial(_product, len(weight.heads), is_weight_first)
        return builder.emit(product, *factors)

    return step if precision == "float32" else step.rewritten(rule)


def _is_lookup(operation: Operation) -> bool:
    """Of whole rows in a large table, with NaN if anything for a row that is not there."""
    if operation.name != "gather":
        return False
    options, table = operation.options, operation.inputs[0]
    own = options["dimension_numbers"]
    if table.dtype != np.float32 or len(table.shape) != 2 or own.operand_batching_dims:
        return False
    is_large = math.prod(table.shape) >= _LEAST_WEIGHTS and table.shape[1] >= _LEAST_DEPTH
    is_by_row = (*own.start_index_map, *own.collapsed_slice_dims) == (0, 0)
    is_whole = options["slice_sizes"] == (1, table.shape[1])
    fills = options["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return is_large and is_by_row and is_whole and (not fills or math.isnan(options["fill_value"]))


def _rows(lookup: Operation, precision: str, table: Any, ids: Any) -> Any:
    """Each row has a scale of its own."""
    if precision == "bfloat16":
        return lookup(table.astype(jnp.bfloat16), ids)[0].astype(np.float32)
    numbers, mode = (lookup.options[name] for name in ("dimension_numbers", "mode"))
    scales = jnp.maximum(abs(table).max(1, keepdims=True), 1e-30) / _LEVELS
    levels = jnp.rint(table / scales).astype(np.int8)
    levels = lax.gather(levels, ids, numbers, (1, table.shape[1]), mode="clip")
    return levels.astype(np.float32) * lax.gather(scales, ids, numbers, (1, 1), mode=mode)


def is_fixed_transform(weight: np.ndarray) -> bool:
    """Whether a matrix is mostly zeros, as a filter bank is, or holds waves, as a Fourier or
    cosine basis does. Their inputs and results span more than a few bits can hold."""
    if weight.ndim < 2 or weight.size < _LEAST_WEIGHTS:
        return False
    is_sparse = int(np.count_nonzero(weight)) < weight.size / 4
    return is_sparse or holds_waves(weight, 2 * _LEAST_DEPTH)


def holds_waves(weight: np.ndarray, shortest: int) -> bool:
    """Whether most rows, or most columns, have their energy at a frequency of their own."""
    for matrix in (weight.reshape(len(weight), -1), weight.reshape(-1, weight.shape[-1]).T):
        sample = matrix[:: max(1, len(matrix) // 32)].astype(np.float32)
        energy = abs(np.fft.rfft(sample)) ** 2
        shares = np.sort(energy)[:, -3:].sum(1) / np.maximum(energy.sum(1), 1e-30)
        is_varied = len(set(energy.argmax(1))) >= _LEAST_FREQUENCIES
        if sample.shape[1] >= shortest and is_varied and np.median(shares) > 0.8:
            return True
    return False


def _prepared(side: Side, precision: str, is_raised: bool, x: Any) -> list[Any]:
    """`[*heads, *free, depth]` in whole words and, for int8, a scale for each run of the depth."""
    x = x.transpose(side.heads + side.free + side.summed)
    x = x.reshape(*x.shape[: x.ndim - len(side.summed)], -1)
    padding = [(0, 0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _WORD, 0)]
    if precision == "bfloat16":
        return [lax.pad(x, np.float32(0), padding).astype(jnp.bfloat16)]
    scale = jnp.maximum(abs(x).max(-1), 1e-30) / _LEVELS
    levels = lax.pad(x * (1 / scale)[..., None], np.float32(0), padding)
    bits = lax.bitcast_convert_type(levels + np.float32(_ROUNDER + 128 * is_raised), jnp.int32)
    return [bits.astype(jnp.uint8 if is_raised else jnp.int8), scale]


def _product(heads: int, is_weight_first: bool, *factors: Any) -> Any:
    x, weight = factors[0], factors[len(factors) // 2]
    numbers = ((x.ndim - 1,), (weight.ndim - 1,)), (tuple(range(heads)),) * 2
    own, others = range(heads, x.ndim - 1), range(x.ndim - 1, x.ndim + weight.ndim - 2 - heads)
    if len(factors) == 2:
        y = lax.dot_general(x, weight, numbers, preferred_element_type=jnp.float32)
    else:
        y = lax.dot_general(x, weight, numbers, preferred_element_type=jnp.int32)
        if x.dtype == jnp.uint8:
            y -= jnp.expand_dims(128 * weight.sum(-1, jnp.int32), own)
        y = y.astype(jnp.float32) * jnp.expand_dims(factors[3], own)
        y *= jnp.expand_dims(factors[1], others)
    return y.transpose(*range(heads), *others, *own) if is_weight_first else y


def _size(side: Side, axes: tuple[int, ...]) -> int:
    return math.prod(side.value.shape[axis] for axis in axes)
