"""The old toolkits' models, streamed and in ONNX Runtime, against what the originals computed."""

import json

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import UsageError
from nerv_jax.serve.outline import Outline
from tests import conformance
from tests.exporting.runtimes import as_given, frame_by_frame, opened, refusal
from tests.serve.networks import as_tuple, on_road
from tests.support import L, assert_close
from tests.toolkits.paddle.support import as_batch

pytestmark = pytest.mark.slow


def is_a_plain_run(case):
    options = {"spec"} if case["format"] == "nerv" else set()
    return case["model"] and "expected" in case and set(case["options"]) == options


def speech_model(case):
    """The model, its inputs and the expected outputs side by side."""
    folder = conformance.folder("speech")
    x, expected = np.load(folder / case["input"]), np.load(folder / case["expected"])
    if case["format"] != "nerv":
        return nj.load_model(folder / case["model"]), [x], expected
    spec = json.loads((folder / case["options"]["spec"]).read_text())
    params = nj.load_params(folder / case["model"])
    ports = np.split(x.astype(np.float32), np.cumsum(spec["dim_in"])[:-1], axis=1)
    model = nj.Model(nj.nerv_network(**spec, params=params), params)
    if any(given.id_range for given in Outline(model.network, all_outputs(model)).inputs):
        pytest.skip("the case has dense targets, and a served loss takes class ids")
    return model, ports, expected


def all_outputs(model):
    return [f"<output>[{k + 1}]" for k in range(len(model.network.plan(None).outputs))]


@pytest.mark.parametrize("case", conformance.cases("speech", where=is_a_plain_run))
def test_speech_models_stream(case):
    model, inputs, expected = speech_model(case)
    layers = Outline(model.network, None).layers.values()
    if any(layer.pools or isinstance(layer, L.Bidirectional) for layer in layers):
        with pytest.raises(UsageError, match="cannot stream"):
            model.stream()
        return
    stream = on_road(model, "native", outputs=all_outputs(model))
    pieces = [stream(*(x[t : t + 1] for x in inputs)) for t in range(len(expected))]
    got = np.concatenate([np.hstack(as_tuple(piece)) for piece in (*pieces, stream.flush())])
    assert_close(got, expected, case["tolerance"])


@pytest.mark.parametrize("case", conformance.cases("speech", where=is_a_plain_run))
def test_speech_models_export(case, tmp_path):
    model, inputs, expected = speech_model(case)
    run = opened(tmp_path / "model.onnx", model, outputs=all_outputs(model))
    arrays = [np.pad(x[:, None], [(0, 2), (1, 0), (0, 0)]) for x in inputs]
    got = np.concatenate(run(*arrays, np.int32([1, len(expected)])), axis=-1)
    assert_close(got[: len(expected), 1], expected, case["tolerance"])


class PaddleCase:
    def __init__(self, case):
        folder, self.tolerance = conformance.folder("paddle"), case["tolerance"]
        config = nj.TrainerConfig.from_file(folder / case["config"]).model_config
        self.model = nj.paddle_model(folder / case["config"], folder / case["params"])
        data, self.expected = (dict(np.load(folder / case[part])) for part in ("inputs", "outputs"))
        self.network = self.model.network
        self.inputs, self.flags, self.count = as_batch(self.network, config.input_layer_names, data)
        named = zip(all_outputs(self.model), config.output_layer_names, strict=False)
        self.names = {port: name for port, name in named if not self.takes_dense_targets(port)}

    def takes_dense_targets(self, port):
        ids = [given for given in Outline(self.network, [port]).inputs if given.id_range]
        return any(self.inputs[given.port].shape[1 + bool(given.axis) :] > (1,) for given in ids)

    def arguments(self, ports):
        """The arrays by what they are given to, and the lengths on each axis."""
        wanted = Outline(self.network, ports).inputs
        axes = dict.fromkeys(given.axis for given in wanted if given.axis)
        lengths = [(self.flags[axis] != 0).sum(axis=0, dtype=np.int32) for axis in axes]
        return {given: as_given(self.inputs, given) for given in wanted}, lengths

    def check(self, ports, results):
        for port, y, feed in zip(ports, results, self.network.plan(ports).outputs, strict=True):
            axis = self.network.wiring.axis(feed.source)
            rows = (
                y.swapaxes(0, 1)[self.flags[axis].T[:, : len(y)] != 0] if axis else y[: self.count]
            )
            kind = "ids" if rows.dtype.kind == "i" else "value"
            expected = self.expected[f"{self.names[port]}.{kind}"]
            assert_close(rows, expected.reshape(rows.shape), self.tolerance)


@pytest.mark.parametrize("case", conformance.cases("paddle", "models"))
def test_paddle_models_export(case, tmp_path):
    case = PaddleCase(case)
    ports = list(case.names)
    arrays, lengths = case.arguments(ports)
    run = opened(tmp_path / "model.onnx", case.model, outputs=ports)
    case.check(ports, run(*arrays.values(), *lengths))


@pytest.mark.parametrize("case", conformance.cases("paddle", "models"))
def test_paddle_models_stream(case):
    case = PaddleCase(case)
    ports = [port for port in case.names if not refusal(case.network, port)]
    if not ports:
        pytest.skip("every output needs the whole sequence")
    axes = [case.network.wiring.axis(feed.source) for feed in case.network.plan(ports).outputs]
    ports = [port for port, axis in zip(ports, axes, strict=True) if axis == axes[0]]
    arrays, (lengths,) = case.arguments(ports)
    stream = case.model.stream(len(lengths), outputs=ports)
    case.check(ports, frame_by_frame(stream, arrays, lengths))
