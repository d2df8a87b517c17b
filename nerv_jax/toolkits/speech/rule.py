"""Kaldi nnet1's update rule."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from nerv_jax.errors import UsageError
from nerv_jax.optim.rule import Rule, check_settings


class KaldiState(NamedTuple):
    """The number of updates so far, the momentum, and each leaf's own settings, in tree order."""

    steps: Array
    correction: Any
    settings: list[dict[str, Array]]


def kaldi(
    learning_rate: optax.ScalarOrSchedule = 0.008,
    *,
    momentum: float = 0.0,
    l2_penalty: float = 0.0,
) -> Rule:
    """The rule of Kaldi's affine layer, for the gradient `G` of a sum over `num_frames` frames.

        C = momentum * C + G
        P = P * (1 - rate * l2_penalty * num_frames) - rate * C

    Only weight matrices decay. `init` reads each parameter's own settings from
    `params.metadata[id]["kaldi"]`, where loading a model puts them: `rate` is `learning_rate`
    times "learn_rate_coef", "grad_clip" bounds each element of `C`, and "max_norm" bounds the
    length of each unit's weights, which are a column of `[dim_in, dim_out]`.

    With `l2_penalty`, call `update(gradients, state, params, num_frames=n)`, as `Trainer` does.
    """
    if not 0 <= momentum < 1:
        raise UsageError(f"momentum must be from 0 to below 1, not {momentum!r}.")
    check_settings(learning_rate=learning_rate, l2_penalty=l2_penalty)

    def rate_of(state: KaldiState) -> Any:
        return learning_rate(state.steps) if callable(learning_rate) else learning_rate

    def init(params: Any) -> KaldiState:
        settings = [
            _settings(params, jax.tree_util.keystr(path, simple=True, separator="/"), value)
            for path, value in jax.tree.leaves_with_path(params)
        ]
        return KaldiState(jnp.zeros((), jnp.int32), jax.tree.map(jnp.zeros_like, params), settings)

    def update(
        gradients: Any, state: KaldiState, params: Any = None, *, num_frames: Any = None, **_: Any
    ) -> tuple[Any, KaldiState]:
        if params is None or (l2_penalty and num_frames is None):
            raise UsageError("Kaldi's rule takes update(gradients, state, params, num_frames=n).")

        def one(gradient: Array, before: Array, value: Array, own: Mapping[str, Array]) -> Any:
            correction = momentum * before + gradient if momentum else gradient
            if "grad_clip" in own:
                correction = jnp.clip(correction, -own["grad_clip"], own["grad_clip"])
            rate = rate_of(state) * own["learn_rate_coef"]
            step = -rate * correction
            if l2_penalty:
                step -= rate * l2_penalty * num_frames * own["decays"] * value
            if "max_norm" in own:
                lengths = jnp.linalg.norm(value + step, axis=0, keepdims=True)
                step -= (value + step) * (1 - 1 / jnp.maximum(lengths / own["max_norm"], 1))
            return step.astype(value.dtype), correction.astype(before.dtype)

        leaves = (jax.tree.leaves(tree) for tree in (gradients, state.correction, params))
        results = [one(*parts) for parts in zip(*leaves, state.settings, strict=True)]
        structure = jax.tree.structure(gradients)
        updates, correction = (
            jax.tree.unflatten(structure, [r[k] for r in results]) for k in (0, 1)
        )
        return updates, KaldiState(optax.safe_increment(state.steps), correction, state.settings)

    return Rule(init, update, reduction="sum", learning_rate=rate_of)


def own_settings(params: Any, id: str) -> Mapping[str, float]:
    """What a Kaldi model says of training the parameter `id`."""
    return getattr(params, "metadata", {}).get(id, {}).get("kaldi", {})


def _settings(params: Any, id: str, value: Any) -> dict[str, Array]:
    given = own_settings(params, id)
    rate = given.get("learn_rate_coef", 1.0)
    decays = jnp.ndim(value) == 2 and not id.endswith(("bias", "peepholes"))
    bounds = {
        key: given[key] for key in ("grad_clip", "max_norm") if rate and given.get(key, 0) > 0
    }
    settings = {"learn_rate_coef": rate, "decays": decays, **bounds}
    return {key: jnp.float32(setting) for key, setting in settings.items()}
