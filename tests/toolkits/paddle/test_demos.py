"""What Paddle's own demos use."""

import io
import sys
import tarfile

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.data.whole import WholeSequences
from nerv_jax.errors import ConfigError, FormatError
from tests import conformance
from tests.support import assert_close, normal, random_params
from tests.toolkits.paddle.support import CLASSIFIER, config_of


def model_of(folder, script):
    network = config_of(folder, script).model_config.build()
    return nj.Model(network, random_params(network))


def test_devices_data_sources_and_old_evaluators_are_recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = config_of(
        tmp_path,
        """
define_py_data_sources2(["a.txt"], None, "provider", "process")
TestData(ProtoData(files="test.list", load_file_count=2))
default_device(0)
default_initial_strategy(1)
x, y = data_layer("x", 3), data_layer("y", 2)
prob = fc_layer(x, 2, SoftmaxActivation(), "prob", layer_attr=ExtraAttr(device=-1))
print_layer([x, prob])
chunk_evaluator(input=[prob, y], name="f1", chunk_scheme="IOB", num_chunk_types=1)
value_printer_evaluator([x, y])
outputs(classification_cost(prob, y, top_k=2))
""",
    )
    model = config.model_config
    assert [layer.device for layer in model.layers] == [0, 0, -1, 0, 0]
    assert model.parameters["_prob.w0"].initial_strategy == 1
    assert (config.data_config.files, config.data_config.type) == ("train.list", "py2")
    assert config.test_data_config.file_group_conf.load_file_count == 2
    assert (model.evaluators[0].input_layers, model.evaluators[2].top_k) == (("prob", "y"), 2)
    assert "prob" in model.build().layers
    assert [path.name for path in tmp_path.iterdir()] == ["net.conf"]


def test_layer_arithmetic(tmp_path):
    script = """
x, s = data_layer("x", 3), data_layer("s", 1)
inputs(x, s)
outputs(2 - (s + layer_math.exp(x)) * s - 0.5 * x - 1, repeat_layer(x, 2, as_row_vector=False))
"""
    model, x, s = (
        model_of(tmp_path, "from paddle.trainer_config_helpers import layer_math" + script),
        normal(0, 4, 3),
        normal(1, 4, 1),
    )
    (value, repeated), _ = model.network.apply(model.params, [x[:, None], s[:, None]])
    assert_close(value[:, 0], 2 - (s + np.exp(x)) * s - 0.5 * x - 1)
    assert_close(repeated[:, 0], x.repeat(2, axis=1))


def test_the_naive_gru_is_the_gru(tmp_path):
    script = "outputs(gru_group(data_layer('x', 6), name='g', naive={}))"
    naive, plain = (model_of(tmp_path, script.format(flag)) for flag in (True, False))
    gates = [f"_g_{part}@g_recurrent_group" for part in ("update", "reset", "output_candidate")]
    weights = [np.asarray(naive.params[f"{gate}.w1"]) for gate in gates]
    joined = {
        "_g@g_recurrent_group.w0": np.append(np.hstack(weights[:2]), weights[2]).reshape(2, 6),
        "_g@g_recurrent_group.wbias": np.hstack([naive.params[f"{gate}.wbias"] for gate in gates]),
    }
    x = normal(0, 5, 6)
    assert_close(naive(x), nj.Model(plain.network, nj.ParamRepo(joined))(x))


def test_batch_norm_of_plain_rows(tmp_path):
    script = "outputs(batch_norm_layer(data_layer('x', 3), name='n', use_global_stats=False))"
    model, x = model_of(tmp_path, script), normal(0, 5, 3)
    scaled = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * model.params["_n.w0"]
    assert_close(model(x), np.maximum(scaled + model.params["_n.wbias"], 0))
    for call in ("batch_norm_layer(x)", "img_pool_layer(x)", "small_vgg(x)"):
        with pytest.raises(ConfigError, match=rf"{call[:-3]}.*[iI]mage layers"):
            config_of(tmp_path, f"x = data_layer('x', 4)\n{call}")


def test_modules_on_an_added_path_are_python_2(tmp_path):
    (tmp_path / "shared_net.py").write_text("size = {'a': 7 / 2}.values()[0]")
    (tmp_path / "inner").mkdir()
    script = "import sys\nsys.path.append('..')\nfrom shared_net import *\ndata_layer('x', size)"
    assert config_of(tmp_path / "inner", script).model_config.layers[0].size == 3
    assert ".." not in sys.path


def repacked(source, target, folders):
    with tarfile.open(source) as old, tarfile.open(target, "w:gz") as new:
        for folder in folders:
            for member in old.getmembers():
                data = old.extractfile(member).read()
                for name in (f"{folder}/{member.name}", f"{folder}/._{member.name}"):
                    new.addfile(member.replace(name=name), io.BytesIO(data))
    return target


def test_a_tar_that_was_packed_again(tmp_path):
    params = nj.ParamRepo({"w": normal(0, 2, 3), "_b.w0": normal(1, 1, 3)})
    nj.save_params(path := tmp_path / "a.tar", params)
    assert nj.load_params(repacked(path, tmp_path / "b.tgz", ["./out/pass"])) == params
    with pytest.raises(FormatError, match="twice"):
        nj.load_params(repacked(path, tmp_path / "c.tgz", ["one", "two"]))


def test_a_config_of_another_kind_is_read_or_named(tmp_path):
    config = config_of(tmp_path, CLASSIFIER)
    shapes = config.model_config.build().param_shapes
    params = {id: np.zeros(shape, "f") for id, shape in shapes.items()}
    nj.save_model(merged := tmp_path / "m.paddle", nj.paddle_model(config, params))
    assert nj.TrainerConfig.from_file(merged) == config
    nj.save_params(tmp_path / "p.tar.gz", params)
    nj.save_params(tmp_path / "pass", params, format="paddle")
    (tmp_path / "model.bin").write_bytes(config.model_config.to_proto_string())
    (tmp_path / "model.txt").write_text(config.model_config.to_text())
    files = {"p.tar.gz": "a tar", "pass/table": "one parameter"}
    for name, what in (files | dict.fromkeys(["model.bin", "model.txt"], "a ModelConfig")).items():
        with pytest.raises(ConfigError, match=what):
            nj.TrainerConfig.from_file(tmp_path / name)
    strings = {merged.read_bytes(): "a merged model", config.to_text().encode(): "but text"}
    for data, what in strings.items():
        with pytest.raises(ConfigError, match=what):
            nj.TrainerConfig.from_proto_string(data)


AUTOENCODER = """
x = data_layer("x", 3)
mean, spread = fc_layer(x, 2), fc_layer(x, 2)
code = mean + mixed_layer(input=dotmul_projection(layer_math.exp(spread)))
error = multi_binary_label_cross_entropy(fc_layer(code, 3, SigmoidActivation()), x)
outputs(error + 0.5 * sum_cost(layer_math.exp(spread) - 1. - spread))
"""
DISCRIMINATOR = """
hidden = batch_norm_layer(fc_layer(data_layer("x", 3), 4), use_global_stats=False)
outputs(cross_entropy(fc_layer(hidden, 2, SoftmaxActivation()), data_layer("label", 1)))
"""


def assert_trains(config, columns):
    trainer = nj.Trainer.from_config(config)
    data = WholeSequences(columns, list(trainer.network.axes.values()), 2, None)
    state, first = trainer.epoch(trainer.init(jax.random.key(0)), data)
    state, second = trainer.epoch(state, data)
    assert second.train_loss < first.train_loss
    return state.params


@pytest.mark.slow
@pytest.mark.parametrize(("script", "count"), [(AUTOENCODER, 1), (DISCRIMINATOR, 2)], ids="ad")
def test_sums_of_costs_and_batch_norm_train(tmp_path, script, count):
    columns = [[normal(0, 4, 3), normal(1, 3, 3)], [np.array([0, 1, 1, 0]), np.array([1, 0, 0])]]
    assert_trains(config_of(tmp_path, "settings(2, 0.01)" + script), columns[:count])


def published(name):
    return conformance.folder(f"../real/paddle/{name}")


def demo_config(script, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (data := folder / "data/pre-wmt14").mkdir(parents=True, exist_ok=True)
    for side in ("src", "trg"):
        (data / f"{side}.dict").write_text("<s>\n<e>\n<unk>\na\nb\n")
    return nj.TrainerConfig.from_file(published("demos") / script, allow_script=True)


IDS = [np.array([0, 3, 4, 1]), np.array([0, 4, 1])]
ROWS = [np.ones((1, 1), "f")] * 2


@pytest.mark.slow
@pytest.mark.conformance
@pytest.mark.filterwarnings("ignore::nerv_jax.errors.NervWarning")
@pytest.mark.parametrize(
    ("script", "columns"),
    [
        ("introduction/trainer_config.py", [ROWS, ROWS]),
        (
            "sequence_tagging/rnn_crf.py",
            [IDS] * 3 + [[np.zeros((len(x), 76328), "f") for x in IDS]],
        ),
        ("seqToseq/translation/train.conf", [IDS] * 3),
    ],
)
def test_paddles_demos_train(script, columns, tmp_path, monkeypatch):
    params = assert_trains(demo_config(script, tmp_path, monkeypatch), columns)
    if "translation" in script:
        config = demo_config("seqToseq/translation/gen.conf", tmp_path, monkeypatch)
        nj.save_model("generator", nj.paddle_model(config, params))
        sources = {"source_language_word": IDS}
        found = nj.paddle_generate(nj.load_model("generator"), sources, max_length=6)
        assert [len(hypotheses) for hypotheses in found] == [3, 3]
