from pathlib import Path

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import NervWarning
from nerv_jax.formats import registry
from nerv_jax.layers.splice import Splice
from nerv_jax.toolkits.speech.batches import FrameBatches
from nerv_jax.toolkits.speech.features.writing import write_features
from nerv_jax.toolkits.speech.fine_tune import fine_tune
from nerv_jax.toolkits.speech.layers.tnet import BlockSoftmax
from nerv_jax.train.monitor import Monitor
from tests.support import L, chain
from tests.toolkits.speech.support import model_of, utterances

TRAIN, VALID = utterances(4, [32] * 12), utterances(4, [32, 25], seed=1)
MLP = model_of(L.Affine(4, 8), L.Sigmoid(), L.Affine(8, 3), L.Softmax())


def labels(features):
    return {key: x[:, :3].argmax(axis=1) for key, x in features.items()}


def held_out(model):
    """Cross-entropy and accuracy, without the trainer."""
    y = np.concatenate(model.predict(list(VALID.values())))
    classes = np.concatenate(list(labels(VALID).values()))
    return -np.log(y[np.arange(len(y)), classes]).mean(), (y.argmax(axis=1) == classes).mean()


def tune(model, *settings, **options):
    options = {"valid_features": VALID, "valid_labels": labels(VALID), "epochs": 3} | options
    return fine_tune(model, TRAIN, labels(TRAIN), settings=settings, **options)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_command_lowers_held_out_loss_and_writes_the_models_own_format(cli):
    array = nj.BlockArray([chain(L.Affine(4, 4), L.Sigmoid())] * 2)
    start = model_of(Splice(4, (0, 1)), L.Bias(8), array, L.Affine(8, 3), L.Softmax())
    nj.save_model("start.tnet", start)
    for name, features in (("train", TRAIN), ("valid", VALID)):
        write_features(f"{name}.ark", features)
        write_features(f"ark,t:{name}.ali", labels(features))
    command = (
        "train --model start.tnet --train train.ark --labels train.ali --valid valid.ark "
        "--valid-labels valid.ali --out tuned.nnet --epochs 4 --set batch_size=16 "
        "--set opt_config.learning_rate=0.05"
    )
    result = cli(*command.split())
    assert result.status == 0, result.err
    assert registry.identify("tuned.nnet")[1] == "tnet"
    tuned = nj.load_model("tuned.nnet")
    loss, accuracy = held_out(tuned)
    assert loss < 0.6 * held_out(start)[0]
    assert f"valid loss {loss:.4f}" in result.out and f"valid accuracy {accuracy:.4f}" in result.out
    assert np.array_equal(tuned.params["bias2.bias"], start.params["layer2.bias"])


def test_recurrent_model_trains_on_utterances_and_keeps_its_settings():
    start = model_of(L.LSTM(4, 6), L.Affine(6, 3), L.Softmax())
    fixed = {"layer2.bias": {"kaldi": {"learn_rate_coef": 0.0}}}
    nj.save_model("start", nj.Model(start.network, start.params.with_metadata(fixed)), "kaldi-text")
    _, history = tune("start", "method=adam", "opt_config.learning_rate=0.03", out="tuned")
    assert registry.identify("tuned")[1] == "kaldi-text"
    tuned = nj.load_model("tuned")
    assert held_out(tuned)[0] == pytest.approx(min(history.valid_losses), abs=1e-5)
    assert held_out(tuned)[0] < 0.9 * held_out(start)[0]
    assert np.array_equal(tuned.params["affine2.bias"], start.params["layer2.bias"])
    assert dict(tuned.params.metadata) == dict(nj.load_params("start").metadata)


@pytest.mark.parametrize(
    "end",
    [BlockSoftmax(5, 5, (3, 2)), nj.BlockArray([L.Softmax(3), L.Softmax(2)])],
    ids=["block softmax", "array"],
)
def test_frame_is_judged_within_the_softmax_of_its_label(end):
    start = model_of(L.Affine(4, 5), end)
    tuned, history = tune(start, epochs=1)
    assert history[0].valid_loss == pytest.approx(held_out(tuned)[0], abs=1e-5)
    moved = tuned.params["layer1.bias"] != start.params["layer1.bias"]
    assert moved[:3].all() and np.allclose(
        tuned.params["layer1.bias"][3:], start.params["layer1.bias"][3:]
    )


def test_best_epoch_is_kept():
    opposite = {key: (classes + 1) % 3 for key, classes in labels(VALID).items()}
    options = {"valid_labels": opposite, "feature_transform": model_of(L.Scale(4), seed=3)}
    linear = model_of(L.Affine(4, 3))
    linear = nj.Model(linear.network, linear.params.map(lambda _, value: 0 * value))
    first, _ = tune(linear, **options, epochs=1)
    best, history = tune(linear, **options)
    assert Monitor().epochs_since_best(history) == 2 and best.params == first.params


def test_mlf_labels_and_script_weights():
    write_features("x.fea", {"x": TRAIN["utt0"]})
    Path("a.scp").write_text("d/a.fea=x.fea[0,3]\nd/b.fea=x.fea[4,5]{0}\n")
    Path("a.mlf").write_text('#!MLF!#\n"*/a.lab"\n0 400000 z\n.\n"*/b.lab"\n0 200000 x\n.\n')
    _, history = fine_tune(MLP, "a.scp", "a.mlf", label_map=["x", "y", "z"], epochs=1)
    expected = -np.log(MLP(TRAIN["utt0"][:4])[:, 2]).sum() / 6
    assert history[0].train_loss == pytest.approx(expected, abs=1e-5)


def test_each_frame_comes_once_an_epoch_with_its_label():
    ids = np.split(np.arange(40_000), [5, 5, 33_000])
    data = FrameBatches([n[:, None] for n in ids], [ids], lambda s: s, 300, 0, drop_rest=False)
    orders = []
    for epoch in range(2):
        batches = list(data.epoch(epoch))
        assert len(batches) == len(data)
        assert all(np.array_equal(b.inputs[0][..., 0], b.targets[0]) for b in batches)
        orders.append(np.concatenate([b.targets[0][b.mask] for b in batches]))
        assert np.array_equal(np.sort(orders[-1]), np.arange(40_000))
    assert not np.array_equal(*orders)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": {"utt0": [0] * 31}}, "'utt0' has 31 labels, but 32 frames"),
        ({"labels": {"utt0": [3] * 32}}, "class 3, but the model's are 0 to 2.*ali-to-pdf"),
        ({"labels": {"other": [0]}}, "nothing to use.*'utt0'"),
        ({"features": utterances(5)}, "5 values a frame, but the model takes 4"),
        ({"model": model_of(L.Affine(4, 3), L.Sigmoid())}, "ends in Sigmoid"),
        ({"model": model_of(L.GRU(4, 3), L.Softmax()), "out": "a.nnet"}, "a.nnet.*'layer1' is GRU"),
        ({"out": "taken.nnet"}, "taken.nnet exists"),
        ({"settings": ["frozen=*"]}, "No parameter"),
        ({"settings": ["method=adam"]}, "needs a rate"),
    ],
)
def test_refusals_come_before_training(changes, message):
    Path("taken.nnet").touch()
    arguments = {"model": MLP, "features": TRAIN, "labels": labels(TRAIN)} | changes
    with pytest.raises(nj.NervError, match=message):
        fine_tune(**arguments, on_epoch=pytest.fail)
    assert [path.name for path in Path().iterdir()] == ["taken.nnet"]


def test_a_few_unaligned_utterances_are_left_out_and_more_are_refused():
    keys = list(TRAIN)
    aligned = {key: TRAIN[key] for key in keys[1:]}
    with pytest.warns(NervWarning, match="no labels for 'utt0'"):
        tuned, _ = fine_tune(MLP, TRAIN, labels(aligned), epochs=1)
    assert tuned.params == fine_tune(MLP, aligned, labels(aligned), epochs=1)[0].params
    with pytest.raises(nj.errors.DataError, match="2 of its 12 utterances"):
        fine_tune(MLP, TRAIN, {key: labels(TRAIN)[key] for key in keys[2:]})


def test_a_run_folder_holds_the_whole_model_and_resumes():
    start = model_of(Splice(4, (0, 1)), L.Affine(8, 3), L.Softmax())
    unbroken, history = tune(start)
    tune(start, epochs=1, run="run")
    resumed, continued = tune(start, run="run", resume=True, out="tuned.nnet")
    assert continued.valid_losses == history.valid_losses
    assert resumed.params == unbroken.params
    for path in ("run", "tuned.nnet"):
        assert held_out(nj.load_model(path))[0] == pytest.approx(
            min(history.valid_losses), abs=1e-5
        )
    with pytest.raises(nj.NervError, match="Give run="):
        tune(start, resume=True)
