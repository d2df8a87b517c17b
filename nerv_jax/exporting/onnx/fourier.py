"""The rule for Fourier transforms, as one DFT operator for each axis."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from nerv_jax.exporting.onnx.graph import Graph, Rule, Tensor, type_number


def _along(graph: Graph, x: Tensor, axis: int, inverse: bool) -> Tensor:
    """Of a real `x`, only the frequencies that are not negative."""
    size, is_real = x.shape[axis], x.dtype == np.float32
    # For other sizes than powers of two, ONNX Runtime's float32 loses digits.
    is_exact = not export.is_symbolic_dim(size) and size & (size - 1) == 0
    name = graph.node("Unsqueeze", x, graph.sizes([0, -1] if is_real else [0]))
    name = name if is_exact else graph.node("Cast", name, to=type_number(np.float64))
    name = graph.node("DFT", name, axis=axis + 1, inverse=int(inverse), onesided=int(is_real))
    name = name if is_exact else graph.node("Cast", name, to=type_number(np.float32))
    shape = (*x.shape[:axis], size // 2 + 1 if is_real else size, *x.shape[axis + 1 :])
    return Tensor(
        graph.node("Squeeze", name, graph.sizes([0])), shape, np.dtype("complex64"), shape
    )


def _one_sided(z: Array, size: Any) -> Array:
    """A whole spectrum whose inverse has the same real part as that of `z` and its mirror image."""
    frequencies = lax.broadcasted_iota(np.int32, (1,) * (z.ndim - 1) + z.shape[-1:], z.ndim - 1)
    weights = jnp.where((frequencies == 0) | (2 * frequencies == size), 1.0, 2.0)
    sides = [(0, 0, 0)] * (z.ndim - 1) + [(0, size - z.shape[-1], 0)]
    return lax.complex(*(lax.pad(x * weights, np.float32(0), sides) for x in (z.real, z.imag)))


def _transform(graph: Graph, equation: Any, x: Tensor) -> Any:
    kind, sizes = equation.params["fft_type"], equation.params["fft_lengths"]
    axes = range(len(x.shape) - len(sizes), len(x.shape))
    if kind == lax.FftType.IRFFT:
        (x,) = graph.traced(lambda z: _one_sided(z, sizes[-1]), x)
    for axis in reversed(axes):
        x = _along(graph, x, axis, kind in (lax.FftType.IFFT, lax.FftType.IRFFT))
    return graph.traced(jnp.real, x) if kind == lax.FftType.IRFFT else x


RULES: dict[str, Rule] = {"fft": _transform}
