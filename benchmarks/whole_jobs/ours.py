"""One job with nerv_jax. It prints the last validation loss, and a first prediction."""

import sys

import jax
import optax

import nerv_jax as nj
from benchmarks.whole_jobs.jobs import JOBS, RATE, data


def squared_error(outputs, targets, mask):
    return ((outputs - targets) ** 2).mean(-1)


job, L = JOBS[sys.argv[1]], nj.layers
layers, width = {}, job.inputs
for number in range(job.layers):
    cell = getattr(L, job.cell)(width, job.width)
    layers[f"cell{number}"] = L.Bidirectional(cell) if job.classes else cell
    width = job.width * (1 + job.classes)
layers |= {"pool": L.Pool("mean")} if job.classes else {}
layers["out"] = L.Affine(width, job.outputs)
layers |= {"loss": L.SoftmaxCrossEntropy()} if job.classes else {}

xs, ys = data(job)
valid = nj.batch_sequences(xs[: job.batch], ys[: job.batch], job.batch)
train = nj.batch_sequences(xs[job.batch :], ys[job.batch :], job.batch)
loss = None if job.classes else squared_error
trainer = nj.Trainer(nj.sequential(**layers), optax.adam(RATE), loss=loss)
state, history = trainer.fit(trainer.init(jax.random.key(0)), train, valid, epochs=job.epochs)
print(history[-1].valid_loss, trainer.model(state)(xs[0]).sum())
