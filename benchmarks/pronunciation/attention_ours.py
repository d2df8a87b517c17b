"""Letters to sounds by an encoder-decoder with attention, with nerv_jax."""

import jax
import optax

import nerv_jax as nj
from benchmarks.pronunciation.task import BATCH, CLIP, EMBED, HIDDEN, LETTERS, LONGEST, RATE, SOUNDS

L = nj.layers


def run(words, sounds, test_words, epochs, seed):
    layers = {
        "letters": L.Embedding(LETTERS, EMBED, init_scale=3**0.5),
        "encoder": L.Bidirectional(L.LSTM(EMBED, HIDDEN // 2)),
        "sounds": L.Embedding(SOUNDS, EMBED, init_scale=3**0.5),
        "decoder": L.LSTM(EMBED, HIDDEN),
        "look": L.Attention(HIDDEN, HIDDEN, "dot"),
        "head": nj.sequential(
            mix=L.Affine((HIDDEN, HIDDEN), HIDDEN), tanh=L.Tanh(), out=L.Affine(HIDDEN, SOUNDS)
        ),
        "loss": L.SoftmaxCrossEntropy(),
    }
    connections = [
        ("<input>[1]", "letters"), ("letters", "encoder"),
        ("<input>[2]", "sounds"), ("sounds", "decoder"),
        ("decoder", "look.query"), ("encoder", "look.keys"), ("encoder", "look.values"),
        ("decoder", "head[1]"), ("look", "head[2]"),
        ("head", "loss[1]"), ("<input>[3]", "loss[2]"), ("loss", "<output>[1]"),
    ]  # fmt: skip
    network = nj.Network(layers, connections, axes={"<input>[1]": "letters"})
    inputs = [(word, [0, *ids]) for word, ids in zip(words, sounds, strict=True)]
    data = nj.batch_sequences(inputs, [[*ids, 0] for ids in sounds], BATCH, seed=seed)
    rate = optax.cosine_decay_schedule(RATE, epochs * len(data))
    trainer = nj.Trainer(network, nj.optim.adam(rate, clip_norm=CLIP))
    state, _ = trainer.fit(trainer.init(jax.random.key(seed)), data, epochs=epochs)
    model, count = trainer.model(state), len(test_words)
    return nj.generate(model, test_words, start=0, end=0, max_length=LONGEST, batch_size=count)
