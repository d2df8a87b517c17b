import dataclasses

import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.errors import FormatError, NervWarning
from nerv_jax.toolkits.translation.model.archive import model_arrays
from nerv_jax.toolkits.translation.model.network import Architecture, s2s_key
from tests.support import assert_close, random_params
from tests.toolkits.translation.support import (
    TARGET_WORDS,
    E,
    H,
    Plain,
    make_weights,
    without,
    write_model,
)

SOURCE, TARGET = [4, 9, 1, 2, 0], [7, 3, 12, 0]


def tied(weights):
    return without(weights, "Wemb_dec", "ff_logit_W")


def score(model):
    return -model(SOURCE, TARGET).sum()


def assert_same_model(first, second):
    assert first.network == second.network
    assert first.params == second.params


@pytest.mark.parametrize(
    "weights",
    [
        make_weights("amun"),
        tied(make_weights("nematus", transitions=2, source_words=TARGET_WORDS)),
        make_weights(transitions=1),
    ],
    ids=["amun", "nematus-deep-tied", "deep"],
)
def test_a_variant_is_told_from_its_keys_and_follows_the_equations(tmp_path, weights):
    model = nj.load_model(write_model(tmp_path, weights))
    assert set(model.params) == set(weights) - {"decoder_c_tt"} == set(model.network.param_shapes)
    assert "fused loss" in model.network.schedule()
    assert_close(score(model), Plain(weights).forced(SOURCE, TARGET)[0])


def test_storage_and_training_state_make_no_difference(tmp_path):
    weights = make_weights()
    odd = {key: np.asfortranarray(value.astype(">f8")) for key, value in weights.items()}
    odd |= {"uidx": np.array(3), "history_errs": np.zeros(0), "adam_Wemb_mean": weights["Wemb"]}
    plain = nj.load_model(write_model(tmp_path, weights))
    assert_same_model(nj.load_model(write_model(tmp_path, odd, "odd.npz")), plain)


def test_marians_s2s_keys_stay_the_ids(tmp_path):
    weights = without(make_weights("amun"), "decoder_c_tt")
    renamed = {s2s_key(key): value for key, value in weights.items()}
    assert {"encoder_bi_r_Ux", "decoder_cell2_Wx", "decoder_ff_logit_l1_b2"} < set(renamed)
    model = nj.load_model(write_model(tmp_path, renamed, marian="type: s2s"))
    assert set(model.params) == set(renamed)
    assert_close(score(model), Plain(weights).forced(SOURCE, TARGET)[0])


def test_weight_normalisation_is_folded_into_the_matrices(tmp_path):
    weights, rng = make_weights(), np.random.default_rng(0)
    matrices = {k for k, v in weights.items() if v.ndim == 2} - {"Wemb", "Wemb_dec", "ff_logit_W"}
    scales = {f"{k}_wns": rng.uniform(0.5, 2, weights[k].shape[1]) for k in sorted(matrices)}
    model = nj.load_model(write_model(tmp_path, weights | scales))
    for key in matrices:
        norms = np.sqrt((weights[key] ** 2).sum(0) + 1e-5)
        assert_close(model.params[key], weights[key] / norms / scales[f"{key}_wns"])
    with pytest.raises(FormatError, match=rf"'encoder_U_wns' is missing.*\({2 * H},\)"):
        nj.load_model(write_model(tmp_path, without(weights | scales, "encoder_U_wns")))


def test_old_dropout_scales_the_weights_once_also_when_saved_in_place(tmp_path):
    weights = without(make_weights(), "ff_logit_W")
    options = {"use_dropout": True, "dropout_embedding": 0.2, "dropout_hidden": 0.5}
    path = write_model(tmp_path, weights, nematus=options | {"dropout_target": 0.1})
    expected = {k: v * (0.5 if v.ndim == 2 else 1) for k, v in weights.items()}
    expected |= {"Wemb": weights["Wemb"], "Wemb_dec": 0.9 * weights["Wemb_dec"]}
    expected |= {k: 0.8 * v for k, v in weights.items() if v.ndim == 2 and len(v) == E}
    expected["ff_logit_W"] = 0.5 * weights["Wemb_dec"].T
    model = nj.load_model(path)
    assert_close(score(model), Plain(expected).forced(SOURCE, TARGET)[0])
    with pytest.raises(FormatError, match="scales its weights when it runs"):
        nj.convert(path, tmp_path / "copy.safetensors")
    with pytest.raises(FormatError, match="would be lost"):
        nj.convert(path, tmp_path / "half.npz", dtype="float16")
    nj.convert(path, tmp_path / "copy.npz")
    nj.convert(tmp_path / "copy.npz", tmp_path / "copy.safetensors")
    nj.convert(tmp_path / "copy.safetensors", tmp_path / "back.npz")
    nj.save_model(tmp_path / "bare.npz", nj.Model(model.network, model.params))
    for copy in ("copy.npz", "back.npz", "bare.npz"):
        assert_close(score(nj.load_model(tmp_path / copy)), score(model))
    nj.save_model(path, model, overwrite=True)
    assert_same_model(nj.load_model(path), model)
    path = write_model(tmp_path, weights, nematus=options | {"model_version": 0.1})
    assert_close(nj.load_model(path).params["encoder_U"], weights["encoder_U"])


def test_a_direction_given_beside_the_file_is_not_lost(tmp_path):
    path = write_model(tmp_path, make_weights())
    (tmp_path / "model.npz.yml").write_text("right-left: true")
    nj.convert(path, tmp_path / "copy.npz")
    assert_same_model(nj.load_model(tmp_path / "copy.npz"), nj.load_model(path))
    with pytest.raises(FormatError, match="right to left"):
        nj.convert(path, tmp_path / "copy.safetensors")


@pytest.mark.parametrize("norm", ["amun", "nematus"])
def test_a_missing_or_misshapen_weight_is_named_with_its_shape(tmp_path, norm):
    weights = make_weights(norm, transitions=norm == "nematus")
    options = {"tie_decoder_embeddings": False, "n_words_src": len(weights["Wemb"])}
    for key, value in list(without(weights, "decoder_c_tt").items())[:: 1 + 2 * (norm != "amun")]:
        shape = value.shape[:1] if key == "decoder_U_att" else value.shape
        grown = np.zeros([size + 1 for size in value.shape], np.float32)
        for changed in (without(weights, key), weights | {key: grown}):
            with pytest.raises(FormatError) as error:
                nj.load_model(write_model(tmp_path, changed, nematus=options))
            fault = f"has shape {grown.shape}" if key in changed else "is missing"
            assert f"model.npz: {key!r} {fault}, and the model needs shape {shape}." in str(
                error.value
            )


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ({"encoder_l1_self_Wq": np.ones((2, 2))}, None, "is a Transformer"),
        ({}, "type: transformer", r"is a Transformer \(type: transformer\)"),
        ({}, "type: multi-s2s", "type: multi-s2s"),
        ({}, "{type: s2s, dec-cell: lstm}", "dec-cell: lstm"),
        ({}, "{type: s2s, enc-depth: 4}", "enc-depth: 4"),
        (dict.fromkeys(["encoder_U", "encoder_r_U"], np.ones((H, 3 * H))), None, "LSTM cells"),
        ({"Wemb1": np.ones((4, 2))}, None, "source factors"),
        ({"fusion_lm_W": np.ones((4, 2))}, None, "deep fusion"),
        ({"decoder_2_Wc_att": np.ones((4, 2))}, None, "attention in its upper"),
        ({"decoder_gate": np.ones(3)}, None, "'decoder_gate' would go unused"),
        ({"decoder_ff_logit_l2_Wt": np.ones((TARGET_WORDS, E))}, None, "l2_Wt' would go unused"),
        ({}, "{type: amun, layer-normalization: true}", "_gamma1' is missing"),
        ({}, "{type: nematus, enc-cell-depth: 2}", "'encoder_U_drt_1' is missing"),
        ({}, "{type: amun, enc-depth: [1]}", r"enc-depth is \[1\]"),
        ({}, "type: [amun", "the options cannot be read"),
        ({"ff_state_b": np.full(H, np.nan)}, None, "'ff_state_b' holds NaN"),
        ({"ff_state_b": np.ones(H, np.int8)}, None, "'ff_state_b' holds int8"),
    ],
)
def test_what_cannot_run_is_named_and_still_converts(tmp_path, more, options, message):
    path = write_model(tmp_path, make_weights() | more, marian=options)
    with pytest.raises(FormatError, match=message):
        nj.load_model(path)
    nj.convert(path, tmp_path / "copy.safetensors")
    assert nj.load_params(tmp_path / "copy.safetensors") == nj.load_params(path)


def test_bare_parameters_are_no_model(tmp_path):
    with pytest.raises(FormatError, match="parameters but no network"):
        nj.load_model(write_model(tmp_path, {"weight": np.ones((2, 2))}))


@pytest.mark.parametrize("name", ["saved.npz", "saved.bin"])
def test_saving_keeps_shapes_and_options(tmp_path, name):
    weights = {key: np.atleast_2d(value) for key, value in make_weights("amun").items()}
    weights["decoder_c_tt"] = np.zeros((1, 0), np.float32)
    nj.save_model(tmp_path / "first.npz", nj.load_model(write_model(tmp_path, weights)))
    options = nj.load_params(tmp_path / "first.npz")["special:model.yml"].tobytes()
    assert b"type: amun\n" in options and b"layer-normalization: true\n" in options
    path = write_model(tmp_path, weights, marian="version: läuft\n" + options.decode())
    nj.save_model(tmp_path / name, nj.load_model(path))
    assert nj.load_params(tmp_path / name) == nj.load_params(path)
    assert_same_model(nj.load_model(tmp_path / name), nj.load_model(path))


def test_right_to_left_is_saved_even_without_the_models_metadata(tmp_path):
    model = nj.load_model(write_model(tmp_path, make_weights(), marian="right-left: true"))
    members = model_arrays(nj.Model(model.network, model.params))
    assert b"right-left: true" in members["special:model.yml"].tobytes()


def test_stacked_layers_are_told_from_their_keys(tmp_path):
    sizes = {"two_way_layers": 2, "one_way_layers": 1, "upper_layers": 2, "deep_context": True}
    network = Architecture(7, 8, E, H, "nematus", transitions=(1, 2, 1), **sizes).network()
    with pytest.warns(NervWarning, match="Marian and Amun cannot run"):
        model = nj.Model(network, random_params(network), {"translation": {}})
        nj.save_model(tmp_path / "stacked.npz", model)
    assert nj.load_model(tmp_path / "stacked.npz").network == network


def test_a_changed_network_is_not_saved_as_bare_weights(tmp_path):
    model = nj.load_model(write_model(tmp_path, make_weights()))
    layers = {**model.network.layers, "readout": nj.layers.ReLU()}
    changed = nj.Network(layers, model.network.connections, model.network.axes)
    with pytest.raises(FormatError, match="changed network"):
        nj.save_model(tmp_path / "out.npz", dataclasses.replace(model, network=changed))
    assert not (tmp_path / "out.npz").exists()
