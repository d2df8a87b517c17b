"""One contract for every recurrent layer."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax import layers
from nerv_jax.errors import WiringError
from tests.support import (
    assert_close,
    chain,
    normal,
    outputs_and_gradients,
    random_flags,
    random_params,
    sequences_in,
)


def lstm_step(p, state, x):
    h, c = state
    i, f, g, o = jnp.split(x @ p["input_weight"] + h @ p["recurrent_weight"] + p["bias"], 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def singular_step(p, h, x):
    h = jnp.tanh(h @ p["u"] + jnp.log(jnp.square(x) @ jnp.exp(p["w"])))
    return h, h


OWN_LSTM = layers.Recurrent(lstm_step, 2, 3, layers.LSTM(2, 3).param_specs(), state=(3, 3))
CELLS = {
    "rnn": layers.RNN(2, 3, "sigmoid"),
    "gru": layers.GRU(2, 3),
    "gru_reset_first": layers.GRU(2, 3, reset_after=False),
    "lstm": layers.LSTM(2, 3),
    "lstmp": layers.LSTM(2, 4, peepholes=True, projection=3),
    "learnt start": layers.Recurrent(
        singular_step, 2, 3, {"u": (3, 3), "w": (2, 3), "h": 3}, state=lambda p: p["h"]
    ),
    "xlstm": chain(layers.SLSTM(2, 4, 2), layers.MLSTM(4, 4, 2)),
    "parallel": layers.Residual(chain(layers.CausalConv(2), layers.RGLRU(2), layers.MinGRU(2, 2))),
    "linear": nj.sequential(
        a=layers.Affine(2, 6), b=layers.Split((3, 3)), c=layers.LinearRecurrence(3)
    ),
}
# Half of this is the shape to which `predict` pads, so one program serves both.
FLAGS = random_flags(4, 16, 3, whole=True)
X = np.where(FLAGS[..., None] != 0, normal(0, 16, 3, 2), np.nan)


@pytest.mark.parametrize("name", CELLS)
def test_fast_and_reference_agree_and_borders_padding_and_chunks_change_nothing(name):
    network = nj.sequential(cell=CELLS[name])
    params = random_params(network)
    fast = outputs_and_gradients(network, params, [X], FLAGS)
    assert_close(
        fast,
        outputs_and_gradients(network, params, [X], FLAGS, tuning=nj.Tuning(reference=True)),
        1e-4,
    )
    (y,) = map(np.asarray, fast[0])
    first, carry = network.apply(params, [X[:8]], flags=FLAGS[:8])
    second, _ = network.apply(params, [X[8:]], carry, FLAGS[8:])
    assert_close(np.concatenate(first + second), y)
    places = sequences_in(FLAGS)
    alone = nj.Model(network, params).predict([X[t, slot] for slot, t in places], batch_size=3)
    assert_close(alone, [y[steps, slot] for slot, steps in places])


def test_a_reversed_cell_is_the_cell_on_each_reversed_sequence():
    forward = nj.sequential(cell=CELLS["gru"])
    backward = nj.sequential(cell=dataclasses.replace(CELLS["gru"], reverse=True))
    params, places = random_params(forward), sequences_in(FLAGS)
    y = np.asarray(backward.apply(params, [X], flags=FLAGS)[0][0])
    flipped = nj.Model(forward, params).predict([X[steps[::-1], slot] for slot, steps in places])
    assert_close(flipped, [y[steps[::-1], slot] for slot, steps in places])


def test_an_lstm_written_as_a_step_equals_the_layer():
    own, built_in = nj.sequential(cell=OWN_LSTM), nj.sequential(cell=CELLS["lstm"])
    arguments = random_params(own), [X], FLAGS
    assert_close(
        outputs_and_gradients(own, *arguments), outputs_and_gradients(built_in, *arguments)
    )


def test_peepholes_and_projection_follow_their_equations():
    network = nj.sequential(cell=CELLS["lstmp"])
    params, x = random_params(network), normal(0, 5, 2)
    p = {id.removeprefix("cell."): value for id, value in params.items()}
    h, c, expected = np.zeros(3), np.zeros(4), []
    for frame in x:
        i, f, g, o = np.split(frame @ p["input_weight"] + h @ p["recurrent_weight"] + p["bias"], 4)
        i, f = (1 / (1 + np.exp(-gate - c * p["peepholes"][k])) for k, gate in enumerate((i, f)))
        c = f * c + i * np.tanh(g)
        h = np.tanh(c) / (1 + np.exp(-o - c * p["peepholes"][2])) @ p["projection"]
        expected.append(h)
    assert_close(nj.Model(network, params)(x), np.array(expected))


def test_an_integer_state_is_not_rounded_silently():
    cell = layers.Recurrent(lambda p, h, x: (h + x, h + x), 2, np.int64(2), state=np.array([0, 0]))
    with pytest.raises(WiringError, match="Make the initial state a float"):
        nj.sequential(mine=cell).apply({}, [X])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda p, h, x: (x, h), r"'mine'.*state of shape \[3, 3\] and returned \[3, 2\]"),
        (lambda p, h, x: ((h, h), h), r"returned \(\[3, 3\], \[3, 3\]\)"),
        (lambda p, h, x: h, r"must return \(state, output\)"),
        (lambda p, h, x: (h, x), r"'mine' returned shape \[8, 3, 2\].*\[8, 3, 3\] is declared"),
    ],
)
def test_a_wrong_step_is_explained_in_its_own_terms(step, message):
    with pytest.raises(WiringError, match=message):
        nj.sequential(mine=layers.Recurrent(step, 2, 3)).apply({}, [X[:8]])
