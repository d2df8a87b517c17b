"""A layer does not run without a part of the weights that it was trained with."""

import jax
import pytest

import nerv_jax as nj
from nerv_jax.errors import ParamError
from nerv_jax.layers import LSTM, Affine, Bidirectional
from tests.support import assert_close, normal, random_params


@pytest.mark.parametrize("wrap", [lambda x: x, Bidirectional, lambda x: nj.sequential(cell=x)])
def test_peepholes_for_a_layer_without_them_are_refused(wrap):
    trained = random_params(nj.sequential(lstm=wrap(LSTM(2, 3, peepholes=True))))
    network = nj.sequential(lstm=wrap(LSTM(2, 3)))
    with pytest.raises(ParamError, match=r"peepholes.*params\.remove"):
        nj.Model(network, trained)
    with pytest.raises(ParamError, match="peepholes"):
        network.init(jax.random.key(0), trained)


def test_other_layers_weights_and_stored_models_are_taken(tmp_path):
    inner = {"fc": Affine(2, 2, bias=False)}
    params = random_params(nj.sequential(body=nj.sequential(fc=Affine(2, 2), head=Affine(2, 2))))
    network, x = nj.sequential(body=nj.sequential(**inner)), normal(0, 3, 2)
    expected = x @ params["body.fc.weight"]
    assert_close(nj.Model(network, params.remove(["body.fc.bias"]))(x), expected)
    network.stored_unread = ["body.fc.bias"]
    nj.save_model(tmp_path / "old", nj.Model(network, params))
    stored = nj.load_model(tmp_path / "old")
    assert stored.params == params
    assert_close(stored(x), expected)
