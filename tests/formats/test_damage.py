"""Damaged files give a `FormatError`: no other exception, and no large allocation."""

import io
import json
import pickle
import random
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax import errors
from tests.formats.checkpoint_support import SUFFIXES, bits, chunk, ramp, sample

pytestmark = pytest.mark.filterwarnings("ignore::nerv_jax.errors.NervWarning")
KINDS = [*SUFFIXES[1:], "deflated.npz", "zip.pt", "legacy.pt"]


def write_sample(folder, kind):
    path = folder / f"x{kind}"
    if kind.endswith(".pt"):
        torch = pytest.importorskip("torch")
        tensors = {id: torch.tensor(value) for id, value in sample().items()}
        torch.save(tensors, path, _use_new_zipfile_serialization=kind == "zip.pt")
    elif kind == "deflated.npz":
        np.savez_compressed(path, **sample())
    else:
        noted = {"w": {"type": "nerv.BiasParam", "info": {"a": [1.5, "x\\"], 3: True}}}
        nj.save_params(path, sample().with_metadata(noted))
    return path


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(data))
        noise = rng.choice([rng.randbytes(1), b"\xff" * 4, b"\x7f", bytes(2), b"9", b"999999999"])
        data[at : at + rng.choice([len(noise)] * 6 + [0, 7])] = noise
    return bytes(data)


@pytest.fixture
def small_allocations():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 << 20


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_file_is_refused(tmp_path, kind):
    path = write_sample(tmp_path, kind)
    data = path.read_bytes()
    for length in [*range(1, len(data), 7), len(data) - 1]:
        if kind == ".nerv" and data[length : length + 3] == b"[00":
            continue  # whole chunks are a valid file
        path.write_bytes(data[:length])
        with pytest.raises(errors.FormatError, match=path.name):
            nj.load_params(path)


@pytest.mark.parametrize("kind", KINDS)
def test_fuzzed_files_are_read_or_refused(tmp_path, kind):
    path = write_sample(tmp_path, kind)
    data, rng, refusals = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        path.write_bytes(mutated(data, rng))
        try:
            repo = nj.load_params(path)
        except errors.FormatError:
            refusals += 1
        else:
            assert sum(value.nbytes for value in repo.values()) < 1 << 20
            assert not kind.endswith(".npz") or bits(repo) == bits(sample())  # it has checksums
    assert refusals > 50


def zipped(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def npy_header(shape):
    data = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(data, header)
    return data.getvalue()


def safetensors_header(count):
    text = json.dumps({"w": {"dtype": "U8", "shape": [count], "data_offsets": [0, count]}})
    return struct.pack("<Q", len(text)) + text.encode()


def doubling_lists():
    value = []
    for _ in range(60):
        value = [value, value]
    return pickle.dumps(value, protocol=2)


BOASTS = {
    "npz shape": zipped({"w.npy": npy_header((2**15, 2**15))}),
    "npz negative shape": zipped({"w.npy": npy_header((-1, -1)) + bytes(4)}),
    "npz empty but vast": zipped({"w.npy": npy_header((0, 2**62))}),
    "safetensors data": safetensors_header(2**32),
    "safetensors header": struct.pack("<Q", 2**32) + b"{}",
    "nerv matrix": chunk('{id="w",type="nerv.BiasParam"}', "40000 40000\n1 2\n"),
    "nerv length": b"[9999999999999]\n{}\n",
    "nerv nesting": chunk("{" * 5000 + "}" * 5000),
    "marian count": struct.pack("<2Q", 1, 2**27),
    "marian rank": struct.pack("<6Q", 1, 1, 2, 0x404, 2**30, 0) + b"w\0",
    "msgpack array": b"\x81\xa1w\xc9\x7f\xff\xff\xff\x01",
    "msgpack list": b"\x81\xa1w\xdd\x7f\xff\xff\xff\x01",
    "msgpack text": b"\x81\xa1w\xdb\x7f\xff\xff\xffabc",
    "msgpack nesting": b"\x81\xa1w" * 5000,
    "torch bytes": zipped({"a/data.pkl": b"\x80\x04\x8e" + struct.pack("<Q", 2**32)}),
    "torch doubling": zipped({"a/data.pkl": doubling_lists()}),
}


@pytest.mark.parametrize("name", BOASTS)
def test_sizes_that_the_file_cannot_back_are_refused(tmp_path, small_allocations, name):
    (tmp_path / "x").write_bytes(BOASTS[name])
    with pytest.raises(errors.FormatError, match="damaged or cut short: "):
        nj.load_params(tmp_path / "x")


def test_a_checkpoints_index_cannot_claim_more_than_the_folder_holds(tmp_path):
    nj.save_params(tmp_path / "x", {"w": ramp(3, 4)})
    index = tmp_path / "x" / "nerv_jax.json"
    index.write_text(index.read_text().replace("[3, 4]", "[300000, 400000]"))
    with pytest.raises(errors.FormatError, match="lists 480000000000 bytes"):
        nj.load_params(tmp_path / "x")


@pytest.mark.parametrize(
    ("content", "hint"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (pickle.dumps({"w": 1}), "pickle"),
        (npy_header((1,)) + bytes(4), r"np\.load"),
        (b"<!DOCTYPE html>", "web page"),
        (zipped({"readme.txt": "hello"}), "without arrays"),
    ],
)
def test_what_is_no_checkpoint_is_named(tmp_path, content, hint):
    (tmp_path / "x.npz").write_bytes(content)
    with pytest.raises(errors.FormatError, match=hint):
        nj.load_params(tmp_path / "x.npz")
