"""From a program to a kernel. No pass changes what the interpreter makes of the program."""

from collections.abc import Callable

from nerv_jax.native.kernel import Kernel
from nerv_jax.native.passes.bounds import check_bounds
from nerv_jax.native.passes.fusion import fuse
from nerv_jax.native.passes.memory import allocate, lay_out
from nerv_jax.native.passes.products import match_products
from nerv_jax.native.passes.rows import find_rows
from nerv_jax.native.passes.sharing import share_among_threads
from nerv_jax.native.passes.simplify import add_directly, drop_unused, update_in_place
from nerv_jax.native.passes.stages import split_loop
from nerv_jax.native.passes.tiles import tile_products
from nerv_jax.native.program import Program
from nerv_jax.native.target import Target


def passes() -> list[Callable[[Kernel], Kernel]]:
    return [
        drop_unused,
        add_directly,
        match_products,
        split_loop,
        update_in_place,
        find_rows,
        fuse,
        drop_unused,
        share_among_threads,
        lay_out,
        tile_products,
        allocate,
        check_bounds,
    ]


def planned(program: Program, target: Target, keeps_weights: bool = False) -> Kernel:
    kernel = Kernel(program, target, keeps_weights)
    for each in passes():
        kernel = each(kernel)
    return kernel
