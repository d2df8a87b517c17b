"""The models on which an export meets our own stream and onnxruntime-web."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

import nerv_jax as nj
from benchmarks import serving
from benchmarks.standalone.timing import FOLDER


class Case(NamedTuple):
    """A call brings `piece` to the model, and `feeds` to the peer's file."""

    name: str
    model: nj.Model
    piece: np.ndarray
    peer: Path
    feeds: dict[str, np.ndarray]


def shapes() -> Iterator[Case]:
    """Those of `benchmarks.serving` that have one row. The peer runs PyTorch's export."""
    for name, shape in serving.SHAPES.items():
        if shape.rows == 1:
            peer = serving.Peer(shape)
            feeds = {"x": shape.piece()} | peer.first_state()
            path = serving.exported(peer, feeds, FOLDER / f"{name}.onnx")
            yield Case(name, shape.model(), shape.piece()[:, 0], path, feeds)


def files(manifest: Path) -> Iterator[Case]:
    """Each entry has a `file`, and the options of `onnx_model`. A call brings one frame."""
    for entry in json.loads(manifest.read_text()):
        path = manifest.with_name(entry["file"])
        options = {key: entry.get(key, {}) for key in ("state", "fixed", "shapes")}
        feeds, random = {}, np.random.default_rng(0)
        for given in onnxruntime.InferenceSession(path).get_inputs():
            size = options["shapes"].get(given.name, given.shape)
            size = [n if isinstance(n, int) else 1 for n in size]
            if given.name in options["fixed"]:
                feeds[given.name] = np.asarray(options["fixed"][given.name])
            elif given.name in options["state"]:
                feeds[given.name] = np.zeros(size, np.float32)
            else:
                piece = feeds[given.name] = random.random(size, np.float32)
        yield Case(path.stem, nj.onnx_model(path, **options), piece.reshape(1, -1), path, feeds)
