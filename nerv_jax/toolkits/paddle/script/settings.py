"""What a script says beside its layers: arguments, optimisers, defaults, inputs and outputs."""

from collections.abc import Callable
from typing import Any

from nerv_jax.toolkits.paddle.script.draft import (
    CURRENT,
    LayerOutput,
    check_fields,
    given,
    listed,
    require,
)

_TRUTH = {"True": True, "true": True, "1": True, "False": False, "false": False, "0": False}


def get_config_arg(name: str, type: Callable[[Any], Any], default: Any = None) -> Any:
    """The script's argument `name` as `type`, or else `type(default)`."""
    text = CURRENT.get().arguments.get(name)
    if type is bool:
        require(not text or text in _TRUTH, f"The argument {name} must be true or false: {text!r}.")
        return _TRUTH[text] if text else default
    try:
        return type(default if text is None else text)
    except (TypeError, ValueError):
        require(text is not None, f"The argument {name} has no default. Give it in config_args.")
        require(False, f"The argument {name}={text} is no {getattr(type, '__name__', type)}.")


class _Setting:
    """Fields of the OptimizationConfig, and defaults for the parameters made afterwards."""

    def __init__(self, fields: dict[str, Any], **parameter_defaults: Any) -> None:
        self.fields, self.parameter_defaults = fields, parameter_defaults


def MomentumOptimizer(momentum: float | None = None, sparse: bool = False) -> _Setting:
    """SGD with momentum."""
    method = "sparse_momentum" if sparse else "momentum"
    return _Setting({"learning_method": method}, momentum=momentum)


def AdamOptimizer(beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8) -> _Setting:
    """Adam."""
    fields = {"adam_beta1": beta1, "adam_beta2": beta2, "adam_epsilon": epsilon}
    return _Setting({"learning_method": "adam", **fields})


def AdamaxOptimizer(beta1: float, beta2: float) -> _Setting:
    """Adamax."""
    return _Setting({"learning_method": "adamax", "adam_beta1": beta1, "adam_beta2": beta2})


def AdaGradOptimizer() -> _Setting:
    """AdaGrad."""
    return _Setting({"learning_method": "adagrad"})


def _decaying(method: str) -> Callable[..., _Setting]:
    def optimizer(rho: float = 0.95, epsilon: float = 1e-6) -> _Setting:
        """A method whose statistics decay by `rho`."""
        return _Setting({"learning_method": method, "ada_rou": rho, "ada_epsilon": epsilon})

    return optimizer


RMSPropOptimizer = _decaying("rmsprop")
DecayedAdaGradOptimizer = _decaying("decayed_adagrad")
AdaDeltaOptimizer = _decaying("adadelta")


def L2Regularization(rate: float) -> _Setting:
    """Weight decay for the parameters made after `settings`."""
    return _Setting({}, decay_rate=rate)


def ModelAverage(
    average_window: float, max_average_window: int | None = None, do_average_in_cpu: bool = False
) -> _Setting:
    """Test and save with the mean of recent weights."""
    window = {"average_window": average_window, "max_average_window": max_average_window}
    return _Setting({**window, "do_average_in_cpu": do_average_in_cpu})


def settings(
    batch_size: int,
    learning_rate: float = 1e-3,
    learning_rate_decay_a: float = 0.0,
    learning_rate_decay_b: float = 0.0,
    learning_rate_schedule: str = "poly",
    learning_rate_args: str = "",
    async_lagged_grad_discard_ratio: float = 1.5,
    learning_method: _Setting | None = None,
    regularization: Any = None,
    is_async: bool = False,
    model_average: _Setting | None = None,
    gradient_clipping_threshold: float | None = None,
    average_window: float | None = None,
    max_average_window: int | None = None,
    do_average_in_cpu: bool | None = None,
) -> None:
    """Set the optimiser. The last three arguments are the 2016 spelling of `model_average`."""
    Settings(
        batch_size=batch_size,
        algorithm="async_sgd" if is_async else "sgd",
        learning_rate=learning_rate,
        learning_rate_decay_a=learning_rate_decay_a,
        learning_rate_decay_b=learning_rate_decay_b,
        learning_rate_schedule=learning_rate_schedule,
        learning_rate_args=learning_rate_args,
        async_lagged_grad_discard_ratio=async_lagged_grad_discard_ratio,
        gradient_clipping_threshold=gradient_clipping_threshold,
        **given(average_window=average_window, max_average_window=max_average_window),
        **given(do_average_in_cpu=do_average_in_cpu),
    )
    defaults = CURRENT.get().parameter_defaults
    defaults |= given(gradient_clipping_threshold=gradient_clipping_threshold)
    chosen = [learning_method or MomentumOptimizer(), model_average, *listed(regularization)]
    for setting in filter(None, chosen):
        require(
            isinstance(setting, _Setting),
            f"settings takes objects such as AdamOptimizer(), not {setting!r}.",
        )
        Settings(**setting.fields)
        defaults |= setting.parameter_defaults


def Settings(**fields: Any) -> None:
    """Set fields of the OptimizationConfig, or `save_dir`, `init_model_path` or `start_pass`."""
    draft = CURRENT.get()
    for name, value in fields.items():
        is_trainers = name in ("save_dir", "init_model_path", "start_pass")
        kind = "TrainerConfig" if is_trainers else "OptimizationConfig"
        check_fields(kind, {name: value}, "Settings")
        (draft.trainer if is_trainers else draft.optimization)[name] = value


def _default_setter(field: str) -> Callable[[Any], None]:
    def set_default(value: Any) -> None:
        """Give the parameters made from here on this value, unless they have their own."""
        CURRENT.get().parameter_defaults[field] = value

    return set_default


default_momentum = _default_setter("momentum")
default_decay_rate = _default_setter("decay_rate")
default_initial_std = _default_setter("initial_std")
default_initial_mean = _default_setter("initial_mean")
default_gradient_clipping_threshold = _default_setter("gradient_clipping_threshold")
default_num_batches_regularization = _default_setter("num_batches_regularization")
default_initial_strategy = _default_setter("initial_strategy")
default_initial_smart = _default_setter("initial_smart")


def default_update_hooks(hooks: Any) -> None:
    """Give the parameters made from here on these hooks, unless they have their own."""
    CURRENT.get().parameter_defaults["update_hooks"] = [hook.fields for hook in listed(hooks or [])]


def default_device(device: int) -> None:
    """Record a device for the layers made from here on. JAX places the arrays, whatever it is."""
    CURRENT.get().device = device


def model_type(name: str) -> None:
    """Check the kind of model, which here follows from its layers."""
    require(name in ("nn", "recurrent_nn"), f"Models of the type {name!r} are not supported.")


def Inputs(*names: str) -> None:
    """Name the data layers, in the order that they are fed."""
    CURRENT.get().root["input_layer_names"] += names


def Outputs(*names: str) -> None:
    """Name the output layers."""
    CURRENT.get().root["output_layer_names"] += names


def inputs(layers: Any, *more: LayerOutput) -> None:
    """Give the data layers, in the order that they are fed."""
    Inputs(*(CURRENT.get().resolve(layer) for layer in [*listed(layers), *more]))


def outputs(layers: Any, *more: LayerOutput) -> None:
    """Give the output layers. Inputs not yet given are those met depth first from here."""
    draft, chosen = CURRENT.get(), [*listed(layers), *more]
    Outputs(*(draft.resolve(layer) for layer in chosen))
    if draft.root["input_layer_names"]:
        return
    seen, pending = set(), chosen[::-1]
    while pending:
        layer = pending.pop()
        if layer not in seen:
            seen.add(layer)
            pending += layer.parents[::-1]
            if layer.type == "data":
                Inputs(layer.name)
