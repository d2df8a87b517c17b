import collections
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

import nerv_jax as nj
from nerv_jax.errors import DataError, UsageError
from tests.support import L, normal, random_params


def all_labellings(logits):
    scores, totals = log_softmax(logits, axis=1), collections.defaultdict(lambda: -np.inf)
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        labels = tuple(k for k, _ in itertools.groupby(path) if k)
        totals[labels] = np.logaddexp(totals[labels], scores[range(len(path)), path].sum())
    return totals


@given(st.integers(0, 999), st.integers(1, 5))
def test_a_wide_beam_finds_the_likeliest_labels(seed, frames):
    totals = all_labellings(logits := normal(seed, frames, 3))
    assert tuple(nj.ctc_decode(logits, beam=64)) == max(totals, key=totals.get)


def test_the_beam_sums_the_paths_that_greedy_decoding_cannot():
    logits = np.log([[0.6, 0.4]] * 2)
    assert nj.ctc_decode(logits).tolist() == []
    assert nj.ctc_decode(logits, beam=2).tolist() == [1]
    assert nj.ctc_decode(logits[:, ::-1], blank=1, beam=2).tolist() == [0]
    assert nj.ctc_decode(logits[:0]).size == nj.ctc_decode(logits[:0], beam=2).size == 0


@pytest.fixture(scope="module", params=[("ab ", "char"), (["a", "ab", "b"], "word")])
def language(request):
    vocabulary = nj.Vocabulary(*request.param)
    network = nj.language_model(len(vocabulary), 4, num_layers=1)
    return nj.Model(network, random_params(network, scale=1.5)), vocabulary


@settings(max_examples=6)
@given(st.integers(0, 999))
def test_a_language_model_adds_its_score_of_the_line(language, seed):
    (model, vocabulary), symbols = language, "-ab "
    totals = all_labellings(logits := normal(seed, 4, 4))
    lines = ["".join(symbols[k] for k in labels) for labels in totals]
    ids = [np.r_[vocabulary.eos_id, vocabulary.encode_line(line)[0]] for line in lines]
    losses = model.predict([x[:-1] for x in ids], [x[1:] for x in ids], batch_size=128)
    for labels, line, loss in zip(totals, lines, losses, strict=True):
        tokens = vocabulary.split(line)
        spelling = sum(len(token) + 1 for token in tokens if token not in vocabulary) * np.log(4)
        totals[labels] += -0.7 * (loss.sum() + spelling) + 1.5 * len(tokens)
    found = nj.ctc_decode(
        logits, beam=128, language_model=model, vocabulary=vocabulary, symbols=symbols,
        weight=0.7, bonus=1.5,
    )  # fmt: skip
    assert tuple(found) == max(totals, key=totals.get)


def test_a_models_labels_follow_its_loss_layer():
    frames = [np.eye(3, dtype="f")[[1, 1, 2, 0, 0]]]
    ctc = nj.Model(nj.sequential(ctc=L.CTC(3, blank=2)), {})
    plain = nj.Model(nj.sequential(loss=L.SoftmaxCrossEntropy(3)), {})
    assert nj.predict_labels(ctc, frames)[0].tolist() == [1, 0]
    assert nj.predict_labels(plain, frames)[0].tolist() == [1, 1, 2, 0, 0]
    with pytest.raises(UsageError, match="beam= is for a model that ends in a CTC"):
        nj.predict_labels(plain, frames, beam=2)


def test_refusals(language):
    model, vocabulary = language
    with pytest.raises(DataError, match="NaN"):
        nj.ctc_decode([[0, np.nan]])
    with pytest.raises(DataError, match="one sequence"):
        nj.ctc_decode(np.zeros((3, 1, 2)))
    with pytest.raises(UsageError, match="Give a beam"):
        nj.ctc_decode(np.zeros((3, 2)), language_model=model, vocabulary=vocabulary)
    with pytest.raises(UsageError, match="2 classes and 5 symbols"):
        nj.ctc_decode(np.zeros((3, 2)), beam=2, language_model=model, vocabulary=vocabulary)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_probabilities_decode_as_their_logits_do(dtype):
    logits = np.log([[0.9, 0.05, 0.05]] * 6 + [[0.01, 0.01, 0.98]])
    expected = nj.ctc_decode(logits, beam=8).tolist()
    assert nj.ctc_decode(np.exp(logits).astype(dtype), beam=8).tolist() == expected == [2]


def test_symbols_that_the_language_model_lacks_are_refused(language):
    model, vocabulary = language
    with pytest.raises(UsageError, match="lacks most symbols"):
        nj.ctc_decode(
            normal(0, 2, 8),
            beam=2,
            language_model=model,
            vocabulary=vocabulary,
            symbols=["", *"ABCDEFG"],
        )


def test_one_score_is_no_label():
    with pytest.raises(UsageError, match="threshold"):
        nj.predict_labels(nj.Model(nj.sequential(yes=L.Sigmoid(1)), {}), [normal(0, 2, 1)])
