"""Kaldi itself (5.5.1172) reads what we write. These run if its programs are on the PATH."""

import shutil
import subprocess

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.toolkits.speech.features.writing import write_features
from nerv_jax.toolkits.speech.fine_tune import fine_tune
from nerv_jax.toolkits.speech.forward import forward
from tests.support import L, assert_close
from tests.toolkits.speech.support import IN_KALDI, model_of, utterances

pytestmark = pytest.mark.skipif(not shutil.which("nnet-forward"), reason="Kaldi is not on the PATH")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command):
    done = subprocess.run(command.split(), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", IN_KALDI)
def test_kaldi_computes_the_same_from_our_files_and_we_from_its(name):
    model, features = model_of(*IN_KALDI[name]), utterances(6)
    expected = dict(forward(model, features))
    for format, flag in (("kaldi", "b"), ("kaldi-text", "t")):
        nj.save_model(format, model, format)
        write_features(f"ark,scp,{flag}:in.ark,in.scp", features)
        run(f"nnet-forward {format} scp:in.scp ark,{flag}:out.ark")
        assert_close(dict(nj.read_features("out.ark")), expected)
    run("nnet-copy --binary=false kaldi copy.nnet")
    assert_close(dict(forward("copy.nnet", "in.ark")), expected)


@pytest.mark.parametrize("method", [2, 3, 5])
def test_compressed_archives_read_as_in_kaldi(method):
    write_features("ark:in.ark", utterances(6, lengths=(40, 3)))
    run(f"copy-feats --compress --compression-method={method} ark:in.ark ark:small.ark")
    run("copy-feats ark:small.ark ark:out.ark")
    assert_close(dict(nj.read_features("small.ark")), dict(nj.read_features("out.ark")))


def test_kaldi_reads_our_htk_files(tmp_path):
    features = utterances(6, lengths=[5])
    write_features("one.fea", features)
    (tmp_path / "htk.scp").write_text("utt0 one.fea\n")
    run("copy-feats --htk-in scp:htk.scp ark:out.ark")
    assert_close(dict(nj.read_features("out.ark")), features, 0)


def test_an_epoch_gives_kaldis_weights():
    model = model_of(L.Affine(6, 5), L.Sigmoid(), L.Affine(5, 3), L.Softmax())
    own = {
        "layer1.weight": {"kaldi": {"learn_rate_coef": 0.5, "max_norm": 0.9}},
        "layer1.bias": {"kaldi": {"learn_rate_coef": 0.0}},
        "layer3.bias": {"kaldi": {"learn_rate_coef": 2.0}},
    }
    nj.save_model("start.nnet", nj.Model(model.network, model.params.with_metadata(own)))
    features = utterances(6)
    write_features("ark:in.ark", features)
    write_features("ark:ali.ark", {key: np.arange(len(x)) % 3 for key, x in features.items()})
    run("ali-to-post ark:ali.ark ark:post.ark")
    run(
        "nnet-train-frmshuff --use-gpu=no --randomize=false --minibatch-size=4 --learn-rate=0.1 "
        "--momentum=0.5 --l2-penalty=0.01 ark:in.ark ark:post.ark start.nnet theirs.nnet"
    )
    settings = ["opt_config.batch_size=4", "opt_config.learning_rate=0.1"]
    settings += ["opt_config.momentum=0.5", "weight_decay=0.01"]
    ours, _ = fine_tune(
        "start.nnet", "in.ark", "ali.ark", epochs=1, settings=settings, shuffle=False
    )
    assert_close(ours.params, nj.load_params("theirs.nnet"))
