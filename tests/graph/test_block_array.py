import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.errors import UsageError, WiringError
from nerv_jax.layers.splice import Splice
from tests.support import (
    L,
    assert_close,
    chain,
    normal,
    outputs_and_gradients,
    random_flags,
    random_params,
)

MLP = chain(L.Affine(2, 3), L.Tanh())
RECURRENT = chain(L.RNN(1, 2), L.Affine(2, 1))
KINDS = [MLP, L.Affine(3, 1), L.Sigmoid(2), nj.BlockArray([L.Affine(1, 2)] * 2)]


def check_against_blocks_alone(blocks):
    array = nj.BlockArray(blocks)
    network = nj.sequential(array=array)
    params, x, flags = (
        random_params(network),
        normal(0, 6, 2, array.dim_in),
        random_flags(0, 6, 2, True),
    )

    def alone(params, x):
        stripes = jnp.split(x, np.cumsum(array.widths)[:-1], axis=-1)
        ys = []
        for name, block, stripe in zip(array.names, array.blocks, stripes, strict=True):
            own = {f"block.{slot}": params[f"array.{name}.{slot}"] for slot in block.param_specs()}
            ys += nj.sequential(block=block).apply(
                own, [stripe], flags=flags, tuning=nj.Tuning(reference=True)
            )[0]
        y = jnp.concatenate(ys, axis=-1)
        return jnp.sin(y + 1).sum(), y

    (for_params, for_x), y = jax.jit(jax.grad(alone, (0, 1), has_aux=True))(params, x)
    got = outputs_and_gradients(network, params, [x], flags)
    assert_close(got, ([y], dict(for_params), for_x))


@settings(max_examples=3)
@given(st.lists(st.sampled_from(KINDS), min_size=2, max_size=5))
def test_values_and_gradients_are_those_of_the_blocks_alone(blocks):
    check_against_blocks_alone(blocks)


def test_recurrent_spliced_and_nnx_blocks_between_equal_ones():
    module = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    splice = Splice(1, (-1, 1))
    check_against_blocks_alone([RECURRENT, MLP, module, RECURRENT, RECURRENT, splice, MLP, splice])


def test_small_equal_blocks_share_one_product():
    def products(blocks, **options):
        network = nj.sequential(array=nj.BlockArray(blocks))
        x = normal(0, 4, 1, 2 * len(blocks))
        program = jax.make_jaxpr(lambda p: network.apply(p, [x], **options))(random_params(network))
        return str(program).count("dot_general")

    assert products([chain(L.Affine(2, 3), L.Tanh()) for _ in range(5)]) == 1
    assert products([MLP, L.Affine(2, 1), MLP]) == 2
    assert products([MLP] * 5, tuning=nj.Tuning(reference=True)) == 5
    assert products([L.Affine(2, 5000)] * 3) == 3


def test_state_is_carried_from_chunk_to_chunk():
    network = nj.sequential(array=nj.BlockArray([RECURRENT, MLP, RECURRENT]))
    params, x = random_params(network), normal(0, 6, 2, 4)
    (first,), carry = network.apply(params, [x[:3]])
    (second,), _ = network.apply(params, [x[3:]], carry)
    assert_close(np.concatenate([first, second]), network.apply(params, [x])[0][0])


def test_frame_wise_array_fits_after_pooling():
    network = nj.sequential(pool=L.Pool("sum"), array=nj.BlockArray([L.Tanh(1), L.Tanh(1)]))
    x = normal(0, 5, 2)
    assert_close(nj.Model(network, {})(x), np.tanh(x.sum(axis=0)))


def test_each_block_drops_its_own_units():
    network = nj.sequential(array=nj.BlockArray([L.Dropout(0.5)] * 2, widths=[32, 32]))
    (y,), _ = network.apply({}, [np.ones((1, 1, 64))], key=jax.random.key(0))
    assert not np.array_equal(y[..., :32], y[..., 32:])


def test_frozen_block_stays_put_and_passes_errors_on():
    array = nj.BlockArray([MLP, MLP], frozen=["block1"])
    network = nj.sequential(array=array, loss=L.SquaredError())
    params, x, target = random_params(network), normal(0, 4, 2, 4), normal(1, 4, 2, 6)
    _, gradients, for_x = outputs_and_gradients(network, params, [x, target])
    assert np.all(for_x != 0) and not np.any(gradients["array.block1.layer1.weight"])
    trainer = nj.Trainer(network, optax.adamw(0.1, weight_decay=0.5))
    state, _ = trainer.step(trainer.init(jax.random.key(0), params), nj.Batch(x, target))
    moved = {id for id in params if not np.array_equal(params[id], state.params[id])}
    assert moved == {"array.block2.layer1.weight", "array.block2.layer1.bias"}


def test_array_survives_json_and_pickle():
    network = nj.sequential(array=nj.BlockArray([RECURRENT, KINDS[3]], frozen="block2"))
    assert nj.Network.from_dict(network.to_dict()) == network == pickle.loads(pickle.dumps(network))


@pytest.mark.parametrize(
    ("blocks", "options", "message"),
    [
        ([], {}, "at least 1 block, and has 0"),
        ([MLP, nj.sequential()], {}, "block2 is empty.* 1 layer.* 0"),
        ([MLP, MLP], {"dim_in": 5}, r"input width of 5.* 4 \(2 \+ 2\)"),
        ([MLP, MLP], {"dim_out": 5}, r"output width of 5.* 6 \(3 \+ 3\)"),
        ([MLP], {"widths": [3]}, "takes a width of 2, but its stripe has 3"),
        ([MLP, L.Tanh()], {}, "width of block2 is open"),
        ([L.Embedding(5, 2)], {}, "takes ids"),
        ([L.Affine([1, 2], 3)], {}, "block1 has 2 and 1"),
        ([MLP], {"frozen": [0]}, "Unknown block 0.*block1"),
    ],
)
def test_bad_array_is_refused(blocks, options, message):
    with pytest.raises((WiringError, UsageError), match=message):
        nj.BlockArray(blocks, **options)
