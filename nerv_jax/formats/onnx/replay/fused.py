"""What ONNX Runtime's optimiser leaves in a file that it saves: several operators as one."""

from typing import Any

import jax.numpy as jnp

from nerv_jax.formats.onnx.replay import elementwise, networks, windows  # noqa: F401
from nerv_jax.formats.onnx.replay.table import OPERATORS, operator

# The attributes that an activation's numbers stand for.
_ACTIVATIONS = dict.fromkeys(("", "Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"), ()) | {
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
}


def _activated(y: Any, name: str, numbers: Any) -> Any:
    options = {k: x for k, x in zip(_ACTIVATIONS[name], numbers, strict=False) if x is not None}
    return OPERATORS[name].rule(y, **options) if name else y


@operator("com.microsoft.FusedConv", extends="Conv", activation=_ACTIVATIONS)
def _convolve(*inputs: Any, activation: str = "", activation_params: Any = (), **how: Any) -> Any:
    y = OPERATORS["Conv"].rule(*inputs[:3], **how)
    return _activated(y + inputs[3] if inputs[3:] else y, activation, activation_params)


@operator("com.microsoft.FusedGemm", extends="Gemm", activation=_ACTIVATIONS)
def _affine(
    *inputs: Any,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **how: Any,
) -> Any:
    y = OPERATORS["Gemm"].rule(*inputs, **how)
    return _activated(y, activation, (activation_alpha, activation_beta))


@operator("com.microsoft.FusedMatMul")
def _product(
    x: Any,
    y: Any,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    def turned(z: Any, has_rows_first: int, is_transposed: int) -> Any:
        z = jnp.moveaxis(z, 0, -2) if has_rows_first else z
        return z.swapaxes(-1, -2) if is_transposed and z.ndim > 1 else z

    return alpha * jnp.matmul(turned(x, transBatchA, transA), turned(y, transBatchB, transB))


@operator("com.microsoft.Gelu com.microsoft.BiasGelu")
def _gelu(x: Any, bias: Any = 0, /) -> Any:
    return OPERATORS["Gelu"].rule(x + bias)


@operator("com.microsoft.FastGelu")
def _fast_gelu(x: Any, bias: Any = 0, /) -> Any:
    return OPERATORS["Gelu"].rule(x + bias, approximate="tanh")


@operator("com.microsoft.QuickGelu")
def _quick_gelu(x: Any, /, *, alpha: float = 1.702) -> Any:
    return OPERATORS["Swish"].rule(x, alpha=alpha)
