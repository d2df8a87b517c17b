"""A traced step function as a flat list of operations."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from nerv_jax.compiler.precision import with_exact_products
from nerv_jax.compiler.sources import is_jaxs_own, user_line


@dataclass(eq=False)
class Value:
    """An array within one step. `kind` is its JAX type; a `literal` is known when tracing."""

    kind: Any
    literal: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.kind, "shape", ()))

    @property
    def dtype(self) -> Any:
        return getattr(self.kind, "dtype", np.dtype(bool))  # a token has none

    @property
    def bytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)


@dataclass(frozen=True, eq=False)
class Operation:
    """One use of a JAX primitive. `source` is the traceback of where it was written."""

    equation: Any
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    source: Any = None

    @property
    def user_line(self) -> str | None:
        return user_line(self.source)

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.equation.params)

    @property
    def has_effects(self) -> bool:
        return bool(self.equation.effects)

    def __call__(self, *arrays: Any) -> Sequence[Any]:
        primitive = self.equation.primitive
        with self.equation.ctx.manager, source_info_util.user_context(self.source):
            results = primitive.bind(*arrays, **primitive.get_bind_params(self.equation.params))
        return results if primitive.multiple_results else [results]


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """`(constants, states, frames) -> (next_states, outputs, sums)`.

    A loop gives each step one frame, stacks its outputs over time, and adds up its sums.
    """

    operations: Sequence[Operation]
    constants: Sequence[Value]
    states: Sequence[Value]
    frames: Sequence[Value]
    next_states: Sequence[Value]
    outputs: Sequence[Value]
    sums: Sequence[Value] = ()

    @property
    def arguments(self) -> list[Value]:
        return [*self.constants, *self.states, *self.frames]

    @property
    def results(self) -> list[Value]:
        return [*self.next_states, *self.outputs, *self.sums]

    @property
    def has_effects(self) -> bool:
        return any(operation.has_effects for operation in self.operations)

    @functools.cached_property
    def makers(self) -> dict[Value, Operation]:
        return {value: operation for operation in self.operations for value in operation.outputs}

    @functools.cached_property
    def varying(self) -> set[Value]:
        return dependants(self.operations, [*self.states, *self.frames])

    def by_argument(self, items: Sequence[Any]) -> list[list[Any]]:
        """One item an argument, as those of the constants, the states and the frames."""
        return cut(items, len(self.constants), len(self.states))

    def by_result(self, items: Sequence[Any]) -> list[list[Any]]:
        """One item a result, as those of the next states, the outputs and the sums."""
        return cut(items, len(self.next_states), len(self.outputs))

    def __call__(self, *arrays: Any) -> list[Any]:
        return evaluate(self.operations, paired(self.arguments, arrays), self.results)

    def pruned(self, wanted: Sequence[bool]) -> tuple["Step", list[bool], list[bool]]:
        """What the `wanted` results take, and which arguments and which results that leaves."""
        live = list(wanted)
        while True:
            results = list(itertools.compress(self.results, live))
            operations = needed(self.operations, results, effects=True)
            read = {*results, *(value for operation in operations for value in operation.inputs)}
            carried = [state in read or was for state, was in zip(self.states, live, strict=False)]
            if carried == live[: len(carried)]:
                break
            live[: len(carried)] = carried
        used = [value in read for value in self.arguments]
        used[len(self.constants) : len(self.constants) + len(carried)] = carried
        groups = (
            self.constants,
            self.states,
            self.frames,
            self.next_states,
            self.outputs,
            self.sums,
        )
        marks = self.by_argument(used) + self.by_result(live)
        left = [list(itertools.compress(*pair)) for pair in zip(groups, marks, strict=True)]
        return Step(operations, *left), used, live

    def reached(self, sources: Iterable[Value]) -> set[Value]:
        """The values that depend on `sources`, in the same step or through the state."""
        found = set(sources)
        while True:
            found = dependants(self.operations, found)
            carried = {s for s, n in zip(self.states, self.next_states, strict=True) if n in found}
            if carried <= found:
                return found
            found |= carried

    def rewritten(self, rule: "Callable[[Builder, Operation], Sequence[Value] | None]") -> "Step":
        """The step with other values in place of the outputs for which `rule` emits some."""
        builder = Builder()
        renamed: dict[Value, Value] = {}
        for operation in self.operations:
            inputs = tuple(renamed.get(value, value) for value in operation.inputs)
            operation = dataclasses.replace(operation, inputs=inputs)
            if (others := rule(builder, operation)) is None:
                builder.append(operation)
            else:
                renamed.update(zip(operation.outputs, others, strict=True))
        results = [renamed.get(value, value) for value in self.results]
        operations = needed(builder.operations, results, effects=True)
        return Step(operations, self.constants, self.states, self.frames, *self.by_result(results))

    def __repr__(self) -> str:
        return f"Step({len(self.operations)} operations)"


class Builder:
    """Collects operations in an order in which they can run."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.makers: dict[Value, Operation] = {}

    def append(self, operation: Operation) -> None:
        self.operations.append(operation)
        self.makers.update(dict.fromkeys(operation.outputs, operation))

    def emit(self, function: Callable[..., Any], *inputs: Value) -> list[Value]:
        """Append what `function` does to `inputs`, and give the leaves of its result."""
        closed = jax.make_jaxpr(function)(*(value.kind for value in inputs))
        return self.inline(closed.jaxpr, inputs, closed.consts)

    def inline(
        self, jaxpr: Any, inputs: Sequence[Value], literals: Sequence[Any], caller: Any = None
    ) -> list[Value]:
        """Append a jaxpr, with its `jit` calls opened up. `literals` are its constants."""
        # A function of JAX's is traced once, so its operations name only its first caller.
        caller = caller if caller and is_jaxs_own(jaxpr) else None
        values = [Value(jax.typeof(x), x) for x in literals] + list(inputs)
        known = paired([*jaxpr.constvars, *jaxpr.invars], values)

        def read(atom: Any) -> Value:
            return Value(atom.aval, atom.val) if isinstance(atom, core.Literal) else known[atom]

        for equation in map(with_exact_products, jaxpr.eqns):
            given = tuple(map(read, equation.invars))
            kinds = [variable.aval for variable in equation.outvars]
            inner = equation.params["jaxpr"] if equation.primitive.name == "jit" else None
            source = caller or equation.source_info.traceback
            if inner is not None and kinds == list(inner.out_avals):
                outputs = self.inline(inner.jaxpr, given, inner.consts, source)
            else:
                outputs = list(map(Value, kinds))
                self.append(Operation(equation, given, tuple(outputs), source))
            known.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))


def needed(
    operations: Sequence[Operation],
    targets: Iterable[Value],
    given: Collection[Value] = (),
    effects: bool = False,
) -> list[Operation]:
    """The operations that make `targets` from what is `given`, and those with `effects`."""
    wanted, chosen = set(targets), []
    for operation in reversed(operations):
        makes = any(value in wanted and value not in given for value in operation.outputs)
        if makes or (effects and operation.has_effects):
            chosen.append(operation)
            wanted.update(operation.inputs)
    return chosen[::-1]


def free_values(operations: Sequence[Operation], targets: Iterable[Value]) -> list[Value]:
    """What `operations` and `targets` read and do not make, literals aside, in a fixed order."""
    made = {value for operation in operations for value in operation.outputs}
    read = [*(value for operation in operations for value in operation.inputs), *targets]
    return [value for value in dict.fromkeys(read) if value not in made and value.literal is None]


def dependants(operations: Sequence[Operation], sources: Iterable[Value]) -> set[Value]:
    """`sources` and all that is made from them."""
    found = set(sources)
    for operation in operations:
        if not found.isdisjoint(operation.inputs):
            found.update(operation.outputs)
    return found


def evaluate(
    operations: Sequence[Operation], known: dict[Value, Any], targets: Iterable[Value]
) -> list[Any]:
    """The arrays of `targets`, after running `operations` on those that are `known`."""
    known = dict(known)

    def read(value: Value) -> Any:
        return known[value] if value.literal is None else value.literal

    for operation in operations:
        known.update(zip(operation.outputs, operation(*map(read, operation.inputs)), strict=True))
    return list(map(read, targets))


def paired(keys: Iterable[Any], items: Iterable[Any]) -> dict[Any, Any]:
    return dict(zip(keys, items, strict=True))


def cut(items: Sequence[Any], *sizes: int) -> list[list[Any]]:
    """Consecutive parts of the given sizes, and then the rest."""
    edges = [*itertools.accumulate(sizes, initial=0), len(items)]
    return [list(items[start:stop]) for start, stop in itertools.pairwise(edges)]
