"""Exported C and WebAssembly against `model(x)`, on each kind of machine."""

import zlib

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.errors import NervWarning, UsageError
from nerv_jax.serve.outline import Outline
from tests import conformance
from tests.exporting.runtimes import as_given, refusal
from tests.promises.test_stored_layers import SAMPLES
from tests.serve.networks import as_tuple, model_of, sequence
from tests.serve.test_conformance import all_outputs, is_a_plain_run, speech_model
from tests.serve.test_every_layer import sample
from tests.serve.test_kernel import wide
from tests.standalone.machines import HOSTS, on_machines, results_on
from tests.standalone.programs import FLUSH, RESET, SANITISERS, STRICT, Program, joined, needs
from tests.support import L, assert_close, chain, normal, random_params


def in_turn(name):
    """Each model runs under the sanitisers with one of the host's widths, on ARM and in Node."""
    return [HOSTS[zlib.crc32(name.encode()) % len(HOSTS)], "aarch64", "wasm"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [path.name for path in SAMPLES if path.name != "sequences"])
def test_each_stored_layer_that_streams(name, tmp_path):
    model, inputs, expected = sample(name)
    ports = [port for port in expected if not refusal(model.network, port)]
    wanted = Outline(model.network, ports).inputs
    arrays = [as_given(inputs, own)[(slice(None),) * bool(own.axis) + (0,)] for own in wanted]
    for found in results_on(in_turn(name), tmp_path, model, arrays, outputs=ports):
        assert_close(
            found,
            [
                expected[port][:, 0].reshape(len(y), -1)
                for port, y in zip(ports, found, strict=True)
            ],
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["own cell", "delays", "cycle", "residuals"])
def test_each_wiring_that_streams(name, tmp_path):
    model = model_of(name)
    inputs = sequence(model, 0, 300)
    for found in results_on(in_turn(name), tmp_path, model, inputs):
        assert_close(tuple(found), as_tuple(model(*inputs)))


@pytest.mark.slow
@pytest.mark.parametrize("case", conformance.cases("speech", where=is_a_plain_run))
def test_speech_models(case, tmp_path):
    model, inputs, expected = speech_model(case)
    ports = all_outputs(model)
    if any(refusal(model.network, port) for port in ports):
        with pytest.raises(UsageError, match=r"Layer '.*cannot stream"):
            nj.export(tmp_path / "model.c", model, outputs=ports)
        return
    for found in results_on(in_turn(case["name"]), tmp_path, model, inputs, outputs=ports):
        assert_close(np.hstack(found), expected, case["tolerance"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "error"), [("float32", 0), ("int8", 0.03), ("bfloat16", 0.01)]
)
def test_wide_products_in_each_precision(precision, error, tmp_path):
    x = normal(0, 40, 37)
    exact = wide().predict([x])[0]
    rounded = wide().stream(precision=precision)(x)
    machines = {
        "float32": [HOSTS[-1], "wasm"],
        "int8": [*HOSTS, "aarch64", "aarch64 dot", "wasm"],
        "bfloat16": ["plain", "wasm"],
    }[precision]
    for (found,) in results_on(machines, tmp_path, wide(), [x], precision=precision):
        assert_close(found, rounded, max(1e-5, error / 10))
        assert not error or 1e-4 < abs(found - exact).max() < error * abs(exact).max()
    weights = sum(x.nbytes for x in wide().params.values())
    for binary in tmp_path.glob("*.wasm"):
        assert binary.stat().st_size < (weights / 2 if precision == "int8" else weights + 100_000)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """It has ids, a value for the sequence, look-ahead, and outputs of two types."""
    best = L.Lambda(lambda x: x.argmax(-1, keepdims=True), 3, 1)
    layers = {"embed": L.Embedding(5, 2), "splice": L.Splice(2, [-1, 3]), "gru": L.GRU(3, 3)}
    layers |= {"mix": L.Affine([4, 2], 3), "best": best}
    wires = [("<input>[1]", "embed"), ("embed", "splice"), ("splice", "mix[1]"), ("mix", "gru")]
    wires += [("<input>[2]", "mix[2]"), ("gru", "best"), ("gru", "<output>[1]")]
    network = nj.Network(layers, [*wires, ("best", "<output>[2]")], axes={"<input>[2]": None})
    model = nj.Model(network, random_params(network))
    return model, on_machines(["sse2", "wasm"], tmp_path_factory.mktemp("tagger"), model)


@given(st.lists(st.sampled_from([0, 1, 1, 2, 3, 7, 300, FLUSH, RESET, "bad"]), max_size=12))
def test_any_calls_give_what_a_stream_gives(tagger, script):
    (model, runners), calls, expected = tagger, [], []
    stream = model.stream()
    for seed, step in enumerate([*script, 2, FLUSH]):
        if step in (FLUSH, RESET):
            calls.append(step)
            if step == RESET:
                stream.reset()
            expected.append(list(stream.flush()))
            continue
        ids, speaker = sequence(model, seed, 400 if step == "bad" else step)
        if step == "bad":
            ids[-1] = [5, -1, -(2**31)][seed % 3]
        calls.append([ids, speaker])
        expected.append(None if step == "bad" else list(stream(ids, speaker)))
    for run in runners:
        for found, wanted in zip(run(calls), expected, strict=True):
            if wanted is None:
                assert found == -1 or found.startswith("RangeError: input1 holds the id")
            else:
                assert_close(found, wanted)


def test_pieces_of_the_wrong_size_are_refused(tagger):
    for run in tagger[1]:
        if isinstance(run.func, Program):
            assert run([-1]) == [-1]
            continue
        assert run([[[1]], [[1], [0.0]], [[1.5], [0.0, 0.0]]]) == [
            "TypeError: The stream takes 2 array(s), but got 1.",
            "RangeError: input2 has 1 numbers, but takes 2 for the sequence.",
            "RangeError: input1 holds the id 1.5, but takes whole numbers from 0 to 4.",
        ]


@needs("gcc")
def test_several_models_link_into_one_program(tmp_path):
    networks = {"first": chain(L.LSTM(1, 12), L.Affine(12, 1)), "second": chain(L.RNN(1, 3))}
    models = {
        tmp_path / f"{name}.c": nj.Model(network, network.init(jax.random.key(0)))
        for name, network in networks.items()
    }
    for path, model in models.items():
        nj.export(path, model)
    program, x = Program(list(models), ["gcc", *STRICT, *SANITISERS]), normal(0, 9, 1)
    for path, model in models.items():
        assert_close(joined(program(path, [[x]])), model.predict([x]))


def test_a_first_state_that_is_learnt_is_not_taken_for_zeros(tmp_path):
    def step(params, h, x):
        return (h + x,) * 2

    network = chain(L.Recurrent(step, 2, 2, {"first": 2}, lambda params: params["first"]))
    model = nj.Model(network, nj.ParamRepo({"layer1.first": np.float32([10, 20])}))
    for run in on_machines(["plain"], tmp_path, model):
        first, _, again = run([[np.ones((2, 2))], FLUSH, [np.ones((1, 2))]])
        assert (first[0].tolist(), again[0].tolist()) == ([[11, 21], [12, 22]], [[11, 21]])


def test_weights_of_64_bits_are_exported_with_32(tmp_path):
    network, x = chain(L.GRU(2, 3)), normal(0, 4, 2)
    params = {id: np.float64(value) for id, value in random_params(network).items()}
    with jax.enable_x64():
        model = nj.Model(network, nj.ParamRepo(params))
        expected = model.predict([x])
        with pytest.warns(NervWarning, match="narrowed from float64"):
            assert_close(results_on(["plain"], tmp_path, model, [x]), [expected])


def test_groups_of_channels_start_from_one_state(tmp_path):
    """So wide a layer is done in several groups, and only the last may count the frames."""

    def step(params, h, x):
        return (params["decay"][None] * h + x,) * 2

    network = chain(L.Recurrent(step, 20_000, 20_000, {"decay": 20_000}, lambda p: p["decay"]))
    model, x = nj.Model(network, random_params(network)), normal(0, 4, 20_000)
    assert_close(results_on(["sse2"], tmp_path, model, [x]), [model.predict([x])])
