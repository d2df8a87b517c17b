"""Whatever Optax calls an optimiser, as the `Rule` that a trainer drives."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from nerv_jax.errors import NervError, UsageError
from nerv_jax.optim.rule import Rule

_COUNTS = ("value", "num_frames", "num_sequences", "epoch")
# A line search refuses every argument but its own, so the sets cannot be joined.
_LINE_SEARCH = ("value", "grad", "value_fn")
_EVERYTHING = (*_COUNTS, "grad", "value_fn", "obj_fn", "grad_fn")


class _WithSlowWeights(NamedTuple):
    """Optax's lookahead keeps its slow weights among the parameters; here they are state."""

    inner: Any
    slow: Any


def as_rule(optimizer: Any) -> Rule:
    """A rule whose `update` takes all that a trainer offers, and passes on what is wanted."""
    has_methods = all(callable(getattr(optimizer, name, None)) for name in ("init", "update"))
    if isinstance(optimizer, type) or not has_methods:
        raise UsageError(
            "optimizer must be built already, such as optax.adam(0.001), not "
            f"{type(optimizer).__name__}."
        )
    is_plain = type(optimizer) is optax.GradientTransformation
    offers: list[tuple[str, ...]] = [() if is_plain else _COUNTS, _LINE_SEARCH, _EVERYTHING]

    def init(params: Any) -> Any:
        state = optimizer.init(params)
        return _WithSlowWeights(state, params) if _find(state, optax.LookaheadState) else state

    def update(gradients: Any, state: Any, params: Any, **offered: Any) -> tuple[Any, Any]:
        call = _first_accepted(optimizer.update, offers, offered)
        if not isinstance(state, _WithSlowWeights):
            return call(gradients, state, params)
        updates, inner = call(gradients, state.inner, optax.LookaheadParams(params, state.slow))
        return updates.fast, _WithSlowWeights(inner, optax.apply_updates(state.slow, updates.slow))

    return Rule(init, update, **_hooks(optimizer))


def _first_accepted(
    update: Callable[..., Any], offers: list[tuple[str, ...]], offered: dict[str, Any]
) -> Callable[..., Any]:
    """Wrappers hide what is inside them, so only a call shows which arguments are needed."""
    named = inspect.signature(update).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in named.values())

    def call(*arguments: Any) -> Any:
        for names in offers:
            extra = {name: offered[name] for name in names if takes_any or name in named}
            try:
                return update(*arguments, **extra)
            except NervError:
                raise
            except (TypeError, ValueError) as error:
                failure = error
        raise UsageError(
            f"The optimiser's update failed: {failure} (A trainer can pass it "
            f"{', '.join(_EVERYTHING)}. Bind other arguments with functools.partial.)"
        ) from failure

    return call


def _hooks(optimizer: Any) -> dict[str, Any]:
    """The keyword arguments of `Rule`."""
    if isinstance(optimizer, Rule):
        return dict(vars(optimizer))
    hooks: dict[str, Any] = {"learning_rate": _injected_rate, "averaged": _evaluated_weights}
    if isinstance(optimizer, optax.MultiSteps) and isinstance(optimizer.inner_opt, Rule):
        hooks |= _inside_multi_steps(optimizer.inner_opt)
    return hooks


def _inside_multi_steps(rule: Rule) -> dict[str, Any]:
    rate, end, averaged = rule.learning_rate, rule.end_epoch, rule.averaged

    def end_epoch(state: Any, params: Any) -> tuple[Any, Any]:
        if end:
            inner, params = end(state.inner_opt_state, params)
            state = state._replace(inner_opt_state=inner)
        return state, params

    return {
        "reduction": rule.reduction,
        "learning_rate": rate and (lambda state: rate(state.inner_opt_state)),
        "averaged": averaged and (lambda state, params: averaged(state.inner_opt_state, params)),
        "end_epoch": end_epoch,
    }


def _injected_rate(state: Any) -> Any:
    """The rate that `optax.inject_hyperparams` keeps, if there is just one."""
    holders = _find(state, optax.InjectStatefulHyperparamsState)
    rates = [
        one.hyperparams["learning_rate"] for one in holders if "learning_rate" in one.hyperparams
    ]
    return rates[0] if len(rates) == 1 and rates[0].ndim == 0 else None


def _evaluated_weights(state: Any, params: Any) -> Any:
    """The weights that Optax says to evaluate."""
    if isinstance(state, _WithSlowWeights):
        return state.slow
    for found in _find(state, optax.contrib.ScheduleFreeState):
        if len(jax.tree.leaves(found.z)) == len(params):  # not under a mask
            return optax.contrib.schedule_free_eval_params(found, params)
    return params


def _find(state: Any, kind: Any) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]
