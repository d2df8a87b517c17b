"""A multi-step forecaster in two ways: the whole horizon at once, and step by step."""

import jax
import numpy as np

import nerv_jax as nj

L, rng = nj.layers, np.random.default_rng(0)
phases, speeds = rng.uniform(0, 7, (600, 1)), rng.uniform(0.4, 0.8, (600, 1))
waves = np.sin(phases + speeds * np.arange(24))[..., None]  # [series, time, 1]
past, future = waves[:, :16], waves[:, 16:, 0]


def trained(data, **layers):
    network = nj.sequential(gru=L.GRU(1, 32), **layers, loss=L.SquaredError())
    trainer = nj.Trainer(network, nj.optim.adam(0.01))
    return trainer.model(trainer.fit(trainer.init(jax.random.key(0)), data, epochs=20)[0])


# The last state gives all eight values.
windows = nj.batch_sequences(past[:500], future[:500], labels="sequence")
at_once = trained(windows, last=L.Pool("last"), out=L.Affine(32, 8)).predict(past[500:])

# Each frame gives the next, and the model then reads its own forecasts.
model = trained(nj.batch_sequences(waves[:500, :-1], waves[:500, 1:]), out=L.Affine(32, 1))
in_steps = nj.generate(model, prompts=past[500:], max_length=8)

errors = [np.mean((np.squeeze(found) - future[500:]) ** 2) for found in (at_once, in_steps)]
print("mean squared errors:", *errors)
assert max(errors) < 0.1 * future.var()
