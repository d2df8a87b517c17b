import os
import warnings
import zipfile

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax import errors
from tests import conformance
from tests.formats.checkpoint_support import bits, ramp


@pytest.fixture
def archive(tmp_path):
    def write(**members):
        np.savez(tmp_path / "x.npz", **members)
        return tmp_path / "x.npz"

    return write


@pytest.mark.parametrize(
    "stored",
    [
        ramp(3, 5),
        np.asfortranarray(ramp(3, 5)),
        *(ramp(3, 5, dtype=d) for d in ("f8", "f2", ">f4")),
    ],
)
def test_a_matrix_is_float32_however_it_was_stored(archive, stored):
    with nj.NpzConverter(archive(W=stored)) as model:
        assert bits({0: model["W"], 1: model.get("W", True)}) == bits(
            {0: ramp(3, 5), 1: ramp(3, 5).T}
        )
        assert model.get("W", transpose=True).flags.c_contiguous


def test_vectors_are_columns(archive):
    with nj.NpzConverter(
        archive(b=ramp(4), row=ramp(1, 4), n=np.array(300), none=ramp(0))
    ) as model:
        shapes = {key: model[key].shape for key in model}
        assert shapes == {"b": (4, 1), "row": (1, 4), "n": (1, 1), "none": (0, 1)}
        assert model.get("b", True).tolist() == [[0, 0.25, 0.5, 0.75]]
        assert model.to_repo()["n"].dtype == np.int64


def test_first_of_takes_the_first_key_that_is_there(archive):
    with nj.NpzConverter(archive(Wemb=ramp(3, 2), other=ramp(1))) as model:
        found = model.first_of([("ff_logit_W", False), ("Wemb", True), ("other", False)])
        assert found.tolist() == ramp(3, 2).T.tolist()
        with pytest.raises(errors.UsageError, match="pairs"):
            model.first_of(["Wemb"])


@pytest.mark.parametrize(
    "look_up", [lambda m: m["W"], lambda m: m.get("gamma"), lambda m: m.first_of([("gamma", True)])]
)
def test_a_missing_key_is_empty_only_if_asked_for(archive, look_up):
    path = archive(b=ramp(1))
    with nj.NpzConverter(path, strict=False) as model, pytest.warns(errors.NervWarning):
        assert look_up(model).shape == (0, 0)
    with nj.NpzConverter(path) as model, pytest.raises(KeyError, match="has no array"):
        look_up(model)


def test_a_missing_gain_is_silent_unless_strict(archive):
    with nj.NpzConverter(archive()) as model, warnings.catch_warnings(action="error"):
        assert model["encoder_gamma1"].size == 0
    with nj.NpzConverter(archive(), strict=True) as model, pytest.raises(KeyError):
        model["encoder_gamma1"]


@pytest.mark.parametrize("value", [ramp(2, 3, 4), [1e300], [2**40 + 5], ["yes"], [1j]])
def test_what_is_no_float32_matrix_is_refused(archive, value):
    with nj.NpzConverter(archive(x=value)) as model, pytest.raises(errors.FormatError, match="'x'"):
        model["x"]


def test_a_pickled_member_is_skipped_and_not_run(archive, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = archive(zipped_params=np.array(MakesAFolder()), W=ramp(2))
    with pytest.warns(errors.NervWarning, match="skipped 'zipped_params'"):
        model = nj.NpzConverter(path)
    with model:
        assert (model.has("zipped_params"), list(model.to_repo())) == (False, ["W"])
    assert not (tmp_path / "ran").exists()


def test_members_are_read_when_asked_for_and_not_after_closing(archive):
    path = archive(good=ramp(2), bad=ramp(9000))
    path.write_bytes(path.read_bytes().replace(ramp(9000)[-1].tobytes(), bytes(4)))
    with nj.NpzConverter(path) as model:
        assert model["good"].shape == (2, 1)
        with pytest.raises(errors.FormatError, match="CRC"):
            model["bad"]
    with pytest.raises(errors.UsageError, match="closed"):
        model["good"]


def test_a_header_from_python_2_is_read(tmp_path):
    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (1L, 2L), }\n"
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as file:
        file.writestr("W.npy", b"\x93NUMPY\1\0%c\0" % len(header) + header + ramp(2).tobytes())
    with warnings.catch_warnings(action="error"):
        assert bits(nj.load_params(tmp_path / "x.npz")) == bits({"W": ramp(1, 2)})


@pytest.mark.conformance
@pytest.mark.filterwarnings("ignore::nerv_jax.errors.NervWarning")
def test_odd_archives_read_as_in_numpy(tmp_path):
    paths = sorted(conformance.folder("npz/odd").glob("*.npz"))
    assert paths
    for path in paths:
        expected = {}
        with zipfile.ZipFile(path) as file:
            for name in file.namelist():
                try:
                    value = np.lib.format.read_array(file.open(name), allow_pickle=False)
                except ValueError as error:
                    assert "allow_pickle" in str(error)
                else:
                    expected[name[:-4]] = value.astype(value.dtype.newbyteorder("="))
        nj.convert(path, tmp_path / path.name)
        assert bits(nj.load_params(path)) == bits(expected), path
        assert bits(nj.load_params(tmp_path / path.name)) == bits(expected), path
