import jax
import optax
import pytest

import nerv_jax as nj
from tests.support import assert_close, normal

RATE = optax.linear_schedule(0.1, 0.01, 3)


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (nj.optim.sgd(RATE, clip_norm=2.0), [optax.sgd(RATE)]),
        (
            nj.optim.sgd(0.1, clip_norm=2.0, momentum=0.9, weight_decay=0.1),
            [optax.add_decayed_weights(0.1), optax.sgd(0.1, 0.9)],
        ),
        (
            nj.optim.adam(RATE, clip_norm=2.0, weight_decay=0.1),
            [optax.adamw(RATE, weight_decay=0.1)],
        ),
    ],
)
def test_rules_equal_their_optax_chains(ours, stock):
    def trained(optimizer):
        params = {"a": normal(0, 3), "b": normal(1, 2, 2)}
        state, update = optimizer.init(params), jax.jit(optimizer.update)
        for scale in (3.0, 0.1, 1.0):
            gradients = {id: scale * value for id, value in params.items()}
            updates, state = update(gradients, state, params)
            params = optax.apply_updates(params, updates)
        return params

    assert_close(trained(ours), trained(optax.chain(optax.clip_by_global_norm(2.0), *stock)))
