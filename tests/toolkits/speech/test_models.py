"""TNet and Kaldi nnet1 files, on fixtures of our own."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.errors import FormatError, NervWarning
from nerv_jax.formats import registry
from tests.support import L, assert_close, normal
from tests.toolkits.speech.support import IN_BOTH, IN_KALDI, IN_TNET, model_of

TNET = """<blockarray> 3 4
2 <block> 1
<biasedlinearity> 2 3
m 2 3
0.1 0.2 0.3
0.4 0.5 -0.6
v 2 0 -1
<endblock>
<block> 2
<window> 1 1
v 1 25
<endblock>
<copy> 2 3
v 2 3 2
"""
KALDI = """<Nnet>
<ParallelComponent> 3 4
<NestedNnetCount> 2
<NestedNnet> 1 <Nnet>
<AffineTransform> 2 3
<MaxNorm> 2 <LearnRateCoef> 0.75
 [
  0.1 0.2 0.3
  0.4 0.5 -0.6 ]
 [ 0 -1 ]
</Nnet>
<NestedNnet> 2 <Nnet> <Rescale> 1 1 [ 25 ] </Nnet>
</ParallelComponent>
<!EndOfComponent>
<Copy> 2 3 [ 3 2 ]
</Nnet>
"""
BOTH = pytest.mark.parametrize("text", [TNET, KALDI], ids=["tnet", "kaldi"])


@pytest.fixture
def load(tmp_path):
    def load(content, name="model.nnet"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return nj.load_model(tmp_path / name)

    return load


@BOTH
def test_typed_model_computes_what_it_says(load, text):
    assert_close(load(text)([[1, 2, 3, 4]]), np.array([[100, 0.4 + 1 - 1.8 - 1]]))


@BOTH
@pytest.mark.parametrize(
    "vary",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: "\n\n " + text.replace(" ", " \t\u00a0").replace("\n", " \n\n").rstrip(),
        lambda text: text.replace("0.1", "+1E-001").replace("25", "2.5e1").replace("0.5", ".5"),
        lambda text: text.replace("<copy>", "<COPY>").replace("block>", "Block>"),
        lambda text: text.replace("<Copy>", "<copy>").replace("v 2", "v2").replace("[ ", "["),
        lambda text: text.replace("\n<", "<").replace("0.3\n  ", "0.3; "),
    ],
)
def test_other_spellings_read_as_the_clean_file(load, text, vary):
    clean, varied = load(text), load(vary(text), "varied.nnet")
    assert (varied.network, varied.params) == (clean.network, clean.params)


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (TNET, " -0.6", "", "line 7: expected number 6 of the 6 in the weights, found 'v'"),
        (TNET, "-0.6", "-0.6 7", "line 6: expected 'v' before the bias, found '7'"),
        (TNET, "0 -1", "0 -1 7", "line 7: .*found '7'.* more numbers"),
        (TNET, "0.5", "nan", "line 6: expected number 5 of the 6 .*'nan'"),
        (TNET, "0.5", "0,5", "line 6: .*found '0,5'"),
        (TNET, "0.5", "0_5", "line 6: .*found '0_5'"),
        (TNET, "m 2 3", "m 3 2", "line 4: expected 'm 2 3' for the weights, found 'm 3 2'"),
        (TNET, "<window>", "<widow>", "line 10: .*found '<widow>'. Did you mean '<window>'"),
        (TNET, "<block> 1", "<block> 0", "line 2: expected <block> 1, found <block> 0"),
        (TNET, "2 <block> 1", "0 <block> 1", "line 2: .*blocks, at least 1, found '0'"),
        (TNET, "<window> 1 1\nv 1 25", "", "line 1: .*block2 is empty"),
        (TNET, "> 3 4", "> 3 5", "line 1: .*input width of 5.* 4"),
        (TNET, "<copy> 2 3", "<copy> 2 4", "line 13: .*input width is 4.* 3"),
        (TNET, "v 2 3 2", "v 2 0 2", "line 13: .*no column 0"),
        (KALDI, " -0.6", "", "line 9: expected 3 numbers in row 2 .*found 2"),
        (KALDI, "0 -1", "0", "line 10: expected 2 numbers for the bias, found 1"),
        (KALDI, "0.5", "inf", "line 7: NaN or infinity in the weight"),
        (KALDI, "<Rescale>", "<Fsmn>", "line 12: expected an nnet1 component.*'<Fsmn>'"),
        (KALDI, "<MaxNorm>", "<Momentum>", "line 6: .*found '<Momentum>'"),
        (KALDI, "[ 3 2 ]\n</Nnet>", "[ 3 2 ]", "or </Nnet>, found the end of the file"),
        (KALDI, "<Rescale> 1 1 [ 25 ]", "", "line 2: .*block2 is empty"),
    ],
    ids=lambda value: value[:12],
)
def test_error_names_the_line_and_both_sides(load, text, old, new, message):
    with pytest.raises(FormatError, match=f"model.nnet, .*{message}"):
        load(text.replace(old, new))


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        (b"<Nnet3>\ninput-node", "nnet3"),
        (b"\0B<Nnet> <NumComponents> \4\1\0\0\0", "nnet2"),
        (b"\0B<TransitionModel> <Topology> ", "final.mdl"),
        (b"<TransitionModel> \n<Topology> ", "final.mdl"),
        (b"<NnetProto>\n<Sigmoid> <InputDim> 3", "prototype"),
    ],
)
def test_other_kaldi_models_are_named(load, start, kind):
    with pytest.raises(FormatError, match=f"only Kaldi's nnet1 .*{kind}"):
        load(start)


@pytest.mark.parametrize("format", ["kaldi", "kaldi-text"])
def test_a_cut_anywhere_is_refused(load, tmp_path, format):
    nj.save_model(tmp_path / "whole", load(KALDI), format)
    data = (tmp_path / "whole").read_bytes().rstrip()
    for size in range(0, len(data), 3):
        with pytest.raises(FormatError):
            load(data[:size])


@pytest.mark.parametrize("format", ["kaldi", "kaldi-text", "tnet"])
@given(place=st.integers(0, 10**6), byte=st.integers(0, 255))
def test_a_damaged_byte_loads_or_is_refused(load, tmp_path, format, place, byte):
    if not (tmp_path / "whole").exists():
        layers = IN_TNET["stripes"] if format == "tnet" else IN_KALDI["bands"]
        nj.save_model(tmp_path / "whole", model_of(*layers), format)
    data = bytearray((tmp_path / "whole").read_bytes())
    data[place % len(data)] = byte
    try:
        with warnings.catch_warnings(action="ignore", category=NervWarning):
            model = load(bytes(data))
    except FormatError as error:
        assert "model.nnet" in str(error)
    else:
        assert all(np.isfinite(value).all() for value in model.params.values())


@pytest.mark.parametrize(
    ("formats", "layers"),
    [
        *[(["tnet", "kaldi"], IN_BOTH[name]) for name in IN_BOTH],
        (["tnet"], IN_TNET["recurrent"]),
        *[(["kaldi-text", "kaldi"], IN_KALDI[name]) for name in IN_KALDI if name not in IN_BOTH],
    ],
)
def test_built_model_computes_the_same_after_passing_through_formats(tmp_path, formats, layers):
    model, x = model_of(*layers), normal(0, 8, 6)
    copy = model
    for format in formats:
        nj.save_model(tmp_path / format, copy, format)
        assert registry.identify(tmp_path / format)[1] == format
        copy = nj.load_model(tmp_path / format)
        nj.convert(tmp_path / format, tmp_path / "again", format, overwrite=True)
        assert (tmp_path / "again").read_bytes() == (tmp_path / format).read_bytes()
    assert nj.Network.from_dict(copy.network.to_dict()) == copy.network
    assert_close(copy(x), model(x))


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1))
def test_text_gives_back_every_bit(tmp_path, values):
    bias = np.array(values, np.float32)
    model = nj.Model(nj.sequential(shift=L.Bias(len(bias))), {"shift.bias": bias})
    for format in ("tnet", "kaldi-text"):
        nj.save_model(tmp_path / format, model, format, overwrite=True)
        assert nj.load_params(tmp_path / format)["bias1.bias"].tobytes() == bias.tobytes()


@pytest.mark.parametrize("format", ["tnet", "kaldi-text", "kaldi"])
def test_model_larger_than_a_read_is_whole(tmp_path, format):
    model = model_of(L.Affine(9000, 5))
    nj.save_model(tmp_path / "big", model, format)
    got = nj.load_params(tmp_path / "big")["affine1.weight"]
    assert np.array_equal(got, model.params["layer1.weight"])


def test_training_settings_are_kept(load, tmp_path):
    nj.save_model(tmp_path / "copy", load(KALDI), "kaldi-text")
    assert (
        "<LearnRateCoef> 0.75 <BiasLearnRateCoef> 1 <MaxNorm> 2" in (tmp_path / "copy").read_text()
    )
    array = nj.BlockArray([L.Affine(1, 1), L.Affine(1, 1)], frozen=["block2"])
    nj.save_model(tmp_path / "frozen.nnet", model_of(array))
    notes = nj.load_params(tmp_path / "frozen.nnet").metadata.values()
    assert [note["kaldi"]["learn_rate_coef"] for note in notes] == [1, 1, 0, 0]


def test_rare_and_old_forms(load):
    combined = "m 1 2 3 4 v 1 5"
    cluster = load(
        f"<clusterlinearity> 1 2 1 c 1 0 m 2 2 1 0 0 1 v 2 0 0 m 1 2 9 9 v 1 9 {combined}"
    )
    early = load("<biasedlinearity> 1 2\n [\n 3 4 ]\n [ 5 ]\n<dropout> 1 1 <DropoutRetention> 0.8")
    assert cluster([[1, 1]]) == early([[1, 1]]) == 12
    assert early.network.layers["dropout2"].rate == 0.2
    for identity in (load("", "empty.tnet"), load("<Nnet> </Nnet>"), load("<endblock> junk")):
        assert np.array_equal(identity([[1.0, 2.0]]), [[1, 2]])


@pytest.mark.parametrize(
    ("format", "layers", "message"),
    [
        ("tnet", [L.Affine(2, 2), L.Tanh()], "'layer2' is Tanh.*TNet has no"),
        ("kaldi", [nj.BlockArray([L.Tanh(1), L.GRU(1, 1)])], "'layer1.block2' is GRU"),
        ("kaldi", [L.LSTM(2, 2, reverse=True)], "'layer1' is LSTM"),
        ("kaldi", [L.Affine([2, 2], 2)], "'layer1' has several inputs"),
        ("kaldi", [L.Affine(2, 2), L.SoftmaxCrossEntropy()], "'layer2'.*Softmax in place of"),
        ("tnet", [type("Mine", (L.Sigmoid,), {"__module__": "mine"})(2)], "'layer1' is Mine"),
        ("tnet", [L.Sigmoid()], "width of layer 'layer1' is open"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(tmp_path, format, layers, message):
    with pytest.raises(FormatError, match=message):
        nj.save_model(tmp_path / "model", model_of(*layers), format)
    assert not list(tmp_path.iterdir())
