"""A language model's step, compiled once for a batch size."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.graph import checks
from nerv_jax.graph.execution import execute, fresh_carry
from nerv_jax.graph.network import Network
from nerv_jax.graph.param_checks import needed_params
from nerv_jax.graph.run import Carry, Chunk
from nerv_jax.layers.base import Context
from nerv_jax.ops.borders import Borders
from nerv_jax.serve.outline import Outline
from nerv_jax.serve.programs import Served
from nerv_jax.serve.single import SingleStep, Weights, kinds_of, may_be_native

_MOST_BATCH_SIZES = 4  # each keeps a packed copy of the weights


@dataclass(frozen=True, eq=False)
class TokenStep:
    """What a network's step is, whatever its parameters. The carry is that of `Network.apply`."""

    single: SingleStep
    carry_kinds: Carry

    def first_carry(self) -> Carry:
        return jax.tree.map(lambda kind: np.zeros(kind.shape, kind.dtype), self.carry_kinds)

    def __call__(self, weights: Weights, carry: Carry, tokens: Any) -> tuple[Array, Carry]:
        """Log-probabilities `[batch, vocabulary]` after `tokens[batch]`, and the carry."""
        leaves, structure = jax.tree.flatten(carry)
        leaves, (scores,) = self.single.run(weights, leaves, [jnp.int32(tokens).reshape(-1)])
        return scores, jax.tree.unflatten(structure, leaves)


class Predictor:
    """`TokenStep` on one model's weights, with as little Python around each call as is safe."""

    def __init__(self, model: Served, port: str) -> None:
        network, plan = model.network, model.network.plan([port])
        params = needed_params(network.wiring, plan.layers, model.device_params)
        self.step = functools.cache(functools.partial(_prepared, network, port, params))
        self._calls: dict[int, tuple[Any, Weights, Carry]] = {}
        self._ids = range(*Outline(network, [port]).inputs[0].id_range or (0, 0))
        is_traced = any(isinstance(x, jax.core.Tracer) for x in params.values())
        if is_traced or checks.whole_sequence_layers(network.wiring, plan):
            self._ids = range(0)

    def __call__(self, ids: list[int], carry: Any) -> tuple[Array, Carry] | None:
        """None unless the ids are in range, and the carry is this step's and holds known values."""
        if min(ids) not in self._ids or max(ids) not in self._ids:
            return None
        tokens = ids[0] if len(ids) == 1 else np.array(ids, np.int32)  # a number is sent sooner
        if len(ids) not in self._calls:
            if len(self._calls) >= _MOST_BATCH_SIZES:
                return None
            step, weights = self.step(len(ids))
            first = step.first_carry()
            call = _run.lower(step, weights, first, tokens).compile()
            self._calls[len(ids)] = call, weights, first
        call, weights, first = self._calls[len(ids)]
        # A compiled program checks the carry far sooner than Python would. It also refuses traced
        # values, so this machine's code never enters a caller's program, which may be exported.
        try:
            return call(weights, first if carry is None else carry, tokens)
        except (TypeError, ValueError):
            return None


_run = jax.jit(TokenStep.__call__, static_argnums=0)


def _prepared(network: Network, port: str, params: Any, batch: int) -> tuple[TokenStep, Weights]:
    """The step for so many slots, and the weights in the form that it reads."""
    step = _traced(network, port, kinds_of(params), batch, may_be_native(params))
    return step, step.single.prepare(params)


@functools.lru_cache(maxsize=32)
def _traced(network: Network, port: str, params: Any, batch: int, native: bool) -> TokenStep:
    wiring, plan, tuning = network.wiring, network.plan([port]), Tuning()
    first = jax.eval_shape(lambda own: fresh_carry(wiring, plan, own, batch), dict(params))
    leaves, structure = jax.tree.flatten(first)
    kinds = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]

    def step(params: Any, leaves: Sequence[Array], frames: Sequence[Array]) -> tuple[Any, Any]:
        carry, real = jax.tree.unflatten(structure, leaves), jnp.ones((1, batch), bool)
        borders = {axis: Borders(real, ~was[None], ~real) for axis, was in carry.open.items()}
        chunk = Chunk([frames[0][None]], borders, real[0])
        (logits,), carry = tuning.compute(
            lambda: execute(wiring, plan, params, chunk, carry, Context(tuning))
        )
        after = jax.tree.leaves(carry._replace(open=dict.fromkeys(borders, real[0])))
        after = [x.astype(kind.dtype) for x, kind in zip(after, kinds, strict=True)]
        return after, [jax.nn.log_softmax(logits[0])]

    arguments = dict(params), kinds, [jax.ShapeDtypeStruct((batch,), np.int32)]
    return TokenStep(SingleStep(step, arguments, native=native), first)
