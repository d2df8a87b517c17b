"""Interrupted writes, in real processes."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax import errors
from nerv_jax.files import atomic, replacing
from tests.formats.checkpoint_support import SUFFIXES

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")

OLD = nj.ParamRepo({"w": np.zeros(2, np.float32)})
NEW = nj.ParamRepo({name: np.ones((100, 100), np.float32) for name in "abc"})
PRELUDE = """
import os, resource, signal, sys
from pathlib import Path
import numpy as np
import nerv_jax as nj
from nerv_jax.files import atomic, replacing
new = {name: np.ones((100, 100), np.float32) for name in "abc"}
"""


def python(script, *arguments):
    command = [sys.executable, "-c", PRELUDE + script, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_writer_that_is_stopped_anywhere_and_killed_leaves_a_whole_file(tmp_path, suffix):
    path = tmp_path / f"x{suffix}"
    nj.save_params(path, OLD)
    script = "while True: nj.save_params(sys.argv[1], new, overwrite=True); print(flush=True)"
    with python(script, path) as writer:
        try:
            writer.stdout.readline()
            # A stopped process leaves on disk just what it would if it were killed there.
            for pause in np.random.default_rng(0).random(15):
                writer.send_signal(signal.SIGCONT)
                time.sleep(pause / 50)
                writer.send_signal(signal.SIGSTOP)
                os.waitpid(writer.pid, os.WUNTRACED)
                assert nj.load_params(path) == NEW
        finally:
            writer.kill()
    assert nj.load_params(path) == NEW
    nj.save_params(path, OLD, overwrite=True)
    assert (nj.load_params(path), list(tmp_path.iterdir())) == (OLD, [path])


@pytest.mark.parametrize(
    ("event", "count", "can_exchange", "expected"),
    [
        ("os.rename", 1, False, "old"),
        ("os.rename", 2, False, "old"),
        ("shutil.rmtree", 1, False, "new"),
        ("shutil.rmtree", 1, True, "new"),
    ],
)
def test_a_kill_at_each_step_of_replacing_a_folder(tmp_path, event, count, can_exchange, expected):
    (tmp_path / "x").mkdir()
    (tmp_path / "x" / "content").write_text("old")
    script = f"""
seen = []
def kill(event, _):
    seen.append(event)
    if event == {event!r} and seen.count(event) == {count}:
        os.kill(os.getpid(), signal.SIGKILL)
if not {can_exchange}:
    replacing._exchange = lambda *_: False
own = [Path("content")]
with atomic.atomic_target(sys.argv[1], overwrite=True, own_files=lambda _: own) as draft:
    draft.mkdir()
    (draft / "content").write_text("new")
    sys.addaudithook(kill)
"""
    with python(script, tmp_path / "x") as writer:
        assert writer.wait() == -signal.SIGKILL
    assert (replacing.standing(tmp_path / "x") / "content").read_text() == expected
    atomic.tidy(tmp_path / "x")
    assert (tmp_path / "x" / "content").read_text() == expected


@pytest.mark.slow
def test_a_write_that_runs_out_of_room_leaves_the_old_file_and_no_draft(tmp_path):
    paths = [tmp_path / f"x{suffix}" for suffix in SUFFIXES]
    for path in paths:
        nj.save_params(path, OLD)
    script = """
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
for path in sys.argv[1:]:
    try:
        nj.save_params(path, new, overwrite=True)
    except nj.errors.FileError as error:
        print(error)
"""
    with python(script, *paths) as writer:
        messages = writer.stdout.read().splitlines()
    assert sorted(tmp_path.iterdir()) == sorted(paths)
    for path, message in zip(paths, messages, strict=True):
        assert message.startswith(f"{path}: cannot write it")
        assert nj.load_params(path) == OLD


def test_a_target_that_appears_during_the_write_is_not_replaced(tmp_path):
    with pytest.raises(errors.TargetExistsError):  # noqa: SIM117
        with atomic.atomic_target(tmp_path / "x", overwrite=False) as draft:
            draft.write_text("mine")
            (tmp_path / "x").write_text("theirs")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_the_draft_of_a_living_writer_is_left_alone(tmp_path):
    with atomic.atomic_target(tmp_path / "x", overwrite=True) as draft:
        draft.write_text("slow")
        atomic.write_bytes(tmp_path / "x", b"quick", overwrite=True)
    assert (tmp_path / "x").read_text() == "slow"


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "real").write_text("old")
    (tmp_path / "link").symlink_to("real")
    atomic.write_bytes(tmp_path / "link", b"new", overwrite=True)
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "real").read_text()) == (True, "new")
