"""A traced step function as a flat list of operations, each marked by what it depends on."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend import core


class Stage(enum.IntEnum):
    """When a value can be computed: once, for all steps at once, or only inside the loop."""

    CONSTANT = 0
    INPUT = 1
    LOOP = 2


@dataclass(eq=False)
class Value:
    """An array within one step, and the operation that makes it."""

    stage: Stage
    shape: tuple[int, ...]
    dtype: Any
    maker: "Operation | None" = None


@dataclass(eq=False)
class Operation:
    """`function(*inputs)` gives the list of `outputs`. `name` and `options` are the primitive's."""

    function: Callable[..., Sequence[Any]]
    inputs: list[Value]
    outputs: list[Value]
    stage: Stage
    name: str = ""
    options: dict[str, Any] = field(default_factory=dict)


class Program:
    """Operations in an order in which each stage can run, after the stages before it."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.constants: dict[Value, Any] = {}

    def constant(self, array: Any) -> Value:
        kind = jax.typeof(array)
        value = Value(Stage.CONSTANT, kind.shape, kind.dtype)
        self.constants[value] = array
        return value

    def emit(
        self, function: Callable[..., Any], *inputs: Value, name: str = "", stage: int = 0
    ) -> Value:
        """Append a function with one result, at the stage of its inputs or at least `stage`."""
        kinds = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs]
        result = jax.eval_shape(function, *kinds)
        return self._append(lambda *xs: [function(*xs)], inputs, [result], stage, name, {})[0]

    def trace(
        self,
        closed: Any,
        arguments: Sequence[Value],
        rewrite: Callable[[Any, list[Value]], Value | None],
    ) -> list[Value]:
        """Append a closed jaxpr, with `jit` calls opened up.

        `rewrite(equation, inputs)` may emit operations that stand for an equation.
        """
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        known |= {v: self.constant(c) for v, c in zip(jaxpr.constvars, closed.consts, strict=True)}

        def read(atom: Any) -> Value:
            return self.constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

        for equation in jaxpr.eqns:
            inputs = [read(atom) for atom in equation.invars]
            if equation.primitive.name == "jit":
                outputs = self.trace(equation.params["jaxpr"], inputs, rewrite)
            elif (replacement := rewrite(equation, inputs)) is not None:
                outputs = [replacement]
            else:
                outputs = self._append(
                    _bound(equation),
                    inputs,
                    [variable.aval for variable in equation.outvars],
                    Stage.LOOP if equation.effects else Stage.CONSTANT,  # prints stay in order
                    equation.primitive.name,
                    equation.params,
                )
            known.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def at(self, stage: Stage) -> list[Operation]:
        return [operation for operation in self.operations if operation.stage == stage]

    def _append(
        self,
        function: Callable[..., Sequence[Any]],
        inputs: Sequence[Value],
        results: Sequence[Any],
        least: int,
        name: str,
        options: dict[str, Any],
    ) -> list[Value]:
        stage = Stage(max([least, *(value.stage for value in inputs)]))
        operation = Operation(function, list(inputs), [], stage, name, options)
        operation.outputs = [Value(stage, kind.shape, kind.dtype, operation) for kind in results]
        self.operations.append(operation)
        return operation.outputs


def run(operations: Sequence[Operation], known: dict[Value, Any]) -> dict[Value, Any]:
    """`known` with the results of `operations` added."""
    known = dict(known)
    for operation in operations:
        results = operation.function(*(known[value] for value in operation.inputs))
        known.update(zip(operation.outputs, results, strict=True))
    return known


def _bound(equation: Any) -> Callable[..., Sequence[Any]]:
    primitive = equation.primitive

    def function(*arrays: Any) -> Sequence[Any]:
        results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
        return results if primitive.multiple_results else [results]

    return function
