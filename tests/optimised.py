"""Tests of XLA as users run it, which `test_optimised.py` starts in a process of their own."""

import os

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.layers.initialisers import uniform
from tests.compiler.generated_steps import Case, assert_agrees
from tests.support import L, assert_close, chain, normal, random_params

KEY = jax.random.key(0)
REFERENCE = nj.Tuning(reference=True)


@pytest.fixture(autouse=True)
def optimisations_are_on():
    assert not jax.config.read("jax_disable_most_optimizations")
    assert "XLA_FLAGS" not in os.environ


def test_weights_are_drawn_with_the_bits_that_jax_gives():
    expected = jax.random.uniform(KEY, (130, 257), "float32", -0.3, 0.3)
    np.testing.assert_array_equal(uniform(0.3)(KEY, (130, 257)), expected)


def test_a_language_model_learns_as_the_reference_does_and_then_streams():
    network, ids = nj.language_model(50, 32, 2, dropout=0.1), np.arange(1000) * 7 % 11
    batches, results = nj.chunk_stream(ids, 8, 10), []
    for tuning in (REFERENCE, None):
        trainer = nj.Trainer(
            network, nj.optim.sgd(1.0, clip_norm=5.0), tuning=tuning, progress=False
        )
        state, first = trainer.epoch(trainer.init(KEY), batches)
        state, second = trainer.epoch(state, batches)
        results.append((dict(state.params), second.train_loss))
    assert "loop: native" in trainer.describe(10, 8)
    assert second.train_loss < 0.9 * first.train_loss
    assert_close(*results, 1e-4)

    model = nj.Model(network, state.params)
    stream = model.stream()
    pieces = [stream(piece) for piece in np.split(ids[:20], [1, 2, 7])]
    assert_close(np.concatenate(pieces), model.predict([ids[:20]])[0])


def test_a_stream_of_frames_equals_the_reference():
    network = chain(L.Affine(13, 32), L.LSTM(32, 48), L.GRU(48, 24), L.Affine(24, 10))
    params, frames = random_params(network, scale=0.2), normal(0, 40, 13)
    (expected,), _ = network.apply(params, [frames[:, None]], tuning=REFERENCE)
    stream = nj.Model(network, params).stream()
    pieces = [stream(piece) for piece in np.split(frames, [1, 2, 5, 21])]
    assert_close(np.concatenate(pieces), expected[:, 0])


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["product", "gates", "norm", "softmax"], {"batch": 13, "width": 33, "flags": 0}),
        (["two products", "custom vjp", "relu", "lookup"], {"width": 17, "reverse": True}),
        (["matrix state", "batch mean", "cumsum"], {"dtype": "float64"}),
        (["joined", "heads", "bias"], {"batch": 5, "width": 16, "precision": "bfloat16"}),
    ],
)
def test_generated_steps_equal_the_reference(names, options):
    assert_agrees(Case([(name, 1, 2) for name in names], **options), "native", "portable")
