"""Emits a kernel's entry, and the way in which threads share its phases.

Every thread walks through all phases, claims the parts that nobody has, and waits only for parts
that a running thread has claimed. So the calling thread alone can finish the kernel, and a helper
that its pool starts late, or never, blocks nothing. Which thread does a part changes no result.
"""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from nerv_jax.native import calls
from nerv_jax.native.emit import system
from nerv_jax.native.emit.code import Code, Module
from nerv_jax.native.emit.writer import POINTER, Count, Value
from nerv_jax.native.target import Target
from nerv_jax.native.terms import INT32, INT64

# The record that threads share, in slots so far apart that no two share a cache line. It ends with
# a copy of the call, and outlives the call until the last helper has looked at it.
_SLOT = 128
_USERS, _ARRIVED, _DONE, _CLAIMS = 0, 8, _SLOT, 2 * _SLOT
_SPINS = 2048  # before a waiting thread offers its core to others


class Team:
    """A thread that is alone."""

    thread: Count = 0

    @contextlib.contextmanager
    def phase(self, pieces: int = 1) -> Iterator[Count]:
        assert pieces == 1
        yield 0


class SharingTeam(Team):
    """One thread's view of the call, and of the record that it shares with the others."""

    def __init__(
        self, code: Code, target: Target, record: Value, thread: Count, threads: int
    ) -> None:
        self.thread, self._threads = thread, threads
        self._code, self._target, self._record = code, target, record
        self._call = code.at(record, _call_offset(threads))
        self._passed = code.slot(code.constant(0, INT64))

    def word(self, number: int, dtype: np.dtype = INT64) -> Value:
        """A field of the call."""
        return self._code.load(self._code.at(self._call, 8 * number), dtype)

    @contextlib.contextmanager
    def phase(self, pieces: int = 1) -> Iterator[Count]:
        """A body for each of `pieces` parts a thread. All are done before what follows.

        With more pieces, a thread that is ahead can take over more of a slow one's work.
        """
        code = self._code
        if self._threads == 1:
            with code.loop(0, pieces) as piece:
                yield piece
            return
        passed, done = self._passed.get(), code.at(self._record, _DONE)
        with code.loop(0, self._threads * pieces) as turn:
            # Its own parts first, whose data it has cached.
            owner, piece = (self.thread + turn // pieces) % self._threads, turn % pieces
            claim, ticket = code.at(self._record, owner * _SLOT + _CLAIMS), passed + piece
            with (
                code.when(code.compare(code.atomic_load(claim, "monotonic"), "eq", ticket)),
                code.when(code.atomic_exchange(claim, ticket, ticket + 1, "monotonic")),
            ):
                yield owner * pieces + piece
                code.atomic_add(done, 1, "release")
        waiting = _waiting(code.module, self._target)
        code.call(waiting, None, done, (passed + pieces) * self._threads)
        self._passed.set(passed + pieces)


def emit_entry(
    entry: Code, target: Target, threads: int, words: int, work: Callable[[Code, SharingTeam], None]
) -> None:
    """The rest of `entry`, which has `threads` threads do `work` on a call of so many `words`."""
    module, (call,) = entry.module, entry.parameters
    body = Code(module, "thread", [POINTER, INT64])
    record, number = body.parameters
    with system.without_denormals(body, target):
        work(body, SharingTeam(body, target, record, number if threads > 1 else 0, threads))
    if threads == 1:
        entry.call(body, None, call, entry.value(0))
        return
    with body.when(body.compare(body.atomic_add(body.at(record, _USERS), -1, "acq_rel"), "eq", 1)):
        body.call("free", None, record)

    helper = Code(module, "helper", [POINTER])
    (record,) = helper.parameters
    helper.call(body, None, record, helper.atomic_add(helper.at(record, _ARRIVED), 1, "monotonic"))

    offset = _call_offset(threads)
    record = entry.call("calloc", (POINTER, 1), entry.value(1), entry.value(offset + 8 * words))
    with entry.loop(0, 8 * words, 8) as place:
        entry.store(entry.at(record, place + offset), entry.load(entry.at(call, place), INT64))
    entry.store(entry.at(record, _USERS), entry.value(threads))
    entry.store(entry.at(record, _ARRIVED), entry.value(1))
    start, pool = (entry.load(entry.at(call, 8 * n), POINTER) for n in (calls.START, calls.POOL))
    with entry.loop(1, threads):
        came = entry.slot(entry.constant(0, INT32))
        with entry.when(entry.compare(start, "ne", 0)):
            came.set(entry.call(start, (INT32, 1), pool, helper.address, record))
        with entry.when(entry.compare(came.get(), "eq", 0)):
            entry.atomic_add(entry.at(record, _USERS), -1, "monotonic")
    entry.call(body, None, record, entry.value(0))


def _waiting(module: Module, target: Target) -> Code:
    """The function `(counter, goal)`, which returns once the counter has reached the goal."""
    if "wait_for" in module.functions:
        return module.functions["wait_for"]
    code = Code(module, "wait_for", [POINTER, INT64])
    counter, goal = code.parameters
    with code.loop(0, 1 << 62) as spins:
        with code.when(code.atomic_load(counter, "acquire") >= goal):
            code.leave()
        system.pause(code, target)
        with code.when(code.compare(spins, "gt", _SPINS)):
            system.give_way(code)
    return code


def _call_offset(threads: int) -> int:
    """A single thread needs no record but the call itself."""
    return _CLAIMS + threads * _SLOT if threads > 1 else 0
