"""Models and features of TNet and Kaldi, against what the original programs made of them."""

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.toolkits.speech.fine_tune import fine_tune
from nerv_jax.toolkits.speech.forward import forward
from tests import conformance


def cases(*formats, error=False):
    return conformance.cases(
        "speech", where=lambda case: case["format"] in formats and case.get("error", False) == error
    )


@pytest.fixture(autouse=True)
def _in_folder(monkeypatch):
    monkeypatch.chdir(conformance.folder("speech"))


def assert_expected(got, expected, case):
    assert got.shape == expected.shape
    assert np.all(np.abs(got - expected) <= case["tolerance"] * (1 + np.abs(expected)))


def outputs(case, model):
    options, frames = dict(case["options"]), np.load(case["input"])
    if train := options.pop("train", None):
        names = {"minibatch_size": "batch_size", "learn_rate": "learning_rate"}
        names |= {"l2_penalty": "weight_decay", "momentum": "momentum"}
        settings = [f"opt_config.{names[k]}={value}" for k, value in train.items() if k != "labels"]
        model, _ = fine_tune(
            model, {"u": frames}, {"u": train["labels"]}, epochs=1, settings=settings, shuffle=False
        )
    return dict(forward(model, {"u": frames}, **options))["u"]


@pytest.mark.parametrize("case", cases("tnet", "kaldi"))
def test_model_gives_the_original_output_however_it_is_stored(case, tmp_path):
    model = nj.load_model(case["model"])
    assert_expected(outputs(case, model), np.load(case["expected"]), case)
    nj.convert(case["model"], tmp_path / "orbax")
    copies = [tmp_path / "orbax"]
    for format in ["tnet"] if case["format"] == "tnet" else ["kaldi", "kaldi-text"]:
        copies += [tmp_path / format, tmp_path / f"{format}-from-orbax"]
        nj.save_model(copies[-2], model, format)
        nj.convert(copies[0], copies[-1], format)
        assert copies[-2].read_bytes() == copies[-1].read_bytes()
    # An equal network with equal parameters is the same computation.
    for copy in map(nj.load_model, copies):
        assert (copy.network, copy.params) == (model.network, model.params)
        assert dict(copy.params.metadata) == dict(model.params.metadata)


@pytest.mark.parametrize("case", cases("tnet", "kaldi", error=True))
def test_bad_model_is_refused(case):
    with pytest.raises(nj.NervError):
        outputs(case, case["model"])


def read(case):
    options = case["options"]
    if options.get("kind") == "mlf":
        frames, period = options["frames"], options["period"]
        return dict(
            nj.read_labels(case["input"], options["label_map"], frames=frames, period=period)
        )
    reader = nj.read_labels if options.get("kind") == "int_vector" else nj.read_features
    return dict(reader(case["input"]))


@pytest.mark.parametrize("case", cases("htk", "ark"))
def test_features_read_as_in_the_original(case):
    got, expected = read(case), np.load(case["expected"])
    if isinstance(expected, np.ndarray):
        expected = dict.fromkeys(list(got)[:1], expected)
    assert got and sorted(got) == sorted(expected)
    for key, array in got.items():
        assert_expected(array, expected[key].astype(array.dtype), case)


@pytest.mark.parametrize("case", cases("htk", "ark", error=True))
def test_bad_features_are_refused(case):
    with pytest.raises(nj.NervError, match=case["input"]):
        read(case)
