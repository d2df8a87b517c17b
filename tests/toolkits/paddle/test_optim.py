import warnings

import jax
import numpy as np
import optax
import pytest

import nerv_jax as nj
from nerv_jax.errors import ConfigError, NervWarning
from tests import conformance


def rule_of(parameter=(), **fields):
    own = {"name": "w", "size": 1, **dict(parameter)}
    opt_config = {"learning_rate": 0.5, **fields}
    config = nj.TrainerConfig(model_config={"parameters": [own]}, opt_config=opt_config)
    return config.optimization_config.build()


def trace(rule, initial, gradients, batch_sizes=None, passes=None):
    """The weights, and their averages, after each step."""
    params = nj.ParamRepo({"w": np.asarray(initial, np.float32)}).to(nj.DEVICE)
    state, values, averages = rule.init(params), [], []

    @jax.jit
    def step(params, state, gradient, size):
        updates, state = rule.update(
            params.map(lambda *_: gradient), state, params, num_sequences=size
        )
        params = optax.apply_updates(params, updates)
        return params, state, rule.averaged(state, params) if rule.averaged else params

    for t, gradient in enumerate(np.asarray(gradients, np.float32)):
        if passes is not None and t and passes[t] != passes[t - 1]:
            state, params = jax.jit(rule.end_epoch)(state, params)
        size = None if batch_sizes is None else batch_sizes[t]
        params, state, average = step(params, state, gradient, size)
        values.append(params["w"])
        averages.append(average["w"])
    return np.array(values), np.array(averages)


@pytest.mark.parametrize(
    ("fields", "parameter", "expected"),
    [
        ({}, {"momentum": 0.5, "decay_rate": 1, "learning_rate": 0.5}, [0.25, -0.6875]),
        ({"learning_method": "torch_momentum"}, {"momentum": 0.5}, [0, -1]),
        ({"learning_method": "adagrad", "ada_epsilon": 0}, {}, [0.5, 0.5 - 8**-0.5]),
        ({"learning_method": "decayed_adagrad", "ada_epsilon": 0}, {}, [0.5, 0]),
        (
            {"learning_method": "rmsprop", "ada_epsilon": 0, "ada_rou": 0.5},
            {},
            [1 - 3**-0.5, 1 - 3**-0.5 - 1.75**-0.5],
        ),
        (
            {"learning_method": "adadelta", "ada_epsilon": 4, "ada_rou": 0},
            {},
            [1 - 0.5**0.5, 1 - 0.5**0.5 - 0.75**0.5],
        ),
        ({"learning_method": "adam"}, {}, [0.5, 0]),
        ({"learning_method": "adamax"}, {}, [0.5, 0]),
        ({"gradient_clipping_threshold": 0.5}, {}, [0.75, 0.5]),
        ({"gradient_clipping_threshold": 0.5}, {"gradient_clipping_threshold": 1}, [0.5, 0]),
        ({"learning_rate": 0.25}, {"decay_rate_l1": 1}, [0.25, 0]),
        ({}, {"decay_rate": 1, "num_batches_regularization": 2}, [0, -0.5]),
        ({}, {"is_static": True, "decay_rate": 1}, [1, 1]),
    ],
)
def test_two_steps_worked_by_hand(fields, parameter, expected):
    values = trace(rule_of(parameter, **fields), [1], [[2], [2]])[0]
    np.testing.assert_allclose(values[:, 0], expected, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "a", "b", "rates"),
    [
        ("poly", 0.5, 1, [1 / 2, 1 / 3, 1 / 4]),
        ("caffe_poly", 4, 2, [1 / 4, 0, 0]),
        ("exp", 0.25, 4, [1 / 2, 1 / 4, 1 / 8]),
        ("discexp", 0.5, 4, [1, 1 / 2, 1 / 2]),
        ("linear", 0.2, 0.1, [0.6, 0.2, 0.1]),
        ("manual", 0, 0, [0.5, 0.25, 0.25]),
        ("pass_manual", 0, 0, [1, 1, 0.5]),
    ],
)
def test_schedules_count_the_current_batch(name, a, b, rates):
    rule = rule_of(
        learning_rate=1,
        batch_size=2,
        learning_rate_schedule=name,
        learning_rate_decay_a=a,
        learning_rate_decay_b=b,
        learning_rate_args="0:1,2:0.5,3:0.25",
    )
    values = trace(rule, [0], [[-1]] * 3, passes=[0, 0, 1])[0]
    np.testing.assert_allclose(values[:, 0], np.cumsum(rates), atol=1e-6)


def test_the_average_covers_this_window_and_the_last():
    rule = rule_of(learning_rate=1, average_window=1, max_average_window=2)
    assert trace(rule, [0], [[-1]] * 5)[1][:, 0].tolist() == [1, 1.5, 2, 3.5, 4]


def test_pruning_holds_the_small_weights_at_zero():
    rule = rule_of({"update_hooks": [{"type": "pruning", "sparsity_ratio": 0.5}]})
    assert trace(rule, [1, -4, 3, 2], [[2] * 4] * 2)[0][-1].tolist() == [0, -6, 1, 0]


def test_sparse_update_steps_used_rows_and_settles_their_decay_later():
    rule = rule_of({"sparse_update": True, "decay_rate": 2})
    gradients = [[[2], [0], [0]], [[0], [2], [0]], [[0], [0], [0]]]
    values = trace(rule, [[7], [7], [6]], gradients, passes=[0, 0, 1])[0]
    assert values[..., 0].tolist() == [[3, 7, 6], [3, 2, 6], [1.5, 2, 2]]


def test_adamax_leaves_a_weight_without_gradient_alone():
    assert trace(rule_of(learning_method="adamax"), [1], [[0]])[0].item() == 1


def test_a_changed_view_keeps_its_parameters_and_chains_in_optax():
    config = nj.TrainerConfig(
        model_config={"parameters": [{"name": "w", "size": 1, "learning_rate": 3}]},
        opt_config={"learning_rate": 1},
    )
    chain = optax.chain(config.opt_config.replace(learning_rate=2).build(), optax.scale(10))
    for params in ({"w": np.ones(1)}, np.ones(1)):
        assert jax.tree.leaves(chain.update(params, chain.init(params), params)[0]) == [-60]


@pytest.mark.parametrize(
    ("fields", "parameter", "words"),
    [
        ({"learning_method": "adam"}, {"decay_rate": 1}, "adam ignores the L2 decay_rate of 'w'"),
        ({"learning_method": "adamax"}, {"momentum": 1}, "adamax ignores the momentum"),
        ({"learning_method": "adagrad", "learning_rate_schedule": "linear"}, {}, "schedule"),
        ({"l2weight": 1}, {}, "l2weight"),
    ],
)
def test_ignored_settings_are_warned_of(fields, parameter, words):
    with pytest.warns(NervWarning, match=words):
        rule_of(parameter, **fields)


@pytest.mark.parametrize(
    ("fields", "parameter", "words"),
    [
        ({"learning_method": "adan"}, {}, "Did you mean 'adam'"),
        ({"algorithm": "owlqn"}, {}, "owlqn"),
        ({"learning_rate_schedule": "manual"}, {}, "pairs of a count and a factor"),
        ({"learning_rate_schedule": "exp"}, {}, "learning_rate_decay_b above 0"),
        ({}, {"decay_rate_l1": 1, "momentum": 0.9}, "'w' has momentum"),
        ({"learning_method": "adam"}, {"sparse_update": True}, "sparse_update"),
    ],
)
def test_impossible_settings_are_refused(fields, parameter, words):
    with pytest.raises(ConfigError, match=words):
        rule_of(parameter, **fields)


@pytest.mark.parametrize("case", conformance.cases("paddle", "optimizers"))
def test_paddles_traces(case):
    folder = conformance.folder("paddle")
    data = np.load(folder / case["data"])
    with warnings.catch_warnings(action="ignore", category=NervWarning):
        rule = nj.TrainerConfig.from_file(folder / case["config"]).optimization_config.build()
    got = trace(rule, data["initial"], data["gradients"], data["batch_sizes"], data["passes"])
    tolerance = {"rtol": case["tolerance"], "atol": case["tolerance"]}
    np.testing.assert_allclose(got[0], data["values"], **tolerance)
    np.testing.assert_allclose(got[1], data.get("averaged", data["values"]), **tolerance)


@pytest.mark.parametrize(
    "fields",
    [
        {"clip_norm": 1},
        {"momentum": 0.9},
        {"weight_decay": 1},
        {"gradient_clipping_threshold": 1, "method": "sgd"},
        {"learning_rate_decay_a": 1, "method": "adam"},
    ],
)
def test_a_setting_of_the_other_kind_of_optimiser_is_refused(fields):
    with pytest.raises(ConfigError, match=next(iter(fields))):
        rule_of(**fields)
