import ml_dtypes
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax import errors
from nerv_jax.formats import orbax
from nerv_jax.formats.arrays import Arrays
from nerv_jax.formats.orbax.structure import Structure
from tests import conformance
from tests.formats.checkpoint_support import bits, ramp
from tests.support import random_params


@pytest.fixture
def model():
    network = nj.Network({"a": nj.layers.Affine(2, 3)}, [("<input>", "a"), ("a", "<output>")])
    return nj.Model(network, random_params(network), {"note": {"sizes": [2, 3]}})


def test_a_model_survives_a_checkpoint_and_its_conversion(tmp_path, model):
    nj.save_model(tmp_path / "x", model)
    nj.convert(tmp_path / "x", tmp_path / "y")
    assert nj.load_model(tmp_path / "y") == model
    nj.convert(tmp_path / "y", tmp_path / "y.npz")
    assert nj.load_params(tmp_path / "y.npz") == model.params


def test_a_cast_or_averaged_model_keeps_its_network(tmp_path, model):
    nj.save_model(tmp_path / "x", model)
    nj.convert(tmp_path / "x", tmp_path / "half", dtype="bfloat16")
    half = nj.load_model(tmp_path / "half")
    assert (half.network, half.params["a.bias"].dtype) == (model.network, ml_dtypes.bfloat16)
    nj.average([model.params.map(lambda _, value: -value), tmp_path / "x"], tmp_path / "mean")
    assert not nj.load_model(tmp_path / "mean")(ramp(4, 2)).any()


@pytest.mark.parametrize("change", [{"select": "a.bias"}, {"transpose": "a.weight"}])
def test_a_network_that_no_longer_fits_is_dropped_with_a_warning(tmp_path, model, change):
    nj.save_model(tmp_path / "x", model)
    with pytest.warns(errors.NervWarning, match="gets no network"):
        nj.convert(tmp_path / "x", tmp_path / "y", **change)
    with pytest.raises(errors.FormatError, match="no network"):
        nj.load_model(tmp_path / "y")


def test_a_format_without_structure_refuses_a_model(tmp_path, model):
    with pytest.raises(errors.FormatError, match="save_params"):
        nj.save_model(tmp_path / "x.safetensors", model)


def test_a_training_checkpoint_opens_as_its_model(tmp_path, model):
    orbax.write_repo(tmp_path / "x", model.params.add("momentum", ramp(2)), model=model)
    assert nj.load_model(tmp_path / "x") == model
    assert "momentum" in nj.load_params(tmp_path / "x")
    nj.convert(tmp_path / "x", tmp_path / "y", rename={"momentum": "velocity"})
    assert nj.load_model(tmp_path / "y") == model


def test_a_files_arrays_stay_exact_beside_a_model_that_has_them_in_another_form(tmp_path, model):
    stored = model.params.replace({"a.bias": ramp(1, 3)}).add("_model/a.bias", ramp(1))
    arrays = Arrays.of(stored)
    orbax.write_structured(tmp_path / "x", arrays, Structure.of(model, beside=arrays))
    nj.convert(tmp_path / "x", tmp_path / "y")
    assert (nj.load_params(tmp_path / "y"), nj.load_model(tmp_path / "y")) == (stored, model)


@pytest.mark.parametrize(
    "case",
    conformance.cases(
        "speech", where=lambda c: c["format"] in ("kaldi", "tnet") and "error" not in c
    ),
)
def test_a_speech_model_comes_back_from_a_checkpoint(tmp_path, case):
    source = conformance.folder("speech") / case["model"]
    nj.convert(source, tmp_path / "kept")
    nj.convert(tmp_path / "kept", tmp_path / "back.nnet")
    nj.save_model(tmp_path / "direct.nnet", nj.load_model(source))
    assert (tmp_path / "back.nnet").read_bytes() == (tmp_path / "direct.nnet").read_bytes()
    assert nj.inspect(tmp_path / "back.nnet").format == case["format"]


@pytest.mark.filterwarnings("ignore::nerv_jax.errors.NervWarning")
@pytest.mark.parametrize("case", conformance.cases("npz"))
def test_a_translation_model_passes_through_every_format(tmp_path, case):
    source = start = conformance.folder("npz") / case["model"]
    for name in ("a.orbax", "b.bin", "c.safetensors", "d.msgpack", "e.npz"):
        nj.convert(source, source := tmp_path / name)
        assert bits(nj.load_params(source)) == bits(nj.load_params(start))
    original, kept = nj.load_model(start), nj.load_model(tmp_path / "a.orbax")
    assert (kept.network, kept.params) == (original.network, original.params)
    if (packed := start.with_suffix(".bin")).exists():
        assert nj.diff(start, packed, [id for id in nj.load_params(start) if ":" not in id]).equal
        nj.convert(packed, tmp_path / "again.bin")
        assert np.array_equal(np.fromfile(packed, "u1"), np.fromfile(tmp_path / "again.bin", "u1"))


def test_a_network_is_dropped_from_a_checkpoint_only_on_request(tmp_path, model):
    arrays = Arrays.of(model.params.replace({"a.bias": ramp(1, 3)}))
    orbax.write_structured(tmp_path / "x", arrays, Structure.of(model, beside=arrays))
    unknown = {"ff_state_W": ramp(2, 2)}  # a translation model's sign, and no such model
    nj.save_params(tmp_path / "x.npz", unknown)
    for source, options in (("x", {"dtype": "float16"}), ("x.npz", {})):
        with pytest.raises(errors.FormatError, match="arrays_only=True"):
            nj.convert(tmp_path / source, tmp_path / "y", **options)
    nj.convert(tmp_path / "x.npz", tmp_path / "y", arrays_only=True)
    assert bits(nj.load_params(tmp_path / "y")) == bits(unknown)


@pytest.mark.parametrize("target", ["y.msgpack", "y.bin"])
def test_a_nerv_type_is_dropped_only_on_request(tmp_path, target):
    repo = nj.ParamRepo({"w": ramp(1, 2)}, {"w": {"type": "nerv.LinearTransParam"}})
    nj.save_params(tmp_path / "x.nerv", repo)
    with pytest.raises(errors.FormatError, match="no place for the metadata of 'w'"):
        nj.convert(tmp_path / "x.nerv", tmp_path / target)
    nj.convert(tmp_path / "x.nerv", tmp_path / target, arrays_only=True)
    assert nj.load_params(tmp_path / target) == repo


def test_a_pass_directory_without_a_config_has_no_network_to_lose(tmp_path):
    nj.save_params(tmp_path / "pass-00001", {"w": ramp(3)}, format="paddle")
    nj.convert(tmp_path / "pass-00001", tmp_path / "y")
    assert nj.load_params(tmp_path / "y")["w"].ravel().tolist() == ramp(3).tolist()


def test_scaled_eight_bit_floats_are_not_averaged():
    weights = [np.array([k, k]).astype(ml_dtypes.float8_e4m3fn) for k in (2, 8)]
    assert nj.average([{"w": w} for w in weights])["w"].tolist() == [5, 5]
    with pytest.raises(nj.errors.ParamError, match="before they are quantised"):
        nj.average([{"w": w, "w_scale": 1 / w.astype(np.float32)} for w in weights])
