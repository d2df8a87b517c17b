"""Runs a Paddle network on Paddle's own kind of batch: rows end to end, with start offsets."""

import itertools

import jax
import numpy as np

import nerv_jax as nj
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.graph import padding
from nerv_jax.layers.losses import Loss


def pieces(rows, starts):
    return [rows[a:b] for a, b in itertools.pairwise(starts)]


def window_lengths(network, port, names, data):
    """The input that Paddle's batches lack: the lengths of subsequences or strided windows."""
    wiring = network.wiring
    reader = wiring.readers[wiring.inputs[port]][0][0].layer
    axis = wiring.axis(wiring.feeds[reader][1].source)
    name = next(n for n, end in zip(names, wiring.inputs, strict=False) if wiring.axis(end) == axis)
    starts, stride = data[f"{name}.starts"], network.layers[reader].stride
    if stride:
        return [np.ones(-(-length // stride), int) for length in np.diff(starts)]
    inner = data[f"{name}.substarts"]
    return [np.diff(inner[(inner >= a) & (inner <= b)]) for a, b in itertools.pairwise(starts)]


def as_batch(network, names, data):
    """Inputs and flags, with a spare slot so that padding is always there."""
    axes = [network.wiring.axis(end) for end in network.wiring.inputs]
    columns = []
    for name, axis in zip(names, axes, strict=False):
        rows = data[f"{name}.ids"] if f"{name}.ids" in data else data[f"{name}.value"]
        starts = data.get(f"{name}.starts", np.arange(len(rows) + 1))
        columns.append(pieces(rows, starts) if axis else rows)
    columns += [window_lengths(network, k, names, data) for k in range(len(names), len(axes))]
    count = len(columns[0])
    return *padding.pad_batch(columns, axes, range(count), count + 1), count


def run(network, params, names, data, *, gradients=False, outputs=None, reference=False):
    """The rows of each output, and the gradient of the sum of the costs."""
    inputs, flags, count = as_batch(network, names, data)
    wiring = network.wiring
    ports = [f"<output>[{k + 1}]" for k in range(len(wiring.feeds["<output>"]))] + (outputs or [])
    sources = [feed.source for feed in network.plan(ports, Tuning()).outputs]
    masks = [
        flags[axis].T != 0 if (axis := wiring.axis(source)) else np.arange(count + 1) < count
        for source in sources
    ]

    def cost(params):
        values = network.apply(
            params, inputs, flags=flags, outputs=ports, tuning=nj.Tuning(reference=reference)
        )[0]
        rows = [
            (v.swapaxes(0, 1) if v.ndim == 3 else v)[m] for v, m in zip(values, masks, strict=True)
        ]
        costs = {s: x for s, x in zip(sources, rows, strict=True) if is_cost(network, s.layer)}
        return sum(x.sum() for x in costs.values()), rows

    if not gradients:
        return jax.jit(cost)(params)[1], None
    return jax.jit(jax.grad(cost, has_aux=True))(params)[::-1]


def is_cost(network, name):
    return isinstance(network.layers.get(name), Loss)


def config_of(folder, script):
    """The TrainerConfig of a script's body."""
    (folder / "net.conf").write_text("from paddle.trainer_config_helpers import *\n" + script)
    return nj.TrainerConfig.from_file(folder / "net.conf", allow_script=True)


CLASSIFIER = """
settings(batch_size=8, learning_rate=0.05, learning_method=AdamOptimizer(),
         model_average=ModelAverage(0.1))
words = embedding_layer(data_layer("word", 6), 4, param_attr=ParamAttr("table", is_static=True))
last = last_seq(simple_lstm(words, 3, name="lstm"))
prob = fc_layer(last, 2, SoftmaxActivation(), name="prob")
outputs(classification_cost(prob, data_layer("label", 2), name="cost"))
"""
