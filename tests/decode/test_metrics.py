import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.errors import DataError, UsageError
from tests.decode.test_generation import END, MODELS, SOURCES, START
from tests.support import L, chain


@functools.cache
def edits(a, b):
    if not a or not b:
        return len(a + b)
    return min(edits(a[1:], b) + 1, edits(a, b[1:]) + 1, edits(a[1:], b[1:]) + (a[0] != b[0]))


SEQUENCES = st.lists(st.integers(0, 3), max_size=6).map(tuple)


@given(st.lists(st.tuples(SEQUENCES, SEQUENCES), min_size=1))
def test_the_rate_is_of_all_edits_over_all_tokens(pairs):
    hypotheses, references = zip(*pairs, strict=True)
    expected = sum(edits(*pair) for pair in pairs) / max(sum(map(len, references)), 1)
    assert nj.ErrorRate()(hypotheses, references) == expected


def measure(network, data, params=None, **metrics):
    trainer = nj.Trainer(network, nj.optim.sgd(1.0), metrics=metrics, progress=False)
    return trainer.evaluate(params or {}, data).metrics


FRAMES = [np.eye(4, dtype="f")[path] for path in ([1, 1, 3, 2, 0, 2], [2, 0], [0])]


def test_tokens_and_words_of_a_ctc_model():
    data = nj.batch_sequences(FRAMES, [[1, 3, 2], [2], []], 2, labels="free")
    words = nj.ErrorRate(lambda ids: "".join("-ab "[k] for k in ids), beam=1)
    exact = nj.SequenceMetric(lambda *both: np.mean(list(map(np.array_equal, *both))))
    found = measure(chain(L.CTC(4)), iter(data), tokens=nj.ErrorRate(), words=words, exact=exact)
    assert (found["tokens"], found["exact"]) == (1 / 4, 2 / 3) and found["words"] > 0


def test_ignored_frames_are_left_out_and_cut_sequences_refused():
    network, tags = chain(L.SoftmaxCrossEntropy(4)), [[1, 9, 9, 2, 0, 0], [2, 9], [0]]
    data = nj.batch_sequences(FRAMES, tags, ignore=9)
    assert measure(network, data, errors=nj.ErrorRate()) == {"errors": 1 / 6}
    with pytest.raises(DataError, match="with batch_sequences"):
        packed = nj.pack_sequences(FRAMES, 1, 4, targets=[np.array(ids) % 4 for ids in tags])
        measure(network, packed, errors=nj.ErrorRate())


def test_an_encoder_decoder_is_judged_by_its_search():
    model, search = MODELS[START], {"start": START, "end": END, "max_length": 4}
    targets = [[2, 3, 2][:n] for n in (3, 1, 0, 2, 2)]
    inputs = [(source, [START, *ids]) for source, ids in zip(SOURCES, targets, strict=True)]
    data = nj.batch_sequences(inputs, [[*ids, END] for ids in targets])
    own = nj.SequenceMetric(lambda found, _: sum(found), lambda _, sources, fed: map(len, sources))
    assert measure(model.network, data, model.params, errors=nj.ErrorRate(**search), own=own) == {
        "errors": nj.ErrorRate()(nj.generate(model, SOURCES, **search), targets),
        "own": sum(map(len, SOURCES)),
    }
    with pytest.raises(UsageError, match="shown the right answers"):
        measure(model.network, data, model.params, errors=nj.ErrorRate())


def test_transcripts_by_utterance_are_matched_by_key():
    assert nj.ErrorRate()({"b": "x", "a": b"p q r"}, {"a": "p q r", "b": "y"}) == 0.25


@pytest.mark.parametrize(
    ("hypotheses", "references", "message"),
    [
        ({"a": "x"}, {"b": "x"}, "has 'a'.*'b'"),
        ({"a": "x"}, ["a"], "two lists or two dicts"),
        ({"x", "y"}, ["x", "y"], "two lists or two dicts"),
        ("xy", ["x", "y"], "two lists or two dicts"),
        ([[1, 2]], ["x y"], "Ids cannot be compared with words"),
        (["x y"], [["x y"]], "would count as one word"),
        ([np.eye(2)], [[0, 1]], "Decode scores first"),
    ],
)
def test_transcripts_that_cannot_be_paired_are_refused(hypotheses, references, message):
    with pytest.raises(nj.errors.DataError, match=message):
        nj.ErrorRate()(hypotheses, references)
