"""Train a detector of voiced sound in noise, and export it for `wav.c` and `index.html`."""

from pathlib import Path

import jax
import numpy as np
import optax
from scipy.io import wavfile

import nerv_jax as nj  # pip install ".[wasm]"

RATE, HOP = 16_000, 160
rng, folder = np.random.default_rng(0), Path(__file__).parent


def recording(frames):
    """Frames of 10 ms in which a buzz comes and goes, and for each whether it is there."""
    voiced = np.cumsum(rng.random(frames) < 0.04) % 2
    phase = 2 * np.pi * rng.uniform(90, 260) / RATE * np.arange(frames * HOP).reshape(-1, HOP)
    buzz = sum(np.sin(k * phase) / k for k in range(1, 9)) * voiced[:, None]
    sound = (buzz + rng.normal(0, rng.uniform(0.1, 0.8), buzz.shape)) * 10 ** rng.uniform(-2, -0.7)
    return sound.astype(np.float32), voiced


network = nj.sequential(
    spectrum=nj.layers.STFT(256, HOP, output="power"),
    bands=nj.layers.MelBank(256, 20, RATE, log_floor=1e-6),
    norm=nj.layers.LayerNorm(20),
    gru=nj.layers.GRU(20, 16),
    out=nj.layers.Affine(16, 1),
)
trainer = nj.Trainer(
    network,
    optax.adam(0.02),
    loss=lambda logits, voiced, mask: optax.sigmoid_binary_cross_entropy(logits[..., 0], voiced),
)
sounds, labels = zip(*(recording(50) for _ in range(128)), strict=True)
train = nj.batch_sequences(sounds, labels, batch_size=16)
state, _ = trainer.fit(trainer.init(jax.random.key(0)), train, epochs=8)
model = trainer.model(state)

sound, voiced = recording(500)
accuracy = np.mean((model(sound)[:, 0] > 0) == voiced)
print(f"{accuracy:.0%} of the frames of sample.wav are right.")
assert accuracy > 0.9

wavfile.write(folder / "sample.wav", RATE, np.int16(32767 * sound.ravel().clip(-1, 1)))
nj.export(folder / "model.c", model, overwrite=True)
nj.export(folder / "model.wasm", model, overwrite=True)
