"""A linear cell: minGRU, whose gates ignore the state, so that all steps run in parallel."""

import jax

import nerv_jax as nj


def gates(update, candidate):
    share = jax.nn.sigmoid(update)
    return 1 - share, share * candidate


def min_gru(dim_in, hidden):
    return nj.sequential(
        project=nj.layers.Affine(dim_in, 2 * hidden),
        split=nj.layers.Split((hidden, hidden)),
        gates=nj.layers.Lambda(gates, (hidden, hidden), (hidden, hidden)),
        scan=nj.layers.LinearRecurrence(hidden),
    )


text = "the cat sat on the mat\nthe dog ate the bone\n" * 100
vocabulary = nj.Vocabulary.build(text)
network = nj.language_model(len(vocabulary), 32, num_layers=2, cell=min_gru, dropout=0.0)
trainer = nj.Trainer(network, nj.optim.adam(0.02))
data = nj.chunk_stream(vocabulary.encode(text), batch_size=4, chunk_size=10)
state, history = trainer.fit(trainer.init(jax.random.key(0)), data, epochs=4)
print(history[-1].train_perplexity)
assert history[-1].train_perplexity < 1.1  # a model without memory cannot get below 1.7
