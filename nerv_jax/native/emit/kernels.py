"""Writes a kernel as a module of LLVM's, which reads a call and packs its own weights."""

import math

from nerv_jax.native import calls
from nerv_jax.native.emit import system
from nerv_jax.native.emit.code import Code, Module
from nerv_jax.native.emit.loops import Given, emit_loops, opened_totals
from nerv_jax.native.emit.packing import emit_packing
from nerv_jax.native.emit.threads import SharingTeam, emit_entry
from nerv_jax.native.emit.writer import POINTER, Count, Value, share
from nerv_jax.native.kernel import Kernel, Packing
from nerv_jax.native.target import LINE
from nerv_jax.native.terms import INT64, Array, Home

ENTRY = "nerv_entry"


def module_of(kernel: Kernel) -> str:
    """The text, which exports the function `ENTRY` that `calls` describes."""
    program, entry = kernel.program, Code(Module(), ENTRY, [POINTER], is_exported=True)
    (call,) = entry.parameters
    steps = entry.load(entry.at(call, 8 * calls.STEPS), INT64)
    first = calls.ARRAYS + len(program.arguments)
    sizes: dict[int, Count] = {calls.SCRATCH: kernel.scratch_bytes}
    for word, array in enumerate(program.results, first):
        size = math.prod(kernel.shape_of(array, 1)) * array.dtype.itemsize
        sizes[word] = steps * size if array.home == Home.OUTPUT else size
    if not kernel.keeps_weights:
        sizes[calls.PACKED] = kernel.packed_bytes
        ranges = [(entry.load(entry.at(call, 8 * n), POINTER), size) for n, size in sizes.items()]
        system.ask_for_huge_pages(entry, kernel.target, ranges)
    emit_entry(
        entry,
        kernel.target,
        kernel.division.threads,
        first + len(program.results),
        lambda code, team: _emit_thread(code, team, kernel),
    )
    return str(entry.module)


def _emit_thread(code: Code, team: SharingTeam, kernel: Kernel) -> None:
    arrays = enumerate((*kernel.program.arguments, *kernel.program.results), calls.ARRAYS)
    starts: dict[Array | Packing, Value] = {a: team.word(word, POINTER) for word, a in arrays}
    packs, is_reversed = (
        code.compare(team.word(calls.FLAGS) & flag, "ne", 0) for flag in (calls.PACK, calls.REVERSE)
    )
    packed = team.word(calls.PACKED, POINTER)
    packed = packed if kernel.keeps_weights else _aligned(packed)  # which may be moved
    starts |= {packing: code.at(packed, kernel.offsets[packing]) for packing in kernel.packings}
    scratch = _aligned(team.word(calls.SCRATCH, POINTER))
    given = Given(starts, scratch, team.word(calls.STEPS), code.cast(is_reversed, INT64))
    _prepare(code, team, kernel, given, packs)
    emit_loops(code, team, kernel, given)


def _prepare(code: Code, team: SharingTeam, kernel: Kernel, given: Given, packs: Value) -> None:
    parts, opened = kernel.division.threads, opened_totals(kernel.program)
    totals = [a for a in kernel.program.results if a.home == Home.TOTAL and a not in opened]
    if not (kernel.packings or totals):
        return
    with code.when(bool(totals) or packs), team.phase() as part:
        for total in totals:
            size = math.prod(kernel.shape_of(total, 1)) * total.dtype.itemsize
            start, stop = share(size, part, parts)
            with code.when(given.length > 0):
                code.clear(code.at(given.starts[total], start), stop - start)
        with code.when(packs):
            for packing in kernel.packings:
                weight, target = given.starts[packing.weight], given.starts[packing]
                emit_packing(code, packing, weight, target, part, parts)


def _aligned(start: Value) -> Value:
    return start.code.at(start, -start.code.cast(start, INT64) & (LINE - 1))
