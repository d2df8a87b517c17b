"""What a graph does with each stored tensor, which says whether it is a parameter and trains."""

import enum
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nerv_jax.compiler.quantising import holds_waves
from nerv_jax.formats.onnx.replay.graph import Graph, Node
from nerv_jax.formats.onnx.replay.table import DTYPES


class Role(enum.Enum):
    CONSTANT = "a part of the graph"
    FIXED = "a parameter that does not train"
    LEARNT = "a parameter that trains"


class _Use(enum.Flag):
    NONE = 0
    SETTING = enum.auto()  # its value decides a shape, or how an operator works
    STATISTIC = enum.auto()
    WEIGHT = enum.auto()
    # These are weights too, unless they are single numbers.
    SUMMAND = enum.auto()
    FACTOR = enum.auto()


def _uses(use: _Use, text: str) -> dict[tuple[str, int], _Use]:
    """From words such as `Conv:12`, an operator and the places of its inputs."""
    pairs = (word.split(":") for word in text.split())
    return {(name, int(place)): use for name, places in pairs for place in places}


_USES = (
    _uses(_Use.SETTING, "Resize:123 Upsample:1 Range:012 OneHot:1 Pow:1 Dropout:12")
    | _uses(_Use.STATISTIC, "BatchNormalization:34")
    | _uses(_Use.SUMMAND, "Add:01 Sum:01234567")
    | _uses(_Use.FACTOR, "Mul:01")
    | _uses(
        _Use.WEIGHT,
        """MatMul:01 Gemm:012 Einsum:0123 Conv:12 ConvTranspose:12 LSTM:1237 GRU:123 RNN:123
        Gather:0 PRelu:1 BatchNormalization:12 InstanceNormalization:12 GroupNormalization:12
        LayerNormalization:12 RMSNormalization:1""",
    )
)
_ONLY_SIZES = ("Shape", "Size", "EyeLike")
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_MOVES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_STATISTIC = re.compile(
    r"(running|moving|global)_?(mean|var)|(^|[._/])(mean|var|variance|i?std|cmvn)([._/:]|$)", re.I
)
_SHORTEST_SIGNAL = 16


def roles_of(graph: Graph, arrays: Mapping[str, np.ndarray]) -> dict[str, Role]:
    """By id. Graphs that use one name for different values share its uses."""
    nodes, varying = list(_in_order(graph)), set(graph.inputs)
    for node in nodes:
        if node.operator not in _ONLY_SIZES and not varying.isdisjoint(_values_read(node)):
            varying.update(node.outputs)
        for body in node.graphs:
            varying.update(set(body.inputs) - set(_passed_through(node, body)))
    uses: dict[str, _Use] = defaultdict(lambda: _Use.NONE)
    uses |= dict.fromkeys(_single_biases(nodes, _stored(graph, arrays)), _Use.WEIGHT)
    for node in reversed(nodes):
        for place, name in enumerate(node.inputs):
            if name not in varying:
                uses[name] |= _use(node, place, varying, uses)
    return {
        id: _role(id, arrays[id], uses[name])
        for own in graph.walk()
        for name, id in own.weights.items()
    }


def classes_of(graph: Graph, arrays: Mapping[str, np.ndarray], name: str) -> int | None:
    """The fewest rows of the tables in which an input is looked up."""
    tables, names, rows = _stored(graph, arrays), {name}, list[int]()
    for node in _in_order(graph):
        if node.operator in _MOVES and names.intersection(node.inputs[:1]):
            names.update(node.outputs)
        elif node.operator == "Gather" and names.intersection(node.inputs[1:]):
            is_by_row = node.inputs[0] in tables and node.attributes.get("axis", 0) == 0
            rows += tables[node.inputs[0]].shape[:1] if is_by_row else ()
    return min(rows, default=None)


def _stored(graph: Graph, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: arrays[id] for own in graph.walk() for name, id in own.weights.items()}


def _in_order(graph: Graph) -> Iterator[Node]:
    """The nodes of a body follow the node that holds it."""
    for node in graph.nodes:
        yield node
        for body in node.graphs:
            yield from _in_order(body)


def _values_read(node: Node) -> list[str]:
    return list(node.inputs[:1]) if node.operator == "CastLike" else node.reads


def _passed_through(node: Node, body: Graph) -> dict[str, str]:
    """A loop's states that never change, as TensorFlow's weights: inner name to outer name."""
    found = {}
    for outer, inner, last in zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False):
        maker = body.makers.get(last)
        if inner in (maker.inputs if maker and maker.operator == "Identity" else [last]):
            found[inner] = outer
    return found if node.operator == "Loop" else {}


def _use(node: Node, place: int, varying: set[str], uses: Mapping[str, _Use]) -> _Use:
    operator = node.operator.removeprefix("com.microsoft.Fused")
    own, later = _USES.get((operator, place), _Use.NONE), _Use.NONE
    for body in node.graphs:
        for inner, outer in _passed_through(node, body).items():
            later |= uses[inner] if outer == node.inputs[place] else _Use.NONE
    if node.graphs or own is _Use.SETTING or node.operator in _ONLY_SIZES:
        return own | later
    if not varying.isdisjoint(node.outputs):
        return own
    is_whole = DTYPES.get(node.attributes.get("to", 0), np.dtype("f")).kind != "f"
    if node.operator in (*_COMPARISONS, "NonZero") or (node.operator == "Cast" and is_whole):
        return _Use.SETTING
    for name in node.outputs:
        later |= uses[name]
    # What trains might turn negative, and a variance under a root must not.
    return later & _Use.SETTING if node.operator in ("Sqrt", "Log") else later


def _single_biases(nodes: Sequence[Node], stored: Mapping[str, np.ndarray]) -> Iterator[str]:
    """What is added to a product that has one output. Any other single number is an epsilon."""
    products: set[str] = set()
    for node in nodes:
        shape = np.shape(stored.get(node.inputs[-1], 0)) if node.inputs else ()
        is_single = {"MatMul": shape[1:][-1:], "Conv": shape[:1]}.get(node.operator) == (1,)
        if is_single or (node.operator in _MOVES and products.intersection(node.inputs[:1])):
            products.update(node.outputs)
        elif node.operator == "Add" and products.intersection(node.inputs):
            yield from node.inputs


def _role(id: str, x: np.ndarray, use: _Use) -> Role:
    if x.dtype.kind != "f":  # only bytes are weights, and other integers say where or how many
        is_weight = x.dtype.itemsize == 1 and x.dtype.kind != "b" and x.ndim > 1
        return Role.FIXED if is_weight else Role.CONSTANT
    is_number = x.size < 2 and not (x.ndim and use & (_Use.WEIGHT | _Use.STATISTIC))
    if use & _Use.SETTING or is_number or not x.size:
        return Role.CONSTANT
    is_weight = bool(use & (_Use.WEIGHT | _Use.SUMMAND | _Use.FACTOR)) and _Use.STATISTIC not in use
    is_fixed = not is_weight or _STATISTIC.search(id) or _is_made(x, use)
    return Role.FIXED if is_fixed else Role.LEARNT


def _is_made(x: np.ndarray, use: _Use) -> bool:
    """Whether it comes of a formula: a mask, a window, a filter bank or a basis of waves."""
    if not (abs(x) < 1e9).all():
        return True
    if x.min() == x.max():  # as a bias or a scale begins
        return False
    x = x.squeeze()
    is_bias = x.ndim == 1 and use & (_Use.WEIGHT | _Use.SUMMAND)  # a forget gate's begins as 1
    if np.isin(x, (-1, 0, 1)).all() and not is_bias:
        return True
    if x.ndim == 1:
        return len(x) >= _SHORTEST_SIGNAL and abs(np.diff(x, 2)).max() < np.ptp(x) / 10
    is_bank = x.min() >= 0 and np.count_nonzero(x) <= x.size / 2
    return bool(is_bank) or holds_waves(x, _SHORTEST_SIGNAL)
