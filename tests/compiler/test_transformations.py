"""The loop under JAX's transformations, on several devices, and outside this process."""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import nerv_jax as nj
from tests.support import assert_close, normal, random_params

STEPS, BATCH, DIM = 4, 2, 3
WEIGHT, XS = normal(0, 2 * DIM, 2 * DIM) / 2, normal(1, STEPS, BATCH, DIM)
MANY_WEIGHTS, MANY_XS = normal(2, 5, *WEIGHT.shape) / 2, normal(3, 5, *XS.shape)
NATIVE = "nerv_loop_"


def loss(scan, weight, xs):
    """Written for one sequence as in Equinox, or for a batch."""

    def step(h, x):
        joined = jnp.concatenate([x, h], -1)
        gate, new = jnp.split(weight @ joined if h.ndim == 1 else joined @ weight.T, 2, -1)
        h = h + jax.nn.sigmoid(gate) * (jax.nn.relu(new) - h)
        return h, h

    last, hs = scan(step, jnp.zeros(xs.shape[1:]), xs)
    return jnp.sin(hs).sum() + last.sum()


def gradient(function):
    return jax.grad(function, (0, 1))


def summed(function):
    return lambda *arguments: function(*arguments).sum()


USES = {
    "one sequence": lambda f: gradient(f)(WEIGHT, XS[:, 0]),
    "gradient of vmap": lambda f: gradient(summed(jax.vmap(f, (None, 1))))(WEIGHT, XS),
    "gradient of vmap of a batch": lambda f: gradient(summed(jax.vmap(f, (None, 0))))(
        WEIGHT, MANY_XS
    ),
    "a gradient for each example": lambda f: jax.vmap(gradient(f), (None, 1))(WEIGHT, XS),
    "a gradient for each batch": lambda f: jax.vmap(gradient(f), (None, 0))(WEIGHT, MANY_XS),
    "an ensemble": lambda f: jax.vmap(gradient(f), (0, None))(MANY_WEIGHTS, XS),
    "forward mode": lambda f: jax.jvp(f, (WEIGHT, XS), (MANY_WEIGHTS[0], MANY_XS[0])),
    "a Hessian": lambda f: jax.hessian(f)(WEIGHT, XS),
    "reverse over reverse": lambda f: gradient(lambda *a: (gradient(f)(*a)[0] ** 2).sum())(
        WEIGHT, XS
    ),
    "checkpoint": lambda f: gradient(jax.checkpoint(f))(WEIGHT, XS),
    "inside a scan": lambda f: gradient(summed(lambda w, xs: lax.map(lambda x: f(w, x), xs)))(
        WEIGHT, MANY_XS
    ),
}


@pytest.mark.parametrize("name", USES)
def test_a_transformation_gives_what_it_gives_for_lax_scan(name):
    def result(scan):
        return jax.jit(lambda: USES[name](lambda *arguments: loss(scan, *arguments)))()

    assert_close(result(nj.scan), result(lax.scan), 1e-4)


def test_a_cell_for_one_sequence_is_native_under_vmap():
    def forced(*arguments):
        return nj.scan(*arguments, tuning=nj.Tuning(loop="native"))

    batched = summed(jax.vmap(lambda *arguments: loss(forced, *arguments), (None, 1)))
    assert jax.jit(gradient(batched)).lower(WEIGHT, XS).as_text().count(f"@{NATIVE}") == 2


def test_a_linear_scan_with_a_counter_can_be_transposed():
    def transposed(scan):
        def linear(xs):
            return scan(lambda c, x: ((c[0] * c[1] + x, c[1] + 1), c[0]), (0 * xs[0], 1.0), xs)[1]

        return jax.linear_transpose(linear, XS)(XS)

    expected = jax.vjp(
        lambda xs: lax.scan(lambda c, x: ((c[0] * c[1] + x, c[1] + 1), c[0]), (0 * xs[0], 1.0), xs)[
            1
        ],
        XS,
    )[1](XS)
    assert_close(transposed(nj.scan), expected)


def test_forward_mode_goes_through_a_language_model():
    network = nj.language_model(7, 4, 1)
    params, ids = random_params(network), np.arange(10).reshape(5, 2) % 7

    def tangent(reference):
        def run(params):
            return network.apply(params, [ids, ids[::-1]], tuning=nj.Tuning(reference=reference))[0]

        return jax.jvp(run, (params,), (random_params(network, 1),))

    assert_close(tangent(False), tangent(True), 1e-4)


CELLS = {
    "lstm": nj.layers.LSTM(3, 4, peepholes=True, projection=2),
    "gru": nj.layers.GRU(3, 4),
    "both ways": nj.layers.Bidirectional(nj.layers.RNN(3, 4)),
    "own": nj.layers.Recurrent(
        lambda p, h, x: (jnp.tanh(h @ p["u"] + x),) * 2, 3, 3, {"u": (3, 3)}
    ),
}
FOUR_SLOTS = normal(0, 5, 4, 3)


def value_and_gradients(run, params, xs):
    return jax.jit(jax.value_and_grad(lambda *a: jnp.sin(run(*a)).sum(), (0, 1)))(params, xs)


@functools.cache
def on_one_device(cell):
    network = nj.sequential(cell=CELLS[cell])
    params = dict(random_params(network))

    def run(params, xs):
        return network.apply(params, [xs])[0][0]

    return run, params, value_and_gradients(run, params, FOUR_SLOTS)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("kind", ["manual", "explicit", "automatic"])
def test_a_batch_may_be_divided_among_devices(kind, cell):
    (run, params, expected), slots = on_one_device(cell), P(None, "slots")
    mesh = jax.make_mesh(
        (2,), ("slots",), (AxisType.Explicit if kind == "explicit" else AxisType.Auto,)
    )
    if kind == "manual":
        run = jax.shard_map(run, mesh=mesh, in_specs=(P(), slots), out_specs=slots)
    with jax.set_mesh(mesh):
        xs = jax.device_put(FOUR_SLOTS, NamedSharding(mesh, slots))
        assert_close(value_and_gradients(run, params, xs), expected)


def fast_gradient(weight, xs):
    return gradient(lambda *arguments: loss(nj.scan, *arguments))(weight, xs)


def test_machine_code_is_only_for_this_processor():
    traced = jax.jit(fast_gradient).trace(WEIGHT, XS)
    assert NATIVE in traced.lower().as_text()
    assert NATIVE not in traced.lower(lowering_platforms=("cuda",)).as_text()
    exported = jax.export.export(jax.jit(fast_gradient))(WEIGHT, XS)
    assert NATIVE not in exported.mlir_module()
    assert_close(exported.call(WEIGHT, XS), fast_gradient(WEIGHT, XS))


def test_an_exported_scan_may_have_any_length_and_batch():
    kind = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"time, batch, {DIM}"), np.float32)
    exported = jax.export.export(jax.jit(fast_gradient))(WEIGHT, kind)
    assert_close(exported.call(WEIGHT, XS), fast_gradient(WEIGHT, XS))


def test_threads_may_compile_and_call_at_once():
    weights, xs = normal(0, 8, 128, 128) / 8, normal(1, 60, 16, 64)
    run = jax.jit(fast_gradient)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda weight: jax.device_get(run(weight, xs)), [*weights] * 3))
    for number, result in enumerate(together):
        assert_close(result, run(weights[number % 8], xs), 0)


@pytest.mark.slow
def test_a_second_process_runs_the_cached_program(tmp_path):
    program = (
        "import jax, numpy as np, nerv_jax as nj\n"
        "jax.monitoring.register_event_listener(lambda name: 'hits' in name and print('hit'))\n"
        "run = jax.jit(lambda xs: nj.scan(lambda h, x: (h * x + 1, None), xs[0], xs)[0].sum())\n"
        "print(run(np.ones((5, 2, 8), 'f')))"
    )
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | settings, text=True
        )
        for _ in range(2)
    )
    assert first.split() == ["96.0"] and second.split() == ["hit", "96.0"]
