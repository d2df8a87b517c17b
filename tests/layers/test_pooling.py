import pickle

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import WiringError
from tests.support import L, assert_close, chain, normal, random_params

BOTH_WAYS = L.Bidirectional(L.GRU(2, 3))
FORWARD, BACKWARD = L.GRU(2, 2), L.GRU(2, 2, reverse=True)


def cycle(delay):
    wires = [("<input>", "mix[1]"), ("mix", "mix[2]", delay), ("mix", "<output>")]
    return nj.Network({"mix": L.Affine((2, 2), 2)}, wires)


def side_by_side(left, right):
    wires = [("<input>", "a"), ("<input>", "b"), ("a", "join[1]"), ("b", "join[2]")]
    layers = {"a": left, "b": right, "join": L.Concat((2, 2))}
    return nj.Network(layers, [*wires, ("join", "<output>")])


@pytest.mark.parametrize(
    ("layers", "right"),
    [
        ([BOTH_WAYS], "ends"),
        ([BOTH_WAYS, L.Dropout(0.1)], "ends"),
        ([chain(BOTH_WAYS, L.Tanh())], "ends"),
        ([side_by_side(FORWARD, BACKWARD)], "ends"),
        ([L.Affine(2, 4), nj.BlockArray([FORWARD, BACKWARD])], "ends"),
        ([FORWARD], "last"),
        ([BOTH_WAYS, L.GRU(6, 2)], "last"),
        ([L.Residual(FORWARD), L.Splice(2, (-1, 1))], "last"),
        ([cycle(1)], "last"),
        ([BACKWARD], "first"),
        ([BACKWARD, L.CausalConv(2)], "first"),
        ([cycle(-1)], "first"),
    ],
)
def test_only_the_frame_of_the_final_state_is_pooled(layers, right):
    chain(*layers, L.Pool(right))
    for mode in {"first", "last", "ends"} - {right}:
        with pytest.raises(WiringError, match=rf'use Pool\("{right}"\)'):
            chain(*layers, L.Pool(mode))


def test_halves_in_the_wrong_order_are_refused():
    with pytest.raises(WiringError, match="has read that frame only"):
        chain(side_by_side(BACKWARD, FORWARD), L.Pool("ends"))


def test_wirings_that_take_every_final_state_are_kept():
    chain(BOTH_WAYS, L.Affine(6, 2), L.Pool("ends"))
    wires = [
        ("<input>", "rnn"),
        ("rnn", "a"),
        ("rnn", "b"),
        ("a", "<output>"),
        ("b", "<output>[2]"),
    ]
    nj.Network({"rnn": BOTH_WAYS, "a": L.Pool("first"), "b": L.Pool("last")}, wires)
    wires = [("<input>", "rnn"), ("rnn", "cut"), ("cut[2]", "pool"), ("pool", "<output>")]
    nj.Network({"rnn": BOTH_WAYS, "cut": L.Split((3, 3)), "pool": L.Pool("first")}, wires)


def test_a_stored_network_keeps_its_literal_frame(tmp_path):
    stored = chain(BOTH_WAYS, L.Pool("mean")).to_dict()
    stored["layers"]["layer2"] = {"type": "Pool", "mode": "last"}
    network = nj.Network.from_dict(stored)
    assert network.to_dict() == stored and pickle.loads(pickle.dumps(network)) == network
    assert network == chain(BOTH_WAYS, L.Pool("last", literal=True))
    nj.save_model(tmp_path / "model", nj.Model(network, random_params(network)))
    model = nj.load_model(tmp_path / "model")
    frames, pooled = model(normal(0, 4, 2), outputs=[*network.layers])
    assert_close(pooled, frames[-1])
    nj.export(tmp_path / "model.jax", model)


def test_ends_gives_the_final_state_of_each_direction():
    network = chain(BOTH_WAYS, L.Pool("ends"))
    model = nj.Model(network, random_params(network))
    for frames, ends in model.predict(
        [normal(0, 5, 2), normal(1, 2, 2)], outputs=[*network.layers]
    ):
        assert_close(ends, np.r_[frames[-1, :3], frames[0, 3:]])
    with pytest.raises(WiringError, match="width is 3"):
        nj.Model(chain(L.Pool("ends")), {})(normal(0, 2, 3))


def test_a_paddle_model_keeps_its_literal_frame(tmp_path):
    script = tmp_path / "model.py"
    script.write_text(
        "from paddle.trainer_config_helpers import *\n"
        "settings(batch_size=1, learning_rate=0.1)\n"
        "cell = recurrent_layer(input=data_layer(name='x', size=2), reverse=True, name='cell')\n"
        "outputs(last_seq(input=cell))\n"
    )
    network = nj.TrainerConfig.from_file(script, allow_script=True).model_config.build()
    model, x = nj.Model(network, random_params(network)), normal(0, 4, 2)
    assert_close(model(x), model(x[-1:]))
    assert pickle.loads(pickle.dumps(network)) == network
