"""The small objects that scripts pass to layer helpers. The names are Paddle's."""

from typing import Any

from nerv_jax.toolkits.paddle.script.draft import Table, given, listed, require


class BaseActivation:
    """An activation, of which a config holds only the name."""

    name = ""


_ACTIVATION_NAMES = {
    "Linear": "",
    "Identity": "",
    "SequenceSoftmax": "sequence_softmax",
    "Exp": "exponential",
    **{
        name: name.lower()
        for name in (
            *("Sigmoid", "Tanh", "STanh", "Relu", "BRelu", "SoftRelu", "Softmax", "Abs"),
            *("Square", "Log", "Sqrt", "Reciprocal", "SoftSign"),
        )
    },
}
ACTIVATIONS = {
    f"{title}Activation": type(f"{title}Activation", (BaseActivation,), {"name": name})
    for title, name in _ACTIVATION_NAMES.items()
}


def activation_name(act: Any, default: str = "") -> str:
    """The name of `act`, or `default` for None."""
    require(
        act is None or isinstance(act, BaseActivation),
        f"An activation must be an object such as TanhActivation(), not {act!r}.",
    )
    return default if act is None else act.name


class HookAttribute:
    """Pruning: keeps the largest `1 - sparsity_ratio` of the initial weights."""

    def __init__(self, type: str, sparsity_ratio: float | None = None) -> None:
        self.fields = given(type=type, sparsity_ratio=sparsity_ratio)


class ParameterAttribute:
    """The name, initial values and own training settings of a parameter."""

    def __init__(
        self,
        name: str | None = None,
        is_static: bool = False,
        initial_std: float | None = None,
        initial_mean: float | None = None,
        initial_max: float | None = None,
        initial_min: float | None = None,
        l1_rate: float | None = None,
        l2_rate: float | None = None,
        learning_rate: float | None = None,
        momentum: float | None = None,
        gradient_clipping_threshold: float | None = None,
        sparse_update: bool = False,
        update_hooks: Any = None,
        initializer: Any = None,
    ) -> None:
        require(initializer is None, "A config cannot hold an initializer. Set the values later.")
        self.fields = given(name=name, gradient_clipping_threshold=gradient_clipping_threshold)
        if initial_std is not None or initial_mean is not None:
            self.fields |= given(initial_std=initial_std, initial_mean=initial_mean)
        elif initial_min is not None and initial_max is not None:
            require(initial_min < initial_max, "initial_min must be below initial_max.")
            mean = (initial_max + initial_min) / 2
            self.fields |= {"initial_mean": mean, "initial_std": mean - initial_min}
            self.fields["initial_strategy"] = 1
        else:
            require(initial_min is initial_max, "Give both initial_min and initial_max.")
            self.fields["initial_smart"] = True
        if is_static:
            self.fields["is_static"] = True
        else:
            self.fields |= given(decay_rate_l1=l1_rate, decay_rate=l2_rate)
            self.fields |= given(learning_rate=learning_rate, momentum=momentum)
        if sparse_update:
            self.fields |= {"sparse_update": True, "sparse_remote_update": True}
        if update_hooks:
            self.fields["update_hooks"] = [hook.fields for hook in listed(update_hooks)]


def weight_settings(attr: Any) -> Table:
    """The ParameterConfig fields that a `param_attr` asks for."""
    require(
        attr is None or isinstance(attr, ParameterAttribute),
        f"A param_attr must be a ParamAttr(...), not {attr!r}.",
    )
    return (attr or ParameterAttribute()).fields


def bias_settings(attr: Any, *, by_default: bool) -> Table | None:
    """The ParameterConfig fields that a `bias_attr` asks for, or None for no bias."""
    if attr is False or (attr is None and not by_default):
        return None
    if attr is None or attr is True:
        return {"initial_mean": 0.0, "initial_std": 0.0}
    return weight_settings(attr)


class ExtraLayerAttribute:
    """Dropout, error clipping and the device of a layer."""

    def __init__(
        self,
        error_clipping_threshold: float | None = None,
        drop_rate: float | None = None,
        device: int | None = None,
    ) -> None:
        self.fields = given(
            error_clipping_threshold=error_clipping_threshold or None,
            drop_rate=drop_rate or None,
            device=device,
        )


class MaxPooling:
    """The maximum over a sequence."""

    type = "max"

    def __init__(self, output_max_index: bool | None = None) -> None:
        self.fields = given(output_max_index=output_max_index)


class AvgPooling:
    """The mean over a sequence."""

    type = "average"
    STRATEGY_AVG, STRATEGY_SUM, STRATEGY_SQROOTN = "average", "sum", "squarerootn"

    def __init__(self, strategy: str = "average") -> None:
        self.fields = {"average_strategy": strategy}


class SumPooling(AvgPooling):
    """The sum over a sequence."""

    def __init__(self) -> None:
        super().__init__("sum")


class SquareRootNPooling(AvgPooling):
    """The sum over a sequence, divided by the root of its length."""

    def __init__(self) -> None:
        super().__init__("squarerootn")


class AggregateLevel:
    """Whether pooling gives a row for each sequence or for each subsequence."""

    TO_NO_SEQUENCE = EACH_TIMESTEP = "non-seq"
    TO_SEQUENCE = EACH_SEQUENCE = "seq"


class ExpandLevel:
    """Whether `expand_layer` repeats a row over a sequence or over a subsequence."""

    FROM_NO_SEQUENCE = FROM_TIMESTEP = "non-seq"
    FROM_SEQUENCE = "seq"


HookAttr = HookAttribute
ParamAttr = ParameterAttribute
ExtraAttr = ExtraLayerAttribute
