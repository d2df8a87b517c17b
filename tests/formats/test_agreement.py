"""An import gives the source's outputs, or names what differs."""

import json
import os

import jax
import numpy as np
import pytest
from flax import nnx

import nerv_jax as nj
from nerv_jax import errors
from nerv_jax.layers import (
    GELU,
    GRU,
    LSTM,
    RNN,
    Affine,
    Bidirectional,
    Embedding,
    Lambda,
    LayerNorm,
    LogSoftmax,
    Pool,
    ReLU,
    Residual,
    Softmax,
    SoftmaxCrossEntropy,
    Split,
    Sum,
    Tanh,
)
from tests.support import assert_close, normal

pytestmark = pytest.mark.filterwarnings("error::nerv_jax.errors.NervWarning")
X = normal(0, 4, 2)
FC, ALL = Affine(2, 2), {"return_sequences": True}
LEAKY = Lambda(lambda x: jax.nn.leaky_relu(x, 0.25))


def chain(*layers):
    return nj.sequential(**{f"l{number}": layer for number, layer in enumerate(layers)})


def check(source, expected, right, wrong, message, x=X):
    if right:
        network = chain(*right)
        assert_close(nj.Model(network, nj.import_weights(network, source)[0])(x), expected)
    if wrong:
        with pytest.raises(errors.ParamError, match=message):
            nj.import_weights(chain(*wrong), source)


@pytest.fixture(scope="module")
def keras():
    pytest.importorskip("h5py")
    os.environ.setdefault("KERAS_BACKEND", "jax")
    return pytest.importorskip("keras")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def shaken(model):
    model.set_weights([normal(n, *w.shape) / 2 for n, w in enumerate(model.get_weights())])
    return model


# Their layers; ours that agree, if any; ours that do not; the message.
KERAS = {
    "activation": (
        lambda k: [k.Dense(2, "relu"), k.Dropout(0.5), k.Dense(2)],
        [FC, ReLU(), FC],
        [FC, Tanh(), FC],
        "relu.*tanh",
    ),
    "no activation": (lambda k: [k.Dense(2)], [FC], [FC, ReLU()], "At the output.*relu"),
    "softmax": (lambda k: [k.Dense(2), k.Softmax()], [FC, Softmax()], [FC], "softmax"),
    "softmax over time": (lambda k: [k.Dense(2), k.Softmax(1)], None, [FC, Softmax()], "axis=1"),
    "leaky": (
        lambda k: [k.Dense(2), k.ReLU(negative_slope=0.25)],
        [FC, LEAKY],
        [FC, ReLU()],
        "slope",
    ),
    "masking": (lambda k: [k.Masking(), k.GRU(2)], None, [GRU(2, 2)], "Masking"),
    "pooling": (
        lambda k: [k.Dense(2), k.GlobalMaxPooling1D()],
        [FC, Pool("max")],
        [FC, Pool()],
        "max.*mean",
    ),
    "last frame": (
        lambda k: [k.GRU(2), k.Dense(2)],
        [GRU(2, 2), FC, Pool("last")],
        [GRU(2, 2), Pool(), FC],
        "mean",
    ),
    "ends": (
        lambda k: [k.Bidirectional(k.SimpleRNN(1))],
        [Bidirectional(RNN(2, 1)), Pool("ends")],
        [Bidirectional(RNN(2, 1))],
        "frame",
    ),
    "merge": (
        lambda k: [k.Bidirectional(k.SimpleRNN(2, **ALL), "sum")],
        [Bidirectional(RNN(2, 2)), Split([2, 2]), Sum()],
        [Bidirectional(RNN(2, 2))],
        "sum.*concat",
    ),
    "forward": (
        lambda k: [k.SimpleRNN(2, **ALL)],
        [RNN(2, 2)],
        [RNN(2, 2, reverse=True)],
        r"is RNN\(2, 2\)",
    ),
    "backward twice": (
        lambda k: [k.SimpleRNN(2, go_backwards=True, **ALL) for _ in range(2)],
        [RNN(2, 2, reverse=True), RNN(2, 2)],
        [RNN(2, 2, reverse=True)] * 2,
        "unmatched|Cannot tell",
    ),
    "norm over time": (
        lambda k: [k.Permute((2, 1)), k.Dense(2), k.LayerNormalization(1, 1e-5)],
        None,
        [Lambda(lambda x: x), Affine(4, 2), LayerNorm(2)],
        "norm over the axis",
    ),
    "other weights": (
        lambda k: [k.Dense(2), k.GroupNormalization(1)],
        None,
        [FC],
        "their 'layers/g",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", KERAS)
def test_a_keras_model_and_its_converted_file(keras, tmp_path, case):
    make, right, wrong, message = KERAS[case]
    model = shaken(keras.Sequential([keras.Input(X.shape), *make(keras.layers)]))
    model.save(tmp_path / "m.keras")
    nj.convert(tmp_path / "m.keras", tmp_path / "m.npz")
    for source in (model, tmp_path / "m.npz"):
        check(source, model(X[None])[0], right, wrong, message)


@pytest.mark.slow
def test_a_functional_model_with_an_inner_one_and_a_skip(keras, tmp_path):
    k, start = keras.layers, keras.Input(X.shape)
    hidden = k.Dense(2, name="fc1")(start)
    inner = keras.Sequential([k.Dense(2, name="fc2"), k.Activation("tanh")], name="body")
    model = shaken(keras.Model(start, inner(hidden) + hidden))
    model.save(tmp_path / "m.h5")
    for source in (model, tmp_path / "m.h5"):
        body = nj.sequential(fc2=FC, tanh=Tanh())
        right, wrong = (nj.sequential(fc1=FC, body=own) for own in (Residual(body), body))
        params, _ = nj.import_weights(right, source)
        assert_close(nj.Model(right, params)(X), model(X[None])[0])
        with pytest.raises(errors.ParamError, match=r"sum.*tanh"):
            nj.import_weights(wrong, source)


@pytest.mark.slow
def test_a_difference_may_be_named_and_a_loss_includes_the_softmax(keras):
    k = keras.layers
    stack = [k.Embedding(5, 2, mask_zero=True, name="words"), k.Dense(2, "softmax", name="tags")]
    model, ids = shaken(keras.Sequential([keras.Input([3]), *stack])), np.int32([1, 4, 2])
    network = nj.sequential(words=Embedding(5, 2), out=FC, loss=SoftmaxCrossEntropy())
    with pytest.raises(errors.ParamError, match=r"exclude=\['words/mask_zero'\]"):
        nj.import_weights(network, model)
    params, _ = nj.import_weights(network, model, exclude="words/mask_zero")
    assert_close(jax.nn.softmax(nj.Model(network, params)(ids)), model(ids[None])[0])
    new_head = nj.sequential(words=Embedding(5, 2), head=Affine(2, 3), squash=Tanh())
    part, _ = nj.import_weights(new_head, model, exclude=["head", "tags"])
    assert part == params.select("words.*")


@pytest.mark.slow
def test_a_subclassed_model_and_bare_weights_tell_what_they_can(keras, tmp_path):
    class Block(keras.Layer):
        def __init__(self):
            super().__init__()
            self.fc = keras.layers.Dense(2, "relu")

        def call(self, x):
            return self.fc(x)

    class Head(keras.Model):
        def __init__(self):
            super().__init__()
            self.block = Block()

        def call(self, x):
            return self.block(x)

    check(model := Head(), model(X[None])[0], [FC, ReLU()], [FC], "relu")
    k = keras.layers
    model = shaken(keras.Sequential([keras.Input(X.shape), k.LayerNormalization(), k.ReLU()]))
    model.save_weights(path := tmp_path / "m.weights.h5")
    right = [LayerNorm(2, 1e-3), ReLU()]
    check(path, model(X[None])[0], right, [LayerNorm(2), ReLU()], r"is 0\.001")
    check(path, None, None, right[:1], "relu")


@pytest.mark.parametrize(
    ("change", "message"),
    [({}, None), ({"novelty": 2}, "novelty=2"), ({"activation": "elu"}, "elu")],
)
def test_a_config_of_keras_2_with_a_setting_that_is_not_known(tmp_path, change, message):
    h5py = pytest.importorskip("h5py")
    config = {"name": "fc", "units": 2, "activation": "tanh", "kernel_constraint": None} | change
    start = {"class_name": "InputLayer", "config": {"name": "x"}, "inbound_nodes": []}
    dense = {"class_name": "Dense", "config": config, "inbound_nodes": [[["x", 0, 0, {}]]]}
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [["fc", 0, 0]]}
    model = {"class_name": "Model", "config": {"layers": [start, dense], **ends}}
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file.attrs["model_config"] = json.dumps(model)
        file["model_weights/fc/fc/kernel:0"], file["model_weights/fc/fc/bias:0"] = X[:2], X[2]
        file["model_weights"].attrs["layer_names"] = [b"x", b"fc"]
    if message:
        check(path, None, None, [FC, Tanh()], message)
    else:
        check(path, np.tanh(X @ X[:2] + X[2]), [FC, Tanh()], [FC], "tanh")


def test_a_pytorch_sequential(torch):
    nn = torch.nn
    for between, right, wrong, message in [
        (nn.GELU(), GELU(), ReLU(), "gelu.*relu"),
        (nn.GELU("tanh"), Lambda(jax.nn.gelu), GELU(), "approximate"),
        (nn.LeakyReLU(0.25), LEAKY, ReLU(), "leakyrelu"),
        (nn.Softmax(0), None, Softmax(), "dim=0"),
    ]:
        model = nn.Sequential(nn.Linear(2, 2), between, nn.Dropout(), nn.Linear(2, 2)).eval()
        expected = model(torch.tensor(X)).detach().numpy()
        for source in (model, {"model": model, "epoch": 3}):
            check(source, expected, right and [FC, right, FC], [FC, wrong, FC], message)


@pytest.mark.parametrize("can_be_traced", [True, False])
def test_a_pytorch_forward(torch, can_be_traced):
    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.fc = torch.nn.GRU(2, 2), torch.nn.Linear(2, 2)
            self.act, self.loss, self.state = torch.nn.ReLU(), torch.nn.NLLLoss(), None

        def forward(self, x):
            frames, self.state = self.rnn(x if can_be_traced or len(x) else None)
            return self.fc(self.act(frames[-1].view(-1))).log_softmax(-1)

    model = Classifier()
    expected, state = model(torch.tensor(X)).detach().numpy(), model.state
    right = [GRU(2, 2), Pool("last"), ReLU(), FC, LogSoftmax()]
    check(model, expected, right, [*right[:2], *right[3:]], "relu")
    assert model.state is state
    if can_be_traced:
        check(model, None, None, right[:-1], "logsoftmax")
        check(model, None, None, [GRU(2, 2, reverse=True), *right[3:]], r"is GRU\(2, 2\)")


def test_pooling_in_a_pytorch_forward(torch):
    class Pooled(torch.nn.Module):
        def __init__(self, pool):
            super().__init__()
            self.rnn, self.pool = torch.nn.RNN(2, 1, batch_first=True, bidirectional=True), pool

        def forward(self, x, lengths):
            return self.pool(self.rnn(x)[0], lengths)

    def masked_mean(frames, lengths):
        mask = torch.arange(frames.size(1))[None] < lengths[:, None]
        return (frames * mask.unsqueeze(-1)).sum(1) / lengths[:, None]

    both = Bidirectional(RNN(2, 1))
    for pool, right, wrong, message in [
        (lambda x, _: x.mean(1), "mean", "max", "mean.*max"),
        (lambda x, _: x.max(dim=1).values, "max", "mean", "has max"),
        (lambda x, _: x[:, -1, :], "last", "ends", "frame"),
        (lambda x, _: x[:, -1] / 2, None, "mean", "truediv"),
        (masked_mean, "mean", None, None),
    ]:
        model = Pooled(pool)
        expected = model(torch.tensor(X[None]), torch.tensor([len(X)]))[0].detach().numpy()
        if right == "last":  # of both directions, which is not what `Pool` is for
            params, _ = nj.import_weights(chain(both), model)
            assert_close(nj.Model(chain(both), params)(X)[-1], expected)
        ours = [both, Pool(right)] if right in ("mean", "max") else None
        check(model, expected, ours, wrong and [both, Pool(wrong)], message)


def test_what_a_pytorch_layer_does_besides(torch):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    check(Doubled(2, 2), None, None, [FC], "the class Doubled")
    check(torch.nn.Embedding(3, 2, max_norm=1.0), None, None, [Embedding(3, 2)], "max_norm")
    check(torch.nn.LSTM(2, 2), None, None, [LSTM(2, 2, reverse=True)], r"is LSTM\(2, 2\)")
    stack = torch.nn.GRU(2, 2, 2)
    expected = stack(torch.tensor(X))[0].detach().numpy()
    check(stack, expected, [GRU(2, 2)] * 2, [GRU(2, 2), Tanh(), GRU(2, 2)], "tanh")


def test_nnx_settings_and_sequentials():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.relu, nnx.Linear(2, 2, rngs=rngs))
    check(model, model(X), [FC, ReLU(), FC], [FC, FC], "relu")
    norm = nnx.LayerNorm(2, epsilon=0.5, rngs=rngs)
    check(norm, norm(X), [LayerNorm(2, 0.5)], [LayerNorm(2, 1e-6)], r"epsilon=0\.5")
    zeros = dict.fromkeys(["kernel_init", "recurrent_kernel_init"], nnx.initializers.zeros)
    cell = nnx.GRUCell(2, 2, rngs=rngs, **zeros)
    for module, ours, message in [
        (nnx.LayerNorm(2, reduction_axes=0, rngs=rngs), LayerNorm(2, 1e-6), "reduction_axes"),
        (nnx.RMSNorm(2, rngs=rngs), LayerNorm(2, 1e-6, bias=False), "unmatched"),
        (
            nnx.GRUCell(2, 2, gate_fn=nnx.hard_sigmoid, rngs=rngs, **zeros),
            GRU(2, 2),
            "hard_sigmoid",
        ),
        (nnx.RNN(cell, reverse=True), GRU(2, 2), "reverse=True"),
    ]:
        check(module, None, None, [ours], message)


def test_states_and_constants_in_a_pytorch_forward(torch):
    class Net(torch.nn.Module):
        def __init__(self, run):
            super().__init__()
            self.rnn, self.run = torch.nn.LSTM(2, 2, batch_first=True), run

        def forward(self, x):
            return self.run(self.rnn, x)

    def with_state(rnn, x):
        frames, state = rnn(x)
        return frames.relu(), state

    cell, zeros, ones = LSTM(2, 2), torch.zeros(1, 1, 2), torch.ones(1, 1, 2)
    last = [cell, Pool("last")]
    for run, right, wrong, message in [
        (lambda rnn, x: rnn(x)[1][0][-1], last, [cell, Pool("mean")], "mean"),
        (lambda rnn, x: rnn(x)[1][0].squeeze(0), last, [cell, Pool("max")], "max"),
        (lambda rnn, x: rnn(x)[1][1][-1], None, last, "a cell's state"),
        (with_state, [cell, ReLU()], [cell, Tanh()], "tanh"),
        (lambda rnn, x: rnn(x, (zeros, zeros))[0], [cell], None, None),
        (lambda rnn, x: rnn(x, (zeros, ones))[0], None, [cell], "an initial state"),
        (lambda rnn, x: rnn(x - ones)[0], [Lambda(lambda x: x - 1, 2), cell], [cell], "sub with"),
    ]:
        model = Net(run)
        outputs = model(torch.tensor(X[None]))
        expected = (outputs[0] if isinstance(outputs, tuple) else outputs)[0].detach().numpy()
        check(model, expected, right, wrong, message)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
@pytest.mark.parametrize(("path", "name"), [("", "hook"), ("0", "0/hook"), ("1", "1/hook")])
def test_a_pytorch_hook_is_refused_unless_it_is_named(torch, kind, path, name):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    network = chain(FC, ReLU())
    params, _ = nj.import_weights(network, model)
    getattr(model.get_submodule(path), f"register_{kind}")(lambda *_: None)
    check(model, None, None, [FC, ReLU()], f"hook.*'{name}'")
    with pytest.raises(errors.ParamError, match="hook"):
        nj.export_weights(network, params, like=model)
    assert nj.import_weights(network, model, exclude=name)[0] == params


def test_the_axes_of_pytorch_softmaxes_and_reductions(torch):
    class Net(torch.nn.Module):
        def __init__(self, run):
            super().__init__()
            self.rnn, self.run = torch.nn.RNN(2, 2, batch_first=True), run
            self.softmax = torch.nn.Softmax(1)

        def forward(self, x):
            frames, state = self.rnn(x)
            return self.run(self, frames, state)

    last = [Pool("last"), Softmax()]
    for run, right, wrong, message in [
        (lambda m, y, h: m.softmax(y), None, [Softmax()], "dim=1"),
        (lambda m, y, h: y.transpose(1, 2).softmax(-1), None, [Softmax()], "dim=-1"),
        (lambda m, y, h: y.softmax(2), [Softmax()], None, None),
        (lambda m, y, h: y.reshape(-1, 2).softmax(1)[None], [Softmax()], None, None),
        (lambda m, y, h: m.softmax(y[:, -1]), last, None, None),
        (lambda m, y, h: m.softmax(h[-1]), last, None, None),
        (lambda m, y, h: m.softmax(h.squeeze(0)), last, None, None),
        (lambda m, y, h: m.softmax(y.max(1)[0]), [Pool("max"), Softmax()], None, None),
        (lambda m, y, h: y.sum(1), [Pool("sum")], [Pool("mean")], "total.*mean"),
        (lambda m, y, h: y.sum(1) / y.size(1), [Pool("mean")], None, None),
        (lambda m, y, h: y.permute(1, 0, 2).mean(0), [Pool("mean")], None, None),
        (lambda m, y, h: y.mean(0), None, [Pool("mean")], "not time"),
        (lambda m, y, h: y.mean(-1), None, [Pool("mean")], "not time"),
        (lambda m, y, h: y[:, :, -1], None, [Pool("last")], "not time"),
        (lambda m, y, h: y[:, 0], None, [Pool("last")], "first frame"),
    ]:
        model, cell = Net(run), RNN(2, 2)
        expected = model(torch.tensor(X[None]))[0].detach().numpy()
        check(model, expected, right and [cell, *right], wrong and [cell, *wrong], message)
