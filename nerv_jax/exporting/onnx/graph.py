"""An ONNX graph that is built by walking a jaxpr, with a rule for each primitive."""

import ast
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval as pe
from onnx import helper, numpy_helper

_SIZE_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_SMALL = 64
_HELD_AS = {
    np.dtype(dtype): np.dtype(wide)
    for wide, dtypes in {
        np.float32: (np.float32, np.float16, jax.dtypes.bfloat16),
        np.int32: (np.int32, np.int16, np.int8, np.uint32, np.uint16, np.uint8),
        np.bool_: (np.bool_,),
        np.complex64: (np.complex64,),
    }.items()
    for dtype in dtypes
}


def held(dtype: Any) -> np.dtype:
    """The type in which a graph holds values of `dtype`; runtimes lack kernels for the others.

    A uint32 is held as the int32 of the same bits.
    """
    return _HELD_AS.get(np.dtype(dtype), np.dtype(dtype))


class NoForm(Exception):
    """An operation that ONNX cannot express, and the name scopes that it lies in."""

    scopes = ""


class Tensor(NamedTuple):
    """A value of `shape`, of which the graph holds a `stored` shape that broadcasts to it.

    A complex one is stored as floats, with one more axis for its real and imaginary `parts`.
    """

    name: str
    shape: tuple[Any, ...]
    dtype: np.dtype
    stored: tuple[Any, ...]
    parts: tuple[Any, ...] = ()  # the two as tensors of their own, if the graph has them

    @classmethod
    def of(cls, name: str, kind: Any) -> "Tensor":
        return cls(name, tuple(kind.shape), held(kind.dtype), tuple(kind.shape))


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


def alike(name: str, *inputs: Any) -> jax.Array:
    """In traced code, an operator on each element, whose result has the last input's type."""
    shape = jax.lax.broadcast_shapes(*(x.shape for x in inputs))
    return operator(name, inputs, [(shape, inputs[-1].dtype)])[0]


def reduced(name: str, x: Any, axes: tuple[int, ...], keepdims: bool = False) -> jax.Array:
    """In traced code, a bare reduction, without the nodes that a rule adds for special values."""
    shape = jax.eval_shape(lambda x: x.sum(axes, keepdims=keepdims), x).shape
    return operator(name, [x], [(shape, x.dtype)], axes=axes, keepdims=int(keepdims))[0]


def spelt_out(function: Callable[..., Any], *options: str) -> Rule:
    """The rule that traces `function` of the inputs and of these options of the equation."""

    def rule(graph: "Graph", equation: Any, *inputs: Tensor) -> Any:
        chosen = [equation.params[name] for name in options]
        return graph.traced(lambda *arrays: function(*arrays, *chosen), *inputs)

    return rule


def type_number(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Graph:
    """The body of a loop or branch has an `outer` graph, whose constants and values it reads.

    Attributes:
        sized_by: the values from whose shapes symbolic sizes are read.
        origins: for a value that is another one in a new shape, that other one.
        keeps_minus_zero: whether rules spend nodes on the sign of zeros. They do so in a loop's
            body, where each node counts, only if the model has an operation that tells -0 from 0.
    """

    def __init__(
        self,
        rules: Mapping[str, Rule],
        inputs: Sequence[Tensor],
        tells_zeros: bool,
        outer: "Graph | None" = None,
        repeats: bool = False,
    ) -> None:
        self._tells_zeros, self.keeps_minus_zero = tells_zeros, tells_zeros or not repeats
        self.inputs, self._rules, self._repeats = inputs, rules, repeats
        self.sized_by: Sequence[Tensor] = outer.sized_by if outer else inputs
        self._root: Graph = outer._root if outer else self
        # It holds sizes and small constants: outside loops, but inside the branch that needs them.
        self._branch: Graph = outer._branch if outer and repeats else self
        self._nodes: list[Any] = []
        self._known: dict[Any, str] = {}
        self._constants: dict[Any, tuple[str, np.ndarray]] = {}
        self.origins: dict[str, Tensor] = {}
        self._scalars: dict[str, Any] = {}
        self._numbers = itertools.count()

    def new_name(self, stem: str) -> str:
        return f"{stem}_{next(self._root._numbers)}"

    def body(self, kinds: Sequence[Any]) -> "Graph":
        """A loop's body, with inputs of these shapes and types."""
        inputs = [Tensor.of(self.new_name("in"), kind) for kind in kinds]
        return Graph(self._rules, inputs, self._tells_zeros, self, repeats=True)

    def either(
        self, truth: Tensor | str, *sides: Callable[["Graph"], list[Tensor]]
    ) -> list[Tensor]:
        """Add an If. Each side fills a graph of its own, and gives its results."""
        branches = {}
        for name, side in zip(("then_branch", "else_branch"), sides, strict=True):
            branch = Graph(self._rules, [], self._tells_zeros, self, self._repeats)
            branches[name] = branch.finish(results := side(branch))
        return list(map(Tensor.of, self.nodes("If", len(results), truth, **branches), results))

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
        if x.stored == x.shape:
            return x.name
        lacking = len(x.shape) - len(x.stored)
        if x.shape == (1,) * lacking + x.stored:
            if (origin := self.origins.get(x.name)) and origin.shape == x.shape:
                return self.full(origin)
            return self.node("Unsqueeze", x.name, self.sizes(range(lacking)))
        return self.node("Expand", x.name, self.sizes(_as_stored(x)[0]))

    def constant(self, value: Any, dtype: Any) -> str:
        array = np.asarray(value, dtype).astype(held(dtype), copy=False)
        if array.dtype == np.complex64:
            array = np.stack([array.real, array.imag], -1)
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        # A branch pays at each call for all that either side reads from outside it.
        owner = self._root if array.size > _SMALL else self._branch
        name, _ = owner._constants.setdefault(key, (self.new_name("constant"), array))
        if not array.ndim:
            self._root._scalars[name] = array.item()
        return name

    def scalar_value(self, x: Tensor) -> Any:
        """The number that fills `x`, if it is a constant one; or else None."""
        return self._root._scalars.get(x.name)

    def filled(self, kind: Any, value: Any) -> Tensor:
        return Tensor.of(self.constant(value, kind.dtype), kind)._replace(stored=())

    def cast(self, x: Tensor, dtype: Any) -> Tensor:
        """ONNX's own Cast."""
        name = x.name if x.dtype == dtype else self.node("Cast", x.name, to=type_number(dtype))
        return x._replace(name=name, dtype=np.dtype(dtype))

    @property
    def constant_bytes(self) -> int:
        return sum(array.nbytes for _, array in self._constants.values())

    def sizes(self, sizes: Sequence[Any]) -> str:
        """An int64 vector of sizes, which may be symbolic."""
        if not any(map(jax.export.is_symbolic_dim, sizes)):
            return self.constant(list(sizes), np.int64)
        parts = [ast.parse(str(size).replace("^", "**"), mode="eval").body for size in sizes]
        names = list(map(self._branch._size, parts))
        return self._branch.node("Concat", *names, axis=0) if names[1:] else names[0]

    def scalar(self, size: Any, dtype: Any) -> str:
        number = self.node("Squeeze", self.sizes([size]))
        return self.node("Cast", number, to=type_number(held(dtype)))

    def results(self, rule: Rule, equation: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Add what a rule makes of an equation."""
        results = rule(self, equation, *inputs)
        pairs = zip(
            results if isinstance(results, list) else [results], equation.outvars, strict=True
        )
        return [Tensor.of(y, variable.aval) if isinstance(y, str) else y for y, variable in pairs]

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
            known.update(zip(equation.outvars, results, strict=True))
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
        constants = (entry for entry in self._constants.values() if entry[0] in wanted)
        return helper.make_graph(
            nodes[::-1],
            self.new_name("graph"),
            [_described(x.name, x) for x in self.inputs],
            list(map(_described, names, results)),
            [numpy_helper.from_array(array, name) for name, array in constants],
        )

    def _apply(self, equation: Any, read: Callable[[Any], Tensor]) -> list[Tensor]:
        name = equation.primitive.name
        if name not in self._rules:
            raise NoForm(repr(name))
        for atom in (*equation.invars, *equation.outvars):
            dtype = atom.aval.dtype
            # A call is entered, so that the refusal names the operation inside it.
            if dtype not in _HELD_AS and not (name == "jit" and isinstance(dtype, np.dtype)):
                raise NoForm(f"{equation.params.get('name', name)!r} on {dtype}")
        kinds = [variable.aval for variable in equation.outvars]
        if all(0 in kind.shape for kind in kinds):  # many operators fail on empty arrays
            return [self.filled(kind, 0) for kind in kinds]
        return self.results(self._rules[name], equation, list(map(read, equation.invars)))

    def _size(self, term: ast.expr) -> str:
        """JAX shows a symbolic size as an expression, which is its only public form."""
        match term:
            case ast.Constant(value):
                return self.constant([value], np.int64)
            case ast.Name(name):
                x = next(x for x in self.sized_by if name in map(str, x.shape))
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


def _as_stored(x: Tensor) -> tuple[tuple[Any, ...], Any]:
    return ((*x.shape, 2), np.float32) if x.dtype == np.complex64 else (x.shape, x.dtype)


def _described(name: str, x: Tensor) -> Any:
    sizes, dtype = _as_stored(x)
    shape = [str(size) if jax.export.is_symbolic_dim(size) else int(size) for size in sizes]
    return helper.make_tensor_value_info(name, type_number(dtype), shape)


def _names_read(node: Any) -> set[str]:
    inner = (own for attribute in node.attribute for own in attribute.g.node)
    return set(node.input).union(*map(_names_read, inner))
