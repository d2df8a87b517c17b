"""What ONNX's nodes without weights do, in the words of a flow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from nerv_jax.formats.flow import CODE, Flow
from nerv_jax.formats.frameworks.onnx_files.nodes import Constant
from nerv_jax.formats.frameworks.torch_axes import letter
from nerv_jax.formats.onnx.replay.graph import Node

_KEEP_AXES = ("Identity", "Dropout", "Cast", "CastLike")
_KEEP_VALUES = (*_KEEP_AXES, "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_SAME_AS_OURS = ("Relu", "Tanh", "Sigmoid")
_GATES = ("sigmoid", "tanh")
_POOLS = {
    "ReduceMean": "mean", "ReduceMax": "max", "ReduceSum": "total", "GlobalAveragePool": "mean",
    "GlobalMaxPool": "max",
}  # fmt: skip
# What these do depends on axes and indices that are not followed.
_ALONG_AN_AXIS = (
    "Slice", "Gather", "GatherElements", "GatherND", "Split", "Concat", "Expand", "Tile", "Where",
    "ScatterND", "ReverseSequence", "ConstantOfShape", "Range", *_POOLS,
)  # fmt: skip
# On the results of code these are more code, such as sums of sizes, or a cell that is spelt out.
_PARTS_OF_CODE = (
    *ARITHMETIC, "Pow", "Sqrt", "Reciprocal", "Neg", "Abs", "Mod", "Floor", "Ceil", "Min", "Max",
    "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Not", "And", "Or", "ReduceProd",
)  # fmt: skip
# Older opsets spell these activations out, in several ways, so they are told by their values.
_PROBE = np.array([-3, -1, -0.25, 0.5, 2])
_SPELT_OUT = {"gelu": _PROBE * special.ndtr(_PROBE), "silu": _PROBE * special.expit(_PROBE)}
_CURVES: dict[str, Any] = {**ARITHMETIC, "Erf": special.erf, "Sigmoid": special.expit}


class Value(NamedTuple):
    """What an input changes.

    Attributes:
        axes: as in `torch_axes`.
        curve: an earlier step of which this is a function of each element, and that of a probe.
        depth: the most layers with weights on a way from an input.
    """

    step: int
    axes: str = ""
    curve: tuple[int, np.ndarray] | None = None
    depth: int = 0


Given = Sequence[Value | Constant | None]


def step_of(flow: Flow, node: Node, name: str, given: Given, opset: int) -> Value:
    """Add what a node does, at least one of whose inputs is a `Value`."""
    values, operator = [own for own in given if isinstance(own, Value)], node.operator
    x, steps = values[0], [own.step for own in values]
    if operator in ("Shape", "Size"):
        return Value(flow.add(CODE, ""))
    if operator in _KEEP_VALUES and given[0] is x:
        return x._replace(axes=_axes_after(node, given, x.axes))
    curve = _curve(operator, given)
    for activation, expected in _SPELT_OUT.items():
        if curve and np.allclose(curve[1], expected, 1e-6, 1e-6):
            return Value(flow.add(activation, name, curve[0]), x.axes)
    if operator == "Pad" and (ends := _padding(node, given)):
        return Value(flow.add_padding(name, x.step, *ends), x.axes)
    if operator == "Slice" and given[0] is x and _cuts(flow, node, given, x):
        return x
    gated = (flow.steps[step].inputs[0] for step in steps if flow.steps[step].does in _GATES)
    if operator in _PARTS_OF_CODE and CODE in (flow.steps[step].does for step in (*steps, *gated)):
        return Value(flow.add(CODE, ""), x.axes, curve)
    has_code = any(flow.steps[step].does == CODE for step in steps[1:])
    if not has_code and (does := _known(node, given, values, opset)):
        return Value(flow.add(does, name, *steps), "" if operator in _POOLS else x.axes, curve)
    if operator in (*_ALONG_AN_AXIS, *_KEEP_VALUES):
        return Value(flow.add(CODE, "", *steps))
    return Value(flow.add(f"ONNX's {operator}", name, *steps), x.axes, curve)


def _known(node: Node, given: Given, values: list[Value], opset: int) -> str | None:
    operator, options, axes = node.operator, node.attributes, values[0].axes
    if operator in _SAME_AS_OURS or (operator == "Gelu" and options.get("approximate") != "tanh"):
        return operator.lower()
    if operator == "Swish" and options.get("alpha", 1) == 1:
        return "silu"
    if operator in ("Softmax", "LogSoftmax"):
        axis = options.get("axis", -1 if opset >= 13 else 1)
        is_ours = letter(axes, axis) == "f" and (opset >= 13 or letter(axes, -1) == "f")
        return operator.lower() if is_ours else f"{operator} with axis={axis}"
    if operator in _POOLS:
        over = [-1] if operator.startswith("Global") else _numbers(node, given, 1, "axes")
        return _POOLS[operator] if over and [letter(axes, x) for x in over] == ["t"] else None
    if len(values) == len(given) > 1 and operator in ("Add", "Sum", "Mul"):
        return "product" if operator == "Mul" else "sum"
    if len(values) == len(given) > 1 and operator == "Concat":
        return "concat" if letter(axes, options.get("axis")) == "f" else None
    return None


def _curve(operator: str, given: Given) -> tuple[int, np.ndarray] | None:
    curves = [x.curve or (x.step, _PROBE) for x in given if isinstance(x, Value)]
    numbers = [x.value for x in given if isinstance(x, Constant)]
    if operator not in _CURVES or len({base for base, _ in curves}) > 1:
        return None
    if any(x.size != 1 for x in numbers):
        return None
    inputs = [(curves.pop(0)[1] if isinstance(x, Value) else numbers.pop(0).item()) for x in given]
    base = next(x.curve[0] if x.curve else x.step for x in given if isinstance(x, Value))
    with np.errstate(all="ignore"):
        return base, _CURVES[operator](*inputs)


def _numbers(node: Node, given: Given, place: int, name: str) -> list[Any] | None:
    """An input, which older opsets have as an attribute; None if it depends on the data."""
    own = given[place] if place < len(given) else None
    if isinstance(own, Value):
        return None
    return np.ravel(own.value if own else node.attributes.get(name, [])).tolist()


def _axes_after(node: Node, given: Given, axes: str) -> str:
    if node.operator == "Transpose":
        order = node.attributes.get("perm", [])
        axes = axes if len(axes) == len(order) else "?" * (len(order) - 1) + "f"
        return "".join(axes[axis] for axis in order)
    if node.operator == "Squeeze" and axes and (gone := _numbers(node, given, 1, "axes")):
        return "".join(x for k, x in enumerate(axes) if k not in gone and k - len(axes) not in gone)
    if node.operator == "Reshape" and axes == "tb?f":  # as the two directions are joined
        return "tbf" if len(_numbers(node, given, 1, "shape") or ()) == 3 else ""
    return axes if node.operator in _KEEP_AXES else ""


def _padding(node: Node, given: Given) -> tuple[int, int] | None:
    pads, fill = _numbers(node, given, 1, "pads"), _numbers(node, given, 2, "value")
    if (
        not pads
        or fill is None
        or any(fill)
        or node.attributes.get("mode", "constant") != "constant"
    ):
        return None
    pairs = [ends for ends in zip(pads, pads[len(pads) // 2 :], strict=False) if any(ends)]
    return pairs[0] if len(pairs) == 1 else None if pairs else (0, 0)


def _cuts(flow: Flow, node: Node, given: Given, x: Value) -> bool:
    """Whether it only drops last frames that a convolution added, which is then noted."""
    names = enumerate(("starts", "ends", "axes", "steps"), start=1)
    starts, ends, axes, steps = (_numbers(node, given, place, name) for place, name in names)
    if starts != [0] or steps not in ([], [1]) or not axes or letter(x.axes, axes[0]) != "t":
        return False
    return flow.cut(x.step, None) if not ends else ends[0] < 0 and flow.cut(x.step, -ends[0])
