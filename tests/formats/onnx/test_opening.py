"""What `load_model` guesses, what the options and commands take, and what is refused."""

import contextlib
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.errors import FormatError, MissingKeyError, UsageError
from nerv_jax.formats.onnx.replay.table import OPERATORS
from nerv_jax.formats.onnx.source import DEFINED
from tests.formats.onnx.graphs import CASES, DETECTOR, FLAGS, LOOP, written
from tests.support import assert_close, normal


@pytest.fixture
def detector(tmp_path):
    return DETECTOR.written(tmp_path / "my detector.onnx")


@pytest.mark.parametrize("name", ["denoiser", "loop", "tokens"])
def test_load_model_finds_the_state_by_name_or_by_shape(name, tmp_path):
    path = CASES[name].written(tmp_path / "m.onnx")
    assert nj.load_model(path).network == nj.onnx_model(path, **CASES[name].options).network


def test_load_model_spells_out_the_call(detector):
    with pytest.raises(FormatError, match=r"value of 'rate', nor the size .* 'audio'") as refusal:
        nj.load_model(detector)
    call, flags = re.search(r"Call (.*) \(for .*?: (.*)\)\. ", str(refusal.value)).groups()
    model = eval(call.replace("...", "40"))
    assert model.network == nj.onnx_model(detector, **DETECTOR.options).network
    assert shlex.split(flags.replace("...", "40")) == FLAGS


@pytest.mark.parametrize(
    ("ends", "words"),
    [
        (
            "(float[1,4] mic, float[1,4] far) => (float[1,4] y, float[1,4] z)",
            "feeds 'far'.*'far': 'z'",
        ),
        ("(float[b,time,4] mic, float[1] far) => (float[b,time,4] y, bool z)", "call of 'mic'"),
        ("(float[1,4] mic, float[past,4] z_in) => (float[1,4] y, float[] z)", "call of 'z_in'"),
        ("(float[steps,1,4] mic, float[1] far) => (float[s,1,4] y, bool z)", "call of 'mic'"),
    ],
)
def test_load_model_does_not_guess_in_doubt(tmp_path, ends, words):
    second = "far" if "far" in ends else "z_in"
    path = written(tmp_path / "m.onnx", f"two {ends} {{ y = Add(mic, {second}) z = Neg(y) }}")
    with pytest.raises(FormatError, match=words):
        nj.load_model(path)


@pytest.mark.parametrize(
    "names", ["s0_in s1_in s1_out s0_out", "h0 c0 cn hn", "hIn cIn new_c new_h", "a b b_out a_next"]
)
def test_states_of_one_shape_pair_by_name(tmp_path, names):
    first, second, of_second, of_first = names.split()
    text = f"""pairs (float[2] x, float[2] {first}, float[2] {second})
        => (float[2] y, float[2] {of_second}, float[2] {of_first}) {{
        y = Neg({second}) {of_second} = Identity({first}) {of_first} = Identity(x) }}"""
    x = normal(0, 4, 2)
    assert_close(nj.load_model(written(tmp_path / "m.onnx", text))(x)[2:], -x[:2])


def test_a_signal_is_no_state_though_its_names_pair(tmp_path):
    text = "gain (float[1, 4] audio_in) => (float[1, 4] audio_out) { audio_out = Neg(audio_in) }"
    x = normal(0, 3, 4)
    assert_close(nj.load_model(written(tmp_path / "m.onnx", text))(x), -x)


def test_declared_shapes_may_be_wrong(tmp_path):
    text = """wrong (float[1, 9] x, float[1, 2] sum) => (float[7] y, float[3, 3] total)
        <float[5] negative> { negative = Neg(x) y = Identity(negative) total = Add(sum, x) }"""
    path = written(tmp_path / "m.onnx", text)
    model, x = nj.onnx_model(path, {"sum": "total"}, shapes={"x": (1, 2)}), normal(0, 3, 2)
    stream = model.stream()
    assert_close(stream(x), -x)
    assert_close(stream.state["state.layers.graph.sum"], x.sum(0)[None, None])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"state": {"stat": "stateN"}}, UsageError, "no input 'stat'. Did you mean 'state'"),
        ({"state": {"stateN": "state"}}, UsageError, "Give the input first"),
        ({"state": {"state": "next"}}, UsageError, "no output 'next'"),
        ({"state": {"state": "speech"}}, UsageError, r"\[2, 1, 4\], but 'speech' is \[1, 1\]"),
        ({"state": ["state"]}, UsageError, "state must be a dict"),
        ({"fixed": {"rate": 0.5}}, UsageError, "'rate' takes int64"),
        ({"fixed": {"rate": None}}, UsageError, "'rate' takes int64"),
        ({"fixed": {"rate": "high"}}, UsageError, "'rate' takes int64"),
        ({"fixed": {"rate": 16000, "state": 0}}, UsageError, "both a state and fixed"),
        ({"shapes": {}}, UsageError, "size in one call of 'audio'"),
        ({"shapes": {"audio": (1, -1)}}, UsageError, "sizes of at least 1"),
        ({"shapes": {"audio": (1, 2**40)}}, UsageError, "past the limit"),
        ({"shapes": {"audio": (1, 9)}}, FormatError, "Conv node 'bins' .* longer than its input"),
        ({"trainable": "bias*"}, MissingKeyError, "matches 'bias"),
    ],
)
def test_a_bad_option_is_named(detector, options, error, words):
    with pytest.raises(error, match=words):
        nj.onnx_model(detector, **DETECTOR.options | options)


@pytest.mark.parametrize("load", [nj.onnx_model, nj.load_model])
def test_all_that_is_not_taken_is_named_at_once(tmp_path, load):
    text = """odd (float[1, n] x, bool c) => (float[1, 4] y) {
        a = Det(x)
        b = own.Magic(a)
        d = Relu<slope = 1>(b)
        e = Pad<mode = "mirror">(d, c)
        y = If(c) <then_branch = t () => (float[] u) { u = Unique(e) },
            else_branch = f () => (float[] v) { v = Cast<to = 8>(e) }>
        unused = RoiAlign(x)
    }"""
    with pytest.raises(FormatError) as refusal:
        load(written(tmp_path / "m.onnx", text))
    for words in "Det", "own.Magic", "slope of Relu", "mode='mirror'", "Unique", "Cast with to=8":
        assert words in str(refusal.value)
    assert "RoiAlign" not in str(refusal.value)


def test_the_manual_lists_the_operators():
    page = (Path(__file__).parents[3] / "docs/onnx.md").read_text(encoding="utf-8")
    listed = re.search(r"```text\n(.*?)```", page, re.DOTALL)[1].split()
    assert set(listed) == {*OPERATORS, *DEFINED, "Constant"}


def test_a_branch_that_is_never_taken_may_hold_anything(tmp_path):
    text = """odd (float[1, 4] x, bool c) => (float[1, 4] y) {
        y = If(c) <then_branch = t () => (float[] u) { u = Det(x) },
            else_branch = f () => (float[] v) { v = Neg(x) }> }"""
    path = written(tmp_path / "m.onnx", text)
    assert_close(nj.onnx_model(path, fixed={"c": False})(np.ones((1, 4))), -np.ones((1, 4)))
    with pytest.raises(FormatError, match="the operator Det"):
        nj.onnx_model(path)


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("y = Expand(x, huge)", "past the limit of 134,217,728 elements"),
        ("z = ConstantOfShape(huge) y = Add(x, z)", "past the limit"),
        ("y = Reshape(x, x)", "shape would depend on the data"),
        ("y = NonZero(x)", "would depend on the data"),
        ("z = NonZero(x) y = Transpose(z)", "would depend on the data"),
        ("y = Add(x, z) z = Neg(y)", "nothing makes"),
        ("y = Add(x, absent)", "nothing makes 'absent'"),
        ("y = SequenceConstruct(x)", "'y' .* is no tensor"),
        ("y = Neg()", "the Neg node 'y' fails"),
        (
            """y = Loop(many, , x) <body = b (int64 i, bool c, float[1, 1] s)
                => (bool d, float[1, 1] t) { d = Identity(c) t = Neg(s) }>""",
            "more than 10,000 trips",
        ),
        (
            """y = Loop(most, , x) <body = b (int64 i, bool c, float[1, 1] s) => (bool c, float t) {
                t = Loop(most, , s) <body = b (int64 j, bool d, float u) => (bool d, float v) {
                    v = Neg(u) }> }>""",
            "limit of 10,000,000 trips",
        ),
        (
            "v0 = Expand(x, large) "
            + " ".join(f"v{n + 1} = Neg(v{n})" for n in range(16))
            + " y = ReduceMax(v16)",
            "values pass the limit",
        ),
    ],
)
def test_a_graph_that_cannot_run_says_why(tmp_path, nodes, words):
    text = f"bad (float[1, 1] x) => (float[1, 1] y) {{ {nodes} }}"
    sizes = {"huge": [2**20, 2**20], "large": [2**13, 2**13], "many": 10**12, "most": 10**4}
    with pytest.raises(FormatError, match=words):
        nj.onnx_model(written(tmp_path / "m.onnx", text, **sizes))


@settings(max_examples=60)
@given(st.sampled_from(list(CASES)), st.integers(0, 2**30), st.integers(0, 255))
def test_a_changed_byte_gives_a_model_or_a_refusal(tmp_path, name, place, byte):
    data = bytearray(CASES[name].written(path := tmp_path / "m.onnx").read_bytes())
    data[place % min(len(data), 1200)] = byte  # among the nodes, which come first
    path.write_bytes(data)
    with contextlib.suppress(nj.NervError):
        assert nj.onnx_model(path, **CASES[name].options).network.wiring.inputs


def test_functions_are_opened_up_to_a_limit(tmp_path):
    def nested(depth):
        head = '<domain: "own", opset_import: ["" : 17, "own" : 1]>'
        text = f"main (float[1, 2] x) => (float[1, 2] y) {{ y = own.f{depth}(x) }}"
        text += f"{head} f0 (a) => (b) {{ b = Add(a, a) }}"
        for n in range(depth):
            calls = f"p = own.f{n}(a) q = own.f{n}(p) r = own.f{n}(q) b = own.f{n}(r)"
            text += f"{head} f{n + 1} (a) => (b) {{ {calls} }}"
        return written(tmp_path / f"{depth}.onnx", text)

    assert_close(nj.onnx_model(nested(1))(np.ones((1, 2))), np.full((1, 2), 16.0))
    with pytest.raises(FormatError, match="more than 100000 nodes"):
        nj.onnx_model(nested(14))


def test_weights_may_lie_beside_the_file_and_be_listed_as_inputs(tmp_path):
    path = LOOP.written(tmp_path / "m.onnx")
    proto, expected = onnx.load(path), nj.load_model(path)
    proto.graph.input.append(onnx.helper.make_tensor_value_info("kernel", 1, [3, 4]))
    onnx.save(proto, path, save_as_external_data=True, size_threshold=0, location="m.data")
    assert nj.load_model(path).network == expected.network
    assert nj.diff(nj.load_model(path), expected).equal


def test_convert_keeps_the_network_if_it_is_known(detector, cli, tmp_path):
    assert cli("convert", LOOP.written(tmp_path / "loop.onnx"), tmp_path / "loop").status == 0
    assert nj.load_model(tmp_path / "loop").network == nj.load_model(tmp_path / "loop.onnx").network
    assert cli("convert", detector, tmp_path / "bare").status == 0
    assert nj.diff(detector, tmp_path / "bare").equal
    assert cli("convert", detector, tmp_path / "whole", *FLAGS, "--trainable", "out*").status == 0
    expected = nj.onnx_model(detector, **DETECTOR.options, trainable="out*")
    assert nj.load_model(tmp_path / "whole").network == expected.network


@pytest.mark.parametrize("sizes", ["1x40", "(1, 40)", "[1,40]", " 1 40"])
def test_sizes_are_taken_as_people_type_them(detector, cli, tmp_path, sizes):
    run = cli("export", detector, tmp_path / "out.jax", *FLAGS[:4], "--shape", f"audio={sizes}")
    assert run.status == 0, run.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--state", "state"], "Give INPUT=OUTPUT"),
        (["--fixed", "rate=16k"], "such as sr=16000"),
        (["--shapes", "audio=1,..."], "such as input=1,576"),
        ([*FLAGS, "--state", "state=speech"], "once for each input"),
        ([*FLAGS, "--dtype", "float16"], "in a second step"),
    ],
)
def test_a_bad_flag_is_named(detector, cli, tmp_path, flags, words):
    run = cli("convert", detector, tmp_path / "out", *flags)
    assert run.status == 2 and words in run.err
