"""`generate` on frames: inputs that are known for the future, medians and sampled paths."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import nerv_jax as nj
from nerv_jax.errors import DataError, NervWarning, UsageError
from tests.support import L, assert_close, chain, normal, random_params

pytestmark = pytest.mark.filterwarnings("error::nerv_jax.errors.NervWarning")
PAST, KNOWN = [normal(0, 4, 1)], [normal(1, 7, 2)]


def model_of(network):
    return nj.Model(network, random_params(network))


def two_inputs(first, second, delay=0):
    """The second input is read a step late too."""
    layers = {
        "mix": L.Affine((first, second, second), 3),
        "gru": L.GRU(3, 3),
        "out": L.Affine(3, 1),
    }
    wires = [("<input>[1]", "mix[1]", delay), ("<input>[2]", "mix[2]", 0)]
    wires += [("<input>[2]", "mix[3]", 1), ("mix", "gru"), ("gru", "out"), ("out", "<output>")]
    return model_of(nj.Network(layers, wires))


def one_input(loss):
    return model_of(chain(L.Conv1d(3, 3, 2), L.GRU(3, 3), L.Affine(3, loss.parts), loss))


# A model, and its median at each frame from the values and the known inputs.
FIRST, SECOND, LATE = two_inputs(1, 2), two_inputs(2, 1), two_inputs(1, 2, delay=1)
GAUSSIAN, QUANTILES = one_input(L.GaussianLoss()), one_input(L.QuantileLoss())
FORECASTERS = [
    (FIRST, lambda values, known: FIRST(values, known[: len(values)])),
    (SECOND, lambda values, known: SECOND(known[: len(values)], values)),
    (LATE, lambda values, known: LATE(np.r_[values, [[0]]], known[: len(values) + 1])),
    (GAUSSIAN, lambda values, known: GAUSSIAN(np.c_[values, known[: len(values)]])[:, :1]),
    (
        QUANTILES,
        lambda values, known: np.median(QUANTILES(np.c_[values, known[: len(values)]]), 1)[:, None],
    ),
]


@pytest.mark.parametrize(("model", "median"), FORECASTERS, ids=range(len(FORECASTERS)))
@settings(max_examples=4)
@given(lengths=st.lists(st.integers(1, 5), min_size=3, max_size=4))
def test_known_inputs_are_read_beside_the_models_own_output(model, median, lengths):
    pasts = [normal(n, length, 1) for n, length in enumerate(lengths)]
    knowns = [normal(n + 9, length + 3 + n, 2) for n, length in enumerate(lengths)]
    found = nj.generate(model, knowns, prompts=pasts, max_length=3)
    for past, known, path in zip(pasts, knowns, found, strict=True):
        assert_close(path, median(np.r_[past, path[:-1]], known)[-3:])


def test_the_fed_input_is_named_where_two_would_do():
    model, known = two_inputs(1, 1), KNOWN[0][:, :1]
    with pytest.warns(NervWarning, match=r"fed='<input>\[1\]'") as caught:
        (path,) = nj.generate(model, [known], prompts=PAST, max_length=3)
    assert caught[0].filename == __file__
    assert_close(path, model(np.r_[PAST[0], path], known)[3:6])
    (path,) = nj.generate(model, [known[:, 0]], prompts=PAST, max_length=3, fed="<input>[2]")
    assert_close(path, model(known, np.r_[PAST[0], path])[3:6])


def test_a_search_among_ids_reads_known_inputs_and_ends_with_them():
    layers = {"embed": L.Embedding(4, 2), "mix": L.Affine((2, 2), 4), "gru": L.GRU(4, 4)}
    wires = [("<input>[1]", "mix[1]"), ("<input>[2]", "embed"), ("embed", "mix[2]")]
    model = model_of(nj.Network(layers, [*wires, ("mix", "gru"), ("gru", "<output>")]))
    sources = [KNOWN[0][:2], KNOWN[0]]
    found = nj.generate(model, sources, start=0, beam=2, n_best=True)
    for known, hypotheses in zip(sources, found, strict=True):
        for ids, score in hypotheses:
            logits = model(known, [0, *ids[:-1]])
            chosen = logits[np.arange(len(known)), ids] - np.log(np.exp(logits).sum(1))
            assert_close(score, chosen.sum())


@pytest.mark.parametrize("model", [GAUSSIAN, QUANTILES], ids=["gaussian", "quantiles"])
def test_each_step_of_a_path_is_drawn_given_the_steps_before(model):
    def draw(**options):
        return nj.generate(
            model, KNOWN * 2, prompts=PAST * 2, max_length=3, samples=1000, **options
        )

    paths, others = draw()
    assert paths.shape == (1000, 3, 1) and not np.allclose(paths, others)
    inputs = [np.c_[np.r_[PAST[0], path[:-1]], KNOWN[0][:6]] for path in paths]
    predictions = np.array(model.predict(inputs, batch_size=1024))[:, -3:]
    levels, loss = np.array([0.01, 0.1, 0.4, 0.8, 0.99]), model.network.layers["layer4"]
    counts = (paths < loss.quantiles(predictions, levels)).sum(axis=1)[..., 0]
    least, most = stats.binom.interval(0.9999, 1000, levels[:, None])
    assert ((least <= counts) & (counts <= most)).all()
    assert_close(draw(batch_size=1), [paths, others])
    assert not np.allclose(draw(seed=1)[0], paths)


@pytest.mark.slow
def test_64_bit_mode_gives_the_same_path():
    expected = nj.generate(QUANTILES, KNOWN, prompts=PAST, max_length=3)
    with jax.enable_x64():
        assert_close(nj.generate(QUANTILES, KNOWN, prompts=PAST, max_length=3), expected)


HOLED = [np.where(np.arange(7)[:, None] == 5, np.nan, KNOWN[0])]
POINT = model_of(chain(L.Affine(1, 1), L.QuantileLoss(levels=[0.5])))


@pytest.mark.parametrize(
    ("model", "sources", "options", "message"),
    [
        (FIRST, [KNOWN], {"max_length": 5}, "has 7 frames, and needs 8"),
        (LATE, [KNOWN], {"max_length": 4}, "has 7 frames, and needs 8"),
        (FIRST, [HOLED], {}, "Sequence 0 of source 1 has no value at step 5, column 0"),
        (FIRST, [KNOWN], {"prompts": [[1, np.nan]]}, "of the prompts has no value at step 1"),
        (FIRST, [KNOWN], {"fed": "gru"}, r"can go to '<input>\[1\]', '<input>\[2\]'"),
        (FIRST, [KNOWN], {"samples": 9}, "ends in a GaussianLoss or a QuantileLoss"),
        (FIRST, [PAST * 1], {"max_length": 1}, r"takes \[time, batch, 2\]"),
        (GAUSSIAN, [], {}, "give a source with the others"),
        (GAUSSIAN, [KNOWN], {"prompts": [normal(0, 4, 3)]}, r"what is fed back has \[1\]"),
        (GAUSSIAN, [KNOWN], {"temperature": 1.0}, "samples to draw paths"),
        (POINT, [], {"samples": 9}, "predicts no spread"),
    ],
)
def test_refusals(model, sources, options, message):
    with pytest.raises((UsageError, DataError), match=message):
        nj.generate(model, *sources, **{"prompts": PAST, "max_length": 3} | options)
