import jax
import jax.numpy as jnp
import pytest

from nerv_jax import Tuning
from nerv_jax.kernels.scan import scan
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

        final, (hs, echoed) = scan(step, first, xs, tuning, reverse=reverse)
        return jnp.sin(hs + echoed).sum() + final.sum()

    return run


def value_and_gradients(function):
    arguments = WEIGHTS, normal(3, BATCH, DIM), normal(4, STEPS, BATCH, DIM)
    return jax.jit(jax.value_and_grad(function, argnums=(0, 1, 2)))(*arguments)


@pytest.mark.parametrize("name", STEP_FUNCTIONS)
def test_it_equals_the_plain_scan(name):
    reverse = len(name) % 2 == 0
    fast, plain = (total(STEP_FUNCTIONS[name], Tuning(reference=r), reverse) for r in (False, True))
    assert_close(value_and_gradients(fast), value_and_gradients(plain))


@pytest.mark.parametrize(
    ("tuning", "tolerance"),
    [(Tuning(unroll=2, pad_to=8), 1e-5), (Tuning(precision="bfloat16", unroll=9, pad_to=4), 3e-2)],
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
def test_one_product_is_left_in_each_loop(name):
    gradient = jax.grad(total(STEP_FUNCTIONS[name], Tuning()), argnums=(0, 1, 2))
    lowered = jax.jit(gradient).lower(WEIGHTS, normal(0, BATCH, DIM), normal(1, STEPS, BATCH, DIM))
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    on_one_step = [line for line in products if f"(tensor<{BATCH}x" in line]
    assert len(on_one_step) == 2  # one forward and one backward; no weight gradient
