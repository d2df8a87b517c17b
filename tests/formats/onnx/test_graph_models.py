"""An ONNX graph is an ordinary model: it runs, streams, trains, saves, nests and exports."""

import functools
import json
import pickle

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import DataError, FormatError, ParamError
from tests.exporting.runtimes import opened
from tests.formats.onnx.graphs import CASES, DETECTOR, FLAGS, written
from tests.standalone.programs import STRICT, Program, in_node, in_pieces, joined, needs
from tests.support import L, assert_close, normal, outputs_and_gradients, random_flags

each_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A case's file, its model, some frames, and what ONNX Runtime makes of them."""

    @functools.cache
    def make(name):
        case = CASES[name]
        path, frames = case.written(tmp_path_factory.mktemp(name) / "graph.onnx"), case.frames()
        return path, nj.onnx_model(path, **case.options), frames, case.expected(path, frames)

    return make


def learnt(model):
    return {id for id, spec in model.network.wiring.params.items() if spec.trainable}


@each_case
def test_a_stream_is_one_kernel_and_agrees_with_onnx_runtime(made, name):
    _, model, frames, expected = made(name)
    stream = model.stream()
    assert stream.describe().startswith("one native kernel")
    assert_close(np.concatenate([stream(frames[:1]), stream(frames[1:])]), expected)
    assert_close(model(frames), expected)


@pytest.mark.slow
@each_case
def test_sequences_of_a_batch_stay_apart(made, name):
    path, model, frames, expected = made(name)
    other = CASES[name].frames(4, seed=1)
    wanted = [expected, CASES[name].expected(path, other)]
    assert_close(model.predict([frames, other]), wanted)
    rows = model.stream(2)(np.stack([frames[:4], other], 1))
    assert_close([rows[:, 0], rows[:, 1]], [expected[:4], wanted[1]])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["detector", "denoiser"])
def test_gradients_agree_with_the_reference(made, name):
    model = made(name)[1]
    x = np.stack([CASES[name].frames(seed=seed) for seed in range(2)], 1)
    x[2] = 0  # silence, whose magnitudes have no slope
    fast, plain = (
        outputs_and_gradients(model.network, model.params, [x], random_flags(0, 6, 2), tuning=own)
        for own in (nj.Tuning(), nj.Tuning(reference=True))
    )
    assert_close(fast, plain, 1e-4)


@pytest.mark.slow
def test_fine_tuning_lowers_a_loss_and_leaves_the_basis(made):
    _, model, frames, _ = made("detector")
    trainer = nj.Trainer(
        model.network, nj.optim.adam(0.03), loss=lambda y, t, _: ((y - t) ** 2)[..., 0]
    )
    data = nj.batch_sequences([frames], [np.ones((6, 1), np.float32)])
    state, history = trainer.fit(trainer.init(jax.random.key(0), model.params), data, epochs=10)
    assert history[-1].train_loss < history[0].train_loss / 2
    moved = {id for id, x in model.params.items() if not np.array_equal(x, state.params[id])}
    assert moved == learnt(model) == set(model.params) - {"basis"}


def test_the_parameters_are_the_weights_that_are_read(made):
    path, model, *_ = made("detector")
    assert set(model.params) == {"basis", "mix", "mix_bias", "w", "u", "b", "out", "out_bias"}
    assert nj.diff(model.params, nj.load_params(path, list(model.params))).equal
    low = nj.onnx_model(path, **DETECTOR.options | {"fixed": {"rate": 8000}})
    assert "low" in low.params and "basis" not in low.params


def test_what_trains_follows_from_its_use_or_is_named(made):
    path, model, *_ = made("denoiser")
    assert set(model.params) - learnt(model) == {"running_mean", "running_var"}
    assert learnt(made("loop")[1]) == {"kernel", "recurrent"}
    chosen = nj.onnx_model(path, **CASES["denoiser"].options, trainable=["running_m*", "wide"])
    assert learnt(chosen) == {"running_mean", "wide"}


def test_what_a_formula_made_does_not_train(tmp_path):
    text = """front (float[1, 32] x) => (float[1, 12] y) {
        centred = Sub(x, offset)
        root = Sqrt(spread)
        inverse = Reciprocal(root)
        scaled = Mul(centred, inverse)
        framed = Mul(scaled, taper)
        masked = Mul(framed, mask)
        gained = Mul(masked, gain)
        bands = MatMul(gained, bank)
        shifted = Add(bands, tiny)
        pruned = Gemm(shifted, sparse, fresh)
        positive = MatMul(pruned, around_one)
        row = Unsqueeze(positive, zero)
        longer = Resize(row, , factors)
        y = Flatten(longer)
    }"""
    arrays = {"offset": (32,), "spread": 1 + normal(0, 32) ** 2, "taper": np.hanning(32)}
    arrays |= {"mask": np.arange(32.0) % 3 // 2, "gain": (32,), "tiny": [1e-5], "zero": [0]}
    arrays |= {"bank": np.maximum(0, 1 - abs(np.arange(32)[:, None] / 4 - np.arange(8)))}
    arrays |= {"sparse": normal(1, 8, 32) * (normal(2, 8, 32) > 1), "factors": [1.0, 1.0, 2.0]}
    arrays |= {"around_one": 1 + 0.1 * normal(3, 32, 6), "fresh": np.arange(32.0) // 16}
    model = nj.onnx_model(written(tmp_path / "m.onnx", text, **arrays))
    assert learnt(model) == {"gain", "sparse", "fresh", "around_one"}
    assert set(model.params) - learnt(model) == {"offset", "spread", "taper", "mask", "bank"}


def test_a_saved_model_needs_no_file(made, tmp_path):
    _, model, frames, expected = made("detector")
    nj.save_model(tmp_path / "saved", model)
    for again in nj.load_model(tmp_path / "saved"), pickle.loads(pickle.dumps(model)):
        assert again.network == model.network and learnt(again) == learnt(model)
        assert_close(again(frames), expected)
    with pytest.raises(ParamError, match="cannot be drawn at random"):
        nj.load_model(tmp_path / "saved").network.init(jax.random.key(0))


@pytest.mark.parametrize(
    ("change", "words"),
    [({"version": 99}, "version 99.*Upgrade"), ({"frame": '{"opset": 1}'}, "graph is damaged")],
)
def test_a_later_or_damaged_stored_graph_is_refused(made, change, words):
    data = json.loads(json.dumps(made("loop")[1].network.to_dict()))
    data["layers"]["graph"] |= change
    with pytest.raises(FormatError, match=words):
        nj.Network.from_dict(data)


def test_it_sits_inside_a_larger_network(made):
    _, model, frames, expected = made("loop")
    network = nj.sequential(late=L.Splice(15, [0]), inner=model.network, head=L.Affine(20, 2))
    params = network.init(jax.random.key(0))
    assert all(np.array_equal(params[f"inner.{id}"], x) for id, x in model.params.items())
    wanted = expected @ params["head.weight"] + params["head.bias"]
    assert_close(nj.Model(network, params)(frames), np.asarray(wanted))


@pytest.mark.slow
@each_case
def test_it_exports_to_onnx(made, name, tmp_path):
    _, model, frames, expected = made(name)
    x = np.stack([frames, frames], 1).astype(np.int32 if name == "tokens" else np.float32)
    (y,) = opened(tmp_path / "again.onnx", model)(x, np.int32([6, 3]))
    assert_close([y[:, 0], y[:3, 1]], [expected, expected[:3]])


@pytest.mark.slow
@needs("gcc")
def test_the_command_exports_it_to_c(made, cli, tmp_path):
    paths = [tmp_path / f"{name}.c" for name in CASES]
    for name, path in zip(CASES, paths, strict=True):
        flags = [*FLAGS, "--precision", "int8"] * (name == "detector")  # too small to be rounded
        assert cli("export", made(name)[0], path, *flags).status == 0
    program = Program(paths, ["gcc", *STRICT])
    for name, path in zip(CASES, paths, strict=True):
        *_, frames, expected = made(name)
        assert_close(joined(program(path, in_pieces([frames], [True]))), [expected])


@pytest.mark.slow
@needs("node", "ziglang")
def test_it_exports_to_webassembly(made, tmp_path):
    _, model, frames, expected = made("denoiser")
    nj.export(tmp_path / "denoiser.wasm", model)
    results = in_node(tmp_path / "denoiser.wasm", in_pieces([frames], [True]))
    assert_close(joined(results), [expected])


def test_an_id_is_checked_against_its_table(made):
    with pytest.raises(DataError, match="from 0 to 6"):
        made("tokens")[1].stream()(np.array([7]))
    assert made("tokens")[1].stream().state["state.layers.graph.count_in"].dtype == np.int32


def test_each_other_end_is_a_port_in_the_order_of_the_file(tmp_path):
    text = """ends (float[1, 2] near, int32[3] flags, float[2] far) => (float[1, 2] b, int32[3] a) {
        b = Sub(near, far)
        a = Add(flags, flags)
    }"""
    model = nj.onnx_model(written(tmp_path / "m.onnx", text))
    near, far, flags = normal(0, 4, 2), normal(1, 4, 2), np.arange(12).reshape(4, 3)
    assert_close(model(near, flags, far), (near - far, 2 * flags))
    stream = model.stream()
    assert_close(stream(near, np.float32(flags), far), (near - far, 2 * flags))
    with pytest.raises(DataError, match="equally many"):
        stream(near, np.float32(flags), far[1:])
    assert_close(model(near, flags, far, outputs=["graph.a"]), 2 * flags)


def test_64_bit_mode_changes_nothing(made):
    _, model, frames, expected = made("denoiser")
    with jax.enable_x64():
        (y,), _ = model.network.apply(model.params, [frames[:, None].astype(np.float64)])
    assert_close(y[:, 0], expected)
