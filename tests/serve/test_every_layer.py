"""Every registered layer exports, and streams unless it is refused by name."""

import functools
import json
import re

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax import late_names
from nerv_jax.layers import registry
from nerv_jax.serve.outline import Outline
from nerv_jax.serve.pieces import Pieces
from nerv_jax.toolkits.paddle.layers.costs import PaddleCTC
from nerv_jax.toolkits.paddle.layers.sequences import PaddleBatchNorm
from tests.exporting.runtimes import as_given, frame_by_frame, opened, refusal
from tests.promises.test_stored_layers import SAMPLES
from tests.serve.networks import STREAMING, WHOLE, on_road
from tests.support import L, assert_close, normal, random_params

REFUSED = """Attention Bidirectional CRF CTC MultiBasis PaddleBatchNorm PaddleCRF PaddleCTC
    PaddleInnerSequence PaddleRootPool PaddleSequenceSoftmax PaddleSpans PaddleViterbi Pool
    UtteranceMean UtteranceSummary Viterbi"""
each_sample = pytest.mark.parametrize("name", [*(path.name for path in SAMPLES), "unstored"])


def unstored():
    layers = {"ctc": L.CTC(4), "paddle": PaddleCTC(4), "crf": L.CRF(4), "norm": PaddleBatchNorm(4)}
    wires = [("<input>[1]", name) for name in layers]
    wires += [("<input>[2]", "ctc[2]"), ("<input>[2]", "paddle[2]"), ("<input>[3]", "crf[2]")]
    wires += [(name, f"<output>[{number}]") for number, name in enumerate(layers, start=1)]
    network = nj.Network(layers, wires)
    inputs = [normal(0, 3, 2, 4), np.array([[1, 2], [3, 2]]), np.array([[0, 1], [3, 3], [2, 0]])]
    params = random_params(network)
    return nj.Model(network, params), inputs, network.apply(params, inputs)[0]


@functools.cache
def sample(name):
    """A model, its inputs, and each output by its port."""
    if name == "unstored":
        model, inputs, outputs = unstored()
    else:
        path = SAMPLES[0].with_name(name)
        stored = json.loads(path.with_suffix(".json").read_text())
        model, inputs, outputs = nj.load_model(path), stored["inputs"], stored["outputs"].values()
    return model, inputs, {f"<output>[{k}]": np.array(y) for k, y in enumerate(outputs, start=1)}


@pytest.mark.slow
@each_sample
def test_it_exports(name, tmp_path):
    model, inputs, expected = sample(name)
    wanted = Outline(model.network, list(expected)).inputs
    arrays = [as_given(inputs, given) for given in wanted]
    steps = {given.axis: len(x) for given, x in zip(wanted, arrays, strict=True) if given.axis}
    lengths = [np.full(2, count, np.int32) for count in steps.values()]
    for suffix in ".onnx", ".jax":
        run = opened(tmp_path / f"model{suffix}", model, outputs=list(expected))
        assert_close(dict(zip(expected, run(*arrays, *lengths), strict=True)), expected)


@pytest.mark.slow
@each_sample
def test_it_streams_or_is_refused_by_name(name):
    model, inputs, expected = sample(name)
    refusals = {port: refusal(model.network, port) for port in expected}
    for message in filter(None, refusals.values()):
        named = re.match(r"Layer '(.+?)' \((\w+)\) .* cannot stream", message)
        if not named:
            assert message.startswith("PaddleConstant[1] has one value a sequence")
        elif named[2] not in REFUSED.split():
            assert model.network.layers[named[1]].reverse
    if name in ("sequences", "unstored"):  # each of their layers needs the whole sequence
        assert all(refusals.values())
        return
    ports = [port for port in expected if not refusals[port]]
    arrays = {given: as_given(inputs, given) for given in Outline(model.network, ports).inputs}
    lengths = np.full(2, len(inputs[0]))
    joined = frame_by_frame(on_road(model, "native", 2, outputs=ports), arrays, lengths)
    assert_close(dict(zip(ports, joined, strict=True)), {port: expected[port] for port in ports})


@pytest.mark.slow
@each_sample
def test_what_streams_without_looking_ahead_exports_for_single_frames(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, inputs, expected = sample(name)
    ports = [port for port in expected if not refusal(model.network, port)]
    for port in (
        p for p in ports if not Pieces(Outline(model.network, [p]), nj.Tuning()).look_ahead
    ):
        path, wanted = tmp_path / "model.onnx", Outline(model.network, [port]).inputs
        nj.export(path, model, True, [port], frames=1, overwrite=True)
        session = runtime.InferenceSession(path)
        state = np.zeros((1, 2, session.get_inputs()[-1].shape[2]), np.float32)
        for t, frame in enumerate(expected[port]):
            feed = {g.name: as_given(inputs, g)[slice(t, t + 1) if g.axis else ...] for g in wanted}
            y, state = session.run(None, feed | {"state": state})
            assert_close(y[0], frame)


@pytest.mark.slow
def test_no_registered_layer_is_left_out():
    for module in late_names.LAYER_MODULES:
        late_names.load(module)
    networks = [sample(name)[0].network for name in each_sample.args[1]]
    networks += [build() for build in (STREAMING | WHOLE).values()]
    tried = {type(layer) for network in networks for layer in network.layers.values()}
    own = {cls for cls in registry._NAMES if cls.__module__.startswith("nerv_jax.")}
    assert own - tried == {nj.Network}
