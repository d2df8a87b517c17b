"""nerv_jax, through its public `Trainer`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import nerv_jax as nj
from benchmarks.speed import work
from nerv_jax import layers


def wired_lstm(dim_in: int, hidden: int) -> nj.Network:
    """An LSTM as a user would wire it: an affine layer for each gate, and two delays."""
    made: dict[str, layers.Layer] = {name: layers.Product() for name in ("keep", "write", "h")}
    made |= {"c": layers.Sum(), "squash": layers.Tanh()}
    connections: list[Any] = [
        ("f", "keep[1]"), ("c", "keep[2]", 1), ("i", "write[1]"), ("g", "write[2]"),
        ("keep", "c[1]"), ("write", "c[2]"), ("c", "squash"),
        ("o", "h[1]"), ("squash", "h[2]"), ("h", "<output>"),
    ]  # fmt: skip
    for gate in "ifgo":
        made[f"to_{gate}"] = layers.Affine((dim_in, hidden), hidden)
        made[gate] = layers.Tanh() if gate == "g" else layers.Sigmoid()
        connections += [
            ("<input>", f"to_{gate}[1]"),
            ("h", f"to_{gate}[2]", 1),
            (f"to_{gate}", gate),
        ]
    return nj.Network(made, connections)


def step_lstm(dim_in: int, hidden: int) -> layers.Recurrent:
    """An LSTM as a user would write it."""

    def step(params: Any, state: Any, x: Any) -> Any:
        h, c = state
        i, f, g, o = jnp.split(jnp.concatenate([x, h], -1) @ params["w"] + params["b"], 4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    shapes = {"w": (dim_in + hidden, 4 * hidden), "b": (4 * hidden,)}
    return layers.Recurrent(step, dim_in, hidden, shapes, state=(hidden, hidden))


def build(shape: work.Shape, case: str, steps: int, precision: str | None) -> Callable[[], object]:
    cells: dict[str, Any] = {"gru": "gru", "wired": wired_lstm, "step-function": step_lstm}
    network = nj.language_model(
        shape.vocabulary, shape.hidden, work.LAYERS, cells.get(case, "lstm"), work.DROPOUT,
        sampled_softmax=work.SAMPLES if case == "sampled" else 0,
    )  # fmt: skip
    optimizer = nj.optim.sgd(work.LEARNING_RATE, clip_norm=work.CLIP_NORM)
    trainer = nj.Trainer(network, optimizer, tuning=nj.Tuning(precision=precision), progress=False)
    state = trainer.init(jax.random.key(0))
    data = list(nj.chunk_stream(work.tokens(shape, steps), shape.batch, shape.chunk))
    if case == "ragged":
        ids = work.tokens(shape, 2 * steps + 8)
        cuts = np.cumsum(np.random.default_rng(0).integers(*work.SENTENCE_LENGTHS, len(ids)))
        sentences = np.split(ids, cuts[cuts < len(ids)])
        data = list(nj.pack_sequences(sentences, shape.batch, shape.chunk))[:steps]
        assert all(batch.mask.all() for batch in data)
    if case == "evaluation":
        return lambda: trainer.evaluate(state.params, data)
    return lambda: trainer.epoch(state, data)
