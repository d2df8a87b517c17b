"""An OptimizationConfig as Paddle's own update rule, with a warning for what Paddle ignores."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from nerv_jax.errors import ConfigError, NervWarning, listing, nearest
from nerv_jax.optim.rule import Rule
from nerv_jax.toolkits.paddle.optim.methods import ADAMS, STATISTICS, UNSCHEDULED, Method, Own
from nerv_jax.toolkits.paddle.optim.rule import paddle_rule
from nerv_jax.toolkits.paddle.optim.schedules import Averaging, schedule

_FOR_OUR_METHODS = ("clip_norm", "momentum", "weight_decay")


def build_paddle_optimizer(config: Any, parameters: Mapping[str, Any]) -> Rule:
    """The rule of the OptimizationConfig `config`, for ParameterConfigs by name."""
    name = config.learning_method
    if config.algorithm not in ("sgd", "async_sgd"):
        raise ConfigError(f"The algorithm {config.algorithm!r} is not supported. Use 'sgd'.")
    if name not in STATISTICS:
        raise ConfigError(f"Unknown learning_method {name!r}.{nearest(name, STATISTICS)}")
    if fields := [field for field in _FOR_OUR_METHODS if getattr(config, field)]:
        raise ConfigError(
            f"Without opt_config.method the optimiser is Paddle's, which has no {listing(fields)}. "
            "Set method to 'sgd' or 'adam'. Or set these to 0: Paddle's own are "
            "gradient_clipping_threshold, and each parameter's momentum and decay_rate."
        )
    settings = {id: _own_settings(parameter, config) for id, parameter in parameters.items()}
    _warn_of_ignored(config, {id: own for id, own in settings.items() if not own.is_static})

    @functools.cache
    def settings_of(id: str | None) -> Own:
        if id is None and len(settings) == 1:
            return next(iter(settings.values()))
        if id in settings:
            return settings[id]
        if settings:
            _warn(f"The config has no parameter {id!r}, so that one gets no momentum or decay.")
        return Own(clip=config.gradient_clipping_threshold)

    constants = (config.ada_rou, config.ada_epsilon, config.adam_beta1, config.adam_beta2)
    decays = (config.learning_rate_decay_a, config.learning_rate_decay_b, config.learning_rate_args)
    longest = config.max_average_window if config.has("max_average_window") else None
    return paddle_rule(
        Method(name, config.learning_rate, *constants, adam_epsilon=config.adam_epsilon),
        schedule(config.learning_rate_schedule, config.learning_rate, *decays),
        settings_of,
        config.batch_size,
        Averaging(config.average_window, longest) if config.average_window > 0 else None,
    )


def _own_settings(parameter: Any, config: Any) -> Own:
    method, place = config.learning_method, f"The parameter {parameter.name!r}"
    if parameter.is_static:
        return Own(is_static=True)
    for hook in parameter.update_hooks:
        if hook.type != "pruning" or hook.has("purning_mask_filename"):
            raise ConfigError(f"{place} has a hook other than pruning by sparsity_ratio. Drop it.")
    by_rows = parameter.sparse_update or parameter.sparse_remote_update
    if by_rows and method in (*ADAMS, "adadelta"):
        raise ConfigError(f"{place} has sparse_update, which {method} does not take. Unset it.")
    clip = parameter.gradient_clipping_threshold
    own = Own(
        rate=parameter.learning_rate,
        momentum=parameter.momentum,
        l2=parameter.decay_rate,
        l1=parameter.decay_rate_l1,
        period=max(parameter.num_batches_regularization, 1),
        clip=clip if clip > 0 else config.gradient_clipping_threshold,
        sparsity=max((hook.sparsity_ratio for hook in parameter.update_hooks), default=None),
        by_rows=by_rows and method != "sparse_momentum",  # which is dense momentum, done lazily
    )
    if own.shrinks and own.momentum:
        raise ConfigError(
            f"{place} has momentum, which Paddle refuses together with L1, or with L2 under "
            "sparse_update or num_batches_regularization. Set its momentum to 0."
        )
    return own


def _warn_of_ignored(config: Any, settings: Mapping[str, Own]) -> None:
    method, name = config.learning_method, config.learning_rate_schedule
    if method in ADAMS:
        if ids := [id for id, own in settings.items() if own.l2 and not own.shrinks]:
            _warn(f"As in Paddle, {method} ignores the L2 decay_rate of {listing(ids, 3)}.")
        if ids := [id for id, own in settings.items() if own.momentum]:
            _warn(f"As in Paddle, {method} ignores the momentum of {listing(ids, 3)}.")
    is_flat = name == "poly" and not (config.learning_rate_decay_a and config.learning_rate_decay_b)
    if method in UNSCHEDULED and name != "constant" and not is_flat:
        _warn(f"As in Paddle, {method} ignores the learning_rate_schedule {name!r}.")
    if config.l2weight or config.l1weight not in (0, 0.1):
        _warn(
            "As in Paddle, l1weight and l2weight are ignored outside owlqn. "
            "Give the parameters a decay_rate or decay_rate_l1."
        )


def _warn(message: str) -> None:
    warnings.warn(message, NervWarning, stacklevel=5)
