"""Letters to sounds by CTC, with nerv_jax."""

import jax
import optax

import nerv_jax as nj
from benchmarks.pronunciation.task import BATCH, CLIP, EMBED, HIDDEN, LETTERS, RATE, SOUNDS

L = nj.layers


def run(words, sounds, test_words, epochs, seed):
    network = nj.sequential(
        embed=L.Embedding(LETTERS, EMBED, init_scale=3**0.5),
        lstm=L.Bidirectional(L.LSTM(EMBED, HIDDEN)),
        out=L.Affine(2 * HIDDEN, SOUNDS),
        ctc=L.CTC(SOUNDS),
    )
    data = nj.batch_sequences(words, sounds, BATCH, labels="free", seed=seed)
    rate = optax.cosine_decay_schedule(RATE, epochs * len(data))
    trainer = nj.Trainer(network, nj.optim.adam(rate, clip_norm=CLIP))
    state, _ = trainer.fit(trainer.init(jax.random.key(seed)), data, epochs=epochs)
    return nj.predict_labels(trainer.model(state), test_words, batch_size=BATCH)
