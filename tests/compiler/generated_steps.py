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


def counts(a):
    return (a > 0.1).sum(-1)


def count(a):
    return counts(a).sum() % 7


def ramped(a):
    """No two values of a row are equal."""
    return a + jnp.arange(a.shape[1], dtype=a.dtype) / 61


def hashed(n):
    n = n.astype(jnp.uint32) * np.uint32(2654435761)
    return (n ^ (n >> 13) ^ (n << (n % 40))).astype(jnp.uint8)


def halvings(n):
    return lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] // 2, c[1] + 1), (n, 0))[1]


def few(w, a):
    return jnp.tanh(a @ w(a.shape[1], 3))


def matrix(w, a):
    """Positive definite, 3 by 3."""
    return 2 * jnp.eye(3, dtype=a.dtype) + few(w, a)[:, None] * few(w, a)[..., None]


def widened(values, like):
    values = values.reshape(len(like), -1)
    return jnp.tile(values, like.shape[1])[:, : like.shape[1]]


def matrix_state(w, a, b):
    state = jnp.tanh(heads(a)[..., None] * heads(b)[..., None, :] + w(heads(a).shape[2]))
    both = jnp.einsum("bhvk,bhk->bhv", state, heads(b)) + jnp.einsum(
        "bhk,bhkv->bhv", heads(a), state
    )
    return (both + (state @ state).mean(-1)).reshape(a.shape) / state.shape[-1]


def attention(w, a, b):
    memory = w(len(a), 5, a.shape[1])
    return b + jnp.einsum("bs,bsd->bd", jax.nn.softmax(jnp.einsum("bsd,bd->bs", memory, a)), memory)


def convolution(w, a, b):
    x, layout = jnp.stack([a, b], -1), ("NWC", "WIO", "NWC")
    wide = lax.conv_general_dilated(x, w(3, 2, 9), [1], "SAME", dimension_numbers=layout)
    return jnp.tanh(wide).mean(-1)


def grouped_convolution(w, a, b):
    x = jnp.stack([a, b], 1)
    y = lax.conv_general_dilated(x, w(4, 1, 2), [2], [(2, 3)], [2], [3], feature_group_count=2)
    return y[:, :, : a.shape[1]].mean(1)


def large_solve(w, a, b):
    x, y = (jnp.tanh(own @ w(a.shape[1], 10)) for own in (a, b))
    square = 2 * jnp.eye(10, dtype=a.dtype) + x[:, :, None] * x[:, None] / 5
    found = jnp.linalg.solve(square[:, ::-1], jnp.linalg.cholesky(square) * y[:, None])
    return b + widened(found.mean(-1), a)


def long_scan(w, a, b):
    def inner(c, x):
        return jnp.tanh(c @ square(w, a) + x * b), c

    last, cs = lax.scan(inner, a, w(9), reverse=True)
    return last + cs.mean(0)


def noise(impl):
    def operation(_, a, b):
        first, second = jax.random.split(jax.random.fold_in(jax.random.key(0, impl=impl), count(a)))
        gaussian = jax.random.normal(second, a.shape[1:], a.dtype)
        return b + jax.random.uniform(first, a.shape, a.dtype) + gaussian / 4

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
# What the native loop holds beyond flat rows of float32.
WIDER = {
    "batch mean": lambda w, a, b: a - b.mean(0, keepdims=True),
    "batch product": lambda w, a, b: jnp.tanh(a @ b.T) @ a / len(a),
    "whole sum": lambda w, a, b: a * jnp.tanh((a * b).mean()),
    "complex": lambda w, a, b: ((a + 1j * b) @ (square(w, a) * (1 + 2j))).imag / 2,
    "complex functions": lambda w, a, b: abs(jnp.exp(1j * a - b * b) / (2 + b * 1j) ** 2 + 1) - 1,
    "fft": lambda w, a, b: jnp.fft.irfft(jnp.fft.rfft(a, 2 * a.shape[1]) * 1j)[:, ::2] + b,
    "long fft": lambda w, a, b: widened(abs(jnp.fft.ifft(jnp.fft.rfft(a, 144), 130) + 1), b),
    "pool": lambda w, a, b: b + lax.reduce_window(a, 0.0, lax.add, (1, 3), (1, 1), "SAME") / 3,
    "one number": lambda w, a, b: a * jnp.tanh(b[0, 0]) + jnp.exp(-(a[0, 0] ** 2)),
    "empty": lambda w, a, b: a[:, :0] @ w(0, a.shape[1]) + jnp.concatenate([b[:, :0], b], -1),
    "cumsum": lambda w, a, b: (jnp.cumsum(a, -1) + lax.cumsum(b, 1, True)) / a.shape[1],
    "strides": lambda w, a, b: b + jnp.repeat(a[:, ::2], 2, -1)[:, : a.shape[1]],
    "matrix state": matrix_state,
    "memory": attention,
    "convolution": convolution,
    "grouped convolution": grouped_convolution,
    "solve": lambda w, a, b: b + widened(jnp.linalg.solve(matrix(w, a), few(w, b)[..., None]), a),
    "determinant": lambda w, a, b: b * jnp.linalg.slogdet(matrix(w, a)[:, ::-1])[1][:, None] / 4,
    "cholesky": lambda w, a, b: b + widened(jnp.linalg.cholesky(matrix(w, a)), a),
    "large solve": large_solve,
    "inner scan": lambda w, a, b: lax.scan(lambda c, _: (c @ square(w, a), 0), a, length=2)[0] + b,
    "long scan": long_scan,
    "fori": lambda w, a, b: lax.fori_loop(0, 11, lambda i, c: c + jnp.sin(b - c + i) / 9, a),
    "checkpoint": lambda w, a, b: jax.checkpoint(lambda a: jnp.sin(a @ square(w, a)))(a) + b,
}
WIDER_KINKED = {
    "cond": lambda w, a, b: lax.cond(a.sum() > 0.1, lambda: b @ square(w, a), lambda: a),
    "costly cond": lambda w, a, b: lax.switch(
        count(a), [lambda: a, lambda: long_scan(w, a, b), lambda: jnp.sin(b)]
    ),
    "while": lambda w, a, b: (
        b * lax.while_loop(lambda n: n < count(a), lambda n: n + 2, 1) / a.size
    ),
    "while by rows": lambda w, a, b: b * jax.vmap(halvings)(counts(a))[:, None] / 4,
    "lookup": lambda w, a, b: jnp.asarray(w(3, a.shape[1])).at[counts(a) - 1].get(mode="clip") + b,
    "filling lookup": lambda w, a, b: jnp.take_along_axis(
        a, counts(b)[:, None] * 3 - jnp.arange(a.shape[1]), 1, "fill", 0.5
    ),
    "window": lambda w, a, b: b * lax.dynamic_slice_in_dim(a, 5 * count(b) - 9, 1, 1),
    "write": lambda w, a, b: lax.dynamic_update_slice_in_dim(a, b[:, :1], 3 * count(b) - 2, 1),
    "set": lambda w, a, b: a.at[jnp.arange(len(a)), 2 * counts(b)].set(b[:, 0]),
    "add at": lambda w, a, b: (
        jax.vmap(lambda x, y: x.at[(y * 4 + 0.3).astype(int)].add(y))(a, b) / 2
    ),
    "argmax": lambda w, a, b: b * jax.nn.one_hot(ramped(a).argmax(-1), a.shape[1], dtype=a.dtype),
    "table": lambda w, a, b: b + jnp.interp(a, jnp.arange(5, dtype=a.dtype) - 2.1, w(5)),
    "top": lambda w, a, b: b + widened(lax.top_k(ramped(jnp.tile(a, 10)), 9)[0], a) / 4,
    "sort": lambda w, a, b: b + widened(jnp.sort(ramped(few(w, a))), a),
    "integer product": lambda w, a, b: (
        b + (((a > 0.1) * 1001 @ jnp.ones((a.shape[1], 1), int)) % 7).astype(a.dtype) / 7
    ),
    "bits": lambda w, a, b: b * (hashed(counts(a)) // 37 % 5)[:, None].astype(a.dtype) / 4,
    "half": lambda w, a, b: b + (a > 0.1).astype(jnp.float16).astype(a.dtype),
    "threefry": noise("threefry2x32"),
}
NOT_NATIVE = {"callback": callback, "effect": printing}
NOT_NATIVE_KINKED = {"rbg": noise("rbg")}
NATIVE = SMOOTH | KINKED | WIDER | WIDER_KINKED
OPERATIONS = NATIVE | NOT_NATIVE | NOT_NATIVE_KINKED


class Case(NamedTuple):
    """`operations` are `(name, a, b)`, with places in the pool counted back from its end."""

    operations: list
    steps: int = 4
    batch: int = 3
    width: int = 6
    reverse: bool = False
    flags: int | None = None
    precision: str = "float32"
    dtype: str = "float32"


@st.composite
def cases(draw, native=False, widths=range(1, 13), batches=range(1, 5)):
    """With `native`, only steps that the native loop must take."""
    precision = draw(st.sampled_from(["float32", "float32", "bfloat16"]))
    dtype = draw(st.sampled_from(["float32", "float64"][: 1 + (precision == "float32")]))
    names = [*SMOOTH, *WIDER, *(() if native else NOT_NATIVE)]
    if precision == "float32":  # a rounding of 8 bits would now and then fall across a kink
        names += [*KINKED, *WIDER_KINKED, *(() if native else NOT_NATIVE_KINKED)]
    place = st.integers(1, 6)
    return Case(
        draw(st.lists(st.tuples(st.sampled_from(names), place, place), min_size=3, max_size=6)),
        draw(st.integers(2, 7)),
        draw(st.sampled_from(batches)),
        draw(st.sampled_from(widths)),
        draw(st.booleans()),
        draw(st.none() | st.integers(0, 99)),
        precision,
        dtype,
    )


def run(case, tuning, weights, state, xs):
    """The final state and the outputs. `weights` gains those that the step asks for."""

    def step(state, x):
        def weight_of(number):
            def weight(*shape):
                name = f"{number} {shape}"
                scale = max((1, *shape[-2:-1])) ** -0.5 / (1 + (len(shape) == 1))
                fresh = scale * normal(zlib.crc32(name.encode()), *shape)
                return weights.setdefault(name, np.asarray(fresh, case.dtype))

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
    flags[case.steps - case.flags % 3 :] = 0  # steps that the loop may leave out
    borders = Borders.from_flags(jnp.asarray(flags), jnp.ones(case.batch, bool))[0]
    initial = jax.tree.map(lambda leaf: leaf[::-1] / 2, state)
    state, ys = recur(step, initial, state, xs, borders, tuning, reverse=case.reverse)
    return state, [y[: 1 + np.flatnonzero(flags.any(axis=1)).max(initial=0)] for y in ys]


def arguments(case):
    shape = case.batch, case.width
    weights, state, xs = {}, (normal(1, *shape), normal(2, *shape)), normal(3, case.steps, *shape)
    state, xs = jax.tree.map(lambda x: np.asarray(x, case.dtype), (state, xs))
    jax.eval_shape(lambda: run(case, nj.Tuning(reference=True), weights, state, xs))
    return weights, state, xs


def values_and_gradients(case, change=np.asarray, **choices):
    """The results alone, those under differentiation, and the gradients of everything."""
    tuning = nj.Tuning(precision=case.precision, **choices)

    def total(*given):
        results = tuning.compute(lambda: run(case, tuning, *given))
        return sum(jnp.sin(leaf + 1).sum() for leaf in jax.tree.leaves(results)), results

    def both(*given):
        return total(*given)[1], jax.grad(total, (0, 1, 2), has_aux=True)(*given)

    with jax.enable_x64(case.dtype == "float64"):
        return jax.device_get(jax.jit(both)(*jax.tree.map(change, arguments(case))))


def bears_bfloat16(case):
    """Whether rounding just the arguments moves the reference by under 1%. A step that is more
    sensitive cannot tell a wrong product from a rounded one."""
    exact, rounded = (
        jax.tree.leaves(values_and_gradients(case, change, reference=True))
        for change in (np.asarray, lambda x: x.astype(jnp.bfloat16).astype(x.dtype))
    )
    pairs = zip(exact, rounded, strict=True)
    return all(abs(a - b).max(initial=0) <= abs(a).max(initial=1) / 100 for a, b in pairs)


def assert_agrees(case, *loops):
    expected = jax.tree.leaves_with_path(values_and_gradients(case, reference=True))
    # Each product in a chain may round to 8 bits; on a CPU the reference's need not round at all.
    tolerance = {"float32": 3e-5, "bfloat16": 5e-2}[case.precision]
    tolerance = 1e-11 if case.dtype == "float64" else tolerance
    for loop in loops:
        unroll = 1 if loop == "portable" else None  # or a CPU would take the plain scan
        actual = jax.tree.leaves(values_and_gradients(case, loop=loop, unroll=unroll))
        for (path, wanted), got in zip(expected, actual, strict=True):
            assert np.isfinite(wanted).all()
            limit = tolerance * np.abs(wanted).max(initial=1)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=limit, err_msg=f"{loop} {path}")
