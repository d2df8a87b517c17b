import argparse
import collections
import datetime
import os
import zipfile

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax import errors
from nerv_jax.params.dtypes import NUMBERS
from tests.formats.checkpoint_support import bits, ramp

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(("is_zip", "protocol"), [(True, 2), (True, 4), (False, 2)])
def test_views_parameters_and_nesting_are_read(tmp_path, is_zip, protocol):
    base, module = torch.tensor(ramp(4, 6)), torch.nn.BatchNorm1d(2)
    views = {
        "whole": base,
        "turned": base.T,
        "window": base[1:3, 2::2],
        "element": base[2, 3],
        "expanded": base[1].expand(3, 6),
        "none": base[:0],
        "parameter": torch.nn.Parameter(base),
    }
    saved = {"model": module.state_dict(), "list": [base[0]], "epoch": 3, **views}
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    torch.save(saved, tmp_path / "x.pt", **options)
    expected = views | {f"model/{k}": v for k, v in saved["model"].items()} | {"list/0": base[0]}
    with pytest.warns(errors.NervWarning, match="skipped 'epoch'"):
        repo = nj.load_params(tmp_path / "x.pt")
    assert bits(repo) == bits({id: value.detach().numpy() for id, value in expected.items()})


def test_every_type_is_read_and_goes_back_through_safetensors(tmp_path):
    from safetensors.torch import load_file

    tensors = {name: torch.tensor(ramp(2, 3) * 4).to(getattr(torch, name)).T for name in NUMBERS}
    torch.save(tensors, tmp_path / "x.pt")
    expected = {name: (ramp(2, 3) * 4).astype(dtype).T for name, dtype in NUMBERS.items()}
    assert bits(nj.load_params(tmp_path / "x.pt")) == bits(expected)
    nj.convert(tmp_path / "x.pt", tmp_path / "x.safetensors", exclude="complex*")
    for name, tensor in load_file(tmp_path / "x.safetensors").items():
        assert tensor.dtype == tensors[name].dtype
        assert torch.equal(tensor.float(), tensors[name].float())


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("is_zip", "protocol"), [(True, 2), (True, 5), (False, 2)])
def test_harmless_extras_are_skipped_by_name(tmp_path, is_zip, protocol):
    marked = torch.nn.Parameter(torch.ones(2))
    marked.note = "tied"
    noted = torch.ones(2)
    noted.note = {1}
    extras = {
        "counter": collections.Counter({5: 1}),
        "by_pair": {(1, 2): 3, None: 4, ((1,), 2): 5},
        "defaults": collections.defaultdict(list, a=[1]),
        "device": torch.device("cpu"),
        "sets": [{1, 2}, frozenset("a")],
        "bytes": [b"\xff", b"", bytearray(b"a"), 1j, range(3)],
        "numpy": [np.float64(1), np.ones(2), np.random.RandomState(0).get_state()],
        "args": argparse.Namespace(out=tmp_path, weights=torch.ones(1), when=datetime.date.min),
        "classes": [torch.optim.SGD, torch.nn.MSELoss(), torch.strided, torch.__version__],
        "sparse": torch.eye(2).to_sparse(),
        "meta": torch.empty(2, device="meta"),
        "conjugate": torch.tensor([1j]).conj(),
        "quantised": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
    }
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    torch.save({"marked": marked, "noted": noted, **extras}, tmp_path / "x.pt", **options)
    with pytest.warns(errors.NervWarning, match=errors.listing(extras, 20)):
        repo = nj.load_params(tmp_path / "x.pt")
    assert bits(repo) == bits(dict.fromkeys(["marked", "noted"], np.ones(2, "f4")))


@pytest.mark.parametrize("make", [MakesAFolder, lambda _: torch.nn.Linear(1, 1)])
def test_a_call_or_a_whole_module_is_refused_and_not_run(tmp_path, make):
    torch.save({"w": torch.ones(1), "other": make(tmp_path / "ran")}, tmp_path / "x.pt")
    with pytest.raises(errors.FormatError, match="state_dict"):
        nj.load_params(tmp_path / "x.pt")
    assert not (tmp_path / "ran").exists()


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(name.partition("/")[2], content))
    return path


def test_a_big_endian_file_is_read(tmp_path):
    torch.save({"w": torch.tensor(ramp(3))}, tmp_path / "x.pt")
    changes = {"byteorder": b"big", "data/0": ramp(3, dtype=">f4").tobytes()}
    assert bits(nj.load_params(rewritten(tmp_path / "x.pt", changes.get))) == bits({"w": ramp(3)})


def test_views_must_lie_in_their_storage(tmp_path):
    torch.save({"w": torch.ones(3)}, tmp_path / "x.pt")
    with pytest.raises(errors.FormatError, match=r"'w'.*outside"):
        nj.load_params(rewritten(tmp_path / "x.pt", {"data/0": bytes(8)}.get))
    torch.save({"w": torch.ones(1).expand(2**20, 2**20)}, tmp_path / "x.pt")
    with pytest.raises(errors.FormatError, match="'w' claims"):
        nj.load_params(tmp_path / "x.pt")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        lambda: np.ones(2),
    ],
)
def test_an_array_that_is_not_read_is_lost_only_by_name(tmp_path, make):
    source, target = tmp_path / "x.pt", tmp_path / "y.npz"
    torch.save({"w": torch.ones(2), "odd": {"a": make()}, "epoch": np.int64(3)}, source)
    for work in (nj.convert, lambda a, _: nj.diff(a, a), lambda a, b: nj.average([a, a], b)):
        with pytest.raises(errors.FormatError, match="holds 'odd/a' in a form"):
            work(source, target)
    assert not target.exists()
    for choice in ({"exclude": "odd/*"}, {"select": "w"}):
        nj.convert(source, target, overwrite=True, **choice)
        assert bits(nj.load_params(target)) == bits({"w": np.ones(2, "f4")})
