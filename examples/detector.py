"""Train a detector of a hum in noise, stream it, export it, and run the file in ONNX Runtime."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import onnxruntime  # pip install ".[onnx]" onnxruntime
import optax

import nerv_jax as nj

rng = np.random.default_rng(0)


def recording(frames):
    """Frames of 8 samples, and for each whether it hums."""
    hums = np.cumsum(rng.random(frames) < 0.03) % 2
    wave = np.sin(0.9 * np.arange(8 * frames) + rng.uniform(0, 7)).reshape(frames, 8)
    return (wave * hums[:, None] + rng.normal(0, 0.7, wave.shape)).astype(np.float32), hums


network = nj.sequential(rnn=nj.layers.LSTM(8, 24), out=nj.layers.Affine(24, 1))
trainer = nj.Trainer(
    network,
    optax.adam(0.02),
    loss=lambda logits, hums, mask: optax.sigmoid_binary_cross_entropy(logits[..., 0], hums),
)
sounds, labels = zip(*(recording(64) for _ in range(256)), strict=True)
train = nj.batch_sequences(sounds, labels, batch_size=16)
state, _ = trainer.fit(trainer.init(jax.random.key(0)), train, epochs=8)
model = trainer.model(state)

sound, hums = recording(2000)
stream = model.stream()
logits = np.concatenate([stream(frame[None]) for frame in sound])
accuracy = np.mean((logits[:, 0] > 0) == hums)
print(f"Frame by frame, {accuracy:.0%} are right.")
assert accuracy > 0.9

with tempfile.TemporaryDirectory() as folder:
    nj.export(Path(folder, "detector.onnx"), model, streaming=True)
    session = onnxruntime.InferenceSession(Path(folder, "detector.onnx"))

# From here on, only NumPy and ONNX Runtime are needed. Zeros are the first state.
types = {"tensor(float)": np.float32, "tensor(int32)": np.int32}
memory = {
    given.name: np.zeros([1, *given.shape[1:]], types[given.type])
    for given in session.get_inputs()
    if given.name.startswith("state.")
}
wanted, pieces = ["output1", *(f"next_{name}" for name in memory)], []
for piece in np.array_split(sound, 130):
    feeds = {"input1": piece[:, None], "lengths": np.int32([len(piece)])}
    out, *after = session.run(wanted, feeds | memory)
    memory = dict(zip(memory, after, strict=True))
    pieces.append(out[:, 0])
difference = np.abs(np.concatenate(pieces) - logits).max()
print(f"ONNX Runtime differs by at most {difference:.1g}.")
assert difference < 1e-4
