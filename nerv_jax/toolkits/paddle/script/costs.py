"""The helpers for costs, CRFs and CTC."""

from collections.abc import Callable
from typing import Any

from nerv_jax.toolkits.paddle.script.attributes import weight_settings
from nerv_jax.toolkits.paddle.script.draft import LayerOutput, given, listed, require
from nerv_jax.toolkits.paddle.script.evaluators import Maybe, classification_error_evaluator
from nerv_jax.toolkits.paddle.script.layers import Name, make_layer, named, size_of


def _cost(
    name: str, type: str, layers: list[Maybe], size: int | None = 1, **fields: Any
) -> LayerOutput:
    return make_layer(name, type, [layer for layer in layers if layer is not None], size, **fields)


def classification_cost(
    input: LayerOutput,
    label: LayerOutput,
    weight: Maybe = None,
    name: Name = None,
    evaluator: Any = classification_error_evaluator,
    layer_attr: Any = None,
    coeff: float = 1.0,
    top_k: int | None = None,
) -> LayerOutput:
    """Cross entropy on a softmax layer, with an evaluator, to which `top_k` goes."""
    size_of(input)
    require(
        input.activation == "softmax",
        f"classification_cost needs a softmax: give {input.name!r} act=SoftmaxActivation().",
    )
    cost = cross_entropy(input, label, named(name, "cost"), coeff, weight, layer_attr)
    for evaluate in listed(evaluator):
        evaluate(
            name=evaluate.__name__, input=input, label=label, **given(weight=weight, top_k=top_k)
        )
    return cost


def cross_entropy(
    input: LayerOutput,
    label: LayerOutput,
    name: Name = None,
    coeff: float = 1.0,
    weight: Maybe = None,
    layer_attr: Any = None,
) -> LayerOutput:
    """`-log input[label]`."""
    name, type = named(name, "cross_entropy"), "multi-class-cross-entropy"
    return _cost(name, type, [input, label, weight], coeff=coeff, layer_attr=layer_attr)


def cross_entropy_with_selfnorm(
    input: LayerOutput,
    label: LayerOutput,
    name: Name = None,
    coeff: float = 1.0,
    softmax_selfnorm_alpha: float = 0.1,
    layer_attr: Any = None,
) -> LayerOutput:
    """Cross entropy on scores that are pushed to sum to one."""
    return _cost(
        named(name, "cross_entropy_with_selfnorm"),
        "multi_class_cross_entropy_with_selfnorm",
        [input, label],
        None,
        coeff=coeff,
        softmax_selfnorm_alpha=softmax_selfnorm_alpha,
        layer_attr=layer_attr,
    )


def _square_error(prefix: str) -> Callable[..., LayerOutput]:
    def cost(
        input: LayerOutput,
        label: LayerOutput,
        weight: Maybe = None,
        name: Name = None,
        coeff: float = 1.0,
        layer_attr: Any = None,
    ) -> LayerOutput:
        """The sum of squared differences."""
        name, layers = named(name, prefix), [input, label, weight]
        return _cost(name, "square_error", layers, coeff=coeff, layer_attr=layer_attr)

    return cost


square_error_cost = regression_cost = _square_error("square_error_cost")
mse_cost = _square_error("mse_cost")


def _unweighted(prefix: str, type: str) -> Callable[..., LayerOutput]:
    def cost(
        input: LayerOutput,
        label: LayerOutput,
        name: Name = None,
        coeff: float = 1.0,
        layer_attr: Any = None,
    ) -> LayerOutput:
        """A cost of a prediction and a label."""
        return _cost(named(name, prefix), type, [input, label], coeff=coeff, layer_attr=layer_attr)

    return cost


multi_binary_label_cross_entropy = _unweighted(
    "multi_binary_label_cross_entropy", "multi_binary_label_cross_entropy"
)
smooth_l1_cost = _unweighted("smooth_l1_cost", "smooth_l1")
huber_classification_cost = _unweighted("huber_classification_cost", "huber_classification")
huber_cost = _unweighted("huber_cost", "huber")


def huber_regression_cost(
    input: LayerOutput,
    label: LayerOutput,
    name: Name = None,
    delta: float = 1.0,
    coeff: float = 1.0,
    layer_attr: Any = None,
) -> LayerOutput:
    """Squared error up to `delta`, and linear beyond."""
    name, type = named(name, "huber_regression_cost"), "huber_regression"
    return _cost(name, type, [input, label], delta=delta, coeff=coeff, layer_attr=layer_attr)


def rank_cost(
    left: LayerOutput,
    right: LayerOutput,
    label: LayerOutput,
    weight: Maybe = None,
    name: Name = None,
    coeff: float = 1.0,
    layer_attr: Any = None,
) -> LayerOutput:
    """The logistic loss of `left - right`."""
    name, layers = named(name, "rank_cost"), [left, right, label, weight]
    return _cost(name, "rank-cost", layers, coeff=coeff, layer_attr=layer_attr)


def sum_cost(input: LayerOutput, name: Name = None, layer_attr: Any = None) -> LayerOutput:
    """The sum of each row."""
    return _cost(named(name, "sum_cost"), "sum_cost", [input], coeff=1.0, layer_attr=layer_attr)


def _crf(
    name: str, type: str, layers: list[Maybe], size: int | None, attr: Any, **fields: Any
) -> LayerOutput:
    classes = size_of(layers[0])
    require(size in (None, classes), f"The CRF has size {size}, but its input has {classes}.")
    weights = [([classes + 2, classes], weight_settings(attr))]
    layer = _cost(name, type, layers, classes, weights=weights, **fields)
    layer.size = 1
    return layer


def crf_layer(
    input: LayerOutput,
    label: LayerOutput,
    size: int | None = None,
    weight: Maybe = None,
    param_attr: Any = None,
    name: Name = None,
    coeff: float = 1.0,
    layer_attr: Any = None,
) -> LayerOutput:
    """The negative log-likelihood of a tag sequence."""
    name, layers = named(name, "crf_layer"), [input, label, weight]
    return _crf(name, "crf", layers, size, param_attr, coeff=coeff, layer_attr=layer_attr)


def crf_decoding_layer(
    input: LayerOutput,
    size: int,
    label: Maybe = None,
    param_attr: Any = None,
    name: Name = None,
    layer_attr: Any = None,
) -> LayerOutput:
    """The best tag sequence or, given `label`, where it is wrong."""
    name = named(name, "crf_decoding_layer")
    return _crf(name, "crf_decoding", [input, label], size, param_attr, layer_attr=layer_attr)


def _ctc(name: str, type: str, layers: list[Maybe], size: int | None, **fields: Any) -> LayerOutput:
    classes = size_of(layers[0])
    require(
        size in (None, classes) and size_of(layers[1]) + 1 == classes,
        f"The input of {name!r} has size {classes}, which must be that of its label, "
        f"{size_of(layers[1])}, and one more for the blank.",
    )
    layer = _cost(name, type, layers, classes, **fields)
    layer.size = 1
    return layer


def ctc_layer(
    input: LayerOutput,
    label: LayerOutput,
    size: int | None = None,
    name: Name = None,
    norm_by_times: bool = False,
    layer_attr: Any = None,
) -> LayerOutput:
    """The CTC loss of probabilities, whose last class is the blank."""
    name = named(name, "ctc_layer")
    return _ctc(
        name, "ctc", [input, label], size, norm_by_times=norm_by_times, layer_attr=layer_attr
    )


def warp_ctc_layer(
    input: LayerOutput,
    label: LayerOutput,
    size: int | None = None,
    name: Name = None,
    blank: int = 0,
    norm_by_times: bool = False,
    layer_attr: Any = None,
) -> LayerOutput:
    """The CTC loss of logits."""
    options = {"blank": blank, "norm_by_times": norm_by_times, "layer_attr": layer_attr}
    return _ctc(named(name, "warp_ctc_layer"), "warp_ctc", [input, label], size, **options)
