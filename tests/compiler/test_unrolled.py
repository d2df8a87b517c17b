"""The loop that a GPU gets, run on the CPU."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerv_jax as nj
from tests.support import assert_close, chain, normal

WEIGHTS = {name: normal(seed, 3, 3) / 2 for seed, name in enumerate("uvw")}


def two_deep(weights, state, x):
    """Products that wait for each other, a state that is only passed on, and a counter."""
    h, old, count = state
    gate = jax.nn.sigmoid(h @ weights["u"] + x @ weights["w"])
    new = jnp.tanh((gate * h) @ weights["v"] + old)
    return (new, h, count + 1), (new, gate, old, new)


def no_product(weights, state, x):
    h, old, count = state
    return (jnp.tanh(h * weights["u"][0] + x), old, count), h


@pytest.mark.parametrize(
    ("step", "unroll", "reverse"),
    [(two_deep, 2, True), (two_deep, 3, False), (no_product, 5, False)],
)
def test_values_and_gradients_are_those_of_the_plain_scan(step, unroll, reverse):
    def results(tuning):
        def total(weights, h, xs):
            def advance(state, x):
                return step(weights, state, x)

            found = nj.scan(advance, (h, h / 2, 0), xs, reverse=reverse, tuning=tuning)
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(found)), found

        gradient = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))
        return gradient(WEIGHTS, normal(4, 2, 3), normal(5, 5, 2, 3))

    fast = results(nj.Tuning(loop="portable", unroll=unroll, pad_to=4))
    assert_close(fast, results(nj.Tuning(reference=True)))


def test_what_a_step_stores_has_the_shape_of_the_padded_operand():
    def step(state, x):
        new = jnp.tanh(state[0] @ WEIGHTS["u"] + state[1] * x)
        return (new, state[1] + new), jnp.sin(new)

    def run(xs):
        tuning = nj.Tuning(loop="portable", unroll=2, pad_to=4)
        return nj.scan(step, (xs[0], xs[1]), xs, tuning=tuning)

    lines = jax.jit(run).lower(normal(0, 6, 2, 3)).as_text().splitlines()
    (ahead_of_product,) = [x for x in lines if "optimization_barrier" in x and "<2x4x" in x]
    assert "<2x3x" not in ahead_of_product


def test_a_wired_cell_keeps_its_values_when_its_delays_are_padded():
    made = {"mix": nj.layers.Affine((3, 3), 3), "h": nj.layers.Tanh()}
    wires = [("<input>", "mix[1]"), ("h", "mix[2]", 1), ("mix", "h"), ("h", "<output>")]

    def results(tuning):
        trainer = nj.Trainer(nj.Network(made, wires), nj.optim.sgd(1.0), tuning=tuning)
        batch = nj.Batch([normal(0, 5, 2, 3)])
        state, loss = trainer.step(trainer.init(jax.random.key(0)), batch)
        return state.params, loss

    fast = results(nj.Tuning(loop="portable", unroll=2, pad_to=4))
    assert_close(fast, results(nj.Tuning(reference=True)))


def test_a_gpu_unrolls_a_few_steps_that_divide_the_chunk(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    unrolls = {steps: nj.Tuning().unroll_for(steps) for steps in (1, 12, 20, 35, 37, 256)}
    assert unrolls == {1: 1, 12: 12, 20: 10, 35: 7, 37: 12, 256: 8}


def lowered_step(platform, **options):
    trainer = nj.Trainer(chain(nj.layers.LSTM(6, 6)), nj.optim.sgd(0.1), **options)
    state = jax.eval_shape(trainer.init, jax.random.key(0))
    traced = jax.jit(trainer.step).trace(state, nj.Batch([np.ones((5, 2, 6), "f4")]))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def test_only_the_recurrent_product_stays_in_the_backward_loop():
    def total(weights, xs):
        def step(h, x):
            return (jnp.tanh(h @ weights["u"] + x @ weights["w"]),) * 2

        tuning = nj.Tuning(loop="portable", pad_to=4)
        return nj.scan(step, xs[0], xs, tuning=tuning)[1].sum()

    text = jax.jit(jax.grad(total, (0, 1))).lower(WEIGHTS, normal(0, 5, 2, 3)).as_text()
    padded = [line for line in text.splitlines() if "dot_general" in line and "<2x4x" in line]
    assert [line.count("tensor<4x4x") for line in padded] == [1, 1]


def test_one_process_gives_the_native_loop_to_its_cpu_alone():
    tuning = nj.Tuning(loop="native")
    assert "custom_call @nerv" in lowered_step("cpu", tuning=tuning)
    assert "custom_call @nerv" not in lowered_step("cuda", tuning=tuning)


@pytest.mark.parametrize(
    ("cards", "narrow"), [(["7.0"], False), (["9.0", "7.5"], False), (["8.0", "12.0"], True)]
)
def test_bfloat16_needs_every_card_to_have_it(cards, narrow, monkeypatch):
    devices = [SimpleNamespace(compute_capability=v, device_kind="card") for v in cards]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    assert ("bf16" in lowered_step("cuda")) == narrow
