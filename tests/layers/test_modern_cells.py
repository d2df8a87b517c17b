"""sLSTM, mLSTM, minGRU, RG-LRU and the causal convolution, against their papers' equations."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.nn import sigmoid

import nerv_jax as nj
from nerv_jax.errors import UsageError
from nerv_jax.layers import xlstm
from nerv_jax.ops.borders import Borders, zero_padding
from tests.support import L, assert_close, normal, random_flags, random_params

# Each function below is one step of one sequence, as published: no stabiliser, and full matrices.


@pytest.fixture(autouse=True)
def spans_for_any_head(monkeypatch):
    """These mLSTMs are so small that they would run step by step, as `test_cells.py`'s does."""
    monkeypatch.setattr(xlstm, "_SMALL_HEAD", 0)


def whole_matrices(blocks, count):
    return [jax.scipy.linalg.block_diag(*part) for part in jnp.split(blocks, count, -1)]


def slstm(p, state, x):
    h, c, n = state
    recurrent = jnp.concatenate(whole_matrices(p["recurrent_weight"], 4), 1)
    i, f, z, o = jnp.split(x @ p["input_weight"] + h @ recurrent + p["bias"], 4)
    c, n = sigmoid(f) * c + jnp.exp(i) * jnp.tanh(z), sigmoid(f) * n + jnp.exp(i)
    h = sigmoid(o) * c / n
    return (h, c, n), h


def mlstm(p, state, x):
    def head(memory, n, q, k, v, o, i, f):
        k = k / np.sqrt(len(k))
        memory = sigmoid(f) * memory + jnp.exp(i) * jnp.outer(v, k)
        n = sigmoid(f) * n + jnp.exp(i) * k
        return (memory, n), sigmoid(o) * (memory @ q) / jnp.maximum(jnp.abs(n @ q), 1)

    vectors = (x @ p["input_weight"] + p["bias"]).reshape(4, 2, -1)
    gates = (x @ p["gate_weight"] + p["gate_bias"]).reshape(2, 2)
    state, h = jax.vmap(head)(*state, *vectors, *gates)
    return state, h.ravel()


def min_gru(p, state, x, g=lambda n: n):
    z, n = jnp.split(x @ p["input_weight"] + p["bias"], 2)
    h = (1 - sigmoid(z)) * state[0] + sigmoid(z) * g(n)
    return (h,), h


def rg_lru(p, state, x):
    r, i = jnp.split(sigmoid(x @ jnp.hstack(whole_matrices(p["gate_weight"], 2)) + p["bias"]), 2)
    a = sigmoid(-p["decay"]) ** (8 * r)
    h = a * state[0] + jnp.sqrt(1 - a**2) * i * x
    return (h,), h


def convolution(p, state, x):
    window = jnp.vstack([state[0], x])
    return (window[1:],), (window * p["weight"]).sum(0) + p["bias"]


positive = functools.partial(min_gru, g=lambda n: jnp.where(n >= 0, n + 0.5, sigmoid(n)))
# The layer, its equations and the shapes of their state.
CELLS = {
    "slstm": (L.SLSTM(4, 6, 2), slstm, [6, 6, 6]),
    "mlstm": (L.MLSTM(4, 6, 2), mlstm, [(2, 3, 3), (2, 3)]),
    "mingru": (L.MinGRU(4, 3), min_gru, [3]),
    "positive mingru": (L.MinGRU(4, 3, positive=True), positive, [3]),
    "rglru": (L.RGLRU(4, 2), rg_lru, [4]),
    "conv": (L.CausalConv(4), convolution, [(3, 4)]),
}
TUNINGS = {
    "native": nj.Tuning(loop="native"),
    "parallel": nj.Tuning(loop="portable"),
    "reference": nj.Tuning(reference=True),
}
STEPS = 130  # so the mLSTM has three spans in each chunk, and pads one
FLAGS = random_flags(3, STEPS, 3)
FLAGS[:, 0] &= nj.SEQ_NORM  # one sequence through all spans and chunks
X = normal(0, STEPS, 3, 4)


def params_of(layer):
    params = random_params(nj.sequential(cell=layer))
    return {id.removeprefix("cell."): value for id, value in params.items()}


def with_gradients(function):
    def total(params, x, flags):
        y = function(params, x, flags)
        return jnp.sin(y + 1).sum(), y

    return jax.jit(jax.grad(total, (0, 1), has_aux=True))


@functools.cache
def by_the_paper(name):
    _, step, shapes = CELLS[name]

    def slot(params, xs, flags):
        def advance(carry, frame):
            (old, ended), (x, flag) = carry, frame
            old = [jnp.where(ended | (flag & nj.SEQ_START > 0), 0, part) for part in old]
            new, y = step(params, old, x)
            after = list(new), flag & nj.SEQ_END > 0
            return jax.tree.map(functools.partial(jnp.where, flag > 0), (after, y), (carry, 0.0))

        return jax.lax.scan(advance, (list(map(jnp.zeros, shapes)), True), (xs, flags))[1]

    run = with_gradients(jax.vmap(slot, (None, 1, 1), 1))

    def in_float64(params, x, flags):
        with jax.enable_x64():
            return jax.device_get(run(*jax.tree.map(np.float64, (params, x)), flags))

    return in_float64


@functools.cache
def in_two_chunks(name, way):
    layer = CELLS[name][0]

    def run(params, x, flags):
        def chunk(carry, part):
            borders, is_open = Borders.from_flags(part[1], carry[1])
            context = L.Context(TUNINGS[way], borders=borders)
            y, state = layer.scan(params, [part[0]], carry[0], context)
            return (state, is_open), zero_padding(borders.valid, y)

        first = layer.initial_state(params, 3), jnp.zeros(3, bool)
        _, y = jax.lax.scan(chunk, first, (x.reshape(2, -1, 3, 4), flags.reshape(2, -1, 3)))
        return y.reshape(STEPS, 3, -1)

    return with_gradients(run)


@pytest.mark.parametrize("way", TUNINGS)
@pytest.mark.parametrize("name", CELLS)
def test_values_and_gradients_are_the_papers_under_any_flags_and_across_chunks(name, way):
    given = params_of(CELLS[name][0]), X, FLAGS
    assert_close(in_two_chunks(name, way)(*given), by_the_paper(name)(*given), 1e-4)


@settings(max_examples=10)
@given(st.sampled_from(["mlstm", "conv", "rglru"]), st.integers(0, 999), st.integers(0, STEPS))
def test_the_parallel_forms_take_borders_and_long_padding_anywhere(name, seed, gap):
    flags = random_flags(seed, STEPS, 3)
    flags[gap : gap + 80, 1] = 0
    given = params_of(CELLS[name][0]), X, flags
    assert_close(in_two_chunks(name, "parallel")(*given), by_the_paper(name)(*given), 1e-4)


@pytest.mark.parametrize("way", ["native", "reference"])
@pytest.mark.parametrize("shift", [-200, 200])
@pytest.mark.parametrize(
    ("name", "slot", "count"), [("slstm", "bias", 6), ("mlstm", "gate_bias", 2)]
)
def test_an_input_gate_past_the_range_of_float32_changes_nothing(name, slot, count, shift, way):
    params = params_of(CELLS[name][0])
    params[slot] = params[slot] + shift * (np.arange(len(params[slot])) < count).astype("f")
    gradients, y = in_two_chunks(name, way)(params, X, FLAGS)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    # With no floor under it, the mLSTM's divisor comes near 0, so compare the typical frame.
    error = np.abs(y - by_the_paper(name)(params, X, FLAGS)[1])[FLAGS != 0]
    assert np.quantile(error, 0.9) < 1e-3


@pytest.mark.parametrize("name", CELLS)
def test_huge_and_zero_inputs_leave_values_and_gradients_finite(name):
    params, x = params_of(CELLS[name][0]), 1e3 * X * (np.arange(STEPS) % 3 > 0)[:, None, None]
    params["bias"] = 0 * params["bias"]
    for way in TUNINGS:
        results = in_two_chunks(name, way)(params, x.astype("f"), FLAGS)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results)), way


@pytest.mark.parametrize("name", ["mlstm", "conv", "mingru"])
def test_the_parallel_forms_run_in_reverse(name):
    layer, flags = CELLS[name][0], random_flags(1, 9, 3, whole=True)
    params, borders = params_of(layer), Borders.from_flags(flags, np.zeros(3, bool))[0]
    both = L.Bidirectional(layer)
    twice = {f"{way}.{slot}": params[slot] for way in ("forward", "backward") for slot in params}

    @functools.partial(jax.jit, static_argnums=0)
    def run(way):
        outputs, _ = both.scan(twice, [X[:9]], None, L.Context(TUNINGS[way], borders=borders))
        return zero_padding(borders.valid, outputs[0])

    assert_close(run("parallel"), run("reference"))


def test_the_cells_that_take_gate_sums_equal_those_that_make_them():
    x = X[:9]
    for name in ("slstm", "mlstm"):
        layer = CELLS[name][0]
        p, bare = params_of(layer), nj.sequential(cell=dataclasses.replace(layer, dim_in=None))
        inputs, gate = np.split(x @ p["input_weight"], 4, -1), 1
        if name == "mlstm":
            *inputs, o = np.split(x @ p["input_weight"] + p["bias"], 4, -1)
            inputs, gate = [*inputs, x @ p["gate_weight"]], sigmoid(o)
        own = {id: p[id.removeprefix("cell.")] for id in bare.param_shapes}
        (y,), _ = bare.apply(own, inputs, flags=FLAGS[:9])
        assert_close(gate * y, by_the_paper(name)(p, X, FLAGS)[1][:9].astype("f"), 1e-4)


def test_the_mlstm_keeps_no_matrix_for_each_step():
    network = nj.sequential(cell=L.MLSTM(4, 256))
    params = jax.eval_shape(network.init, jax.random.key(0))

    def kept(params):
        return jax.vjp(lambda p: network.apply(p, [jnp.ones((256, 1, 4))])[0], params)[1]

    floats = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(kept, params)))
    assert floats < 256 * 256**2 / 8


def test_errors_are_clipped_at_each_step_whatever_the_form():
    layer = CELLS["mingru"][0]
    params, borders = params_of(layer), Borders.unbroken(9, 3)

    def gradient(way, limit):
        context = L.Context(TUNINGS[way], borders=borders, clip_errors=limit)
        state = layer.initial_state(params, 3)
        return jax.jit(jax.grad(lambda x: layer.scan(params, [x], state, context)[0].sum()))(X[:9])

    assert_close(gradient("parallel", 0.01), gradient("reference", 0.01))
    assert np.abs(gradient("parallel", 0.01) - gradient("parallel", None)).max() > 0.1


def test_the_first_parameters_give_long_memories():
    network = nj.sequential(s=L.SLSTM(4, 4, 2), m=L.MLSTM(4, 4, 2), g=L.RGLRU(4))
    params = network.init(jax.random.key(0))
    assert_close(params["s.bias"], np.array([0] * 4 + [3, 6, 3, 6] + [0] * 8))
    assert_close(params["m.gate_bias"], np.array([0, 0, 3, 6]))
    a = sigmoid(-params["g.decay"]) ** 8
    assert ((a > 0.9) & (a < 0.999)).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.SLSTM(3, 10, 4), "SLSTM cannot divide a width of 10 among 4 heads"),
        (lambda: L.MLSTM(3, 8, 0), "heads must be a whole number"),
        (lambda: L.RGLRU(2.5), "width of RGLRU"),
        (lambda: L.MinGRU(3, 0), "width of MinGRU"),
        (lambda: L.CausalConv(3, 1), "at least 2"),
        (lambda: L.RMSNorm(3, 0), "epsilon"),
    ],
)
def test_impossible_sizes_are_refused(make, message):
    with pytest.raises(UsageError, match=message):
        make()
