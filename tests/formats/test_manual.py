"""The examples of docs/checkpoints.md, on files made here, checked for their values."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import nerv_jax as nj
from tests.formats.checkpoint_support import bits, ramp
from tests.support import assert_close, random_params

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("error::nerv_jax.errors.NervWarning")
PAGE = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text(encoding="utf-8")
ARRAYS = {"Wemb": ramp(4, 2), "encoder_b": ramp(3), "ff_logit_W": ramp(2, 4)}


def block(sign):
    (found,) = [text for text in re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL) if sign in text]
    return found


def run(sign):
    names = {"nj": nj}
    exec(block(sign), names)
    return names


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("model.npz", **ARRAYS)
    torch.save({"encoder.w": torch.ones(2), "decoder.w": torch.zeros(2)}, "model.pt")


def test_loading_and_saving():
    network = nj.sequential(fc=nj.layers.Affine(2, 3))
    nj.save_model("final.nnet", model := nj.Model(network, random_params(network)))
    assert list(run("nj.load_model")["part"]) == ["encoder.w"]
    assert bits(nj.load_params("model.safetensors")) == bits(ARRAYS)
    assert_close(nj.load_model("my_model")(ramp(4, 2)), model(ramp(4, 2)))


def test_the_commands(cli):
    nj.convert("model.npz", "model.bin")
    for epoch in (8, 9, 10):
        np.savez(f"epoch{epoch}.npz", w=np.float32([epoch]))
    results = [cli(*shlex.split(line)[1:]) for line in block("nerv-jax inspect").splitlines()]
    assert [result.status for result in results] == [0] * 4
    assert nj.load_params("mean.npz")["w"].tolist() == [9]
    half = nj.load_params("half.safetensors")["encoder.w"]
    assert (half.dtype.name, half.tolist()) == ("bfloat16", [1, 1])


def test_the_converter():
    *opening, has, vector, turned, first, whole = block("NpzConverter(").splitlines()
    lines = [f"    seen.append({x.partition('#')[0]})" for x in (has, vector, turned, first, whole)]
    exec("\n".join([*opening, *lines]), {"nj": nj, "seen": (seen := [])})
    expected = [True, ARRAYS["encoder_b"][:, None], ARRAYS["ff_logit_W"].T, ARRAYS["ff_logit_W"]]
    for got, wanted in zip(seen[:-1], expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
    assert bits(seen[-1]) == bits(ARRAYS)


def test_importing_and_exporting():
    from safetensors.torch import load_file

    names = run("nj.import_weights")
    theirs = names["theirs"]
    assert f"# {names['report'].matched}" in PAGE
    assert names["start"].select("lstm*") == names["params"].select("lstm*")
    for _ in ("as imported", "as exported"):
        assert_close(names["outputs"], theirs.fc(theirs.rnn(torch.ones(5, 3))[0]).detach().numpy())
        theirs.load_state_dict(load_file("weights.safetensors"))


def test_trees():
    names = run("nj.tree_to_repo")
    kernel = names["module"].layers[0].kernel[...]
    np.testing.assert_array_equal(names["repo"]["layers/0/kernel"], kernel)
    np.testing.assert_array_equal(names["nested"]["layers"]["0"]["kernel"], kernel)
