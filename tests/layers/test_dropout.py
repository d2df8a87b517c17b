import jax
import numpy as np
import pytest

from nerv_jax.layers.dropout import keep_mask

SHAPE = (40, 30, 200)
FIVE_SIGMA = 5 / np.sqrt(np.prod(SHAPE) / 2)


def mask(seed, share=0.5, shape=SHAPE):
    return np.asarray(keep_mask(jax.random.key(seed), share, shape))


@pytest.mark.parametrize("share", [0.01, 0.35, 0.5, 0.999])
def test_the_share_is_kept(share):
    assert abs(mask(0, share).mean() - share) < FIVE_SIGMA * np.sqrt(share * (1 - share))


def test_neighbours_and_other_keys_are_uncorrelated():
    signs = 2.0 * mask(0) - 1
    others = [np.roll(signs, lag, axis) for axis in range(3) for lag in (1, 2, 3, 8, 16)]
    for other in [*others, 2.0 * mask(1) - 1]:
        assert abs((signs * other).mean()) < FIVE_SIGMA


@pytest.mark.parametrize("axis", range(3))
def test_counts_along_an_axis_vary_as_a_binomial_does(axis):
    assert mask(2).sum(axis).var() == pytest.approx(SHAPE[axis] / 4, rel=0.15)


def test_a_larger_batch_leaves_the_mask_alone():
    np.testing.assert_array_equal(mask(0, shape=(40, 32, 200))[:, :30], mask(0))
