import gzip

import pytest

import nerv_jax as nj
from nerv_jax.errors import ConfigError, MissingKeyError, UsageError

TOML = """
[model_config]
parameters = [{ name = "w", size = 6, dims = [2, 3] }, { name = "b", size = 3, momentum = 0 }]

[opt_config]
learning_rate = 1
"""
CONFIG = nj.TrainerConfig.from_toml(TOML)


def test_fields_are_attributes_with_defaults_and_presence():
    parameters = CONFIG.model_config.parameters
    assert list(parameters) == ["w", "b"]
    assert isinstance(parameters["w"], nj.ParameterConfig)
    assert (parameters["w"].dims, parameters["w"].initial_std) == ((2, 3), 0.01)
    assert parameters["b"].has("momentum") and not parameters["w"].has("momentum")
    assert (CONFIG.format_version, CONFIG.run.epochs, CONFIG.text.unit) == (1, 10, "word")
    assert CONFIG.optimization_config == CONFIG.opt_config
    assert not CONFIG.has("run")
    with pytest.raises(MissingKeyError, match=r"no parameter 'ww'\. Did you mean 'w'"):
        parameters["ww"]
    with pytest.raises(AttributeError, match="Did you mean 'learning_rate'"):
        _ = CONFIG.opt_config.learningrate


def test_views_are_immutable_and_replace_copies():
    with pytest.raises(AttributeError, match="immutable"):
        CONFIG.opt_config.learning_rate = 2
    with pytest.raises(TypeError):
        CONFIG.model_config.parameters["w"] = None
    slower = CONFIG.replace(optimization_config=CONFIG.opt_config.replace(learning_rate=0.5))
    assert (slower.opt_config.learning_rate, CONFIG.opt_config.learning_rate) == (0.5, 1)
    assert not CONFIG.replace(model_config=None).has("model_config")
    model = CONFIG.model_config
    frozen = model.replace(
        parameters={**model.parameters, "w": model.parameters["w"].replace(is_static=True)}
    )
    assert [p.is_static for p in frozen.parameters.values()] == [True, False]
    assert len({CONFIG, CONFIG.replace(), slower}) == 2


def test_all_four_classes_go_through_proto_strings():
    model = CONFIG.model_config
    for view in (CONFIG, model, CONFIG.optimization_config, model.parameters["w"]):
        assert type(view).from_proto_string(view.to_proto_string()) == view
    with pytest.raises(UsageError, match="takes bytes"):
        nj.TrainerConfig.from_proto_string("config.bin")


@pytest.mark.parametrize(
    "data",
    [
        CONFIG.to_proto_string(),
        CONFIG.to_text().encode(),
        b"# a comment\r\n" + CONFIG.to_text().replace("\n", "\r\n").encode(),
        TOML.encode("utf-8-sig"),
        TOML.encode("utf-16"),
        gzip.compress(TOML.encode(), mtime=0),
    ],
    ids=["binary", "text", "crlf", "bom", "utf-16", "gzip"],
)
def test_a_file_is_known_by_its_content(tmp_path, data):
    (tmp_path / "config.conf").write_bytes(data)
    assert nj.TrainerConfig.from_file(tmp_path / "config.conf") == CONFIG


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TOML + "lerning_rate = 2", "'opt_config.lerning_rate'. Did you mean 'learning_rate'"),
        (TOML + "hidden = 2", "Did you mean 'model_config.language_model.hidden'"),
        (TOML + 'batch_size = "2"', "opt_config.batch_size must be a whole number"),
        (TOML + "batch_size = true", "batch_size must be a whole number"),
        (TOML + "chunk_size = -1", "from 0 to 4294967295, not -1"),
        (TOML + "method = 3", "method must be text"),
        (TOML + 'frozen = "w"', "frozen must be a list"),
        (TOML + "batch_size 2", "line 7"),
        ("format_version = 2\nnew_key = 1", "format_version is 2.*Upgrade"),
        ("format_version: 2\nnew_key: 1", "format_version is 2.*Upgrade"),
        ("seed = 1", "required field 'opt_config'"),
        ("opt_config {\n learning_rate: fast\n}", "line 2"),
        ("opt_config {\n\n batchsize: 1\n}", "line 3.*Did you mean 'batch_size'"),
        ("opt_config {\n learning_rate: 1\n", "line 2"),
        ("opt_config { learning_rate: 1 }", "'opt_config.algorithm'"),
        ('model_config { type: "nn" layers { name: "a" } }', r"'model_config.layers\[0\].type'"),
    ],
)
def test_errors_name_the_file_and_the_place(tmp_path, content, cause):
    (tmp_path / "bad").write_text(content)
    with pytest.raises(ConfigError, match=f"bad.*{cause}"):
        nj.TrainerConfig.from_file(tmp_path / "bad")


def test_override_takes_full_partial_and_bare_keys():
    settings = ["opt_config.learning_rate=.5", "language_model.hidden=300", "tied=True"]
    config = CONFIG.override([*settings, "unit=char", "frozen=a.*,b", "vocabulary_file=1=2"])
    model = config.model_config.language_model
    assert (config.opt_config.learning_rate, model.hidden, model.tied) == (0.5, 300, True)
    assert (config.text.unit, config.text.vocabulary_file) == ("char", "1=2")
    assert config.opt_config.frozen == ("a.*", "b")
    assert config.model_config.parameters == CONFIG.model_config.parameters


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("hiden=3", "Did you mean 'hidden'"),
        ("hidden", "no '='"),
        ("hidden=big", "hidden must be a whole number"),
        ("files=a", "could be 'data_config.files', 'test_data_config.files'"),
        ("format_version=2", "Upgrade"),
    ],
)
def test_a_bad_override_is_explained(setting, cause):
    with pytest.raises(ConfigError, match=cause):
        CONFIG.override([setting])


def test_a_model_must_be_described_once():
    with pytest.raises(ConfigError, match="it has none"):
        CONFIG.model_config.build()
    with pytest.raises(ConfigError, match="it has language_model and graph"):
        nj.ModelConfig(language_model={}, graph={}).build()
