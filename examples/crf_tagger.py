"""A BiLSTM-CRF tagger that finds names, and the F1 of its spans as a metric of your own."""

import re

import jax
import numpy as np

import nerv_jax as nj

# Words 0 to 4 are titles. One word after a title is a name, or two if the second is above 14.
TAGS, rng = "OBI", np.random.default_rng(0)
sentences = [rng.integers(20, size=rng.integers(3, 9)) for _ in range(600)]


def tagged(words):
    tags = np.zeros(len(words), int)
    tags[1:][(words[:-1] < 5) & (words[1:] >= 5)] = 1
    tags[1:][(tags[:-1] == 1) & (words[1:] > 14)] = 2
    return tags


def spans(lists):
    lines = enumerate("".join(TAGS[tag] for tag in tags) for tags in lists)
    return {(n, name.span()) for n, line in lines for name in re.finditer("BI*", line)}


def f1(hypotheses, references):
    found, wanted = spans(hypotheses), spans(references)
    return 2 * len(found & wanted) / (len(found) + len(wanted))


tags = [tagged(words) for words in sentences]
train = nj.batch_sequences(sentences[:500], tags[:500])
valid = nj.batch_sequences(sentences[500:], tags[500:])
network = nj.sequential(
    embed=nj.layers.Embedding(20, 8),
    lstm=nj.layers.Bidirectional(nj.layers.LSTM(8, 16)),
    out=nj.layers.Affine(32, 3),
    crf=nj.layers.CRF(3),
)
metrics = {"f1": nj.SequenceMetric(f1)}
trainer = nj.Trainer(network, nj.optim.adam(0.03), metrics=metrics, monitor="max f1")
state, history = trainer.fit(trainer.init(jax.random.key(0)), train, valid, epochs=12, patience=3)

(path,) = nj.predict_labels(trainer.model(state), [[9, 2, 7, 17, 17]])  # by Viterbi
print(history[-1].valid_metrics, best := "".join(TAGS[tag] for tag in path))
assert history[-1].valid_metrics["f1"] > 0.95 and best == "OOBIO"
