"""Lets XLA call a kernel, through its foreign function interface, and lend it its threads."""

import ctypes
from collections.abc import Sequence
from concurrent.futures import Future

import jax
import numpy as np

from nerv_jax.compiler import background
from nerv_jax.native import machine
from nerv_jax.native.emit import system
from nerv_jax.native.emit.code import POINTER, Code, Module, Value
from nerv_jax.native.terms import INT32, INT64

# Byte offsets in the structures of XLA's c_api.h, which only grow at their ends.
OFFSETS = {
    "CallFrame.extension_start": 8,
    "CallFrame.api": 16,
    "CallFrame.ctx": 24,
    "CallFrame.args.args": 72,
    "CallFrame.rets.rets": 112,
    "Extension_Base.type": 8,
    "Metadata_Extension.metadata": 24,
    "Metadata.api_version": 8,
    "Metadata.traits": 32,
    "Buffer.data": 24,
    "Api.XLA_FFI_Error_Destroy": 64,
    "Api.XLA_FFI_ThreadPool_Schedule": 136,
}
API_VERSION, METADATA_EXTENSION = (0, 3), 1
_HANDLER = "nerv_loop"
_BYTE = np.dtype(np.uint8)
_registrations: dict[str, Future[None]] = {}


def registered(kernel: machine.Source, arguments: int, frames: Sequence[int]) -> str:
    """The name by which XLA calls the kernel. It is a digest, so caches of programs stay true.

    Its operands are the steps, the flags and a width as int32, then `marks[steps, width]`, and then
    the kernel's arguments; so one kernel serves any length and both directions. It gives the
    scratch, the packed weights, and then the kernel's results. Steps after the last true mark are
    not taken: each gives zeros, as many bytes as `frames` says for each result.
    """
    handler = _handler(kernel, arguments, frames)
    if (name := handler.name) not in _registrations:
        _registrations[name] = background.started(_register, kernel, handler)
    background.needed(_registrations[name])
    return name


def _register(kernel: machine.Source, handler: machine.Source) -> None:
    machine.load(*kernel)
    name, address = machine.load(*handler)
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(function), platform="cpu")


def _handler(kernel: machine.Source, arguments: int, frames: Sequence[int]) -> machine.Source:
    code = Code(Module(), _HANDLER, [POINTER], (POINTER, 1), is_exported=True)
    (frame,) = code.parameters
    _answer_version_query(code, frame)

    def arrays(table: str, count: int) -> list[Value]:
        buffers = (code.load(code.at(_field(frame, table), 8 * n), POINTER) for n in range(count))
        return [_field(buffer, "Buffer.data") for buffer in buffers]

    course, marks, *given = arrays("CallFrame.args.args", 2 + arguments)
    scratch, packed, *made = arrays("CallFrame.rets.rets", 2 + len(frames))
    steps, flags, width = (
        code.cast(code.load(code.at(course, 4 * n), INT32), INT64) for n in range(3)
    )
    taken = _last_marked(marks, steps * width) // width + 1
    words = [taken, flags, _starter(code.module).address, frame, scratch, packed, *given, *made]
    outputs = [(result, size) for result, size in zip(made, frames, strict=True) if size]
    with code.when(taken < steps):  # the kernel asks only for what it writes itself
        system.ask_for_huge_pages(code, kernel.target, [(at, steps * size) for at, size in outputs])
    code.call(kernel.name, None, _structure(code, words))
    for result, size in outputs:
        code.clear(code.at(result, taken * size), (steps - taken) * size)
    code.leave(code.constant(0, POINTER))
    return machine.Source(str(code.module), _HANDLER, kernel.target)


def _last_marked(marks: Value, count: Value) -> Value:
    """The place of the last true one, or 0. XLA would compile five kernels to find it."""
    code = marks.code
    place = code.slot(count - 1)
    with code.repeat() as go_on_if:
        now = place.get()
        go_on_if((now > 0) & code.compare(code.load(code.at(marks, now), _BYTE), "eq", 0))
        place.set(now - 1)
    return place.get()


def _starter(module: Module) -> Code:
    """The kernel's `start`, whose pool is XLA's call frame."""
    code = Code(module, "start", [POINTER] * 3, (INT32, 1))
    frame, task, data = code.parameters
    api = _field(frame, "CallFrame.api")
    request = _request(code, _field(frame, "CallFrame.ctx"), task, data)
    error = code.call(_field(api, "Api.XLA_FFI_ThreadPool_Schedule"), (POINTER, 1), request)
    with code.when(code.compare(error, "ne", 0)):  # XLA has no pool
        code.call(_field(api, "Api.XLA_FFI_Error_Destroy"), None, _request(code, error))
        code.leave(code.constant(0, INT32))
    code.leave(code.constant(1, INT32))
    return code


def _answer_version_query(code: Code, frame: Value) -> None:
    extension = _field(frame, "CallFrame.extension_start")
    with code.when(code.compare(extension, "ne", 0)):
        kind = code.load(code.at(extension, OFFSETS["Extension_Base.type"]), INT32)
        with code.when(code.compare(kind, "eq", METADATA_EXTENSION)):
            metadata = _field(extension, "Metadata_Extension.metadata")
            version = code.at(metadata, OFFSETS["Metadata.api_version"])
            fields = [code.value(24), code.value(0), *(code.value(n, INT32) for n in API_VERSION)]
            for offset, value in zip((0, 8, 16, 20), fields, strict=True):
                code.store(code.at(version, offset), value)
            code.store(code.at(metadata, OFFSETS["Metadata.traits"]), code.value(0, INT32))
            code.leave(code.constant(0, POINTER))


def _field(structure: Value, name: str) -> Value:
    return structure.code.load(structure.code.at(structure, OFFSETS[name]), POINTER)


def _request(code: Code, *fields: Value) -> Value:
    """Each of XLA's functions takes a structure: its size, no extension, and then its fields."""
    return _structure(code, [code.value(8 * (2 + len(fields))), code.value(0), *fields])


def _structure(code: Code, words: Sequence[Value]) -> Value:
    start = code.room(8 * len(words))
    for number, word in enumerate(words):
        code.store(code.at(start, 8 * number), word)
    return start
