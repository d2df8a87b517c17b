"""A CTC recogniser: each of four sounds is a noisy tone of any length, and no frame is labelled."""

import jax
import numpy as np

import nerv_jax as nj

rng = np.random.default_rng(0)
transcripts = [rng.integers(1, 5, rng.integers(0, 5)) for _ in range(600)]  # 0 is the blank


def spoken(labels):
    tones = [tone for label in labels for tone in [label] * rng.integers(1, 3) + [0]]
    tones += [0] * max(0, 9 - len(tones))
    return np.eye(5)[tones] + rng.normal(0, 0.15, (len(tones), 5))


recordings = [spoken(labels) for labels in transcripts]
train = nj.batch_sequences(recordings[:500], transcripts[:500], labels="free")
valid = nj.batch_sequences(recordings[500:], transcripts[500:], labels="free")

network = nj.sequential(
    rnn=nj.layers.Bidirectional(nj.layers.GRU(5, 16)),
    out=nj.layers.Affine(32, 5),
    ctc=nj.layers.CTC(5),
)
trainer = nj.Trainer(network, nj.optim.adam(0.03), metrics={"errors": nj.ErrorRate()})
state, history = trainer.fit(trainer.init(jax.random.key(0)), train, valid, epochs=6)
print("greedy:", [round(report.valid_metrics["errors"], 3) for report in history])

found = nj.predict_labels(trainer.model(state), recordings[500:], beam=4)
print("beam search:", errors := nj.ErrorRate()(found, transcripts[500:]))
assert errors < 0.05
