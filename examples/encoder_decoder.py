"""An encoder-decoder with attention learns to reverse its input, and is decoded by beam search."""

import jax
import numpy as np

import nerv_jax as nj

L, rng, START, END = nj.layers, np.random.default_rng(0), 0, 1
sources = [rng.integers(2, 10, rng.integers(2, 7)) for _ in range(1100)]
targets = [source[::-1] for source in sources]
inputs = [(source, [START, *ids]) for source, ids in zip(sources, targets, strict=True)]
labels = [[*ids, END] for ids in targets]

layers = {
    "read": L.Embedding(10, 16, init_scale=1.0),
    "encoder": L.Bidirectional(L.GRU(16, 16)),
    "embed": L.Embedding(10, 16, init_scale=1.0),
    "join": L.Concat((16, 32)),
    "decoder": L.GRU(48, 32),
    "attention": L.Attention(32, 32, "dot"),
    "out": L.Affine((32, 32), 10),
    "loss": L.SoftmaxCrossEntropy(),
}
connections = [
    ("<input>[1]", "read"), ("read", "encoder"),
    ("<input>[2]", "embed"), ("embed", "join[1]"), ("join", "decoder"),
    ("attention", "join[2]", 1),  # the decoder reads the context of the step before
    ("decoder", "attention.query"), ("encoder", "attention.keys"), ("encoder", "attention.values"),
    ("decoder", "out[1]"), ("attention", "out[2]"),
    ("out", "loss[1]"), ("<input>[3]", "loss[2]"), ("loss", "<output>[1]"),
]  # fmt: skip
network = nj.Network(layers, connections, axes={"<input>[1]": "source"})

errors = nj.ErrorRate(start=START, end=END, max_length=8)
trainer = nj.Trainer(network, nj.optim.adam(0.01, clip_norm=5.0), metrics={"errors": errors})
train = nj.batch_sequences(inputs[:1000], labels[:1000])
valid = nj.batch_sequences(inputs[1000:], labels[1000:])
state, history = trainer.fit(trainer.init(jax.random.key(0)), train, valid, epochs=12)

(found,) = nj.generate(trainer.model(state), [[2, 3, 5, 7]], start=START, end=END, beam=4)
print(history[-1].valid_metrics, found)
assert history[-1].valid_metrics["errors"] < 0.05 and found.tolist() == [7, 5, 3, 2]
