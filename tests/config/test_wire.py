import pickle
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2
from hypothesis import given
from hypothesis import strategies as st

import nerv_jax as nj
from nerv_jax.config import schema
from nerv_jax.config.conversion import read_config
from nerv_jax.config.view import parse, view_of
from nerv_jax.errors import ConfigError
from tests import conformance


def sized(number, payload):
    assert number < 16 and len(payload) < 128
    return bytes([number * 8 + 2, len(payload)]) + payload


SGD = sized(4, b"sgd")
DOUBLE_RATE = SGD + b"\x39" + struct.pack("<d", 0.1)
FLOAT_RATE = SGD + b"\x3d" + struct.pack("<f", 0.1)
UNKNOWN = b"\xa0\x1f\x07"  # field 500 = 7


def test_the_compiled_schema_matches_the_proto_file(tmp_path):
    folder = Path(schema.__file__).parent
    fresh = tmp_path / "schema.desc"
    # In this process, its protobuf would share a lock with SentencePiece 0.2.0's, and spoil it.
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{folder}"]
    subprocess.run([*protoc, f"--descriptor_set_out={fresh}", "schema.proto"], check=True)
    read = descriptor_pb2.FileDescriptorSet.FromString
    assert read(fresh.read_bytes()) == read((folder / "schema.desc").read_bytes())


@pytest.mark.parametrize(("data", "era"), [(DOUBLE_RATE, "double"), (FLOAT_RATE, "float")])
def test_both_eras_are_read_and_written(data, era):
    config = nj.OptimizationConfig.from_proto_string(data)
    assert (config.learning_rate, config.era) == (0.1, era)
    assert config.replace().to_proto_string() == data
    assert config.to_proto_string("float") == FLOAT_RATE
    assert config.to_proto_string("double") == DOUBLE_RATE
    assert nj.OptimizationConfig.from_toml(config.to_toml()).to_proto_string() == data
    assert nj.OptimizationConfig.from_text(config.to_text()).to_proto_string() == data


def test_widths_may_be_mixed():
    config = nj.OptimizationConfig.from_proto_string(DOUBLE_RATE + b"\x45" + struct.pack("<f", 2))
    assert (config.learning_rate, config.learning_rate_decay_a) == (0.1, 2.0)


def test_our_own_fields_stay_double_in_the_float_era():
    config = nj.OptimizationConfig.from_proto_string(FLOAT_RATE).replace(clip_norm=1 + 1e-12)
    assert nj.OptimizationConfig.from_proto_string(config.to_proto_string()) == config


@pytest.mark.parametrize("era", ["float", "double"])
def test_a_packed_list_takes_its_width_from_other_fields(era):
    layer = {"name": "n", "type": "nce", "coeff": 1, "neg_sampling_dist": [0.25, 0.75]}
    data = nj.ModelConfig(layers=[layer]).to_proto_string(era)
    assert struct.pack("<2f" if era == "float" else "<2d", 0.25, 0.75) in data
    assert nj.ModelConfig.from_proto_string(data).layers[0].neg_sampling_dist == (0.25, 0.75)


def test_a_renumbered_message_keeps_its_old_numbers():
    old_spp = sized(1, b"max") + b"\x10\x02\x18\x03\x20\x08"
    link = sized(1, b"x") + sized(12, old_spp)
    data = sized(1, b"nn") + sized(2, sized(1, b"s") + sized(2, b"spp") + sized(5, link))
    model = nj.ModelConfig.from_proto_string(data)
    spp = model.layers[0].inputs[0].spp_conf
    assert (spp.pool_type, spp.pyramid_height, spp.channels, spp.img_size) == ("max", 2, 3, 8)
    assert nj.ModelConfig.from_text(model.to_text()).to_proto_string() == data


@pytest.mark.parametrize("inner", [DOUBLE_RATE, FLOAT_RATE])
def test_unknown_fields_survive_in_binary_and_stop_the_other_spellings(inner):
    config = nj.TrainerConfig.from_proto_string(sized(3, inner + UNKNOWN))
    assert config.optimization_config.to_proto_string() == inner + UNKNOWN
    assert UNKNOWN in config.override(["batch_size=3"]).replace(seed=1).to_proto_string()
    assert UNKNOWN in config.replace(opt_config=config.opt_config).to_proto_string()
    for spell in (config.to_text, config.to_toml):
        with pytest.raises(ConfigError, match=r"opt_config\.500"):
            spell()
    assert "opt_config.500" in str(config)
    assert config.without_unknown_fields().to_proto_string() == sized(3, inner)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "'algorithm', 'learning_rate'"),
        (SGD, "required field 'learning_rate'"),
        (DOUBLE_RATE[:-1], "field 7 runs past the end at byte 5"),
        (SGD + b"\x38\x01", "learning_rate has the wrong wire type"),
        (b"\x00", "impossible field tag at byte 0"),
        (b"\xff" * 20, "does not end"),
    ],
)
def test_bad_bytes_are_an_error(data, cause):
    with pytest.raises(ConfigError, match=cause):
        nj.OptimizationConfig.from_proto_string(data)


@given(st.binary(max_size=12), st.integers(0, 16))
def test_damage_gives_a_config_or_a_config_error(noise, position):
    data = sized(3, DOUBLE_RATE)
    data = data[:position] + noise + data[position:]
    try:
        config = nj.TrainerConfig.from_proto_string(data)
    except ConfigError as error:
        assert "TrainerConfig" in str(error)
    else:
        assert nj.TrainerConfig.from_proto_string(config.replace().to_proto_string()) == config


@pytest.mark.parametrize("depth", [40, 2000])
def test_nesting_is_limited_in_every_spelling(depth):
    text = 'type: "a" sub_data_configs {' * depth + 'type: "a"' + "}" * depth
    toml = "sub_data_configs = [{" * depth + "}]" * depth
    message = part = schema.message_class("DataConfig")(type="a")
    for _ in range(40):
        part = part.sub_data_configs.add(type="a")
    for spelling, content in {
        "text": text,
        "toml": toml,
        "binary": message.SerializeToString(),
    }.items():
        with pytest.raises(ConfigError, match="more than 32 deep"):
            parse(spelling, content, "DataConfig", "deep")


def test_size_is_limited(monkeypatch, tmp_path):
    monkeypatch.setattr(schema, "MAX_BYTES", 1 << 20)
    (tmp_path / "big.toml").write_text("#" * (1 << 21))
    with pytest.raises(ConfigError, match=r"big\.toml: more than 1 MiB"):
        nj.TrainerConfig.from_file(tmp_path / "big.toml")
    with pytest.raises(ConfigError, match="more than 1 MiB"):
        nj.TrainerConfig.from_proto_string(bytes(1 << 21))


def fill_randomly(message, random, depth=0):
    for field in message.DESCRIPTOR.fields:
        is_old = schema.FIRST_OLD_FIELD <= field.number < schema.FIRST_OWN_FIELD
        skipped = is_old or field.name == "format_version" or depth > 3 or random.random() < 0.4
        if skipped and not schema.is_required(field):
            continue
        target = getattr(message, field.name)
        if field.message_type:
            part = target.add() if schema.is_repeated(field) else target
            part.SetInParent()
            fill_randomly(part, random, depth + 1)
            continue
        choices = {
            field.CPPTYPE_STRING: [b"", "词 \"'\\\n#=".encode(), b"\xff\x00", b'{"b": 1}', b"{ }"],
            field.CPPTYPE_BOOL: [False, True],
            field.CPPTYPE_DOUBLE: [0.0, -0.0, 0.1, 1e-30, float("inf"), random.random()],
            field.CPPTYPE_FLOAT: [0.1, 3e38, random.random()],
            field.CPPTYPE_UINT64: [0, 2**64 - 1],
            field.CPPTYPE_UINT32: [0, 2**32 - 1],
        }
        value = random.choice(choices.get(field.cpp_type, [0, -(2**31), 7]))
        if schema.is_repeated(field):
            target.extend([value, value])
        else:
            setattr(message, field.name, value)


@given(st.randoms(use_true_random=True), st.sampled_from(["float", "double"]))
def test_every_round_trip_keeps_every_byte(random, era):
    raw = schema.message_class("TrainerConfig", raw=True)()
    fill_randomly(raw, random)
    data = view_of(schema.recast(raw, raw=False)).to_proto_string(era)
    config = nj.TrainerConfig.from_proto_string(data)
    assert nj.TrainerConfig.from_toml(config.to_toml()).to_proto_string() == data
    assert nj.TrainerConfig.from_text(config.to_text()).to_proto_string() == data
    assert pickle.loads(pickle.dumps(config)).replace().to_proto_string() == data


@pytest.mark.parametrize("case", conformance.cases("paddle", "configs"))
def test_paddles_configs(case):
    folder, kind = conformance.folder("paddle"), case["message"]
    data = (folder / case["binary"]).read_bytes()
    config = read_config(folder / case["binary"], kind)
    assert config.to_proto_string() == config.replace().to_proto_string() == data
    assert read_config(folder / case["text"], kind).to_proto_string(case["era"]) == data
    assert parse("toml", config.to_toml(), kind, "toml").to_proto_string() == data
    assert parse("text", config.to_text(), kind, "text").to_proto_string() == data
    assert read_config(folder / case["binary"]) == config
    assert read_config(folder / case["text"]) == read_config(folder / case["text"], kind)
