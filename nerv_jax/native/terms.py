"""Arrays whose elements are terms, so that layout costs nothing and arithmetic fuses.

An array is a NumPy array of codes, each naming a term and a `j`. Slicing, joining and transposing
are NumPy's own. Arithmetic makes a new term for each run along which its operands' `j` keep step.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nerv_jax.native.description import (
    Apply,
    Buffer,
    Load,
    Number,
    Term,
    Unsupported,
    in_order,
)

_J_BITS = 32
_MOST_TERMS = 40_000


class Terms:
    """Makes terms, each only once."""

    def __init__(self) -> None:
        self._made: dict[Any, Term] = {}
        self._terms: list[Term] = []
        self._numbers: dict[Term, int] = {}

    def number(self, value: Any, dtype: np.dtype) -> Term:
        exact = np.asarray(value).astype(dtype)
        return self._once((exact.tobytes(), dtype), lambda: Number(dtype, True, exact.item()))

    def load(self, buffer: Buffer, column: int, is_uniform: bool) -> Term:
        key = buffer, column, is_uniform
        return self._once(key, lambda: Load(buffer.dtype, is_uniform, buffer, column))

    def apply(self, function: str, dtype: np.dtype, *arguments: Term) -> Term:
        is_uniform = all(argument.is_uniform for argument in arguments)
        key = function, dtype, *arguments
        return self._once(key, lambda: Apply(dtype, is_uniform, function, arguments))

    def replaced(self, root: Term, others: dict[Term, Term]) -> Term:
        """`root` with `others` in place of some terms under it."""
        new = dict(others)
        for term in in_order([root], others):
            if isinstance(term, Apply):
                new[term] = self.apply(
                    term.function, term.dtype, *map(new.__getitem__, term.arguments)
                )
            else:
                new[term] = term
        return new[root]

    def shifted(self, term: Term, start: int, is_uniform: bool = False) -> Term:
        """`term(start + j)`, or `term(start)` for every j."""
        if term.is_uniform or not (start or is_uniform):
            return term

        def make() -> Term:
            loads = (t for t in in_order([term]) if isinstance(t, Load) and not t.is_uniform)
            moved: dict[Term, Term] = {
                t: self.load(t.buffer, t.column + start, is_uniform) for t in loads
            }
            return self.replaced(term, moved)

        return self._once((term, start, is_uniform), make)

    def codes(self, term: Term, length: int) -> np.ndarray:
        """The array `[term(j) for j in range(length)]`."""
        if term not in self._numbers:
            self._numbers[term] = len(self._terms)
            self._terms.append(term)
        return (self._numbers[term] << _J_BITS) + np.arange(length) * (not term.is_uniform)

    def contents(self, buffer: Buffer) -> np.ndarray:
        return self.codes(self.load(buffer, 0, buffer.width == 1), buffer.width)

    def runs(self, *arrays: np.ndarray) -> Iterator[tuple[int, int, list[Term]]]:
        """`(start, length, a term for each array)` for the runs of flat arrays of one size."""
        table = np.stack(arrays)
        steps = np.diff(table, axis=1)
        is_step = ((steps == 0) | (steps == 1)).all(axis=0)
        changes = np.flatnonzero((steps[:, 1:] != steps[:, :-1]).any(axis=0)) + 1
        changes = np.append(changes, len(is_step))
        start = 0
        while start < table.shape[1]:
            last = start
            if start < len(is_step) and is_step[start]:
                last = int(changes[np.searchsorted(changes, start, side="right")])
            terms = [
                self.shifted(self._terms[code >> _J_BITS], code % (1 << _J_BITS), code == end)
                for code, end in zip(table[:, start].tolist(), table[:, last].tolist(), strict=True)
            ]
            yield start, last + 1 - start, terms
            start = last + 1

    def mapped(self, function: Callable[..., Term], arrays: Sequence[np.ndarray]) -> np.ndarray:
        """`function` of the arrays' elements, which broadcast against each other."""
        wide = np.broadcast_arrays(*arrays)
        runs = self.runs(*(array.ravel() for array in wide))
        parts = (self.codes(function(*terms), length) for _, length, terms in runs)
        return np.concatenate(list(parts)).reshape(wide[0].shape)

    def _once(self, key: Any, make: Callable[[], Term]) -> Term:
        if key not in self._made:
            if len(self._made) > _MOST_TERMS:
                raise Unsupported("its rows are cut into too many pieces")
            self._made[key] = make()
        return self._made[key]
