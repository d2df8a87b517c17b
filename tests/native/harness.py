"""Runs each native loop of a test outside XLA, and compares it with the interpreter."""

import contextlib
import ctypes
import dataclasses
import mmap
import threading
from unittest import mock

import jax
import numpy as np
from jax import lax

from nerv_jax.compiler import plan
from nerv_jax.compiler.translation import results_of
from nerv_jax.native import calls, machine, printing, target
from nerv_jax.native.interpreter import interpret
from nerv_jax.native.kernel import Kernel
from nerv_jax.native.passes import costs, passes, sharing, tiles

PAGE = mmap.PAGESIZE
# Small limits bring the ways of large kernels down to sizes that a test can afford.
SMALL_LIMITS = {
    sharing: {"_PRIVATE_BLOCK_ROWS": 12, "_SHARED_BLOCK_ROWS": 16, "_MEETING_CYCLES": 2},
    tiles: {"_PANEL_BYTES": 1000, "_WIDE_PANEL_BYTES": 3000, "_TILES_A_COPY": 1}
    | {"_PIECE_BYTES": 0, "_PIECE_PANELS": 1},
    costs: {"CACHED_BYTES": 10_000},
}
WAYS = {"rows": (True, False), "columns": (False, True), "blocks": (False, False)}


@contextlib.contextmanager
def on_machine(way, threads, base=None, **changes):
    """Kernels are made as for so many threads, which share what `way` says."""
    own = dataclasses.replace(base or target.host(), threads=threads, **changes)

    def choose(kernel, _):
        has_teams, shares_steps = WAYS[way]
        if has_teams:
            return min(threads, kernel.program.rows), 1, False
        return 1, threads, shares_steps and sharing.can_share_steps(kernel)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(target, "host", lambda: own))
        stack.enter_context(mock.patch.object(sharing, "_threads", choose))
        for module, limits in SMALL_LIMITS.items():
            stack.enter_context(mock.patch.multiple(module, **limits))
        yield


@contextlib.contextmanager
def running_with(run, each_pass=False):
    """`run(kernel, arguments, steps, reverse)` takes XLA's place, and must agree with the
    interpreter. Gives the list of kernels that have run."""
    stages, kernels = {}, []

    def planned(program, *rest):
        own = [Kernel(program, *rest)]
        for each in passes():
            own.append(each(own[-1]))
        stages[own[-1]] = own
        return own[-1]

    def call(self, reverse, _matters, step, arrays):
        kernel, steps = self.kernel, self.placement.steps
        given = self.arguments(arrays)
        program = kernel.program
        kinds = [
            jax.ShapeDtypeStruct(Kernel(program, kernel.target).shape_of(a, steps), a.dtype)
            for a in program.results
        ]

        def checked(*words):
            pairs = zip(words, program.arguments, strict=True)
            arguments = [_from_words(np.asarray(x), array.dtype) for x, array in pairs]
            first, *later = stages[kernel] if each_pass else stages[kernel][:1]
            expected = interpret(first.program, arguments, steps, reverse)
            for each, before, stage in zip(passes(), stages[kernel], later, strict=False):
                if stage.program is before.program:
                    continue
                found = interpret(stage.program, arguments, steps, reverse)
                _assert_same(found, expected, f"{each.__name__}\n{printing.text(stage.program)}")
            results = [
                x.sum(0) if kernel.is_for_each_team(array) else x
                for x, array in zip(
                    run(kernel, arguments, steps, reverse), program.results, strict=True
                )
            ]
            _assert_same(results, expected, f"{kernel.division}\n{printing.text(program)}")
            kernels.append(kernel)
            return [
                x[..., None].view(np.uint32) if x.itemsize == 8 else x
                for x in map(np.array, results)
            ]

        # A callback's thread would narrow 64-bit values, so they cross as pairs of words.
        found = jax.pure_callback(checked, jax.eval_shape(_as_words, kinds), *_as_words(given))
        pairs = zip(found, kinds, strict=True)
        return results_of(
            step,
            [x if x.dtype == k.dtype else lax.bitcast_convert_type(x, k.dtype) for x, k in pairs],
        )

    jax.clear_caches()
    with mock.patch.object(plan, "planned", planned), mock.patch.object(plan.Plan, "_call", call):
        yield kernels
    jax.clear_caches()


def _as_words(arrays):
    arrays = map(jax.numpy.asarray, arrays)
    return [lax.bitcast_convert_type(x, np.uint32) if x.dtype.itemsize == 8 else x for x in arrays]


def _from_words(x, dtype):
    return np.ascontiguousarray(x).view(dtype)[..., 0] if dtype.itemsize == 8 else x


def _assert_same(found, expected, where):
    text = where if len(where) < 20_000 else where[:100]
    for got, wanted in zip(found, expected, strict=True):
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted, err_msg=text)
            continue
        tolerance = {8: 1e-11, 4: 3e-5, 2: 5e-2}[wanted.itemsize]
        tolerance = 5e-2 if "bfloat16" in where else tolerance  # one rounding can go the other way
        got, wanted = got.astype(float), wanted.astype(float)
        limit = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=limit, err_msg=text)


def buffers(kernel, arguments, steps):
    """The scratch, the packed weights, the arguments and the results; all but those hold NaN."""

    def junk(shape, dtype):
        return (
            np.full(int(np.prod(shape)) * dtype.itemsize, 255, np.uint8).view(dtype).reshape(shape)
        )

    rooms = (junk(size, np.dtype("u1")) for size in (kernel.scratch_bytes, kernel.packed_bytes))
    results = (junk(kernel.shape_of(a, steps), a.dtype) for a in kernel.program.results)
    return [*rooms, *arguments, *results]


def between_guards(kernel, arguments, steps, reverse):
    """Twice, with each buffer's first and then its last byte against a forbidden page. Helpers
    come at once or, as from a busy pool, only when the call is over."""
    outcomes, flags = [], calls.PACK | calls.REVERSE * reverse
    for at_end in (False, True):
        arrays, helpers = [_guarded(x, at_end) for x in buffers(kernel, arguments, steps)], []

        @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
        def start(_, task, data, helpers=helpers, at_once=at_end):
            function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(task)
            helpers.append(threading.Thread(target=function, args=[data]))
            if at_once:
                helpers[-1].start()
            return 1

        address = ctypes.cast(start, ctypes.c_void_p).value
        calls.Call(machine.loaded(kernel).address, arrays, flags).run(steps, address)
        for helper in helpers:
            if not at_end:
                helper.start()
            helper.join()
        given, results = arrays[2 : 2 + len(arguments)], arrays[2 + len(arguments) :]
        assert [x.tobytes() for x in given] == [x.tobytes() for x in arguments]
        outcomes.append([result.tobytes() for result in results])
    assert outcomes[0] == outcomes[1], "the result depends on which thread did the work"
    return list(map(np.array, results))


def _guarded(array, at_end):
    inner = -(-array.nbytes // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), np.uint8)
    for offset in (0, PAGE + inner):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), PAGE, 0)
    start = PAGE + (inner - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
