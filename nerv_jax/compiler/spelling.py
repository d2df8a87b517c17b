"""Operations that the native loop has no rule for, spelt in ones that it has.

XLA does them better for many steps at once, so this is only for those that cannot leave the loop.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nerv_jax.compiler import factoring
from nerv_jax.compiler.rules.linear_algebra import LARGEST, LARGEST_WRITTEN_OUT
from nerv_jax.compiler.step import Builder, Operation, Step, Value

_LONGEST_MATRIX, _LONGEST_FFT = 48, 1 << 14  # of a transform that is one product, or two
_LARGEST_PRIME, _LANES = 1024, 16
_MOST_COMPARISONS = 1 << 22  # of `top_k`, for each row
# Each with the rank of its first operand, apart from the batch.
_FACTORINGS: dict[str, tuple[Callable[..., Any], int]] = {
    "cholesky": (factoring.cholesky, 2),
    "lu": (factoring.lu, 2),
    "lu_pivots_to_permutation": (factoring.lu_pivots_to_permutation, 1),
    "triangular_solve": (factoring.triangular_solve, 2),
}
_exact = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def spelt_out(step: Step) -> Step:
    def rule(builder: Builder, operation: Operation) -> list[Value] | None:
        if not can_spell(operation):
            return None
        options = operation.options
        function: Callable[..., Any]
        if operation.name in _FACTORINGS:
            single, rank = _FACTORINGS[operation.name]
            function = functools.partial(single, **options)
            for _ in operation.inputs[0].shape[:-rank]:
                function = jax.vmap(function)
        elif operation.name == "cumlogsumexp":
            function = functools.partial(lax.associative_scan, jnp.logaddexp, **options)
        elif operation.name == "top_k":
            function = functools.partial(_top, options["k"])
        else:
            kind, lengths = lax.FftType(options["fft_type"]), options["fft_lengths"]
            function = functools.partial(_transform, kind, lengths)
        return builder.emit(function, *operation.inputs)

    return step.rewritten(rule)


def can_spell(operation: Operation) -> bool:
    options = operation.options
    if operation.name in _FACTORINGS:
        matrix = operation.inputs[0]
        size = max(matrix.shape[-_FACTORINGS[operation.name][1] :])
        is_filled = all(0 not in value.shape for value in operation.inputs)
        return LARGEST_WRITTEN_OUT < size <= LARGEST and is_filled and matrix.dtype.kind in "fi"
    if operation.name == "cumlogsumexp":
        return bool(jnp.issubdtype(operation.inputs[0].dtype, jnp.floating))
    if operation.name == "fft":
        lengths = options["fft_lengths"]
        return all(0 < n <= _LONGEST_FFT and max(_factors(n)) <= _LARGEST_PRIME for n in lengths)
    if operation.name != "top_k" or not jnp.issubdtype(operation.inputs[0].dtype, jnp.floating):
        return False
    shape = operation.inputs[0].shape
    is_last = options.get("axis", -1) in (-1, len(shape) - 1)
    return is_last and 0 < options["k"] * shape[-1] <= _MOST_COMPARISONS


def _top(count: int, x: Any) -> Any:
    """The largest that is left, again and again; of equal ones the first."""
    places = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)

    def take(is_left: Any, _: None) -> Any:
        best = jnp.where(is_left, x, -jnp.inf).max(-1, keepdims=True)
        is_best = is_left & ((x == best) | (x != x))
        first = jnp.where(is_best, places, x.shape[-1]).min(-1, keepdims=True)
        return is_left & (places != first), (best[..., 0], first[..., 0])

    return [jnp.moveaxis(y, 0, -1) for y in lax.scan(take, places >= 0, length=count)[1]]


def _transform(kind: lax.FftType, lengths: tuple[int, ...], x: Any) -> Any:
    size, is_inverse = lengths[-1], kind in (lax.FftType.IFFT, lax.FftType.IRFFT)
    if kind == lax.FftType.RFFT:
        x = _along_last(x, size, False, size // 2 + 1)
    for axis in range(-len(lengths), -1):
        x = _along_last(x.swapaxes(axis, -1), lengths[axis], is_inverse).swapaxes(axis, -1)
    if kind == lax.FftType.IRFFT:
        # The missing half mirrors the given one, and so doubles its real part.
        bins = np.arange(x.shape[-1])
        doubled = np.where((bins == 0) | (2 * bins == size), 1, 2).astype(x.real.dtype)
        return _along_last(x * doubled[(None,) * (x.ndim - 1)], size, True).real
    return x if kind == lax.FftType.RFFT else _along_last(x, size, is_inverse)


def _along_last(x: Any, size: int, is_inverse: bool, kept: int | None = None) -> Any:
    """The first `kept` bins of `x`, padded to `size`. A long one is Cooley and Tukey's two."""
    dtype, (low, high) = jnp.result_type(x, jnp.complex64), _factors(size)

    def turns(rows: int, columns: int, whole: int) -> np.ndarray:
        angles = 2j * np.pi * (np.outer(np.arange(rows), np.arange(columns)) % whole) / whole
        return np.exp(angles if is_inverse else -angles)

    def times(x: Any, matrix: np.ndarray) -> Any:
        if jnp.iscomplexobj(x):
            return _exact(x, matrix.astype(dtype))
        return lax.complex(*(_exact(x, own.astype(x.dtype)) for own in (matrix.real, matrix.imag)))

    scale, kept = size if is_inverse else 1, kept or size
    if low == 1:
        return times(x, turns(x.shape[-1], kept, size) / scale)
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])])
    inner = times(x.reshape(*x.shape[:-1], high, low).swapaxes(-1, -2), turns(high, high, high))
    inner *= (turns(low, high, size) / scale).astype(dtype)[(None,) * (x.ndim - 1)]
    outer = times(inner.swapaxes(-1, -2), turns(low, -(-kept // high), low))
    return outer.swapaxes(-1, -2).reshape(*x.shape[:-1], -1)[..., :kept]


def _factors(size: int) -> tuple[int, int]:
    """Two near each other, the second in whole vectors if it can be; 1 and a size that is short."""
    if size <= _LONGEST_MATRIX:
        return 1, size
    pairs = ((low, size // low) for low in range(1, size) if size % low == 0)
    return min(pairs, key=lambda pair: sum(pair) * (1 + (pair[1] % _LANES > 0)))
