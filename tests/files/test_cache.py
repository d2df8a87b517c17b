"""The store of machine code: private, limited in size, and never a cause of errors."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nerv_jax.files import cache

KEY, OTHER = cache.key_of("one"), cache.key_of("other")


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path))
    return tmp_path / "nerv-jax"


def test_only_the_owner_can_read_what_is_kept(place):
    place.mkdir(0o755)  # as an earlier release made it
    cache.write(KEY, b"code")
    assert (cache.read(KEY), cache.read(OTHER)) == (b"code", None)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (place, *place.iterdir())] == [0o700, 0o600]


def test_the_folder_is_the_users_own_unless_another_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.chdir(tmp_path)
    for word in ("0", "off", " False "):
        monkeypatch.setenv(cache.VARIABLE, word)
        cache.write(KEY, b"code")
        assert cache.read(KEY) is None and not any(tmp_path.iterdir())
    for word in ("", "1", "on"):
        monkeypatch.setenv(cache.VARIABLE, word)
        assert cache.folder().parent in (tmp_path / ".cache", tmp_path / "Library/Caches")
    monkeypatch.setenv(cache.VARIABLE, "~/fast")
    assert cache.folder() == tmp_path / "fast/nerv-jax"


def test_a_key_depends_on_the_version_and_on_where_its_parts_end(monkeypatch):
    assert cache.key_of("ab", "c") != cache.key_of("a", "bc")
    monkeypatch.setattr(cache, "__version__", "99")
    assert cache.key_of("one") != KEY


@given(where=st.integers(0, 71), is_cut=st.booleans())
def test_a_damaged_entry_is_a_miss_and_is_replaced(place, where, is_cut):
    cache.write(KEY, b"code" * 10)
    whole = (place / KEY).read_bytes()
    rest = b"" if is_cut else bytes([whole[where] ^ 1]) + whole[where + 1 :]
    (place / KEY).write_bytes(whole[:where] + rest)
    assert cache.read(KEY) is None
    cache.write(KEY, b"code" * 10)
    assert cache.read(KEY) == b"code" * 10


def test_an_entry_under_another_name_is_a_miss(place):
    cache.write(KEY, b"code")
    (place / KEY).rename(place / OTHER)
    assert cache.read(OTHER) is None


def test_what_others_could_have_written_is_ignored(place, monkeypatch):
    cache.write(KEY, b"code")
    for path, mode in ((place, 0o700), (place / KEY, 0o600)):
        path.chmod(mode | stat.S_IWGRP)
        assert cache.read(KEY) is None
        path.chmod(mode)
    assert cache.read(KEY) == b"code"
    monkeypatch.setattr(os, "geteuid", lambda: place.stat().st_uid + 1)
    cache.write(OTHER, b"code")
    assert cache.read(KEY) is None and not (place / OTHER).exists()


@pytest.mark.parametrize("fault", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_more_still_gives_what_it_has(place, fault, monkeypatch):
    def refuse(*_):
        raise OSError(fault, os.strerror(fault))

    cache.write(KEY, b"code")
    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    cache.write(OTHER, b"code")
    assert cache.read(KEY) == b"code" and list(place.iterdir()) == [place / KEY]


def test_a_file_or_a_folder_in_the_way_is_left_alone(place):
    place.write_text("mine")
    cache.write(KEY, b"code")
    assert cache.read(KEY) is None and place.read_text() == "mine"
    place.unlink()
    (place / KEY).mkdir(0o700, parents=True)
    cache.write(KEY, b"code")
    assert cache.read(KEY) is None and list(place.iterdir()) == [place / KEY]


def test_the_limit_drops_what_has_been_unused_for_longest(place, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1 << 18)
    cache.write(KEY, b"code")
    (place / "notes.txt").write_bytes(bytes(100))
    keys = [cache.key_of(number) for number in range(80)]
    for number, key in enumerate(keys):
        cache.write(key, bytes(8000))
        os.utime(place / key, (number, number))
        assert sum(path.stat().st_size for path in place.iterdir()) <= cache.MOST_BYTES
        assert cache.read(keys[0])
    assert cache.read(keys[-20]) and not cache.read(keys[1]) and (place / "notes.txt").exists()
    cache.write(OTHER, bytes(1 << 17))  # it would push out too much
    assert not (place / OTHER).exists()


def test_readers_among_writers_see_whole_entries(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1 << 17)

    def use(number):
        key, content = cache.key_of(number % 20), bytes([number % 20]) * 8000
        cache.write(key, content)
        return {content: "whole", None: "dropped"}[cache.read(key)]

    with ThreadPoolExecutor(8) as pool:
        assert "whole" in list(pool.map(use, range(400)))
