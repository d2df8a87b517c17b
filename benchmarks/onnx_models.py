"""Published models against ONNX Runtime: `python -m benchmarks.onnx_models FOLDER`.

The folder has ONNX files, a `noisy_speech.wav` of 16 kHz, and a `manifest.json`: a list with each
"file", the options of `onnx_model`, and its "feed" ("samples", "magnitudes" or "spectrum"). Both
sides take a frame of the recording a call, give NumPy arrays, and carry the state.
"""

import itertools
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from scipy.io import wavfile

import nerv_jax as nj
from benchmarks.races import print_table, race

_TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": np.bool_}


class Published:
    def __init__(self, folder: Path, entry: dict[str, Any]) -> None:
        self.path = folder / entry["file"]
        self.options = {name: entry.get(name, {}) for name in ("state", "fixed", "shapes")}
        self.model = nj.onnx_model(self.path, **self.options)
        (port,) = self.model.network.layers["graph"].input_ports()
        self.port, self.frames = port.name, frames_of(folder, entry["feed"], port.width)

    def in_onnx_runtime(self, threads: int) -> Callable[[np.ndarray], np.ndarray]:
        """A stream of the first output."""
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 3
        session, feed = onnxruntime.InferenceSession(self.path, settings), {}
        state, fixed, shapes = self.options.values()
        for own in session.get_inputs():
            shape = shapes.get(own.name, [n if isinstance(n, int) else 1 for n in own.shape])
            feed[own.name] = np.full(shape, fixed.get(own.name, 0), _TYPES[own.type])
        names, piece = [session.get_outputs()[0].name, *state.values()], feed[self.port]

        def call(frame: np.ndarray) -> np.ndarray:
            feed[self.port] = frame.reshape(piece.shape)
            y, *following = session.run(names, feed)
            feed.update(zip(state, following, strict=True))
            return y

        return call

    def expected(self) -> np.ndarray:
        return np.array([y.ravel() for y in map(self.in_onnx_runtime(1), self.frames)])


def frames_of(folder: Path, feed: str, width: int) -> np.ndarray:
    sound = wavfile.read(folder / "noisy_speech.wav")[1].astype(np.float32) / 2**15
    size = {"samples": width, "magnitudes": 2 * width - 2, "spectrum": width - 2}[feed]
    frames = np.lib.stride_tricks.sliding_window_view(sound, size)[:: min(512, size * 8 // 9)]
    if feed != "samples":
        bins = np.fft.rfft(frames * np.hanning(size) ** (0.5 * (feed == "spectrum")))
        frames = abs(bins) if feed == "magnitudes" else np.stack([bins.real, bins.imag], -1)
    return frames.reshape(-1, width).astype(np.float32)


def measured(own: Published) -> list[Any]:
    def feeding(call: Callable[[np.ndarray], Any]) -> Callable[[], Any]:
        pieces = itertools.cycle(list(own.frames[:, None]))
        return lambda: call(next(pieces))

    streams = {name: own.model.stream(precision=name) for name in ("float32", "int8")}
    expected = own.expected()
    errors = [abs(s(own.frames) - expected).max() / np.ptp(expected) for s in streams.values()]
    contenders = [(name, feeding(stream)) for name, stream in streams.items()]
    times = race(contenders + [("peer", feeding(own.in_onnx_runtime(n))) for n in (1, 2)])
    ratio = times["peer"].median / times["float32"].median
    return [own.path.stem, *times.values(), *(f"{error:.1g}" for error in errors), round(ratio, 2)]


def main(folder: Path) -> None:
    entries = json.loads((folder / "manifest.json").read_text())
    rows = [measured(Published(folder, entry)) for entry in entries]
    print_table(
        "Milliseconds a frame: the median (and the 99th percentile). Errors over the range",
        ["Model", "float32", "int8", "ONNX Runtime", "Error", "Error in int8", "Ratio"],
        rows,
    )
    print(f"\nThe geometric mean is {statistics.geometric_mean(row[-1] for row in rows):.2f}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
