"""Generated code on other machines' vectors and cores, with a guard page at each buffer's edge."""

import ctypes
import mmap
import threading

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.native import division, runtime
from nerv_jax.native.costs import Machine
from tests.compiler.generated_steps import Case, assert_agrees

PAGE = mmap.PAGESIZE
CELL = [("gates", 1, 2), ("joined", 1, 3), ("heads", 1, 1), ("norm", 1, 4), ("where", 1, 2)]


def guarded(array, at_end):
    """A copy whose first or last byte touches a page that may be neither read nor written."""
    inner = -(-array.nbytes // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), np.uint8)
    for offset in (0, PAGE + inner):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), PAGE, 0)
    start = PAGE + (inner - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def call_as_xla_does(name, arguments, results, helpers_come):
    """Helpers run in threads at once or, as in a busy pool, only when the call is over."""
    helpers = []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64))
    def schedule(request):
        task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(request[3])
        helpers.append(threading.Thread(target=task, args=[request[4]]))
        if helpers_come:
            helpers[-1].start()

    alive = []

    def words(values):
        alive.append(np.array(values, np.int64))
        return alive[-1].ctypes.data

    def table(arrays):
        return words([words([0, 0, 0, array.ctypes.data]) for array in arrays])

    api = words([0] * 17 + [ctypes.cast(schedule, ctypes.c_void_p).value])
    frame = words([0, 0, api, *[0] * 6, table(arguments), *[0] * 4, table(results)])
    assert runtime.handler(name)(frame) is None
    for helper in helpers:
        if not helpers_come:
            helper.start()
        helper.join()


@pytest.fixture
def guards(monkeypatch):
    """Runs each native loop twice on guarded buffers that start as NaN; counts the loops."""
    calls = []

    def ffi_call(name, kinds):
        def run(*arrays):
            outcomes = []
            for at_end in (False, True):
                given = [guarded(np.asarray(array), at_end) for array in arrays]
                junk = (
                    np.full(k.size * k.dtype.itemsize, 255, np.uint8).view(k.dtype) for k in kinds
                )
                results = [
                    guarded(x.reshape(k.shape), at_end) for x, k in zip(junk, kinds, strict=True)
                ]
                call_as_xla_does(name, given, results, helpers_come=at_end)
                outcomes.append([result.tobytes() for result in results[:-1]])
                assert [x.tobytes() for x in given] == [np.asarray(x).tobytes() for x in arrays]
            assert outcomes[0] == outcomes[1], "the result depends on which thread did the work"
            calls.append(name)
            return list(map(np.array, results))

        return lambda *arrays: jax.pure_callback(run, kinds, *arrays)

    monkeypatch.setattr(jax.ffi, "ffi_call", ffi_call)
    jax.clear_caches()
    return calls


@pytest.mark.parametrize(
    ("machine", "sharing", "width", "batch", "steps"),
    [
        (Machine(8, 16, 1), "rows", 7, 1, 2),
        (Machine(8, 16, 3), "rows", 17, 13, 5),
        (Machine(16, 32, 2), "columns", 33, 7, 5),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (Machine(8, 16, 2), "rows", 1, 67, 3),
                (Machine(8, 16, 3), "columns", 48, 1, 19),
                (Machine(8, 16, 2), "blocks", 15, 2, 11),
                (Machine(8, 16, 5), "columns", 8, 259, 2),
                (Machine(16, 32, 2), "rows", 63, 25, 3),
                (Machine(16, 32, 4), "columns", 129, 6, 4),
                (Machine(4, 32, 2), "rows", 20, 5, 9),
            ]
        ),
    ],
)
def test_it_is_right_and_stays_inside_its_buffers(
    guards, monkeypatch, machine, sharing, width, batch, steps
):
    monkeypatch.setattr(runtime, "this_machine", lambda: machine)
    ways = {
        "rows": (machine.cores, 1, False),
        "columns": (1, machine.cores, True),
        "blocks": (1, machine.cores, False),
    }
    monkeypatch.setattr(division, "_threads", lambda *_: ways[sharing])
    # Small limits bring the ways of large kernels down to sizes that a test can afford.
    limits = {
        "_PRIVATE_BLOCK_ROWS": 12,
        "_SHARED_BLOCK_ROWS": 16,
        "_PANEL_BYTES": 1000,
        "_PIECE_BYTES": 0,
        "_PIECE_PANELS": 1,
        "_WIDE_PANEL_BYTES": 3000,
        "_TILES_A_COPY": 1,
        "CACHED_BYTES": 10_000,
    }
    for name, limit in limits.items():
        monkeypatch.setattr(division, name, limit)
    assert_agrees(Case(CELL, steps, batch, width, reverse=bool(steps % 2), flags=0), "native")
    assert len(set(guards)) == 3  # values alone, forward and backward


def test_lengths_and_directions_share_their_code(guards):
    # With 32 rows a block has at most three steps, so these give short, uneven and full blocks.
    for steps, reverse in [(4, False), (5, True), (9, False)]:
        assert_agrees(Case(CELL[:1], steps, 32, 3, reverse=reverse, flags=0), "native")
    assert len(set(guards)) == 3


def test_steps_that_differ_only_in_a_number_do_not_share_code():
    def check(decay):
        def step(state, x):
            return (jax.numpy.tanh(decay * state + x),) * 2

        start, xs = np.zeros((2, 3), np.float32), np.ones((4, 2, 3), np.float32)
        found = nj.scan(step, start, xs, tuning=nj.Tuning(loop="native"))[1]
        np.testing.assert_allclose(found, jax.lax.scan(step, start, xs)[1], rtol=1e-5)

    check(0.5)
    check(0.25)
