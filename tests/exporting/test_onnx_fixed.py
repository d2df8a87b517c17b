"""A streaming ONNX file for pieces of one length, against the model on whole sequences."""

import jax.numpy as jnp
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.toolkits.paddle.layers.sequences import PaddleContext
from tests.exporting.runtimes import as_arrays
from tests.serve.networks import STREAMING, as_tuple, sequence
from tests.support import L, assert_close, chain, normal, random_params

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def past():
    """Delays with and without a first value, a cycle, and an input for each sequence."""
    layers = {"splice": L.Splice(3, [-4, -1, 0]), "mix": L.Affine([9, 4, 2], 4), "tanh": L.Tanh()}
    layers |= {"boot": L.Affine(2, 4), "cell": L.GRU(4, 3)}
    wires = [("<input>[1]", "splice", 1), ("splice", "mix[1]"), ("tanh", "mix[2]", 2, "boot")]
    wires += [("<input>[2]", "mix[3]"), ("<input>[2]", "boot"), ("mix", "tanh")]
    wires += [("tanh", "cell", 2, "boot"), ("cell", "<output>[1]"), ("tanh", "<output>[2]")]
    return nj.Network(layers, wires, axes={"<input>[2]": None})


def past_ids():
    wires = [("<input>", "embed", 2), ("embed", "<output>")]
    return nj.Network({"embed": L.Embedding(7, 3)}, wires)


def keeping(dtype):
    """A state that soon needs all its bits."""

    def step(_, n, x):
        return n * 1103 + 5, x * (n.real % 7).astype(np.float32)

    return chain(L.Recurrent(step, 2, 2, {}, lambda _: jnp.ones(1, dtype)))


AHEAD = {"splices", "context", "delays", "cycle", "booted", "blocks", "delayed ids", "residuals"}
NETWORKS = {name: STREAMING[name] for name in STREAMING if name not in AHEAD} | {
    "past": past,
    "past ids": past_ids,
    "int32": lambda: keeping(np.int32),
    "uint32": lambda: keeping(np.uint32),
    "padded": lambda: chain(PaddleContext(2, -3, 3, True), L.Conv1d(6, 3, 3, dilation=2)),
    "spectra": lambda: chain(L.Lambda(lambda x: abs(jnp.fft.rfft(x)), 8, 5), L.LSTM(5, 3)),
}


def made(network):
    return nj.Model(network, random_params(network))


class File:
    def __init__(self, model, folder, frames, batch=2):
        self.path = folder / "model.onnx"
        nj.export(self.path, model, streaming=True, frames=frames, overwrite=True)
        self._session = runtime.InferenceSession(self.path)
        *self._inputs, state = self._session.get_inputs()
        self.state = np.zeros((1, batch, state.shape[2]), np.float32)

    def __call__(self, *arrays):
        feed = {given.name: x for given, x in zip(self._inputs, arrays, strict=True)}
        *outputs, self.state = self._session.run(None, feed | {"state": self.state})
        return outputs


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n not in ("cells", "past"))) for n in NETWORKS],
)
def test_pieces_give_the_whole_and_zeros_start_a_row_anew(name, tmp_path):
    model = made(NETWORKS[name]())
    rows = [sequence(model, seed, 12) for seed in (0, 1)]
    *arrays, _ = as_arrays(model, rows)
    wanted = [
        np.stack(own, 1) for own in zip(*(as_tuple(model(*row)) for row in rows), strict=True)
    ]
    for frames in 1, 3:
        file = File(model, tmp_path, frames)

        def through(start, stop, file=file, frames=frames):
            cuts = (slice(t, t + frames) for t in range(start, stop, frames))
            pieces = [file(*(x[cut] if len(x) == 12 else x for x in arrays)) for cut in cuts]
            return [np.concatenate(own) for own in zip(*pieces, strict=True)]

        assert_close(through(0, 6), [y[:6] for y in wanted], 1e-4)
        middle = file.state.copy()
        file.state[:, 0] = 0
        assert_close([y[:, 0] for y in through(0, 6)], [y[:6, 0] for y in wanted], 1e-4)
        file.state = middle * np.float32([0, 1])[:, None]
        assert_close([y[:, 1] for y in through(6, 12)], [y[6:, 1] for y in wanted], 1e-4)


@pytest.mark.parametrize(
    ("first", "good", "bad"),
    [
        (L.Splice(1, [-1, 0]), np.float32([[[1], [1]]]), [np.nan, np.inf, -np.inf, 3e38]),
        (L.Embedding(6, 2), np.int32([[5, 0]]), [-1, 6, 2**31 - 1]),
    ],
)
def test_a_bad_input_spoils_its_row_until_that_starts_anew(first, good, bad, tmp_path):
    file = File(made(chain(first, L.LSTM(2, 3), L.GRU(3, 2))), tmp_path, 1)
    for value in bad:
        spoilt = good.copy()
        spoilt[0, 0] = value
        marks = [np.isnan(file(x)[0][0]).mean(1).tolist() for x in (good, spoilt, *[good] * 3)]
        assert marks == [[0, 0], *[[1, 0]] * 4]
        file.state[:, 0] = 0


def test_a_nan_that_a_layer_makes_is_not_clipped_by_a_cell(tmp_path):
    file = File(made(chain(L.Lambda(jnp.sqrt, 1, 1), L.LSTM(1, 2), L.GRU(2, 2))), tmp_path, 1)
    (y,) = file(np.float32([[[-1], [1]]]))
    assert np.isnan(y[0]).mean(1).tolist() == [1, 0]


def test_it_has_few_nodes_and_its_cells_can_be_quantised(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    file = File(made(chain(L.LSTM(3, 4), L.LSTM(4, 4), L.Affine(4, 2))), tmp_path, 1)
    work = [n.op_type for n in onnx.load(file.path).graph.node if n.op_type != "Identity"]
    checks = ["ReduceSumSquare", "Mul", "Add"]
    assert sorted(work) == sorted(["Split", "LSTM", "LSTM", "MatMul", "Add", "Concat", *checks])
    quantize_dynamic(file.path, tmp_path / "int8.onnx")
    small = [node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node]
    assert small.count("DynamicQuantizeLSTM") == 2
    for steps in 0, 2:  # on none, the runtime's cells would lose their state or end the process
        with pytest.raises(Exception, match="invalid dimensions for input: input1"):
            file(normal(0, steps, 2, 3))


@pytest.mark.parametrize(
    ("network", "name", "options", "cause"),
    [
        (lambda: chain(L.Splice(2, [1])), "m.onnx", {}, "looks ahead.* no frames"),
        (lambda: keeping(np.complex64), "m.onnx", {}, "layer1 is complex"),
        (STREAMING["cells"], "m.jax", {}, "Only a streaming .onnx"),
        (STREAMING["cells"], "m.onnx", {"streaming": False}, "Only a streaming .onnx"),
        (STREAMING["cells"], "m.onnx", {"frames": 0}, "frames must be a whole number"),
    ],
)
def test_refusals(network, name, options, cause, tmp_path):
    with pytest.raises(nj.NervError, match=cause):
        nj.export(tmp_path / name, made(network()), **{"streaming": True, "frames": 2} | options)
    assert not list(tmp_path.iterdir())


def test_the_command_takes_frames(cli, tmp_path):
    nj.save_model(tmp_path / "model", made(STREAMING["cells"]()))
    assert not cli(
        "export", tmp_path / "model", tmp_path / "m.onnx", "--streaming", "--frames", 4
    ).status
    assert runtime.InferenceSession(tmp_path / "m.onnx").get_inputs()[0].shape == [4, "batch", 3]
