"""The table of rules, and the translator that applies them to a list of operations."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from nerv_jax.compiler.step import Operation, Value
from nerv_jax.native.program import Unsupported
from nerv_jax.native.tensors import Builder, Tensor, filled
from nerv_jax.native.terms import NARROW, TYPES, UINT32, convert


class Pair(NamedTuple):
    """A complex value's real and imaginary parts, or the two words of a Threefry key."""

    first: Tensor
    second: Tensor


Translated = Tensor | Pair
# `(translator, operation, *inputs)`, which gives the output, or a list of them.
Rule = Callable[..., Any]
_PLAIN: dict[str, Rule] = {}
_PAIRED: dict[str, Rule] = {}
_EXACT: set[str] = set()


class Refusal(Unsupported):
    """An operation that the native loop cannot hold."""

    def __init__(self, operation: Operation, reason: str) -> None:
        super().__init__(reason + (f" ({line})" if (line := operation.user_line) else ""))
        self.operation = operation


def rule(names: str, *, by_parts: bool = False, rounds: bool = True) -> Callable[[Rule], Rule]:
    """The rule for real values. With `by_parts` it also serves each half of a `Pair`.

    A narrow float is rounded after it, unless it never `rounds`.
    """

    def register(function: Rule) -> Rule:
        for name in names.split():
            _PLAIN[name] = function
            _PAIRED.update({name: each_part} if by_parts else {})
            _EXACT.update(() if rounds else [name])
        return function

    return register


def paired_rule(names: str) -> Callable[[Rule], Rule]:
    """The rule for when an input or an output is a `Pair`."""

    def register(function: Rule) -> Rule:
        _PAIRED.update(dict.fromkeys(names.split(), function))
        return function

    return register


def each_part(translator: "Translator", operation: Operation, *inputs: Translated) -> Any:
    inputs = tuple(x if isinstance(x, Pair) else translator.shared(x) for x in inputs)
    first, second = (
        _PLAIN[operation.name](
            translator, operation, *(x[part] if isinstance(x, Pair) else x for x in inputs)
        )
        for part in range(2)
    )
    return Pair(first, second) if isinstance(first, Tensor) else list(map(Pair, first, second))


@functools.cache
def part_types(dtype: Any) -> list[np.dtype]:
    """The types in which a value is stored: none if it cannot be."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return [np.finfo(dtype).dtype] * 2
    if str(dtype) == "key<fry>":
        return [UINT32] * 2
    return [dtype] if isinstance(dtype, np.dtype) and dtype in TYPES else []


def parts(x: Translated) -> list[Tensor]:
    return list(x) if isinstance(x, Pair) else [x]


def joined(tensors: Sequence[Tensor]) -> Translated:
    return Pair(*tensors) if tensors[1:] else tensors[0]


def refusal(operation: Operation) -> str | None:
    """Why no rule takes the operation. One that does may still refuse its options."""
    values = (*operation.inputs, *operation.outputs)
    if operation.name not in _PLAIN and operation.name not in _PAIRED:
        return f"it has no {operation.name}"
    for value in values:
        if not part_types(value.dtype):
            return f"it has no {value.dtype} values"
    paired = [value.dtype for value in values if part_types(value.dtype)[1:]]
    if paired and operation.name not in _PAIRED:
        return f"it has no {operation.name} of {paired[0]}"
    return None


class Translator(Builder):
    def run(
        self,
        operations: Sequence[Operation],
        given: Callable[[Value], Translated],
        results: Sequence[Value],
    ) -> list[Translated]:
        """The `results` of the operations. `given` has the values that none of them makes."""
        uses = Counter([*results, *(v for operation in operations for v in operation.inputs)])
        known: dict[Value, Translated] = {}

        def read(value: Value) -> Translated:
            if value not in known:
                known[value] = _spelt_out(value) or given(value)
            return known[value]

        for operation in operations:
            outputs = self._apply(operation, list(map(read, operation.inputs)))
            known |= self._kept(dict(zip(operation.outputs, outputs, strict=True)), uses)
        return list(map(read, results))

    def _kept(
        self, outputs: Mapping[Value, Translated], uses: Mapping[Value, int]
    ) -> dict[Value, Translated]:
        return {
            value: joined(list(map(self.shared, parts(x)))) if uses[value] > 1 else x
            for value, x in outputs.items()
        }

    def _apply(self, operation: Operation, inputs: list[Translated]) -> Sequence[Translated]:
        if reason := refusal(operation):
            raise Refusal(operation, reason)
        if all(0 in value.shape for value in operation.outputs):
            return list(map(_empty, operation.outputs))
        is_paired = any(part_types(v.dtype)[1:] for v in (*operation.inputs, *operation.outputs))
        try:
            found = (_PAIRED if is_paired else _PLAIN)[operation.name](self, operation, *inputs)
        except Refusal as inner:
            inner.operation = operation
            raise
        except Unsupported as reason:
            raise Refusal(operation, str(reason)) from None
        outputs = found if isinstance(found, list) else [found]
        return [
            self.converted(x, value.dtype)
            if isinstance(x, Tensor) and value.dtype in NARROW and operation.name not in _EXACT
            else x
            for value, x in zip(operation.outputs, outputs, strict=True)
        ]

    def converted(self, x: Tensor, dtype: np.dtype) -> Tensor:
        return x if x.dtype == dtype else self.mapped(lambda term: convert(term, dtype), x)


def _empty(value: Value) -> Translated:
    return joined([filled(value.shape, 0, dtype) for dtype in part_types(value.dtype)])


def _spelt_out(value: Value) -> Translated | None:
    """A value that needs no array: an empty one, or a number that was known when tracing."""
    if 0 in value.shape:
        return _empty(value)
    if value.literal is None or value.shape or not isinstance(value.dtype, np.dtype):
        return None
    number = np.asarray(value.literal)
    pairs = zip((number.real, number.imag), part_types(value.dtype), strict=False)
    return joined([filled((), part, dtype) for part, dtype in pairs])
