"""Our view of XLA's structures, against the header that jaxlib ships."""

import shutil
import subprocess

import jax
import pytest

from nerv_jax.compiler import xla


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_offsets_are_those_of_the_header(tmp_path):
    facts = {
        "offsetof(XLA_FFI_{}, {})".format(*name.split(".", 1)): offset
        for name, offset in xla.OFFSETS.items()
    }
    facts |= {
        "offsetof(XLA_FFI_Api_Version, major_version)": 16,
        "offsetof(XLA_FFI_Api_Version, minor_version)": 20,
        "offsetof(XLA_FFI_ThreadPool_Schedule_Args, ctx)": 16,
        "offsetof(XLA_FFI_ThreadPool_Schedule_Args, task)": 24,
        "offsetof(XLA_FFI_ThreadPool_Schedule_Args, data)": 32,
        "offsetof(XLA_FFI_Error_Destroy_Args, error)": 16,
        "XLA_FFI_Extension_Metadata": xla.METADATA_EXTENSION,
        "XLA_FFI_API_MAJOR": xla.API_VERSION[0],
        f"XLA_FFI_API_MINOR >= {xla.API_VERSION[1]}": 1,
    }
    lines = [
        '#include "xla/ffi/api/c_api.h"',
        # Versions of jaxlib name this structure differently.
        "using XLA_FFI_Extension_Base = decltype(XLA_FFI_Metadata_Extension::extension_base);",
    ]
    lines += [f'static_assert(({fact}) == {value}, "{fact}");' for fact, value in facts.items()]
    (source := tmp_path / "offsets.cc").write_text("\n".join(lines))
    command = ["cc", "-fsyntax-only", "-I", jax.ffi.include_dir(), source]
    found = subprocess.run(command, capture_output=True, text=True)
    assert found.returncode == 0, found.stderr
