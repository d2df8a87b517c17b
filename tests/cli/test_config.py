import nerv_jax as nj

TOML = '[opt_config]\nalgorithm = "sgd"\nlearning_rate = 0.1\n'


def test_a_config_goes_round_the_three_spellings(cli, tmp_path):
    (tmp_path / "a").write_text(TOML)
    assert cli("config", tmp_path / "a", "--to", "binary", "--out", tmp_path / "b").status == 0
    assert nj.TrainerConfig.from_file(tmp_path / "b").opt_config.learning_rate == 0.1
    (tmp_path / "c").write_text(cli("config", tmp_path / "b", "--to", "text").out)
    assert cli("config", tmp_path / "c", "--to", "toml").out == TOML
    assert "exists" in cli("config", tmp_path / "a", "--out", tmp_path / "b").err


def test_other_messages_are_detected_and_unknown_fields_need_a_flag(cli, tmp_path):
    data = nj.ParameterConfig(name="w", size=2).to_proto_string()
    (tmp_path / "w").write_bytes(data + b"\xa0\x1f\x07")
    refused = cli("config", tmp_path / "w")
    assert (refused.status, "--drop-unknown" in refused.err) == (2, True)
    assert cli("config", tmp_path / "w", "--drop-unknown").out == 'name = "w"\nsize = 2\n'


def test_a_trainer_config_cut_short_does_not_pass_for_another_message(cli, tmp_path):
    (tmp_path / "cut").write_bytes(b"\x0a\x04\x0a\x02nn")
    (tmp_path / "empty.toml").write_bytes(b"")
    for name in ("cut", "empty.toml"):
        assert "required field 'opt_config'" in cli("config", tmp_path / name).err


def test_a_script_needs_its_flag_and_prints_to_stderr(cli, tmp_path):
    script = tmp_path / "net.conf"
    script.write_text("print('hello')\nsettings(batch_size=get_config_arg('n', int))")
    assert "--allow-script" in cli("config", script).err
    result = cli("config", script, "--allow-script", "--config-args", "n=7")
    assert nj.TrainerConfig.from_toml(result.out).opt_config.batch_size == 7
    assert result.err == "hello\n"
