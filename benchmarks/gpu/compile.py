"""Compiles training steps with XLA's GPU compiler, without a card, and prints a Markdown table.

Nothing runs, so this says nothing of speed or of values.
"""

import argparse
import importlib.util
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import nerv_jax as nj
from benchmarks.gpu.launches import Program
from benchmarks.speed import ours, work
from nerv_jax import layers

CARDS = {"H100": "h100_sxm.txtpb", "A100": "a100_sxm_80.txtpb", "V100": "v100.txtpb"}
MOST_SECONDS = 30
_BLOCKS = 4


class Case(NamedTuple):
    """A language model with this `cell`, in which `loops` recurrences run one after another."""

    shape: work.Shape
    cell: str | Callable[[int, int], Any] = "lstm"
    loops: int = work.LAYERS


def _bidirectional(dim_in: int, dim_out: int) -> layers.Layer:
    return layers.Bidirectional(layers.LSTM(dim_in, dim_out // 2))


def _block_array(dim_in: int, dim_out: int) -> layers.Layer:
    return nj.BlockArray([layers.LSTM(dim_in // _BLOCKS, dim_out // _BLOCKS)] * _BLOCKS)


CASES = {name: Case(work.SHAPES[name]) for name in ("small", "medium", "large", "wide", "char")} | {
    "gru": Case(work.SHAPES["medium"], "gru"),
    "wired": Case(work.SHAPES["medium"], ours.wired_lstm),
    "bidirectional": Case(work.SHAPES["medium"], _bidirectional, 2 * work.LAYERS),
    "block-array": Case(work.SHAPES["medium"]._replace(hidden=640), _block_array),
}


def compiled(case: Case, description: str, tuning: nj.Tuning) -> tuple[Any, float]:
    """The step for the card so described, and the CPU-seconds that it took, tracing included."""
    topology = topologies.get_topology_desc(
        "card", "cuda", target_config=description, topology="1x1x1"
    )
    there = jax.sharding.SingleDeviceSharding(topology.devices[0])
    major = re.search(r"cuda_compute_capability\s*\{\s*major: (\d+)", description)[1]
    shape = case.shape
    network = nj.language_model(
        shape.vocabulary, shape.hidden, work.LAYERS, case.cell, work.DROPOUT
    )
    ids = np.zeros((shape.chunk, shape.batch), np.int32)
    batch = nj.Batch([ids], [ids])
    optimizer = nj.optim.sgd(work.LEARNING_RATE, clip_norm=work.CLIP_NORM)
    with mock.patch("jax.default_backend", lambda: "gpu"):
        with mock.patch("jax.local_devices", lambda: [SimpleNamespace(compute_capability=major)]):
            trainer = nj.Trainer(network, optimizer, tuning=tuning)
        given = jax.eval_shape(trainer.init, jax.random.key(0)), batch
        given = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), given
        )
        started = _cpu_seconds()
        step = jax.jit(trainer.step, donate_argnums=0).lower(*given).compile()
    return step, _cpu_seconds() - started


def _cpu_seconds() -> float:
    """Of all threads, and of the assemblers that XLA starts."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def row(case: Case, step: Any, seconds: float) -> tuple[list[str], list[str]]:
    """The figures of the table, and what is wrong with them."""
    program, memory = Program(step.as_text()), step.memory_analysis()
    size = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    size += memory.output_size_in_bytes - memory.alias_size_in_bytes
    cells = [f"{seconds:.0f}", f"{size / 1e9:.2f}"]
    for direction in ("forward", "backward"):
        counts, steps = program.count(direction), case.shape.chunk * case.loops
        cells.append(f"{counts['product'] / steps:.1f} + {counts['other'] / steps:.1f}")
    writes = program.weight_writes(case.shape.batch, (case.shape.hidden // _BLOCKS) ** 2)
    faults = {
        f"compiles in more than {MOST_SECONDS} CPU-seconds": seconds > MOST_SECONDS,
        "makes the host wait": program.waits,
        "rewrites weights at each step": writes >= case.shape.chunk // 2,
    }
    return [*cells, str(program.count(None).total())], [text for text in faults if faults[text]]


def _show_xla_its_assembler() -> None:
    found = importlib.util.find_spec("jax_plugins") and importlib.util.find_spec("nvidia")
    places = found.submodule_search_locations if found else ()
    tools = [folder for place in places for folder in Path(place).glob("cuda_nvcc")]
    if not tools:
        sys.exit("XLA's GPU compiler is not installed: pip install '.[gpu-compile]'.")
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_cuda_data_dir={tools[0]}"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = "xla/backends/gpu/target_config/specs of openxla/xla"
    parser.add_argument("specs", type=Path, help=f"a folder with the cards' files from {source}")
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--unroll", type=int)
    parser.add_argument("--pad-to", type=int)
    parser.add_argument("--wavefront", action="store_true")
    options = parser.parse_args()
    for card in options.cards:
        if not (options.specs / CARDS[card]).is_file():
            parser.error(f"{options.specs} has no {CARDS[card]}. Copy it from {source}.")
    _show_xla_its_assembler()
    tuning = nj.Tuning(unroll=options.unroll, pad_to=options.pad_to, wavefront=options.wavefront)
    print("Kernels are products + others, for one time step of one recurrence.\n")
    print("| card | case | compile CPU-s | GB | forward | backward | outside the steps |")
    print("|---" * 7 + "|")
    faults = []
    for card in options.cards:
        description = (options.specs / CARDS[card]).read_text()
        for name in options.cases:
            cells, found = row(CASES[name], *compiled(CASES[name], description, tuning))
            print("|", " | ".join([card, name, *cells]), "|", flush=True)
            faults += [f"{name} on {card} {fault}." for fault in found]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
