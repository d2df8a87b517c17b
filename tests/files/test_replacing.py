"""A write takes nothing with it but the checkpoint that it replaces."""

import errno
import os
import stat
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import nerv_jax as nj
from nerv_jax.errors import FormatError, NervError, TargetExistsError
from nerv_jax.files import atomic, replacing
from nerv_jax.formats.orbax import flat, own
from tests.support import contents

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs modes and links")

OLD = nj.ParamRepo({"old": np.zeros(2, np.float32)})
NEW = nj.ParamRepo({"new": np.ones(3, np.float32)})


@pytest.fixture(params=["exchange", "two-renames"])
def either_way(request, monkeypatch):
    if request.param == "two-renames":
        monkeypatch.setattr(replacing, "_exchange", lambda *_: False)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("first", ["orbax", "paddle"])
@pytest.mark.parametrize("second", ["orbax", "paddle"])
def test_a_users_files_in_a_checkpoint_stay(tmp_path, either_way, first, second):
    path, fresh = tmp_path / "x", tmp_path / "fresh"
    nj.save_params(path, OLD, format=first)
    before = contents(path)
    (path / "data.py" / "empty").mkdir(parents=True)
    (path / "data.py" / "link").symlink_to("nowhere")
    (path / "data.py").chmod(0o700)
    (path / "net.conf").write_text("mine")
    (path / "NOTES").write_text("mine")
    mine = {name: value for name, value in contents(path).items() if name not in before}
    nj.save_params(path, NEW, overwrite=True, format=second)
    assert mine.items() <= contents(path).items()
    assert nj.load_params(path) == NEW
    nj.save_params(fresh, NEW, format=second)
    assert names_in(path) == sorted([*names_in(fresh), "NOTES", "data.py", "net.conf"])
    assert names_in(tmp_path) == ["fresh", "x"]


def test_old_arrays_go_even_from_among_a_users_files(tmp_path):
    path = tmp_path / "x"
    nj.save_params(path, OLD)
    old_data = list(path.glob("**/d/*"))
    (path / "d" / "mine").write_text("mine")
    nj.save_params(path, NEW, overwrite=True)
    assert old_data and not any(file.exists() for file in old_data)
    assert (path / "d" / "mine").read_text() == "mine"


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_nothing_of_a_stock_checkpoint_outlives_it(tmp_path, use_ocdbt):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt)) as checkpointer:
        checkpointer.save(tmp_path / "x", {"a": {"b": OLD.to(nj.DEVICE)["old"]}, "name": "text"})
    for name in ("x", "fresh"):
        nj.save_params(tmp_path / name, NEW, overwrite=True)
    assert names_in(tmp_path / "x") == names_in(tmp_path / "fresh")


def test_a_refusal_changes_nothing(tmp_path):
    nj.save_params(tmp_path / "x", OLD)
    (tmp_path / "x" / "new").write_text("a note with a parameter's name")
    nj.save_params(tmp_path / "project", OLD, format="paddle")
    (tmp_path / "project" / "done").rename(tmp_path / "project" / "train.py")
    os.mkfifo(tmp_path / "pipe.npz")
    before = contents(tmp_path)
    for name, format, message in [
        ("x", "paddle", "needs its name"),
        ("x", "npz", "a file never replaces"),
        ("project", "orbax", "never replaced"),
        ("pipe.npz", "npz", "a pipe or a device"),
    ]:
        with pytest.raises(TargetExistsError, match=message):
            nj.save_params(tmp_path / name, NEW, overwrite=True, format=format)
    with pytest.raises(FormatError):
        nj.save_params(tmp_path / "a" / "b" / "x.nerv", {"w": np.ones(2, np.int8)})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["x.npz", "x"])
@pytest.mark.parametrize("file_mode", [0o600, 0o664, 0o400], ids=oct)
def test_a_replacement_keeps_the_modes_and_is_private_until_then(tmp_path, name, file_mode):
    def modes():
        return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}

    nj.save_params(tmp_path / name, OLD)
    for path in tmp_path.rglob("*"):
        path.chmod(file_mode | 0o100 if path.is_dir() else file_mode)
    before = modes()
    nj.save_params(tmp_path / name, NEW, overwrite=True)
    assert (modes(), names_in(tmp_path)) == (before, [name])
    with atomic.atomic_target(tmp_path / "y", overwrite=False) as draft:
        draft.touch()
        assert stat.S_IMODE(draft.parent.stat().st_mode) == 0o700


def test_between_the_two_renames_a_reader_gets_the_old_one_and_moves_nothing(tmp_path, monkeypatch):
    path, seen, rename = tmp_path.resolve() / "x", [], Path.rename

    def rename_and_read(self, other):
        rename(self, other)
        if self == path:
            seen.extend([nj.load_params(path), path.exists()])

    nj.save_params(path, OLD)
    monkeypatch.setattr(replacing, "_exchange", lambda *_: False)
    monkeypatch.setattr(Path, "rename", rename_and_read)
    nj.save_params(path, NEW, overwrite=True)
    assert (seen, nj.load_params(path)) == ([OLD, False], NEW)


def test_a_reader_that_a_writer_overtakes_reads_the_new_one(tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        nj.save_params(tmp_path / "x", NEW, overwrite=True)
        return flat.restore(*arguments)

    nj.save_params(tmp_path / "x", OLD)
    monkeypatch.setattr(flat, "restore", overtaken)
    assert nj.load_params(tmp_path / "x") == NEW


def test_our_checkpoint_is_opened_once(tmp_path, monkeypatch):
    network, opened, read_index = nj.sequential(new=nj.layers.Identity(1)), [], own.read_index
    nj.save_model(tmp_path / "x", nj.Model(network, {}))
    monkeypatch.setattr(own, "read_index", lambda path: opened.append(path) or read_index(path))
    nj.load_model(tmp_path / "x")
    nj.convert(tmp_path / "x", tmp_path / "y")
    assert opened == [tmp_path / "x"] * 2


def test_a_file_system_that_cannot_flush_is_written_but_a_failed_flush_is_an_error(
    tmp_path, monkeypatch
):
    def fsync(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    code = errno.EINVAL
    nj.save_params(tmp_path / "x.npz", OLD)
    code = errno.EIO
    with pytest.raises(NervError, match="Input/output error"):
        nj.save_params(tmp_path / "x.npz", NEW, overwrite=True)
    assert nj.load_params(tmp_path / "x.npz") == OLD


@pytest.mark.parametrize("name", ["😀" * 62, "n" * 251 + ".npz"], ids=["folder", "file"])
def test_the_longest_names_can_be_replaced(tmp_path, either_way, name):
    for repo in (OLD, NEW):
        nj.save_params(tmp_path / name, repo, overwrite=True)
    assert (nj.load_params(tmp_path / name), names_in(tmp_path)) == (NEW, [name])


@pytest.mark.parametrize("target", ["folder/", "new/folder/", "scp:list", "ark,scp:a.ark,a.scp"])
def test_features_appear_all_together_or_not_at_all(tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    Path("list").write_text("a folder/a.fea\nb folder/b.fea\n")
    nj.write_features("folder/", {"a": np.zeros((1, 1))})
    before = contents(tmp_path)
    with pytest.raises(NervError, match="Give numbers"):
        nj.write_features(target, {"a": np.ones((1, 1)), "b": "text"}, overwrite=True)
    assert contents(tmp_path) == before
