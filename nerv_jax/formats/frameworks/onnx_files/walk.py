"""Goes through a graph once: works out its constants, and notes its modules and its flow."""

import dataclasses
import hashlib
from collections import ChainMap, Counter, defaultdict
from typing import Any

import numpy as np

from nerv_jax.formats.flow import CELL, CODE, INPUT, WEIGHTS, Flow
from nerv_jax.formats.frameworks import layouts
from nerv_jax.formats.frameworks.layouts import Module
from nerv_jax.formats.frameworks.onnx_files import nodes, steps
from nerv_jax.formats.frameworks.onnx_files.nodes import Constant
from nerv_jax.formats.frameworks.onnx_files.steps import Given, Value
from nerv_jax.formats.frameworks.torch_axes import letter
from nerv_jax.formats.onnx.replay.graph import Graph, Node
from nerv_jax.formats.onnx.replay.running import NodeError, PastLimit, Replay
from nerv_jax.formats.onnx.source import Source

_Values = ChainMap[str, Value | Constant]
_MOST_IDS = 256  # behind one constant; a chain of sums could otherwise cost their square


class Walk:
    """`read` has the ids of the arrays that the outputs depend on."""

    def __init__(self, source: Source) -> None:
        self.flow, self.read = Flow(), set[str]()
        self._source, self._replay = source, Replay(source.opset, {})
        self._found: dict[Any, tuple[Module, Any]] = {}
        self._levels: Counter[str] = Counter()
        self._may_flip = False
        # PyTorch spells these out in other nodes, but leaves their weights' names.
        named = [*layouts.torch_cells(source.arrays), *layouts.layer_norms(source.arrays, {})]
        self._named = {id: module for module in named for id in module.ids}
        inputs = [Value(self.flow.add(INPUT, "")) for _ in source.graph.inputs]
        outputs = [x for x in self._graph(source.graph, inputs, ChainMap()) if isinstance(x, Value)]
        # A state that is packed for the next call is code, and would pass for any output of ours.
        main = max(outputs, key=lambda own: own.depth, default=None)
        self.flow.outputs = [
            own.step for own in outputs if own is main or self.flow.steps[own.step].does != CODE
        ]

    def modules(self) -> list[Module]:
        """Each has its place in the graph's order, unless one of its shapes runs beside it."""
        beside = Counter(place for _, place in self._found.values())
        return [
            dataclasses.replace(module, rank=("", number) if beside[place] == 1 else None)
            for number, (module, place) in enumerate(self._found.values())
        ]

    def _graph(self, graph: Graph, inputs: list[Value], around: _Values) -> list[Value | Constant]:
        values = around.new_child(dict(zip(graph.inputs, inputs, strict=True)))
        values.update({name: Constant(x, ()) for name, x in graph.constants.items()})
        values.update(
            {k: Constant(self._source.arrays[id], (id,)) for k, id in graph.weights.items()}
        )
        self.read.update(graph.weights.values())
        others = [node for node in graph.nodes if not self._worked_out(node, values)]
        readers: dict[str, list[Node | None]] = defaultdict(
            list, {x: [None] for x in graph.outputs}
        )
        for node in (node for node in others if node.operator != "Shape"):
            for name in node.reads:
                readers[name].append(node)
        biases: dict[Node, Node] = {}
        for node in others:
            if node.operator == "MatMul" and (found := _with_bias(node, readers, values)):
                node, adder, total = found
                biases[adder] = Node("Identity", "", [total], adder.outputs, {})
            results = self._node(biases.get(node, node), values)
            values.update(zip(node.outputs, results, strict=False))
        return [values[name] for name in graph.outputs]

    def _worked_out(self, node: Node, values: _Values) -> bool:
        names = list(dict.fromkeys(node.reads))
        given = [own for name in names if isinstance(own := values.get(name), Constant)]
        if node.graphs or len(given) < len(names):
            return False
        outputs = list(filter(None, node.outputs))
        try:
            results = self._replay(Graph(names, outputs, [node], {}, {}), [x.value for x in given])
        except NodeError as error:
            if isinstance(error, PastLimit):
                raise
            return False
        ids = tuple(dict.fromkeys(id for own in given for id in own.ids))[:_MOST_IDS]
        values.update(
            {k: Constant(np.asarray(y), ids) for k, y in zip(outputs, results, strict=True)}
        )
        return True

    def _node(self, node: Node, values: _Values) -> list[Value]:
        given = [values[name] if name else None for name in node.inputs]
        changing = [own for own in given if isinstance(own, Value)]
        depth = max((own.depth for own in changing), default=0)
        self._may_flip |= node.operator == "ReverseSequence" or _slices_backward(node, given)
        if node.graphs or not changing:
            return self._around(node, values, depth)
        if modules := self._modules(node, given, changing[0]):
            return self._layer(node, modules, given, changing[0]._replace(depth=depth + 1))
        if spelt := [self._named[x.ids[0]] for x in given if self._is_spelt_out(node, x)]:  # type: ignore[union-attr]
            self._noted(spelt[0], depth + 1)
            read = [own.step for own in changing if node.operator in ("Gemm", "MatMul")]
            return [Value(self.flow.add(CODE, "", *read), depth=depth + 1)]
        name = node.name or node.outputs[0]
        result = steps.step_of(self.flow, node, name, given, self._source.opset)
        return [result._replace(depth=depth)] * len(node.outputs)

    def _around(self, node: Node, values: _Values, depth: int) -> list[Value]:
        """Any branch may be the one that is meant, and what a loop does is not followed."""
        read = []
        for graph in node.graphs:
            inputs = [Value(self.flow.add(CODE, ""), depth=depth) for _ in graph.inputs]
            read += [x for x in self._graph(graph, inputs, values) if isinstance(x, Value)]
        step = self.flow.add(CODE, "", *(own.step for own in read))
        return [Value(step, depth=max([depth, *(own.depth for own in read)]))] * len(node.outputs)

    def _is_spelt_out(self, node: Node, given: Value | Constant | None) -> bool:
        module = (
            self._named.get(given.ids[0]) if isinstance(given, Constant) and given.ids else None
        )
        if module and "LayerNorm" in module.readings:
            return node.operator in ("Mul", "Add")
        return bool(module) and node.operator in ("Gemm", "MatMul", "Add")

    def _modules(self, node: Node, given: Given, x: Value) -> list[Module]:
        constants = [own if isinstance(own, Constant) else None for own in given]
        if any(self._is_spelt_out(node, own) for own in constants):
            return []
        axis = {"BatchNormalization": 1, "LayerNormalization": node.attributes.get("axis", -1)}
        if node.operator in axis and letter(x.axes, axis[node.operator]) in "tb":
            return []
        if node.operator in steps.ARITHMETIC and (vector := constants[0] or constants[1]):
            shape = vector.value.shape
            long = [axis - len(shape) for axis, size in enumerate(shape) if size > 1]
            if len(long) == 1 and letter(x.axes, long[0]) == "f" and vector.value.dtype.kind == "f":
                return nodes.scale_and_shift(node, vector, is_first=vector is given[0])
        return nodes.modules_of(node, constants)

    def _layer(self, node: Node, modules: list[Module], given: Given, x: Value) -> list[Value]:
        flow, is_cell = self.flow, node.operator in nodes.CELLS
        level, names = self._levels[modules[0].path], []
        for way, module in enumerate(modules):
            suffix = f"_l{level}{'_reverse' * way}" * (is_cell or level > 0)
            reverse = None if self._may_flip and not modules[1:] else module.reverse
            named = dataclasses.replace(module, level=level, suffix=suffix, reverse=reverse)
            names.append(self._noted(named, x.depth).name)
        if node.operator == "Conv":
            step = flow.add_convolution(names[0], x.step, *modules[0].settings["ends"])
            is_flat = len(node.attributes.get("kernel_shape", [0])) == 1
            return [Value(step, "bft" * is_flat, depth=x.depth)]
        if not is_cell:
            axes = {"Gemm": "bf", "Gather": ""}.get(node.operator, x.axes)
            axes = "" if node.operator == "MatMul" and axes[-1:] != "f" else axes
            return [Value(flow.add(WEIGHTS, names[0], x.step), axes, depth=x.depth)]
        step, path = x.step, modules[0].path
        states = [own.step for own in given[5:7] if isinstance(own, Value)]
        if made := [own for own in states if flow.steps[own].does not in (INPUT, CODE)]:
            step = flow.add("an initial state", f"{path}/initial_state", step, *made)
        ways = [flow.add(CELL, name, step) for name in names]
        if ways[1:]:
            frames, last = flow.add("concat", path, *ways), flow.add(CODE, "", *ways)
        else:
            frames, last = ways[0], flow.add("first" if modules[0].reverse else "last", path, *ways)
        axes = "bt?f" if node.attributes.get("layout") else "t?bf"
        results = (frames, axes), (last, ""), (flow.add(CODE, ""), "")
        return [Value(*own, depth=x.depth) for own in results]

    def _noted(self, module: Module, depth: int) -> Module:
        """The module, or the earlier one with the same weights, which then runs again."""
        ((kind, weights),) = module.readings.items()
        digest = hashlib.sha256(repr((module.ids, module.reverse, module.settings)).encode())
        for value in weights.values():
            digest.update(value.tobytes("A"))
        if (key := (kind, digest.digest())) not in self._found:
            shapes = tuple(value.shape for value in weights.values())
            self._found[key] = module, (depth, kind, shapes, module.reverse)
            self._levels[module.path] = module.level + 1
        return self._found[key][0]


def _with_bias(
    node: Node, readers: dict[str, list[Node | None]], values: _Values
) -> tuple[Node, Node, str] | None:
    """A `MatMul` with the vector that its only reader adds; that reader, and what it reads."""
    matrix, name = values.get(node.inputs[1]), node.outputs[0]
    while isinstance(matrix, Constant) and matrix.value.ndim == 2 and len(readers[name]) == 1:
        if (reader := readers[name][0]) is None or reader.operator not in ("Add", "Reshape"):
            break
        if reader.operator == "Reshape":
            name = reader.outputs[0]
            continue
        other = reader.inputs[reader.inputs[0] == name]
        bias = values.get(other)
        if isinstance(bias, Constant) and bias.value.size == matrix.value.shape[1]:
            is_row = bias.value.shape[-1:] in ((), (bias.value.size,))
            joined = dataclasses.replace(node, inputs=[*node.inputs, other])
            return (joined, reader, name) if is_row else None
        break
    return None


def _slices_backward(node: Node, given: Given) -> bool:
    step = given[4] if node.operator == "Slice" and given[4:] else None
    return isinstance(step, Constant) and bool((step.value < 0).any())
