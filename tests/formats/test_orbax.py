import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import nerv_jax as nj
from nerv_jax import errors
from tests.formats.checkpoint_support import bits, ramp, sample


def save_stock(path, tree):
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(path, tree)


def test_stock_orbax_opens_our_checkpoint(tmp_path):
    nj.save_params(tmp_path / "x", sample())
    expected = bits(sample().remove("none"))
    with ocp.StandardCheckpointer() as standard, ocp.PyTreeCheckpointer() as plain:
        assert bits(standard.restore(tmp_path / "x")) == expected
        assert bits(plain.restore(tmp_path / "x")) == expected
        assert standard.metadata(tmp_path / "x").custom_metadata["nerv_jax"]["version"] == 1


def test_any_pytree_from_any_devices_is_read(tmp_path):
    mesh = jax.sharding.Mesh(jax.devices(), ("x",))
    spread = jax.device_put(ramp(8, 2), jax.sharding.NamedSharding(mesh, jax.P("x")))
    tree = {
        "params": {"w": spread, "half": jnp.ones(2, jnp.bfloat16)},
        "optimizer": optax.adam(0.1).init({"w": jnp.ones(2)}),
        "list": [np.array([2**40 + 5]), (ramp(1), None, {3: ramp(2)})],
        "step": 7,
        "key": jax.random.key(5),
        "name": "run",
    }
    save_stock(tmp_path / "x", tree)
    expected = {
        "params/w": ramp(8, 2),
        "params/half": np.ones(2, jnp.bfloat16),
        "optimizer/0/count": np.int32(0),
        "optimizer/0/mu/w": np.zeros(2, "f4"),
        "optimizer/0/nu/w": np.zeros(2, "f4"),
        "list/0": np.array([2**40 + 5]),
        "list/1/0": ramp(1),
        "list/1/2/3": ramp(2),
        "step": np.array(7),
        "key": np.array([0, 5], "u4"),
    }
    with pytest.warns(errors.NervWarning, match="skipped 'name'"):
        assert bits(nj.load_params(tmp_path / "x")) == bits(expected)
        assert bits(nj.load_params(tmp_path / "x", "list/1/2/3")) == bits({"list/1/2/3": ramp(2)})
        nj.convert(tmp_path / "x", tmp_path / "x.safetensors")
    assert bits(nj.load_params(tmp_path / "x.safetensors")) == bits(expected)


def test_a_list_at_the_top_is_read(tmp_path):
    save_stock(tmp_path / "x", [ramp(1), ramp(2)])
    assert bits(nj.load_params(tmp_path / "x", "1")) == bits({"1": ramp(2)})


def test_a_managers_folder_means_its_latest_step(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (9, 10):
            manager.save(step, args=ocp.args.StandardSave({"w": ramp(2) + step}))
    for path, step in [("", 10), ("9", 9), ("9/default", 9)]:
        assert bits(nj.load_params(tmp_path / path)) == bits({"w": ramp(2) + step})


def test_the_items_of_a_step_prefix_the_ids(tmp_path):
    items = {name: ocp.args.StandardSave({"w": ramp(2)}) for name in ("model", "ema")}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(**items, notes=ocp.args.JsonSave({"a": 1})))
    assert list(nj.load_params(tmp_path / "1")) == ["ema/w", "model/w"]


def test_the_v1_interface_and_flax_checkpoints_are_read(tmp_path):
    from flax.training import checkpoints
    from orbax.checkpoint import v1

    v1.save(tmp_path / "v1", {"a": {"w": ramp(2)}})
    checkpoints.save_checkpoint(tmp_path / "flax", {"a": {"w": ramp(2)}}, step=3)
    for name in ("v1", "flax"):
        assert bits(nj.load_params(tmp_path / name)) == bits({"a/w": ramp(2)})


def test_a_changed_byte_is_noticed(tmp_path):
    values = np.random.default_rng(0).random(5000, np.float32)
    nj.save_params(tmp_path / "x", {"w": values})
    piece = values[100:104].tobytes()
    (file,) = [f for f in tmp_path.rglob("*") if f.is_file() and piece in f.read_bytes()]
    file.write_bytes(file.read_bytes().replace(piece, bytes(16)))
    with pytest.raises(errors.FormatError, match="checksum of 'w'"):
        nj.load_params(tmp_path / "x")


@pytest.mark.parametrize("save", [nj.save_params, save_stock])
def test_a_lost_or_halved_file_gives_an_error_or_the_right_values(tmp_path, save):
    values = {"w": np.random.default_rng(0).random(5000, np.float32), "b": ramp(2)}
    save(tmp_path / "x", values)
    refusals = 0
    for file in sorted(f for f in (tmp_path / "x").rglob("*") if f.is_file()):
        data = file.read_bytes()
        for damage in (lambda: file.write_bytes(data[: len(data) // 2]), file.unlink):  # noqa: B023
            damage()
            try:
                assert bits(nj.load_params(tmp_path / "x")) == bits(values)
            except errors.FormatError as error:
                assert str(tmp_path / "x") in str(error)
                refusals += 1
        file.write_bytes(data)
    assert refusals >= 6


def test_many_small_arrays_that_compress_well_are_not_taken_for_damage(tmp_path):
    repo = nj.ParamRepo({f"bias{n}": np.zeros(256, np.float32) for n in range(100)})
    nj.save_params(tmp_path / "x", repo)
    assert nj.load_params(tmp_path / "x") == repo
