"""An ONNX file's weights: as a checkpoint, and in our layers against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import nerv_jax as nj
from nerv_jax import errors
from tests.support import L, assert_close, chain, normal

pytestmark = pytest.mark.filterwarnings("error::nerv_jax.errors.NervWarning")
X = normal(0, 6, 4)
FC, CAUSAL, CENTRED = L.Affine(4, 4), L.Conv1d(4, 4, 3), L.Conv1d(4, 4, 3, causal=False)


class Builder:
    """`Op(*inputs, **attributes)` adds a node. A tuple stands for random weights of that shape."""

    def __init__(self):
        self.nodes, self.tensors, self.more_outputs = [], [], []

    def __getattr__(self, operator):
        def add(*inputs, **options):
            name = f"{operator.lower()}{len(self.nodes)}"
            names = list(map(self._named, inputs))
            self.nodes.append(helper.make_node(operator, names, [f"{name}_y"], name, **options))
            return f"{name}_y"

        return add

    def _named(self, x):
        if isinstance(x, str):
            return x
        x = normal(len(self.tensors), *x) / 2 if isinstance(x, tuple) else np.array(x)
        x = x.astype(np.float32) if x.dtype.kind == "f" else x
        self.tensors.append(numpy_helper.from_array(x, f"w{len(self.tensors)}"))
        return self.tensors[-1].name

    def frames(self, y):
        """A cell's output as `[time, batch, dim]`."""
        return self.Reshape(self.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])

    def turned(self, x):
        return self.Transpose(x, perm=[1, 2, 0])

    def back(self, y):
        return self.Transpose(y, perm=[2, 0, 1])


def saved(path, build):
    """The graph from `x[time, 1, 4]` to what `build` gives."""
    own = Builder()
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, 1, 4])
    names = [build(own), *own.more_outputs]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
    graph = helper.make_graph(own.nodes, "g", [x], outputs, own.tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    path.write_bytes(model.SerializeToString())
    return path


def check(path, layers, x=X, **options):
    session = onnxruntime.InferenceSession(path)
    (expected, *_) = session.run(None, {session.get_inputs()[0].name: x[:, None]})
    network = chain(*layers)
    params, report = nj.import_weights(network, path, **options)
    assert_close(np.ravel(nj.Model(network, params).predict([x])[0]), expected.ravel(), 1e-4)
    return report


def cell(g, kind, ways=1, *more, x="x", bias=True, **options):
    width = 4 * {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
    weights = (ways, width, 4), (ways, width, 4), (ways, 2 * width) if bias else ""
    return g.frames(getattr(g, kind)(x, *weights, *more, hidden_size=4, **options))


def norm(g, x):
    return g.BatchNormalization(x, (4,), (4,), (4,), [0.5, 1, 2, 0.1], epsilon=0.1)


def fc(g, x="x"):
    return g.Add((4,), g.MatMul(x, (4, 4)))


def gelu(g, x):
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5)


# The graph; our layers that agree, if any; ours that do not; the message.
CASES = {
    "lstm": (
        lambda g: cell(g, "LSTM", x=cell(g, "LSTM", bias=False, direction="reverse")),
        [L.LSTM(4, 4, reverse=True), L.LSTM(4, 4)],
        [L.LSTM(4, 4), L.LSTM(4, 4, reverse=True)],
        "Before our 'layer1'",
    ),
    "peepholes": (
        lambda g: cell(g, "LSTM", 2, "", "", "", (2, 12), direction="bidirectional"),
        [L.Bidirectional(L.LSTM(4, 4, peepholes=True))],
        [L.Bidirectional(L.LSTM(4, 4))],
        r"is LSTM\(4, 4, peepholes=True\)",
    ),
    "gru": (
        lambda g: cell(g, "GRU", linear_before_reset=1, x=cell(g, "GRU")),
        [L.GRU(4, 4, reset_after=False), L.GRU(4, 4)],
        [L.GRU(4, 4)],
        r"'gru0\[l0\]' is GRU\(4, 4, reset_after=False\)",
    ),
    "rnn": (
        lambda g: cell(g, "RNN", activations=["Relu"]),
        [L.RNN(4, 4, "relu")],
        [L.RNN(4, 4)],
        "activation='relu'",
    ),
    "clip": (lambda g: cell(g, "LSTM", clip=1.0), None, [L.LSTM(4, 4)], "clip=1"),
    "hard gates": (
        lambda g: cell(g, "GRU", activations=["HardSigmoid", "Tanh"], linear_before_reset=1),
        None,
        [L.GRU(4, 4)],
        "hardsigmoid",
    ),
    "initial state": (
        lambda g: cell(g, "RNN", 1, "", (1, 1, 4)),
        None,
        [L.RNN(4, 4)],
        "their 'w3'",
    ),
    "gemm": (
        lambda g: g.Softmax(g.Gemm(g.Flatten("x"), (4, 4), (1, 4), transB=1, alpha=2.0, beta=0.5)),
        [FC, L.Softmax()],
        [FC],
        "softmax",
    ),
    "softmax over time": (lambda g: g.Softmax(fc(g), axis=0), None, [FC, L.Softmax()], "axis=0"),
    "spelt out": (
        lambda g: g.Mul(y := fc(g, gelu(g, fc(g))), g.Sigmoid(y)),
        [FC, L.GELU(), FC, L.SiLU()],
        [FC, L.SiLU(), FC, L.SiLU()],
        "gelu.*silu",
    ),
    "scaled": (lambda g: g.Mul(fc(g), 2.0), None, [FC], "ONNX's Mul"),
    "standardised": (
        lambda g: g.Sub((4,), g.Mul(fc(g, g.Div(g.Sub("x", (4,)), [1, 2, 3, 0.5])), (4,))),
        [FC],
        [L.Affine(4, 4, bias=False)],
        "with a bias",
    ),
    "layer norm": (
        lambda g: g.LayerNormalization("x", (4,), epsilon=0.1),
        [L.LayerNorm(4, epsilon=0.1)],
        [L.LayerNorm(4)],
        "epsilon",
    ),
    "convolution": (
        lambda g: g.back(norm(g, g.Conv(g.turned("x"), (4, 2, 2), group=2, auto_pad="SAME_LOWER"))),
        [L.Conv1d(4, 4, 2, groups=2)],
        [L.Conv1d(4, 4, 2, groups=2, causal=False)],
        "causal=True",
    ),
    "padded": (
        lambda g: g.back(
            g.Conv(g.turned(g.Pad("x", [4, 0, 0, 0, 0, 0])), (4, 4, 3), (4,), dilations=[2])
        ),
        [L.Conv1d(4, 4, 3, dilation=2)],
        [CAUSAL],
        "dilation=2",
    ),
    "cut": (
        lambda g: g.GlobalAveragePool(
            g.Slice(g.Conv(g.turned("x"), (4, 4, 3), (4,), pads=[2, 2]), [0], [-2], [2])
        ),
        [CAUSAL, L.Pool("mean")],
        [CAUSAL, L.Pool("max")],
        "mean.*max",
    ),
    "a flat image": (
        lambda g: g.Transpose(
            g.Conv(g.Unsqueeze(g.turned("x"), [2]), (4, 4, 1, 3), (4,), pads=[0, 1, 0, 1]),
            perm=[3, 0, 2, 1],
        ),
        [CENTRED],
        [CAUSAL],
        "causal=False",
    ),
    "stride": (
        lambda g: g.Conv(g.turned("x"), (4, 4, 3), (4,), strides=[2], pads=[1, 1]),
        None,
        [CENTRED],
        "stride=2",
    ),
    "other weights": (lambda g: g.PRelu(fc(g), (4,)), None, [FC], "their 'w2'"),
}


@pytest.mark.parametrize("name", CASES)
def test_nodes_become_layers_or_the_difference_is_named(name, tmp_path):
    build, right, wrong, message = CASES[name]
    path = saved(tmp_path / "m.onnx", build)
    if right:
        report = check(path, right)
        assert not report.missing and not report.unused
    with pytest.raises(errors.ParamError, match=message):
        nj.import_weights(chain(*wrong), path)


def test_heads_of_one_shape_are_not_guessed_and_may_be_left_out(tmp_path):
    def build(g):
        y = g.Add(fc(g), g.Tanh(fc(g)))
        g.nodes[0].name, g.nodes[2].name = "/value/MatMul", "/heads/heads.0/MatMul"
        return y

    path = saved(tmp_path / "m.onnx", build)
    with pytest.raises(errors.ParamError, match="Cannot tell which"):
        nj.import_weights(chain(FC, FC), path)
    with pytest.raises(errors.ParamError, match=r"exclude=\['heads.0'\]"):
        nj.import_weights(nj.sequential(value=FC), path)
    params, report = nj.import_weights(chain(FC), path, exclude="heads")
    assert report.matched == {"layer1": "value"} and report.unused == ("w2", "w3")
    assert_close(params["layer1.bias"], nj.load_params(path)["w1"])
    with pytest.raises(errors.UsageError, match=r"nj\.export writes"):
        nj.export_weights(chain(FC), params, like=path)


def test_a_packed_state_does_not_pass_for_the_output(tmp_path):
    def build(g):
        y = g.Sigmoid(fc(g, cell(g, "LSTM")))
        g.nodes[0].output.extend(["h", "c"])
        g.more_outputs.append(g.Concat("h", "c", axis=0))
        return y

    path = saved(tmp_path / "m.onnx", build)
    check(path, [L.LSTM(4, 4), FC, L.Sigmoid()])
    with pytest.raises(errors.ParamError, match=r"At the output.*sigmoid"):
        nj.import_weights(chain(L.LSTM(4, 4), FC), path)


def test_a_cell_that_is_spelt_out_is_found_by_pytorchs_names(tmp_path):
    def build(g):
        names = ["cell.weight_ih", "cell.weight_hh", "cell.bias_ih"]
        values = normal(1, 16, 4), normal(2, 16, 4), normal(3, 16)
        g.tensors += map(numpy_helper.from_array, values, names)
        x, state = g.Flatten("x"), g.Mul(g.Gather("x", 0), 0.0)
        sums = g.Add(g.Gemm(x, names[0], names[2], transB=1), g.Gemm(state, names[1], transB=1))
        i, new, o = (g.Slice(sums, [4 * k], [4 * k + 4], [1]) for k in (0, 2, 3))
        return fc(g, g.Mul(g.Sigmoid(o), g.Tanh(g.Mul(g.Sigmoid(i), g.Tanh(new)))))

    report = check(saved(tmp_path / "m.onnx", build), [L.LSTM(4, 4), FC], X[:1])
    assert report.matched["layer1"] == "cell"


def test_a_file_converts_and_compares_as_a_checkpoint(tmp_path):
    def build(g):
        inner = [helper.make_node("Constant", [], ["w0"], value_floats=[1.0, 2.0])]
        branch = helper.make_graph(inner, "b", [], [helper.make_empty_tensor_value_info("w0")])
        return g.Add(g.MatMul("x", (4, 2)), g.If(True, then_branch=branch, else_branch=branch))

    path = saved(tmp_path / "m.onnx", build)
    repo = nj.load_params(path)
    assert set(repo) == {"w0", "w1", "If_1/then_branch/w0", "If_1/else_branch/w0"}
    assert_close([repo["w0"], repo["If_1/else_branch/w0"]], [normal(0, 4, 2) / 2, np.array([1, 2])])
    nj.convert(path, tmp_path / "folder", arrays_only=True)
    assert nj.diff(path, tmp_path / "folder").equal
    assert "(4, 2)" in str(nj.inspect(path))
    with pytest.raises(errors.UsageError, match=r"nj\.export"):
        nj.convert(tmp_path / "folder", tmp_path / "again.onnx")


@settings(max_examples=60)
@given(st.sampled_from(list(CASES)), st.integers(3, 2**20), st.integers(0, 255))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_changed_byte_gives_weights_or_a_refusal(tmp_path_factory, name, place, byte):
    build, right, wrong, _ = CASES[name]
    path = saved(tmp_path_factory.getbasetemp() / "changed.onnx", build)
    data = bytearray(path.read_bytes())
    data[place % min(len(data), 400)] = byte  # where the nodes are
    path.write_bytes(data)
    network = chain(*(right or wrong))
    try:
        params, _ = nj.import_weights(network, path)
    except errors.NervError:
        return
    assert {id: x.shape for id, x in params.items()} == network.param_shapes


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"opset_version": 12}, {"do_constant_folding": False}], ids=str
)
@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore:Converting a"
)
def test_what_pytorch_exports(options, tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Theirs(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.out = nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 3)
            padded = nn.ConstantPad1d((2, 0), 0), nn.Conv1d(4, 4, 3, bias=False)
            self.front = nn.Sequential(*padded, nn.BatchNorm1d(4), nn.GELU())
            self.lstm, self.gru = nn.LSTM(4, 2, 2, bidirectional=True), nn.GRU(4, 4)

        def forward(self, ids):
            x = self.front(self.embed(ids).permute(1, 2, 0)).permute(2, 0, 1)
            return self.out(self.norm(self.gru(self.lstm(x)[0])[0])).log_softmax(-1)

    theirs, ids, path = Theirs().eval(), np.array([1, 8, 0, 3, 3]), tmp_path / "m.onnx"
    for number, x in enumerate(theirs.state_dict().values()):
        x.copy_(torch.tensor(abs(normal(number, *x.shape)) - 0.4 * (x.ndim > 1)))
    torch.onnx.export(theirs, torch.tensor(ids[:, None]), path, dynamo=False, **options)
    both = L.Bidirectional(L.LSTM(4, 2))
    layers = [L.Embedding(9, 4), CAUSAL, L.GELU(), both, both, L.GRU(4, 4), L.LayerNorm(4)]
    report = check(path, [*layers, L.Affine(4, 3), L.LogSoftmax()], ids)
    assert report.matched["layer5.backward"] == "lstm[l1_reverse]"
    assert report.matched["layer2"] == "front.1"
    with pytest.raises(errors.ParamError, match="gelu"):
        nj.import_weights(chain(*layers[:2], *layers[3:], L.Affine(4, 3), L.LogSoftmax()), path)
