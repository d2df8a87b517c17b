"""Wirings that a new network or run refuses, and that what is stored keeps."""

import copy

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import nerv_jax as nj
from nerv_jax.errors import WiringError
from tests.support import L, assert_close, chain, normal


@pytest.mark.parametrize("loss", [L.SoftmaxCrossEntropy(3), L.CTC(3)])
def test_a_softmax_before_a_loss_of_logits_is_refused(loss):
    for before in ([L.Softmax(3)], [L.Softmax(3), L.Dropout(0.1)], [chain(L.Softmax(3))]):
        with pytest.raises(WiringError, match="would normalise again"):
            chain(*before, loss)


def test_a_stored_network_still_normalises_twice():
    stored = chain(L.Softmax(3), L.SoftmaxCrossEntropy(3, literal=True)).to_dict()
    assert "literal" not in str(stored)
    model, x = nj.Model(copy.deepcopy(nj.Network.from_dict(stored)), {}), normal(0, 2, 3)
    assert_close(model(x, [1, 1])[:, 0], -log_softmax(softmax(x, axis=1), axis=1)[:, 1])


def trainer_of(pool_arguments):
    layers = [
        {"name": "rnn", "type": "RNN", "arguments": '{"dim_in": 1, "hidden": 1}'},
        {"name": "pool", "type": "Pool", "arguments": pool_arguments},
    ]
    ends = [("<input>[1]", "rnn"), ("rnn", "pool"), ("pool", "<output>[1]")]
    graph = {"layers": layers, "connections": [{"source": a, "target": b} for a, b in ends]}
    optimizer = {"method": "sgd", "learning_rate": 0.1}
    config = nj.TrainerConfig(model_config={"graph": graph}, opt_config=optimizer)
    return nj.Trainer.from_config(config, progress=False)


def test_a_configs_start_frame_begins_no_run_but_resumes_one(tmp_path):
    plain, meant = trainer_of('{"mode": "first"}'), trainer_of('{"mode": "first", "literal": true}')
    state, data = plain.init(jax.random.key(0)), [nj.Batch(np.ones((2, 1, 1), np.float32))]
    with pytest.raises(WiringError, match="takes the first frame"):
        plain.fit(state, data, epochs=1, run=tmp_path / "run")
    with pytest.raises(WiringError, match="takes the first frame"):
        plain.step(state, data[0])
    meant.fit(state, data, epochs=1, run=tmp_path / "run")
    resumed, _ = plain.fit(state, data, epochs=2, run=tmp_path / "run", resume=True)
    assert resumed.params == meant.fit(state, data, epochs=2)[0].params


def test_a_softmax_loss_of_one_class_is_refused():
    with pytest.raises(WiringError, match="always 0"):
        chain(L.Affine(2, 1), L.SoftmaxCrossEntropy())
