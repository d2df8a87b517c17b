"""Scores and translations of the original programs."""

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.toolkits.translation.moses import n_best_lines
from nerv_jax.toolkits.translation.translator import Translator
from tests.conformance import cases, folder

pytestmark = pytest.mark.filterwarnings("ignore::nerv_jax.errors.NervWarning")


def lines_of(path):
    return path.read_bytes().decode().split("\n")[:-1]


def assert_reproduced(root, case):
    vocabs = root / case["source_vocab"], root / case["target_vocab"]
    translator = Translator(root / case["model"], vocabs)
    sources, targets = lines_of(root / case["source"]), lines_of(root / case["target"])
    close = {"rtol": 0, "atol": case["tolerance"]}
    scores = translator.score(sources, targets)
    np.testing.assert_allclose(scores, np.loadtxt(root / case["scores"]), **close)
    found = translator.n_best(
        sources, beam=case["beam"], normalize=case["normalize"], batch_size=12
    )
    assert [beam[0].text for beam in found] == lines_of(root / case["best"])
    if (listed := (root / case["best"]).with_name("nbest.txt")).exists():
        for ours, theirs in zip(n_best_lines(found), lines_of(listed), strict=True):
            fields = [line.replace("F0= ", "").split(" ||| ") for line in (ours, theirs)]
            assert fields[0][:2] == fields[1][:2]
            np.testing.assert_allclose(*(np.array(own[2:], float) for own in fields), **close)
    return translator.models[0]


def assert_same_model(path, model):
    other = nj.load_model(path)
    assert other.network == model.network
    assert other.params == model.params


@pytest.mark.parametrize("case", cases("npz"))
def test_a_model_gives_the_original_results_also_after_conversion(tmp_path, case):
    path = folder("npz") / case["model"]
    model = assert_reproduced(folder("npz"), case)
    nj.convert(path, tmp_path / "checkpoint")
    nj.convert(tmp_path / "checkpoint", tmp_path / "back.npz")
    for other in (tmp_path / "checkpoint", tmp_path / "back.npz", *path.parent.glob("*.bin")):
        assert_same_model(other, model)


@pytest.mark.parametrize("case", cases("npz/extra"))
def test_a_rarer_variant_gives_the_original_results_also_after_saving(tmp_path, case):
    model = assert_reproduced(folder("npz/extra"), case)
    nj.convert(folder("npz/extra") / case["model"], tmp_path / "checkpoint")
    nj.save_model(tmp_path / "back.npz", nj.load_model(tmp_path / "checkpoint"))
    assert_same_model(tmp_path / "back.npz", model)
