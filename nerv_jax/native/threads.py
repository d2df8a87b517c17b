"""Emits the FFI handler, and the way in which threads share a kernel's phases.

Every thread walks through all phases, claims the parts that nobody has, and waits only for parts
that a running thread has claimed. So the calling thread alone can finish the kernel, and a helper
that XLA's pool starts late, or never, blocks nothing. Which thread does a part changes no result.
"""

import contextlib
import mmap
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from nerv_jax.native.code import INT, LONG, POINTER, VOID, Code, Index, long

HANDLER = "handler"

# Byte offsets in the structures of XLA's c_api.h, which only grow at their ends.
_FRAME_EXTENSION, _FRAME_API, _FRAME_CONTEXT, _FRAME_ARGUMENTS, _FRAME_RESULTS = 8, 16, 24, 72, 112
_EXTENSION_TYPE, _EXTENSION_METADATA, _BUFFER_DATA = 8, 24, 24
_API_DESTROY_ERROR, _API_SCHEDULE = 64, 136
_API_VERSION = (0, 3)

# The record that threads share, in slots so far apart that no two share a cache line. It outlives
# the call until the last helper has looked at it.
_SLOT = 128
_USERS, _ARRIVED, _DONE, _CLAIMS = 0, 8, _SLOT, 2 * _SLOT
_SPINS = 2048  # before a waiting thread offers its core to others
_LARGE_BYTES, _HUGE_PAGE, _MADV_HUGEPAGE = 1 << 16, 1 << 21, 14
_FLUSH_DENORMALS = 0x8040
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


class Team:
    """One thread's view of the shared record."""

    def __init__(self, code: Code, record: Any, thread: Index, threads: int) -> None:
        self._code, self._record, self.thread, self._threads = code, record, thread, threads
        self._passed = code.slot(LONG(0))

    def pointer(self, number: int) -> Any:
        """The data of an argument or, counting on, of a result."""
        return self._code.load(self._record, _pointers(self._threads) + 8 * number, POINTER, 8)

    @contextlib.contextmanager
    def phase(self, pieces: int = 1) -> Iterator[Index]:
        """A body for each of `pieces` parts a thread. All are done before what follows.

        With more pieces, a thread that is ahead can take over more of a slow one's work.
        """
        code, builder = self._code, self._code.builder
        if self._threads == 1:
            with code.loop(0, pieces) as piece:
                yield piece
            return
        passed = code.variable(builder.load(self._passed))
        done = code.at(self._record, _DONE)
        with code.loop(0, self._threads * pieces) as turn:
            # Its own parts first, whose data it has cached.
            owner, piece = (self.thread + turn // pieces) % self._threads, turn % pieces
            claim, ticket = code.at(self._record, owner * _SLOT + _CLAIMS), passed + piece
            seen = builder.load_atomic(claim, "monotonic", 8, typ=LONG)
            with code.when(code.compare(code.variable(seen), "==", ticket)):
                exchange = builder.cmpxchg(claim, long(ticket), long(ticket + 1), "monotonic")
                with code.when(builder.extract_value(exchange, 1)):
                    yield owner * pieces + piece
                    builder.atomic_rmw("add", done, LONG(1), "release")
        builder.call(_waiting(code.module), [done, long((passed + pieces) * self._threads)])
        builder.store(long(passed + pieces), self._passed)


def emit_handler(
    module: Any,
    work: Callable[[Code, Team], None],
    sizes: Callable[[Code, Team], Sequence[Index]],
    threads: int,
    arguments: Sequence[tuple[int, int]],
    results: int,
) -> None:
    """`HANDLER`, which has `threads` threads do `work`.

    `arguments` are the operand and the offset at which each lies. `sizes` gives the bytes of
    each of the `results`.
    """
    thread = _thread(module, work, threads)
    code = Code(module, HANDLER, POINTER, [POINTER])
    (frame,), builder = code.parameters, code.builder
    _answer_version_query(code, frame)

    size = _pointers(threads) + 8 * (len(arguments) + results)
    record = code.call("calloc", POINTER, LONG(1), LONG(size))
    code.store(record, _USERS, LONG(threads), 8)
    places = [(_FRAME_ARGUMENTS, n, offset) for n, offset in arguments]
    places += [(_FRAME_RESULTS, n, 0) for n in range(results)]
    for number, (table, index, offset) in enumerate(places):
        buffer = code.load(code.load(frame, table, POINTER), 8 * index, POINTER)
        data = code.at(code.load(buffer, _BUFFER_DATA, POINTER), offset)
        code.store(record, _pointers(threads) + 8 * number, data, 8)
    if sys.platform == "linux":
        team = Team(code, record, 0, threads)
        starts = [team.pointer(len(arguments) + n) for n in range(results)]
        _ask_for_huge_pages(code, starts, sizes(code, team))

    api, context = (code.load(frame, field, POINTER) for field in (_FRAME_API, _FRAME_CONTEXT))
    code.store(record, _ARRIVED, LONG(1), 8)
    helper = Code(module, "helper", VOID, [POINTER])
    (shared,) = helper.parameters
    number = helper.builder.atomic_rmw("add", helper.at(shared, _ARRIVED), LONG(1), "monotonic")
    helper.builder.call(thread, [shared, number])
    helper.builder.ret_void()
    with code.loop(1, threads):
        error = _call_api(code, api, _API_SCHEDULE, POINTER, context, helper.function, record)
        with code.when(builder.icmp_unsigned("!=", error, POINTER(None))):  # XLA has no pool
            _call_api(code, api, _API_DESTROY_ERROR, VOID, error)
            builder.atomic_rmw("sub", code.at(record, _USERS), LONG(1), "monotonic")
    builder.call(thread, [record, LONG(0)])
    builder.ret(POINTER(None))


def call_frame(arguments: Sequence[int], results: Sequence[int]) -> np.ndarray:
    """What `HANDLER` reads of XLA's call, for these addresses, if it has only one thread."""
    addresses, head = [*arguments, *results], _FRAME_RESULTS // 8 + 1
    words = np.zeros(head + 2 * len(addresses), np.uint64)
    table, data = (words.ctypes.data + 8 * first for first in (head, head + len(addresses)))
    words[_FRAME_ARGUMENTS // 8], words[_FRAME_RESULTS // 8] = table, table + 8 * len(arguments)
    words[head:] = [data + 8 * n - _BUFFER_DATA for n in range(len(addresses))] + addresses
    return words


def _thread(module: Any, work: Callable[[Code, Team], None], threads: int) -> Any:
    code = Code(module, "thread", VOID, [POINTER, LONG])
    code.function.attributes.add("noinline")
    (record, number), builder = code.parameters, code.builder
    with _without_denormals(code):
        work(code, Team(code, record, number, threads))
    users = builder.atomic_rmw("sub", code.at(record, _USERS), LONG(1), "acq_rel")
    with code.when(builder.icmp_signed("==", users, LONG(1))):
        code.call("free", VOID, record)
    builder.ret_void()
    return code.function


def _waiting(module: Any) -> Any:
    """The function `(counter, target)`, which returns once the counter has reached the target."""
    if "wait_for" in module.globals:
        return module.globals["wait_for"]
    code = Code(module, "wait_for", VOID, [POINTER, LONG])
    code.function.attributes.add("noinline")
    (counter, target), builder = code.parameters, code.builder
    with code.loop(0, 1 << 62) as spins:
        count = code.variable(builder.load_atomic(counter, "acquire", 8, typ=LONG))
        with code.when(code.compare(count, ">=", target)):
            builder.ret_void()
        if _IS_X86:
            code.call("llvm.x86.sse2.pause", VOID)
        with code.when(code.compare(spins, ">", _SPINS)):
            code.call("sched_yield", INT)
    builder.ret_void()
    return code.function


def _answer_version_query(code: Code, frame: Any) -> None:
    builder = code.builder
    extension = code.load(frame, _FRAME_EXTENSION, POINTER)
    with (
        code.when(builder.icmp_unsigned("!=", extension, POINTER(None))),
        code.when(builder.icmp_signed("==", code.load(extension, _EXTENSION_TYPE, INT), INT(1))),
    ):
        metadata = code.load(extension, _EXTENSION_METADATA, POINTER)
        fields = [LONG(24), POINTER(None), *map(INT, _API_VERSION), INT(0)]  # and no traits
        for offset, value in zip((8, 16, 24, 28, 32), fields, strict=True):
            code.store(metadata, offset, value)
        builder.ret(POINTER(None))


def _call_api(code: Code, api: Any, entry: int, result: Any, *fields: Any) -> Any:
    """Each of XLA's functions takes a structure: its size, no extension, and then its fields."""
    values = [LONG(8 * (2 + len(fields))), POINTER(None), *fields]
    structure = code.room(len(values))
    for number, value in enumerate(values):
        code.store(structure, 8 * number, value, 8)
    kind = ir.FunctionType(result, [POINTER]).as_pointer()
    return code.builder.call(code.load(api, entry, kind), [structure])


def _ask_for_huge_pages(code: Code, starts: Sequence[Any], sizes: Sequence[Index]) -> None:
    """XLA maps large results afresh for each call, and small pages are slow to fault in."""
    with code.when(code.compare(sum(sizes), ">=", _HUGE_PAGE)):
        for data, size in zip(starts, sizes, strict=True):
            with code.when(code.compare(size, ">=", _LARGE_BYTES)):
                # Whole pages, so that neighbouring results join into ranges that hold a huge one.
                before = code.variable(code.builder.ptrtoint(data, LONG)) % mmap.PAGESIZE
                pages = code.at(data, 0 - before), long(before + size)
                code.call("madvise", INT, *pages, INT(_MADV_HUGEPAGE))


@contextlib.contextmanager
def _without_denormals(code: Code) -> Iterator[None]:
    """As XLA computes, whichever thread this is."""
    if not _IS_X86:
        yield
        return
    old, new = code.slot(INT(0)), code.slot(INT(0))
    code.call("llvm.x86.sse.stmxcsr", VOID, old)
    code.builder.store(code.builder.or_(code.builder.load(old), INT(_FLUSH_DENORMALS)), new)
    code.call("llvm.x86.sse.ldmxcsr", VOID, new)
    yield
    code.call("llvm.x86.sse.ldmxcsr", VOID, old)


def _pointers(threads: int) -> int:
    return _CLAIMS + threads * _SLOT
