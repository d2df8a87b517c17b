import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import nerv_jax as nj
from nerv_jax import Tuning, scan
from tests.support import assert_close, normal

STEPS, BATCH, DIM = 5, 2, 3
WEIGHTS = {name: 0.5 * normal(n, DIM, DIM) for n, name in enumerate("uvw")}

STEP_FUNCTIONS = {
    "plain": lambda p, h, x: x @ p["w"] + h @ p["u"] + p["v"][:1],
    "joined": lambda p, h, x: jnp.concatenate([x, h], -1) @ jnp.concatenate([p["w"], p["u"]]),
    "shared operand": lambda p, h, x: (h @ p["u"] + x) * (h @ p["v"] + x),
    "weight used twice": lambda p, h, x: jnp.tanh(h @ p["u"] + x) @ p["u"] * p["u"][:1],
    "sum read twice": lambda p, h, x: (y := h @ p["u"]) + x + jnp.sin(y),
    "weight on the left": lambda p, h, x: (p["u"] @ h.T).T + (p["w"] @ x.T).T,
    "transposed": lambda p, h, x: jnp.einsum("bi,oi->bo", h, p["u"]) + x,
    "state times state": lambda p, h, x: h @ h.T @ (x @ p["w"]) + x,
    "inner jit": lambda p, h, x: jax.jit(lambda a: jax.nn.relu(a @ p["u"]))(h) + x,
    "inner scan": lambda p, h, x: jax.lax.scan(lambda a, _: (a @ p["u"], 0), h + x, length=2)[0],
    "no state": lambda p, h, x: x @ p["w"],
    "no input": lambda p, h, x: h @ p["u"] + 1,
}


def total(function, tuning, reverse=False):
    def run(weights, first, xs):
        def step(h, x):
            h = jnp.tanh(function(weights, h, x))
            return h, (h, x)

        final, (hs, echoed) = scan(step, first, xs, reverse=reverse, tuning=tuning)
        return jnp.sin(hs + echoed).sum() + final.sum()

    return run


def value_and_gradients(function):
    arguments = WEIGHTS, normal(3, BATCH, DIM), normal(4, STEPS, BATCH, DIM)
    return jax.jit(jax.value_and_grad(function, argnums=(0, 1, 2)))(*arguments)


@pytest.mark.parametrize("name", STEP_FUNCTIONS)
def test_it_equals_the_plain_scan(name):
    step, reverse = STEP_FUNCTIONS[name], len(name) % 2 == 0
    expected = value_and_gradients(total(step, Tuning(reference=True), reverse))
    for tuning in (Tuning(), Tuning(loop="portable", unroll=1)):
        assert_close(value_and_gradients(total(step, tuning, reverse)), expected)


@pytest.mark.parametrize(
    ("tuning", "tolerance"),
    [
        (Tuning(unroll=2, pad_to=8, loop="portable"), 1e-5),
        (Tuning(precision="bfloat16", unroll=9, pad_to=4, loop="portable"), 3e-2),
    ],
)
def test_the_choices_for_a_gpu_change_no_result(tuning, tolerance):
    step = STEP_FUNCTIONS["plain"]
    expected = value_and_gradients(total(step, Tuning(reference=True)))
    assert_close(value_and_gradients(total(step, tuning)), expected, tolerance)


def test_gradients_of_gradients_are_right():
    def penalty(tuning):
        gradient = jax.grad(total(STEP_FUNCTIONS["plain"], tuning), argnums=(0, 2))
        return lambda *args: sum(jnp.square(g).sum() for g in jax.tree.leaves(gradient(*args)))

    expected = value_and_gradients(penalty(Tuning(reference=True)))
    assert_close(value_and_gradients(penalty(Tuning())), expected, 1e-4)


@pytest.mark.parametrize("name", ["plain", "joined", "shared operand"])
def test_one_product_is_left_in_each_loop_on_a_gpu(name):
    gradient = jax.grad(total(STEP_FUNCTIONS[name], Tuning()), argnums=(0, 1, 2))
    traced = jax.jit(gradient).trace(WEIGHTS, normal(0, BATCH, DIM), normal(1, STEPS, BATCH, DIM))
    lowered = traced.lower(lowering_platforms=("cuda",))
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    on_one_step = [line for line in products if f"(tensor<{BATCH}x" in line]
    assert len(on_one_step) == 2  # one forward and one backward; no weight gradient


WEIGHT, XS = WEIGHTS["u"], normal(5, STEPS, BATCH, DIM)
CALLS = {
    "no inputs": lambda scan: scan(lambda h, _: (h @ WEIGHT, h), XS[0], length=4),
    "no outputs": lambda scan: scan(lambda h, x: (h * x, None), XS[0], XS, reverse=True),
    "no state": lambda scan: scan(lambda _, x: (None, x @ WEIGHT), None, XS),
    "no steps": lambda scan: scan(lambda h, x: (h + x, h), XS[0], XS[:0]),
    "one step": lambda scan: scan(lambda h, x: (h + x, 1), XS[0], XS[:1]),
    "Python numbers": lambda scan: scan(lambda c, x: ((c[0] + x.sum(), c[1] + 1), c), (0, 0), XS),
    "a counter": lambda scan: scan(
        lambda c, x: ([c[0] * x, c[1] + 1], c[0] * c[1]), [XS[0], 1], XS
    ),
    "trees": lambda scan: scan(lambda h, x: ({"h": h["h"] + x["a"]}, [x]), {"h": XS[0]}, {"a": XS}),
    "constant outputs": lambda scan: scan(lambda h, x: (XS[1], (WEIGHT, 2.0, h)), XS[0], XS),
    "swapped states": lambda scan: scan(lambda c, x: (c[::-1], c[0] + x), (XS[0], XS[1]), XS),
    "unrolled": lambda scan: scan(lambda h, x: (h + x, h), XS[0], XS, STEPS, False, True),
    "keys": lambda scan: scan(
        lambda k, _: (jax.random.split(k)[0], jax.random.bits(k)), jax.random.key(0), length=3
    )[1],
}


@pytest.mark.parametrize("name", CALLS)
def test_it_takes_the_calls_of_lax_scan(name):
    actual, expected = CALLS[name](scan), CALLS[name](lax.scan)
    assert_close(actual, expected)
    assert jax.tree.map(jnp.result_type, actual) == jax.tree.map(jnp.result_type, expected)


@pytest.mark.parametrize(
    ("step", "xs", "message"),
    [
        (lambda h, x: (h[:1], x), XS, "carry input and carry output must have equal types"),
        (lambda h, x: h, XS, "must be a pair"),
        (lambda h, x: (h, x), (XS, XS[1:]), "different leading axis sizes"),
    ],
)
def test_a_mistake_gets_the_message_of_lax_scan(step, xs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scan(step, XS[0], xs)


def test_a_function_is_compiled_once_outside_jit(caplog):
    def step(h, x):
        return jnp.tanh(h @ WEIGHT + x), h

    scan(step, XS[0], XS)
    with jax.log_compiles():
        scan(step, XS[1], XS)
        assert "Compiling" not in caplog.text
        scan(step, XS[1], XS[1:])
        assert "Compiling" in caplog.text


def test_effects_happen_once_a_step_and_in_order():
    seen = []

    def loss(weight):
        def step(h, x):
            jax.debug.callback(lambda x: seen.append(float(x)), x, ordered=True)
            return jnp.tanh(h @ weight + x), None

        return scan(step, XS[0], jnp.arange(4.0))[0].sum()

    jax.grad(loss)(WEIGHT)
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("loop", "unroll"), [("native", None), ("portable", None), ("portable", 1)]
)
def test_what_carries_no_gradient_adds_no_nan(loop, unroll):
    def loss(weights, xs):
        def step(h, x):
            gate = (jnp.log(h * 0) @ weights["v"] + jnp.log(x * 0) @ weights["w"]) > 0
            h = jnp.tanh(h @ weights["u"] + x + gate)
            return h, (h, jnp.sqrt(h * 0))  # nothing reads the second, whose slope is infinite

        return scan(step, xs[0], xs, tuning=Tuning(loop=loop, unroll=unroll))[1][0].sum()

    for_weights, for_xs = jax.grad(loss, (0, 1))(WEIGHTS, XS)
    assert np.isfinite(for_xs).all() and np.isfinite(for_weights["u"]).all()
    assert not for_weights["v"].any() and not for_weights["w"].any()


@pytest.mark.parametrize("loop", [None, "portable"])
@pytest.mark.parametrize(
    "term",
    [
        lambda w, x: lax.cond(x.sum() > 0, lambda: x @ w, lambda: x),
        lambda w, x: x @ jnp.where(x.sum() > 0, w, w.T),
        lambda w, x: (x[:, :, None] * w).cumsum(1)[:, -1],
    ],
)
def test_nothing_as_large_as_a_weight_is_stacked_over_time(term, loop):
    def run(w, xs):
        return scan(
            lambda h, x: (jnp.tanh(h + term(w, x)),) * 2, xs[0], xs, tuning=Tuning(loop=loop)
        )

    w, xs = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(128, 128), (4000, 1, 128)])
    scratch = jax.jit(run).lower(w, xs).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 4 * xs.size * 4


@pytest.mark.parametrize("reference", [False, True])
def test_bfloat16_spares_complex_and_integer_products_and_those_with_a_precision(reference):
    def step(state, _):
        turned = lax.cond(True, lambda z: z @ (1j * jnp.eye(2)), lambda z: z, state[0])
        kept = jnp.matmul(state[2], jnp.eye(2), precision="highest")
        return (turned, state[1] @ jnp.eye(2, dtype=int), kept), None

    first = jnp.ones(2, complex), jnp.full(2, 1001), jnp.full(2, 1.001)
    final, _ = scan(step, first, length=3, tuning=Tuning(reference, "bfloat16"))
    assert_close(final, (np.full(2, -1j), np.full(2, 1001), np.full(2, 1.001)))


@pytest.mark.parametrize(("first", "returned"), [(0.0, 1j), (0, 0.5), (0, 1j), (False, 2)])
def test_a_state_too_narrow_for_what_the_step_returns_is_refused(first, returned):
    cell = nj.layers.Recurrent(lambda _, h, x: (h + returned, x), 1, 1, state=np.array([first]))
    with pytest.raises(nj.errors.WiringError, match="would cut off"):
        nj.sequential(cell=cell).apply({}, [np.ones((4, 1, 1), "f")])
