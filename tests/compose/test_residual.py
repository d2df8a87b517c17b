import dataclasses

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import WiringError
from tests.support import L, assert_close, chain, normal, random_flags, random_params

FLAGS = random_flags(3, 8, 3, whole=True)
X = np.where(FLAGS[..., None] != 0, normal(0, 8, 3, 2), np.nan)
BODIES = {
    "open width": L.Tanh(),
    "frames": chain(L.RMSNorm(2), L.Affine(2, 2)),
    "cell": L.GRU(2, 2),
    "future": chain(L.Splice(2, [0, 1]), L.Residual(L.CausalConv(4)), L.Affine(4, 2)),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_residual_adds_its_input_to_its_body_and_has_its_parameters(name):
    plain, network = nj.sequential(it=BODIES[name]), nj.sequential(it=L.Residual(BODIES[name]))
    assert network.param_shapes == plain.param_shapes
    assert nj.Network.from_dict(network.to_dict()) == network
    params = random_params(plain)
    (y,), (inner,) = (net.apply(params, [X], flags=FLAGS)[0] for net in (network, plain))
    assert_close(y, inner + np.nan_to_num(X))


def test_a_residual_streams_with_its_bodys_look_ahead():
    network = chain(L.Residual(BODIES["future"]))
    model, x = nj.Model(network, random_params(network)), normal(0, 5, 2)
    stream = model.stream()
    assert_close(np.concatenate([stream(x[:1]), stream(x[1:]), stream.flush()]), model(x))


def test_a_residual_follows_its_body_past_a_pool_and_when_it_is_replaced():
    across = L.Residual(L.GRU(2, 2))
    with pytest.raises(WiringError, match="runs over time"):
        chain(L.Pool("mean"), across)
    network = chain(L.Pool("mean"), dataclasses.replace(across, body=L.Identity(2)))
    assert_close(nj.Model(network, {})(np.ones((3, 2))), np.full(2, 2))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (L.Affine(2, 3), r"End the body with Affine\(3, 2\)"),
        (L.Sum(), "one input and one output"),
        (L.Embedding(3, 3), "frames of values"),
        (L.Affine(2, 2, ids={"weight": "w"}), "give ids= to Residual"),
        (np.tanh, "no layer"),
    ],
)
def test_a_body_that_cannot_be_added_to_its_input_is_refused(body, message):
    with pytest.raises(WiringError, match=message):
        L.Residual(body)
