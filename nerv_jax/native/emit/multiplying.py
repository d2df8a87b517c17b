"""One multiply-add of a tile: on floats, or on words that hold two bfloat16 or four bytes."""

import numpy as np

from nerv_jax.native.emit import arithmetic
from nerv_jax.native.emit.writer import Value
from nerv_jax.native.target import Target
from nerv_jax.native.terms import BFLOAT16, FLOAT32, INT32, UINT32

_INT8, _INT16 = np.dtype("int8"), np.dtype("int16")


def instructions_for(target: Target, packs: int) -> str:
    """The name of the processor's own way to multiply such words, or nothing."""
    if packs == 4 and target.architecture == "c":
        return "prelude" if target.byte_products else "shifts"
    if packs == 4:
        return target.byte_products
    return "bf16" if packs == 2 and target.has_bfloat16_products else ""


def multiply_add(packs: int, instructions: str, left: Value, right: Value, total: Value) -> Value:
    """`total` plus the products of the `packs` parts of each word. `left` is one word."""
    if packs == 1:
        return arithmetic.fma(left, right, total)
    left = total.code.spread(left, total.lanes)
    return (_of_bytes if packs == 4 else _of_halves)(instructions, left, right, total)


def _of_halves(instructions: str, left: Value, right: Value, total: Value) -> Value:
    code = total.code
    if instructions:
        halves = (code.bitcast(x, BFLOAT16) for x in (left, right))
        return code.call("llvm.x86.avx512bf16.dpbf16ps.512", (FLOAT32, 16), total, *halves)
    words = [code.bitcast(x, UINT32) for x in (left, right)]
    for parts in ([x << 16 for x in words], [x & 0xFFFF0000 for x in words]):
        total = arithmetic.fma(*(code.bitcast(x, FLOAT32) for x in parts), total)
    return total


def _of_bytes(instructions: str, left: Value, right: Value, total: Value) -> Value:
    code, lanes = total.code, total.lanes
    if instructions == "shifts":
        parts = ([(x << 24 - 8 * n) >> 24 for x in (left, right)] for n in range(4))
        return sum((a * b for a, b in parts), total)
    if instructions == "prelude":  # C's, which has them for each processor
        return code.call("BYTES", (INT32, lanes), total, left, right)
    kind, (a, b) = (INT32, lanes), (code.bitcast(x, _INT8) for x in (left, right))
    if instructions == "vnni":  # LLVM took the bytes as words at first, and still reads that
        return code.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", kind, total, left, right)
    if instructions == "sdot":
        return code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", kind, total, a, b)
    if instructions == "avx2" and lanes == 16:
        halves = (range(n, n + 8) for n in (0, 8))
        parts = ([code.shuffle(x, x, half) for x in (left, right, total)] for half in halves)
        low, high = (_of_bytes(instructions, *own) for own in parts)
        return code.shuffle(low, high, range(16))
    if instructions == "avx2" and lanes == 8:  # with no -128 among them, no pair saturates
        signed = code.call("llvm.x86.avx2.psign.b", (_INT8, 32), b, a)
        pairs = code.call(
            "llvm.x86.avx2.pmadd.ub.sw", (_INT16, 16), code.select(a < 0, -a, a), signed
        )
        return total + code.call(
            "llvm.x86.avx2.pmadd.wd", kind, pairs, code.constant(1, _INT16, 16)
        )
    wide = code.cast(code.cast(a, _INT16) * code.cast(b, _INT16), INT32)
    return sum((code.shuffle(wide, wide, range(n, 4 * lanes, 4)) for n in range(4)), total)
