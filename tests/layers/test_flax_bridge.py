import jax
import numpy as np
import optax
import pytest
from flax import nnx

import nerv_jax as nj
from nerv_jax.errors import WiringError
from tests.support import assert_close, normal

X = normal(0, 5, 2, 3)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(3, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.down(self.drop(self.norm(self.up(x))))


def test_a_module_is_a_layer_of_which_only_the_params_train():
    block = Block(nnx.Rngs(0))
    network = nj.sequential(block=block, loss=nj.layers.SquaredError())
    trainer = nj.Trainer(network, optax.sgd(0.01))
    state = trainer.init(jax.random.key(0))
    assert len(state.params) == 6 and "block.norm.mean" not in state.params
    block.eval()
    plain, *dropped = (
        network.apply(state.params, [X], key=key, outputs=["block"])[0][0]
        for key in (None, jax.random.key(0), jax.random.key(1))
    )
    assert_close(plain, block(X))
    assert not np.allclose(plain, dropped[0]) and not np.allclose(*dropped)
    trained, _ = trainer.step(state, nj.Batch(X, X[..., :2]))
    assert not any(np.array_equal(trained.params[id], state.params[id]) for id in state.params)


def test_modules_of_one_structure_share_a_vmap_and_keep_their_own_weights():
    blocks = [Block(nnx.Rngs(seed)) for seed in range(3)]
    blocks[2].norm.mean[...] += 1
    array = nj.BlockArray(blocks)
    assert array.groups == ((0, 1), (2,))
    network = nj.sequential(array=array)
    (y,), _ = network.apply(network.init(jax.random.key(0)), [np.tile(X, 3)])
    for block in blocks:
        block.eval()
    assert_close(y, np.concatenate([block(X) for block in blocks], axis=-1))


def test_a_flax_cell_is_a_recurrent_layer():
    cell = nnx.LSTMCell(3, 4, rngs=nnx.Rngs(0))
    network = nj.sequential(cell=cell)
    expected = nnx.RNN(cell, time_major=True)(X, rngs=nnx.Rngs(0))
    assert_close(network.apply(network.init(jax.random.key(0)), [X])[0], [expected])


def test_a_module_that_would_mix_frames_is_refused():
    with pytest.raises(WiringError, match="would mix sequences"):
        nj.sequential(conv=nnx.Conv(3, 3, (3,), rngs=nnx.Rngs(0)))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_our_modules_are_batch_major_unless_asked(kind):
    module, turned = (
        getattr(nj.nnx, kind)(3, 4, time_major=time_major, rngs=nnx.Rngs(0))
        for time_major in (True, False)
    )
    marks = {"lengths": np.array([5, 2]), "resets": np.eye(5, 2, -1, bool)}
    y, state = module(X, **marks)
    other, other_state = turned(X.swapaxes(0, 1), **marks | {"resets": marks["resets"].T})
    assert_close((other.swapaxes(0, 1), other_state), (y, state))
    assert (y[2:, 1] == 0).all() and (y[:2] != 0).all()


def test_a_network_is_a_module():
    network = nj.sequential(gru=nj.layers.GRU(3, 2), bias=nj.layers.Bias(2, trainable=False))
    module = nj.nnx.NetworkModule(network, rngs=nnx.Rngs(0))
    gradients = nnx.jit(nnx.grad(lambda module: module(X)[0][0].sum()))(module)
    expected = jax.grad(lambda params: network.apply(params, [X])[0][0].sum())(module.to_repo())
    assert_close(nnx.to_pure_dict(gradients)["weights"], dict(expected.select("gru.*")))
