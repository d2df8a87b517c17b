"""What a kernel asks of the processor and of the operating system."""

import contextlib
from collections.abc import Iterator, Sequence

from nerv_jax.native.emit.code import Code
from nerv_jax.native.emit.writer import Count, Value
from nerv_jax.native.target import HUGE_PAGE, Target
from nerv_jax.native.terms import INT32, INT64

_LARGE_BYTES, _MADV_HUGEPAGE = 1 << 16, 14
_FLUSH_DENORMALS = {"x86_64": 0x8040, "aarch64": 1 << 24}


@contextlib.contextmanager
def without_denormals(code: Code, target: Target) -> Iterator[None]:
    """As XLA computes, whichever thread this is."""
    flush = _FLUSH_DENORMALS[target.architecture]
    if target.architecture == "aarch64":
        before = code.call("llvm.aarch64.get.fpcr", (INT64, 1))
        code.call("llvm.aarch64.set.fpcr", None, before | flush)
        yield
        code.call("llvm.aarch64.set.fpcr", None, before)
        return
    old, new = (code.slot(code.constant(0, INT32)) for _ in range(2))
    code.call("llvm.x86.sse.stmxcsr", None, old.address)
    new.set(old.get() | flush)
    code.call("llvm.x86.sse.ldmxcsr", None, new.address)
    yield
    code.call("llvm.x86.sse.ldmxcsr", None, old.address)


def pause(code: Code, target: Target) -> None:
    """Tell the core that this thread only waits."""
    if target.architecture == "aarch64":
        code.call("llvm.aarch64.hint", None, code.constant(1, INT32))
    else:
        code.call("llvm.x86.sse2.pause", None)


def give_way(code: Code) -> None:
    code.call("sched_yield", (INT32, 1))


def ask_for_huge_pages(code: Code, target: Target, ranges: Sequence[tuple[Value, Count]]) -> None:
    """Large results are mapped afresh for each call, and small pages are slow to fault in."""
    ranges = [
        (start, size) for start, size in ranges if isinstance(size, Value) or size >= _LARGE_BYTES
    ]
    if target.system != "linux" or not ranges:
        return
    with code.when(code.compare(sum(size for _, size in ranges), "ge", HUGE_PAGE)):
        for start, size in ranges:
            with code.when(code.compare(size, "ge", _LARGE_BYTES)):
                # Whole pages, so that neighbouring results join into ranges that hold a huge one.
                before = code.cast(start, INT64) % target.page_bytes
                advice = code.constant(_MADV_HUGEPAGE, INT32)
                code.call("madvise", (INT32, 1), code.at(start, -before), before + size, advice)
