import fnmatch
import gzip
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.errors import DataError, FileError, FormatError, NervWarning, UsageError
from nerv_jax.toolkits.speech.features.patterns import Patterns
from tests.support import assert_close

FRAMES = np.arange(12, dtype=np.float32).reshape(6, 2)
BOTH = {"a": FRAMES, "b": -FRAMES}
RELU = "<Nnet>\n<AffineTransform> 2 2\n [\n 1 0\n 0 -1 ]\n [ 0 0 ]\n<ReLU> 2 2\n</Nnet>\n"


@pytest.fixture(autouse=True)
def _archive_in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nj.write_features("ark,scp:f.ark,f.scp", BOTH)


def file(name, text):
    Path(name).write_text(text)
    return name


def read(path, **options):
    return dict(nj.read_features(path, **options))


def test_offsets_and_ranges_outside_a_list():
    second = int(Path("f.scp").read_text().rpartition(":")[2])
    assert_close(read(f"f.ark:{second}"), {"f": -FRAMES}, 0)
    assert_close(read("f.ark:2[1:2,1:1]"), {"f": FRAMES[1:3, 1:]}, 0)
    assert_close(read("f.ark:2[,0:0]"), {"f": FRAMES[:, :1]}, 0)
    assert_close(read(f"ark:f.ark:{second - 2}"), {"b": -FRAMES}, 0)
    assert list(read("scp:f.scp:10")) == ["b"]
    assert list(read(file("x:2", "k [ 1 ]\n"))) == ["k"]
    with pytest.raises(UsageError, match="range is for one Kaldi matrix"):
        read("ark:f.ark[0:1]")


def test_a_model_and_its_counts_may_lie_at_offsets():
    file("all", f"m {RELU}c [ 1 3 ]\n")
    counts = f"all:{len(RELU) + 4}"
    ((_, got),) = nj.forward("all:2", {"k": [[2.0, 3.0]]}, class_frame_counts=counts)
    assert_close(got, np.array([[2, 0]]) - np.log([0.25, 0.75]))


@pytest.mark.parametrize("name", ["s.ark", "ark:s.ark", "s.mat", "s.ark[0:1]"])
def test_a_matrix_without_a_key(name):
    for own in ("s.ark", "s.mat"):
        file(own, " [\n  1.5 2 \n  3 4 ]\n")
    assert_close(read(name), {"s": np.array([[1.5, 2], [3, 4]])}, 0)


def test_two_matrices_need_keys():
    with pytest.raises(FormatError, match="Put a key before each"):
        read(file("s.ark", "[ 1 2 ]\n[ 3 4 ]\n"))


def test_the_permissive_flag():
    file("p.scp", "gone gone.ark:4\nwrong f.ark:5\n" + Path("f.scp").read_text())
    with pytest.warns(NervWarning, match="line [12]: .*skipped"):
        assert_close(read("scp,p:p.scp"), BOTH, 0)
    with pytest.raises(FileNotFoundError):
        read("scp,p,np:p.scp")
    Path("cut.ark").write_bytes(Path("f.ark").read_bytes()[:-3])
    with pytest.warns(NervWarning, match="rest of it is skipped"):
        assert list(read("ark,p:cut.ark")) == ["a"]
    with pytest.raises(FormatError, match="shell command"):
        read("scp,p:" + file("c.scp", "k touch ran |\n"))
    nj.write_features("scp,p:" + file("out.scp", "b b.mat\n"), BOTH)
    assert_close(read("out.scp"), {"b": -FRAMES}, 0)


def test_alignments_hold_any_int32_and_no_more():
    ends = [-(2**31), 2**31 - 1]
    for target in ("ark:ali", "ark,t:ali"):
        nj.write_features(target, {"u": ends})
        assert dict(nj.read_labels("ali"))["u"].tolist() == ends
        with pytest.raises(DataError, match="does not fit int32"):
            nj.write_features(target, {"u": [2**31]})
    with pytest.raises(FormatError, match="fit int32"):
        dict(nj.read_labels(file("ali", f"u {2**31}\n")))
    np.savez("ali.npz", u=[2**32 + 1])
    with pytest.raises(DataError, match="does not fit int32"):
        dict(nj.read_labels("ali.npz"))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("scp:f.scp", r"f.scp, line 1: f.ark:2 is a part"),
        ("ark:f.ark:2", "is a part"),
        ("f.ark:2", "is a part"),
        ("scp:range.scp", "is a part"),
        ("scp:same.scp", "'b' would replace 'a'"),
    ],
)
def test_a_target_that_would_not_read_back_is_refused(target, message):
    file("range.scp", "a a.mat[0:1]\n")
    file("same.scp", "a x.mat\nb ./x.mat\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(nj.NervError, match=message):
        nj.write_features(target, BOTH)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_commands_run_when_they_are_allowed():
    nj.write_features("ark:| gzip -c > out.gz", BOTH, allow_commands=True)
    assert gzip.decompress(Path("out.gz").read_bytes()) == Path("f.ark").read_bytes()
    assert_close(read("ark,s,cs:gunzip -c out.gz | ", allow_commands=True), BOTH, 0)
    assert list(read("scp:yes a f.ark:2 | head -n 1 |", allow_commands=True)) == ["a"]
    file("c.scp", "k tail --bytes=+3 f.ark |[1:2]\n")
    assert_close(read("c.scp", allow_commands=True), {"k": FRAMES[1:3]}, 0)
    labels = nj.read_labels("ark:echo u 1 2 |", allow_commands=True)
    assert dict(labels)["u"].tolist() == [1, 2]


def test_a_plain_name_is_never_a_command():
    with pytest.raises(FormatError, match="never run"):
        read("touch ran |", allow_commands=True)
    with pytest.raises(FormatError, match="never run"):
        nj.write_features("| touch ran", BOTH, allow_commands=True)
    with pytest.raises(FormatError, match="shell command"):
        nj.write_features("ark,scp:x.ark,| touch ran", BOTH)
    assert list(read(file("touch ran |", "k [ 1 ]\n"), allow_commands=True)) == ["k"]
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "command", ["cat f.ark; exit 3", "head -c 9 f.ark; exit 3", "(exit 3) | cat"]
)
def test_a_command_that_fails_is_reported(command):
    with pytest.raises(FileError, match="status 3"):
        read(f"ark:{command} |", allow_commands=True)


def test_a_command_that_takes_too_little_is_reported():
    large = {"k": np.zeros((1000, 100))}
    with pytest.raises(FileError, match="status 3"):
        nj.write_features("ark:| exit 3", large, allow_commands=True)
    with pytest.raises(FileError, match="before it had read all"):
        nj.write_features("ark:| true", large, allow_commands=True)
    with pytest.raises(UsageError, match="wrong end"):
        nj.write_features("ark:cat |", large, allow_commands=True)


def test_the_command_line_runs_what_was_typed_and_not_what_a_file_says(cli):
    file("m.nnet", RELU)
    assert cli("forward", "m.nnet", "ark:cat f.ark |", "ark:| gzip -c > out.gz").status == 0
    expected = {"a": FRAMES * [1, 0], "b": FRAMES * [0, 1]}
    assert_close(read("ark:out.gz"), expected, 0)
    failed = cli("forward", "m.nnet", "ark:exit 3 |", "ark:| gzip -c > out.gz")
    assert failed.status == 2 and "status 3" in failed.err
    assert_close(read("ark:out.gz"), expected, 0)
    file("c.scp", "k touch ran; tail -c +3 f.ark |\n")
    refused = cli("forward", "m.nnet", "scp:cat c.scp |", "ark:o.ark")
    assert "--allow-commands" in refused.err and not Path("ran").exists()
    assert cli("forward", "m.nnet", "scp:c.scp", "ark:o.ark", "--allow-commands").status == 0


@given(st.lists(st.text("ab/*?[", max_size=4), max_size=8), st.text("ab/[", max_size=4))
def test_the_index_of_patterns_finds_what_a_search_does(patterns, name):
    def matches(pattern):
        names = (name, f"/{name}") if set("*?") & set(pattern) else (name,)
        return any(fnmatch.fnmatchcase(own, pattern.replace("[", "[[]")) for own in names)

    expected = next((k for k, pattern in enumerate(patterns) if matches(pattern)), None)
    assert Patterns(patterns).first(name) == expected


def test_a_look_up_tries_few_patterns(monkeypatch):
    tried, real = [], fnmatch.fnmatchcase
    monkeypatch.setattr(fnmatch, "fnmatchcase", lambda *pair: tried.append(pair) or real(*pair))
    patterns = Patterns([f"*/u{k}_*.lab" for k in range(500)])
    assert patterns.first("data/u321_x.lab") == 321
    assert len(tried) == 1


def test_absurd_sizes_are_refused():
    mlf = file("a.mlf", '#!MLF!#\n"*/u.lab"\n0 999999999999999 a\n.\n')
    with pytest.raises(FormatError, match=r"line 2: .*limit is 20,000,000"):
        dict(nj.read_labels(mlf, ["a"]))
    nj.write_features("x.fea", {"x": FRAMES})
    with pytest.raises(FormatError, match="is no range"):
        read(file("a.scp", "k=x.fea[0,99999999]\n"))


def test_a_label_map_may_be_a_symbol_table():
    mlf = file("a.mlf", '#!MLF!#\n"*/u.lab"\n0 100000 a\n100000 200000 b\n.\n')
    assert dict(nj.read_labels(mlf, file("map", "a 1\nb 0\n")))["u"].tolist() == [1, 0]
    with pytest.raises(FormatError, match="not the classes 0 to 1"):
        dict(nj.read_labels(mlf, file("map", "a 50\nb 30\n")))


def test_fine_tuning_takes_typed_pipes(cli):
    file("m.nnet", RELU.replace("<ReLU>", "<Softmax>"))
    data = [
        "--train",
        "ark:cat f.ark |",
        "--labels",
        "ark:for k in a b; do echo $k 0 1 0 1 0 1; done |",
    ]
    done = cli("train", "--model", "m.nnet", *data, "--epochs", 1, "--out", "tuned.nnet")
    assert done.status == 0, done.err
    assert nj.load_params("tuned.nnet") != nj.load_params("m.nnet")


@pytest.mark.parametrize("key", ["v=abc", "a\xa0b", "v=", "x{2}"])
def test_a_script_line_is_cut_at_its_first_space(key):
    Path("out.scp").write_text(f"{key} a.mat\n", encoding="utf-8")
    nj.write_features("scp:out.scp", {key: FRAMES})
    file("abc a.mat", "what HTK's reading would open")
    for location in ("a.mat", "cat a.mat |", "a.mat[0:5]"):
        Path("in.scp").write_text(f"{key} {location}\n", encoding="utf-8")
        assert_close(read("scp:in.scp", allow_commands=True), {key: FRAMES}, 0)


def test_htks_lines_may_hold_spaces():
    nj.write_features("my x.fea", {"k": FRAMES})
    nj.write_features("x.fea", {"k": -FRAMES})
    assert_close(read(file("a.scp", "a=my x.fea\nb = x.fea\n")), BOTH, 0)


@pytest.mark.parametrize(
    ("flags", "start"), [("ark,t,b", b"a \0B"), ("b,ark,t", b"a  ["), ("t, ark", b"a  [")]
)
def test_the_last_of_two_opposite_flags_counts(flags, start):
    nj.write_features(f"{flags},scp: o.ark, o.scp", BOTH)
    assert Path("o.ark").read_bytes().startswith(start)
    assert_close(read("scp:o.scp"), BOTH, 0)


def test_lists_and_specifiers_that_kaldi_refuses():
    with pytest.raises(UsageError, match="is for writing"):
        read("ark,scp:f.scp")
    for text, fault in (("a x\na y\n", "is listed twice"), ("b x\na\n", "has no file")):
        with pytest.raises(DataError, match=f"line 2: 'a' {fault}"):
            nj.write_features(f"scp,p:{file('o.scp', text)}", BOTH)


def test_a_second_network_in_a_file_is_refused():
    with pytest.raises(FormatError, match="nothing after </Nnet>"):
        nj.load_model(file("two.nnet", f"{RELU}and\n{RELU}"))
    with pytest.warns(NervWarning, match="is ignored"):
        model = nj.load_model(file("noted.nnet", f"{RELU}done\n"))
    assert model(np.ones((1, 2))).tolist() == [[1, 0]]
