"""Small networks of every family that is served, and inputs for them."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import nerv_jax as nj
from nerv_jax.serve.kernels import Recipe
from nerv_jax.serve.outline import Outline
from nerv_jax.toolkits.paddle.layers.groups import PaddleConstant
from nerv_jax.toolkits.paddle.layers.sequences import PaddleContext
from tests.support import L, chain, normal, random_params


def own_cell():
    def step(params, state, x):
        h = jnp.tanh(x @ params["w"] + state["h"] @ params["u"]) * jax.nn.softplus(state["gain"])
        return {"h": h, "gain": 0.9 * state["gain"] + h.mean(-1, keepdims=True)}, h

    shapes = {"w": (3, 4), "u": (4, 4), "first": 4}
    return L.Recurrent(step, 3, 4, shapes, lambda p: {"h": p["first"], "gain": jnp.ones(1)})


def delays():
    """Past and future in a row, paths of unequal lag that meet, and two outputs."""
    layers = {"a": L.Tanh(3), "b": L.GRU(3, 3), "sum": L.Sum(3, 3)}
    wires = [("<input>", "a", -2), ("a", "b", 3), ("b", "sum[1]", -1), ("<input>", "sum[2]")]
    wires += [("a", "sum[3]", 1), ("sum", "<output>[1]"), ("<input>", "<output>[2]", 1)]
    return nj.Network(layers, wires)


def cycle():
    """A cell wired from layers that looks ahead, and starts from a per-sequence input."""
    layers = {"mix": L.Affine([3, 4, 2], 4), "tanh": L.Tanh(), "boot": L.Affine(2, 4)}
    wires = [("<input>[1]", "mix[1]", -1), ("tanh", "mix[2]", 2, "boot"), ("<input>[2]", "mix[3]")]
    wires += [("<input>[2]", "boot"), ("mix", "tanh"), ("tanh", "<output>", 1, "boot")]
    return nj.Network(layers, wires, axes={"<input>[2]": None})


def booted():
    """Paddle's memory with a boot bias, behind a layer that looks ahead."""
    layers = {"next": L.Splice(3, [1]), "ones": PaddleConstant(3, 1.0), "boot": L.Bias(3)}
    layers |= {"mix": L.Affine([3, 3], 3), "norm": L.RMSNorm(3), "silu": L.SiLU()}
    wires = [("<input>", "next"), ("next", "ones"), ("ones", "boot"), ("next", "mix[1]")]
    wires += [("silu", "mix[2]", 1, "boot"), ("mix", "norm"), ("norm", "silu")]
    return nj.Network(layers, [*wires, ("silu", "<output>")])


def blocks():
    looking = chain(L.Splice(1, [0, 2]), L.RNN(2, 2))
    tied = chain(L.Affine(1, 1, ids={"weight": "w"}), L.GRU(1, 2))
    return chain(nj.BlockArray([looking, tied, tied, L.Affine(2, 1)]), L.Splice(7, [-1, 1]))


def delayed_ids():
    wires = [("<input>", "embed", -1), ("embed", "<output>")]
    return nj.Network({"embed": L.Embedding(7, 3)}, wires)


def attention():
    layers = {"encoder": L.GRU(2, 4), "query": L.Affine([3, 4], 4), "attend": L.Attention(4, 4)}
    wires = [("<input>[1]", "query[1]"), ("attend.context", "query[2]", 1), ("query", "attend")]
    wires += [("<input>[2]", "encoder"), ("encoder", "attend.keys"), ("encoder", "attend.values")]
    return nj.Network(layers, [*wires, ("attend", "<output>")], axes={"<input>[2]": "source"})


def pools():
    modes = ["last", "first", "mean", "sum", "max"]
    wires = [("gru", mode) for mode in modes]
    wires += [(mode, f"<output>[{number}]") for number, mode in enumerate(modes, start=1)]
    layers = {"gru": L.GRU(3, 4), **{mode: L.Pool(mode) for mode in modes}}
    return nj.Network(layers, [("<input>", "gru"), *wires])


def linear():
    layers = {"decay": L.Sigmoid(3), "scan": L.LinearRecurrence(3)}
    wires = [("<input>", "decay"), ("decay", "scan[1]"), ("<input>", "scan[2]")]
    return nj.Network(layers, [*wires, ("scan", "<output>")])


def residuals():
    """One of them looks ahead, so the stream has to open it."""
    looking = chain(L.RMSNorm(4), L.Splice(4, [0, 1]), L.GRU(8, 4))
    return chain(L.Residual(looking), L.Residual(chain(L.Affine(4, 4), L.SiLU())))


def tagger():
    layers = {"scores": L.GRU(3, 4), "tags": L.Viterbi(4)}
    wires = [("<input>", "scores"), ("scores", "tags"), ("tags", "<output>")]
    return nj.Network(layers, wires)


STREAMING = {
    "cells": lambda: chain(L.LSTM(3, 5, peepholes=True), L.GRU(5, 4), L.RNN(4, 4), L.Affine(4, 2)),
    "language": lambda: nj.language_model(11, 6, tied=True),
    "own cell": lambda: chain(own_cell(), L.LayerNorm(4), L.GELU(), L.LogSoftmax()),
    "projected": lambda: chain(L.LSTM(3, 5, projection=2), L.RNN(2, 3, "relu"), L.Softmax()),
    "splices": lambda: chain(L.Splice(2, [-3, 0, 2]), L.LSTM(6, 3), L.Splice(3, [1, 2])),
    "context": lambda: chain(PaddleContext(2, -2, 4, True), L.Splice(8, [-2, -1])),
    "delays": delays,
    "cycle": cycle,
    "booted": booted,
    "blocks": blocks,
    "frame blocks": lambda: chain(nj.BlockArray([chain(L.Affine(2, 3), L.ReLU())] * 3)),
    "delayed ids": delayed_ids,
    "linear": linear,
    "xlstm": lambda: chain(L.SLSTM(3, 4, 2), L.MLSTM(4, 6, 2)),
    "parallel": lambda: chain(L.CausalConv(3), L.MinGRU(3, 4, positive=True), L.RGLRU(4, 2)),
    "residuals": residuals,
}
WHOLE = {
    "both ways": lambda: chain(
        L.Bidirectional(L.LSTM(3, 2)),
        L.Bidirectional(L.GRU(4, 2)),
        L.RNN(4, 3, reverse=True),
        L.GRU(3, 2, reset_after=False, reverse=True),
    ),
    "own cell both ways": lambda: chain(L.Bidirectional(own_cell())),
    "pools": pools,
    "attention": attention,
    "tagger": tagger,
}


def model_of(name):
    network = (STREAMING | WHOLE)[name]()
    return nj.Model(network, random_params(network))


def sequence(model, seed, length):
    """The inputs of one sequence. A second time axis has another length."""

    def one(given):
        steps = {None: (), "time": (length,)}.get(given.axis, (length + 2,))
        if given.id_range:
            return np.random.default_rng(seed).integers(*given.id_range, steps).astype(np.int32)
        return normal([seed, given.port], *steps, given.width)

    return [one(given) for given in Outline(model.network, None).inputs]


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def is_native(stream):
    return stream.describe().startswith("one native kernel")


def on_road(model, road, *arguments, **options):
    """A stream that surely takes the road "native" or "xla"."""
    if road == "native":
        stream = model.stream(*arguments, **options)
        assert is_native(stream), stream.describe()
        return stream
    plain = Recipe.of
    with mock.patch.object(Recipe, "of", lambda *x: plain(*x)._replace(obstacle="a test asks")):
        stream = nj.Model(model.network, model.params).stream(*arguments, **options)
    assert stream.describe().startswith("XLA runs it")
    return stream
