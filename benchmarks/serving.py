"""Serving against ONNX Runtime and PyTorch: `python -m benchmarks.serving [WORKLOAD ...]`.

The contenders take turns, and each leaves its threads time to fall asleep before the next.
"""

import io
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnxruntime
import torch
from torch import nn

import nerv_jax as nj

ROUNDS = 7
REST_SECONDS = 0.1
OURS, RUNTIME, TORCH, EXPORTED = "nerv_jax", "ONNX Runtime", "PyTorch", "our export"

Calls = dict[str, Callable[[], Any]]


class Peer(nn.Module):
    def __init__(self, first: nn.Module, dim_in: int, hidden: int, dim_out: int) -> None:
        super().__init__()
        self.first, self.lstm = first, nn.LSTM(dim_in, hidden, 2)
        self.out = nn.Linear(hidden, dim_out)

    def forward(self, x: Any, *state: Any) -> tuple[Any, ...]:
        y, after = self.lstm(self.first(x), state or None)
        return self.out(y), *after[: len(state)]


def detector() -> tuple[nj.Model, Peer]:
    layers = nj.layers
    network = nj.sequential(
        lower=layers.LSTM(40, 128), upper=layers.LSTM(128, 128), out=layers.Affine(128, 8)
    )
    return nj.Model(network, network.init(jax.random.key(0))), Peer(nn.Identity(), 40, 128, 8)


def carrying(step: Callable[..., Any], *first: Any) -> Callable[[], Any]:
    """Calls of `step(*state) -> (output, *state)`, each on the state that the last one gave."""
    state = list(first)

    def call() -> Any:
        output, *state[:] = step(*state)
        return np.asarray(output)

    return call


def peers(peer: Peer, x: np.ndarray, *state: np.ndarray) -> Calls:
    tensors, names = tuple(map(torch.from_numpy, (x, *state))), ["x", "h", "c"][: 1 + len(state)]
    with warnings.catch_warnings(action="ignore"), io.BytesIO() as file:
        torch.onnx.export(peer, tensors, file, input_names=names, dynamo=False)
        session = onnxruntime.InferenceSession(file.getvalue())
    return {
        RUNTIME: carrying(
            lambda *own: session.run(None, dict(zip(names, (x, *own), strict=True))), *state
        ),
        TORCH: carrying(lambda *own: peer(tensors[0], *own), *tensors[1:]),
    }


def exported(model: nj.Model, x: np.ndarray, state: dict[str, np.ndarray]) -> Callable[[], Any]:
    with tempfile.TemporaryDirectory() as folder:
        nj.export(Path(folder, "model.onnx"), model, streaming=bool(state))
        session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
    given, names = {"input1": x, "lengths": np.int32([len(x)])}, sorted(state)
    return carrying(
        lambda *own: session.run(None, given | dict(zip(names, own, strict=True))),
        *map(state.get, names),
    )


def stream() -> tuple[Calls, int]:
    (model, peer), zeros = detector(), np.zeros((2, 1, 128), np.float32)
    x = np.random.default_rng(0).standard_normal((1, 1, 40), np.float32)
    feed = model.stream()
    ours = {OURS: lambda: feed(x[:, 0]), EXPORTED: exported(model, x, feed.state)}
    return ours | peers(peer, x, zeros, zeros), 300


def token() -> tuple[Calls, int]:
    network = nj.language_model(10_000, 200, dropout=0.0)
    model, zeros = nj.Model(network, network.init(jax.random.key(0))), np.zeros((2, 1, 200), "f4")
    peer = Peer(nn.Embedding(10_000, 200), 200, 200, 10_000)
    ours = {OURS: carrying(lambda carry: nj.next_token(model, [3], carry), None)}
    return ours | peers(peer, np.full((1, 1), 3), zeros, zeros), 150


def utterance() -> tuple[Calls, int]:
    model, peer = detector()
    x = np.random.default_rng(0).standard_normal((1024, 1, 40), np.float32)
    return {OURS: lambda: model(x[:, 0]), EXPORTED: exported(model, x, {})} | peers(peer, x), 10


def race(calls: Calls, count: int) -> dict[str, np.ndarray]:
    """Milliseconds `[round, call]` of each contender, after a round that warms it up."""
    times = {name: np.zeros((ROUNDS + 1, count)) for name in calls}
    with torch.inference_mode():
        for turn in range(ROUNDS + 1):
            for name, call in calls.items():
                time.sleep(REST_SECONDS)
                for number in range(count):
                    start = time.perf_counter()
                    call()
                    times[name][turn, number] = (time.perf_counter() - start) * 1e3
    return {name: own[1:] for name, own in times.items()}


def main(names: list[str]) -> None:
    workloads, ratios = {work.__name__: work for work in (stream, token, utterance)}, []
    print(f"| ms a call (99th percentile) | {OURS} | {RUNTIME} | {TORCH} | ratio | {EXPORTED} |")
    print("|---|---|---|---|---|---|")
    for name in names or workloads:
        times = race(*workloads[name]())
        means = {who: np.median(own.mean(axis=1)) for who, own in times.items()}
        shown = {who: f"{means[who]:.3g} ({np.percentile(times[who], 99):.3g})" for who in times}
        ratios.append(min(means[RUNTIME], means[TORCH]) / means[OURS])
        cells = [name, shown[OURS], shown[RUNTIME], shown[TORCH], f"{ratios[-1]:.2f}"]
        print("|", " | ".join([*cells, shown.get(EXPORTED, "")]), "|", flush=True)
    print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
