import collections

import numpy as np
import pytest
from scipy.special import log_softmax

import nerv_jax as nj
from nerv_jax.decode.beam import beam_search
from nerv_jax.decode.choice import Search
from nerv_jax.decode.generation import tasks
from nerv_jax.decode.stepwise import Stepwise
from nerv_jax.errors import DataError, UsageError
from nerv_jax.graph.connections import End
from tests.support import L, assert_close, chain, normal, random_params

END, START = 1, 0
SOURCES = [normal(n, length, 2) for n, length in enumerate((3, 6, 1, 4, 2))]


def encoder_decoder(delay):
    """With state in a cell, a nested network, a cycle and a long delay."""
    network = nj.Network(
        {
            "encoder": L.Bidirectional(L.GRU(2, 2)),
            "mean": L.Pool("mean"),
            "embed": L.Embedding(4, 3),
            "reader": chain(L.LSTM(3, 3)),
            "mix": L.Affine((3, 4, 4, 3), 4),
            "attention": L.Attention(4, 4),
            "out": L.Affine((4, 4), 4),
            "loss": L.SoftmaxCrossEntropy(4),
        },
        [
            ("<input>[1]", "encoder"),
            ("encoder", "mean"),
            ("<input>[2]", "embed"),
            ("embed", "reader"),
            ("reader", "mix[1]", delay),
            ("attention", "mix[2]", 1, "mean"),
            ("mean", "mix[3]"),
            ("embed", "mix[4]", 2),
            ("mix", "attention.query"),
            ("encoder", "attention.keys"),
            ("encoder", "attention.values"),
            ("mix", "out[1]"),
            ("attention", "out[2]"),
            ("out", "loss[1]"),
            ("<input>[3]", "loss[2]"),
            ("loss", "<output>[1]"),
        ],
        axes={"<input>[1]": "source"},
    )
    return nj.Model(network, random_params(network, scale=0.8))


MODELS = {START: encoder_decoder(0), None: encoder_decoder(1)}


def next_scores(start, source, ids):
    fed = [*ids, 0] if start is None else [start, *ids]
    return log_softmax(MODELS[start](source, fed)[-1].astype(float))


def plain_search(start, source, beam, limit, prompt=(), refill=False):
    alive, done = [((), 0.0)], []
    while alive:
        offers = []
        for ids, total in alive:
            scores = next_scores(start, source, [*prompt, *ids])
            offers += [((*ids, k), total + scores[k]) for k in np.argsort(-scores)[:beam]]
        offers = sorted(offers, key=lambda x: -x[1])[: None if refill else beam - len(done)]
        done += [x for x in offers if x[0][-1] == END or len(x[0]) == limit]
        alive = [x for x in offers if x not in done][:beam]
        if refill and alive:
            done = [x for x in done if x[1] >= alive[-1][1]]
    return sorted(done, key=lambda x: -x[1])[:beam]


@pytest.mark.parametrize("start", MODELS)
def test_the_search_agrees_with_rerunning_the_network_on_each_prefix(start):
    prompts = [[], [2, 3], [3], [], [0, 2, 2]]
    options = {"start": start, "prompts": prompts, "end": END, "max_length": 5, "batch_size": 4}
    found = nj.generate(MODELS[start], SOURCES, beam=3, n_best=True, **options)
    for source, prompt, hypotheses in zip(SOURCES, prompts, found, strict=True):
        expected = plain_search(start, source, 3, 5, prompt)
        assert [list(ids) for ids, _ in hypotheses] == [
            [k for k in ids if k != END] for ids, _ in expected
        ]
        assert_close([s for _, s in hypotheses], [s for _, s in expected], 1e-4)


@pytest.mark.slow
def test_a_batch_that_narrows_finds_the_same(monkeypatch):
    options = {"start": START, "end": 2, "max_length": 20, "temperature": 1.0}
    expected = nj.generate(MODELS[START], SOURCES * 3, **options)
    assert len(set(map(len, expected))) > 2
    monkeypatch.setattr("nerv_jax.decode.generation._LEAST_WORK", 0)
    found = nj.generate(MODELS[START], SOURCES * 3, **options)
    assert list(map(list, found)) == list(map(list, expected))


def test_greedy_search_without_an_end_runs_to_the_limit():
    (found,) = nj.generate(MODELS[START], SOURCES[:1], start=START, max_length=7)
    logits = MODELS[START](SOURCES[0], [START, *found[:-1]])
    assert found.tolist() == logits.argmax(axis=1).tolist() and len(found) == 7
    assert nj.generate(MODELS[START], [], start=START) == []


def test_paddles_rule_gives_no_place_to_what_has_ended():
    model = MODELS[START]
    decoder = Stepwise(model.network, End("<input>", 1), End("out", 0))
    search = Search((decoder,), (1.0,), 2, END, rule="refill")
    ((chosen, task),) = tasks(decoder, [SOURCES], START, None, 6, 8)
    for index, found in zip(chosen, beam_search(search, [model.params], task), strict=False):
        expected = plain_search(START, SOURCES[index], 2, 6, refill=True)
        assert [tuple(item.words) for item in found] == [ids for ids, _ in expected]


def test_samples_follow_the_model_and_their_seed_but_not_the_batches():
    def draw(**options):
        options = {"start": START, "max_length": 1, "temperature": 2.0, "top_k": 3} | options
        found = nj.generate(MODELS[START], SOURCES[:2], beam=2000, n_best=True, **options)
        return [[int(ids[0]) for ids, _ in samples] for samples in found]

    drawn = draw()
    expected = np.exp(next_scores(START, SOURCES[0], []) / 2)
    expected[expected.argmin()] = 0
    counts = collections.Counter(drawn[0])
    assert_close(np.array([counts[k] / 2000 for k in range(4)]), expected / expected.sum(), 0.03)
    assert drawn == draw(batch_size=1) != draw(seed=1)


def test_a_forecaster_continues_its_prompts():
    network = chain(L.GRU(2, 3), L.Affine(3, 2), L.SquaredError())
    model = nj.Model(network, random_params(network))
    for prompt, found in zip(
        SOURCES, nj.generate(model, prompts=SOURCES, max_length=3), strict=True
    ):
        assert_close(found, model(np.concatenate([prompt, found[:-1]]))[-3:])


@pytest.mark.parametrize(
    ("start", "sources", "options", "message"),
    [
        (START, [SOURCES], {}, "Give start="),
        (None, [SOURCES], {"start": 0}, "takes no start"),
        (START, [], {"start": 0}, r"needs '<input>\[1\]'"),
        (START, [SOURCES], {"start": 9}, "id 9 .* is out of range"),
        (START, [SOURCES], {"start": 0, "end": 4}, "among 4 ids"),
        (START, [SOURCES], {"prompts": [[1]]}, "5 sources but 1 prompts"),
        (START, [SOURCES], {"start": 0, "top_k": 2}, "Give a temperature"),
        (START, [SOURCES], {"start": 0, "output": "mean"}, "cannot be fed back"),
    ],
)
def test_refusals(start, sources, options, message):
    with pytest.raises((UsageError, DataError), match=message):
        nj.generate(MODELS[start], *sources, **options)


def test_a_decoder_that_reads_the_future_is_named():
    network = chain(L.Embedding(4, 2), L.Bidirectional(L.GRU(2, 2)))
    with pytest.raises(UsageError, match="'layer2' cannot be run step by step"):
        nj.generate(nj.Model(network, random_params(network)), start=0)
