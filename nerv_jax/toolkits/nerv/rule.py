"""NERV's update rule."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from nerv_jax.errors import UsageError, check_count
from nerv_jax.optim.rule import Rule
from nerv_jax.params.ids import Patterns, match_ids

_WEIGHT_TYPE = "nerv.LinearTransParam"


class NervState(NamedTuple):
    """The number of updates so far, each parameter's momentum, and whether it decays."""

    steps: Array
    correction: Any
    decays: Any


def nerv(
    learning_rate: optax.ScalarOrSchedule,
    *,
    batch_size: int,
    momentum: float = 0.0,
    weight_cost: float = 0.0,
    decayed: Patterns | None = None,
) -> Rule:
    """NERV's rule (its `lrate`, `batch_size`, `momentum`, `wcost`), for the gradient `G` of a sum.

        C = momentum * C + G
        P = P - learning_rate * (1 - momentum) / batch_size * C
        P = P * (1 - learning_rate * weight_cost)

    The last line applies to the ids or globs in `decayed`. By default these are the parameters
    whose metadata has the type `nerv.LinearTransParam`, and untyped matrices of several rows.
    """
    check_count("batch_size", batch_size)
    if not 0 <= momentum < 1:
        raise UsageError(f"momentum must be from 0 to below 1, not {momentum!r}.")
    if not weight_cost >= 0 or (isinstance(learning_rate, int | float) and not learning_rate >= 0):
        raise UsageError("learning_rate and weight_cost must be at least 0.")

    def rate_of(state: NervState) -> Any:
        return learning_rate(state.steps) if callable(learning_rate) else learning_rate

    def init(params: Any) -> NervState:
        zeros = jax.tree.map(jnp.zeros_like, params)
        return NervState(jnp.zeros((), jnp.int32), zeros, _decays(params, decayed))

    def update(gradients: Any, state: NervState, params: Any = None, **_: Any) -> tuple[Any, Any]:
        if params is None and weight_cost:
            raise UsageError("weight_cost needs the parameters: update(gradients, state, params).")
        rate = rate_of(state)
        correction = jax.tree.map(lambda c, g: momentum * c + g, state.correction, gradients)
        updates = jax.tree.map(
            lambda c: (-rate * (1 - momentum) / batch_size * c).astype(c.dtype), correction
        )

        def with_decay(step: Array, value: Array, decays: Array) -> Array:
            return step - (rate * weight_cost * decays * (value + step)).astype(step.dtype)

        if weight_cost:
            updates = jax.tree.map(with_decay, updates, params, state.decays)
        return updates, NervState(optax.safe_increment(state.steps), correction, state.decays)

    return Rule(init, update, reduction="sum", learning_rate=rate_of)


def _decays(params: Any, decayed: Patterns | None) -> Any:
    """A tree like `params` of 1.0 where a parameter decays, and 0.0 elsewhere."""
    metadata: Mapping[str, Any] = getattr(params, "metadata", {})
    leaves, structure = jax.tree.flatten_with_path(params)
    ids = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]

    def by_type(id: str, value: Any) -> bool:
        kind = metadata.get(id, {}).get("type")
        return kind == _WEIGHT_TYPE if kind else jnp.ndim(value) == 2 and len(value) > 1

    chosen = None if decayed is None else set(match_ids(decayed, ids))
    flags = [
        by_type(id, value) if chosen is None else id in chosen
        for id, (_, value) in zip(ids, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, [jnp.float32(flag) for flag in flags])
