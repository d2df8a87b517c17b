import jax
import numpy as np
import optax
import pytest

import nerv_jax as nj
from nerv_jax.toolkits.nerv.rule import nerv
from tests.support import assert_close, normal

SHAPES = {"typed": (1, 3), "exempt": (2, 3), "matrix": (2, 3), "row": (1, 3), "vector": (3,)}
TYPES = {"typed": {"type": "nerv.LinearTransParam"}, "exempt": {"type": "nerv.MatrixParam"}}


def drawn(seed):
    return nj.ParamRepo({id: normal(seed, *shape) for id, shape in SHAPES.items()}, TYPES)


@pytest.mark.parametrize(("decayed", "decaying"), [(None, {"typed", "matrix"}), ("v*", {"vector"})])
def test_the_rule_follows_its_equations(decayed, decaying):
    rule = nerv(
        lambda step: 0.8 / (1 + step), batch_size=4, momentum=0.9, weight_cost=0.1, decayed=decayed
    )
    params = drawn(0)
    state, expected, correction = rule.init(params), dict(params), dict.fromkeys(params, 0)
    for step in range(3):
        gradients, rate = drawn(step + 1), 0.8 / (1 + step)
        assert rule.learning_rate(state) == pytest.approx(rate)
        updates, state = jax.jit(rule.update)(gradients, state, params, value=1.0)
        params = optax.apply_updates(params, updates)
        for id in params:
            correction[id] = 0.9 * correction[id] + gradients[id]
            moved = expected[id] - rate * (1 - 0.9) / 4 * correction[id]
            expected[id] = moved * (1 - rate * 0.1 * (id in decaying))
    assert_close(dict(params), expected, 1e-6)


def test_it_chains_and_takes_any_tree():
    rule, params = optax.chain(optax.clip(1.0), nerv(0.5, batch_size=2)), [np.float32([0, 0])]
    updates, _ = rule.update([np.float32([4, -0.5])], rule.init(params))
    assert updates[0].tolist() == [-0.25, 0.125]


@pytest.mark.parametrize("setting", [{"momentum": 1}, {"batch_size": 0}, {"weight_cost": -1}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(nj.errors.UsageError, match=next(iter(setting))):
        nerv(0.1, **{"batch_size": 1} | setting)
