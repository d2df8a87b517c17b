"""A label a sequence, with a focal loss and a metric of your own: does the signal rise or fall?"""

import jax
import numpy as np
import optax

import nerv_jax as nj

rng = np.random.default_rng(0)
labels = rng.integers(2, size=300)
ramps = [np.linspace(-1, 1, rng.integers(9, 17))[:, None] * (2 * up - 1) for up in labels]
signals = [ramp + rng.normal(0, 0.3, ramp.shape) for ramp in ramps]

network = nj.sequential(
    rnn=nj.layers.Bidirectional(nj.layers.GRU(1, 8)),
    pool=nj.layers.Pool("max"),
    out=nj.layers.Affine(16, 1),
)
trainer = nj.Trainer(
    network,
    optax.adam(0.03),
    loss=lambda logits, labels, mask: optax.sigmoid_focal_loss(logits[:, 0], labels),
    metrics={"accuracy": lambda logits, labels, mask: (logits[:, 0] > 0) == labels},
)
train = nj.batch_sequences(signals[:200], labels[:200], batch_size=16)
state, history = trainer.fit(trainer.init(jax.random.key(0)), train, epochs=5)
logits = np.concatenate(trainer.model(state).predict(signals[200:]))
print(history[-1].train_metrics)
assert np.mean((logits > 0) == labels[200:]) > 0.95
