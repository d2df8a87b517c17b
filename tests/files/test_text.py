import codecs
import gzip

import pytest

from nerv_jax.errors import FileError, FormatError, MissingFileError
from nerv_jax.files.text import open_bytes, read_lines

TEXT = "größe\u2028eins\n\nzwei 二"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_saved_forms_read_alike(tmp_path, encoding, end, pack):
    (tmp_path / "a").write_bytes(pack(TEXT.replace("\n", end).encode(encoding)))
    assert list(read_lines(tmp_path / "a")) == TEXT.split("\n")
    with open_bytes(tmp_path / "a") as file:
        assert file.read() == TEXT.replace("\n", end).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ok\ncafé\n".encode("cp1252"), "line 2, column 4: byte 0xe9 is not UTF-8"),
        ("text".encode("utf-16-le"), "line 1: a NUL byte"),
        (codecs.BOM_UTF16_BE + b"\x00", "damaged"),
        (gzip.compress(b"text" * 100)[:-9], "cut short"),
    ],
)
def test_other_encodings_and_damage_are_named(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(FormatError, match=message):
        list(read_lines(tmp_path / "a"))


def test_wrong_paths_are_named(tmp_path):
    (tmp_path / "train.txt").touch()
    with pytest.raises(MissingFileError, match=r"Did you mean 'train\.txt'"):
        list(read_lines(tmp_path / "trian.txt"))
    with pytest.raises(FileError, match="cannot read"):
        list(read_lines(tmp_path))
