"""The kinds of machine on which tests run an export. Those whose tools are missing are left out."""

import functools
import importlib
from unittest import mock

import pytest

import nerv_jax as nj
from nerv_jax.native import target
from nerv_jax.native.emit.c.kernels import MACHINES
from nerv_jax.serve.outline import Outline
from tests.standalone.programs import SANITISERS, STRICT, Program, has, in_node, in_pieces, joined

_ARM = ["aarch64-linux-gnu-gcc", "-static"]
_512, _256, _NEON, _128, _PLAIN = MACHINES
_COMPILERS = {
    "avx512": (_512, ["gcc", *SANITISERS, "-march=native"]),
    "avx2": (_256, ["gcc", *SANITISERS, "-mavx2", "-mfma"]),
    "sse2": (_128, ["gcc", *SANITISERS, "-msse2"]),
    "plain": (_PLAIN, ["gcc", *SANITISERS, "-DNERV_PLAIN_C"]),
    "aarch64": (_NEON, _ARM),
    "aarch64 dot": (_NEON, [*_ARM, "-O2", "-march=armv8.2-a+dotprod"]),
}


def _hosts():
    own = target.host()
    if own is None or own.architecture != "x86_64":
        return ["plain"]
    return ["plain", "sse2", "avx2"] + ["avx512"] * ("+avx512vnni" in own.features)


HOSTS = _hosts()


def _is_there(machine):
    if machine == "wasm":
        return has("ziglang", "node")
    if machine.startswith("aarch64"):
        return has(_ARM[0], "qemu-aarch64")
    return has("gcc") and machine in HOSTS


def on_machines(machines, folder, model, **options):
    """For each, a function from a list of calls to their results."""
    machines, source, runners = list(filter(_is_there, machines)), folder / "model.c", []
    if not machines:
        pytest.skip("needs a C compiler, or Zig and Node")
    compiled = {name: _COMPILERS[name] for name in machines if name != "wasm"}
    if compiled:
        # The other kernels would only take time to write.
        wanted = {key: MACHINES[key] for key in MACHINES if key in dict(compiled.values())}
        with mock.patch.object(importlib.import_module(nj.export.__module__), "MACHINES", wanted):
            nj.export(source, model, **options)
    for name, (_, compiler) in compiled.items():
        emulator = ["qemu-aarch64"] * name.startswith("aarch64")
        runners.append(functools.partial(Program([source], [*compiler, *STRICT], emulator), source))
    if "wasm" in machines:
        nj.export(folder / "model.wasm", model, **options)
        runners.append(functools.partial(in_node, folder / "model.wasm"))
    return runners


def results_on(machines, folder, model, inputs, **options):
    """For each, the outputs of one sequence that comes in pieces."""
    moves = [bool(given.axis) for given in Outline(model.network, options.get("outputs")).inputs]
    calls = in_pieces(inputs, moves)
    return [joined(run(calls)) for run in on_machines(machines, folder, model, **options)]
