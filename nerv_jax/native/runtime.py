"""Compiles a generated module for this processor, and makes it known to XLA."""

import ctypes
import functools
import hashlib
import os
import threading
from typing import Any

import jax
from llvmlite import binding as llvm

from nerv_jax.native.costs import Machine
from nerv_jax.native.threads import HANDLER

_lock = threading.Lock()
# XLA cannot forget a target, so the code of each stays for the life of the process.
_engines: dict[str, Any] = {}


@functools.cache
def this_machine() -> Machine | None:
    """None for an x86 processor from before AVX2."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    features = llvm.get_host_cpu_features()
    if features.get("avx512f") and features.get("avx512vl") and features.get("avx512bw"):
        return Machine(16, 32, cores or 1)
    if features.get("avx2") and features.get("fma"):
        return Machine(8, 16, cores or 1)
    return Machine(4, 32, cores or 1) if features.get("neon") else None


def target(text: str) -> str:
    """The FFI target for a module. Its name is its digest, so caches of programs stay true."""
    name = "nerv_loop_" + hashlib.sha256(text.encode()).hexdigest()[:32]
    with _lock:
        if name not in _engines:
            _engines[name] = _compiled(text)
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler(name)), platform="cpu")
    return name


def handler(name: str) -> Any:
    address = _engines[name].get_function_address(HANDLER)
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)


def _compiled(text: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=2, jit=True
    )
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    optimise(module, machine)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def optimise(module: Any, machine: Any) -> None:
    """The generator has tiled and vectorised already, so a few quick passes do."""
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, builder)
