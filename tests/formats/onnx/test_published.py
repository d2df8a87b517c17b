"""Published models on real speech, from the folder that NERV_JAX_ONNX_MODELS names."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest

import nerv_jax as nj
from benchmarks.onnx_models import Published

FOLDER = Path(os.environ.get("NERV_JAX_ONNX_MODELS", "absent"))
ENTRIES = json.loads((FOLDER / "manifest.json").read_text()) if FOLDER.is_dir() else []
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("entry", ENTRIES, ids=[entry["file"] for entry in ENTRIES])
def test_it_matches_onnx_runtime_over_the_whole_recording(entry):
    own = Published(FOLDER, entry)
    stream, expected = own.model.stream(), own.expected()
    assert stream.describe().startswith("one native kernel")
    assert abs(stream(own.frames) - expected).max() < 1e-4 * np.ptp(expected)


@pytest.mark.parametrize("entry", [own for own in ENTRIES if "vad" in own["file"]])
def test_a_detector_bears_int8_and_learns(entry):
    own = Published(FOLDER, entry)
    model, before = own.model, own.expected()
    assert abs(model.stream(precision="int8")(own.frames) - before).max() < 0.05
    trainer = nj.Trainer(
        model.network, nj.optim.adam(1e-4), loss=lambda y, t, _: ((y - t) ** 2)[..., 0]
    )
    data = nj.batch_sequences([own.frames[:64]], [1 - before[:64].round()])
    history = trainer.fit(trainer.init(jax.random.key(0), model.params), data, epochs=5)[1]
    assert history[-1].train_loss < history[0].train_loss
