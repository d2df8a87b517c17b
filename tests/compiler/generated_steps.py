"""A grammar of step functions, for comparing any back end with the reference.

A step starts from a pool of `[batch, width]` values: its states, its input, and some made from
weights alone. Each operation adds one more, so that it meets every kind of dependence.
"""

import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

import nerv_jax as nj
from nerv_jax.ops.borders import Borders
from nerv_jax.ops.recurrence import clip_errors, recur
from tests.support import normal, random_flags


@jax.custom_jvp
def steeper(x):
    return jnp.sin(x)


steeper.defjvp(lambda x, dx: (steeper(*x), 2 * dx[0]))


@jax.custom_vjp
def other_when_trained(x):
    return x


other_when_trained.defvjp(lambda x: (x / 2, x), lambda x, error: (error * jnp.cos(x) + 0.01,))


def heads(a):
    count = next(n for n in (4, 3, 2, 1) if a.shape[1] % n == 0)
    return a.reshape(len(a), count, -1)


def by_heads(w, a, _):
    count, size = heads(a).shape[1:]
    return jnp.einsum("bhi,hio->bho", heads(a), w(count, size, size)).reshape(a.shape)


def normalised(a):
    return (a - a.mean(-1, keepdims=True)) * lax.rsqrt(a.var(-1, keepdims=True) + 0.5)


def gated(w, a, b):
    first, second, third = jnp.split(jax.nn.sigmoid(a @ w(a.shape[1], 3 * a.shape[1])), 3, -1)
    return first * b + second * third


def square(w, a):
    return w(a.shape[1], a.shape[1])


def noise(impl):
    def operation(_, a, b):
        key = jax.random.fold_in(jax.random.key(0, impl=impl), (a > 0).sum())
        return b + jax.random.uniform(key, a.shape)

    return operation


def callback(_, a, b):
    return b + jax.pure_callback(
        np.cos, jax.ShapeDtypeStruct(a.shape, a.dtype), lax.stop_gradient(a)
    )


def printing(_, a, b):
    jax.debug.callback(lambda _: None, a)
    return a + b


# `(w, a, b)`, where `w(*shape)` is a weight.
SMOOTH = {
    "product": lambda w, a, b: a @ square(w, a) + b,
    "transposed": lambda w, a, b: jnp.einsum("bi,oi->bo", a, square(w, a)) * b,
    "weight first": lambda w, a, b: (square(w, a) @ a.T + b.T).T,
    "joined": lambda w, a, b: jnp.concatenate([a, b], -1) @ w(2 * a.shape[1], a.shape[1]),
    "narrow": lambda w, a, b: jnp.tanh(a @ w(a.shape[1], 3)) @ w(3, a.shape[1]) - b,
    "vector": lambda w, a, b: (a @ w(a.shape[1]))[:, None] * b,
    "made weight": lambda w, a, b: a @ jnp.tanh(square(w, a) + square(w, a).T),
    "two products": lambda w, a, b: jnp.tanh(a @ square(w, a)) * (a @ square(w, a).T) + b,
    "own precision": lambda w, a, b: jnp.matmul(a, square(w, a), precision="highest"),
    "heads": by_heads,
    "gates": gated,
    "bias": lambda w, a, b: a * w(a.shape[1])[None] + w(),
    "norm": lambda w, a, b: normalised(a + b),
    "head norm": lambda w, a, b: normalised(heads(a)).reshape(a.shape),
    "across heads": lambda w, a, b: (heads(a).sum(1, keepdims=True) * heads(b)).reshape(a.shape),
    "softmax": lambda w, a, b: jax.nn.softmax(a) + jax.nn.logsumexp(b, -1, keepdims=True) / 4,
    "dot": lambda w, a, b: jnp.tanh(jnp.einsum("bi,bi->b", a, b))[:, None] * a,
    "roll": lambda w, a, b: jnp.roll(a, 1, -1) - b[:, ::-1],
    "pad": lambda w, a, b: jnp.pad(a[:, 1:], ((0, 0), (1, 0)), constant_values=0.5) * b,
    "stack": lambda w, a, b: jnp.stack([a, b, a * b], 1)[:, 1:].sum(1),
    "functions": lambda w, a, b: jax.nn.softplus(a) * jax.nn.gelu(b) - jnp.exp(-(a**2)),
    "rare functions": lambda w, a, b: jnp.cos(a) * jax.nn.gelu(b, False) + (2 + b**2) ** -0.3,
    "quotient": lambda w, a, b: a / jnp.sqrt(1 + b * b) + jnp.log(1 + a * a),
    "custom jvp": lambda w, a, b: steeper(a) + b,
    "custom vjp": lambda w, a, b: clip_errors(a, 0.01) + b,
    "custom forward": lambda w, a, b: other_when_trained(a) * b,
    "stopped": lambda w, a, b: lax.stop_gradient(a) * b,
    "inner jit": lambda w, a, b: jax.jit(lambda a: jnp.tanh(a @ square(w, a)))(a) + b,
}
KINKED = {
    "relu": lambda w, a, b: jax.nn.relu(a + 0.01) - jnp.abs(b - 0.01),
    "maximum": lambda w, a, b: jnp.maximum(a * 0.7 + 0.1, b) + a.max(-1, keepdims=True),
    "where": lambda w, a, b: jnp.where((a > 0.1) & (b < 0.3), a, jnp.clip(b, -0.4, 0.4)),
    "integers": lambda w, a, b: b * ((a * 2.1 + 0.3).astype(jnp.int32) * 2 - 1) / 4,
    "infinite gate": lambda w, a, b: b + (jnp.log(a * 0) @ jnp.abs(square(w, a)) < 0),
}
NOT_NATIVE = {
    "batch mean": lambda w, a, b: a - b.mean(0, keepdims=True),
    "batch product": lambda w, a, b: jnp.tanh(a @ b.T) @ a / len(a),
    "complex": lambda w, a, b: ((a + 1j * b) @ (square(w, a) * (1 + 2j))).imag / 2,
    "empty": lambda w, a, b: a[:, :0] @ w(0, a.shape[1]) + jnp.concatenate([b[:, :0], b], -1),
    "cumsum": lambda w, a, b: jnp.cumsum(a, -1) / a.shape[1] + b,
    "inner scan": lambda w, a, b: lax.scan(lambda c, _: (c @ square(w, a), 0), a, length=2)[0] + b,
    "checkpoint": lambda w, a, b: jax.checkpoint(lambda a: jnp.sin(a @ square(w, a)))(a) + b,
    "callback": callback,
    "effect": printing,
}
NOT_NATIVE_KINKED = {
    "cond": lambda w, a, b: lax.cond(a.sum() > 0.1, lambda: b @ square(w, a), lambda: a),
    "while": lambda w, a, b: (
        b * lax.while_loop(lambda n: n < (a > 0.1).sum(), lambda n: n + 2, 1) / a.size
    ),
    "lookup": lambda w, a, b: jnp.asarray(w(2, a.shape[1]))[(a[:, 0] > 0.1).astype(int)] + b,
    "integer product": lambda w, a, b: (
        b + ((a > 0.1) * 1001 @ jnp.ones((a.shape[1], 1), int)) % 7 / 7
    ),
    "half": lambda w, a, b: b + (a > 0.1).astype(jnp.float16).astype(jnp.float32),
    "threefry": noise("threefry2x32"),
    "rbg": noise("rbg"),
}
OPERATIONS = SMOOTH | KINKED | NOT_NATIVE | NOT_NATIVE_KINKED


class Case(NamedTuple):
    """`operations` are `(name, a, b)`, with places in the pool counted back from its end."""

    operations: list
    steps: int = 4
    batch: int = 3
    width: int = 6
    reverse: bool = False
    flags: int | None = None
    precision: str = "float32"


@st.composite
def cases(draw, native=False, widths=range(1, 13), batches=range(1, 5)):
    """With `native`, only steps that the native loop must take."""
    precision = draw(st.sampled_from(["float32", "float32", "bfloat16"]))
    names = [*SMOOTH, *(() if native else NOT_NATIVE)]
    if precision == "float32":  # a rounding of 8 bits would now and then fall across a kink
        names += [*KINKED, *(() if native else NOT_NATIVE_KINKED)]
    place = st.integers(1, 6)
    return Case(
        draw(st.lists(st.tuples(st.sampled_from(names), place, place), min_size=3, max_size=6)),
        draw(st.integers(2, 7)),
        draw(st.sampled_from(batches)),
        draw(st.sampled_from(widths)),
        draw(st.booleans()),
        draw(st.none() | st.integers(0, 99)),
        precision,
    )


def run(case, tuning, weights, state, xs):
    """The final state and the outputs. `weights` gains those that the step asks for."""

    def step(state, x):
        def weight_of(number):
            def weight(*shape):
                name = f"{number} {shape}"
                scale = max((1, *shape[-2:-1])) ** -0.5 / (1 + (len(shape) == 1))
                fresh = scale * normal(zlib.crc32(name.encode()), *shape)
                return weights.setdefault(name, np.asarray(fresh, np.float32))

            return weight

        fixed = jnp.broadcast_to(weight_of("pool")(case.width), x.shape)
        pool = [jnp.tanh(fixed), fixed, state[1], jnp.sin(x), x, state[0]]
        for number, (name, a, b) in enumerate(case.operations):
            pool.append(OPERATIONS[name](weight_of(number), pool[-a], pool[-b]))
        h = jnp.tanh(sum(pool[6:]) / len(case.operations))
        return (h, (state[1] + jnp.tanh(pool[-2])) / 2), (h, pool[-1])

    if case.flags is None:
        return nj.scan(step, state, xs, reverse=case.reverse, tuning=tuning)
    flags = random_flags(case.flags, case.steps, case.batch)
    borders = Borders.from_flags(jnp.asarray(flags), jnp.ones(case.batch, bool))[0]
    initial = jax.tree.map(lambda leaf: leaf[::-1] / 2, state)
    return recur(step, initial, state, xs, borders, tuning, reverse=case.reverse)


def arguments(case):
    shape = case.batch, case.width
    weights, state, xs = {}, (normal(1, *shape), normal(2, *shape)), normal(3, case.steps, *shape)
    jax.eval_shape(lambda: run(case, nj.Tuning(reference=True), weights, state, xs))
    return weights, state, xs


def values_and_gradients(case, **choices):
    """The results alone, those under differentiation, and the gradients of everything."""
    tuning = nj.Tuning(precision=case.precision, **choices)

    def total(*given):
        results = tuning.compute(lambda: run(case, tuning, *given))
        return sum(jnp.sin(leaf + 1).sum() for leaf in jax.tree.leaves(results)), results

    def both(*given):
        return total(*given)[1], jax.grad(total, (0, 1, 2), has_aux=True)(*given)

    return jax.jit(both)(*arguments(case))


def assert_agrees(case, *loops, **choices):
    expected = jax.tree.leaves_with_path(values_and_gradients(case, reference=True))
    # Each product in a chain may round to 8 bits; on a CPU the reference's need not round at all.
    tolerance = {"float32": 3e-5, "bfloat16": 5e-2}[case.precision]
    for loop in loops:
        actual = jax.tree.leaves(values_and_gradients(case, loop=loop, **choices))
        for (path, wanted), got in zip(expected, actual, strict=True):
            assert np.isfinite(wanted).all()
            limit = tolerance * np.abs(wanted).max(initial=1)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=limit, err_msg=f"{loop} {path}")
