"""A kernel's weights as arrays of C, packed as its tiles read them."""

import numpy as np

from nerv_jax.native.kernel import Packing, whole
from nerv_jax.native.terms import BFLOAT16, FLOAT32, NARROW

_WORDS_A_LINE = 8


def packed(packing: Packing, weight: np.ndarray) -> np.ndarray:
    """What `emit.packing` would make of the weight at run time."""
    flat, packs = weight.reshape(-1), packing.packs
    if packing.rounds:
        flat = flat.astype(BFLOAT16)
    if packs == 1 and flat.dtype in NARROW:
        flat = flat.astype(FLOAT32)
    runs = [*packing.outer, packing.depth, packing.width, (packs, packing.depth[1] // packs)]
    shape, strides = zip(*runs, strict=True)
    matrices = np.lib.stride_tricks.as_strided(
        flat[packing.offset :], shape, [stride * flat.itemsize for stride in strides]
    )
    width = packing.width[0]
    padded = np.zeros((*shape[:-2], whole(width, packing.columns), packs), flat.dtype)
    padded[..., :width, :] = matrices
    return padded.reshape(*shape[:-2], -1, packing.columns * packs).swapaxes(-2, -3)


def definition(name: str, data: bytes) -> str:
    """In long words, which compilers read soonest."""
    words = np.frombuffer(data.ljust(whole(len(data) or 1, 8), b"\0"), "<u8").tolist()
    lines = (
        ",".join(map(hex, words[start : start + _WORDS_A_LINE]))
        for start in range(0, len(words), _WORDS_A_LINE)
    )
    return f"static const u64 {name}[] ALIGNED = {{\n" + ",\n".join(lines) + "};\n"
