"""What is known about each primitive. One that is not listed here stays where it was written."""

import jax
import jax.numpy as jnp

from nerv_jax.compiler.step import Operation, Value


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil
    clamp complex conj convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor fmuladd ge gt imag integer_pow is_finite le lgamma log log1p log2 logistic lt max
    min mul name ne neg nextafter not one_minus_square or polynomial pow pvary real reduce_precision
    rem round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh
    sqrt square stop_gradient sub tan tanh xor"""
)
LAYOUT = _names(
    "broadcast_in_dim concatenate pad reshape rev slice split squeeze stack tile transpose unstack"
)
REDUCTIONS = _names("reduce_and reduce_max reduce_min reduce_or reduce_sum")
CUSTOM_DERIVATIVES = _names("custom_jvp_call custom_vjp_call custom_lin")
CONTROL_FLOW = _names("cond scan while remat2 checkpoint")

_CHEAP = ELEMENTWISE | LAYOUT | REDUCTIONS | {"iota", "reshard"}
_RANDOM = _names(
    "random_bits random_fold_in random_seed random_split random_unwrap random_wrap threefry2x32"
)
_SAFE = (
    _CHEAP
    | _RANDOM
    | _names(
        """argmax argmin cholesky conv_general_dilated cumlogsumexp cummax cummin cumprod cumsum
        dot_general dynamic_slice dynamic_update_slice fft gather reduce_prod scatter-add sort top_k
        triangular_solve"""
    )
)


def obstacle(operation: Operation) -> str | None:
    """Why the operation may not run once for all steps, under `vmap`; None if it may."""
    if operation.has_effects:
        return "it has an effect"
    if operation.name in CUSTOM_DERIVATIVES:
        return "its custom derivative applies at each step"
    if operation.name in CONTROL_FLOW:
        return "it is control flow"
    if operation.name not in _SAFE:
        return "it is not known to be safe to move"
    if any(map(_is_other_key, operation.inputs + operation.outputs)):
        return "only Threefry keys give the same numbers for all steps at once"
    return None


def is_cheap(operation: Operation) -> bool:
    """Whether computing it in the loop costs less than a trip through memory would."""
    if operation.name == "dot_general":  # one that sums nothing is a multiplication
        (summed, _), _ = operation.options["dimension_numbers"]
        return not summed
    return operation.name in _CHEAP


def is_real(value: Value) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.floating))


def is_differentiable(value: Value) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def _is_other_key(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key) and str(value.dtype) != "key<fry>"
