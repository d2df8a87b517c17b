"""Which back end a step gets, and what `describe` says of it."""

import dataclasses
import functools
import platform
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from llvmlite import binding

import nerv_jax as nj
from nerv_jax.compiler import choice, plan
from nerv_jax.errors import UsageError
from nerv_jax.native import target
from nerv_jax.native.emit import arithmetic
from nerv_jax.native.program import assigns
from nerv_jax.ops.recurrence import clip_errors
from tests.native.harness import between_guards, on_machine, running_with
from tests.support import assert_close, normal, random_params

XS = normal(0, 6, 4, 8)


def native_loops(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count("@nerv_loop_")


def described(step, width=8, tuning=None, **shape):
    cell = nj.layers.Recurrent(step, width, width, {"w": (width, width), "b": (width,)})
    trainer = nj.Trainer(nj.sequential(cell=cell), nj.optim.sgd(1.0), tuning=tuning)
    return trainer.describe(**shape)


def plain(p, h, x):
    return (jnp.tanh(x @ (2 * p["w"]) + h @ p["w"]),) * 2


@pytest.mark.parametrize("kind", [nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.GRUCell])
def test_a_flax_cell_runs_natively_by_changing_one_word(kind):
    cell = kind(8, 8, rngs=nnx.Rngs(0))
    structure, weights, rest = nnx.split(cell, nnx.Param, ...)
    first = XS[0] if kind is nnx.GRUCell else (XS[0], XS[1])

    def gradient(scan):
        return jax.grad(lambda w: scan(nnx.merge(structure, w, rest).__call__, first, XS)[1].sum())

    assert native_loops(gradient(nj.scan), weights) == 2
    assert_close(jax.jit(gradient(nj.scan))(weights), jax.jit(gradient(lax.scan))(weights))


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        (lambda h: jnp.sort(jnp.tile(h, 70))[:, :8], "it has no sort"),
        (lambda h: h + lax.linalg.lu(h[:, :0])[2].sum(), "only matrices of 1 to 32 rows"),
        (lambda h: lax.lgamma(h), "it has no lgamma"),
        (lambda h: jnp.tanh(h * 1j).imag, "tanh of complex64"),
        (lambda h: (jax.debug.print(""), h)[1], "it has an effect"),
    ],
)
def test_forcing_the_native_loop_on_a_step_that_it_cannot_take_is_refused(term, reason):
    def run(loop):
        return nj.scan(lambda h, x: (term(h) + x, h), XS[0], XS, tuning=nj.Tuning(loop=loop))

    assert native_loops(lambda: run(None)) == 0
    with pytest.raises(UsageError, match=f"cannot take this step: .*{reason}.* Leave loop=None"):
        run("native")


def test_an_unknown_loop_is_refused():
    with pytest.raises(UsageError, match="native"):
        nj.Tuning(loop="natve")


@pytest.mark.parametrize("works", [True, False])
def test_a_system_that_no_test_runs_on_checks_the_native_loop_first(monkeypatch, works):
    here = dataclasses.replace(target.host(), threads=1 + works)
    monkeypatch.setattr(choice, "_TESTED_SYSTEM", "another")
    monkeypatch.setattr(target, "host", lambda: here)
    if not works:
        monkeypatch.setitem(arithmetic._OTHERS, "tanh", arithmetic._logistic)
    text = described(plain)
    assert ("loop: native" if works else "portable, as the native loop failed its check") in text


def test_a_processor_that_llvm_cannot_describe_gets_the_portable_loop(monkeypatch):
    def unknown():
        raise RuntimeError("failed to get host cpu features.")

    monkeypatch.setattr(binding, "get_host_cpu_features", unknown)
    monkeypatch.setattr(target, "host", target.host.__wrapped__)
    for name, text in [("x86_64", "portable, as it needs AVX2"), ("aarch64", "loop: native")]:
        monkeypatch.setattr(platform, "machine", lambda name=name: name)
        assert text in described(plain)


def test_describe_says_what_was_hoisted_what_stayed_and_why():
    def step(p, h, x):
        gate = lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x) * clip_errors(p["b"], 1.0)
        return plain(p, h * gate, x)

    lines = described(step, batch_size=3).splitlines()
    assert lines[0] == "1. own recurrence: cell (Recurrent)"
    assert {
        "   hoisted, as it needs only weights: mul",
        "   hoisted, as it needs no state: product [3, 8] @ [8, 8]",
        "   stayed, as it is control flow: cond",
        "   stayed, as its custom derivative applies at each step: _clipped",
    } <= set(lines)
    (stateful,) = (line for line in lines if "it needs the state" in line)
    assert "product [3, 8] @ [8, 8]" in stateful and "tanh" in stateful


def test_describe_names_the_back_end():
    text = described(plain)
    assert "forward loop: native" in text and "backward loop: native" in text
    assert "asks for it" in described(plain, tuning=nj.Tuning(loop="portable"))


def cell(h, u, x):
    return jnp.tanh(h @ u + x)


def with_unchanged_weights(scan, u, xs):
    return scan(lambda c, x: ((cell(*c, x), c[1]), c[0]), (xs[0], u), xs)


def with_counter(scan, u, xs):
    def step(carry, _):
        h, t, seen = carry
        h = cell(jnp.where(t % 3 == 0, 0, h), u, xs[t] + seen[t - 2])
        return (h, t + 1, seen.at[t].set(h)), None

    return scan(step, (xs[0], 0, jnp.zeros_like(xs)), length=len(xs))


def with_key(impl, scan, u, xs):
    def step(carry, x):
        key, now = jax.random.split(carry[1])
        return (cell(carry[0] * jax.random.bernoulli(now, 0.8, x.shape), u, x), key), carry[0]

    (h, key), hs = scan(step, (xs[0], jax.random.key(0, impl=impl)), xs, reverse=True)
    return h, hs, jax.random.key_data(key)


def with_mean(scan, u, xs):
    return scan(lambda h, x: (cell(h, u, x), jnp.mean(h * x) / (x > 0).sum()), xs[0], xs)


def with_branch(scan, u, xs):
    def step(carry, x):
        h = lax.cond(carry[1] % 2 == 0, lambda: cell(carry[0], u, x), lambda: carry[0] + x)
        return (h, carry[1] + 1), h

    return scan(step, (xs[0], 0), xs)


def with_spectrum(scan, u, xs):
    return scan(lambda h, x: (cell(h, u, jnp.fft.fft(x).real), jnp.fft.fft(h).imag), xs[0], xs)


def with_likelihood(scan, u, xs):
    def step(carry, x):
        h = cell(carry[0], u, x)
        return (h, carry[1] / 2 + lax.lgamma(2 + h * h).sum(1)), (h, carry[1])

    return scan(step, (xs[0], xs[0, :, 0]), xs, reverse=True)


def with_checkpoint(scan, u, xs):
    return scan(jax.checkpoint(lambda h, x: (cell(h, u, x), h)), xs[0], xs)


@pytest.mark.parametrize(
    "loop",
    [
        with_unchanged_weights, with_counter, with_mean, with_branch, with_spectrum,
        with_likelihood, with_checkpoint,
        *(functools.partial(with_key, impl) for impl in ("threefry2x32", "rbg")),
    ],
)  # fmt: skip
def test_one_operation_costs_neither_the_native_loop_nor_its_threads(monkeypatch, loop):
    def both(scan):
        def total(*given):
            results = loop(scan, *given)
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(results)), results

        return jax.grad(total, (0, 1), has_aux=True)

    monkeypatch.setattr(plan, "_LARGE_CYCLES", 0)
    given = normal(1, 8, 8) / 3, XS
    with on_machine("rows", 2):
        text = nj.describe(both(nj.scan), *given)
        assert_close(jax.jit(both(nj.scan))(*given), jax.jit(both(lax.scan))(*given), 1e-4)
    assert "portable," not in text
    for direction in ("forward", "backward"):
        assert re.search(f"{direction} loop: native, .* 2 threads that share the rows", text), text


def test_a_carried_array_is_written_in_place():
    with running_with(between_guards) as kernels:
        jax.jit(jax.grad(lambda *x: with_counter(nj.scan, *x)[0][0].sum(), (0, 1)))(
            XS[:2].reshape(8, 8), XS
        )[0].block_until_ready()
    assert len(kernels) == 2
    assert all(a.points < XS.size for k in kernels for a in assigns(k.program.work) if not a.how)


def test_nj_describe_gives_each_loop_and_the_users_line_of_a_refusal():
    def step(h, x):
        h = jnp.tanh(h + x)
        return jnp.sort(jnp.tile(h, 70))[:, :8], h

    def function(xs):
        _, ys = nj.scan(lambda h, x: (h / 2 + x, h), xs[0], xs)
        _, zs = jax.jit(lambda ys: nj.scan(step, ys[0], ys, tuning=nj.Tuning(loop="native")))(ys)
        return lax.scan(step, zs[0], zs[:3])

    jnp.sort(jnp.tile(XS[0], 70))  # JAX now holds a trace of `sort` that names this line
    lines = nj.describe(function, jax.ShapeDtypeStruct(XS.shape, XS.dtype)).splitlines()
    first, sorts = function.__code__.co_firstlineno, step.__code__.co_firstlineno + 2
    assert lines[0] == f"1. {__file__}:{first + 1}: 6 steps"
    assert [line.split(",")[0] for line in lines[1:3]] == [
        f"   {direction} loop: native" for direction in ("forward", "backward")
    ]
    assert lines[3] == f"2. {__file__}:{first + 2}: 6 steps"
    assert lines[4].startswith("   forward loop: portable, as it has no sort of more than 512")
    assert lines[4].endswith(f"({__file__}:{sorts})")
    assert lines[-2:] == [
        f"3. {__file__}:{first + 3}: 3 steps",
        "   XLA's own loop, as it is a plain lax.scan",
    ]
    assert nj.describe(jnp.sin, XS) == "There is no loop."


def test_the_portable_forward_loop_on_a_cpu_is_the_plain_one():
    def products(scan):
        def run(u, xs):
            return scan(lambda h, x: (cell(h, u, x @ u), h), xs[0], xs)

        text = jax.jit(run).lower(XS[:2].reshape(8, 8), XS).as_text()
        return re.findall(r"dot_general.* : (.*)", text)

    assert products(functools.partial(nj.scan, tuning=nj.Tuning(loop="portable"))) == products(
        lax.scan
    )


@pytest.mark.parametrize(
    ("term", "rows", "loop", "is_plain"),
    [
        (lambda w, h: h @ w, 64, "portable", True),
        (lambda w, h: jnp.fft.fft(h * w, 1031).real[:, :32], 32, None, True),
        (lambda w, h: h @ w, 1, "portable", False),  # the weight's gradient is one product
        (lambda w, h: lax.lgamma(2 + (h * w[0]) ** 2), 4, None, False),  # the way back is native
    ],
)
def test_a_cpu_gets_the_plain_gradient_where_ours_gains_nothing(term, rows, loop, is_plain):
    def gradient(scan):
        def loss(w, xs):
            return scan(lambda h, x: (jnp.sin(term(w, h) + x), h), xs[0], xs)[1].sum()

        compiled = jax.jit(jax.grad(loss)).lower(*given).compile()
        return sorted(re.findall(r" = (\S+ [a-z-]+)\(", compiled.as_text())), compiled(*given)

    given = normal(1, 32, 32) / 30, normal(2, 5, rows, 32)
    ours, found = gradient(functools.partial(nj.scan, tuning=nj.Tuning(loop=loop)))
    plain, expected = gradient(lax.scan)
    assert (ours == plain) == is_plain
    assert_close(found, expected)


def test_describe_covers_a_wired_cycle():
    layers = {"mix": nj.layers.Affine((8, 8), 8), "tanh": nj.layers.Tanh()}
    wires = [("<input>", "mix[1]"), ("tanh", "mix[2]", 1), ("mix", "tanh"), ("tanh", "<output>")]
    lines = nj.Trainer(nj.Network(layers, wires), nj.optim.sgd(1.0)).describe().splitlines()
    assert lines[0].startswith("1. forward scan: mix")
    assert "   hoisted, as it needs no state: product [20, 8] @ [8, 8]" in lines
    assert any(line.startswith("   backward loop: native") for line in lines)


def test_a_function_in_a_wired_cycle_is_native_and_adds_no_nan_on_padding():
    logarithm = nj.layers.Lambda(lambda x, h: jnp.tanh(jnp.log(x * x) + h), (8, 8), 8)
    wires = [("<input>", "f[1]"), ("f", "mix", 1), ("mix", "f[2]"), ("f", "<output>")]
    network = nj.Network({"f": logarithm, "mix": nj.layers.Affine(8, 8)}, wires)
    flags = np.full(XS.shape[:2], nj.SEQ_NORM)
    flags[3:, 1] = 0

    def gradients(xs, flags):
        def total(params, xs):
            return network.apply(params, [xs], flags=flags)[0][0][:, 1].sum()

        return jax.grad(total, (0, 1))(random_params(network), xs)

    (for_params, for_xs), unpadded = gradients(XS, flags), gradients(XS[:3], None)
    assert_close((for_params, for_xs[:3]), unpadded)
    assert not for_xs[3:].any() and native_loops(gradients, XS, flags) == 2
