import gc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import nerv_jax as nj
from nerv_jax.compiler import accelerate
from tests.support import assert_close, normal

W, XS = jnp.asarray(normal(0, 4, 4) / 2), jnp.asarray(normal(1, 10, 3, 4))


def recurrence(w, xs, **options):
    step = lambda h, x: (jnp.tanh(h @ w + x + np.arange(4, dtype="f4") / 4),) * 2  # noqa: E731
    return lax.scan(step, jnp.zeros_like(xs[0]), xs, **options)[1]


def loops(function, *arguments):
    """How many loops of ours, and how many of XLA's."""
    text = str(jax.make_jaxpr(function)(*arguments))
    return text.count("nerv_loop["), text.count(" scan[")


def assert_twins(function, *arguments, outer=0):
    def both(f):
        total = lambda first: jnp.sin(f(first, *arguments[1:])).sum()  # noqa: E731
        return jax.value_and_grad(total)

    faster = both(nj.accelerate(function))
    ours, plain = loops(faster, arguments[0])
    assert ours >= 2 and plain == outer
    assert_close(jax.jit(faster)(arguments[0]), jax.jit(both(function))(arguments[0]), 1e-4)


@jax.custom_vjp
def own_backward(w, xs):
    return recurrence(w, xs)


own_backward.defvjp(
    lambda w, xs: (recurrence(w, xs), (w, xs)),
    lambda kept, error: (3 * kept[0], recurrence(kept[0], error, reverse=True)),
)
own_tangent = jax.custom_jvp(lambda w, xs: recurrence(w, xs))
own_tangent.defjvp(lambda x, dx: (recurrence(*x), recurrence(x[0], 2 * x[1]) @ dx[0]))
spike = jax.custom_jvp(lambda x: (x > 0).astype(x.dtype))
spike.defjvps(lambda dx, _, x: dx / (1 + x * x))

PLACES = {
    "bare": recurrence,
    "reversed and unrolled": lambda w, xs: recurrence(w, xs, reverse=True, unroll=2),
    "jit": jax.jit(recurrence),
    "checkpoint": jax.checkpoint(recurrence),
    "cond": lambda w, xs: lax.cond(w[0, 0] > 0, recurrence, lambda w, x: x @ w, w, xs),
    "scan": lambda w, xs: lax.scan(lambda x, _: (recurrence(w, x), None), xs, length=2)[0],
    "fori_loop": lambda w, xs: lax.fori_loop(0, 10, lambda t, h: jnp.tanh(h @ w + xs[t]), xs[0]),
    "vmap": jax.vmap(recurrence, (None, 1)),
    "custom_vjp": own_backward,
    "custom_jvp": own_tangent,
    "a rule in the step": lambda w, xs: lax.scan(lambda h, x: (spike(h @ w + x), h), xs[0], xs)[1],
    "grad": jax.grad(lambda w, xs: recurrence(w, xs).sum()),
    "grad of checkpoint": jax.grad(lambda w, xs: jax.checkpoint(recurrence)(w, xs).sum()),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_scan_is_found_and_gives_the_same_values_and_gradients(place):
    # A loop around a native one is portable, forward and backward.
    assert_twins(PLACES[place], W, XS, outer=2 * (place == "scan"))


def test_a_scan_in_a_while_loop():
    def function(w, xs):
        body = lambda carry: (carry[0] + 1, recurrence(w, carry[1]))  # noqa: E731
        return lax.while_loop(lambda carry: carry[0] < 3, body, (0, xs))

    assert loops(nj.accelerate(function), W, XS) == (1, 0)
    assert_close(nj.accelerate(function)(W, XS), function(W, XS))


def test_it_speeds_up_inside_shard_map_and_does_no_harm_outside():
    mesh, rows = jax.sharding.Mesh(jax.devices()[:3], "rows"), jax.P(None, "rows")
    mapped = jax.shard_map(mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)
    inside, outside = mapped(nj.accelerate(recurrence)), nj.accelerate(mapped(recurrence))
    assert loops(inside, W, XS) == (1, 0)
    assert_close([jax.jit(f)(W, XS) for f in (inside, outside)], [recurrence(W, XS)] * 2)


def test_vmap_and_jvp_outside():
    for outer in (lambda f: jax.vmap(f, (None, 1)), lambda f: lambda *x: jax.jvp(f, x, x)):
        assert_close(outer(nj.accelerate(recurrence))(W, XS), outer(recurrence)(W, XS), 1e-4)


def test_a_checkpoint_in_a_gradient_stays_a_barrier():
    text = jax.jit(nj.accelerate(PLACES["grad of checkpoint"])).lower(W, XS).as_text()
    assert "optimization_barrier" in text


def test_what_is_no_array_passes_in_and_out_as_it_is():
    def function(tree, steps, *, name, act=None):
        """Its own words."""
        return {"y": act(recurrence(tree["w"], tree["xs"][:steps])), "name": name, "steps": steps}

    faster = nj.accelerate(function)
    found = faster({"w": W, "xs": XS}, 4, name="four", act=jnp.abs)
    assert (found["name"], found["steps"], faster.__doc__) == ("four", 4, "Its own words.")
    assert_close(found["y"], abs(recurrence(W, XS[:4])))
    static = jax.jit(faster, static_argnames=("steps", "name", "act"))
    assert static({"w": W, "xs": XS}, 2, name=None, act=jnp.abs)["y"].shape == (2, 3, 4)


def test_a_changed_closure_is_followed():
    weights = [W]
    faster = nj.accelerate(lambda xs: recurrence(weights[0], xs))
    faster(XS)
    weights[0] = -W
    assert_close(faster(XS), recurrence(-W, XS))


def test_a_compiled_function_is_not_compiled_again(caplog):
    faster = nj.accelerate(jax.jit(recurrence))
    with jax.log_compiles():
        faster(W, XS)
        assert "Compiling" in caplog.text
        caplog.clear()
        faster(W, XS)
    assert "Compiling" not in caplog.text


def test_replacements_go_with_their_functions():
    def count():
        jax.clear_caches()
        for _ in range(3):  # an inner jaxpr goes only after the outer one
            gc.collect()
        return len(accelerate._REPLACEMENTS)

    before = count()
    jax.eval_shape(nj.accelerate(jax.jit(lambda w: recurrence(w, XS))), W)
    assert count() <= before


def test_effects_and_references_are_kept():
    seen, total = [], jax.new_ref(jnp.zeros(()))

    @jax.jit
    def function(total, xs):
        def step(_, x):
            jax.debug.callback(seen.append, x, ordered=True)
            total[...] += x
            return None, None

        lax.scan(step, None, xs)
        return recurrence(W, XS)

    assert_close(nj.accelerate(function)(total, jnp.arange(3.0)), recurrence(W, XS))
    jax.effects_barrier()
    assert seen == [0, 1, 2] and total[...] == 3


def drawn_for(module, *inputs):
    kinds, structure = jax.tree.flatten(jax.eval_shape(module.init, jax.random.key(0), *inputs))
    return structure.unflatten(normal(n, *kind.shape) / 2 for n, kind in enumerate(kinds))


def test_linens_rnn_and_scan():
    x = XS.swapaxes(0, 1)
    rnn = nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(5)), nn.RNN(nn.GRUCell(5)))
    lengths = jnp.array([10, 4, 7])
    assert_twins(lambda p: rnn.apply(p, x, seq_lengths=lengths), drawn_for(rnn, x))
    cell = nn.scan(nn.GRUCell, variable_broadcast="params", split_rngs={"params": False})(4)
    assert_twins(lambda p: cell.apply(p, XS[0], XS)[1], drawn_for(cell, XS[0], XS))


def test_nnxs_rnn_and_scan():
    graph, params, rest = nnx.split(nnx.RNN(nnx.LSTMCell(4, 5, rngs=nnx.Rngs(0))), nnx.Param, ...)
    assert_twins(lambda params: nnx.merge(graph, params, rest, copy=True)(XS), params)
    scan = nnx.scan(lambda cell, h, x: cell(h, x), in_axes=(None, nnx.Carry, 0))
    assert_twins(lambda cell: scan(cell, XS[0], XS)[1], nnx.GRUCell(4, 4, rngs=nnx.Rngs(0)))


class Noisy(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.rnn = nnx.RNN(nnx.GRUCell(4, 4, rngs=rngs))
        self.drop, self.norm = nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)

    def __call__(self, x):
        return self.norm(self.drop(self.rnn(x)))


@pytest.mark.parametrize("way", ["module", "method", "argument", "under nnx.jit"])
def test_an_nnx_modules_state_moves_on(way):
    ours, plain = Noisy(), Noisy()
    call = nj.accelerate(lambda model, x: model(x))
    faster = {
        "module": nj.accelerate(ours),
        "method": nj.accelerate(ours.__call__),
        "argument": lambda x: call(ours, x),
        "under nnx.jit": lambda x, call=nnx.jit(call): call(ours, x),  # noqa: B008
    }[way]
    for _ in range(2):
        assert_close(faster(XS), plain(XS), 1e-4)
    assert_close(ours.norm.mean[...], plain.norm.mean[...])


def test_refusals():
    with pytest.raises(nj.NervError, match="must be a function, not int"):
        nj.accelerate(3)
    with pytest.raises(nj.NervError, match="adds or removes variables"):
        nj.accelerate(lambda model: model.sow(nnx.Intermediate, "seen", XS + 1))(Noisy())


def test_optaxs_ctc_loss():
    labels, pads = jnp.array([[1, 2], [3, 3], [2, 0]]), jnp.array([[0, 0], [0, 0], [0, 1.0]])
    assert_twins(lambda x: optax.ctc_loss(x, jnp.zeros((3, 10)), labels, pads), XS.swapaxes(0, 1))


def test_equinox():
    eqx = pytest.importorskip("equinox")

    @eqx.filter_jit
    def last(cell, xs):
        return lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(5), xs)[0]

    cell = eqx.nn.GRUCell(4, 5, key=jax.random.key(0))
    assert_twins(jax.vmap(last, (None, 1)), cell, XS)


def test_keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    if keras.backend.backend() != "jax":
        pytest.skip("Keras already runs on another back end")
    layers = [keras.layers.LSTM(5, return_sequences=True), keras.layers.GRU(5)]
    model = keras.Sequential([keras.Input((10, 4)), *layers])
    weights = [variable.value for variable in model.trainable_variables]
    others = [variable.value for variable in model.non_trainable_variables]
    assert_twins(lambda w: model.stateless_call(w, others, XS.swapaxes(0, 1))[0], weights)
