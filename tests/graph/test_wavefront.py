"""The wavefront gives the reference's outputs, carry and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerv_jax as nj
from nerv_jax.graph import checks, schedule
from nerv_jax.graph.execution import execute
from nerv_jax.layers.base import Context
from tests.graph.test_agreement import DIM, random_graph, wired_lstm
from tests.support import L, assert_close, chain, normal, random_flags, random_params

KEY = jax.random.key(3)
WAVE = nj.Tuning(wavefront=True, loop="portable")
slow = pytest.mark.slow


def traced(network, tuning, x, flags, key=KEY):
    plan = network.plan(None, tuning)
    chunk = jax.device_put(checks.as_chunk(network.wiring, plan, [x], flags))

    def total(params, x, carry):
        context = Context(tuning, key, key)
        given = chunk._replace(inputs=[x])
        outputs, carry = execute(network.wiring, plan, params, given, carry, context)
        return sum(jnp.sin(y + 1).sum() for y in outputs), (outputs, carry)

    return jax.jit(jax.grad(total, (0, 1), has_aux=True))


def assert_agrees(network, tuning=WAVE, seed=0, chunks=1):
    params, carries = dict(random_params(network)), {}
    for number in range(chunks):
        flags = random_flags(seed + number, 7, 3, whole=chunks == 1)
        flags[3] = 0  # a step with no real frame at all
        x = np.where(flags[..., None] != 0, normal(number, 7, 3, DIM), np.nan)
        results = {
            way: traced(network, way, x, flags)(params, x, carries.get(way))
            for way in (tuning, nj.Tuning(reference=True))
        }
        assert_close(*results.values(), 1e-4)
        carries = {way: result[1][1] for way, result in results.items()}


def waves(network):
    lines = schedule.describe(network.wiring, network.plan(None, WAVE))
    return [line.partition("wavefront: ")[2] for line in lines if "wavefront" in line]


def loops(network, key=KEY):
    x = normal(0, 5, 2, DIM)
    plan = network.plan(None, WAVE)
    chunk = jax.device_put(checks.as_chunk(network.wiring, plan, [x], None))
    context = Context(WAVE, key, key)
    params = dict(random_params(network))
    jaxpr = jax.make_jaxpr(lambda: execute(network.wiring, plan, params, chunk, None, context))()
    return str(jaxpr).count("nerv_loop")


def logarithms():
    """Singular at zero, which is what the steps at a wave's edges would otherwise hold."""
    return L.Lambda(lambda x: jnp.log(x * x), DIM, DIM)


STACKS = {
    "dropout": chain(L.RNN(DIM, 4), L.Dropout(0.3), L.GRU(4, DIM), L.Tanh()),
    "three": chain(
        L.LSTM(DIM, DIM, weight_drop=0.3), L.Dropout(0.3, True), L.LSTM(DIM, DIM), L.LSTM(DIM, DIM)
    ),
    "nested": chain(wired_lstm(DIM, DIM), L.Affine(DIM, 2), wired_lstm(2, DIM)),
    "blocks": chain(L.RNN(DIM, 4), nj.BlockArray([L.RNN(2, 2), L.RNN(2, 2)])),
    "singular": chain(L.RNN(DIM, DIM), logarithms(), L.RNN(DIM, DIM), logarithms(), L.RNN(DIM, 2)),
    "skips": nj.Network(
        {
            **{name: L.RNN(DIM, DIM) for name in "ab"},
            "mix": L.Affine((DIM,) * 4, DIM),
            "drop": L.Dropout(0.3),
        },
        [
            ("<input>", "a"), ("a", "b", 2), ("b", "mix[1]"), ("a", "mix[2]"),
            ("<input>", "mix[3]", 1), ("mix", "drop"), ("drop", "mix[4]", 1), ("drop", "<output>"),
        ],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", ["dropout", *(pytest.param(n, marks=slow) for n in [*STACKS][1:])])
def test_a_stack_is_one_loop_with_the_same_masks_and_carry(name):
    assert loops(STACKS[name]) == 1
    assert_agrees(STACKS[name], chunks=2 if name in ("skips", "nested") else 1)


@slow
@pytest.mark.parametrize("options", [{"loop": "native"}, {"unroll": 3, "pad_to": 4}])
def test_other_loops(options):
    network = chain(L.LSTM(DIM, DIM), L.Dropout(0.3), L.LSTM(DIM, DIM))
    assert_agrees(network, nj.Tuning(**{"wavefront": True, "loop": "portable"} | options))


@slow
@pytest.mark.parametrize("reverse", [False, True])
def test_random_graphs(reverse):
    def has_wave(network):
        stages = network.plan(None, WAVE).stages
        return any(isinstance(s, schedule.Wavefront) and s.reverse == reverse for s in stages)

    for seed in [seed for seed in range(100) if has_wave(random_graph(seed))][:2] or [None]:
        assert seed is not None
        assert_agrees(random_graph(seed), seed=seed)


def test_what_joins_a_wave():
    assert waves(STACKS["dropout"]) == ["layer1 (RNN), layer2 (Dropout) | layer3 (GRU)"]
    forward, backward = L.RNN(DIM, DIM), L.RNN(DIM, DIM, reverse=True)
    assert waves(chain(forward, forward, backward, backward)) == [
        "layer1 (RNN) | layer2 (RNN)",
        "layer3 (RNN) | layer4 (RNN)",
    ]
    assert not waves(chain(forward, L.Bidirectional(forward), L.RNN(2 * DIM, DIM)))
    assert "wavefront" not in STACKS["dropout"].schedule()


def test_a_layer_that_draws_for_the_whole_chunk_runs_outside_a_wave():
    network = chain(L.RNN(DIM, DIM), chain(L.Dropout(0.5)), L.RNN(DIM, DIM))
    assert (loops(network), loops(network, key=None)) == (2, 1)


def test_the_levels_share_one_product_in_each_direction():
    network, x = chain(*[L.LSTM(DIM, DIM)] * 3), normal(0, 7, 2, DIM)
    lowered = traced(network, WAVE, x, None).lower(dict(random_params(network)), x, None)
    products = [line for line in lowered.as_text().splitlines() if "batching_dims" in line]
    assert [line.count("tensor<5x") for line in products] == [3, 3]
