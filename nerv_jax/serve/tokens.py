"""A language model's step, with the carry of `Network.apply`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax.compiler.packed import PackedStep, PackedWeights, Runner
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.graph import checks
from nerv_jax.graph.execution import execute, fresh_carry
from nerv_jax.graph.network import Network
from nerv_jax.graph.param_checks import needed_params
from nerv_jax.graph.run import Carry, Chunk
from nerv_jax.layers.base import Context, Params
from nerv_jax.ops.borders import Borders
from nerv_jax.serve.kernels import Recipe, kernel_for
from nerv_jax.serve.outline import Outline
from nerv_jax.serve.programs import Served

_MOST_BATCH_SIZES = 4  # each keeps a packed copy of the weights


def first_carry(network: Network, port: str, params: Params, batch: int) -> Carry:
    """Zeros, in slots whose sequences have yet to start."""
    plan = network.plan([port])
    kinds = jax.eval_shape(lambda own: fresh_carry(network.wiring, plan, own, batch), dict(params))
    return jax.tree.map(lambda kind: np.zeros(kind.shape, kind.dtype), kinds)


def token_step(
    network: Network, port: str, params: Params, carry: Carry, tokens: Array
) -> tuple[Array, Carry]:
    """Log-probabilities `[batch, vocabulary]` after `tokens[batch]`, and the carry."""
    tuning, real = Tuning(), jnp.ones((1, len(tokens)), bool)
    borders = {axis: Borders(real, ~was[None], ~real) for axis, was in carry.open.items()}
    chunk, plan = Chunk([tokens[None]], borders, real[0]), network.plan([port])
    (logits,), after = tuning.compute(
        lambda: execute(network.wiring, plan, params, chunk, carry, Context(tuning))
    )
    after = after._replace(open=dict.fromkeys(borders, real[0]))
    after = jax.tree.map(lambda new, old: new.astype(old.dtype), after, carry)
    return jax.nn.log_softmax(logits[0]), after


class Predictor:
    """`token_step` on one model's weights, as a native kernel that NumPy calls."""

    def __init__(self, model: Served, port: str) -> None:
        self._network, self._port, plan = model.network, port, model.network.plan([port])
        self._params = needed_params(model.network.wiring, plan.layers, model.device_params)
        self._ids = range(*Outline(model.network, [port]).inputs[0].id_range or (0, 0))
        is_traced = any(isinstance(x, jax.core.Tracer) for x in self._params.values())
        if is_traced or checks.whole_sequence_layers(model.network.wiring, plan):
            self._ids = range(0)
        # By batch size. A runner that is in use is out of its list, so threads do not meet.
        self._kernels: dict[int, tuple[PackedWeights | None, Any, list[Runner]]] = {}

    def __call__(self, ids: list[int], carry: Any) -> tuple[Array, Carry] | None:
        """None unless there is a kernel, the ids are in range, and the carry is a known one."""
        if min(ids) not in self._ids or max(ids) not in self._ids:
            return None
        if len(ids) not in self._kernels and len(self._kernels) < _MOST_BATCH_SIZES:
            recipe = Recipe.of(self._params, "float32", None)
            kernel, structure = _traced(self._network, self._port, recipe, len(ids))
            weights = None if isinstance(kernel, str) else kernel.packed([*self._params.values()])
            self._kernels[len(ids)] = weights, structure, []
        weights, structure, idle = self._kernels.get(len(ids), (None, None, []))
        leaves, given = jax.tree.flatten(carry)
        if weights is None or (carry is not None and given != structure):
            return None
        try:
            runner = idle.pop()
        except IndexError:
            runner = Runner(weights, 1)
        try:
            if not _fill(runner.states, leaves):
                return None
            runner.frames[0][0] = ids
            runner.run(1)
            after = jax.tree.unflatten(structure, [x.copy() for x in runner.states])
            return jax.device_put(runner.outputs[0][0].copy()), after
        finally:
            idle.append(runner)


def _fill(states: Sequence[np.ndarray], leaves: Sequence[Any]) -> bool:
    for own, x in zip(states, leaves, strict=False):
        is_known = isinstance(x, np.ndarray | Array) and not isinstance(x, jax.core.Tracer)
        if not is_known or (x.shape, x.dtype) != (own.shape, own.dtype):
            return False
    for own, x in zip(states, leaves or [0] * len(states), strict=True):
        own[...] = x
    return True


@functools.lru_cache(maxsize=32)
def _traced(
    network: Network, port: str, recipe: Recipe, batch: int
) -> tuple[PackedStep | str, Any]:
    states, structure = jax.tree.flatten(first_carry(network, port, dict(recipe.kinds), batch))

    def step(params: Params, leaves: Sequence[Array], frames: Sequence[Array]) -> tuple[Any, Any]:
        carry = jax.tree.unflatten(structure, leaves)
        scores, carry = token_step(network, port, params, carry, frames[0])
        return jax.tree.leaves(carry), [scores]

    return kernel_for(step, recipe, states, [np.zeros(batch, np.int32)]), structure
