"""The Gaussian and quantile losses, against SciPy and their definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from nerv_jax.errors import DataError, UsageError
from tests.support import L, assert_close, chain, normal, outputs_and_gradients

TARGET = normal(0, 5, 3, 2)
TARGET[1, 2, 0] = TARGET[3, 0] = np.nan
LEVELS = [0.1, 0.5, 0.8]


def loss_and_gradient(layer, prediction):
    (loss,), _, gradient = outputs_and_gradients(chain(layer), {}, [prediction, TARGET])
    is_missing = np.tile(np.isnan(TARGET), layer.parts)
    assert np.array_equal(gradient == 0, is_missing) and np.isfinite(gradient).all()
    return loss[..., 0]


def test_the_gaussian_loss_is_the_negative_log_density():
    prediction = normal(1, 5, 3, 4)
    terms = -stats.norm.logpdf(TARGET, prediction[..., :2], np.exp(prediction[..., 2:]))
    assert_close(loss_and_gradient(L.GaussianLoss(2), prediction), np.nansum(terms, -1) / 2)


def test_the_quantile_loss_weighs_each_side_by_its_level():
    prediction, expected = normal(1, 5, 3, 6), 0
    for level, quantile in zip(LEVELS, np.split(prediction, 3, -1), strict=True):
        weights = np.where(quantile < TARGET, level, 1 - level)
        expected += np.nansum(weights * abs(TARGET - quantile), -1) / 6
    assert_close(loss_and_gradient(L.QuantileLoss(2, LEVELS), prediction), expected)


@given(st.floats(0.001, 0.999), st.permutations(LEVELS))
def test_both_give_a_normals_quantiles_even_if_they_are_crossed(level, order):
    theirs = stats.norm([1, -2], [0.5, 3])
    expected = theirs.ppf([[level], [0.5]])
    assert_close(L.GaussianLoss(2).quantiles([1, -2, *np.log([0.5, 3])], [level, 0.5]), expected)
    prediction = theirs.ppf(np.array(order)[:, None]).ravel()
    assert_close(L.QuantileLoss(2, LEVELS).quantiles(prediction, [level, 0.5]), expected)


def test_skewed_quantiles_are_kept():
    prediction = np.array([[0, 1, 9], [-7, 2, 2]])
    assert_close(L.QuantileLoss(1, LEVELS).quantiles(prediction, LEVELS)[..., 0], prediction.T)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L.QuantileLoss([0.1, 0.9]), "comes before levels="),
        (lambda: L.QuantileLoss(1, [10, 90]), "between 0 and 1"),
        (lambda: L.QuantileLoss(1, [0.0, 0.5]), "between 0 and 1"),
        (lambda: L.QuantileLoss(1, [0.9, 0.1]), "must rise"),
        (lambda: L.GaussianLoss(0), "its target's width"),
        (lambda: L.GaussianLoss().quantiles([1, 2, 3], [0.5]), "is 2 wide"),
        (lambda: L.GaussianLoss().quantiles([1, 2], 0.5), "a list of numbers"),
        (
            lambda: chain(L.GaussianLoss(2)).apply({}, [np.ones((3, 1, 4)), np.ones((3, 1))]),
            r"takes \[time, batch, 2\]",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises((UsageError, DataError), match=message):
        call()


def test_ragged_predictions_are_refused():
    with pytest.raises(DataError, match="Give each sequence's by itself"):
        L.GaussianLoss().quantiles([np.ones((3, 2)), np.ones((2, 2))], [0.5])
