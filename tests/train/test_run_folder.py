"""A run that is refused leaves its folder as it was, and only process 0 writes there."""

import os
import shutil
import signal

import jax
import pytest

import nerv_jax as nj
from nerv_jax.errors import FormatError, NervError, NervWarning
from nerv_jax.train.run_folder import RunFolder
from tests.support import contents

SMALL = ["hidden=4", "num_layers=1", "batch_size=2", "chunk_size=10", "epochs=1"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("the cat sat on a mat\n" * 40)
    return path


@pytest.fixture(scope="module")
def stopped(text):
    """A run that SIGTERM stopped in mid-epoch."""
    save = RunFolder.save

    def signal_and_save(*arguments):
        patch.undo()
        os.kill(os.getpid(), signal.SIGTERM)
        save(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RunFolder, "save", signal_and_save)
        with pytest.raises(SystemExit), pytest.warns(NervWarning, match="Interrupted"):
            settings = [*SMALL, "checkpoint_minutes=1e-9"]
            nj.train_language_model(text, out=text.parent / "run", settings=settings)
    return text.parent / "run"


@pytest.fixture
def run(stopped, tmp_path):
    ignored = shutil.ignore_patterns(".lock", "cache")
    return shutil.copytree(stopped, tmp_path / "run", ignore=ignored)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": False}, "already holds a run"),
        ({"settings": ["chunk_size=7"]}, "another batch there"),
        ({"settings": ["hidden=5"]}, "another model"),
        ({"settings": ["unit=char"]}, "give another"),
        ({"settings": ["batch_size=9999"]}, "too short"),
        ({"settings": ["patience=1"]}, "needs validation"),
    ],
)
def test_a_refused_resume_changes_nothing(text, run, options, message):
    (run / ".metrics.jsonl.00000000.1.00000000.draft").write_text("of a killed write")
    before = contents(run)
    with pytest.raises(NervError, match=message):
        nj.train_language_model(text, out=run, **{"resume": True, **options})
    assert contents(run) == before


def test_a_resumed_run_clears_its_own_drafts_and_keeps_a_users_files(text, run):
    mine = [".paper.draft", "checkpoints/last/NOTES", ".export.npz.00000000.1.00000000.draft"]
    draft = run / "checkpoints/.last.00000000.1.00000000.draft"
    for file in (draft, *(run / name for name in mine)):
        file.write_text("text")
    nj.train_language_model(text, out=run, resume=True, settings=["checkpoint_minutes=9"])
    assert not draft.exists() and all((run / name).exists() for name in mine)
    assert nj.TrainerConfig.from_file(run / "config.toml").run.checkpoint_minutes == 9


@pytest.mark.parametrize("setting", ["batch_size=9999", "patience=1", "cell=nothing"])
def test_a_refused_start_leaves_no_folder(text, tmp_path, setting):
    with pytest.raises(NervError):
        nj.train_language_model(text, out=tmp_path / "runs/first", settings=[*SMALL, setting])
    assert not contents(tmp_path)


@pytest.mark.parametrize("name", ["run.json", ".lock"])
def test_another_programs_folder_is_not_taken_for_a_run(text, tmp_path, name):
    (tmp_path / name).write_text('{"version": 1, "job": 7}')
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="Choose a new folder"):
        nj.train_language_model(text, out=tmp_path, resume=True)
    assert contents(tmp_path) == before


def test_another_process_writes_nothing(text, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda *_: 1)
    history = nj.train_language_model(text, text, out=tmp_path / "run", settings=SMALL)
    assert len(history) == 1 and not contents(tmp_path)


def test_a_cache_that_is_cut_short_is_not_believed(text, tmp_path):
    vocabulary = nj.Vocabulary.build("the cat")
    nj.Corpus.read(text, vocabulary, cache=tmp_path)
    os.truncate(next(tmp_path.glob("*/tokens")), 40)
    with pytest.raises(FormatError, match=r"is damaged .* Delete it"):
        nj.Corpus.read(text, vocabulary, cache=tmp_path)


def test_the_folder_tells_which_settings_trained_which_steps(text, tmp_path):
    def train(*settings):
        return nj.train_language_model(text, out=tmp_path, settings=settings, resume=True)

    train(*SMALL)
    train("epochs=2")
    before = contents(tmp_path)
    with pytest.warns(NervWarning, match="already ended"):
        train("learning_rate=0.5", "seed=7")
    assert contents(tmp_path) == before
    history = train("learning_rate=0.5", "epochs=3")
    rates = {
        file.name: nj.TrainerConfig.from_file(file).opt_config.learning_rate
        for file in tmp_path.glob("*.toml")
    }
    first, _, last = (report.learning_rate for report in history)
    assert rates == pytest.approx({"config-until-step-28.toml": first, "config.toml": last})
    assert last == 0.5
