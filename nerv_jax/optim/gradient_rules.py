"""SGD and Adam with global-norm clipping."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nerv_jax.compiler.cached import CachedJit
from nerv_jax.optim.rows import Rows, is_rows
from nerv_jax.optim.rule import Rule, check_settings


class _State(NamedTuple):
    steps: jax.Array
    inner: Any


def sgd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    clip_norm: float | None = None,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
) -> Rule:
    """Clip the gradient's global norm, add `weight_decay * p`, apply momentum, and step.

    Without momentum and decay, the trainer updates only the embedding rows that a chunk used.
    """
    check_settings(momentum=momentum, weight_decay=weight_decay)
    steps = [optax.add_decayed_weights(weight_decay)] if weight_decay else []
    steps += [optax.trace(momentum)] if momentum else []
    return _rule(learning_rate, clip_norm, steps)


def adam(
    learning_rate: optax.ScalarOrSchedule,
    *,
    clip_norm: float | None = None,
    weight_decay: float = 0.0,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> Rule:
    """Clip the gradient's global norm, then step by Adam. `weight_decay` is decoupled (AdamW)."""
    check_settings(weight_decay=weight_decay)
    decay = [optax.add_decayed_weights(weight_decay)] if weight_decay else []
    return _rule(learning_rate, clip_norm, [optax.scale_by_adam(b1, b2, eps), *decay])


def _rule(rate: optax.ScalarOrSchedule, clip_norm: float | None, steps: list[Any]) -> Rule:
    check_settings(learning_rate=rate, clip_norm=clip_norm)
    chain = optax.chain(optax.identity(), *steps)

    def current_rate(state: _State) -> Any:
        return rate(state.steps) if callable(rate) else rate

    def init(params: Any) -> _State:
        return _State(jnp.zeros((), jnp.int32), chain.init(params))

    def update(gradients: Any, state: _State, params: Any = None, **_: Any) -> tuple[Any, _State]:
        values = jax.tree.map(lambda g: g.values if is_rows(g) else g, gradients, is_leaf=is_rows)
        if clip_norm:
            shrink = clip_norm / jnp.maximum(optax.tree.norm(values), clip_norm)
            values = optax.tree.scale(shrink, values)
        values, inner = chain.update(values, state.inner, params)
        values = optax.tree.scale(-current_rate(state), values)
        updates = jax.tree.map(
            lambda g, v: Rows(g.ids, v) if is_rows(g) else v, gradients, values, is_leaf=is_rows
        )
        return updates, _State(optax.safe_increment(state.steps), inner)

    reported = CachedJit(current_rate) if callable(rate) else current_rate
    return Rule(init, update, learning_rate=reported, takes_rows=not steps)
