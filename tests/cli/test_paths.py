"""Whatever is wrong with a path, a command says so in one line and changes nothing."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.config.recipe import find_config
from tests.support import contents

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs links")

# Each path, and a word of the message.
PROBLEMS = [
    ("text/x", "Not a directory"),
    ("n" * 300, "too long"),
    ("n" * 300 + "/x", "too long"),
    ("loop", "leads back to itself"),
    ("loop/x", "leads back to itself"),
    ("madeup://bucket/x", "is a URL"),
    ("~no-such-user/x", "no such home folder"),
    ("folder", "folder"),
]
COMMANDS = [
    "inspect {}",
    "diff model {}",
    "convert {} new/out",
    "convert model {} --overwrite",
    "convert model {} --to npz",
    "average model {} --out new/out",
    "average model model --out {} --overwrite",
    "config {}",
    "config config.toml --out {} --overwrite",
    "forward {} in.npy out.npy",
    "forward model {} new/out.npy",
    "forward model in.npy ark:{}",
    "forward model in.npy ark,scp:new/out.ark,{}",
    "forward model in.npy out.npy --class-frame-counts {}",
    "train --train {} --out new/run",
    "train --train text --valid {} --out new/run",
    "train --train text --out {}",
    "train --train text --out {} --resume",
    "train --train text --out new/run --set vocabulary_file={}",
    "train {} --train text --out new/run",
    "train --model {} --train in.npy --labels text --out new/out",
    "train --model model --train in.npy --labels ark:labels --out {}",
    "eval {} text",
    "translate model text --vocabs {} text",
]


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paths")
    network = nj.sequential(out=nj.layers.Affine(2, 2), softmax=nj.layers.Softmax())
    nj.save_model(folder / "model", nj.Model(network, network.init(jax.random.key(0))))
    np.save(folder / "in.npy", np.ones((3, 2), np.float32))
    (folder / "labels").write_text("in 0 1 0\n")
    (folder / "text").write_text("a b\n" * 50)
    (folder / "config.toml").write_bytes(find_config("demo").read_bytes())
    (folder / "loop").symlink_to("loop")
    (folder / "folder").mkdir()
    (folder / "folder" / "mine").touch()
    return folder


@pytest.mark.parametrize("command", COMMANDS)
def test_a_bad_path_is_one_message(cli, place, monkeypatch, command):
    monkeypatch.chdir(place)
    before = contents(place)
    for path, cause in PROBLEMS:
        result = cli(*command.format(path).split())
        assert (result.status, result.err.count("error: ")) == (2, 1), path
        assert cause in result.err.splitlines()[-1]
        assert contents(place) == before, path


def test_the_functions_refuse_with_the_librarys_errors(place, monkeypatch):
    monkeypatch.chdir(place)
    vocabulary, before = nj.Vocabulary.build("a b"), contents(place)
    calls = [
        nj.load_params,
        nj.load_model,
        nj.NpzConverter,
        nj.Vocabulary.load,
        nj.TrainerConfig.from_file,
        lambda path: list(nj.read_features(path)),
        lambda path: nj.save_params(path, {}),
        lambda path: vocabulary.save(f"{path}/v.json"),
        lambda path: nj.write_features(f"{path}/", {"a": np.ones((1, 1))}),
        lambda path: nj.Corpus.read(path, vocabulary),
        lambda path: nj.Corpus.read("text", vocabulary, cache=path),
        lambda path: nj.train_language_model("text", out=path, resume=True),
    ]
    for call in calls:
        for path, cause in [*PROBLEMS, ("a\0b", "NUL")]:
            if path != "folder":
                with pytest.raises(nj.NervError, match=cause):
                    call(path)
    assert contents(Path()) == before
