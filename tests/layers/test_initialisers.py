import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.layers.initialisers import between, by_fan_in, constant, uniform


def assert_as_jax_draws(key, shape, low=-0.3, high=0.3):
    expected = jax.random.uniform(key, shape, "float32", low, high)
    drawn = between(key, shape, low, high)
    assert (drawn.sharding, drawn.committed) == (expected.sharding, expected.committed)
    np.testing.assert_array_equal(drawn, expected, strict=True)


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (130, 257)])
@given(seed=st.integers(0, 2**31 - 1), low=st.floats(-9, 9), span=st.floats(0, 9))
def test_a_draw_has_the_bits_that_jax_gives(shape, seed, low, span):
    assert_as_jax_draws(jax.random.key(seed), shape, low, low + span)


def test_every_kind_of_key_draws_as_in_jax():
    key = jax.random.key(1)
    for other in (jax.random.PRNGKey(1), jax.random.key(1, impl="rbg")):
        assert_as_jax_draws(other, (5, 7))
    assert_as_jax_draws(jax.device_put(key, jax.devices()[-1]), (5, 7))
    with jax.threefry_partitionable(False):
        assert_as_jax_draws(key, (5, 7))


def test_initialisers_can_be_traced():
    def draw(key):
        return uniform(0.5)(key, (2, 3)), constant(2)(key, (3,)), by_fan_in(key, (3,))

    key = jax.random.key(1)
    np.testing.assert_equal(jax.device_get(jax.jit(draw)(key)), jax.device_get(draw(key)))


def test_new_shapes_compile_nothing(caplog):
    key = jax.random.key(0)
    nj.language_model(7, 4, 1).init(key)
    with jax.log_compiles():
        nj.language_model(1013, 23, 2).init(key)
        assert "Compiling" not in caplog.text
        jax.jit(lambda key: key)(key)
        assert "Compiling" in caplog.text
