"""Kernels for aarch64, linked into a C program and run under an emulator."""

import functools
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from nerv_jax.compiler import choice
from nerv_jax.native import calls, machine, target
from nerv_jax.native.emit.kernels import module_of
from nerv_jax.native.interpreter import interpret
from nerv_jax.native.target import AARCH64
from tests.compiler.generated_steps import NATIVE, Case, assert_agrees
from tests.native import test_arithmetic
from tests.native.harness import WAYS, buffers, on_machine, running_with
from tests.serve import test_kernel

EMULATOR, COMPILER = "qemu-aarch64", "aarch64-linux-gnu-gcc"
NAMES = list(NATIVE)
pytestmark = pytest.mark.skipif(
    not (shutil.which(EMULATOR) and shutil.which(COMPILER)), reason=f"needs {EMULATOR}, {COMPILER}"
)


def emulated(folder, kernel, arguments, steps, reverse):
    assert kernel.target.architecture == "aarch64"
    own, program = folder / f"{id(kernel)}.o", folder / str(id(kernel))
    own.write_bytes(machine.object_code(module_of(kernel), kernel.target))
    source = Path(__file__).with_name("caller.c")
    subprocess.run([COMPILER, "-static", "-pthread", source, own, "-lm", "-o", program], check=True)
    arrays = buffers(kernel, arguments, steps)
    head = np.int64([steps, calls.PACK | calls.REVERSE * reverse, len(arrays)])
    given = head.tobytes() + b"".join(np.int64(x.nbytes).tobytes() + x.tobytes() for x in arrays)
    back = subprocess.run([EMULATOR, program], input=given, capture_output=True, check=True).stdout
    parts = np.split(np.frombuffer(back, np.uint8), np.cumsum([x.nbytes for x in arrays])[:-1])
    after = [part.view(x.dtype).reshape(x.shape) for part, x in zip(parts, arrays, strict=True)]
    return after[2 + len(arguments) :]


@pytest.mark.slow
@pytest.mark.parametrize("start", range(0, len(NAMES), 7))
def test_each_operation_agrees_with_the_interpreter(tmp_path, start):
    operations = [(name, n + 1, n + 2) for n, name in enumerate(NAMES[start : start + 7])]
    case = Case(operations, 5, 5, 18, dtype=("float32", "float64")[start % 2])
    with (
        on_machine(list(WAYS)[start % 3], 2, AARCH64),
        running_with(functools.partial(emulated, tmp_path)) as kernels,
    ):
        assert_agrees(case, "native")
    assert len(set(kernels)) == 3


@pytest.mark.slow
def test_infinities_nan_and_zeros(tmp_path):
    with on_machine("rows", 1, AARCH64), running_with(functools.partial(emulated, tmp_path)) as ran:
        test_arithmetic.test_infinities_nan_and_zeros_behave_as_in_the_reference("float32")
    assert ran


@pytest.mark.parametrize("system", ["linux", "darwin"])
def test_a_threaded_kernel_compiles_for_each_system(system):
    def compiled(kernel, arguments, steps, reverse):
        magic.append(machine.object_code(module_of(kernel), kernel.target)[:4])
        return interpret(kernel.program, arguments, steps, reverse)

    magic = []
    with (
        on_machine("columns", 2, AARCH64, system=system),
        mock.patch.object(choice, "_passes_check", lambda _: True),
        running_with(compiled),
    ):
        assert_agrees(Case([("gates", 1, 2)], width=20), "native")
    assert set(magic) == {b"\x7fELF" if system == "linux" else b"\xcf\xfa\xed\xfe"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "changes"),
    [
        ("bfloat16", {}),
        ("int8", {}),
        ("int8", {"features": "+neon,+dotprod", "byte_products": "sdot"}),
    ],
)
def test_a_streams_narrow_products(tmp_path, precision, changes):
    with on_machine("columns", 2, AARCH64, **changes):
        run = functools.partial(emulated, tmp_path)
        test_kernel.assert_products_agree(target.host(), run, precision, *test_kernel.PRODUCTS[0])
