"""The threads that help kernels outside XLA. All callers in a process share them.

A helper that has finished looks out for more work for a moment, and then sleeps on a pipe.
"""

import contextlib
import ctypes
import functools
import math
import os
import threading
import time
from pathlib import Path

from nerv_jax.native import calls, machine, target
from nerv_jax.native.emit import system
from nerv_jax.native.emit.code import Code, Module
from nerv_jax.native.emit.writer import POINTER, Value
from nerv_jax.native.terms import INT32, INT64

MOST_THREADS = 64
# The pool is a count, and then a slot for each helper, in words.
_SLOT_WORDS, _STATE, _TASK, _DATA, _READER, _WRITER = 16, 0, 1, 2, 3, 4
_ASLEEP, _LOOKING, _TAKEN, _READY = range(4)
_LOOKS = 400  # with a turn for other threads between them: about 0.1 ms
WAKING_CYCLES = 60_000  # of a call that gains from helpers
_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
_GROUPS = Path("/sys/fs/cgroup")


def usable_cores(cores: int) -> int:
    """No more than a container's quota pays for, since waiting threads use it up too."""
    for names in _QUOTAS:
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_GROUPS / n).read_text() for n in names).split())
            return max(1, min(cores, quota // period)) if quota > 0 else cores
    return cores


class Pace:
    """Runs calls with helpers for as long as that is faster. It is not beside busy neighbours,
    where the caller waits for a helper that has lost its core. The results are the same."""

    _MOST_CREDIT, _SHORTEST_REST, _LONGEST_REST = 0.02, 0.05, 3.0  # seconds
    _CALLS_BETWEEN_TIMINGS = 256

    def __init__(self, helpers: int, least_steps: float) -> None:
        self._helpers, self._least_steps = helpers, least_steps
        self._alone: dict[int, tuple[int, float]] = {}  # by size: the calls, and seconds a step
        self._credit, self._rest, self._rests_until = 0.0, self._SHORTEST_REST, 0.0

    def run(self, call: calls.Call, steps: int) -> None:
        if steps < self._least_steps:
            call.run(steps)
            return
        size, started = steps.bit_length(), time.perf_counter()
        count, alone = self._alone.get(size, (0, math.inf))
        if count % self._CALLS_BETWEEN_TIMINGS < 2 or started < self._rests_until:
            call.run(steps)
            took = (time.perf_counter() - started) / steps
            self._alone[size] = count + 1, min(took, 1.05 * alone)
            return
        self._alone[size], pool = (count + 1, alone), _pool().with_helpers(self._helpers)
        call.run(steps, *pool)
        ended = time.perf_counter()
        self._credit += alone * steps - (ended - started)
        if self._credit > self._MOST_CREDIT:
            self._credit, self._rest = self._MOST_CREDIT, self._SHORTEST_REST
        elif self._credit < -self._MOST_CREDIT / 10:
            self._rests_until = ended + self._rest - 10 * self._credit
            self._credit, self._rest = 0, min(2 * self._rest, self._LONGEST_REST)


class _Pool:
    def __init__(self) -> None:
        self._library, self._lock = ctypes.CDLL(None), threading.Lock()
        self._library.calloc.restype = ctypes.c_void_p
        # Never freed, since the helpers outlive the interpreter.
        self._address = self._library.calloc((1 + MOST_THREADS) * _SLOT_WORDS, 8)
        self._words = (ctypes.c_int64 * ((1 + MOST_THREADS) * _SLOT_WORDS)).from_address(
            self._address
        )
        self._start, self._helper = _functions()
        self._tried = 0

    def with_helpers(self, count: int) -> tuple[int, int]:
        """A call's `start` and `pool`. Where the system gives no more threads, fewer do."""
        if self._tried < count:
            with self._lock, contextlib.suppress(OSError):
                self._tried = count
                while self._words[0] < min(count, MOST_THREADS):
                    self._add_helper()
        return self._start, self._address

    def _add_helper(self) -> None:
        first = (1 + self._words[0]) * _SLOT_WORDS
        self._words[first + _READER], self._words[first + _WRITER] = os.pipe()
        self._words[first + _STATE] = _LOOKING
        given = (ctypes.c_void_p(address) for address in (self._helper, self._address + 8 * first))
        if error := self._library.pthread_create(ctypes.byref(ctypes.c_void_p()), None, *given):
            raise OSError(error, os.strerror(error))
        self._words[0] += 1


_pool = functools.cache(_Pool)
if hasattr(os, "register_at_fork"):  # a child has none of the threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


@functools.cache
def _functions() -> tuple[int, int]:
    host = target.host()
    assert host
    start, helper = (machine.load(str(c.module), c.name, host) for c in (_start(), _helper()))
    return start.address, helper.address


def _word(slot: Value, number: int) -> Value:
    return slot.code.at(slot, 8 * number)


def _changes(slot: Value, old: int, new: int) -> Value:
    code = slot.code
    assert isinstance(code, Code)
    return code.atomic_exchange(_word(slot, _STATE), code.value(old), code.value(new), "acq_rel")


def _pass_byte(function: str, slot: Value, end: int) -> Value:
    code = slot.code
    file = code.cast(code.load(_word(slot, end), INT64), INT32)
    return code.call(function, (INT64, 1), file, code.room(1), code.value(1))


def _start() -> Code:
    """Gives the task to the first helper that is free, if one is."""
    code = Code(Module(), "nerv_start", [POINTER] * 3, (INT32, 1), is_exported=True)
    pool, task, data = code.parameters
    with code.loop(0, code.atomic_load(pool, "acquire")) as number:
        slot = code.at(pool, (number + 1) * (8 * _SLOT_WORDS))
        for state in (_LOOKING, _ASLEEP):
            with code.when(_changes(slot, state, _TAKEN)):
                code.store(_word(slot, _TASK), task)
                code.store(_word(slot, _DATA), data)
                _changes(slot, _TAKEN, _READY)
                if state == _ASLEEP:
                    _pass_byte("write", slot, _WRITER)
                code.leave(code.constant(1, INT32))
    code.leave(code.constant(0, INT32))
    return code


def _helper() -> Code:
    code = Code(Module(), "nerv_helper", [POINTER], (POINTER, 1), is_exported=True)
    (slot,), looks = code.parameters, code.slot(code.value(0))
    with code.repeat():
        state = code.atomic_load(_word(slot, _STATE), "acquire")
        with code.when(code.compare(state, "eq", _READY)):
            task, data = (code.load(_word(slot, word), POINTER) for word in (_TASK, _DATA))
            code.call(task, None, data)
            _changes(slot, _READY, _LOOKING)
            looks.set(code.value(0))
        system.give_way(code)
        looks.set(looks.get() + 1)
        with code.when(looks.get() > _LOOKS), code.when(_changes(slot, _LOOKING, _ASLEEP)):
            with code.repeat() as go_on_if:  # a signal may end a read early
                go_on_if(_pass_byte("read", slot, _READER) < 0)
                system.give_way(code)
            looks.set(code.value(0))
    return code
