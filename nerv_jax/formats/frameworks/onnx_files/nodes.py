"""How ONNX's nodes lay out their weights. Its gate orders are i, o, f, g and z, r, n."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nerv_jax.formats.frameworks.batch_norms import batch_norm
from nerv_jax.formats.frameworks.layouts import RESET_FIRST, Module, Weights, cell_reading
from nerv_jax.formats.onnx.replay.graph import Node

# Our gates among theirs, and the activations that they have by default.
CELLS = {
    "LSTM": ([0, 2, 3, 1], ["Sigmoid", "Tanh", "Tanh"]),
    "GRU": ([1, 0, 2], ["Sigmoid", "Tanh"]),
    "RNN": ([0], ["Tanh"]),
}
_WAYS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_WEIGHT = re.compile(r"(.+)[./](weight(_ih\w*)?|bias|kernel|embeddings|scale|gamma)(:[0-9]+)?")


class Constant(NamedTuple):
    """A value that no input changes, and the stored arrays that it comes from."""

    value: np.ndarray
    ids: tuple[str, ...]


Constants = Sequence[Constant | None]


def modules_of(node: Node, given: Constants) -> list[Module]:
    """One for each direction, or none. `given` has None for what is left out or no constant."""
    given = [*given, *[None] * 8]
    if node.operator in CELLS:
        return list(_cells(node, given))
    rule = _RULES.get(node.operator)
    is_complete = all(x or not name for name, x in zip(node.inputs[1:], given[1:], strict=False))
    return list(rule(node, given)) if rule and (is_complete or rule is _embedding) else []


def scale_and_shift(node: Node, constant: Constant, *, is_first: bool) -> list[Module]:
    """Arithmetic with a vector, as the batch norm that does the same."""
    vector = constant.value.ravel()
    ones, zeros = np.ones_like(vector), np.zeros_like(vector)
    if node.operator == "Div" and (is_first or not vector.all()):
        return []
    sign = -1 if is_first else 1
    scale, shift = {
        "Add": lambda: (ones, vector),
        "Sub": lambda: (sign * ones, -sign * vector),
        "Mul": lambda: (vector, zeros),
        "Div": lambda: (1 / vector, zeros),
    }[node.operator]()
    return list(batch_norm(*_named(node, [constant]), [scale, shift, zeros, ones], 0))


def _module(node: Node, given: Constants, readings: dict[str, Weights], **more: Any) -> Module:
    return Module(*_named(node, given), readings, **more)


def _named(node: Node, given: Constants) -> tuple[str, tuple[str, ...]]:
    """The path that the layer had before it was exported, where it shows, and its ids."""
    ids = tuple(dict.fromkeys(id for own in given if own for id in own.ids))
    paths = [found and found[1] for found in map(_WEIGHT.fullmatch, ids)]
    scope = ""
    if node.name.startswith("/"):  # PyTorch's "/blocks/blocks.0/conv/Conv"
        steps = node.name.split("/")[1:]
        pairs = itertools.pairwise(steps)
        scope = ".".join(step for step, inner in pairs if not inner.startswith(f"{step}."))
    path = next(filter(None, [scope, *paths, node.name, *node.outputs]))
    return path, ids or (path,)


def _cells(node: Node, given: Constants) -> Iterator[Module]:
    stored, options = [*given[1:4], given[7]], node.attributes
    names = [*node.inputs, *[""] * 8]
    if not given[1] or not given[2] or any(names[k] and not given[k] for k in (3, 7)):
        return
    gates, usual = CELLS[node.operator]
    ways = _WAYS[options.get("direction", "forward")]
    activations = [name.lower() for name in options.get("activations", usual * 2)]

    def ordered(values: np.ndarray) -> np.ndarray:
        return values.reshape(len(gates), -1, *values.shape[1:])[gates].reshape(values.shape).T

    for way, reverse in enumerate(ways):
        first, weight, bias, peepholes = (own.value[way] if own else None for own in stored)
        early, late = (None, None) if bias is None else map(ordered, np.split(bias, 2))
        assert first is not None and weight is not None
        weights = cell_reading(ordered(first), ordered(weight), early, late, None)[node.operator]
        kind = node.operator
        if kind == "GRU" and not options.get("linear_before_reset"):
            late = weights.pop("candidate_bias")
            kind, weights["bias"] = RESET_FIRST, weights["bias"] + np.pad(late, (2 * len(late), 0))
        if peepholes is not None and peepholes.any():
            weights["peepholes"] = peepholes.reshape(3, -1)[[0, 2, 1]]
        own = activations[way * len(usual) : (way + 1) * len(usual)]
        unknown = [
            f"{name}={options[name]}" for name in ("clip", "input_forget") if options.get(name)
        ]
        unknown += [f"activations={own}"] * (len(set(own[1:])) > 1)
        settings = {"activation": own[-1], "recurrent_activation": own[0], "unknown": unknown}
        yield _module(node, stored, {kind: weights}, reverse=reverse, settings=settings)


def _linear(node: Node, given: Constants) -> Iterator[Module]:
    """`Gemm`, or a `MatMul` that was given the bias which a later node adds."""
    (_, matrix, bias, *_), options = given, node.attributes
    if not matrix or matrix.value.ndim != 2 or options.get("transA"):
        return
    weight, alpha = (
        matrix.value.T if options.get("transB") else matrix.value,
        options.get("alpha", 1),
    )
    weights = {"weight": weight if alpha == 1 else alpha * weight}
    if bias and bias.value.size not in (1, weight.shape[1]):
        return
    if bias:
        weights["bias"] = np.resize(options.get("beta", 1) * bias.value, weight.shape[1])
    yield _module(node, given, {"Affine": weights})


def _convolution(node: Node, given: Constants) -> Iterator[Module]:
    """Exporters also write one over time as one over an image that is one pixel high or wide."""
    (_, kernel, bias, *_), options = given, node.attributes
    if not kernel or kernel.value.ndim < 3:
        return
    sizes = kernel.value.shape[2:]
    axis, pads = int(np.argmax(sizes)), options.get("pads", [0] * 2 * len(sizes))
    padding = pads[axis], pads[axis + len(sizes)]
    if np.prod(sizes) != sizes[axis] or sum(pads) != sum(padding):
        return
    dilation = options.get("dilations", [1] * len(sizes))[axis]
    reach = (sizes[axis] - 1) * dilation
    same = reach // 2, reach - reach // 2
    padding = {"SAME_UPPER": same, "SAME_LOWER": same[::-1]}.get(
        options.get("auto_pad", ""), padding
    )
    weights = {"weight": kernel.value.reshape(*kernel.value.shape[:2], -1).T}
    weights |= {"bias": bias.value.ravel()} if bias else {}
    settings = {"stride": max(options.get("strides", [1])), "groups": options.get("group", 1)}
    settings |= {"dilation": dilation, "ends": padding}
    yield _module(node, given, {"Conv1d": weights}, settings=settings)


def _embedding(node: Node, given: Constants) -> Iterator[Module]:
    is_table = given[0] and given[0].value.ndim == 2 and given[0].value.dtype.kind == "f"
    if given[0] and is_table and not node.attributes.get("axis"):
        yield _module(node, given, {"Embedding": {"weight": given[0].value}})


def _layer_norm(node: Node, given: Constants) -> Iterator[Module]:
    _, scale, bias, *_ = given
    if scale and scale.value.ndim == 1:
        weights = {"scale": scale.value, "bias": bias.value if bias else np.zeros_like(scale.value)}
        settings = {"epsilon": float(node.attributes.get("epsilon", 1e-5))}
        yield _module(node, given, {"LayerNorm": weights}, settings=settings)


def _batch_norm(node: Node, given: Constants) -> Iterator[Module]:
    vectors = [own.value if own else None for own in given[1:5]]
    return batch_norm(*_named(node, given), vectors, node.attributes.get("epsilon", 1e-5))


_RULES = {
    "Gemm": _linear, "MatMul": _linear, "Conv": _convolution, "Gather": _embedding,
    "LayerNormalization": _layer_norm, "BatchNormalization": _batch_norm,
}  # fmt: skip
