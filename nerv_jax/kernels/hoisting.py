"""Finds a step function's recurrent matrix products, and moves all else it can out of the loop.

Each product of the state with a constant matrix is brought to the form
`operand @ weight + addend`, where the addend does not depend on the state. The gradient of the
addend is then the product's own, so one large product after the loop gives the weight's.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from nerv_jax.kernels.step_program import Operation, Program, Stage, Value

_PRODUCT = "recurrent product"
INPUT_PRODUCT = "input product"


@dataclass(eq=False)
class Product:
    """`result = operand[..., k] @ weight[k, n] + addend[..., n]`."""

    operand: Value
    weight: Value
    addend: Value
    result: Value


def hoist(
    program: Program, closed: Any, arguments: Sequence[Value]
) -> tuple[list[Value], list[Operation | Product]]:
    """Trace `closed` into `program`; return its results, and what is left for the loop."""
    results = program.trace(closed, arguments, functools.partial(_rewrite_product, program))
    loop = program.at(Stage.LOOP)
    readers: dict[Value, list[Operation | None]] = defaultdict(list)
    for value in results:
        readers[value].append(None)
    for operation in loop:
        for value in operation.inputs:
            readers[value].append(operation)

    absorbed: set[Operation] = set()
    by_operand: dict[Value, dict[Operation, Product]] = defaultdict(dict)
    for operation in loop:
        if operation.name == _PRODUCT:
            product = _absorb_sums(program, operation, readers, absorbed)
            by_operand[product.operand][operation] = product

    steps: list[Operation | Product] = []
    for operation in loop:
        if operation.name == _PRODUCT:
            if group := by_operand.pop(operation.inputs[0], None):
                steps += _merged(program, list(group.values()))
        elif operation not in absorbed:
            steps.append(operation)
    return results, _with_broadcasts_inside(steps)


def _rewrite_product(program: Program, equation: Any, inputs: list[Value]) -> Value | None:
    if equation.primitive.name != "dot_general":
        return None
    summed, batched = equation.params["dimension_numbers"]
    stages = [value.stage for value in inputs]
    if stages.count(Stage.CONSTANT) != 1 or batched[0] or len(summed[0]) != 1:
        return None
    side = 1 - stages.index(Stage.CONSTANT)
    operand, weight = inputs[side], inputs[1 - side]
    dtypes = {operand.dtype, weight.dtype, equation.outvars[0].aval.dtype}
    if len(weight.shape) != 2 or len(dtypes) > 1 or not jnp.issubdtype(weight.dtype, jnp.floating):
        return None
    if (axis := summed[side][0]) != len(operand.shape) - 1:
        operand = program.emit(lambda x: jnp.moveaxis(x, axis, -1), operand)
    if summed[1 - side][0] == 1:
        weight = program.emit(jnp.transpose, weight)
    result = _split_product(program, operand, weight)
    return program.emit(lambda y: jnp.moveaxis(y, -1, 0), result) if side == 1 else result


def _split_product(program: Program, operand: Value, weight: Value) -> Value:
    """`concatenate([x, h]) @ W` becomes `x @ W[:k] + h @ W[k:]`, whose first term can move out."""
    maker = operand.maker
    if (
        maker is None
        or maker.name != "concatenate"
        or maker.options["dimension"] != len(operand.shape) - 1
        or all(piece.stage == operand.stage for piece in maker.inputs)
    ):
        name = {Stage.LOOP: _PRODUCT, Stage.INPUT: INPUT_PRODUCT}.get(operand.stage, "")
        return program.emit(jnp.matmul, operand, weight, name=name)
    terms = [
        _split_product(program, piece, program.emit(lambda w, rows=rows: w[rows], weight))
        for piece, rows in zip(maker.inputs, _stripes(maker.inputs), strict=True)
    ]
    return functools.reduce(lambda a, b: program.emit(jnp.add, a, b, name="add"), terms)


def _absorb_sums(
    program: Program,
    product: Operation,
    readers: dict[Value, list[Operation | None]],
    absorbed: set[Operation],
) -> Product:
    """Gather the state-free terms that are added to a product's result."""
    result = product.outputs[0]
    terms: list[Value] = []
    while len(readers[result]) == 1 and (addition := readers[result][0]) and addition.name == "add":
        term = next(value for value in addition.inputs if value is not result)
        if term.stage == Stage.LOOP or addition.outputs[0].shape != result.shape:
            break
        terms.append(term)
        absorbed.add(addition)
        result = addition.outputs[0]

    def total(*arrays: Any) -> Any:
        if not arrays:
            return jnp.zeros(result.shape, result.dtype)
        return jnp.broadcast_to(functools.reduce(jnp.add, arrays), result.shape)

    operand, weight = product.inputs
    return Product(operand, weight, program.emit(total, *terms, stage=Stage.INPUT), result)


def _merged(program: Program, products: list[Product]) -> list[Operation | Product]:
    """One wide product in place of several with the same operand, such as separate gates."""
    if len(products) == 1:
        return [products[0]]

    def joined(values: list[Value]) -> Value:
        return program.emit(lambda *arrays: jnp.concatenate(arrays, axis=-1), *values)

    addend = joined([product.addend for product in products])
    result = Value(Stage.LOOP, addend.shape, addend.dtype)
    parts = [product.result for product in products]
    cuts = [stripe.stop for stripe in _stripes(parts)[:-1]]
    return [
        Product(products[0].operand, joined([p.weight for p in products]), addend, result),
        Operation(lambda wide: jnp.split(wide, cuts, axis=-1), [result], parts, Stage.LOOP),
    ]


def _with_broadcasts_inside(steps: list[Operation | Product]) -> list[Operation | Product]:
    """Repeat broadcasts in the loop, where they are free, rather than store them for each step."""
    broadcasts = {
        value.maker: None
        for step in steps
        if isinstance(step, Operation)
        for value in step.inputs
        if value.stage != Stage.LOOP and value.maker and value.maker.name == "broadcast_in_dim"
    }
    return [*broadcasts, *steps]


def _stripes(values: Sequence[Value]) -> list[slice]:
    edges = itertools.accumulate((value.shape[-1] for value in values), initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]
