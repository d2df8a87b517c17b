"""A new cell: the Mogrifier LSTM, whose input and state gate each other before each step."""

import jax
import jax.numpy as jnp

import nerv_jax as nj


def step(p, state, x):
    h, c = state
    x = 2 * jax.nn.sigmoid(h @ p["q"]) * x
    h = 2 * jax.nn.sigmoid(x @ p["r"]) * h
    i, f, g, o = jnp.split(x @ p["w"] + h @ p["u"] + p["b"], 4, axis=-1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (h, c), h


shapes = {"q": (32, 32), "r": (32, 32), "w": (32, 128), "u": (32, 128), "b": (128,)}
mogrifier = nj.layers.Recurrent(step, 32, 32, shapes, state=(32, 32))

text = "the cat sat on the mat\nthe dog ate the bone\n" * 100
vocabulary = nj.Vocabulary.build(text)
network = nj.language_model(len(vocabulary), 32, num_layers=1, cell=mogrifier, dropout=0.0)
trainer = nj.Trainer(network, nj.optim.adam(0.02))
data = nj.chunk_stream(vocabulary.encode(text), batch_size=4, chunk_size=10)
state, history = trainer.fit(trainer.init(jax.random.key(0)), data, epochs=4)
print(history[-1].train_perplexity)
assert history[-1].train_perplexity < 1.1  # a model without memory cannot get below 1.7
