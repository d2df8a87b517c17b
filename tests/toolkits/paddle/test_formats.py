import base64
import dataclasses
import io
import struct
import tarfile

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import ConfigError, FormatError, ParamError, TargetExistsError
from nerv_jax.toolkits.paddle.builder.network import build_network
from nerv_jax.toolkits.paddle.formats.pairing import paddle_model
from tests.support import random_params
from tests.toolkits.paddle.support import CLASSIFIER, config_of

WEIGHT = np.array([[1, 0, 2], [0, 0, 3]], np.float32)


def record(values, layout=0, dtype="<f4"):
    values = np.asarray(values, dtype)
    return struct.pack("<iIQ", layout, values.itemsize, values.size) + values.tobytes()


def fc_config(type="fc", **parameter):
    link = {"input_layer_name": "x", "input_parameter_name": "w"}
    return nj.ModelConfig(
        layers=[
            {"name": "x", "type": "data", "size": 2},
            {"name": "y", "type": type, "size": 3, "inputs": [link]},
        ],
        parameters=[{"name": "w", "size": 6, "dims": [2, 3], **parameter}],
        output_layer_names=["y"],
    )


def merged(config, data):
    return struct.pack("<q", len(config.to_proto_string())) + config.to_proto_string() + data


@pytest.fixture
def model(tmp_path):
    config = config_of(tmp_path, CLASSIFIER)
    return paddle_model(config, random_params(config.model_config.build()))


@pytest.mark.parametrize(
    "data",
    [record(WEIGHT), record(WEIGHT, dtype="<f8"), record(WEIGHT.T, layout=1)],
    ids=["plain", "double", "mkldnn"],
)
@pytest.mark.filterwarnings("ignore:.*narrowed from float64")
def test_a_pass_directory_takes_its_shapes_from_a_config(tmp_path, data):
    for name, content in {"w": data, "done": b"", "notes.txt": b"hello"}.items():
        (tmp_path / name).write_bytes(content)
    model = paddle_model(fc_config(learning_rate=2), tmp_path)
    assert model(np.eye(2)).tolist() == WEIGHT.tolist()
    assert nj.ParameterConfig.of(model.params, "w") == fc_config(learning_rate=2).parameters["w"]
    with pytest.raises(FormatError, match="paddle_model"):
        nj.load_model(tmp_path)


@pytest.mark.parametrize(
    ("layout", "indices"), [("csr", [0, 2, 3, 0, 2, 2]), ("csc", [0, 0, 1, 0, 1, 1, 3])]
)
def test_sparse_parameters_are_read_dense_and_written_sparse(tmp_path, layout, indices):
    config = fc_config(size=3, is_sparse=True, format=layout)
    data = merged(config, record([1, 2, 3]) + np.array(indices, "<i4").tobytes())
    (tmp_path / "a").write_bytes(data)
    model = nj.load_model(tmp_path / "a")
    assert model.params["w"].tolist() == WEIGHT.tolist()
    nj.save_model(tmp_path / "b.paddle", model)
    assert (tmp_path / "b.paddle").read_bytes() == data
    with pytest.raises(FormatError, match="room for 3 values, but 6"):
        nj.save_model(tmp_path / "c.paddle", dataclasses.replace(model, params={"w": WEIGHT + 1}))


def test_a_sparse_parameter_stays_sparse_in_training(tmp_path):
    model = paddle_model(fc_config(size=3, is_sparse=True), {"w": WEIGHT})
    assert np.count_nonzero(model.network.init(jax.random.key(0))["w"]) == 3
    gradient = jax.grad(lambda p: model.network.apply(p, [np.ones((1, 1, 2), "f")])[0][0].sum())
    tuned = {"w": WEIGHT - 0.5 * gradient(model.params)["w"]}
    nj.save_model(tmp_path / "a.paddle", dataclasses.replace(model, params=tuned))
    assert nj.load_params(tmp_path / "a.paddle")["w"].tolist() == [[0.5, 0, 1.5], [0, 0, 2.5]]
    dense = dataclasses.replace(model, network=fc_config().build())
    nj.save_model(tmp_path / "b.paddle", dense)
    assert nj.load_model(tmp_path / "b.paddle").params == model.params


@pytest.mark.parametrize(("name", "format"), [("pass-00000", "paddle"), ("m.paddle", None)])
def test_a_model_is_written_back(tmp_path, model, name, format):
    for _ in range(2):
        nj.save_model(tmp_path / name, model, format, overwrite=True)
    again = nj.load_model(tmp_path / name)
    assert (again.network, again.params, again.metadata) == (
        model.network,
        model.params,
        model.metadata,
    )
    assert nj.load_params(tmp_path / name) == model.params


@pytest.mark.parametrize(("name", "magic"), [("p.tar", b"_l"), ("p.tar.gz", b"\x1f\x8b")])
def test_a_tar_keeps_each_parameters_config(tmp_path, model, name, magic):
    nj.save_params(tmp_path / name, model.params)
    assert (tmp_path / name).read_bytes()[:2] == magic
    params = nj.load_params(tmp_path / name)
    assert params == model.params and params["_lstm.w0"].shape == (3, 12)
    assert nj.ParameterConfig.of(params, "_lstm.w0").dims == (3, 3, 4)
    assert nj.ParameterConfig.of(params, "table").is_static


def test_a_tar_repacked_by_hand_is_read_and_a_cut_one_refused(tmp_path):
    members = {"./w.protobuf": fc_config().parameters["w"].to_proto_string(), "./w": record(WEIGHT)}
    with tarfile.open(tmp_path / "p", "w") as tar:
        for name, data in (members | {"./._w.protobuf": b"\0\5", "./README": b""}).items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    assert nj.load_params(tmp_path / "p") == nj.ParamRepo({"w": WEIGHT})
    for length in (1100, 1540):
        (tmp_path / "cut").write_bytes((tmp_path / "p").read_bytes()[:length])
        with pytest.raises(FormatError, match="damaged or cut short"):
            nj.load_params(tmp_path / "cut")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (record(range(5)), "'w' has 5 values, but its config has size 6"),
        (record(WEIGHT)[:-4], "'w' should have 6 values in 40 bytes, but has room for 5 in 36"),
        (record(WEIGHT)[:10], "'w' has no parameter header"),
        (record(WEIGHT) + bytes(4), "room for 7|4 bytes follow"),
    ],
)
def test_a_wrong_size_names_the_parameter_and_both_sizes(tmp_path, data, cause):
    (tmp_path / "w").write_bytes(data)
    with pytest.raises(FormatError, match=cause):
        paddle_model(fc_config(), tmp_path)
    (tmp_path / "merged").write_bytes(merged(fc_config(), data))
    with pytest.raises(FormatError, match=cause):
        nj.load_model(tmp_path / "merged")


def test_parameters_must_fit_the_config():
    for params, cause in [({"v": WEIGHT}, "lacks 'w'"), ({"w": WEIGHT.T}, "Transpose it")]:
        with pytest.raises(ParamError, match=cause):
            paddle_model(fc_config(), params)


def test_a_model_that_cannot_run_still_gives_its_parameters(tmp_path):
    (tmp_path / "m").write_bytes(merged(fc_config("exconv"), record(WEIGHT)))
    assert nj.load_params(tmp_path / "m") == nj.ParamRepo({"w": WEIGHT})
    with pytest.raises(ConfigError, match=r"'y' \(exconv\)"):
        nj.load_model(tmp_path / "m")


def test_what_cannot_be_written_is_refused(tmp_path, model):
    for id in ("../w", "done"):
        with pytest.raises(FormatError, match="file name"):
            nj.save_params(tmp_path / "out", nj.ParamRepo({id: WEIGHT}), format="paddle")
    with pytest.raises(FormatError, match="no Paddle config"):
        nj.save_model(tmp_path / "out.paddle", nj.Model(model.network, model.params))
    with pytest.raises(FormatError, match="no longer that of its Paddle config"):
        nj.save_model(
            tmp_path / "out.paddle", dataclasses.replace(model, network=fc_config().build())
        )
    for name, content in {"w": record(WEIGHT), "thesis.tex": b"", "data.csv": b""}.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(TargetExistsError):
        nj.save_model(tmp_path, model, "paddle", overwrite=True)


def test_a_sparse_parameter_that_was_stored_as_a_plain_one_stays_sparse(tmp_path):
    config = fc_config(size=3, is_sparse=True)
    model = paddle_model(config, {"w": WEIGHT})
    plain = build_network(config, keep_zeros=False)
    nj.save_model(tmp_path / "old", nj.Model(plain, model.params, model.metadata))
    assert nj.load_model(tmp_path / "old").network == model.network != plain


def test_a_stored_network_that_would_fill_a_sparse_parameter_begins_no_run(tmp_path):
    config = fc_config(size=3, is_sparse=True)
    model = paddle_model(config, {"w": WEIGHT})
    nj.save_model(tmp_path / "new", nj.Model(model.network, model.params))
    assert nj.load_model(tmp_path / "new").network.objection is None
    nj.save_model(tmp_path / "old", nj.Model(build_network(config, keep_zeros=False), model.params))
    old, x = nj.load_model(tmp_path / "old"), np.ones((1, 2), "f")
    assert np.array_equal(old(x), model(x))
    trainer = nj.Trainer(old.network, nj.optim.sgd(0.1), loss=lambda y, t: (y - t) ** 2)
    batches = nj.batch_sequences([x], [np.ones((1, 3), "f")], batch_size=1)
    with pytest.raises(nj.errors.WiringError, match="fill the zeros of the sparse 'w'"):
        trainer.step(trainer.init(jax.random.key(0), old.params), next(iter(batches)))


def test_a_stored_cell_with_a_sparse_parameter_opens_with_an_objection(tmp_path):
    cell = {"input_layer_name": "x", "input_parameter_name": "w"}
    config = nj.ModelConfig(
        layers=[
            {"name": "x", "type": "data", "size": 2},
            {"name": "rnn", "type": "recurrent", "size": 2, "inputs": [cell]},
        ],
        parameters=[{"name": "w", "size": 2, "dims": [2, 2], "is_sparse": True}],
        output_layer_names=["rnn"],
    )
    plain = build_network(config, keep_zeros=False)
    notes = {"config": base64.b64encode(config.to_proto_string()).decode()}
    nj.save_model(tmp_path / "old", nj.Model(plain, {"w": np.eye(2, dtype="f")}, {"paddle": notes}))
    old = nj.load_model(tmp_path / "old").network
    assert old == plain and "sparse 'w'" in old.objection
