"""Runs kernels on the threads of another library's OpenMP.

Those threads spin for some milliseconds after each of its operations. So they start at once, where
threads of our own would have to wake up and then fight them for the cores.
"""

import array
import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nerv_jax.native import calls, machine, target
from nerv_jax.native.emit import system
from nerv_jax.native.emit.code import Code, Module
from nerv_jax.native.emit.writer import POINTER, Value
from nerv_jax.native.terms import INT32, INT64

# The words that a team shares. They end with the kernel's call, and are its `pool`.
_THREADS, _ENTRY, _TICKETS, _IS_POSTED, _TASK, _DATA, _CALL = range(7)
_SOFTLY = 1


class Runtime:
    """The OpenMP and the MKL that a shared `library` has loaded. It need have neither.

    Args:
        team: how many threads the library uses. OpenMP may not know yet, in a new thread.
    """

    def __init__(self, library: str, team: Callable[[], int]) -> None:
        self._library, self._team = ctypes.CDLL(library), team
        self._parallel = getattr(self._library, "GOMP_parallel", None)  # LLVM's and Intel's too

    def run(self, entry: int, threads: int, steps: int, flags: int, arrays: Sequence[int]) -> None:
        """A kernel for so many `threads`, on as many of them as the library uses.

        `arrays` are the addresses of the scratch, the packed weights and the others.
        """
        words = array.array("Q", [threads, entry, 0, 0, 0, 0, steps, flags, 0, 0, *arrays])
        shared = ctypes.c_void_p(words.buffer_info()[0])
        if threads > 1 and self._parallel:
            self._parallel(_member(), shared, self._team(), 0)  # a smaller would end threads
        else:
            _member()(shared)

    def dismiss(self) -> None:
        """Let idle threads go, for other threads' sake. They start again when they are needed."""
        self._call("omp_pause_resource_all", _SOFTLY)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """The library wakes no thread for this one."""
        threads, for_products = self._team(), self._call("MKL_Set_Num_Threads_Local", 1)
        self._call("omp_set_num_threads", 1)
        try:
            yield
        finally:
            self._call("omp_set_num_threads", threads)
            self._call("MKL_Set_Num_Threads_Local", for_products)

    def _call(self, name: str, *arguments: int) -> int:
        function = getattr(self._library, name, None)
        return int(function(*arguments)) if function else 0


@functools.cache
def _member() -> Any:
    """What each thread of a team runs. Of the kernel's tickets the first is for its entry, and
    each other for one task. A thread takes tickets until none is left, so any team will do."""
    host, code = target.host(), Code(Module(), "nerv_member", [POINTER], is_exported=True)
    assert host
    (shared,) = code.parameters

    def word(number: int, dtype: Any = POINTER) -> Value:
        return code.load(code.at(shared, 8 * number), dtype)

    with code.repeat() as go_on_if:
        ticket = code.atomic_add(code.at(shared, 8 * _TICKETS), 1, "monotonic")
        go_on_if(ticket < word(_THREADS, INT64))
        with code.when(code.compare(ticket, "eq", 0)):
            call = code.at(shared, 8 * _CALL)
            code.store(code.at(call, 8 * calls.START), _poster(code.module).address)
            code.store(code.at(call, 8 * calls.POOL), shared)
            code.call(word(_ENTRY), None, call)
        with code.when(ticket > 0):
            with code.repeat() as wait_if:
                wait_if(code.atomic_load(code.at(shared, 8 * _IS_POSTED), "acquire") < 1)
                system.give_way(code)
            code.call(word(_TASK), None, word(_DATA))
    address = machine.load(str(code.module), code.name, host).address
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


def _poster(module: Module) -> Code:
    """The kernel's `start`. All its tasks are the same."""
    code = Code(module, "post", [POINTER] * 3, (INT32, 1))
    shared, task, data = code.parameters
    is_posted = code.at(shared, 8 * _IS_POSTED)
    with code.when(code.atomic_load(is_posted, "monotonic") < 1):
        code.store(code.at(shared, 8 * _TASK), task)
        code.store(code.at(shared, 8 * _DATA), data)
        code.atomic_add(is_posted, 1, "release")
    code.leave(code.constant(1, INT32))
    return code
