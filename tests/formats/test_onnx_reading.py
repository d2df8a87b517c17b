"""An ONNX file is data: what it may name, how large it may be, and what damage does."""

import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from nerv_jax import errors
from nerv_jax.formats.onnx import reading
from nerv_jax.formats.onnx.reading import read_onnx

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def graph(nodes=(), tensors=()):
    return helper.make_graph(nodes, "g", [], [], tensors)


def saved(path, nodes=(), tensors=()):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(helper.make_model(graph(nodes, tensors)).SerializeToString())
    return path


def external(location, dims=(2, 3), **more):
    tensor = onnx.TensorProto(name="w", data_type=1, dims=dims, data_location="EXTERNAL")
    for key, value in {"location": location, **more}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def test_external_weights_are_joined_wherever_they_are_named(tmp_path):
    (tmp_path / "w.bin").write_bytes(b"skip" + VALUES.tobytes() + b"more")
    tensor = external("w.bin", offset=4)
    inner = graph([helper.make_node("Constant", [], ["c"], value=tensor)])
    branch = helper.make_node("If", ["x"], ["y"], then_branch=inner)
    model = read_onnx(saved(tmp_path / "m.onnx", [branch], [tensor]))
    for own in (
        model.graph.initializer[0],
        model.graph.node[0].attribute[0].g.node[0].attribute[0].t,
    ):
        np.testing.assert_array_equal(numpy_helper.to_array(own), VALUES)


@pytest.mark.parametrize("location", ["../w.bin", "{outside}/w.bin", "link.bin", "up/w.bin"])
def test_nothing_outside_the_folder_is_read(tmp_path, location):
    (tmp_path / "w.bin").write_bytes(VALUES.tobytes())
    path = saved(tmp_path / "in/m.onnx", tensors=[external(location.format(outside=tmp_path))])
    (tmp_path / "in/link.bin").symlink_to(tmp_path / "w.bin")
    (tmp_path / "in/up").symlink_to(tmp_path)
    with pytest.raises(errors.FormatError, match="leads out of its folder"):
        read_onnx(path)


def test_a_download_cache_of_links_opens(tmp_path):
    saved(tmp_path / "blobs/1", tensors=[external("m.data")])
    (tmp_path / "blobs/2").write_bytes(VALUES.tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/m.onnx").symlink_to("../blobs/1")
    (tmp_path / "snapshot/m.data").symlink_to("../blobs/2")
    assert read_onnx(tmp_path / "snapshot/m.onnx").graph.initializer[0].raw_data == VALUES.tobytes()


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (external("gone.bin"), "no such file. Copy that file"),
        (external("w.bin", offset=8), "needs 24 bytes and 16 are left"),
        (external("w.bin", offset=-1), "starts outside"),
        (external("w.bin", length=20), "has 20 bytes and needs 24"),
        (external("w.bin", dims=[2**20, 2**20]), "more than 2 GiB"),
        (onnx.TensorProto(name="w", data_type=1, dims=[2**40]), "'w': it has 0 values"),
        (onnx.TensorProto(name="w", data_type=1, dims=[-1]), "not a short list of sizes"),
        (onnx.TensorProto(name="w", data_type=99), "knows no type 99"),
    ],
)
def test_a_tensor_must_be_backed(tmp_path, tensor, message):
    (tmp_path / "w.bin").write_bytes(VALUES.tobytes())
    with pytest.raises(errors.NervError, match=message):
        read_onnx(saved(tmp_path / "m.onnx", tensors=[tensor]))


def test_nesting_and_nodes_have_limits(tmp_path, monkeypatch):
    nodes = []
    for _ in range(reading.MAX_NESTING):
        nodes = [helper.make_node("If", ["x"], ["y"], then_branch=graph(nodes))]
    allowed = saved(tmp_path / "a.onnx", nodes)
    read_onnx(allowed)
    nodes = [helper.make_node("If", ["x"], ["y"], then_branch=graph(nodes))]
    with pytest.raises(errors.FormatError, match="more than 16 deep"):
        read_onnx(saved(tmp_path / "b.onnx", nodes))
    monkeypatch.setattr(reading, "MAX_NODES", 15)
    with pytest.raises(errors.FormatError, match="more than 15 nodes"):
        read_onnx(allowed)


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole = saved(tmp_path / "m.onnx", tensors=[numpy_helper.from_array(VALUES, "w")]).read_bytes()
    for length in range(3, len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        with pytest.raises(errors.FormatError, match=r"m\.onnx is damaged or cut short"):
            read_onnx(tmp_path / "m.onnx")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(3, 80), st.integers(0, 255))
def test_a_changed_byte_gives_whole_tensors_or_a_refusal(tmp_path_factory, place, byte):
    path = tmp_path_factory.getbasetemp() / "changed.onnx"
    nodes = [helper.make_node("Relu", ["w"], ["y"], "act")]
    data = bytearray(saved(path, nodes, [numpy_helper.from_array(VALUES, "w")]).read_bytes())
    data[place % len(data)] = byte
    path.write_bytes(data)
    try:
        tensors = read_onnx(path).graph.initializer
    except errors.FormatError as error:
        assert "changed.onnx" in str(error)
    else:
        assert all(numpy_helper.to_array(own).shape == tuple(own.dims) for own in tensors)


def test_other_files_and_a_missing_package_are_named(tmp_path, monkeypatch):
    (tmp_path / "a.onnx").write_text("version https://git-lfs")
    with pytest.raises(errors.FormatError, match="Git LFS pointer"):
        read_onnx(tmp_path / "a.onnx")
    np.savez(tmp_path / "b.npz", w=VALUES)
    with pytest.raises(errors.FormatError, match="is no ONNX file"):
        read_onnx(tmp_path / "b.npz")
    path = saved(tmp_path / "m.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(errors.UsageError, match=r"pip install 'nerv-jax\[onnx\]'"):
        read_onnx(path)
