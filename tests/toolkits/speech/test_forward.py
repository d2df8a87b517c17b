import io
import itertools
import logging
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import typer

import nerv_jax as nj
from nerv_jax.cli import speech
from nerv_jax.errors import DataError, NervWarning, UsageError
from nerv_jax.layers.splice import Splice
from nerv_jax.toolkits.speech.features.writing import write_features
from nerv_jax.toolkits.speech.forward import forward
from tests.support import L, assert_close, normal
from tests.toolkits.speech.support import model_of, utterances

MODEL = model_of(L.Affine(4, 3), L.Softmax())
TRANSFORM = model_of(Splice(2, (-1, 1)), L.Scale(4))
FEATURES = utterances(4)


def logits(x):
    return x @ MODEL.params["layer1.weight"] + MODEL.params["layer1.bias"]


def posteriors(x):
    return np.exp(logits(x)) / np.exp(logits(x)).sum(axis=1, keepdims=True)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nj.save_model("final.nnet", MODEL)
    write_features("in.ark", FEATURES)


@pytest.mark.parametrize(
    ("options", "equation"),
    [
        ({}, posteriors),
        ({"no_softmax": True}, logits),
        ({"log_posterior": True}, lambda x: np.log(posteriors(x))),
        ({"gmm_bypass": True}, lambda x: np.sqrt(-2 * np.log(posteriors(x)))),
        (
            {"apply_log": True, "class_frame_counts": [1, 3, 0], "prior_scale": 0.5},
            lambda x: np.log(posteriors(x)) - 0.5 * np.array([*np.log([0.25, 0.75]), 1.8446743e19]),
        ),
    ],
)
def test_options(options, equation):
    got = dict(forward(MODEL, FEATURES, **options))
    assert_close(got, {key: equation(x) for key, x in FEATURES.items()})


def test_many_lengths_come_back_in_order_from_few_compilations(caplog):
    features = utterances(2, [*np.random.default_rng(0).permutation(range(60, 120)), 0, 2500])
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        got = list(forward(MODEL, features, feature_transform=TRANSFORM))
    assert 0 < sum("Compiling jit(_execute)" in line for line in caplog.messages) <= 2
    assert [key for key, _ in got] == list(features)
    for (_, y), x in zip(got, features.values(), strict=True):
        edged = np.concatenate([x[:1], x, x[-1:]])
        spliced = np.hstack([edged[:-2], edged[2:]]) * TRANSFORM.params["layer2.scale"]
        assert_close(y, posteriors(spliced))


def test_recurrent_model_shares_compilations_and_agrees_with_a_plain_call(caplog):
    model = model_of(L.RNN(2, 2), Splice(2, (-1, 2)), L.Affine(4, 3))
    features = utterances(2, [*range(96, 49, -1), 0])
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        got = dict(forward(model, features))
    assert 0 < sum("Compiling jit(_execute)" in line for line in caplog.messages) <= 3
    assert_close(list(got.values()), model.predict(list(features.values()), batch_size=64))


def test_an_endless_archive_gives_outputs():
    frames = normal(0, 4000, 2)
    endless = ((f"utt{k}", frames) for k in itertools.count())
    assert next(forward(MODEL, endless, feature_transform=TRANSFORM))[1].shape == (4000, 3)


def test_frame_extension_takes_real_neighbours_and_then_the_edge():
    frames, model = np.arange(5.0)[:, None], model_of(Splice(1, (-1,)), Splice(1, (-1, 2)))
    write_features("x.fea", {"x": frames})
    Path("a.scp").write_text("a=x.fea[1,3]\n")
    options = {"start_frm_ext": 2, "end_frm_ext": 2}
    assert dict(forward(model, "a.scp", **options))["a"].tolist() == [[0, 2], [0, 3], [1, 4]]
    assert dict(forward(model, {"x": frames}, **options))["x"][-1].tolist() == [2, 4]


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (utterances(5), {}, "'utt0' has 5 values a frame, but the model takes 4"),
        (FEATURES, {"feature_transform": TRANSFORM}, "the feature transform takes 2"),
        (FEATURES, {"feature_transform": MODEL}, "gives 3 values a frame, but the model takes 4"),
        ({"u": [[0, 0, 0, 0], [0, np.nan, 0, 0]]}, {}, "'u' holds NaN or infinity in frame 1"),
        ({"u": [1, 2, 3, 4]}, {}, r"features are numbers \[time, dim\]"),
        ({}, {}, "no utterances"),
        (FEATURES, {"no_softmax": True, "apply_log": True}, "exclude each other"),
        (FEATURES, {"class_frame_counts": [1] * 3, "gmm_bypass": True}, "cannot be subtracted"),
        (FEATURES, {"class_frame_counts": [1, 2]}, "2 counts, but the model has 3"),
    ],
)
def test_refusal_leaves_no_output(features, options, message):
    with pytest.raises((DataError, UsageError), match=message):
        forward(MODEL, features, "ark:out.ark", **options)
    assert not Path("out.ark").exists()


@pytest.mark.parametrize(
    "text",
    [" [ 1 3 6 ]", "1,3,6", "count\n1\n\n3\n6", 'n;class\n"6";2\n1;0\n3;1', "0 1\n1 3\n2 6"],
)
def test_priors_are_subtracted_from_log_posteriors(text):
    Path("counts").write_text(text)
    got = dict(forward(MODEL, FEATURES, class_frame_counts="counts"))
    assert_close(got, {key: np.log(posteriors(x) / [0.1, 0.3, 0.6]) for key, x in FEATURES.items()})


@pytest.mark.parametrize("text", ["[ 1 3 6 ] [ 1 1 1 ]", "1.000\n3\n6", "a,1\nb,3\nc,6"])
def test_ambiguous_counts_are_refused(text):
    Path("counts").write_text(text)
    with pytest.raises(nj.errors.FormatError, match="counts, line 1"):
        forward(MODEL, FEATURES, class_frame_counts="counts")


@pytest.mark.parametrize("last", [L.Sigmoid(), nj.BlockArray([L.Softmax(2)] * 2)])
def test_priors_are_never_subtracted_from_probabilities(last):
    with pytest.raises(UsageError, match="gives probabilities"):
        dict(forward(model_of(L.Affine(4, 4), last), FEATURES, class_frame_counts=[1] * 4))


def test_no_softmax_on_logits_is_warned_of():
    with pytest.warns(NervWarning, match="removes nothing"):
        forward(model_of(L.Affine(4, 3)), FEATURES, no_softmax=True)


def test_command_pipes_text(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("in.ark").read_bytes())))
    Path("counts").write_text(" [ 1 1 2 ]\n")
    options = [
        "--no-softmax",
        "--class-frame-counts=counts",
        "--feature-transform=",
        "--use-gpu=no",
    ]
    result = cli("forward", *options, "final.nnet", "ark,s,cs:-", "ark,t:-")
    Path("out").write_text(result.out)
    expected = {key: logits(x) - np.log([0.25, 0.25, 0.5]) for key, x in FEATURES.items()}
    assert_close(dict(nj.read_features("out")), expected)


@pytest.mark.parametrize(
    ("options", "equation"),
    [
        (["--no-softmax=true", "--apply-log=false"], logits),
        (["--no_softmax=T"], logits),
        (["--no-softmax", "--no-softmax=false"], posteriors),
    ],
)
def test_command_takes_kaldis_booleans(options, equation):
    app = typer.Typer()
    app.command(cls=speech.Command)(speech.forward)
    np.save("in.npy", FEATURES["utt0"])
    app([*options, "final.nnet", "in.npy", "out.npy"], standalone_mode=False)
    assert_close(np.load("out.npy"), equation(FEATURES["utt0"]))
