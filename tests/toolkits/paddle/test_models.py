import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logsumexp, softmax

import nerv_jax as nj
from nerv_jax.errors import ConfigError, DataError
from nerv_jax.toolkits.paddle.formats.pairing import paddle_model
from tests import conformance
from tests.support import assert_close, normal, random_params
from tests.toolkits.paddle.support import CLASSIFIER, config_of, pieces, run

STARTS, SUBSTARTS = [0, 5, 6], [0, 2, 5, 6]


@pytest.fixture
def model_of(tmp_path):
    def model_of(script):
        network = config_of(tmp_path, script).model_config.build()
        return nj.Model(nj.Network.from_dict(network.to_dict()), random_params(network))

    return model_of


def nested(x):
    return {"x.value": x, "x.starts": np.array(STARTS), "x.substarts": np.array(SUBSTARTS)}


def test_projections_and_costs_against_numpy(model_of):
    model = model_of("""
x, word, y = data_layer("x", 4), data_layer("word", 3), data_layer("y", 2)
p = mixed_layer(2, act=SigmoidActivation(), input=[
    slice_projection(x, [(0, 1), (3, 4)]), identity_projection(x, offset=1),
    table_projection(word, param_attr=ParamAttr("table")),
    trans_full_matrix_projection(x, param_attr=ParamAttr("w"))])
inputs(x, word, y)
outputs(p, multi_binary_label_cross_entropy(p, y), smooth_l1_cost(p, y), maxid_layer(x))
""")
    x, y, words = normal(0, 3, 4), np.array([[0.2, 0.9]] * 3), np.array([2, -1, 0])
    p, bits, smooth, best = model(x, words, y)
    rows = model.params["table"][words] * (words >= 0)[:, None]
    assert_close(p, expit(x[:, [0, 3]] + x[:, 1:3] + rows + x @ model.params["w"].T))
    assert_close(bits[:, 0], -np.log(1 - p[:, 0]) - np.log(p[:, 1]))
    assert_close(smooth[:, 0], np.square(p - y).sum(axis=1) / 2)
    assert best[:, 0].tolist() == x.argmax(axis=1).tolist()


def test_soft_labels_and_a_cost_that_no_output_names(tmp_path):
    script = "p = data_layer('p', 2)\ny = data_layer('y', 2)\nmse_cost(p, y, coeff=3)\n"
    config = config_of(tmp_path, script + "inputs(p, y)\noutputs(p)").model_config
    soft = config.layers[2].replace(type="soft_binary_class_cross_entropy")
    network = config.replace(layers=[*config.layers[:2], soft]).build()
    p, y = np.full((1, 1, 2), 0.25, np.float32), np.array([[[0.5, 1]]])
    value, slope = jax.value_and_grad(lambda p: network.apply({}, [p, y])[0][1].sum())(p)
    assert_close(value, -1.5 * np.log(0.25) - 0.5 * np.log(0.75))
    assert_close(slope, 3 * (p - y) / (p * (1 - p)))


def test_cells_equal_their_equations_and_their_groups(model_of):
    model = model_of("""
x, z = data_layer("x", 8), data_layer("z", 6)
shared = dict(reverse=True, gru_param_attr=ParamAttr("u"), gru_bias_attr=ParamAttr("c"))
outputs(lstmemory(x, param_attr=ParamAttr("w"), bias_attr=ParamAttr("b")),
        grumemory(z, reverse=True, param_attr=ParamAttr("u"), bias_attr=ParamAttr("c")),
        gru_group(z, **shared))
""")
    x, z = normal(0, 3, 8), normal(1, 3, 6)
    lstm, gru, group = model(x, z)
    w, b, u, bias = (model.params[id].squeeze() for id in "wbuc")
    h = c = g = np.zeros(2)
    for t in range(3):
        candidate, i, f, o = np.split(x[t] + h @ w + b[:8], 4)
        c = expit(i + b[8:10] * c) * np.tanh(candidate) + expit(f + b[10:12] * c) * c
        h = expit(o + b[12:] * c) * np.tanh(c)
        sums = z[2 - t] + bias
        update, reset = np.split(expit(sums[:4] + g @ u.ravel()[:8].reshape(2, 4)), 2)
        g = g + update * (np.tanh(sums[4:] + (reset * g) @ u.ravel()[8:].reshape(2, 2)) - g)
        assert_close([lstm[t], gru[2 - t], group[2 - t]], [h, g, g])
    assert "backward scan" in model.network.schedule()


def test_a_group_boots_from_an_id_and_repeats_an_input_that_is_no_sequence(model_of):
    model = model_of("""
def step(frame, fixed):
    before = embedding_layer(memory("id", 3, boot_with_const_id=2), 3, param_attr=ParamAttr("t"))
    scores = addto_layer([frame, fixed, before])
    maxid_layer(scores, name="id")
    return scores
x = data_layer("x", 3)
outputs(recurrent_group(step, [x, first_seq(x)]))
""")
    x, id = normal(0, 4, 3), 2
    for frame, scores in zip(x, model(x), strict=True):
        assert_close(scores, frame + x[0] + model.params["t"][id])
        id = scores.argmax()


ATTENTION = """
source, target = data_layer("source", 2), data_layer("target", 2)
def step(values, word):
    context = simple_attention(values, values, memory("state", 2), ParamAttr("w"), ParamAttr("v"))
    return addto_layer([context, word], name="state")
outputs(sum_cost(recurrent_group(step, [StaticInput(source, True), target], name="decoder")))
"""


def test_attention_reads_another_time_axis(model_of):
    model = model_of(ATTENTION)
    source, target, state = normal(0, 5, 2), normal(1, 3, 2), np.zeros(2)
    for word, got in zip(target, model(source, target, outputs=["state"]), strict=True):
        scores = np.tanh(state @ model.params["w"] + source) @ model.params["v"]
        state = softmax(scores[:, 0]) @ source + word
        assert_close(got, state)


def test_attention_agrees_with_the_plain_interpreter(model_of):
    model = model_of(ATTENTION)
    data = {"source.value": normal(0, 6, 2), "source.starts": STARTS}
    data |= {"target.value": normal(1, 5, 2), "target.starts": [0, 2, 5]}
    fast, plain = (
        run(model.network, model.params, ["source", "target"], data, gradients=True, reference=way)
        for way in (False, True)
    )
    assert_close(fast, plain)


def test_a_nested_group_that_hands_its_state_on_equals_a_flat_one(model_of):
    model = model_of("""
def cell(frame, **boot):
    return fc_layer([frame, memory("h", 2, **boot)], 2, name="h",
                    param_attr=[ParamAttr("w"), ParamAttr("u")], bias_attr=False)
def outer(sentence):
    before = memory("last", 2)
    words = recurrent_group(lambda frame: cell(frame, boot_layer=before), sentence)
    last_seq(words, name="last")
    return words
outputs(recurrent_group(outer, SubsequenceInput(data_layer("x", 2))))
""")
    x = normal(0, 6, 2)
    (rows,), _ = run(model.network, model.params, ["x"], nested(x))
    for t in range(6):
        before = np.zeros(2) if t in STARTS else rows[t - 1]
        assert_close(rows[t], np.tanh(x[t] @ model.params["w"] + before @ model.params["u"]))


def test_subsequences_are_pooled_expanded_and_normalised(model_of):
    model = model_of("""
x = data_layer("x", 1)
top = pooling_layer(x, agg_level=AggregateLevel.TO_SEQUENCE)
outputs(top, expand_layer(top, x, expand_level=ExpandLevel.FROM_SEQUENCE),
        addto_layer(x, SequenceSoftmaxActivation()), pooling_layer(top, SquareRootNPooling()))
""")
    x = normal(0, 6, 1)
    top, spread, weights, root = run(model.network, model.params, ["x"], nested(x))[0]
    assert_close(top, np.array([part.max(axis=0) for part in pieces(x, SUBSTARTS)]))
    assert_close(spread, np.repeat(top, np.diff(SUBSTARTS), axis=0))
    assert_close(weights, np.concatenate([softmax(part) for part in pieces(x, SUBSTARTS)]))
    assert_close(root, np.array([top[:2].sum(axis=0) / 2**0.5, top[2]]))
    assert np.isnan(model(x, [2, 3])[0]).all()


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    script = """
x = data_layer("x", 1)
outputs(first_seq(x, stride=3), pooling_layer(x, AvgPooling(), stride=3),
        mixed_layer(input=context_projection(x, 4, -1, ParamAttr("pad"))))
"""
    network = config_of(tmp_path_factory.mktemp("windows"), script).model_config.build()
    return nj.Model(network, random_params(network))


@settings(max_examples=8)
@given(st.lists(st.integers(-9, 9), min_size=1, max_size=8))
def test_strides_and_context_at_any_length(windows, values):
    x, count = np.array(values, np.float32), -(-len(values) // 3)
    first, mean, context = windows(x[:, None], np.ones(count))
    assert first[:, 0].tolist() == [x[max(0, len(x) - 3 * k)] for k in range(count, 0, -1)]
    assert_close(mean[:, 0], np.array([x[k : k + 3].mean() for k in range(0, len(x), 3)]))
    padded = np.insert(windows.params["pad"][:, 0], 1, x)
    assert_close(context, np.lib.stride_tricks.sliding_window_view(padded, 4))


def test_the_crf_against_all_paths(model_of):
    model = model_of("""
x, tag, shared = data_layer("x", 3), data_layer("tag", 3), ParamAttr("w")
outputs(crf_layer(x, tag, param_attr=shared), crf_decoding_layer(x, 3, tag, shared, name="best"))
""")
    x, tags, w = normal(0, 4, 3), (2, 0, 0, 1), model.params["w"]
    scores = {
        y: w[0, y[0]] + w[1, y[-1]] + x[range(4), y].sum() + w[2:][y[:-1], y[1:]].sum()
        for y in itertools.product(range(3), repeat=4)
    }
    cost, best, errors = model(x, tags, outputs=["<output>[1]", "best", "best/errors"])
    assert_close(cost[0], logsumexp(list(scores.values())) - scores[tags])
    assert tuple(best[:, 0]) == max(scores, key=scores.get)
    assert errors[:, 0].tolist() == (best[:, 0] != tags).tolist()


def test_dropout_masks_in_training_and_scales_otherwise(model_of):
    network = model_of("outputs(dropout_layer(data_layer('x', 1000), 0.25))").network
    x = np.ones((1, 1, 1000), np.float32)
    assert_close(network.apply({}, [x])[0], [0.75 * x])
    (dropped,), _ = network.apply({}, [x], key=jax.random.key(0))
    assert set(np.unique(dropped)) == {0, 1} and 0.7 < dropped.mean() < 0.8


def test_parameters_start_as_their_configs_say(model_of):
    params = model_of("""
x = data_layer("x", 100)
attrs = [ParamAttr("smart"), ParamAttr("flat", initial_min=1, initial_max=3)]
outputs(fc_layer([x, x], 50, param_attr=attrs, name="fc"))
""").network.init(jax.random.key(0))
    assert np.std(params["smart"]) == pytest.approx(0.1, rel=0.05)
    assert (np.min(params["flat"]), np.max(params["flat"])) == pytest.approx((1, 3), abs=0.01)
    assert not np.any(params["_fc.wbias"])


def batches():
    words = [np.random.default_rng(n).integers(0, 6, 2 + n % 5) for n in range(32)]
    return nj.batch_sequences(words, [int(w[-1] > 2) for w in words], batch_size=8)


def test_a_config_trains_on_the_fast_path_and_goes_to_orbax_and_back(tmp_path):
    config = config_of(tmp_path, CLASSIFIER)
    trainer = nj.Trainer.from_config(config, progress=False)
    assert "fused loss" in trainer.network.schedule()
    assert "own recurrence: lstm" in trainer.network.schedule()
    first = trainer.init(jax.random.key(0))
    state, history = trainer.fit(first, batches(), epochs=20)
    assert history[0].train_loss > 0.5 > 0.2 > history[-1].train_loss
    assert state.params.select("table") == first.params.select("table")

    model = paddle_model(config, trainer.model(state).params)
    nj.save_model(tmp_path / "a.paddle", model)
    nj.convert(tmp_path / "a.paddle", tmp_path / "orbax")
    nj.convert(tmp_path / "orbax", tmp_path / "b.paddle")
    assert (tmp_path / "a.paddle").read_bytes() == (tmp_path / "b.paddle").read_bytes()
    probabilities = model([1, 5])
    assert probabilities.sum() == pytest.approx(1) and probabilities[1] > 0.5
    assert nj.load_model(tmp_path / "orbax")([1, 5]).tolist() == probabilities.tolist()


def test_an_output_beside_the_cost_is_shown_once_and_not_minimised(model_of):
    model = model_of(CLASSIFIER + "outputs(prob)")
    cost, probabilities = model([1, 5], 1)
    assert_close(model([1, 5]), probabilities)
    trainer = nj.Trainer(model.network, nj.optim.sgd(1.0), progress=False)
    loss = trainer.evaluate(model.params, nj.batch_sequences([[1, 5]], [1])).loss
    assert loss == pytest.approx(cost.item())


def test_flat_parameters_are_taken_and_stray_ids_refused(model_of):
    model = model_of(CLASSIFIER)
    flat = nj.Model(model.network, model.params.map(lambda _, value: value.ravel()))
    assert_close(flat([1, -1]), model([1, -1]))
    with pytest.raises(DataError, match="from -1 to 5"):
        model([6])


def test_every_layer_that_cannot_run_is_listed(tmp_path):
    config = config_of(tmp_path, CLASSIFIER).model_config
    extra = [
        {"name": "conv", "type": "exconv"},
        {"name": "norm", "type": "batch_norm"},
        config.layers[1].replace(name="odd", active_type="swish"),
    ]
    config = nj.ModelConfig.from_toml(config.replace(layers=[*config.layers, *extra]).to_toml())
    with pytest.raises(ConfigError, match=r"'conv' \(exconv\), 'norm' .* 'odd' \(activation swish"):
        config.build()


@pytest.mark.parametrize(
    ("index", "changes", "cause"),
    [
        (1, {"inputs": [{"input_layer_name": "wort"}]}, "'wort', which is no layer. Did you mean"),
        (3, {"inputs": []}, "lstmemory layer 'lstm' has 0 inputs"),
        (3, {"size": 0}, "Cannot build the layer 'lstm'"),
        (5, {"size": 3}, "'_prob.w0' has size 6, but the layer .* needs 9"),
        (5, {"bias_parameter_name": "b"}, "needs 'b', which is not in parameters"),
        (5, {"type": "recurrent"}, "'prob' needs a sequence"),
        (6, {"name": "word"}, "Two layers are named 'word'"),
    ],
)
def test_a_broken_model_names_its_layer(tmp_path, index, changes, cause):
    config = config_of(tmp_path, CLASSIFIER).model_config
    layers = list(config.layers)
    layers[index] = layers[index].replace(**changes)
    with pytest.raises(ConfigError, match=cause):
        config.replace(layers=layers).build()


def test_a_graph_of_our_layers_is_built_from_toml():
    config = nj.ModelConfig.from_toml("""
[graph]
layers = [{ name = "mix", type = "Affine", arguments = { dim_in = [2, 3], dim_out = 3 } }]
connections = [
    { source = "<input>[1]", target = "mix[1]" },
    { source = "mix", target = "mix[2]", delay = 1 },
    { source = "mix", target = "<output>[1]" },
]
""")
    connections = [("<input>[1]", "mix"), ("mix", "mix[2]", 1), ("mix", "<output>[1]")]
    assert config.build() == nj.Network({"mix": nj.layers.Affine([2, 3], 3)}, connections)


@pytest.mark.parametrize("case", conformance.cases("paddle", "models"))
def test_paddles_models(case):
    folder = conformance.folder("paddle")
    config = nj.TrainerConfig.from_file(folder / case["config"]).model_config
    model = paddle_model(folder / case["config"], folder / case["params"])
    data, expected = (dict(np.load(folder / case[part])) for part in ("inputs", "outputs"))
    inner = dict(np.load(folder / case["layers"])) if "layers" in case else {}
    others = [n for n in model.network.layers if {f"{n}.value", f"{n}.ids"} & set(inner)]
    rows, gradients = run(
        model.network,
        model.params,
        config.input_layer_names,
        data,
        gradients="gradients" in case,
        outputs=others,
    )
    tolerance = {"rtol": case["tolerance"], "atol": case["tolerance"]}
    named = zip(
        [*config.output_layer_names, *others],
        [*rows[: len(config.output_layer_names)], *rows[len(rows) - len(others) :]],
        strict=True,
    )
    for name, got in named:
        wanted = inner | expected
        if got.dtype.kind == "i":
            np.testing.assert_array_equal(got[:, 0], wanted[f"{name}.ids"], err_msg=name)
        else:
            np.testing.assert_allclose(got, wanted[f"{name}.value"], err_msg=name, **tolerance)
    for id, want in np.load(folder / case["gradients"]).items() if gradients else ():
        np.testing.assert_allclose(gradients[id].ravel(), want, err_msg=id, **tolerance)
    for container in {"tar", "merged_model", "merged_trainer"} & set(case):
        assert nj.load_params(folder / case[container]) == model.params
        if container != "tar":
            merged = nj.load_model(folder / case[container])
            assert (merged.network, merged.params) == (model.network, model.params)
