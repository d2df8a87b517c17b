"""`jax.export` of a user's own function that applies a network."""

import jax
import numpy as np
import pytest
from jax import export

import nerv_jax as nj
from tests.serve.networks import model_of, sequence
from tests.support import L, assert_close, chain, normal, random_params


def test_a_carry_and_a_repo_can_be_serialised():
    network = chain(L.GRU(3, 5))
    params, x = random_params(network), normal(0, 1, 1, 3)
    step = jax.jit(lambda params, x, carry: network.apply(params, [x], carry))
    carry = step(params, x, None)[1]
    stored = export.export(step)(params, x, carry).serialize()
    assert_close(export.deserialize(stored).call(params, x, carry), step(params, x, carry))


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["7, b", "t, 1", "t, b"])
@pytest.mark.parametrize(
    "name", ["own cell", "blocks", "frame blocks", "delays", "linear", "pools"]
)
def test_time_and_batch_may_be_symbolic(name, shape):
    model = model_of(name)
    x = sequence(model, 0, 7)[0][:, None]
    apply = jax.jit(lambda x: model.network.apply(model.params, [x])[0])
    kind = jax.ShapeDtypeStruct(export.symbolic_shape(f"{shape}, {x.shape[2]}"), x.dtype)
    exported = export.export(apply)(kind)
    if shape == "t, b":
        assert_close(exported.call(x), apply(x))
    assert len(exported.out_avals) == len(jax.eval_shape(apply, x))


def test_a_loss_and_the_plain_cells_export_with_symbolic_sizes():
    network = nj.language_model(5, 3, 1)
    params, sizes = random_params(network), export.symbolic_shape("t, b")
    ids = jax.ShapeDtypeStruct(sizes, np.int32)
    loss = export.export(jax.jit(lambda x: network.apply(params, [x, x])[0][0]))(ids)
    assert loss.out_avals[0].shape == (*sizes, 1)
    weights = normal(0, 2, 9), normal(1, 3, 9)
    frames = jax.ShapeDtypeStruct((*sizes, 2), np.float32)
    assert export.export(jax.jit(lambda x: nj.gru(x, *weights)[0]))(frames).out_avals[0].ndim == 3
