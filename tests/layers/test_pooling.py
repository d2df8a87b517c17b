import warnings

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import NervWarning, WiringError
from tests.support import L, assert_close, chain, normal, random_params

BOTH_WAYS = L.Bidirectional(L.GRU(2, 3))


@pytest.mark.parametrize(
    ("layers", "repair"),
    [
        ([BOTH_WAYS, L.Pool("last")], "ends"),
        ([BOTH_WAYS, L.Dropout(0.1), L.Pool("first")], "ends"),
        ([chain(BOTH_WAYS, L.Tanh()), L.Pool("last")], "ends"),
        ([L.GRU(2, 3, reverse=True), L.Pool("last")], "first"),
    ],
)
def test_pooling_a_direction_that_has_only_begun_warns(layers, repair):
    with pytest.warns(NervWarning, match=rf'use Pool\("{repair}"\)'):
        chain(*layers)


def test_ends_gives_the_final_state_of_each_direction():
    with warnings.catch_warnings(action="error"):
        chain(BOTH_WAYS, L.GRU(6, 2), L.Pool("last"))
        network = chain(BOTH_WAYS, L.Pool("ends"))
    model = nj.Model(network, random_params(network))
    for frames, ends in model.predict(
        [normal(0, 5, 2), normal(1, 2, 2)], outputs=[*network.layers]
    ):
        assert_close(ends, np.r_[frames[-1, :3], frames[0, 3:]])
    with pytest.raises(WiringError, match="width is 3"):
        nj.Model(chain(L.Pool("ends")), {})(normal(0, 2, 3))
