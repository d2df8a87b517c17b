"""From a step to a program of the native back end, and between JAX's arrays and the program's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import nerv_jax.compiler.rules  # noqa: F401  (fills the table)
from nerv_jax.compiler.rules.table import Translated, Translator, joined, part_types, parts
from nerv_jax.compiler.step import Step, Value
from nerv_jax.native.program import Program, Unsupported
from nerv_jax.native.tensors import Builder, contents
from nerv_jax.native.terms import Array, Home, computed


class Part(NamedTuple):
    """A value, or one of the two halves of a complex one or of a key."""

    value: Value
    number: int

    @property
    def dtype(self) -> np.dtype:
        return part_types(self.value.dtype)[self.number]

    def of(self, array: Any) -> Any:
        if not part_types(self.value.dtype)[1:]:
            return array
        if jnp.issubdtype(self.value.dtype, jnp.complexfloating):
            return (lax.real, lax.imag)[self.number](array)
        return jax.random.key_data(array)[..., self.number]


class Translation(NamedTuple):
    """`sources` says what each of the program's arguments is."""

    program: Program
    sources: list[Part]


def translated(step: Step, steps: int) -> Translation:
    """Raises `Unsupported` if the native loop cannot hold the step."""
    if not step.results:
        raise Unsupported("nothing in it needs a loop")
    for value in (*step.arguments, *step.results):
        if not part_types(value.dtype):
            raise Unsupported(f"it has no {value.dtype} values")
    start, loop, finish = Builder(), Translator(), Builder()
    arguments: dict[Part, Array] = {}

    def argument(value: Value) -> Translated:
        home = Home.FRAME if value in step.frames else Home.CONSTANT
        own = {Part(value, n): array for n, array in enumerate(_arrays(value, home))}
        arguments.update(own)
        return joined(list(map(contents, own.values())))

    states = {value: _arrays(value, Home.STATE) for value in step.states}
    for value, arrays in states.items():
        for array, first in zip(arrays, parts(argument(value)), strict=True):
            start.assign(array, first)

    def given(value: Value) -> Translated:
        return joined(list(map(contents, states[value]))) if value in states else argument(value)

    following, outputs, sums = (
        [part for x in group for part in parts(x)]
        for group in step.by_result(loop.run(step.operations, given, step.results))
    )
    finals, stacks, totals = (
        [array for value in values for array in _arrays(value, home)]
        for values, home in zip(
            step.by_result(step.results), (Home.FINAL, Home.OUTPUT, Home.TOTAL), strict=True
        )
    )
    for array, y in zip(stacks, outputs, strict=True):
        loop.assign(array, y)
    for array, term in zip(totals, sums, strict=True):
        loop.assign(array, term, how="add", adds=True)
    own = [array for arrays in states.values() for array in arrays]
    loop.overwrite(own, following)
    for array, state in zip(finals, own, strict=True):
        finish.assign(array, contents(state))
    results = [*finals, *stacks, *totals]
    program = Program(
        list(arguments.values()), results, steps, start.items, [[], loop.items], finish.items
    )
    return Translation(program, list(arguments))


def results_of(step: Step, arrays: Sequence[Any]) -> list[Any]:
    """The step's results, from those of its program."""
    found, results = iter(arrays), []
    for value in step.results:
        own = [next(found) for _ in part_types(value.dtype)]
        if not own[1:]:
            results.append(own[0].astype(value.dtype))
        elif jnp.issubdtype(value.dtype, jnp.complexfloating):
            results.append(lax.complex(*own))
        else:
            results.append(jax.random.wrap_key_data(jnp.stack(own, -1), impl="threefry2x32"))
    return results


def _arrays(value: Value, home: Home) -> list[Array]:
    """States and totals are held as they are computed."""
    is_wide = home in (Home.STATE, Home.TOTAL)
    return [
        Array(computed(t) if is_wide else t, value.shape, home) for t in part_types(value.dtype)
    ]
