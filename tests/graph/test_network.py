import json
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax import layers
from nerv_jax.errors import (
    DataError,
    FormatError,
    MissingKeyError,
    NervWarning,
    ParamError,
    WiringError,
)
from tests.support import assert_close, normal, outputs_and_gradients, random_flags, random_params

PARTS = {"mix": layers.Sum(), "tanh": layers.Tanh(), "out": layers.Affine(3, 2)}
CHAIN = [("<input>", "mix[1]"), ("mix", "tanh"), ("tanh", "out"), ("out", "<output>")]
LM = nj.language_model(7, 4, 1, dropout=0.5)
TOKENS = np.arange(10).reshape(5, 2) % 7


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], r"mix\[2\] is not connected"),
        ([("tanh", "mix[2]", 1), ("tanh", "mix")], r"mix\[1\] is fed twice"),
        ([("out", "mix[2]", 1)], r"gives 2 \(the width of out\[1\]\), but out\[1\] takes 3"),
        ([("tanh", "mix[2]")], r"cycle .*tanh.* has no delay"),
        ([("tanh", "mix[3]", 1)], r"'mix' has no input port.*mix\[2\] \(input2\)"),
        ([("tanh", "mix[0]", 1)], "count from 1"),
        ([("tahn", "mix[2]", 1)], "Did you mean 'tanh'"),
        ([("<input>[3]", "mix[2]")], r"<input>\[2\] is not connected"),
        ([("tanh", "mix[2]", 1.5)], "no connection"),
        ([("tanh", "mix[2]", 1, "<input>")], "must be per sequence"),
    ],
)
def test_wiring_errors_name_the_layer_and_port(more, message):
    with pytest.raises(WiringError, match=message):
        nj.Network(PARTS, CHAIN + more)


def test_a_cycle_may_not_mix_past_and_future():
    for back, delay in ((layers.Tanh(), 1), (layers.GRU(3, 3), 0)):
        with pytest.raises(WiringError, match="mixes past and future"):
            nj.Network(
                {**PARTS, "back": back}, [*CHAIN, ("tanh", "back", delay), ("back", "mix[2]", -2)]
            )


def test_shared_parameters_must_agree_in_shape():
    with pytest.raises(WiringError, match=r"'a' and 'b' share 'a\.weight'"):
        nj.sequential(a=layers.Affine(2, 3), b=layers.Affine(3, 2, ids={"weight": "a.weight"}))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([TOKENS], r"<input>\[2\], which feeds 'loss\[2\]', is missing"),
        ([TOKENS + 1, TOKENS], r"id 7 at \[3, 0\] of <input>\[1\] is out of range"),
        ([TOKENS, TOKENS - 1], "id -1"),
        ([TOKENS + 0.5, TOKENS], "id 0.5"),
        ([TOKENS, TOKENS.T], r"has shape \[2, 5\]"),
        ([TOKENS[:, 0], TOKENS], r"needs \[time, batch"),
        ([np.zeros((5, 2, 7)), TOKENS], r"embed\[1\] takes ids"),
    ],
)
def test_inputs_that_do_not_fit_are_named(inputs, message):
    with pytest.raises(DataError, match=message):
        LM.apply(random_params(LM), inputs)


def test_parameters_that_do_not_fit_are_named():
    params = random_params(LM)
    with pytest.raises(MissingKeyError, match=r"'out' needs the parameter 'out\.bias'"):
        LM.apply(params.remove("out.bias"), [TOKENS, TOKENS])
    with pytest.raises(ParamError, match=r"'out.weight' has shape \(7, 4\).*\(4, 7\)"):
        LM.apply(params.replace({"out.weight": params["out.weight"].T}), [TOKENS, TOKENS])


def test_only_what_the_outputs_need_is_run_and_dropout_needs_a_key():
    params = random_params(LM)
    (rows,), _ = LM.apply(params.select("embed.*"), [TOKENS], outputs=["dropout0"])
    np.testing.assert_array_equal(rows, params["embed.weight"][TOKENS])
    (dropped,), _ = LM.apply(params, [TOKENS], key=jax.random.key(0), outputs=["dropout0"])
    assert set(np.unique(dropped / rows)) == {0, 2}
    assert "fused loss: out (Affine), loss" in LM.schedule()
    assert "fused" not in LM.schedule(["out", "loss"])


def test_initial_weights_depend_on_the_id_alone():
    deeper = nj.language_model(7, 4, 2).init(jax.random.key(0))
    assert deeper.remove("lstm1.*") == LM.init(jax.random.key(0))


def test_given_parameters_that_the_network_does_not_use_are_named():
    params = random_params(LM)
    with pytest.raises(nj.errors.ParamError, match=r"not use 'out\.b'.*draw 'out\.bias'"):
        LM.init(jax.random.key(0), params.rename({"out.bias": "out.b"}))
    with pytest.warns(NervWarning, match="not use 'spare'"):
        assert LM.init(jax.random.key(0), params.add("spare", params["out.bias"])) == params
    with pytest.raises(MissingKeyError, match="has none of 'W'"):
        LM.init(jax.random.key(0), {"W": np.ones(2, np.float32)})


def test_cut_sequences_are_refused_by_the_layer_that_needs_them_whole():
    network = nj.sequential(back=layers.GRU(1, 2, reverse=True), pool=layers.Pool())
    params, x = random_params(network), normal(0, 2, 1, 1)
    whole = nj.SEQ_NORM | nj.SEQ_START | nj.SEQ_END
    with pytest.raises(DataError, match=r"'back' reads the future.*slot 0 is cut"):
        network.apply(params, [x], flags=np.full((2, 1), nj.SEQ_NORM))
    with pytest.raises(DataError, match="'pool' works on one sequence a batch slot"):
        network.apply(params, [x], flags=np.full((2, 1), whole))


@dataclass(frozen=True)
class Lookup(layers.Layer):
    def input_ports(self):
        return [layers.Port("query", 2), layers.Port("memory", 2, "whole")]

    def output_ports(self):
        return [layers.Port("output", 2)]

    def apply(self, params, inputs, context):
        query, (memory, valid) = inputs
        scores = jnp.einsum("...bd,sbd->...sb", query, memory)
        return jnp.einsum("...sb,sbd->...bd", jax.nn.softmax(scores, -2, where=valid), memory)


def test_a_cycle_reads_another_axis_whole_and_starts_from_a_named_value():
    network = nj.Network(
        {"start": layers.Pool("mean"), "look": Lookup(), "mix": layers.Affine((2, 2), 2)},
        [
            ("<input>[2]", "start"), ("<input>[2]", "look.memory"),
            ("mix", "look.query", 1, "start"),
            ("<input>[1]", "mix[1]"), ("look", "mix[2]"), ("mix", "<output>"),
        ],
        axes={"<input>[2]": "source"},
    )  # fmt: skip
    params, x, source = random_params(network), normal(0, 4, 2), normal(1, 6, 2)
    expected = [source.mean(axis=0)]
    for frame in x:
        weights = np.exp(source @ expected[-1])
        found = weights @ source / weights.sum()
        expected.append(
            frame @ params["mix.weight1"] + found @ params["mix.weight2"] + params["mix.bias"]
        )
    assert_close(nj.Model(network, params)(x, source), np.array(expected[1:]))
    inputs = [x[:, None], source[:, None]]
    assert_close(
        outputs_and_gradients(network, params, inputs),
        outputs_and_gradients(network, params, inputs, tuning=nj.Tuning(reference=True)),
    )


def test_a_network_inside_a_cycle_equals_its_layers_there():
    inner = nj.sequential(a=layers.GRU(3, 3), b=layers.Affine(3, 3))
    ring = [("<input>", "mix[1]"), ("n.b", "mix[2]", 2), ("mix", "n.a"), ("n.b", "<output>")]
    flat = nj.Network(
        {"mix": layers.Sum(), "n.a": inner.layers["a"], "n.b": inner.layers["b"]},
        [*ring, ("n.a", "n.b")],
    )
    nested = nj.Network(
        {"mix": layers.Sum(), "n": inner},
        [tuple("n" if end in ("n.a", "n.b") else end for end in link) for link in ring],
    )
    arguments = random_params(flat), [normal(0, 8, 2, 3)], random_flags(0, 8, 2)
    assert_close(outputs_and_gradients(nested, *arguments), outputs_and_gradients(flat, *arguments))


def test_the_reference_supports_forward_mode():
    params = random_params(LM).to(nj.DEVICE)

    def loss(params, reference):
        return LM.apply(params, [TOKENS, TOKENS], tuning=nj.Tuning(reference=reference))[0][0].sum()

    _, slope = jax.jvp(lambda p: loss(p, True), [params], [params])
    gradients = jax.grad(loss)(params, False)
    assert slope == pytest.approx(
        sum(np.vdot(gradients[id], params[id]) for id in params), rel=1e-4
    )


def test_a_network_survives_json_and_unregistered_layers_are_refused_by_name():
    network = nj.sequential(
        lm=nj.language_model(7, 4, tied=True, init_scale=0.1),
        both=layers.Bidirectional(layers.LSTM(1, 3, peepholes=True)),
    )
    text = json.dumps(network.to_dict(), sort_keys=True)
    assert nj.Network.from_dict(json.loads(text)) == network != LM
    with pytest.raises(FormatError, match="Cannot save layer 'mine'"):
        nj.sequential(mine=layers.Lambda(jnp.sin)).to_dict()
    with pytest.raises(FormatError, match=r"unknown type 'LSTN'\. Did you mean 'LSTM'"):
        nj.Network.from_dict(json.loads(text.replace('"LSTM"', '"LSTN"')))
