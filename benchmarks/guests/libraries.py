"""A loss and its gradient in other JAX libraries, with and without `nj.accelerate`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
from flax import nnx

import nerv_jax as nj
from benchmarks.loops import drawn, race, row, summary

BATCH, STEPS, INPUTS, WIDTH = 16, 100, 16, 64


def jobs() -> Iterator[tuple[str, Callable[[Any, Any], Any], Any]]:
    """A name, a function of parameters and of `[batch, time, inputs]`, and its parameters."""
    key, x, h = jax.random.key(0), drawn(BATCH, STEPS, INPUTS), jnp.zeros((BATCH, WIDTH))

    rnn = nn.RNN(nn.OptimizedLSTMCell(WIDTH))
    yield "linen `RNN`, LSTM", rnn.apply, rnn.init(key, x)
    lifted = nn.scan(
        nn.GRUCell, variable_broadcast="params", split_rngs={"params": False}, in_axes=1
    )(WIDTH)
    yield "linen `scan`, GRU", lambda p, x: lifted.apply(p, h, x)[1], lifted.init(key, h, x)

    model = nnx.RNN(nnx.LSTMCell(INPUTS, WIDTH, rngs=nnx.Rngs(0)))
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    yield "NNX `RNN`, LSTM", lambda p, x: nnx.merge(graph, p, rest, copy=True)(x), params
    scan = nnx.scan(lambda cell, h, x: cell(h, x), in_axes=(None, nnx.Carry, 1))
    cell = nnx.GRUCell(INPUTS, WIDTH, rngs=nnx.Rngs(0))
    yield "NNX `scan`, GRU", lambda cell, x: scan(cell, h, x)[1], cell

    def one_sequence(cell: Any, xs: Any) -> Any:
        return jax.lax.scan(lambda h, x: (cell(x, h),) * 2, h[0], xs)[1]

    yield "Equinox, GRU", jax.vmap(one_sequence, (None, 0)), eqx.nn.GRUCell(INPUTS, WIDTH, key=key)

    layer = keras.layers.LSTM(WIDTH, return_sequences=True)
    layer.build(x.shape)
    weights, others = (
        [v.value for v in own] for own in (layer.trainable_variables, layer.non_trainable_variables)
    )
    yield "Keras, LSTM", lambda w, x: layer.stateless_call(w, others, x)[0], weights

    labels = np.random.default_rng(0).integers(1, INPUTS, (BATCH, STEPS // 5))

    def ctc(logits: Any, _: Any) -> Any:
        return optax.ctc_loss(logits, jnp.zeros((BATCH, STEPS)), labels, jnp.zeros(labels.shape))

    yield "`optax.ctc_loss`", ctc, x


def table(turns: int) -> None:
    row("job", "accelerated, ms", "as it is, ms", "ratio", heading=True)
    ratios, x = [], drawn(BATCH, STEPS, INPUTS)
    for name, function, params in jobs():

        def loss(params: Any, x: Any, function: Any = function) -> Any:
            return (function(params, x) ** 2).mean()

        leaves, structure = jax.tree.flatten(params)  # so that no library's pytrees are timed

        def flat(own: Any, leaves: Any, x: Any, structure: Any = structure) -> Any:
            return own(structure.unflatten(leaves), x)

        runs = {
            way: functools.partial(jax.jit(jax.grad(functools.partial(flat, own))), leaves, x)
            for way, own in (("ours", nj.accelerate(loss)), ("plain", loss))
        }
        for ours, plain in zip(runs["ours"](), runs["plain"](), strict=True):
            assert abs(ours - plain).max() <= 1e-3 * abs(plain).max(), name
        ms = race(runs, turns)
        ratios.append(ms["plain"] / ms["ours"])
        row(name, ms["ours"], ms["plain"], ratios[-1])
    summary(ratios, "All")
