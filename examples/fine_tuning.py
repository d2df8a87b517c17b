"""Fine-tuning: keep a trained recurrent layer as it is, and train a new head on it."""

import jax
import numpy as np

import nerv_jax as nj
from nerv_jax.layers import LSTM, Affine, SoftmaxCrossEntropy, SquaredError

x = np.random.default_rng(0).normal(size=(4001, 1))
previous, x = x[:-1], x[1:]

recall = nj.sequential(lstm0=LSTM(1, 16), out=Affine(16, 1), loss=SquaredError())
trainer = nj.Trainer(recall, nj.optim.adam(0.02))
data = nj.chunk_stream(x, 8, 10, targets=previous)
trained, _ = trainer.fit(trainer.init(jax.random.key(0)), data, epochs=3)

classify = nj.sequential(lstm0=LSTM(1, 16), head=Affine(16, 2), loss=SoftmaxCrossEntropy())
tuner = nj.Trainer(classify, nj.optim.adam(0.1, weight_decay=0.01), frozen="lstm0.*")
state = tuner.init(jax.random.key(1), params=trained.params.select("lstm0.*"))
print("new parameters:", state.drawn)
signs = nj.chunk_stream(x, 8, 10, targets=(previous[:, 0] > 0).astype(int))
state, history = tuner.fit(state, signs, epochs=3)

assert state.drawn == ("head.bias", "head.weight")
assert state.params.select("lstm0.*") == trained.params.select("lstm0.*")
assert history[-1].train_loss < 0.2  # guessing gives 0.69
