"""Turns a module's text into machine code, and loads that into this process."""

import functools
import threading
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding as llvm

from nerv_jax.files import cache
from nerv_jax.native.emit.kernels import ENTRY, module_of
from nerv_jax.native.kernel import Kernel
from nerv_jax.native.target import Target

_VERSIONS = llvmlite.__version__, llvm.llvm_version_info
_linking = threading.Lock()  # llvmlite has its own lock round each single call
_addresses: dict[str, int] = {}


class Entry(NamedTuple):
    """A function in this process. Its name is a digest of all that its code depends on."""

    name: str
    address: int


class Source(NamedTuple):
    """The function `symbol` of a module's `text`."""

    text: str
    symbol: str
    target: Target

    @classmethod
    def of(cls, kernel: Kernel) -> "Source":
        return cls(module_of(kernel), ENTRY, kernel.target)

    @property
    def key(self) -> str:
        target = self.target
        machine = target.triple, target.processor, target.features
        return cache.key_of(self.text, self.symbol, machine, _VERSIONS)

    @property
    def name(self) -> str:
        """That of its `Entry`."""
        return f"{self.symbol}_{self.key[:32]}"


def loaded(kernel: Kernel) -> Entry:
    return load(*Source.of(kernel))


def load(text: str, symbol: str, target: Target) -> Entry:
    """The function `symbol` of a module. Only its machine code stays, in memory and on disk."""
    source = Source(text, symbol, target)
    if (name := source.name) not in _addresses:
        if (code := cache.read(key := source.key)) is None:
            named = text.replace(f'@"{symbol}"', f'@"{name}"')
            cache.write(key, code := object_code(named, target, for_process=True))
        _link(name, code, target)
    return Entry(name, _addresses[name])


def _link(name: str, code: bytes, target: Target) -> None:
    with _linking:
        if name not in _addresses:  # or another thread was faster
            engine = _engine(target.triple)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[name] = engine.get_function_address(name)


def object_code(text: str, target: Target, for_process: bool = False) -> bytes:
    """An object file, for a linker unless it is `for_process`."""
    machine = _machine(target.triple, target.processor, target.features, for_process)
    # A context keeps every constant that it has seen, so each module has its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        _optimise(module, machine)
        return machine.emit_object(module)


def _optimise(module: Any, machine: Any) -> None:
    """The generator has tiled and vectorised already, so a few quick passes do."""
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    with (
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)


@functools.cache
def _machine(triple: str, processor: str, features: str, for_process: bool) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    model = {"jit": True} if for_process else {"reloc": "pic", "codemodel": "small"}
    return llvm.Target.from_triple(triple).create_target_machine(processor, features, 2, **model)


@functools.cache
def _engine(triple: str) -> Any:
    """One linker for all kernels."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(triple).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
