"""An ONNX graph that is built by walking a jaxpr, with a rule for each primitive."""

import ast
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval as pe
from onnx import helper, numpy_helper

_SIZE_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_TYPES = {np.dtype(name) for name in ("float32", "float16", "int32", "bool")}


class NoForm(Exception):
    """An operation that ONNX cannot express, and the name scopes that it lies in."""

    scopes = ""


class Tensor(NamedTuple):
    """A value of `shape`, of which the graph holds a `stored` shape that broadcasts to it."""

    name: str
    shape: tuple[Any, ...]
    dtype: np.dtype
    stored: tuple[Any, ...]

    @classmethod
    def of(cls, name: str, kind: Any) -> "Tensor":
        return cls(name, tuple(kind.shape), np.dtype(kind.dtype), tuple(kind.shape))


# `(graph, equation, *inputs)` gives a result, or a list of them: tensors, or names of full ones.
Rule = Callable[..., Any]

OPERATOR = core.Primitive("onnx_operator")
OPERATOR.multiple_results = True
OPERATOR.def_abstract_eval(lambda *_, kinds, **__: list(kinds))


def operator(name: str, inputs: Sequence[Any], kinds: Sequence[Any], **attributes: Any) -> Any:
    """In traced code, the results of an ONNX operator. None is an input that is left out."""
    return OPERATOR.bind(
        *(x for x in inputs if x is not None),
        name=name,
        given=tuple(x is not None for x in inputs),
        kinds=tuple(jax.core.ShapedArray(*kind) for kind in kinds),
        attributes=tuple(attributes.items()),
    )


def type_number(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Graph:
    """The body of a loop or branch has an `outer` graph, whose constants and sizes it reads."""

    def __init__(
        self, rules: Mapping[str, Rule], inputs: Sequence[Tensor], outer: "Graph | None" = None
    ) -> None:
        self.inputs, self._rules = inputs, rules
        self._root: Graph = outer._root if outer else self
        self._nodes: list[Any] = []
        self._known: dict[Any, str] = {}
        self._constants: dict[Any, tuple[str, np.ndarray, Any]] = {}
        self._numbers = itertools.count()

    def new_name(self, stem: str) -> str:
        return f"{stem}_{next(self._root._numbers)}"

    def body(self, kinds: Sequence[Any]) -> "Graph":
        """An inner graph with inputs of these shapes and types."""
        return Graph(self._rules, [Tensor.of(self.new_name("in"), kind) for kind in kinds], self)

    def nodes(self, name: str, count: int, *inputs: Tensor | str, **attributes: Any) -> list[str]:
        """Add an operator with `count` results."""
        names = [self.full(x) if isinstance(x, Tensor) else x for x in inputs]
        results = [self.new_name(name.lower()) for _ in range(count)]
        self._nodes.append(helper.make_node(name, names, results, **attributes))
        return results

    def node(self, name: str, *inputs: Tensor | str, **attributes: Any) -> str:
        """Add an operator with one result, unless the very same is there."""
        key = name, inputs, repr(attributes)
        if key not in self._known:
            (self._known[key],) = self.nodes(name, 1, *inputs, **attributes)
        return self._known[key]

    def full(self, x: Tensor) -> str:
        """The name of the value at its whole shape."""
        return x.name if x.stored == x.shape else self.node("Expand", x.name, self.sizes(x.shape))

    def constant(self, value: Any, dtype: Any) -> str:
        array = np.asarray(value, dtype)
        key = id(value) if array.size > 64 else (array.dtype, array.shape, array.tobytes())
        entry = self.new_name("constant"), array, value  # a value that lives keeps its id
        return self._root._constants.setdefault(key, entry)[0]

    @property
    def constant_bytes(self) -> int:
        return sum(array.nbytes for _, array, _ in self._constants.values())

    def sizes(self, sizes: Sequence[Any]) -> str:
        """An int64 vector of sizes, which may be symbolic."""
        if not any(map(jax.export.is_symbolic_dim, sizes)):
            return self.constant(list(sizes), np.int64)
        parts = [ast.parse(str(size).replace("^", "**"), mode="eval").body for size in sizes]
        return self._root.node("Concat", *map(self._root._size, parts), axis=0)

    def scalar(self, size: Any, dtype: Any) -> str:
        return self.node("Cast", self.node("Squeeze", self.sizes([size])), to=type_number(dtype))

    def traced(self, function: Callable[..., Any], *inputs: Tensor) -> list[Tensor]:
        """Add what a function of JAX arrays does."""
        kinds = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
        return self.convert(jax.make_jaxpr(function)(*kinds), inputs)

    def convert(self, closed: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Add the operations of a closed jaxpr that its results need."""
        jaxpr = pe.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)[0]
        known = dict(zip(jaxpr.invars[len(jaxpr.invars) - len(inputs) :], inputs, strict=True))
        values = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))

        def read(atom: Any) -> Tensor:
            if not isinstance(atom, core.Literal) and atom in known:
                return known[atom]
            value = atom.val if isinstance(atom, core.Literal) else values[atom]
            return Tensor.of(self.constant(value, atom.aval.dtype), atom.aval)

        for equation in jaxpr.eqns:
            try:
                results = self._apply(equation, read)
            except NoForm as missing:
                missing.scopes = f"{equation.source_info.name_stack}/{missing.scopes}"
                raise
            for variable, result in zip(equation.outvars, results, strict=True):
                if isinstance(result, str):
                    result = Tensor.of(result, variable.aval)
                known[variable] = result
        return list(map(read, jaxpr.outvars))

    def finish(self, results: Sequence[Tensor], names: Sequence[str] | None = None) -> Any:
        """The graph's message, without the nodes that no result needs."""
        names = names or [self.new_name("out") for _ in results]
        for name, result in zip(names, results, strict=True):
            source = self.full(result)
            self._nodes.append(helper.make_node("Identity", [source], [name]))
        wanted, nodes = set(names), []
        for node in reversed(self._nodes):
            if wanted.intersection(node.output):
                nodes.append(node)
                wanted |= _names_read(node)
        constants = (entry[:2] for entry in self._constants.values() if entry[0] in wanted)
        return helper.make_graph(
            nodes[::-1],
            self.new_name("graph"),
            [_described(x.name, x) for x in self.inputs],
            list(map(_described, names, results)),
            [numpy_helper.from_array(array, name) for name, array in constants],
        )

    def _apply(self, equation: Any, read: Callable[[Any], Tensor]) -> Sequence[Tensor | str]:
        name = equation.primitive.name
        if name not in self._rules:
            raise NoForm(repr(name))
        for atom in (*equation.invars, *equation.outvars):
            if atom.aval.dtype not in _TYPES and name not in ("jit", "convert_element_type"):
                raise NoForm(f"{name!r} on {atom.aval.dtype}")
        results = self._rules[name](self, equation, *map(read, equation.invars))
        return results if isinstance(results, list) else [results]

    def _size(self, term: ast.expr) -> str:
        """JAX shows a symbolic size as an expression, which is its only public form."""
        match term:
            case ast.Constant(value):
                return self.constant([value], np.int64)
            case ast.Name(name):
                x = next(x for x in self.inputs if name in map(str, x.shape))
                axis = list(map(str, x.shape)).index(name)
                return self.node("Shape", x.name, start=axis, end=axis + 1)
            case ast.UnaryOp(ast.USub(), operand):
                return self.node("Neg", self._size(operand))
            case ast.BinOp(left, kind, right):
                return self.node(_SIZE_OPERATORS[type(kind)], self._size(left), self._size(right))
            case ast.Call(ast.Name("floordiv"), [left, right]):
                a, b = self._size(left), self._size(right)
                return self.node("Div", self.node("Sub", a, self.node("Mod", a, b)), b)
            case ast.Call(ast.Name("min" | "max" | "mod" as name), operands):
                return self.node(name.title(), *map(self._size, operands))
        raise NoForm(f"of size {ast.unparse(term)!r}")


def _described(name: str, x: Tensor) -> Any:
    shape = [str(size) if jax.export.is_symbolic_dim(size) else int(size) for size in x.shape]
    return helper.make_tensor_value_info(name, type_number(x.dtype), shape)


def _names_read(node: Any) -> set[str]:
    inner = (own for attribute in node.attribute for own in attribute.g.node)
    return set(node.input).union(*map(_names_read, inner))
