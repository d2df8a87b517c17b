import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.errors import DataError, FormatError, NervWarning, TargetExistsError, UsageError
from nerv_jax.toolkits.speech.features.writing import write_features
from tests.support import assert_close
from tests.toolkits.speech.support import utterances

FRAMES = np.arange(12, dtype=np.float32).reshape(6, 2)
MLF = '#!MLF!#\n"*/u1.lab"\n0 240000 b -1.5\n240000 400000 a\n.\n"*/v?.lab"\n0 200000 a\n.\n'
SAVED_AS = pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.replace("\n", " \r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: gzip.compress(text.replace(" ", "\t ").rstrip().encode()),
    ],
)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def file(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(path, **options):
    return dict(nj.read_features(path, **options))


def htk(order=">"):
    return struct.pack(f"{order}iihH", 6, 100000, 8, 9) + FRAMES.astype(f"{order}f4").tobytes()


@pytest.mark.parametrize(
    ("target", "source"),
    [
        ("a.ark", "a.ark"),
        ("ark,t:a.txt", "a.txt"),
        ("ark,scp:a.ark,a.list", "a.list"),
        ("ark,t,scp:a.ark,a.scp", "scp,p:a.scp"),
        ("a.npz", "a.npz"),
    ],
)
@given(lengths=st.lists(st.integers(1, 4), min_size=1, max_size=3), width=st.integers(1, 3))
def test_features_come_back_exactly(target, source, lengths, width):
    features = utterances(width, lengths)
    write_features(target, features, overwrite=True)
    assert_close(read(source), features, 0)


def test_archive_bytes_are_kaldis():
    write_features("ark:a.ark", {"m": [[1.0, 2.0]], "ali": [7]})
    matrix = b"m \0BFM \4\1\0\0\0\4\2\0\0\0" + struct.pack("<2f", 1, 2)
    assert Path("a.ark").read_bytes() == matrix + b"ali \0B\4\1\0\0\0\4\7\0\0\0"
    write_features("ark,t:a.ark", {"m": [[1.0, 2.5]], "ali": [7, 8]})
    assert Path("a.ark").read_text() == "m  [\n  1 2.5 ]\nali 7 8 \n"


@SAVED_AS
def test_text_files_however_they_are_saved(encode):
    got = read(file("a", encode("é [\n 1 2e0\n -3 .5 ]\nv [ 1 2 ]\n")))
    assert_close(got, {"é": np.array([[1, 2], [-3, 0.5]]), "v": np.array([1, 2])}, 0)
    file("x.fea", htk())
    assert_close(read(file("list", encode("a=x.fea[1,2]\n\n"))), {"a": FRAMES[1:3]}, 0)
    labels = dict(nj.read_labels(file("mlf", encode(MLF)), ["a", "b"]))
    assert labels["u1"].tolist() == [1, 1, 0, 0]
    assert dict(nj.read_labels(file("ali", encode("u 3 0\nv 1\n"))))["u"].tolist() == [3, 0]


def test_compressed_matrices():
    def compressed(kind, columns, data):
        return b"k \0B" + kind + struct.pack("<ffii", 1, 65535, 3, columns) + data

    percentiles = struct.pack("<4H", 0, 64, 320, 509)
    for content, expected in [
        (compressed(b"CM2 ", 1, struct.pack("<3H", 0, 5, 65535)), [1, 6, 65536]),
        (compressed(b"CM3 ", 1, bytes([0, 1, 255])), [1, 258, 65536]),
        (compressed(b"CM ", 1, percentiles + bytes([32, 65, 193])), [33, 67, 324]),
    ]:
        assert_close(read(file("a.ark", content))["k"], np.array(expected)[:, None])


def test_htk_files():
    assert_close(read(file("little.mfc", htk("<"))), {"little": FRAMES}, 0)
    write_features("out.fea", {"x": FRAMES})
    assert Path("out.fea").read_bytes() == htk()
    header = struct.pack(">iihH", 2 + 4, 100000, 2, 6 | 0x400 | 0x1000)
    packed = header + struct.pack(">ff2h", 4, 2, 6, -10) + b"ck"
    assert_close(read(file("c", packed))["c"], np.array([[2], [-2]]), 0)


def test_script_ranges(tmp_path, monkeypatch):
    file("my x.fea", htk())
    got = read(file("a.scp", "a=my x.fea[004,7]{0.5}\nmy x.fea\n"))
    assert_close(got, {"a": FRAMES[[4, 5, 5, 5]], "my x.fea": FRAMES}, 0)
    write_features("a=1.ark", {"k": FRAMES})
    file("b.scp", "a a=1.ark:2[1:2]\nb a=1.ark:2[:,1:1]\nc a=1.ark:2[4:8]\n")
    monkeypatch.chdir(tmp_path.parent)
    with pytest.warns(NervWarning, match="cut to fit"):
        got = read(tmp_path / "b.scp", base=tmp_path)
    assert_close(got, {"a": FRAMES[1:3], "b": FRAMES[:, 1:], "c": FRAMES[4:]}, 0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("k touch ran |", "shell command"),
        ("k touch ran |[0:1]", "shell command"),
        ("k=touch ran |", "shell command"),
        ("k a.ark:2[4:9]", "has 6 rows, so 4:9"),
        ("k a.ark:2[0:1,0:2]", "has 2 columns"),
        ("k a.ark:2[0-1]", "expected a range"),
        ("k a.ark:9999", "end of the file"),
        ("k b.ark:2", "no such file.*working directory"),
        ("k=x.fea[3,2]", r"\[3,2\] is no range"),
        ("k=x.fea[6,7]", "frames 0 to 5"),
        ("k=x.fea{heavy}", "expected a weight"),
    ],
)
def test_bad_script_line_is_refused(line, message):
    file("x.fea", htk())
    write_features("a.ark", {"k": FRAMES})
    with pytest.raises(nj.NervError, match=f"a.scp, line 2: .*{message}"):
        read(file("a.scp", f"x.fea\n{line}\n"))
    assert not Path("ran").exists()


def test_commands_in_specifiers_are_refused():
    with pytest.raises(FormatError, match="shell command"):
        read("ark:touch ran |")
    with pytest.raises(FormatError, match="shell command"):
        write_features("ark:| touch ran", {"k": FRAMES})


@pytest.mark.parametrize("target", ["a.ark", "ark,t:a.ark", "a.fea", "a.npy"])
def test_a_cut_anywhere_is_refused(target):
    write_features(target, {"key": FRAMES})
    name = target.rpartition(":")[2]
    data = Path(name).read_bytes().rstrip()
    for size in range(1, len(data)):
        with pytest.raises(nj.NervError, match=name):
            read(file(name, data[:size]))


def test_targets_that_do_not_fit():
    two = utterances(2, (1, 2))
    with pytest.raises(UsageError, match="holds one utterance"):
        write_features("a.npy", two)
    with pytest.raises(FormatError, match="one word"):
        write_features("a.ark", {"two words": FRAMES})
    assert not list(Path().iterdir())
    write_features("folder/", {"../a": FRAMES})
    assert Path("folder/a.fea").read_bytes() == htk()
    with pytest.raises(TargetExistsError):
        write_features("folder/a.fea", {"a": FRAMES})


def test_mlf_is_looked_up_by_feature_name():
    frames = {"data/u1.fea": 3, "v2": 2}
    got = dict(nj.read_labels(file("a.mlf", MLF), file("map", "a\nb\n"), frames=frames))
    assert {key: x.tolist() for key, x in got.items()} == {"data/u1.fea": [1, 1, 0], "v2": [0, 0]}


@pytest.mark.parametrize(
    ("text", "frames", "message"),
    [
        (MLF, {"u2": 4}, "no record for 'u2'"),
        (MLF, {"u1": 5}, "frame 4 has no label"),
        (
            MLF.replace("240000 400000", "100000 400000"),
            None,
            "line 4: .*frame 1 is labelled twice",
        ),
        (MLF.replace("240000 400000", "300000 400000"), None, "line 4: .*frame 2 has no label"),
        (MLF.replace(" b ", " bb "), None, "line 3: 'bb' is not in the label map"),
        (MLF.replace("0 200000 a", "a"), None, "line 7: expected 'start end label'"),
        (MLF[:-2], None, "ends inside the record of line 6"),
    ],
)
def test_bad_mlf_is_refused(text, frames, message):
    with pytest.raises((DataError, FormatError), match=message):
        dict(nj.read_labels(file("a.mlf", text), ["a", "b"], frames=frames))


def test_an_mlf_is_cut_by_ten_frames_at_most():
    mlf = file("a.mlf", '#!MLF!#\n"*/u.lab"\n0 200000 a\n200000 1300000 b\n.\n')
    assert dict(nj.read_labels(mlf, ["a", "b"], frames={"u": 3}))["u"].tolist() == [0, 0, 1]
    with pytest.raises(DataError, match="13 frames of 10 ms, but 2 frames"):
        dict(nj.read_labels(mlf, ["a", "b"], frames={"u": 2}))


@pytest.mark.parametrize(
    "text",
    ["a b", '"a"\n"b"\n', "b 1\na 0\n", "1 b\n0 a\n", "name;id\n;\nb;1\na;0\n", "b, 1\na, 0\n"],
)
def test_a_label_map_may_be_a_table(text):
    assert dict(nj.read_labels(file("a.mlf", MLF), file("map", text)))["u1"].tolist() == [
        1,
        1,
        0,
        0,
    ]
