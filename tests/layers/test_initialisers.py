import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.layers.initialisers import between, by_fan_in, constant, folded, halves, uniform


# As users run it, where XLA multiplies and adds at once.
@functools.partial(
    jax.jit, static_argnums=1, compiler_options={"xla_backend_optimization_level": 3}
)
def optimised_uniform(key, shape, limits):
    return jax.random.uniform(key, shape, "float32", *limits)


def plain_uniform(key, shape, limits):
    return jax.random.uniform(key, shape, "float32", *limits)


def assert_as_jax_draws(key, shape, low=-0.3, high=0.3, draw=plain_uniform):
    expected = draw(key, shape, (low, high))
    drawn = between(key, shape, low, high)
    assert (drawn.sharding, drawn.committed) == (expected.sharding, expected.committed)
    np.testing.assert_array_equal(drawn, expected, strict=True)


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (130, 257)])
@given(seed=st.integers(0, 2**31 - 1), low=st.floats(-9, 9), span=st.floats(0, 9))
def test_a_draw_has_the_bits_that_jax_gives(shape, seed, low, span):
    assert_as_jax_draws(jax.random.key(seed), shape, low, abs(low) + span + 1)
    scale = span + 1e-6
    assert_as_jax_draws(jax.random.key(seed), shape, -scale, scale, optimised_uniform)


@given(seed=st.integers(0, 2**31 - 1), number=st.integers(0, 2**32 - 1))
def test_keys_are_derived_as_in_jax(seed, number):
    far = jax.device_put(jax.random.key(seed), jax.devices()[-1])
    for key in (far, jax.random.PRNGKey(seed), jax.random.key(seed, impl="rbg")):
        expected = jax.random.fold_in(key, number), *jax.random.split(key)
        for own, theirs in zip((folded(key, number), *halves(key)), expected, strict=True):
            assert (own.dtype, own.devices()) == (theirs.dtype, theirs.devices())
            np.testing.assert_array_equal(*map(jax.random.key_data, (own, theirs)))


def test_every_kind_of_key_draws_as_in_jax():
    key = jax.random.key(1)
    for other in (jax.random.PRNGKey(1), jax.device_put(key, jax.devices()[-1])):
        assert_as_jax_draws(other, (5, 7), draw=optimised_uniform)
    assert_as_jax_draws(jax.random.key(1, impl="rbg"), (5, 7))
    with jax.threefry_partitionable(False):
        assert_as_jax_draws(key, (5, 7))


def test_initialisers_can_be_traced():
    def draw(key):
        return uniform(0.5)(key, (2, 3)), constant(2)(key, (3,)), by_fan_in(key, (3,))

    key = jax.random.key(1)
    np.testing.assert_equal(jax.device_get(jax.jit(draw)(key)), jax.device_get(draw(key)))


def test_drawing_compiles_nothing(caplog):
    key = jax.random.key(0)
    with jax.log_compiles():
        nj.language_model(1013, 23, 2).init(key)
        assert "Compiling" not in caplog.text
        jax.jit(lambda key: key)(key)
        assert "Compiling" in caplog.text
