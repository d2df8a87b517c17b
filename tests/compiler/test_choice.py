"""Which back end a step gets, and what `describe` says of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import nerv_jax as nj
from nerv_jax.compiler import choice
from nerv_jax.errors import UsageError
from nerv_jax.ops.recurrence import clip_errors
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
        (lambda h: jnp.sort(h), "it has no sort"),
        (lambda h: h - h.mean(0) + h @ np.eye(8, dtype="f"), "it mixes the rows"),
        (lambda h: (h * 1j).imag, "complex64"),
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


def test_an_untested_system_gets_the_native_loop_only_by_asking(monkeypatch):
    monkeypatch.setattr(choice, "NATIVE_IS_TESTED", False)
    assert "forward loop: portable, as the native loop has been tested only on" in described(plain)
    assert "forward loop: native" in described(plain, tuning=nj.Tuning(loop="native"))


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
        "   forward loop: portable, as it has no cond",
    } <= set(lines)
    (stateful,) = (line for line in lines if "it needs the state" in line)
    assert "product [3, 8] @ [8, 8]" in stateful and "tanh" in stateful


def test_describe_names_the_back_end_for_the_shape():
    text = described(plain)
    assert "forward loop: native" in text and "backward loop: native" in text
    assert "asks for it" in described(plain, tuning=nj.Tuning(loop="portable"))
    assert "too few frames" in described(plain, 1024, chunk_size=2, batch_size=1)
    assert "too short to fill the vectors" in described(plain, 1, batch_size=4096)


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
