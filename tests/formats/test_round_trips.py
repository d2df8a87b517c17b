import json
import struct
import threading
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax import errors
from nerv_jax.formats import arrays, msgpack, registry
from nerv_jax.params.dtypes import NUMBERS
from tests.formats.checkpoint_support import SUFFIXES, bits, ramp, sample

AWKWARD_IDS = ["a", "a.b", "a/b", "a/b/c", "a/", "/a", "a//b", "..", "", " ", "a/0", "0", "x.npy"]
AWKWARD_IDS += ["größe", 'q"\\\n', "a/.zarray", "file", "allow_pickle", "_array_0", "W", "w"]


@st.composite
def any_bits(draw, dtypes):
    dtype, shape = draw(dtypes), draw(st.lists(st.integers(0, 3), max_size=3))
    count = int(np.prod(shape)) * dtype.itemsize
    raw = np.frombuffer(draw(st.binary(min_size=count, max_size=count)), np.uint8)
    return (raw & 1 if dtype.kind == "b" else raw).view(dtype).reshape(shape)


IDS = st.sampled_from([*AWKWARD_IDS, "__metadata__", "\0", "\udcff"]) | st.text(max_size=5)
DTYPES = st.just(NUMBERS["float32"]) | st.sampled_from(list(NUMBERS.values()))


@settings(max_examples=60)
@given(st.dictionaries(IDS, any_bits(DTYPES), max_size=4), st.permutations(SUFFIXES))
def test_a_chain_of_formats_keeps_every_bit_or_refuses_by_id(tmp_path_factory, values, chain):
    folder = tmp_path_factory.mktemp("chain")
    source = folder / "start"
    nj.save_params(source, values)
    for suffix in chain:
        target = folder / f"next{suffix}"
        try:
            nj.convert(source, target)
        except errors.FormatError as error:
            assert any(repr(id) in str(error) for id in values)
            assert not target.exists()
        else:
            assert bits(nj.load_params(target)) == bits(values)
            source = target
    assert not list(folder.glob(".*"))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_awkward_ids_and_shapes_survive_at_a_relative_path(tmp_path, monkeypatch, suffix):
    monkeypatch.chdir(tmp_path)
    values = {id: ramp(2, 2) + n for n, id in enumerate(AWKWARD_IDS)}
    values |= {"scalar": ramp() + 1, "none": ramp(1, 0), "vector": ramp(3)}
    values |= {"turned": ramp(2, 3).T, "strided": ramp(4, 4)[::2, 1::2]}
    nj.save_params(f"sub/x{suffix}", values | {"big-endian": ramp(2, dtype=">f4")})
    assert bits(nj.load_params(f"sub/x{suffix}")) == bits(values | {"big-endian": ramp(2)})


@pytest.mark.parametrize("suffix", SUFFIXES[:4])
def test_every_number_type_survives(tmp_path, suffix):
    lacking = ["complex128"] if suffix == ".safetensors" else []
    values = {name: ramp(2, 3).astype(d) for name, d in NUMBERS.items() if name not in lacking}
    values["large"] = np.array([2**62 + 1])
    nj.save_params(tmp_path / f"x{suffix}", values)
    assert bits(nj.load_params(tmp_path / f"x{suffix}")) == bits(values)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_empty_repo_and_a_repo_on_devices_are_saved(tmp_path, suffix):
    for number, repo in enumerate([nj.ParamRepo(), sample().to(nj.DEVICE)]):
        nj.save_params(tmp_path / f"{number}{suffix}", repo)
        assert nj.load_params(tmp_path / f"{number}{suffix}") == repo


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_is_known_by_its_content(tmp_path, suffix):
    nj.save_params(tmp_path / f"x{suffix}", sample())
    repo = nj.load_params((tmp_path / f"x{suffix}").rename(tmp_path / "misnamed.pt"))
    assert repo == sample()
    assert not repo["w"].flags.writeable


def test_metadata_survives_the_formats_that_have_room_for_it(tmp_path):
    noted = {"type": "nerv.BiasParam", "info": {7: {}, "7": [1, -2.5, True], "__pairs__": "é"}}
    source = tmp_path / "start.nerv"
    nj.save_params(source, sample().with_metadata({"w": noted}))
    for suffix in (".orbax", ".safetensors", ".npz", ".nerv"):
        nj.convert(source, source := tmp_path / f"next{suffix}")
        assert nj.load_params(source).metadata["w"] == noted


def test_metadata_that_is_no_json_is_refused(tmp_path):
    with pytest.raises(errors.FormatError, match="set"):
        nj.save_params(tmp_path / "x", sample().with_metadata({"w": {"tags": {1}}}))


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("x.nerv", {"w": ramp(2, dtype="f8")}, "float32, not float64"),
        ("x.nerv", {"w": ramp(2, 2, 2)}, "two axes"),
        ("x.nerv", {"w": np.array([0x7FC00001], "u4").view("f4")}, "NaN with a payload"),
        ("x.bin", {"w": ramp(2, dtype=ml_dtypes.bfloat16)}, "bfloat16"),
        ("x.safetensors", {"w": np.array(["yes"])}, "<U3"),
        ("x.orbax", {"w": np.array(["yes"])}, "<U3"),
        ("x.msgpack", {"w": np.array(["yes"])}, "<U3"),
    ],
)
def test_a_refusal_names_the_id_and_the_cause(tmp_path, name, values, cause):
    with pytest.raises(errors.FormatError, match=f"{name}.*'w'.*{cause}"):
        nj.save_params(tmp_path / name, values)
    assert not list(tmp_path.iterdir())


def test_numpy_opens_our_npz(tmp_path):
    values = dict(sample()) | {"text": np.array(["läuft"]), "day": np.array("2016-03-01", "M8[D]")}
    nj.save_params(tmp_path / "x.npz", nj.ParamRepo(values, {"w": {"type": "t"}}))
    with np.load(tmp_path / "x.npz") as archive:
        assert bits(archive) == bits(values) == bits(nj.load_params(tmp_path / "x.npz"))


def test_safetensors_and_we_read_each_other(tmp_path):
    from safetensors.numpy import load_file, save_file

    values = dict(sample()) | {
        "half": ramp(3, dtype=ml_dtypes.bfloat16),
        "odd": ramp(3, dtype="u1"),
    }
    nj.save_params(tmp_path / "ours.safetensors", values)
    save_file(values, tmp_path / "theirs.safetensors", metadata={"format": "pt"})
    assert bits(load_file(tmp_path / "ours.safetensors")) == bits(values)
    assert bits(nj.load_params(tmp_path / "theirs.safetensors")) == bits(values)


@pytest.mark.parametrize("chunk_bytes", [1 << 30, 20])
def test_flax_and_we_read_each_other(tmp_path, monkeypatch, chunk_bytes):
    from flax import serialization

    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", chunk_bytes)
    monkeypatch.setattr(msgpack, "_CHUNK_BYTES", chunk_bytes)
    dense = {"kernel": ramp(3, 4), "bias": ramp(4, dtype=ml_dtypes.bfloat16)}
    tree = {"params": {"dense": dense}, "step": 7, "pair": (np.float32(2), 1j), "no": None}
    (tmp_path / "theirs").write_bytes(serialization.to_bytes(tree | {"name": "run"}))
    with pytest.warns(errors.NervWarning, match="skipped 'name'"):
        repo = nj.load_params(tmp_path / "theirs")
    numbers = {"step": np.array(7), "pair/0": np.float32(2), "pair/1": np.array(1j)}
    assert bits(repo) == bits({f"params/dense/{k}": v for k, v in dense.items()} | numbers)
    nj.save_params(tmp_path / "ours.msgpack", repo)
    back = serialization.msgpack_restore((tmp_path / "ours.msgpack").read_bytes())
    assert bits(back["params"]["dense"]) == bits(dense)


def test_a_marian_file_has_the_documented_layout(tmp_path):
    nj.save_params(tmp_path / "x.bin", {"W": ramp(1, 2)})
    header = struct.pack("<6Q", 1, 1, 2, 0x404, 2, 256) + b"W\0" + struct.pack("<2iQ", 1, 2, 190)
    data = ramp(2).tobytes()
    assert (tmp_path / "x.bin").read_bytes() == header.ljust(256, b"\0") + data.ljust(256, b"\0")


@pytest.mark.parametrize(("at", "byte", "cause"), [(0, 2, "encrypted"), (25, 0x0C, "packed")])
def test_marian_files_of_other_kinds_are_refused(tmp_path, at, byte, cause):
    nj.save_params(tmp_path / "x.bin", {"W": ramp(1, 2)})
    data = bytearray((tmp_path / "x.bin").read_bytes())
    data[at] = byte
    (tmp_path / "x.bin").write_bytes(data)
    with pytest.raises(errors.FormatError, match=cause):
        nj.load_params(tmp_path / "x.bin")


def test_several_files_load_as_one_repo(tmp_path):
    first, second = tmp_path / "a.nerv", tmp_path / "b.npz"
    nj.save_params(first, sample(), ids=["w", "none"])
    nj.save_params(second, sample(), ids=["layer/*", "none"])
    assert nj.load_params([first, second], ["w", "layer/*"]) == sample().remove("none")
    with pytest.raises(errors.ParamError, match=r"'none'.*a\.nerv.*b\.npz"):
        nj.load_params([first, second])
    with pytest.raises(KeyError, match="Did you mean 'none'"):
        nj.load_params(first, "nonne")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_target_is_replaced_only_on_request(tmp_path, suffix):
    path = tmp_path / f"x{suffix}"
    nj.save_params(path, sample())
    with pytest.raises(FileExistsError, match="--overwrite"):
        nj.save_params(path, {"v": ramp(1)})
    nj.convert(path, path, select="w", overwrite=True)
    assert nj.load_params(path) == sample().select("w")


def test_a_folder_of_other_things_is_never_replaced(tmp_path):
    nj.save_params(tmp_path / "steps" / "1", sample())
    (tmp_path / "thesis.tex").write_text("mine")
    for folder in (tmp_path, tmp_path / "steps"):
        with pytest.raises(FileExistsError, match="never replaced"):
            nj.save_params(folder, sample(), overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["steps", "thesis.tex"]


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("ckpt", "orbax"),
        ("ckpt.10", "orbax"),
        ("lr0.5", "orbax"),
        ("A.NPZ", "npz"),
        ("a.tar.gz", "paddle-tar"),
    ],
)
def test_the_suffix_chooses_the_format(name, format):
    assert registry.name_for_target(name, None) == format


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: nj.save_params(d / "x.safetensor", sample()), "suffix"),
        (lambda d: nj.save_params(d / "x.h5", sample()), "suffix"),
        (lambda d: nj.save_params(d / "x.pt", sample()), "only read"),
        (lambda d: nj.save_params(d / "x", sample(), format="npy"), "Did you mean 'npz'"),
        (lambda d: nj.save_params(d / "x", {"a": {"b": ramp(1)}}), "tree_to_repo"),
        (lambda d: nj.save_params(d / "x", {"key": jax.random.key(0)}), "key_data"),
        (lambda d: nj.save_params(sample(), d / "x"), "takes a ParamRepo"),
        (lambda d: nj.save_model(d / "x", sample()), "takes a Model"),
        (lambda d: nj.load_params(d / "absent"), "no such file"),
        (lambda d: nj.load_params(d), "no format"),
    ],
)
def test_misuse_is_explained(tmp_path, call, message):
    with pytest.raises(nj.NervError, match=message):
        call(tmp_path)


@pytest.mark.parametrize("suffix", SUFFIXES[:-1])
def test_conversion_holds_one_array_at_a_time(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(arrays, "_BATCH_BYTES", 1)
    size = 1 << 20
    nj.save_params(tmp_path / "x.safetensors", {str(n): np.ones(size, "u1") for n in range(8)})
    nj.convert(tmp_path / "x.safetensors", tmp_path / f"imports{suffix}", select="0")
    tracemalloc.start()
    try:
        nj.convert(tmp_path / "x.safetensors", tmp_path / f"y{suffix}")
        assert size < tracemalloc.get_traced_memory()[1] < 3 * size
    finally:
        tracemalloc.stop()


def test_a_checkpoint_keeps_extra_data_and_is_written_from_a_thread(tmp_path):
    from nerv_jax.formats.orbax import open_checkpoint, write_repo

    extra = {"epoch": 3, "best": float("inf")}
    thread = threading.Thread(target=lambda: write_repo(tmp_path / "x", sample(), extra=extra))
    thread.start()
    thread.join()
    assert (open_checkpoint(tmp_path / "x").extra, nj.load_params(tmp_path / "x")) == (
        extra,
        sample(),
    )


def test_a_later_format_version_is_refused(tmp_path):
    nj.save_params(tmp_path / "x", sample())
    index = tmp_path / "x" / "nerv_jax.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"version": 2}))
    with pytest.raises(errors.FormatError, match=r"version 2.*Upgrade"):
        nj.load_params(tmp_path / "x")


def test_a_safetensors_files_own_metadata_survives_orbax(tmp_path):
    noted = {"format": "pt", "licence": "größe"}
    safetensors.numpy.save_file({"b": np.ones(2), "a": np.ones(1)}, tmp_path / "in", noted)
    nj.convert(tmp_path / "in", tmp_path / "orbax")
    nj.convert(tmp_path / "orbax", tmp_path / "out.safetensors")
    with safetensors.safe_open(tmp_path / "out.safetensors", "np") as file:
        assert file.metadata() == noted
