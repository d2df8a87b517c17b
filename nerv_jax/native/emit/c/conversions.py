"""The conversions that C lacks or leaves undefined, out of ones that it has."""

from collections.abc import Callable

import numpy as np

from nerv_jax.native.emit.writer import Value
from nerv_jax.native.terms import FLOAT16, FLOAT32, INT32

_HALF_WORD = np.dtype("u2")
_REBIAS = (127 - 15) << 23


def saturated(x: Value, dtype: np.dtype, convert: Callable[[Value, np.dtype], Value]) -> Value:
    """A float as an integer. `convert` only sees numbers that fit."""
    code, info = x.code, np.iinfo(dtype)
    low, high = float(info.min), float(info.max + 1)
    inside = convert(code.select((x > low) & (x < high), x, 0), dtype)
    return code.select(x >= high, info.max, code.select(x <= low, info.min, inside))


def from_float16(x: Value) -> Value:
    code = x.code
    bits = code.cast(code.bitcast(x, _HALF_WORD), INT32)
    size = bits & 0x7FFF
    tiny = code.bitcast(code.cast(size, FLOAT32) * 2.0**-24, INT32)
    usual = (size << 13) + _REBIAS
    wide = code.select(size < 0x400, tiny, code.select(size < 0x7C00, usual, usual + _REBIAS))
    return code.bitcast(wide | (bits & 0x8000) << 16, FLOAT32)


def to_float16(x: Value) -> Value:
    """Ties go to even."""
    code, bits = x.code, x.code.bitcast(x, INT32)
    size = bits & 0x7FFFFFFF
    # Beside a half, the last bit of a float32 is worth the least float16.
    tiny = code.bitcast(code.bitcast(size, FLOAT32) + 0.5, INT32) - 0x3F000000
    usual = (size + (0xFFF - _REBIAS) + ((size >> 13) & 1)) >> 13
    finite = code.select(size < 0x38800000, tiny, code.select(size < 0x47800000, usual, 0x7C00))
    half = code.select(size > 0x7F800000, 0x7E00, finite) | (bits >> 16) & 0x8000
    return code.bitcast(code.cast(half, _HALF_WORD), FLOAT16)
