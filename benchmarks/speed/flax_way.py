"""The plain Flax way: `nnx.RNN` over a cell, in one jitted step with donated parameters."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks.speed import work


class _Model(nnx.Module):
    def __init__(self, shape: work.Shape, case: str, rngs: nnx.Rngs) -> None:
        cell = nnx.GRUCell if case == "gru" else nnx.OptimizedLSTMCell
        self.embed = nnx.Embed(shape.vocabulary, shape.hidden, rngs=rngs)
        self.rnns = nnx.List(
            nnx.RNN(cell(shape.hidden, shape.hidden, rngs=rngs), time_major=True, rngs=False)
            for _ in range(work.LAYERS)
        )
        self.drop = nnx.Dropout(work.DROPOUT)
        self.out = nnx.Linear(shape.hidden, shape.vocabulary, rngs=rngs)

    def __call__(self, inputs: Any, targets: Any, carries: list[Any], rngs: nnx.Rngs) -> Any:
        x, new = self.drop(self.embed(inputs), rngs=rngs), []
        for rnn, carry in zip(self.rnns, carries, strict=True):
            carry, x = rnn(x, initial_carry=carry, return_carry=True)
            x = self.drop(x, rngs=rngs)
            new.append(carry)
        losses = optax.softmax_cross_entropy_with_integer_labels(self.out(x), targets)
        return losses.sum() / inputs.shape[1], new


def build(shape: work.Shape, case: str, steps: int) -> Callable[[], object]:
    graph, params = nnx.split(_Model(shape, case, nnx.Rngs(0)))
    optimizer = optax.chain(
        optax.clip_by_global_norm(work.CLIP_NORM), optax.sgd(work.LEARNING_RATE)
    )

    def zeros() -> Any:
        return jnp.zeros((shape.batch, shape.hidden))

    carries = [zeros() if case == "gru" else (zeros(), zeros()) for _ in range(work.LAYERS)]
    state = params, optimizer.init(params), carries, jax.random.key(0)
    data = [tuple(map(jnp.asarray, pair)) for pair in zip(*work.chunks(shape, steps), strict=True)]

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, inputs: Any, targets: Any) -> Any:
        params, opt_state, carries, key = state
        key, dropout_key = jax.random.split(key)

        def loss(params: Any) -> Any:
            return nnx.merge(graph, params)(inputs, targets, carries, nnx.Rngs(dropout=dropout_key))

        gradients, carries = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return optax.apply_updates(params, updates), opt_state, carries, key

    def run() -> None:
        nonlocal state
        for inputs, targets in data:
            state = step(state, inputs, targets)
        jax.block_until_ready(state)

    return run
