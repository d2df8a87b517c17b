"""The examples of the toolkits' pages, run on small files and checked for their values."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import nerv_jax as nj
from tests.support import assert_close, normal, random_params
from tests.toolkits.paddle.support import config_of
from tests.toolkits.paddle.test_generation import GENERATING, TRANSLATOR
from tests.toolkits.translation import support as translation

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(page, showing, **names):
    """The names after the one Python block of `page` that holds the text `showing`."""
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    (block,) = [x for x in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if showing in x]
    exec(compile(block, f"{page}.md", "exec"), names := {"nj": nj, "jax": jax} | names)
    return names


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.slow
def test_a_band_of_the_block_array_reads_its_own_columns():
    array = run("speech", "BlockArray")["array"]
    network = nj.sequential(bands=array)
    p, x = random_params(network), normal(0, 2, 23 * 31 + 5)
    second = x[:, 31:62] @ p["bands.block2.affine.weight"] + p["bands.block2.affine.bias"]
    assert_close(nj.Model(network, p)(x)[:, 64:128], 1 / (1 + np.exp(-second)))


def test_the_nerv_model_and_its_step():
    w, b, frames, labels = normal(0, 4, 3), normal(1, 1, 3), normal(2, 5, 4), np.arange(5) % 3
    nj.save_params("transform.nerv", {"shift": normal(3, 1, 4)})
    types = {"w0": {"type": "nerv.LinearTransParam"}, "b0": {"type": "nerv.BiasParam"}}
    nj.save_params("network.nerv", nj.ParamRepo({"w0": w, "b0": b}).with_metadata(types))
    got, p = run("nerv", "nerv_network", frames=frames, labels=labels), softmax(frames @ w + b)
    assert_close(got["logits"], frames @ w + b)
    assert_close(got["log_likelihood"], np.log(p[np.arange(5), labels])[:, None])

    batches = nj.batch_sequences([frames], [labels])
    run("nerv", "optim.nerv", **got, key=jax.random.key(0), batches=batches)
    trained, errors, rate = nj.load_params("trained.nerv"), p - np.eye(3)[labels], 0.8 * 0.1 / 256
    assert_close(trained["w0"], (w - rate * frames.T @ errors) * (1 - 0.8e-6))
    assert_close(trained["b0"], b - rate * errors.sum(0))
    assert trained.metadata["w0"] == types["w0"]


@pytest.mark.slow
def test_translating_and_tuning(tmp_path):
    weights = translation.make_weights()
    translation.write_model(tmp_path, weights)
    texts = {"source": "the house is small", "target": "das Haus ist klein"}
    for path, text in zip(translation.write_vocabs(tmp_path), texts.values(), strict=True):
        words = dict(zip(("w2:", "w3:", "w4:", "w5:"), text.split(), strict=True))
        lines = map(str.split, path.read_text().splitlines())
        path.write_text("".join(f"{words.get(key, key[:-1])}: {id}\n" for key, id in lines))
    got, ids = run("translation", "Translator"), [2, 3, 4, 5, 0]
    plain, pair = translation.Plain(weights), [[text] for text in texts.values()]
    before = plain.forced(ids, ids)[0]
    assert_close(got["translator"].score(*pair), np.array([before]), 1e-4)
    assert_close(got["best"].score, translation.plain_search([plain], [1], ids, 5, 0)[0][1], 1e-4)
    assert_close(got["report"].train_loss, -before / 5, 1e-4)
    assert nj.Translator("tuned.npz", ("source.yml", "target.yml")).score(*pair)[0] > before


@pytest.mark.slow
def test_the_paddle_model_its_training_and_a_loop_of_ones_own(tmp_path):
    script = """
settings(batch_size=2, learning_rate=0.01, model_average=ModelAverage(0.5))
words = embedding_layer(data_layer("word", 6), get_config_arg("dim", int, 128), name="table")
prob = fc_layer(last_seq(words), 2, SoftmaxActivation(), "prob", bias_attr=False)
outputs(classification_cost(prob, data_layer("label", 2)))
"""
    p = random_params(config_of(tmp_path, script).model_config.build(), scale=0.1)
    Path("net.conf").rename("trainer_config.py")
    nj.save_params("output/pass-00009", p, format="paddle")
    sentences, labels = [np.array([1, 2]), np.array([3, 4, 5])], np.array([0, 1])
    got = run("paddle", "word_ids", word_ids=sentences[0], sentences=sentences, labels=labels)
    last = np.asarray(p["_table.w0"])[[2, 5]]
    probabilities = softmax(last @ p["_prob.w0"])
    assert_close(got["probabilities"], probabilities[0])
    step = 0.01 * last.T @ (probabilities - np.eye(2))
    assert_close(nj.load_model("tuned.paddle").params["_prob.w0"], p["_prob.w0"] - step)

    ones = jax.tree.map(np.ones_like, p)
    got = run("paddle", "rule.update", config=got["config"], params=p, gradients=ones, n=2)
    for name in ("params", "to_save"):
        assert_close(got[name]["_prob.w0"], p["_prob.w0"] - 0.01)


@pytest.mark.slow
def test_paddles_best_hypothesis_comes_first(tmp_path):
    script = (TRANSLATOR + GENERATING).replace('"source"', '"source_language_word"')
    network = config_of(tmp_path, script).model_config.build()
    Path("translation").mkdir()
    Path("net.conf").rename("translation/gen.conf")
    nj.save_params("model/pass-00012", random_params(network), format="paddle")
    got = run("paddle", "paddle_generate", sentences=[np.array([0, 3, 4])])
    assert got["log_probability"] == max(score for _, score in got["hypotheses"])
    assert got["ids"][-1] == 1 or len(got["ids"]) == 5
