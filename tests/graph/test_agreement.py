"""The fast path, the reference interpreter and an independent NumPy evaluation agree."""

import functools

import jax
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax import layers
from tests.support import (
    assert_close,
    normal,
    outputs_and_gradients,
    random_flags,
    random_params,
    sequences_in,
)

DIM = 3


@functools.cache
def random_graph(seed, past_only=False):
    """Groups of layers. Delays inside a group have one sign and close (nested) cycles."""
    rng = np.random.default_rng(seed)
    made, connections, earlier = {}, [], ["<input>[1]"]
    for group in range(rng.integers(1, 4)):
        sign = 1 if past_only else rng.choice([1, -1])
        names = [f"g{group}n{k}" for k in range(rng.integers(2, 5))]
        for k, name in enumerate(names):
            options = [
                layers.Affine((DIM, DIM), DIM),
                layers.Affine((DIM, DIM, DIM), DIM),
                layers.Sum(DIM),
                layers.Product(DIM),
                layers.RNN(DIM, DIM, reverse=bool(sign < 0)),
            ]
            made[name] = options[rng.integers(len(options)) if k else 0]
            made[f"{name}t"] = layers.Tanh()
            connections += [(earlier[-1], name), (name, f"{name}t")]
            for port in range(2, len(made[name].input_ports()) + 1):
                if k == 0 or rng.random() < 0.6:
                    source, delay = f"{rng.choice(names[k:])}t", sign * rng.integers(1, 4)
                else:
                    source = str(rng.choice(earlier))
                    outside = not source.startswith(f"g{group}") and not past_only
                    delay = rng.integers(-3, 4) if outside else sign * rng.integers(0, 4)
                connections.append((source, f"{name}[{port}]", int(delay)))
            earlier.append(f"{name}t")
    return nj.Network(made, [*connections, (earlier[-1], "<output>[1]")])


def by_definition(network, params, frames):
    """One sequence, straight from the meaning of a delay, with no schedule at all."""
    feeds = {c.target if "[" in c.target else f"{c.target}[1]": c for c in network.connections}

    @functools.cache
    def value(name, t):
        if not 0 <= t < len(frames):
            return np.zeros(DIM)
        if name == "<input>[1]":
            return frames[t]
        layer = network.layers[name]
        ports = [feeds[f"{name}[{k + 1}]"] for k in range(len(layer.input_ports()))]
        xs = [value(feed.source, t - feed.delay) for feed in ports]
        if isinstance(layer, layers.Affine):
            terms = (x @ params[f"{name}.weight{k}"] for k, x in enumerate(xs, start=1))
            return sum(terms) + params[f"{name}.bias"]
        if isinstance(layer, layers.RNN):
            old = value(name, t + 1 if layer.reverse else t - 1)
            total = xs[0] @ params[f"{name}.input_weight"] + params[f"{name}.bias"]
            return np.tanh(total + old @ params[f"{name}.recurrent_weight"])
        if isinstance(layer, layers.Tanh):
            return np.tanh(xs[0])
        return xs[0] + xs[1] if isinstance(layer, layers.Sum) else xs[0] * xs[1]

    return [value(feeds["<output>[1]"].source, t) for t in range(len(frames))]


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_with_random_flags_and_nan_padding(seed):
    network = random_graph(seed)
    params, flags = random_params(network), random_flags(seed, 12, 3, whole=True)
    x = np.where(flags[..., None] != 0, normal(seed, 12, 3, DIM), np.nan)
    fast = outputs_and_gradients(network, params, [x], flags)
    assert_close(
        fast,
        outputs_and_gradients(network, params, [x], flags, tuning=nj.Tuning(reference=True)),
        1e-4,
    )
    expected = np.zeros(x.shape)
    for slot, steps in sequences_in(flags):
        expected[steps, slot] = by_definition(network, params, x[steps, slot])
    assert_close(fast[0], [expected])


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_state_passes_between_chunks_shorter_than_the_delays(seed, reference):
    network = random_graph(seed, past_only=True)
    params, flags, x = random_params(network), random_flags(seed, 12, 4), normal(seed, 12, 4, DIM)
    pieces, carry = [], None
    for t in range(0, 12, 2):
        (y,), carry = network.apply(
            params, [x[t : t + 2]], carry, flags[t : t + 2], tuning=nj.Tuning(reference=reference)
        )
        pieces.append(y)
    assert_close(np.concatenate(pieces), network.apply(params, [x], flags=flags)[0][0])


def wired_lstm(dim_in, hidden):
    made = {
        "join": layers.Concat((dim_in, hidden)),
        "gates": layers.Affine(dim_in + hidden, 4 * hidden),
        "split": layers.Split((hidden,) * 4),
        **{name: layers.Sigmoid() for name in "ifo"},
        **{name: layers.Tanh() for name in ("g", "squash")},
        **{name: layers.Product() for name in ("keep", "write", "h")},
        "c": layers.Sum(),
    }
    connections = [
        ("<input>[1]", "join[1]"), ("h", "join[2]", 1), ("join", "gates"), ("gates", "split"),
        *[(f"split[{k}]", gate) for k, gate in enumerate("ifgo", start=1)],
        ("f", "keep[1]"), ("c", "keep[2]", 1), ("i", "write[1]"), ("g", "write[2]"),
        ("keep", "c[1]"), ("write", "c[2]"), ("c", "squash"),
        ("o", "h[1]"), ("squash", "h[2]"), ("h", "<output>[1]"),
    ]  # fmt: skip
    return nj.Network(made, connections)


def test_wired_lstm_equals_the_layer_and_a_numpy_loop():
    built_in = nj.sequential(lstm=layers.LSTM(2, DIM))
    params, flags, x = random_params(built_in), random_flags(0, 9, 4), normal(1, 9, 4, 2)

    def stacked(p):
        weight = np.concatenate([p["lstm.input_weight"], p["lstm.recurrent_weight"]])
        return {"gates.weight": weight, "gates.bias": p["lstm.bias"]}

    outputs, for_params, for_input = outputs_and_gradients(built_in, params, [x], flags)
    wired = outputs_and_gradients(wired_lstm(2, DIM), stacked(params), [x], flags)
    assert_close(wired, (outputs, stacked(for_params), for_input))

    expected = np.zeros((9, 4, DIM))
    weight, bias = stacked(params).values()
    for slot, steps in sequences_in(flags):
        h = c = np.zeros(DIM)
        for t in steps:
            i, f, g, o = np.split(np.concatenate([x[t, slot], h]) @ weight + bias, 4)
            c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
            h = expected[t, slot] = np.tanh(c) / (1 + np.exp(-o))
    assert_close(outputs, [expected])


def test_dropout_inside_a_cycle_is_the_same_on_both_paths_and_differs_by_step():
    network = nj.Network(
        {"mix": layers.Affine((DIM, DIM), DIM), "drop": layers.Dropout(0.5)},
        [("<input>", "mix[1]"), ("mix", "drop"), ("drop", "mix[2]", 1), ("drop", "<output>")],
    )
    run = functools.partial(
        outputs_and_gradients, network, random_params(network), [normal(0, 6, 4, DIM)]
    )
    fast = run(key=jax.random.key(1))
    assert_close(fast, run(key=jax.random.key(1), tuning=nj.Tuning(reference=True)))
    dropped = np.asarray(fast[0][0]) == 0
    assert 0.25 < dropped.mean() < 0.75
    assert (dropped[0] != dropped[1]).any()
