"""Writes one program as C, with a kernel for each kind of machine. A compiler takes one."""

import math
from collections import defaultdict
from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple

import numpy as np

from nerv_jax.native.emit.c import constants
from nerv_jax.native.emit.c.code import Code, Module
from nerv_jax.native.emit.loops import Given, emit_loops
from nerv_jax.native.emit.threads import Team
from nerv_jax.native.emit.writer import POINTER, Value
from nerv_jax.native.kernel import Kernel, Packing, whole
from nerv_jax.native.program import walk
from nerv_jax.native.target import LINE, Target
from nerv_jax.native.terms import INT64, Array, Home

_MOST_INLINE_ITEMS = 60  # beyond these, one function would take a compiler too long
_BYTE = np.dtype("u1")


def _machine(vector_bytes: int, registers: int, byte_products: str) -> Target:
    return Target(
        "c", "", "", "", vector_bytes, registers,
        byte_products=byte_products, stack_bytes=1024, call_cycles=5, has_narrow_panels=True,
    )  # fmt: skip


# By the condition under which the preprocessor takes it, unless it has taken an earlier one.
MACHINES = {
    "VECTOR_BYTES == 64": _machine(64, 32, "vnni"),
    "VECTOR_BYTES == 32": _machine(32, 16, "signed"),
    "VECTOR_BYTES == 16 && defined(__aarch64__)": _machine(16, 32, "signed"),
    "VECTOR_BYTES == 16": _machine(16, 16, "signed"),
    "VECTOR_BYTES == 0": _machine(4, 32, ""),
}


class Variant(NamedTuple):
    """A kernel, with the values of its fixed arguments, and the `places` of its other arrays.

    A place is a pointer's number among those that the function takes, and an offset from it.
    """

    kernel: Kernel
    fixed: Mapping[Array, np.ndarray]
    places: Mapping[Array, tuple[int, int]]

    @property
    def late_bytes(self) -> dict[Array, int]:
        """Each group of rows starts from a state that they share, so none may write that early."""
        kernel = self.kernel
        return {
            array: math.prod(array.shape) * array.dtype.itemsize
            for array in kernel.program.results
            if array.home == Home.FINAL and kernel.groups > 1
            if array not in kernel.program.row_axes
        }

    @property
    def scratch_bytes(self) -> int:
        return self.kernel.scratch_bytes + sum(whole(n, LINE) for n in self.late_bytes.values())


def source_of(variants: Mapping[str, Variant], pointers: int) -> str:
    """The text, which defines `kernel(count steps, u8 *scratch, u8 *pointer, ...)`.

    The scratch begins a line of the cache. A state's two arrays may have one place.
    """
    names: dict[bytes, str] = {}
    users: dict[bytes, list[str]] = defaultdict(list)
    branches = []
    for condition, variant in variants.items():
        arrays = _constant_bytes(variant)
        for data in dict.fromkeys(arrays.values()):
            names.setdefault(data, f"weights{len(names)}")
            users[data].append(condition)
        text = _functions(variant, {key: names[data] for key, data in arrays.items()}, pointers)
        branches.append(f"{condition}\n{text}")
    tiles = (t.tile for variant in variants.values() for t in variant.kernel.tilings.values())
    parts = [
        f"#define HAS_BYTE_PRODUCTS {int(any(tile.packs == 4 for tile in tiles))}",
        resources.files(__package__).joinpath("prelude.h").read_text(),
    ]
    for data, name in names.items():
        text = constants.definition(name, data)
        is_common = len(users[data]) == len(variants)
        parts.append(text if is_common else f"#if {' || '.join(users[data])}\n{text}#endif\n")
    return "\n".join([*parts, "#if " + "\n#elif ".join(branches) + "#endif\n"])


def _constant_bytes(variant: Variant) -> dict[Array | Packing, bytes]:
    kernel, fixed = variant.kernel, variant.fixed
    arrays: dict[Array | Packing, np.ndarray] = {
        array: x for array, x in fixed.items() if array not in kernel.only_packed
    }
    arrays |= {p: constants.packed(p, fixed[p.weight]) for p in kernel.packings}
    return {key: x.tobytes() for key, x in arrays.items()}


def _functions(variant: Variant, names: Mapping[Array | Packing, str], pointers: int) -> str:
    kernel = variant.kernel
    is_split = len(list(walk(kernel.program.items))) > _MOST_INLINE_ITEMS
    module = Module(kernel.target.vector_bytes, is_split)
    code = Code(module, "kernel", [INT64, *[POINTER] * (1 + pointers)])
    steps, scratch, *given = code.parameters
    places = {a: code.at(given[number], offset) for a, (number, offset) in variant.places.items()}
    starts = {key: code.address_of(name) for key, name in names.items()} | places
    end = kernel.scratch_bytes
    for array, size in variant.late_bytes.items():
        starts[array], end = code.at(scratch, end), end + whole(size, LINE)
    emit_loops(code, Team(), kernel, Given(starts, scratch, steps))
    for array, size in variant.late_bytes.items():
        _copy(starts[array], places[array], size)
    return f"{module}\nstatic APART void kernel{code.definition()}"


def _copy(source: Value, target: Value, size: int) -> None:
    code = source.code
    with code.loop(0, size) as n:
        code.store(code.at(target, n), code.load(code.at(source, n), _BYTE))
