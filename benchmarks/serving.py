"""Streams against ONNX Runtime and OpenVINO: `python -m benchmarks.serving [SHAPE ...]`.

The peers run PyTorch's export of each model, made for just that piece's size, and count at the
better of one and two threads. All contenders take and give NumPy arrays. They take turns, and each
leaves its threads time to fall asleep before the next.
"""

import ctypes
import functools
import logging
import re
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import onnxruntime
import psutil
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from torch import nn

import nerv_jax as nj
from benchmarks.races import Contender, Latency, close_ratio, durations, print_table, race
from nerv_jax.native import calls, machine, target
from nerv_jax.native.emit.code import POINTER, Code, Module
from nerv_jax.native.terms import INT32, INT64

THREADS = (1, 2)
PRECISIONS = ("float32", "bfloat16", "int8")
OURS = tuple(f"nerv_jax {precision}" for precision in PRECISIONS)
RUNTIME, RUNTIME_INT8 = "ONNX Runtime float32", "ONNX Runtime int8"
VINO = {"OpenVINO f32": "f32", "OpenVINO bf16": "bf16"}
PEERS = (RUNTIME, RUNTIME_INT8, *VINO)


class Shape(NamedTuple):
    """A stack of cells under an affine layer, and the piece that a call brings.

    Attributes:
        spliced: how many frames, up to the present one, stand side by side before the first cell.
        words: the rows of an embedding before the first cell, or 0.
    """

    cell: str
    dim_in: int
    hidden: int
    depth: int
    dim_out: int
    frames: int = 1
    rows: int = 1
    spliced: int = 1
    words: int = 0

    @property
    def widths(self) -> list[int]:
        """Of each cell's input."""
        return [self.dim_in * self.spliced] + [self.hidden] * (self.depth - 1)

    @property
    def multiplied_weights(self) -> int:
        gates = {"LSTM": 4, "GRU": 3}[self.cell]
        inputs = sum(width + self.hidden for width in self.widths)
        return (gates * inputs + self.dim_out) * self.hidden

    def model(self) -> nj.Model:
        layers = {}
        if self.words:
            layers["embed"] = nj.layers.Embedding(self.words, self.dim_in)
        if self.spliced > 1:
            layers["splice"] = nj.layers.Splice(self.dim_in, range(1 - self.spliced, 1))
        for number, width in enumerate(self.widths):
            layers[f"cell{number}"] = getattr(nj.layers, self.cell)(width, self.hidden)
        network = nj.sequential(**layers, out=nj.layers.Affine(self.hidden, self.dim_out))
        return nj.Model(network, network.init(jax.random.key(0)))

    def piece(self) -> np.ndarray:
        random, lead = np.random.default_rng(0), (self.frames, self.rows)
        if self.words:
            return random.integers(self.words, size=lead, dtype=np.int32)
        return random.standard_normal((*lead, self.dim_in), np.float32)


SHAPES = {
    "amp": Shape("LSTM", 1, 20, 1, 1, frames=64),
    "detector": Shape("LSTM", 40, 128, 2, 8),
    "denoiser": Shape("GRU", 161, 400, 2, 161),
    "utterance": Shape("LSTM", 40, 128, 2, 8, frames=1024),
    "callers": Shape("LSTM", 80, 512, 2, 500, frames=4, rows=32),
    "token": Shape("LSTM", 200, 200, 2, 10_000),
    "keyword": Shape("LSTM", 40, 192, 1, 12, frames=2, spliced=5),
    "keyboard": Shape("LSTM", 96, 256, 1, 4000, words=4000),
    "sensors": Shape("GRU", 24, 96, 2, 4, frames=8, rows=8),
}


class Peer(nn.Module):
    """Its state is the frames that a splice keeps, if any, and then the cells'."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embed = nn.Embedding(shape.words, shape.dim_in) if shape.words else nn.Identity()
        self.cells = getattr(nn, shape.cell)(shape.widths[0], shape.hidden, shape.depth)
        self.out = nn.Linear(shape.hidden, shape.dim_out)

    def first_state(self) -> dict[str, np.ndarray]:
        shape = self.shape
        sizes = {"kept": (shape.spliced - 1, shape.rows, shape.dim_in)} if shape.spliced > 1 else {}
        names = ["h", "c"] if shape.cell == "LSTM" else ["h"]
        sizes |= dict.fromkeys(names, (shape.depth, shape.rows, shape.hidden))
        return {name: np.zeros(size, np.float32) for name, size in sizes.items()}

    def forward(self, x: Any, *state: Any) -> tuple[Any, ...]:
        x, kept, frames = self.embed(x), [], self.shape.frames
        if self.shape.spliced > 1:
            line, state = torch.cat([state[0], x]), state[1:]
            x = torch.cat([line[t : t + frames] for t in range(self.shape.spliced)], 2)
            kept = [line[frames:]]
        y, after = self.cells(x, state if self.shape.cell == "LSTM" else state[0])
        return self.out(y), *kept, *(after if self.shape.cell == "LSTM" else [after])


def in_onnx_runtime(path: Path, feed: dict[str, np.ndarray], threads: int) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return functools.partial(onnxruntime.InferenceSession(path, options).run, None, feed)


def in_openvino(path: Path, feed: dict[str, np.ndarray], threads: int, kind: str) -> Any:
    sys.modules["openvino_telemetry"] = None  # or importing OpenVINO reports to its makers
    import openvino

    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": kind}
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return functools.partial(request.infer, feed, share_inputs=True, share_outputs=True)


def exported(module: nn.Module, feed: dict[str, np.ndarray], path: Path) -> Path:
    with warnings.catch_warnings(action="ignore"):
        tensors = tuple(map(torch.from_numpy, feed.values()))
        torch.onnx.export(module, tensors, path, input_names=list(feed), dynamo=False)
    return path


def peers(shape: Shape, folder: Path) -> Iterator[Contender]:
    peer = Peer(shape)
    feed = {"x": shape.piece()} | peer.first_state()
    whole, small = exported(peer, feed, folder / "peer.onnx"), folder / "int8.onnx"
    quantize_dynamic(whole, small, weight_type=QuantType.QInt8)
    for threads in THREADS:
        yield RUNTIME, in_onnx_runtime(whole, feed, threads)
        yield RUNTIME_INT8, in_onnx_runtime(small, feed, threads)
        for name, kind in VINO.items():
            yield name, in_openvino(whole, feed, threads, kind)


def ours(shape: Shape) -> Iterator[Contender]:
    model, piece = shape.model(), shape.piece()
    for name, precision in zip(OURS, PRECISIONS, strict=True):
        yield name, functools.partial(model.stream(shape.rows, precision=precision), piece)


def export_ratios(shape: Shape) -> list[str]:
    """With `frames` and without, each on one thread."""
    model, piece, peer = shape.model(), shape.piece(), Peer(shape)
    stream = model.stream(shape.rows)
    for _ in range(shape.spliced):  # the file is timed in mid-sequence
        stream(piece)
    with tempfile.TemporaryDirectory() as folder:
        fixed, free, theirs = (Path(folder, f"{name}.onnx") for name in ("fixed", "free", "theirs"))
        nj.export(fixed, model, streaming=True, frames=shape.frames)
        nj.export(free, model, streaming=True)
        size = onnxruntime.InferenceSession(fixed).get_inputs()[-1].shape[-1]
        feeds = {
            fixed: {"state": np.zeros((1, shape.rows, size), np.float32)},
            free: {"lengths": np.full(shape.rows, shape.frames, np.int32)} | stream.state,
        }
        feed = {"x": piece} | peer.first_state()
        other = in_onnx_runtime(exported(peer, feed, theirs), feed, 1)
        runs = [in_onnx_runtime(path, {"input1": piece} | own, 1) for path, own in feeds.items()]
    return [f"{close_ratio(run, other):.2f}" for run in runs]


def least_seconds(call: Callable[[], Any]) -> float:
    return min(durations(call))


@functools.cache
def reader() -> Callable[[int, int, int], None]:
    """`(address, bytes, repeats)`, in machine code that does nothing but load vectors."""
    host, code = target.host(), Code(Module(), "reader", [POINTER, INT64, INT64], is_exported=True)
    start, size, repeats = code.parameters
    lanes = 4 * host.lanes(INT32)
    total = code.slot(code.constant(0, INT32, lanes))
    with code.loop(0, repeats), code.loop(0, size - 4 * lanes, 4 * lanes) as offset:
        total.set(total.get() + code.load(code.at(start, offset), INT32, lanes))
    code.store(start, total.get())
    address = machine.load(str(code.module), code.name, host).address
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(address)


def reading_seconds(weights: int) -> float:
    """For that many float32, again and again, where each thread's cache may keep its own share."""
    repeats = max(2, 200_000_000 // weights)

    def read(share: np.ndarray) -> None:
        reader()(share.ctypes.data, share.nbytes, repeats)

    def on(threads: int) -> float:
        shares = [calls.for_weights(4 * weights // threads) for _ in range(threads)]
        for share in shares:
            share[:] = 1
        with ThreadPoolExecutor(threads) as pool:
            return least_seconds(lambda: list(pool.map(read, shares))) / repeats

    return min(map(on, THREADS))


@functools.cache
def products_a_second() -> float:
    """Multiplications of float32 in ONNX Runtime, by packed weights that fit a cache."""
    rows, width = 2048, 256
    feed = {"x": np.ones((rows, width), np.float32)}
    with tempfile.TemporaryDirectory() as folder:
        path = exported(nn.Linear(width, width, bias=False), feed, Path(folder, "product.onnx"))
        seconds = min(least_seconds(in_onnx_runtime(path, feed, threads)) for threads in THREADS)
    return rows * width * width / seconds


def limit_cells(shape: Shape, ms: float) -> list[str]:
    reading = reading_seconds(shape.multiplied_weights) * 1e3
    products = shape.multiplied_weights * shape.frames * shape.rows / products_a_second() * 1e3
    return [f"{reading:.3g}", f"{products:.3g}", f"{ms / max(reading, products):.1f}"]


def ratio(times: dict[str, Latency], theirs: Iterable[str], own: Iterable[str]) -> float:
    return min(times[name].median for name in theirs) / min(times[name].median for name in own)


def print_speeds(shapes: dict[str, Shape]) -> None:
    times: dict[str, dict[str, Latency]] = {}

    def measured(name: str) -> list[Any]:
        with tempfile.TemporaryDirectory() as folder:
            times[name] = race([*ours(shapes[name]), *peers(shapes[name], Path(folder))])
        return [name, *(times[name][who] for who in OURS + PEERS)]

    title = "Milliseconds a call: the median (and the 99th percentile)"
    print_table(title, ["Shape", *OURS, *PEERS], map(measured, shapes))

    ratios = {
        name: [ratio(own, [RUNTIME, "OpenVINO f32"], OURS[:1]), ratio(own, PEERS, OURS)]
        for name, own in times.items()
    }
    columns = list(zip(*ratios.values(), strict=True))
    ratios |= {"geometric mean": list(map(statistics.geometric_mean, columns))}
    ratios |= {"worst": list(map(min, columns))}
    print_table(
        "The best peer's time over ours",
        ["Shape", "float32 against float32", "fastest against fastest"],
        ([name, *(f"{value:.2f}" for value in own)] for name, own in ratios.items()),
    )
    print_table(
        f"The limit in float32, in milliseconds, at {2e-9 * products_a_second():.0f} GFLOP/s",
        ["Shape", "Reading the weights", "Doing the products", "Our time over the larger"],
        ([name, *limit_cells(shapes[name], own[OURS[0]].median)] for name, own in times.items()),
    )
    print_table(
        "Our streaming exports in ONNX Runtime: their time over that of PyTorch's",
        ["Shape", "With `frames`", "For any piece"],
        ([name, *export_ratios(shape)] for name, shape in shapes.items()),
    )


def weight_bytes(shape: Shape) -> list[str]:
    model = shape.model()
    texts = (model.stream(shape.rows, precision=own).describe() for own in PRECISIONS)
    counts = [int(re.findall(r"weights: ([\d,]+) bytes", t)[0].replace(",", "")) for t in texts]
    return [f"{count:,} ({count / counts[0]:.2f})" for count in counts]


def resident_sizes(shape: Shape, marks: Iterable[int]) -> Iterator[list[str]]:
    stream, piece, done = shape.model().stream(shape.rows), shape.piece(), 0
    for mark in marks:
        for _ in range(mark - done):
            stream(piece)
        done = mark
        yield [f"{done:,}", f"{psutil.Process().memory_info().rss / 2**20:.2f}"]


def print_memory(shapes: dict[str, Shape]) -> None:
    print_table(
        "Bytes of a stream's weights (and their share of float32's)",
        ["Shape", *PRECISIONS],
        ([name, *weight_bytes(shape)] for name, shape in shapes.items()),
    )
    print_table(
        "The memory of the process, while the amp takes one frame a call",
        ["Calls", "Resident MiB"],
        resident_sizes(SHAPES["amp"]._replace(frames=1), [1000, 10_000, 100_000, 1_000_000]),
    )


def main(names: list[str]) -> None:
    if unknown := set(names) - set(SHAPES):
        sys.exit(f"There is no shape {min(unknown)!r}. Choose from {', '.join(SHAPES)}.")
    logging.disable(logging.WARNING)  # the quantiser's advice would land inside the table
    shapes = {name: SHAPES[name] for name in names or SHAPES}
    print_speeds(shapes)
    print_memory(shapes)


if __name__ == "__main__":
    main(sys.argv[1:])
