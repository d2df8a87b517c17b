"""Generated code on other machines' vectors and cores, with a guard page at each buffer's edge."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import nerv_jax as nj
from nerv_jax.native import machine
from nerv_jax.native.kernel import Kernel
from nerv_jax.native.passes.bounds import check_bounds
from nerv_jax.native.program import Program
from nerv_jax.native.target import AARCH64
from nerv_jax.native.tensors import Builder, contents
from nerv_jax.native.terms import FLOAT32, Array, Home
from tests.compiler.generated_steps import Case, assert_agrees
from tests.native.harness import between_guards, on_machine, running_with
from tests.support import assert_close, normal

CELL = [("gates", 1, 2), ("joined", 1, 3), ("heads", 1, 1), ("norm", 1, 4), ("where", 1, 2)]
WIDER = [("memory", 1, 2), ("matrix state", 1, 3), ("convolution", 1, 2), ("filling lookup", 1, 3)]
NARROW_VECTORS = {"has_bfloat16_products": False, "vector_bytes": 32, "registers": 16}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("way", "threads", "vector_bytes", "case"),
    [
        ("rows", 3, 32, Case(CELL, 5, 13, 17)),
        ("columns", 2, 64, Case(CELL, 5, 7, 33)),
        slow("rows", 1, 32, Case(CELL, 2, 1, 7)),
        slow("rows", 2, 32, Case(CELL, 3, 67, 1)),
        slow("columns", 3, 32, Case(CELL, 19, 1, 48)),
        slow("blocks", 2, 32, Case(CELL, 11, 2, 15)),
        slow("columns", 5, 32, Case(CELL, 2, 259, 8)),
        slow("rows", 2, 64, Case(CELL, 3, 25, 63)),
        slow("columns", 4, 64, Case(CELL, 4, 6, 129)),
        slow("rows", 2, 16, Case(CELL, 9, 5, 20, dtype="float64")),
        slow("rows", 2, 32, Case(WIDER, 5, 5, 18)),
        slow("columns", 3, 64, Case(WIDER, 4, 7, 36)),
    ],
)
def test_it_is_right_and_stays_inside_its_buffers(way, threads, vector_bytes, case):
    vectors = NARROW_VECTORS | {"vector_bytes": vector_bytes}
    with on_machine(way, threads, **vectors), running_with(between_guards, True) as kernels:
        assert_agrees(case._replace(reverse=bool(case.steps % 2), flags=0), "native")
    assert len(set(kernels)) == 3  # values alone, forward and backward
    assert {kernel.division.threads for kernel in kernels} == {threads}


@pytest.mark.parametrize(("way", "batch"), [("rows", 5), slow("columns", 3)])
def test_products_in_bfloat16_with_this_processors_instructions(way, batch):
    case = Case([("gates", 1, 2), ("transposed", 1, 3)], 19, batch, 258, precision="bfloat16")
    with on_machine(way, 2), running_with(between_guards) as kernels:
        assert_agrees(case, "native")
    tiles = [tiling.tile for kernel in kernels for tiling in kernel.tilings.values()]
    kinds = {tile.copies for tile in tiles if tile.packs == 2}
    assert kinds == ({False, True} if kernels[0].target.has_bfloat16_products else set())


@pytest.mark.parametrize(
    ("way", "steps", "is_packed"), [("columns", 5, False), slow("rows", 19, True)]
)
def test_a_large_weight_is_packed_only_for_enough_uses(way, steps, is_packed):
    with on_machine(way, 2), running_with(between_guards) as kernels:
        assert_agrees(Case([("gates", 1, 1), ("product", 2, 1)], steps, 7, 259), "native")
    assert {tiling.packing is not None for tiling in kernels[0].tilings.values()} == {is_packed}


@pytest.mark.parametrize("dtype", ["int32", "uint32", slow("int8"), slow("int64"), slow("uint64")])
def test_no_index_leads_outside_an_array(dtype):
    limits = np.iinfo(dtype)
    wild = [
        limits.min,
        limits.max,
        limits.max // 4 + 1,
        0,
        1,
        4,
        5,
        6,
        *[-1, -6] * (limits.min < 0),
    ]
    ids = np.stack([np.roll(np.array(wild, dtype), n) for n in range(3)], 1)

    def run(scan, table):
        def step(state, at):
            moved = at + (state[0, 0] > 1e9).astype(dtype)  # or the lookups would leave the loop
            reads = [table.at[moved].get(mode=mode) for mode in ("clip", "fill")]
            reads = jnp.nan_to_num(sum(reads), nan=7) + lax.dynamic_slice_in_dim(table, moved[0], 3)
            state = state.at[moved].add(jnp.tanh(reads), mode="drop")
            state = state.at[moved[1]].set(reads[0], mode="clip")
            state = lax.dynamic_update_slice_in_dim(state / 2, reads[:2], moved[2], 0)
            return state, reads

        return scan(step, table, ids)

    def both(scan):
        def total(table):
            return sum(jnp.sin(x).sum() for x in run(scan, table))

        return jax.jit(lambda table: (run(scan, table), jax.grad(total)(table)))(normal(0, 5, 19))

    with jax.enable_x64(limits.bits == 64), running_with(between_guards) as kernels:
        found = both(lambda *given: nj.scan(*given, tuning=nj.Tuning(loop="native")))
        assert_close(found, both(lax.scan))
    assert len(set(kernels)) == 3


def test_a_program_that_would_leave_an_array_is_not_compiled():
    given, result = Array(FLOAT32, (4,), Home.CONSTANT), Array(FLOAT32, (4,), Home.OUTPUT)
    builder = Builder()
    builder.assign(result, builder.view(contents(given), (4,), lambda i: (i[0] + 1,)))
    with pytest.raises(IndexError, match=r"4 values by 1\.\.4"):
        check_bounds(Kernel(Program([given], [result], 2, [], [builder.items], []), AARCH64))


def test_lengths_and_directions_share_their_code():
    # With 32 rows a block has at most three steps, so these give short, uneven and full blocks.
    with running_with(between_guards) as kernels:
        for steps, reverse in [(4, False), (5, True), (9, False)]:
            assert_agrees(Case(CELL[:1], steps, 32, 3, reverse=reverse, flags=0), "native")
    assert len(set(map(machine.loaded, kernels))) == 3


def test_steps_that_differ_only_in_a_number_do_not_share_code():
    def check(decay):
        def step(state, x):
            return (jnp.tanh(decay * state + x),) * 2

        start, xs = np.zeros((2, 3), np.float32), np.ones((4, 2, 3), np.float32)
        found = nj.scan(step, start, xs, tuning=nj.Tuning(loop="native"))[1]
        np.testing.assert_allclose(found, lax.scan(step, start, xs)[1], rtol=1e-5)

    check(0.5)
    check(0.25)
