import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax import errors
from nerv_jax.toolkits.nerv.chunk_files import lua, matrix
from tests import conformance
from tests.formats.checkpoint_support import bits, chunk, ramp

PLAIN = '{id="w",type="nerv.MatrixParam"}'


def load(folder, data, ids=None):
    (folder / "x.nerv").write_bytes(data)
    return nj.load_params(folder / "x.nerv", ids)


def test_we_write_what_nerv_reads(tmp_path):
    noted = {"b": {"type": "nerv.BiasParam", "info": {"path": "a\\b", "end": [1e-6]}}}
    nj.save_params(tmp_path / "x.nerv", nj.ParamRepo({"b": np.float32([[0.5, 1e-10]])}, noted))
    line = r'{id="b",type="nerv.BiasParam",info={path="a\\b",["end"]={1e-06}}}'
    assert (tmp_path / "x.nerv").read_bytes() == chunk(line, "1 2\n0.5 1.00000001e-10 \n")


@pytest.mark.parametrize("shape", [(50, 40), (2000,), (1000, 2)])
def test_every_float32_survives_whatever_the_block_size(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(matrix, "_BLOCK_BYTES", 37)
    monkeypatch.setattr(matrix, "_BLOCK_VALUES", 7)
    values = np.random.default_rng(0).integers(0, 2**32, 2000, np.uint32).view(np.float32)
    values[np.isnan(values)] = np.nan
    values[:5] = -0.0, np.inf, -np.inf, -np.nan, 1e-45
    nj.save_params(tmp_path / "x.nerv", {"w": values.reshape(shape)})
    assert bits(nj.load_params(tmp_path / "x.nerv")) == bits({"w": values.reshape(shape)})


def test_any_c_float_and_any_white_space_is_read(tmp_path):
    text = " 2\t4\r\n1e-3 +2 .5\n\n0x1p-2 -INF nan(0x1) 1e99 7. left_over"
    expected = np.float32([[1e-3, 2, 0.5, 0.25], [-np.inf, np.nan, np.inf, 7]])
    np.testing.assert_array_equal(load(tmp_path, chunk(PLAIN, text))["w"], expected)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (rb"{ 1; - 2.5e1, 0x1F, }", [1, -25.0, 31]),
        (rb"{a=nil, ['b c']={}, [7]=true, 'x'}", {"b c": {}, 7: True, 1: "x"}),
        (rb"{[2]='b', [1]='a'}", ["a", "b"]),
        (rb'"\a\t\\\"\'\65\0659\x41\195\169"', "\a\t\\\"'AA9Aé"),
        (rb"[==[a]]\n]==]", "a]]\\n"),
        (b"{-inf, 1e999, '\xe9'}", [-math.inf, math.inf, "\udce9"]),
    ],
)
def test_lua_literals(text, value):
    assert lua.loads(text) == value


@pytest.mark.parametrize(
    "text",
    [b"f()", b"{a=b}", b"{1+1}", b"{'a'..'b'}", b"{}{}", b"{a==1}", b"{[{}]=1}", b"{1", b"--1"],
)
def test_lua_code_is_refused(text):
    with pytest.raises(ValueError, match=r"no literal|ends inside"):
        lua.loads(text)


SCALARS = st.booleans() | st.integers(-(2**53), 2**53) | st.floats(allow_nan=False) | st.text()
KEYS = st.text() | st.integers(max_value=0, min_value=-9)
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v, min_size=1) | st.dictionaries(KEYS, v), max_leaves=8
)


@given(VALUES)
def test_lua_values_survive_on_one_line(value):
    assert lua.loads(lua.dumps(value)) == value
    assert b"\n" not in lua.dumps(value)


@settings(max_examples=200)
@given(st.text("{}[]=,;'\"\\-+.0129xep anil\n\xff", max_size=12))
def test_the_lua_parser_gives_data_that_it_can_write_or_a_value_error(text):
    try:
        value = lua.loads(text.encode("latin-1"))
    except ValueError:
        return
    written = lua.dumps(value)
    assert lua.dumps(lua.loads(written)) == written


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (chunk(PLAIN) * 2, "byte 55: the id 'w' is used twice"),
        (chunk(PLAIN) + b"\n", "no header"),
        (chunk(PLAIN).replace(b"\n", b"\r\n"), "CRLF"),
        (chunk('{type="nerv.MatrixParam"}'), "id"),
        (chunk('{id="w",type="os.exit()"}'), "no class name"),
        (chunk('{id=f("w")}'), "column 5 is no literal"),
        (chunk(PLAIN, "2 2\n1.0 2.0 3.0\n"), "'w': it has 3 of its 4"),
        (chunk(PLAIN, "1 2\n1,5 2,5\n"), "'1,5' is no number"),
        (chunk(PLAIN, "1 1\n1_0\n"), "no number"),
        (chunk(PLAIN, "-1 1\n1\n"), "rows and columns"),
        (b"[0000000000020]\n" + PLAIN.encode() + b"\n", "longer than the chunk"),
    ],
)
def test_a_bad_chunk_is_named(tmp_path, data, cause):
    with pytest.raises(errors.FormatError, match=cause):
        load(tmp_path, data)


def test_a_chunk_of_another_class_can_be_passed_over(tmp_path):
    data = chunk('{id="v",type="my.Vocab"}', "the cat\n") + chunk(PLAIN)
    assert list(load(tmp_path, data, "w")) == ["w"]
    with pytest.raises(errors.FormatError, match=r"'v' is a my\.Vocab.*--select"):
        load(tmp_path, data)


def test_metadata_longer_than_nerv_reads_is_refused(tmp_path):
    repo = nj.ParamRepo({"w": ramp(1, 1)}, {"w": {"info": "x" * 1000}})
    with pytest.raises(errors.FormatError, match=r"'w'.*1023 bytes"):
        nj.save_params(tmp_path / "x.nerv", repo)


@pytest.mark.parametrize(
    "case", conformance.cases("speech", where=lambda c: c["format"] == "nerv" and not c["options"])
)
def test_chunk_files_of_the_original(tmp_path, case):
    folder = conformance.folder("speech")
    if case.get("error"):
        with pytest.raises(errors.FormatError):
            nj.load_params(folder / case["model"])
        return
    repo = nj.load_params(folder / case["model"])
    with np.load(folder / case["expected"]) as expected:
        assert bits(repo) == bits({id: value.astype("f4") for id, value in expected.items()})
    nj.save_params(tmp_path / "again.nerv", repo)
    again = nj.load_params(tmp_path / "again.nerv")
    assert (bits(again), dict(again.metadata)) == (bits(repo), dict(repo.metadata))
