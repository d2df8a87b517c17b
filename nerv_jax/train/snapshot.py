"""A `TrainState` as arrays and JSON, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.errors import UsageError, check_version
from nerv_jax.formats.run_layout import STATE_PREFIX
from nerv_jax.graph.run import Carry
from nerv_jax.params.placement import DEVICE
from nerv_jax.params.repo import ParamRepo, adopt
from nerv_jax.params.trees import is_key
from nerv_jax.train.dispatch import diverged
from nerv_jax.train.state import Average, History, Position, Report, TrainState

_VERSION = 1


def on_host(params: ParamRepo, infinite: frozenset[str]) -> ParamRepo:
    """A copy that later steps cannot change. What has diverged is never saved.

    The ids in `infinite` held infinities from the start.
    """
    copy = adopt({id: np.array(value) for id, value in params.items()}, params.metadata)
    for id, value in copy.items():
        if np.isnan(value).any() if id in infinite else not np.isfinite(value).all():
            raise diverged(f"The parameter {id!r} stopped being finite.")
    return copy


def take(state: TrainState, infinite: frozenset[str]) -> tuple[ParamRepo, dict[str, Any]]:
    """The parameters under their own ids, with the other arrays; and what is no array."""
    parts = _parts(state, state.carry, state.average)
    others = {
        f"{STATE_PREFIX}{part}/{number}": np.array(_without_key_type(leaf))
        for part, tree in parts.items()
        for number, leaf in enumerate(jax.tree.leaves(tree))
    }
    extra = {
        "version": _VERSION,
        "key": str(jax.random.key_impl(state.key)),
        "history": [dataclasses.asdict(report) for report in state.history],
        "position": state.position._asdict(),
        "drawn": state.drawn,
        "optimiser": _leaf_names(state.opt_state),
    }
    return ParamRepo.merge([on_host(state.params, infinite), adopt(others)]), extra


def restore(
    arrays: ParamRepo, extra: Mapping[str, Any], like: TrainState, carry: Carry
) -> TrainState:
    """The saved state. `like` and `carry` give the structures, which are not stored."""
    check_version("its training state", extra["version"], _VERSION)
    saved = {id: value.shape for id, value in arrays.items() if not id.startswith(STATE_PREFIX)}
    if saved != {id: value.shape for id, value in like.params.items()}:
        raise UsageError("it holds the parameters of another model.")

    if extra["optimiser"] != _leaf_names(like.opt_state):
        raise UsageError("its optimiser state is that of another optimiser.")

    def rebuilt(part: str, template: Any) -> Any:
        prefix = f"{STATE_PREFIX}{part}/"
        count = sum(id.startswith(prefix) for id in arrays)
        if not count and part in ("carry", "average"):
            return None
        leaves = [jnp.asarray(arrays[f"{prefix}{number}"]) for number in range(count)]
        wanted, structure = jax.tree.flatten(template)
        skip = int(part == "carry")  # its batch axis follows the number of devices
        shapes = [np.shape(_without_key_type(x))[skip:] for x in wanted]
        if [x.shape[skip:] for x in leaves] != shapes:
            raise UsageError(f"its {part} state is that of another {part}.")
        return jax.tree.unflatten(structure, map(_typed_like, leaves, wanted))

    templates = _parts(like, carry, Average(like.params, like.step))
    parts = {part: rebuilt(part, template) for part, template in templates.items()}
    sums = tuple(map(tuple, extra["position"]["sums"]))
    return TrainState(
        arrays.select(list(saved)).to(DEVICE),
        parts["optimiser"],
        jax.random.wrap_key_data(parts["key"], impl=extra["key"]),
        parts["step"],
        parts["carry"],
        parts["average"],
        History(Report(**report) for report in extra["history"]),
        Position(**{**extra["position"], "sums": sums}),
        tuple(extra["drawn"]),
    )


def _without_key_type(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _typed_like(data: jax.Array, like: Any) -> jax.Array:
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like)) if is_key(like) else data


def _leaf_names(opt_state: Any) -> list[str]:
    """The fields that hold arrays, such as "mu" and "nu", which tell rules of one shape apart."""
    paths = (path for path, _ in jax.tree.leaves_with_path(opt_state))
    return sorted({key.name for path in paths for key in path if hasattr(key, "name")})


def _parts(state: TrainState, carry: Carry | None, average: Average | None) -> dict[str, Any]:
    return {
        "optimiser": state.opt_state,
        "key": jax.random.key_data(state.key),
        "step": state.step,
        "carry": carry,
        "average": average,
    }
