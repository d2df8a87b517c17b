"""Times training steps of nerv_jax beside PyTorch and Flax, and prints Markdown tables.

The contenders of a row take turns, so that a machine whose speed drifts treats them alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from importlib.metadata import version
from typing import NamedTuple

from llvmlite import binding as llvm

from benchmarks.speed import jobs, work

SECTIONS = ("jobs", "lstm", "gru", "evaluation", "cells", "growth", "large-vocabulary")


class Entry(NamedTuple):
    contender: str
    shape: str
    case: str = "lstm"

    def flops(self) -> float:
        if self.case == "job":
            return jobs.JOBS[self.shape].flops()
        return work.flops(work.SHAPES[self.shape], self.case)


class Result(NamedTuple):
    ms: float
    spread: float
    compile_seconds: float
    gigabytes: float


class Bench:
    def __init__(self, seconds: float, repeats: int, with_flax: bool) -> None:
        probe = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind)"
        answer = subprocess.check_output(
            [sys.executable, "-c", probe], text=True, env=_environment()
        )
        self.backend, self.device = answer.strip().split(" ", 1)
        self.seconds, self.repeats, self.with_flax = seconds, repeats, with_flax
        products = Entry("products", "tiny")
        ms = self.race({products: 10})[products].ms
        self.rate = 2 * work.product_size(self.backend) ** 3 / (ms / 1000)

    def race(self, steps: dict[Entry, int]) -> dict[Entry, Result]:
        answers: dict[Entry, list[dict[str, float]]] = {entry: [] for entry in steps}
        with ExitStack() as stack:
            workers = {}
            for _ in range(1 + self.repeats):  # the first round compiles
                for entry in steps:
                    if entry not in workers:
                        workers[entry] = stack.enter_context(_start(entry, steps[entry]))
                    print(file=workers[entry].stdin, flush=True)
                    line = workers[entry].stdout.readline()
                    if not line:
                        sys.exit(f"{entry} failed; its error is above.")
                    answers[entry].append(json.loads(line))
        return {entry: _result(answers[entry], steps[entry]) for entry in steps}

    def table(self, entries: list[Entry]) -> dict[Entry, Result]:
        """Race `entries`, and print each one's time as a multiple of the first's."""
        # A GPU is far from its peak rate on a recurrence, so its steps take longer than they look.
        speed = self.rate / (20 if self.backend == "gpu" else 1)
        flops = {entry: entry.flops() for entry in entries}
        results = self.race({e: max(2, round(self.seconds * speed / flops[e])) for e in entries})
        for entry, result in results.items():
            share = flops[entry] / (result.ms / 1000) / self.rate
            cells = [
                entry.shape, entry.case, entry.contender, f"{result.ms:.4g}",
                f"±{result.spread:.0%}", f"{result.ms / results[entries[0]].ms:.2f}",
                f"{share:.0%}", f"{result.compile_seconds:.1f}", f"{result.gigabytes:.2f}",
            ]  # fmt: skip
            print("|", " | ".join(cells), "|", flush=True)
        return results

    def against_peers(self, shapes: list[str], case: str, half: bool) -> None:
        on_gpu = self.backend == "gpu"
        forms = ["usual", "tuned"]
        if on_gpu and case != "evaluation":  # which we do in float32
            forms = ["usual", "bfloat16", "float16"]
        peers = [f"torch:{form}" for form in (["tuned"] if case == "job" else forms)]
        others = ["flax"] if self.with_flax and case in ("lstm", "gru") else []
        if half and not on_gpu:
            others += ["torch:bfloat16"] + ["nerv:bfloat16"] * (case in ("lstm", "gru"))
        ratios = []
        for shape in shapes:
            results = self.table([Entry(name, shape, case) for name in ["nerv", *peers, *others]])
            best = min(results[Entry(peer, shape, case)].ms for peer in peers)
            ratios.append(best / results[Entry("nerv", shape, case)].ms)
        print(
            f"\nAgainst PyTorch's best form: {statistics.geometric_mean(ratios):.2f} times as fast "
            f"(geometric mean), and {min(ratios):.2f} at worst."
        )


def _environment() -> dict[str, str]:
    """Contenders share one GPU, and none may profit from compilations of an earlier run."""
    return {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_COMPILATION_CACHE_DIR": ""}


def _start(entry: Entry, steps: int) -> subprocess.Popen:
    command = [sys.executable, "-m", "benchmarks.speed.worker", *entry, str(steps)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=_environment())


def _result(answers: list[dict[str, float]], steps: int) -> Result:
    first, *seconds = (answer["seconds"] for answer in answers)
    median = statistics.median(seconds)
    spread = (max(seconds) - min(seconds)) / 2 / median
    return Result(1000 * median / steps, spread, max(first - median, 0), answers[-1]["bytes"] / 1e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--shapes", nargs="+", choices=work.SHAPES)
    parser.add_argument("--seconds", type=float, default=2.5, help="the length of one timing")
    parser.add_argument("--repeats", type=int, default=5)
    features = llvm.get_host_cpu_features()
    parser.add_argument(
        "--half",
        action=argparse.BooleanOptionalAction,
        default=any(features.get(name) for name in ("avx512bf16", "amx-bf16", "bf16")),
        help="on a CPU, add rows for bfloat16; by default if it has such products",
    )
    parser.add_argument("--flax", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()}")
    bench = Bench(options.seconds, options.repeats, options.flax)
    on_gpu = bench.backend == "gpu"
    shapes = options.shapes or ["small", "medium", "char", *(["large", "wide"] * on_gpu)]
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "flax"))
    print(f"{bench.device}, {os.cpu_count()} cores; {versions}")
    print(f"Matrix products run at {bench.rate / 1e9:,.0f} GFLOP/s.")
    for section in options.sections or SECTIONS:
        print(f"\n## {section}\n")
        print("| shape | case | contender | ms | spread | ratio | of peak | compile s | peak GB |")
        print("|---" * 9 + "|")
        if section == "jobs":
            *small, large = jobs.JOBS
            bench.against_peers(small, "job", options.half)
            print()
            bench.against_peers([large], "job", options.half)
        elif section in ("lstm", "gru", "evaluation"):
            bench.against_peers(shapes, section, options.half)
        elif section == "cells":
            for shape in shapes[:2]:
                cases = ("lstm", "wired", "step-function", "ragged")
                bench.table([Entry("nerv", shape, case) for case in cases])
        elif section == "growth":
            grown = ("small", "small-chunk-x10", "small-vocabulary-x10")
            bench.table([Entry("nerv", shape) for shape in grown])
        else:
            bench.table([Entry("nerv", "small-vocabulary-x10", c) for c in ("sampled", "lstm")])
            if on_gpu:
                bench.table([Entry("nerv", "250k-words")])


if __name__ == "__main__":
    main()
