"""The number types that parameters may have, by NumPy's names for them."""

from typing import Any

import ml_dtypes
import numpy as np

from nerv_jax.errors import UsageError, nearest

_PLAIN = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64", "complex64", "complex128",
)  # fmt: skip
_EXTENDED = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")

EXTENDED = {name: np.dtype(getattr(ml_dtypes, name)) for name in _EXTENDED}
NUMBERS = {name: np.dtype(name) for name in _PLAIN} | EXTENDED


def is_float(dtype: np.dtype) -> bool:
    """Whether `dtype` is a real floating-point type, those that NumPy lacks included."""
    return dtype.kind == "f" or dtype.name.startswith(("bfloat", "float"))


def is_number(dtype: np.dtype) -> bool:
    """Whether arithmetic can be done on `dtype`."""
    return dtype.kind in "biuc" or is_float(dtype)


def float_type(dtype: Any) -> np.dtype:
    """The floating-point type that a user names or gives."""
    floats = {name: known for name, known in NUMBERS.items() if is_float(known)}
    try:
        return floats[np.dtype(dtype).name]
    except (KeyError, TypeError, ValueError, SyntaxError):
        raise UsageError(f"{dtype!r} is no floating-point type.{nearest(dtype, floats)}") from None
