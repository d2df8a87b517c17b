"""What a release stored opens in every later one. The files under `stored/` never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import ConfigError, FormatError

V1 = Path(__file__).parent / "stored" / "v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())


def test_a_checkpoint_opens_whole():
    model = nj.load_model(V1 / "checkpoint")
    np.testing.assert_allclose(model(np.array([1, 0, 2])), EXPECTED["outputs"], atol=1e-5)
    assert model.metadata == {"note": "größe"}
    assert model.params.metadata["embed.weight"] == {"type": "nerv.MatrixParam"}
    assert model.params["spare/empty"].shape == (1, 0)


def test_a_run_folder_scores_and_resumes_in_mid_epoch(tmp_path):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    scores = nj.score(nj.load_model(run), nj.Vocabulary.load(run), ["a b", "c a a"])
    assert scores == pytest.approx(EXPECTED["scores"], abs=1e-4)
    history = nj.train_language_model(V1 / "text.txt", V1 / "text.txt", out=run, resume=True)
    assert [report.valid_loss for report in history] == pytest.approx(EXPECTED["losses"], abs=1e-4)


@pytest.mark.slow
def test_a_tuned_run_resumes_with_its_own_choice(tmp_path):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    record = shutil.copy(V1 / "tuning.json", run)
    text = V1 / "text.txt"
    history = nj.train_language_model(text, text, out=run, resume=True, tune=True)
    assert [report.valid_loss for report in history] == pytest.approx(EXPECTED["losses"], abs=1e-4)
    assert json.loads(Path(record).read_text()) == json.loads((V1 / "tuning.json").read_text())


def test_configs_of_every_spelling_open_alike():
    toml, *others = (nj.TrainerConfig.from_file(V1 / f"config.{s}") for s in ("toml", "txt", "bin"))
    assert others == [toml, toml]
    assert toml.model_config.build(9) == nj.language_model(9, 4, 1, "gru", 0.25, tied=True)
    assert (toml.optimization_config.chunk_size, toml.text.unit, toml.run.patience) == (
        7,
        "char",
        2,
    )


@pytest.mark.parametrize(
    ("library", "size", "ids"),
    [("tokenizers", 14, [8, 6, 1, 9, 6, 13, 12]), ("sentencepiece", 24, [6, 11, 16, 3, 11, 0, 2])],
)
def test_a_vocabulary_of_subwords_encodes_as_it_did(library, size, ids):
    vocabulary = nj.Vocabulary.load(V1.parent / "v2" / f"vocabulary-{library}.json")
    assert (len(vocabulary), list(vocabulary.encode("the hat x"))) == (size, ids)


def test_later_versions_are_refused_by_name(tmp_path):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    (run / "run.json").write_text('{"version": 999}')
    (run / "vocabulary.json").write_text('{"version": 999, "unit": "word", "words": []}')
    for read in (
        lambda: nj.load_model(run),
        lambda: nj.Vocabulary.load(run),
        lambda: nj.Network.from_dict({"version": 999}),
        lambda: nj.TrainerConfig.from_toml("format_version = 999\nopt_config.learning_rate = 1"),
    ):
        with pytest.raises((FormatError, ConfigError), match="999"):
            read()
