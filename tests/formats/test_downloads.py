import json

import numpy as np
import orbax.checkpoint as ocp
import pytest

import nerv_jax as nj
from nerv_jax import errors
from tests.formats.checkpoint_support import bits, ramp

ARRAYS = {"a.weight": ramp(2, 3), "b.weight": ramp(4)}
SHARDS = {id: f"model-0000{k}-of-00002.safetensors" for k, id in enumerate(ARRAYS, start=1)}


def sharded(folder, files=SHARDS):
    for id, name in SHARDS.items():
        nj.save_params(folder / name, {id: ARRAYS[id]})
    (folder / "config.json").write_text("{}")
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return index


def test_shards_open_by_folder_index_or_cache_entry(tmp_path):
    index = sharded(tmp_path / "snapshots/abc1")
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs/main").write_text("abc1")
    for path in (index, index.parent, tmp_path):
        assert bits(nj.load_params(path)) == bits(ARRAYS)
    assert list(nj.load_params(index, "b.*")) == ["b.weight"]
    index.unlink()
    with pytest.raises(errors.FormatError, match=r"no \*\.index\.json"):
        nj.load_params(index.parent)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone.safetensors", "not in its folder"),
        ("../other.safetensors", "must lie beside it"),
        (SHARDS["b.weight"], "which lacks it"),
        ("model.safetensors.index.json", "an index and no shard"),
        (None, "damaged"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, name, message):
    with pytest.raises(nj.NervError, match=message):
        nj.load_params(sharded(tmp_path, {"a.weight": name}))


def test_hdf5_shards_may_drop_the_models_name(tmp_path):
    h5py = pytest.importorskip("h5py")
    arrays = {"bert/a/kernel:0": ramp(2), "bert/b/kernel:0": ramp(3)}
    files = {id: f"tf_model-{n}-of-2.h5" for n, id in enumerate(arrays)}
    for id, name in files.items():
        with h5py.File(tmp_path / name, "w") as file:
            file[id.removeprefix("bert/")] = arrays[id]
    (tmp_path / "tf_model.h5.index.json").write_text(json.dumps({"weight_map": files}))
    assert bits(nj.load_params(tmp_path)) == bits(arrays)


def test_a_folder_means_its_usual_or_its_only_file(tmp_path):
    nj.save_params(tmp_path / "best.npz", ARRAYS)
    assert bits(nj.load_params(tmp_path)) == bits(ARRAYS)
    nj.save_params(tmp_path / "last.npz", ARRAYS)
    with pytest.raises(errors.FormatError, match=r"'best\.npz', 'last\.npz'\. Name one"):
        nj.load_params(tmp_path)
    nj.save_params(tmp_path / "model.safetensors", {"w": ramp(1)})
    assert list(nj.load_params(tmp_path)) == ["w"]
    with pytest.raises(nj.NervError):
        nj.save_params(tmp_path, ARRAYS, overwrite=True)


def test_a_managers_steps_may_have_any_prefix(tmp_path):
    options = ocp.CheckpointManagerOptions(step_prefix="lstm2-v1.5")
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in (9, 10):
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(1, step)}))
    (tmp_path / "logs20").mkdir()
    assert nj.load_params(tmp_path)["w"].tolist() == [10]
