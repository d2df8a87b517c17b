import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nerv_jax import Tuning
from nerv_jax.ops import softmax
from nerv_jax.ops.lookup import take_rows
from nerv_jax.ops.sampled import draw_classes, sampled_cross_entropy
from tests.support import assert_close, normal

IDS = np.random.default_rng(0).integers(11, size=(7, 3))


def plain(x, weight, bias):
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ weight + bias), IDS[..., None], -1)[..., 0]


@functools.cache
def losses_and_gradients(loss):
    def results():
        losses, pull_back = jax.vjp(loss, 30 * normal(0, 7, 3, 4), normal(1, 4, 11), normal(2, 11))
        return losses, pull_back(normal(3, 7, 3))

    return jax.jit(results)()


@pytest.mark.parametrize(
    ("max_logits", "as_loop"), [(None, False), (50, False), (1, False), (None, True), (200, True)]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_fused_loss_equals_the_plain_one(transposed, max_logits, as_loop, monkeypatch):
    monkeypatch.setattr(softmax, "_LOOP_WORK", 0 if as_loop else np.inf)
    monkeypatch.setattr(softmax, "_ROWS_A_STEP", [2, 3])

    def fused(x, weight, bias):
        stored, tuning = weight.T if transposed else weight, Tuning(max_logits=max_logits)
        return softmax.output_cross_entropy(x, stored, bias, IDS, transposed, tuning)

    assert_close(losses_and_gradients(fused), losses_and_gradients(plain), 1e-4)


def test_ids_out_of_range_give_nan_and_not_a_neighbour():
    ids = jnp.array([-1, 0, 3])
    assert np.isnan(softmax.cross_entropy(jnp.zeros((3, 3)), ids)).tolist() == [True, False, True]
    assert np.isnan(take_rows(jnp.zeros((3, 1)), ids)[:, 0]).tolist() == [True, False, True]


def test_the_loss_as_a_loop_gives_nan_for_an_id_out_of_range(monkeypatch):
    monkeypatch.setattr(softmax, "_LOOP_WORK", 0)
    ids = np.arange(64) - 1
    given = normal(0, 64, 2), normal(1, 2, 60), normal(2, 60), ids
    losses = softmax.output_cross_entropy(*given, False, Tuning())
    assert np.flatnonzero(np.isnan(losses)).tolist() == [0, 61, 62, 63]


def test_the_sampled_loss_tends_to_the_exact_one():
    @jax.jit
    def losses(key, logits, ids):
        drawn, expected = draw_classes(key, 200_000, 40, ids)
        own = logits[np.arange(5), ids]
        estimate = sampled_cross_entropy(own, logits[:, drawn], ids, drawn, expected)
        return estimate, softmax.cross_entropy(logits, ids)

    estimate, exact = losses(jax.random.key(0), normal(0, 5, 40), np.array([0, 1, 7, 20, 39]))
    np.testing.assert_allclose(estimate, exact, atol=0.02)


@jax.jit
def sampling_error(logits, ids):
    def error(key):
        drawn, expected = draw_classes(key, 128, 3000, ids)
        loss = sampled_cross_entropy(logits[ids], logits[drawn][None], ids, drawn, expected)
        return abs((loss + logits[ids]).mean())

    return jax.vmap(error)(jax.random.split(jax.random.key(0), 20)).mean()


@pytest.mark.parametrize("order", ["falling", "rising", "shuffled"])
def test_few_samples_estimate_the_loss_however_the_classes_are_numbered(order):
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, 3001) ** 1.2
    shares = {"falling": shares, "rising": shares[::-1], "shuffled": rng.permutation(shares)}[order]
    shares = shares / shares.sum()
    assert sampling_error(np.log(shares), rng.choice(3000, 400, p=shares)) < 0.15
