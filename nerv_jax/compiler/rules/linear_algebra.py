"""Small matrices, written out element by element. Vectors run across the batch, if there is one."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from nerv_jax.compiler.rules.layout import transposed
from nerv_jax.compiler.rules.table import Translator, rule
from nerv_jax.compiler.step import Operation
from nerv_jax.native.program import Assign, Unsupported
from nerv_jax.native.tensors import Shape, Tensor, contents, domain
from nerv_jax.native.terms import INT32, Array, Index, Term, apply, number, select

LARGEST_WRITTEN_OUT, LARGEST = 8, 32  # `spelling` makes loops of those between


def _written_out(
    translator: Translator, batch: Shape, function: Callable[..., Sequence[np.ndarray]], *xs: Tensor
) -> list[Tensor]:
    """`function` of each place in the batch. It takes and gives NumPy arrays of terms."""
    axes, lead = domain(batch)
    given = []
    for x in map(translator.stored, xs):
        terms = np.empty(x.shape[len(batch) :], object)
        if not terms.size or max(terms.shape) > LARGEST_WRITTEN_OUT:
            raise Unsupported(
                f"it solves and factors only matrices of 1 to {LARGEST} rows and columns, or "
                f"{LARGEST_WRITTEN_OUT} in an inner loop"
            )
        for place in np.ndindex(terms.shape):
            terms[place] = x.at((*lead, *map(Index, place)))
        given.append(terms)
    results = []
    for terms in function(*given):
        array = Array(terms.flat[0].dtype, batch + terms.shape)
        translator.items += [
            Assign(array, (*lead, *map(Index, place)), term, axes)
            for place, term in np.ndenumerate(terms)
        ]
        results.append(contents(array))
    return results


def _less(total: Term, first: np.ndarray, second: np.ndarray) -> Term:
    return functools.reduce(operator.sub, map(operator.mul, first, second), total)


def _swap(rows: np.ndarray, top: int, pivot: Term) -> None:
    """Exchange the row `top` with a later one, which only the data knows."""
    for row in range(top + 1, len(rows)):
        is_it = apply("eq", pivot, row)
        for column, (upper, lower) in enumerate(
            zip(rows[top].copy(), rows[row].copy(), strict=True)
        ):
            rows[top, column] = select(is_it, lower, upper)
            rows[row, column] = select(is_it, upper, lower)


def _identity(size: int) -> np.ndarray:
    return np.array([[number(row, INT32)] for row in range(size)], object)


@rule("lu")
def _lu(translator: Translator, _: Operation, x: Tensor) -> list[Tensor]:
    def factor(a: np.ndarray) -> Sequence[np.ndarray]:
        order, pivots = _identity(len(a)), []
        for top in range(min(a.shape)):
            pivot, largest = number(top, INT32), abs(a[top, top])
            for row in range(top + 1, len(a)):
                wins = abs(a[row, top]) > largest
                pivot, largest = select(wins, row, pivot), select(wins, abs(a[row, top]), largest)
            pivots.append(pivot)
            _swap(a, top, pivot)
            _swap(order, top, pivot)
            divisor = select(apply("eq", a[top, top], 0), 1, a[top, top])
            for row in range(top + 1, len(a)):
                a[row, top] = a[row, top] / divisor
                for column in range(top + 1, a.shape[1]):
                    a[row, column] = a[row, column] - a[row, top] * a[top, column]
        return a, np.array(pivots, object), order[:, 0]

    return _written_out(translator, x.shape[:-2], factor, x)


@rule("lu_pivots_to_permutation")
def _permutation(translator: Translator, operation: Operation, pivots: Tensor) -> list[Tensor]:
    def permutation(own: np.ndarray) -> Sequence[np.ndarray]:
        order = _identity(operation.outputs[0].shape[-1])
        for top, pivot in enumerate(own):
            _swap(order, top, pivot)
        return [order[:, 0]]

    return _written_out(translator, pivots.shape[:-1], permutation, pivots)


@rule("cholesky")
def _cholesky(translator: Translator, _: Operation, x: Tensor) -> list[Tensor]:
    """All of it is NaN unless the matrix is positive definite."""

    def factor(a: np.ndarray) -> Sequence[np.ndarray]:
        lower, tests = np.full(a.shape, number(0, x.dtype), object), []
        for column in range(len(a)):
            square = _less(a[column, column], lower[column, :column], lower[column, :column])
            lower[column, column] = apply("sqrt", square)
            tests.append(square > 0)
            for row in range(column + 1, len(a)):
                rest = _less(a[row, column], lower[row, :column], lower[column, :column])
                lower[row, column] = rest / lower[column, column]
        is_good = functools.reduce(operator.and_, tests)
        return [np.vectorize(lambda term: select(is_good, term, math.nan), [object])(lower)]

    return _written_out(translator, x.shape[:-2], factor, x)


@rule("triangular_solve")
def _solve(translator: Translator, operation: Operation, a: Tensor, b: Tensor) -> Tensor:
    """Each right-hand side is one more place in the batch."""
    options, lead = operation.options, len(a.shape) - 2
    swapped = (*range(lead), lead + 1, lead)
    is_turned = options["transpose_a"] == options["left_side"]
    b = transposed(translator, b, swapped) if options["left_side"] else b
    batch, size = b.shape[:-1], b.shape[-1]
    axes = (*range(lead), *((lead + 2, lead + 1) if is_turned else (lead + 1, lead + 2)))

    def solve(matrix: np.ndarray, x: np.ndarray) -> Sequence[np.ndarray]:
        order = list(range(size))[:: 1 if options["lower"] != is_turned else -1]
        for count, row in enumerate(order):
            x[row] = _less(x[row], matrix[row, order[:count]], x[order[:count]])
            x[row] = x[row] if options["unit_diagonal"] else x[row] / matrix[row, row]
        return [x]

    matrices = translator.broadcast(a, (*batch, size, size), axes)
    (x,) = _written_out(translator, batch, solve, matrices, b)
    return transposed(translator, x, swapped) if options["left_side"] else x
