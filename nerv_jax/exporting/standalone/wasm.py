"""Builds a plan's C as WebAssembly, and writes the ES module that calls it."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path
from urllib.parse import quote

from nerv_jax.errors import UsageError
from nerv_jax.exporting.standalone.plan import Plan, Port
from nerv_jax.exporting.standalone.source import source
from nerv_jax.native.emit.c.kernels import MACHINES
from nerv_jax.native.functions import FROM_LIBRARY
from nerv_jax.native.kernel import whole

# V8 loads all the factors in a loop before it multiplies, which leaves few registers for sums.
SIMD = {key: dataclasses.replace(MACHINES[key], registers=6) for key in ["VECTOR_BYTES == 16"]}
_OPTIONS = [
    "-target", "wasm32-freestanding", "-msimd128", "-mbulk-memory", "-mnontrapping-fptoint", "-Os",
    "-nostdlib", "-s", "-Wl,--no-entry", "-Wl,-z,stack-size=65536", "-Wl,--export=__heap_base",
    *(f"-Wl,--export=model_{name}" for name in ("reset", "run", "flush")),
    "-mllvm", "-disable-lsr",  # which would keep a load from having its offset as a constant
]  # fmt: skip
_INSTRUCTIONS = ("sqrt", "floor", "ceil", "rint")
_OF_TWO = ("fmod", "nextafter")


def binary(plan: Plan) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        text, built = Path(folder, "model.c"), Path(folder, "model.wasm")
        text.write_text(_own_math() + source(plan, "model"))
        command = [
            sys.executable,
            "-P",
            "-m",
            "ziglang",
            "cc",
            *_OPTIONS,
            str(text),
            "-o",
            str(built),
        ]
        # Or each export would leave a copy of its weights in the user's own cache.
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), folder)
        done = subprocess.run(command, capture_output=True, env=os.environ | caches)
        if done.returncode:
            raise UsageError(
                f"Zig could not build it:\n{done.stderr[-2000:].decode(errors='replace')}"
            )
        return built.read_bytes()


def module(plan: Plan, file_name: str) -> str:
    """The ES module for the binary of that name."""
    model = {
        "file": "./" + quote(file_name, errors="surrogateescape"),
        "inputs": list(map(_described, plan.inputs)),
        "outputs": list(map(_described, plan.outputs)),
        "lookAhead": plan.look_ahead,
        "capacity": max(4 * plan.capacity, plan.look_ahead),
        "keptBytes": whole(plan.state_bytes, 8) + 4,
        "workBytes": plan.work_bytes,
    }
    text = resources.files(__package__).joinpath("stream.mjs").read_text()
    return text.replace("const MODEL = {};", f"const MODEL = {json.dumps(model)};")


def _described(port: Port) -> dict[str, object]:
    kind = "Uint8" if port.dtype == bool else port.dtype.name.capitalize()
    own = {"name": port.name, "type": f"{kind}Array", "size": port.size}
    return own | {"perSequence": not port.moves, "ids": port.id_range}


def _own_math() -> str:
    """A C library takes Zig half a minute to build, so the rare functions are JavaScript's."""
    lines = ["#define NERV_OWN_MATH", *(f"#define {f}f __builtin_{f}f" for f in _INSTRUCTIONS)]
    for name in (*FROM_LIBRARY, "sin", "cos", "round", "fmod"):
        parameters = "float, float" if name in _OF_TWO else "float"
        attributes = f'import_module("math"), import_name("{name}")'
        lines.append(f"__attribute__(({attributes})) float {name}f({parameters});")
    return "\n".join([*lines, ""])
