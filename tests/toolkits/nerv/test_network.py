import json

import jax
import numpy as np
import optax
import pytest
from scipy.special import expit, softmax

import nerv_jax as nj
from nerv_jax import errors
from nerv_jax.toolkits.nerv.rule import nerv
from tests import conformance
from tests.support import assert_close, normal, outputs_and_gradients, random_params

X = normal(0, 6, 2, 3)


def dims(dim_in, dim_out, **settings):
    return {"dim_in": dim_in, "dim_out": dim_out, **settings}


def alone(kind, dim_in, dim_out, **settings):
    """A network of one layer, named `l`, with all its ports open."""
    connections = [(f"<input>[{n + 1}]", f"l[{n + 1}]", 0) for n in range(len(dim_in))]
    connections += [(f"l[{n + 1}]", f"<output>[{n + 1}]", 0) for n in range(len(dim_out))]
    table = {f"nerv.{kind}Layer": {"l": dims(dim_in, dim_out, **settings)}}
    return nj.nerv_network(table, connections)


def affine(p, name, *inputs):
    return sum(x @ p[f"l.{name}_ltp{n + 1}"] for n, x in enumerate(inputs)) + p[f"l.{name}_bp"]


def lstm(p, x, h, c, end=""):
    i, f = (expit(affine(p, gate + end, x, h, c)) for gate in ("inputGate", "forgetGate"))
    c = f * c + i * np.tanh(affine(p, "mainAffine" + end, x, h))
    h = expit(affine(p, "outputGate" + end, x, h, c)) * np.tanh(c)
    return h @ p["l.projection_ltp"] if "l.projection_ltp" in p else h, c


def gru(p, x, h, c):
    r, z = (expit(affine(p, gate, x, h)) for gate in ("resetGateL", "updateGateL"))
    return (1 - z) * h + z * np.tanh(affine(p, "mainAffineL", x, r * h)), c


@pytest.mark.parametrize(
    ("kind", "settings", "step"),
    [
        ("LSTM", {}, lstm),
        ("LSTMP", {"cell_dim": 5}, lstm),
        ("GRU", {}, gru),
        ("RNN", {}, lambda p, x, h, c: (expit(affine(p, "main", x, h)), c)),
    ],
)
def test_a_cell_follows_its_equations(kind, settings, step):
    network = alone(kind, [3], [4], **settings)
    params, states = (
        random_params(network),
        [(np.zeros((2, 4)), np.zeros((2, settings.get("cell_dim", 4))))],
    )
    for x in X:
        states.append(step(params, x, *states[-1]))
    assert_close(network.apply(params, [X])[0], [np.stack([h for h, _ in states[1:]])])


def test_a_cell_whose_delays_the_user_wires():
    table = {
        "nerv.LSTMLayer": {"l": dims([3, 4, 4], [4, 4], params={"inputGateL_bp": "mine"})},
        "nerv.DuplicateLayer": {"dup": dims([4], [4, 4])},
    }
    connections = [("<input>[1]", "l[1]", 0), ("l[1]", "dup[1]", 0), ("dup[1]", "<output>[1]", 0)]
    network = nj.nerv_network(table, [*connections, ("dup[2]", "l[2]", 1), ("l[2]", "l[3]", 1)])
    params, state = random_params(network), (np.zeros((2, 4)),) * 2
    for x in X:
        state = lstm(params.rename({"mine": "l.inputGateL_bp"}), x, *state, end="L")
    fast = outputs_and_gradients(network, params, [X])
    assert_close(fast[0][0][-1], state[0])
    assert_close(
        fast, outputs_and_gradients(network, params, [X], tuning=nj.Tuning(reference=True))
    )


A, B = X[:3], X[3:]


@pytest.mark.parametrize(
    ("kind", "dim_out", "settings", "function"),
    [
        ("Affine", [2], {}, lambda p: A @ p["l_ltp1"] + B @ p["l_ltp2"] + p["l_bp"]),
        ("Projection", [2], {"params": {"ltp": "w"}}, lambda p: A @ p["w"] + B @ p["l_ltp2"]),
        ("LSTMGate", [2], {}, lambda p: expit(A @ p["l_ltp1"] + B @ p["l_ltp2"] + p["l_bp"])),
        ("AffineRecurrent", [3], {}, lambda p: A + B @ p["l_ltp_hh"] + p["l_bp"]),
        ("Combiner", [3, 3], {"lambda": [0.5, -2]}, lambda p: A / 2 - 2 * B),
        ("ElemMul", [3], {}, lambda p: A * B),
        ("MSE", [1], {}, lambda p: np.square(A - B).mean(-1, keepdims=True)),
        ("SoftmaxCE", [1], {}, lambda p: (B * np.log(softmax(A, -1))).sum(-1, keepdims=True)),
    ],
)
def test_a_layer_of_two_inputs(kind, dim_out, settings, function):
    network = alone(kind, [3, 3], dim_out, **settings)
    params = random_params(network)
    assert nj.Network.from_dict(json.loads(json.dumps(network.to_dict()))) == network
    assert_close(network.apply(params, [A, B])[0], [function(params)] * len(dim_out))


def input_errors(network, params, *inputs):
    return jax.grad(lambda inputs: network.apply(params, inputs)[0][0].sum())(inputs)


def test_the_likelihood_is_floored_but_its_gradient_is_not():
    network = alone("SoftmaxCE", [2, 1], [1], compressed=True)
    inputs = np.float32([[[0, 200]]]), np.float32([[[0]]])
    assert_close(network.apply({}, inputs)[0], [np.log([[[1.1754944e-38]]])])
    assert input_errors(network, {}, *inputs)[0].tolist() == [[[1, -1]]]


def test_errors_are_clipped_or_withheld_where_nerv_does_so():
    network = alone("AffineRecurrent", [3, 3], [3], clip=0.1)
    params = random_params(network)
    to_input, to_state = input_errors(network, params, A, B)
    assert_close(to_input, np.ones_like(A))
    assert_close(to_state[0, 0], np.clip(params["l_ltp_hh"].sum(1), -0.1, 0.1))
    assert not input_errors(alone("MSE", [3, 3], [1]), {}, A, B)[1].any()
    for kind in ("Bias", "Window"):
        network = alone(kind, [3], [3])
        (gradient,) = outputs_and_gradients(network, random_params(network), [X])[1].values()
        assert not gradient.any()


def test_the_older_spelling_and_nested_graphs():
    inner = {"nerv.AffineLayer": {"a": [{"ltp": "w", "bp": "b"}, dims([3], [2])]}}
    wiring = {"<input>[1]": "a[1]", "a[1]": "<output>[1]"}
    table = {
        "nerv.DAGLayer": {"g": [{}, dims([3], [2], sub_layers=inner, connections=wiring)]},
        "nerv.ReluLayer": {"r": dims([2], [2]), "unused": dims([9], [9])},
    }
    connections = [("<input>[1]", "g[1]", 1), ("g[1]", "r[1]", 0), ("r[1]", "<output>[1]", 0)]
    params = {"w": normal(0, 3, 2), "b": normal(1, 1, 2)}
    network = nj.nerv_network(table, connections, params=params, dim_in=[3], dim_out=[2])
    delayed = np.concatenate([0 * X[:1], X[:-1]])
    assert_close(
        network.apply(params, [X])[0], [np.maximum(delayed @ params["w"] + params["b"], 0)]
    )


def test_params_settle_the_vocabulary_and_the_spelling_of_a_slot():
    table = {"nerv.SelectLinearLayer": {"s": dims([1], [3])}}
    connections, params = {"<input>[1]": "s[1]", "s[1]": "<output>[1]"}, {"s_ltp1": normal(0, 5, 3)}
    network = nj.nerv_network(table, connections, params=params)
    assert_close(nj.Model(network, params)(np.float32([[4], [0]])), params["s_ltp1"][[4, 0]])
    with pytest.raises(errors.WiringError, match="params="):
        nj.nerv_network(table, connections)
    table = {"nerv.AffineLayer": {"s": dims([5], [3])}}
    with pytest.raises(KeyError, match="need 's_bp'"):
        nj.nerv_network(table, connections, params=params)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: alone("Afine", [3], [3]), "Did you mean 'nerv.AffineLayer'"),
        (lambda: alone("Sigmoid", [3], [4]), r"'l'.*needs dim_in=\[3\] and dim_out=\[3\]"),
        (lambda: alone("Sigmoid", [0], [0]), "needs dim_in, a list"),
        (lambda: alone("Combiner", [3, 3], [3], **{"lambda": [1]}), "needs lambda"),
        (lambda: alone("Affine", [3], [3], params={"lpt": "w"}), "no parameter 'lpt'"),
        (lambda: alone("LSTM", [3], [3], params={"inputGat_ltp1": "w"}), "mean 'inputGate_ltp1'"),
        (lambda: alone("LSTMP", [3], [3]), "cell_dim"),
        (lambda: alone("Graph", [3], [3]), "sub_layers"),
        (lambda: nj.nerv_network([], []), "maps class to id"),
        (lambda: nj.nerv_network({}, {"a[1]": "<output>[1]"}), "names no layer"),
        (lambda: nj.nerv_network({}, {"<input>[2]": "<output>[1]"}, dim_in=[3]), "no source"),
        (lambda: nj.nerv_network({}, {"<input>": "<output>"}, dim_in=[3], dim_out=[4]), "gives 3"),
    ],
)
def test_a_bad_table_is_explained(build, message):
    with pytest.raises(errors.WiringError, match=message):
        build()


def test_an_unknown_setting_is_not_passed_over_in_silence():
    with pytest.raises(errors.WiringError, match="Did you mean 'clip'"):
        alone("AffineRecurrent", [3, 3], [3], clipp=1)
    with pytest.raises(errors.WiringError, match="takes no activation"):
        alone("Affine", [3], [3], activation="nerv.TanhLayer")
    with pytest.warns(errors.NervWarning, match="'note' is ignored"):
        assert alone("AffineRecurrent", [3, 3], [3], clip=1, note="").layers["l"].clip == 1


def trained(network, params, ports, batch_size, lrate, momentum, wcost, frame_weights):
    rule = nerv(lrate, batch_size=batch_size, momentum=momentum, weight_cost=wcost)

    @jax.jit
    def step(params, state, batch, weights):
        def loss(params):
            return -(network.apply(params, batch)[0][0][0, :, 0] * weights).sum()

        updates, state = rule.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    state = rule.init(params)
    for start in range(0, len(frame_weights), batch_size):
        rows = slice(start, start + batch_size)
        batch = [port[None, rows] for port in ports]
        params, state = step(params, state, batch, np.float32(frame_weights[rows]))
    return params


def test_the_trainer_trains_a_nerv_model_on(tmp_path):
    table = {
        "nerv.AffineLayer": {"a": dims([3], [2])},
        "nerv.SoftmaxCELayer": {"ce": dims([2, 1], [1], compressed=True)},
    }
    connections = {
        "<input>[1]": "a[1]",
        "a[1]": "ce[1]",
        "<input>[2]": "ce[2]",
        "ce[1]": "<output>[1]",
    }
    types = {"a_ltp": {"type": "nerv.LinearTransParam"}, "a_bp": {"type": "nerv.BiasParam"}}
    params = nj.ParamRepo({"a_ltp": normal(1, 3, 2), "a_bp": normal(2, 1, 2)}, types)
    network, frames, labels = nj.nerv_network(table, connections), X[0], np.array([1, 0])
    trainer = nj.Trainer(network, nerv(0.8, batch_size=2, momentum=0.9, weight_cost=0.1))
    batches = nj.batch_sequences(list(frames[:, None]), list(labels[:, None]), 2, labels="frame")
    state, _ = trainer.epoch(trainer.init(jax.random.key(0), params), batches)
    nj.save_params(tmp_path / "x.nerv", state.params)
    saved = nj.load_params(tmp_path / "x.nerv")
    assert dict(saved.metadata) == types
    assert_close(saved, trained(network, params, [frames, labels], 2, 0.8, 0.9, 0.1, [1, 1]))


@pytest.mark.parametrize(
    "case", conformance.cases("speech", where=lambda c: c["format"] == "nerv" and c["options"])
)
def test_graphs_of_the_original(case):
    folder, options = conformance.folder("speech"), case["options"]

    def result():
        spec = json.loads((folder / options["spec"]).read_text())
        params = nj.load_params(folder / case["model"])
        network = nj.nerv_network(**spec, params=params)
        ports = np.split(np.load(folder / case["input"]), np.cumsum(spec["dim_in"])[:-1], axis=1)
        if "train" in options:
            return dict(trained(network, params, ports, **options["train"]))
        outputs = network.apply(params, [port[:, None] for port in ports])[0]
        return np.concatenate(outputs, axis=-1)[:, 0]

    if case.get("error"):
        with pytest.raises(nj.NervError):
            result()
        return
    expected = np.load(folder / case["expected"])
    assert_close(result(), dict(expected) if "train" in options else expected, case["tolerance"])
