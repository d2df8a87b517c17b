"""Exported C and WebAssembly, on one thread: `python -m benchmarks.standalone --help`.

The C is built by $CC with $CFLAGS, and RTNeural by $CXX with the same. What is built stays in
build/standalone.
"""

import argparse
import json
import logging
import subprocess
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from onnxruntime.quantization import QuantType, quantize_dynamic

import nerv_jax as nj
from benchmarks.standalone import cases, cells
from benchmarks.standalone.timing import FOLDER, Contender, in_c, microseconds
from nerv_jax.compiler.packed import Runner
from nerv_jax.serve.programs import Programs

PRECISIONS = ("float32", "int8")


def in_stream_kernel(case: cases.Case, precision: str) -> Contender:
    """The machine code alone, without a stream's checks and copies."""
    runner, steps = Runner(Programs(case.model, None, 1, precision, 1).weights), len(case.piece)
    runner.frames[0][:steps, 0], runner.frames[1][:] = case.piece, 1

    def repeat(times: int) -> np.ndarray:
        for _ in range(times):
            runner.run(steps)
        return runner.outputs[0][:steps, 0]

    return repeat


def beside_the_stream(case: cases.Case) -> dict[str, float]:
    times = {}
    for precision in PRECISIONS:
        kernel = in_stream_kernel(case, precision)
        expected = kernel(1)
        own = in_c(f"{case.name}_{precision}", case.model, case.piece, expected.shape[1], precision)
        np.testing.assert_allclose(own(1), expected, atol=1e-4 if precision == "float32" else 1e-2)
        pair = {
            precision: lambda times, own=own: [own(1) for _ in range(times)][-1]
        }  # as the kernel
        times |= microseconds(pair | {f"peer {precision}": kernel})
    return times


def beside_the_web_runtime(case: cases.Case, packages: Path) -> dict[str, float]:
    def described(x: np.ndarray) -> dict[str, object]:
        return {"type": x.dtype.name, "shape": x.shape, "values": x.ravel().tolist()}

    ours = {precision: FOLDER / f"{case.name}_{precision}.mjs" for precision in PRECISIONS}
    for precision, path in ours.items():
        nj.export(path.with_suffix(".wasm"), case.model, precision=precision, overwrite=True)
    small = FOLDER / f"{case.name}_int8.onnx"
    products = ["MatMul", "Gemm", "LSTM"]  # its integer convolutions are slower than its float ones
    quantize_dynamic(case.peer, small, products, weight_type=QuantType.QInt8)
    job = {
        "packages": packages.resolve(),
        "ours": ours,
        "peers": {"peer float32": case.peer, "peer int8": small},
        "inputs": [described(case.piece)],
        "feeds": {name: described(x) for name, x in case.feeds.items()},
    }
    command, text = ["node", Path(__file__).with_name("web.mjs")], json.dumps(job, default=str)
    times = json.loads(subprocess.check_output(command, input=text, text=True))
    return times | {"peer int8": min(times["peer int8"], times["peer float32"])}


def print_table(ours: str, peer: str, rows: Iterable[tuple[str, dict[str, float]]]) -> None:
    print(f"| µs a call | {ours} | {peer} | Ratio | {ours}, int8 | {peer}, int8 | Ratio |")
    for name, times in rows:
        pairs = [(times[precision], times[f"peer {precision}"]) for precision in PRECISIONS]
        text = " | ".join(f"{own:.1f} | {other:.1f} | {other / own:.2f}" for own, other in pairs)
        print(f"| {name} | {text} |", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rtneural", type=Path, help="a checkout of RTNeural, with its modules")
    parser.add_argument("--web", type=Path, help="a folder after `npm install onnxruntime-web`")
    parser.add_argument("--manifest", type=Path, help="a JSON list of ONNX files to add")
    parser.add_argument("--only", nargs="*", help="the names of the models to stream")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    FOLDER.mkdir(parents=True, exist_ok=True)
    if options.rtneural:
        cells.main(options.rtneural)
    models = [*cases.shapes(), *(cases.files(options.manifest) if options.manifest else ())]
    models = [case for case in models if options.only is None or case.name in options.only]
    print_table("C", "Stream", ((case.name, beside_the_stream(case)) for case in models))
    if options.web:
        rows = ((case.name, beside_the_web_runtime(case, options.web)) for case in models)
        print_table("WebAssembly", "onnxruntime-web", rows)


if __name__ == "__main__":
    main()
