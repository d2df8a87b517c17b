"""The machine that a kernel is made for. Nothing else in the back end looks at the host."""

import ctypes
import dataclasses
import functools
import mmap
import os
import platform
import sys
from dataclasses import dataclass

import numpy as np

LINE = 64  # bytes in a cache line
HUGE_PAGE = 1 << 21
_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_AT_HWCAP, _HWCAP_DOT = 16, 1 << 20
_TRIPLES = {"linux": "unknown-linux-gnu", "darwin": "apple-darwin"}


@dataclass(frozen=True)
class Target:
    """`processor` and `features` are in LLVM's spelling; `threads` may share a kernel.

    Attributes:
        byte_products: the instructions that multiply int8. "vnni" takes one factor unsigned.
        block_bytes: about the most that the arrays of a block of steps may take.
        stack_bytes: the most that small arrays may take together, where they can become registers.
        call_cycles: what it takes to enter and leave a tile.
        has_narrow_panels: whether weights are packed in panels one cache line wide, of which a
            tile reads several. One packed copy then serves vectors of every width.
    """

    architecture: str
    system: str
    processor: str
    features: str
    vector_bytes: int
    registers: int
    threads: int = 1
    has_bfloat16_products: bool = False
    byte_products: str = ""
    page_bytes: int = 4096
    block_bytes: int = 16 << 20
    stack_bytes: int = 1 << 30
    call_cycles: int = 25
    has_narrow_panels: bool = False

    @property
    def triple(self) -> str:
        return f"{self.architecture}-{_TRIPLES[self.system]}"

    @property
    def most_sums(self) -> int:
        """Of a tile. The other registers hold its factors."""
        return self.registers * 3 // 4

    def lanes(self, dtype: np.dtype) -> int:
        """Narrow integers and booleans go in step with the floats around them."""
        return max(1, self.vector_bytes // max(4, dtype.itemsize))


AARCH64 = Target("aarch64", "linux", "generic", "+neon", vector_bytes=16, registers=32)


def cores() -> int | None:
    """How many this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


@functools.cache
def host() -> Target | None:
    """This machine; None on Windows, or for a processor without AVX2 or NEON."""
    from llvmlite import binding as llvm

    architecture = _ARCHITECTURES.get(platform.machine().lower())
    if architecture is None or sys.platform not in _TRIPLES:
        return None
    base = dataclasses.replace(
        AARCH64, system=sys.platform, threads=cores() or 1, page_bytes=mmap.PAGESIZE
    )
    if architecture == "aarch64":  # all have NEON, and LLVM cannot list the features of Apple's
        if sys.platform == "linux" and not ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_DOT:
            return base
        return dataclasses.replace(base, features="+neon,+dotprod", byte_products="sdot")
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:
        return None
    if not (features.get("avx2") and features.get("fma")):
        return None
    is_wide = all(features.get(f"avx512{part}") for part in ("f", "vl", "bw", "dq"))
    return dataclasses.replace(
        base,
        architecture=architecture,
        processor=llvm.get_host_cpu_name(),
        features=features.flatten(),
        vector_bytes=64 if is_wide else 32,
        registers=32 if is_wide else 16,
        has_bfloat16_products=is_wide and bool(features.get("avx512bf16")),
        byte_products="vnni" if features.get("avx512vnni" if is_wide else "avxvnni") else "avx2",
    )
