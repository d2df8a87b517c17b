"""Missing targets are left out of the loss, and missing inputs are refused by their place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.errors import DataError
from tests.support import L, assert_close, chain, normal, random_params

INPUTS = [normal(n, length, 2) for n, length in enumerate((5, 8, 3, 7))]
BODY = L.GRU(2, 3), L.Affine(3, 3)
PARAMS = random_params(chain(*BODY))
OUTPUTS = nj.Model(chain(*BODY), PARAMS).predict
BATCHERS = {
    "whole": lambda x, y, **more: nj.batch_sequences(x, y, 3, **more),
    "packed": lambda x, y, **more: nj.pack_sequences(x, 3, 8, targets=y, **more),
    "stream": lambda x, y, **more: nj.chunk_stream(x[1], 1, 5, targets=y[1], **more),
}


def squares(outputs, targets, mask):
    return jnp.square(outputs - targets)


@functools.cache
def trainer(*more):
    network = chain(*BODY, *more, L.SquaredError())
    return nj.Trainer(network, nj.optim.sgd(0.1), metrics={"squares": squares})


def with_holes(seed, *shape):
    values, rng = normal(seed, *shape), np.random.default_rng(seed)
    values[rng.random(shape) < 0.5] = np.nan
    values.flat[0] = 1
    return values


@settings(max_examples=12)
@given(st.integers(0, 2**31), st.sampled_from(list(BATCHERS)))
def test_the_loss_is_the_mean_over_the_values_that_are_there(seed, name):
    targets = [with_holes(seed + n, len(x), 3) for n, x in enumerate(INPUTS)]
    errors = [y - wanted for y, wanted in zip(OUTPUTS(INPUTS), targets, strict=True)]
    expected = np.nanmean(np.square(errors[1] if name == "stream" else np.concatenate(errors)))
    found = trainer().evaluate(PARAMS, BATCHERS[name](INPUTS, targets, ignore=np.nan))
    assert_close([found.loss, found.metrics["squares"]], [expected, 3 * expected])


def test_a_missing_value_has_no_gradient():
    x, target = INPUTS[0], np.full((5, 3), np.nan, np.float32)
    target[2, 1] = 4
    (batch,) = nj.batch_sequences([x], [target], ignore=np.nan)
    assert batch.mask[:, 0].tolist() == [False, False, True, *[False] * 5]
    state, loss = trainer().step(trainer().init(jax.random.key(0), PARAMS), batch)
    error = OUTPUTS([x])[0][2, 1] - 4
    assert_close(loss, error**2)
    assert_close(state.params["layer2.bias"], PARAMS["layer2.bias"] - [0, 0.1 * 2 * error / 3, 0])


@pytest.mark.parametrize("labels", ["sequence", None])
def test_a_horizon_may_have_gaps_or_be_missing_whole(labels):
    windows, targets = [x[:3] for x in INPUTS], with_holes(0, 4, 3)
    targets[2] = np.nan
    data = nj.batch_sequences(windows, targets, labels=labels, ignore=np.nan)
    found = trainer(L.Pool("last")).evaluate(PARAMS, data)
    expected = np.nanmean(np.square([y[-1] for y in OUTPUTS(windows)] - targets))
    assert_close([found.loss, found.metrics["squares"]], [expected, 3 * expected])


def test_a_function_that_sums_over_gaps_must_deal_with_them():
    targets = with_holes(0, 5, 3)
    data = nj.batch_sequences(INPUTS[:1], [targets], ignore=np.nan)

    def loss(total):
        own = nj.Trainer(chain(*BODY), nj.optim.sgd(0.1), loss=lambda *x: total(squares(*x), -1))
        return own.evaluate(PARAMS, data).loss

    errors = np.square(OUTPUTS(INPUTS[:1])[0] - targets)
    assert_close(loss(jnp.nansum), np.nansum(errors) / (~np.isnan(targets).all(1)).sum())
    with pytest.raises(DataError, match="Return a term for each"):
        loss(jnp.sum)
    with pytest.raises(DataError, match="Every target is missing"):
        nj.batch_sequences(INPUTS[:1], [targets * np.nan], ignore=np.nan)


def test_a_function_of_frames_and_classes_from_a_table_may_have_gaps():
    labels = [np.resize([0, np.nan, 2], len(x)) for x in INPUTS]
    data = nj.batch_sequences(INPUTS, labels, ignore=np.nan)
    metrics = {"distance": lambda y, wanted, mask: abs(y[..., 0] - wanted)}
    network = chain(*BODY, L.SoftmaxCrossEntropy())
    found = nj.Trainer(network, nj.optim.sgd(0.1), metrics=metrics).evaluate(PARAMS, data)
    y, wanted = np.concatenate(OUTPUTS(INPUTS)), np.concatenate(labels)
    y, ids = y[wanted == wanted], wanted[wanted == wanted].astype(int)
    assert_close(found.loss, -jax.nn.log_softmax(y)[np.arange(len(ids)), ids].mean())
    assert_close(found.metrics["distance"], abs(y[:, 0] - ids).mean())
    assert found.tokens == len(ids)


@pytest.mark.parametrize(
    ("target", "ignore"),
    [
        ([1.5, None, 2.0], np.nan),
        (np.ma.masked_equal([1.5, 0, 2], 0), np.nan),
        (np.ma.masked_equal([1, 0, 2], 0), float("nan")),
        (list(np.ma.masked_equal([[1.5], [0], [2]], 0)), np.nan),
        ([1.5, type("NAType", (), {})(), 2], np.nan),
        ([1.5, -999, 2], -999.0),
        (np.float32([1.5, -99.9, 2]), np.float64(-99.9)),
    ],
)
def test_other_marks_of_a_gap(target, ignore):
    (batch,) = nj.batch_sequences(INPUTS[2:3], [target], ignore=ignore)
    assert batch.mask[:4, 0].tolist() == [True, False, True, False]


def test_a_table_may_mix_booleans_and_numbers_but_no_text():
    table = np.array([[1.5, True], [2, np.False_]], object)
    (batch,) = nj.batch_sequences([table])
    assert batch.inputs[0][:2, 0].tolist() == [[1.5, 1], [2, 0]]
    with pytest.raises(DataError, match="no sequence of numbers"):
        nj.batch_sequences([[[1.5, None], [2, "3"]]])


def test_what_lies_under_a_mask_is_never_read():
    x, target = INPUTS[0][:, None], np.ma.masked_invalid(with_holes(0, 5, 1, 3))
    target.data[target.mask] = -999
    found = trainer().evaluate(PARAMS, [nj.Batch(x, target)])
    assert_close(found.loss, np.square(OUTPUTS([x[:, 0]])[0] - target[:, 0]).mean())

    model, holed = nj.Model(chain(*BODY), PARAMS), np.ma.masked_equal(x, x[3, 0, 1])
    for y in model.network.apply(PARAMS, [holed])[0][0][:, 0], model.stream()(holed[:, 0]):
        assert np.isnan(y).all(axis=1).tolist() == [False, False, False, True, True]


@pytest.mark.parametrize("name", BATCHERS)
def test_gaps_are_refused_by_their_place(name):
    holed = [x.copy() for x in INPUTS]
    holed[1][6, 1] = np.nan
    sequence = f"Sequence {int(name != 'stream')}"
    with pytest.raises(DataError, match=f"{sequence} .* at step 6, column 1.*Fill each gap"):
        BATCHERS[name](holed, INPUTS, ignore=np.nan)
    with pytest.raises(DataError, match=f"{sequence} has no target at step 6, .*ignore=np.nan"):
        BATCHERS[name](INPUTS, holed)
    with pytest.raises(DataError, match=r"such as -999\.0"):
        BATCHERS[name](INPUTS, INPUTS, ignore=0)


def test_a_model_refuses_a_missing_input():
    holed = INPUTS[0].copy()
    holed[3, 0] = np.nan
    with pytest.raises(DataError, match="Sequence 1 of input 1 has no value at step 3, column 0"):
        OUTPUTS([INPUTS[1], holed])
    with pytest.raises(DataError, match="at step 3"):
        nj.Model(chain(*BODY), PARAMS)(holed)
    with pytest.raises(DataError, match="Sequence 1 of input 2 has no value, but NaN"):
        nj.batch_sequences([(INPUTS[0], 1.0), (INPUTS[1], np.nan)])
