import jax
import numpy as np
import optax
import pytest

import nerv_jax as nj
from nerv_jax.errors import UsageError
from nerv_jax.toolkits.speech.rule import kaldi
from tests.support import assert_close, normal


def test_rule_follows_its_equations_with_each_parameters_own_settings():
    values = {"a.weight": normal(0, 3, 2), "a.bias": normal(1, 2), "b.weight": normal(2, 2, 2)}
    own = {
        "a.weight": {"learn_rate_coef": 0.5, "max_norm": 0.8},
        "a.bias": {"learn_rate_coef": 2.0, "grad_clip": 0.3},
        "b.weight": {"learn_rate_coef": 0.0, "max_norm": 0.1},
    }
    params = nj.ParamRepo(values, {id: {"kaldi": note} for id, note in own.items()})
    rule = kaldi(0.1, momentum=0.5, l2_penalty=0.01)
    state, update = rule.init(params), jax.jit(rule.update)
    weight, bias, for_weight, for_bias = values["a.weight"], values["a.bias"], 0, 0
    for step in range(3):
        gradients = params.map(lambda _, value, step=step: normal(10 + step, *value.shape))
        updates, state = update(gradients, state, params, num_frames=4)
        params = optax.apply_updates(params, updates)
        for_weight = 0.5 * for_weight + gradients["a.weight"]
        for_bias = np.clip(0.5 * for_bias + gradients["a.bias"], -0.3, 0.3)
        weight = weight * (1 - 0.05 * 0.01 * 4) - 0.05 * for_weight
        weight, bias = (
            weight / np.maximum(np.linalg.norm(weight, axis=0) / 0.8, 1),
            bias - 0.2 * for_bias,
        )
    assert_close(dict(params), values | {"a.weight": weight, "a.bias": bias})


def test_decay_needs_the_number_of_frames():
    rule, params = kaldi(l2_penalty=0.1), {"w": np.ones((2, 2))}
    with pytest.raises(UsageError, match="num_frames"):
        rule.update(params, rule.init(params), params)
