"""Rewrites of a step's matrix products. Each keeps the product's own precision."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from nerv_jax.compiler.placement import Dependence, Dependences
from nerv_jax.compiler.precision import BFLOAT16
from nerv_jax.compiler.step import Builder, Operation, Step, Value, needed
from nerv_jax.compiler.tuning import Tuning


class Side(NamedTuple):
    """One operand of a product, and its axes. The result has the heads, then each side's free."""

    value: Value
    heads: tuple[int, ...]
    summed: tuple[int, ...]
    free: tuple[int, ...]


def sides(product: Operation) -> list[Side]:
    summed, heads = product.options["dimension_numbers"]
    return [
        Side(
            value,
            tuple(h),
            tuple(s),
            tuple(a for a in range(len(value.shape)) if a not in (*h, *s)),
        )
        for value, h, s in zip(product.inputs, heads, summed, strict=True)
    ]


class _Weighted(NamedTuple):
    """A product of a varying operand with a constant weight, along one axis."""

    product: Operation
    operand: Side
    weight: Side
    weight_first: bool

    def __call__(self, operand: Any, weight: Any) -> Any:
        return self.product(*((weight, operand) if self.weight_first else (operand, weight)))[0]

    @property
    def column_axis(self) -> int:
        """The result's axis that is the weight's last free one."""
        ahead = 0 if self.weight_first else len(self.operand.free)
        return len(self.weight.heads) + ahead + len(self.weight.free) - 1

    @property
    def form(self) -> Any:
        """Equal for products that differ only in the sizes of their weights' axes."""
        kinds = [(len(v.shape), v.dtype) for v in (*self.product.inputs, *self.product.outputs)]
        return (*self.product.options.items(), *kinds, self.weight_first)


def _weighted(operation: Operation | None, level: Dependences) -> _Weighted | None:
    if operation is None or operation.name != "dot_general":
        return None
    weight, operand = sorted(sides(operation), key=lambda side: level[side.value])
    if level[weight.value] or not level[operand.value]:
        return None
    if len(weight.summed) != 1 or len(weight.free) != 1 or 0 in weight.value.shape:
        return None
    # Parts of a sum in a narrow type would round otherwise, and a divided weight cannot be cut.
    if operation.outputs[0].dtype not in (jnp.float32, jnp.float64):
        return None
    if any(weight.value.kind.sharding.spec) or operand.value.kind.sharding.spec[operand.summed[0]]:
        return None
    return _Weighted(operation, operand, weight, weight.value is operation.inputs[0])


def _awaited(step: Step, level: Dependences) -> dict[Operation, _Weighted]:
    """The products that wait for the step before and hold up the next. All others can leave."""
    found = {op: _weighted(op, level) for op in needed(step.operations, step.next_states)}
    return {op: p for op, p in found.items() if p and level[p.operand.value] == Dependence.LOOP}


def product_depths(step: Step) -> dict[Operation, int]:
    """For each operation, the most products on a path to it from the states, itself included."""
    reached, depths = dict.fromkeys(step.states, 0), {}
    for operation in step.operations:
        before = [reached[value] for value in operation.inputs if value in reached]
        depths[operation] = max(before) + (operation.name == "dot_general") if before else 0
        if before:
            reached |= dict.fromkeys(operation.outputs, depths[operation])
    return depths


def split_joined_operands(step: Step, steps: int) -> Step:
    """`concatenate([x, h]) @ W` becomes `x @ W[:k] + h @ W[k:]`, whose first term can leave."""
    level = Dependences(step, steps)
    original = dict(step.makers)

    def rule(builder: Builder, operation: Operation) -> list[Value] | None:
        found = _weighted(original.get(operation.outputs[0]) if operation.outputs else None, level)
        joint = found and original.get(found.operand.value)
        if not found or not joint or joint.name != "concatenate":
            return None
        axis = joint.options["dimension"]
        if (axis,) != found.operand.summed or len({level[v] for v in joint.inputs}) == 1:
            return None
        operand, weight = operation.inputs[:: -1 if found.weight_first else 1]

        def parts(weight: Any, *pieces: Any) -> Any:
            sizes = [piece.shape[axis] for piece in pieces]
            blocks = lax.split(weight, sizes, found.weight.summed[0])
            terms = [found(*pair) for pair in zip(pieces, blocks, strict=True)]
            return functools.reduce(jnp.add, terms)

        return builder.emit(parts, weight, *builder.makers[operand].inputs)

    return step.rewritten(rule)


def fold_transposes(step: Step) -> Step:
    """`(a' b)'` becomes `b' a`. JAX writes a weight's gradient in the first form."""

    def rule(builder: Builder, operation: Operation) -> list[Value] | None:
        product = builder.makers.get(operation.inputs[0]) if operation.name == "transpose" else None
        if not product or product.name != "dot_general" or product.options["out_sharding"]:
            return None
        first, second = sides(product)
        heads, middle = len(first.heads), len(first.heads) + len(first.free)
        swapped = (*range(heads), *range(middle, middle + len(second.free)), *range(heads, middle))
        if tuple(operation.options["permutation"]) != swapped:
            return None
        options = product.options
        options["dimension_numbers"] = tuple(pair[::-1] for pair in options["dimension_numbers"])
        if isinstance(options["precision"], tuple):
            options["precision"] = options["precision"][::-1]
        elif options["precision"] not in (None, BFLOAT16):  # an algorithm may tell the sides apart
            return None
        bind = functools.partial(lax.dot_general_p.bind, **options)
        return builder.emit(bind, *product.inputs[::-1])

    return step.rewritten(rule)


def fold_turned_weights(step: Step) -> Step:
    """`x @ w.T` sums over the other axis of `w`, so that neither it nor its gradient is copied."""

    def rule(builder: Builder, operation: Operation) -> list[Value] | None:
        turn = operation.name == "dot_general" and builder.makers.get(operation.inputs[1])
        if not turn or turn.name != "transpose" or tuple(turn.options["permutation"]) != (1, 0):
            return None
        if len(sides(operation)[1].free) > 1:  # they would change places in the result
            return None
        options = operation.options
        options["dimension_numbers"] = tuple(
            (left, tuple(1 - axis for axis in right))
            for left, right in options["dimension_numbers"]
        )
        bind = functools.partial(lax.dot_general_p.bind, **options)
        return builder.emit(bind, operation.inputs[0], *turn.inputs)

    return step.rewritten(rule)


def merge_shared_operands(step: Step, steps: int) -> Step:
    """One wide product in place of several with the same operand, such as separate gates."""
    level = Dependences(step, steps)
    groups: dict[Any, list[_Weighted]] = defaultdict(list)
    for found in _awaited(step, level).values():
        groups[found.operand.value, found.form].append(found)
    by_result = {p.product.outputs[0]: group for group in groups.values() for p in group[1:]}
    by_result |= {group[0].product.outputs[0]: group for group in groups.values() if group[1:]}
    merged: dict[Value, Value] = {}

    def rule(builder: Builder, operation: Operation) -> list[Value] | None:
        if not operation.outputs or not (group := by_result.get(operation.outputs[0])):
            return None
        if operation.outputs[0] not in merged:
            first, (axis,) = group[0], group[0].weight.free

            def wide(operand: Any, *weights: Any) -> Any:
                result = first(operand, jnp.concatenate(weights, axis))
                return lax.split(result, [w.shape[axis] for w in weights], first.column_axis)

            operand = operation.inputs[first.weight_first]
            parts = builder.emit(wide, operand, *(product.weight.value for product in group))
            merged.update(zip((p.product.outputs[0] for p in group), parts, strict=True))
        return [merged[operation.outputs[0]]]

    return _constants_first(step, level).rewritten(rule)


def merge_summed_products(step: Step, steps: int) -> Step:
    """`a @ U + b @ V` becomes one product: the backward pass of separate gates."""
    level = Dependences(step, steps)
    readers = Counter(itertools.chain(step.results, *(op.inputs for op in step.operations)))
    terms: dict[Value, list[_Weighted]] = {}
    for operation in step.operations:
        if (found := _weighted(operation, level)) and level[found.operand.value] == Dependence.LOOP:
            terms[operation.outputs[0]] = [found]
        elif operation.name in ("add", "add_any") and all(
            value in terms and readers[value] == 1 and value.shape == operation.outputs[0].shape
            for value in operation.inputs
        ):
            group = [found for value in operation.inputs for found in terms[value]]
            if len({found.form for found in group}) == 1:
                terms[operation.outputs[0]] = group
    renamed: dict[Value, Sequence[Value]] = {}

    def rule(builder: Builder, operation: Operation) -> list[Value] | None:
        group = terms.get(operation.outputs[0], []) if operation.outputs else []
        if len(group) == 1:
            renamed[operation.outputs[0]] = operation.inputs[:: -1 if group[0].weight_first else 1]
        if len(group) < 2:
            return None
        first = group[0]

        def deep(*pairs: Any) -> Any:
            operand = jnp.concatenate(pairs[::2], first.operand.summed[0])
            return first(operand, jnp.concatenate(pairs[1::2], first.weight.summed[0]))

        return builder.emit(deep, *(v for p in group for v in renamed[p.product.outputs[0]]))

    return step.rewritten(rule)


def batch_alike_products(step: Step, steps: int) -> Step:
    """One batched product in place of several of one shape, such as those of stacked layers."""
    level, depth = Dependences(step, steps), product_depths(step)
    groups: dict[Any, list[_Weighted]] = defaultdict(list)
    for operation, found in _awaited(step, level).items():
        if depth[operation] and not operation.options["out_sharding"]:
            kinds = tuple(value.kind for value in operation.inputs)
            groups[depth[operation], kinds, found.form].append(found)
    by_result = {p.product.outputs[0]: g for g in groups.values() if g[1:] for p in g}
    merged: dict[Value, Value] = {}

    def rule(builder: Builder, operation: Operation) -> list[Value] | None:
        if not operation.outputs or not (group := by_result.get(operation.outputs[0])):
            return None
        if operation.outputs[0] not in merged:

            def batched(*pairs: Any) -> Any:
                stacks = jnp.stack(pairs[::2]), jnp.stack(pairs[1::2])
                return list(jax.vmap(group[0].__call__)(*stacks))

            sources = (side.value for p in group for side in (p.operand, p.weight))
            parts = builder.emit(batched, *(merged.get(value, value) for value in sources))
            merged.update(zip((p.product.outputs[0] for p in group), parts, strict=True))
        return [merged[operation.outputs[0]]]

    def place(operation: Operation) -> tuple[int, bool]:  # behind all the operands of its group
        return depth[operation], not depth[operation] or operation.name != "dot_general"

    return _sorted(step, place).rewritten(rule)


def fit_products(step: Step, steps: int, tuning: Tuning) -> Step:
    """Spell out the casts to bfloat16 and the padding, so that a weight's can leave the loop."""
    awaited = _awaited(step, Dependences(step, steps))
    ready: dict[Any, Value] = {}

    def fitted(builder: Builder, value: Value, narrow: bool, axes: Sequence[int]) -> Value:
        def pad(x: Any) -> Any:
            extra = [(0, tuning.padded(n) - n if a in axes else 0) for a, n in enumerate(x.shape)]
            return jnp.pad(x, extra) if any(high for _, high in extra) else x

        if narrow and value not in ready:
            (ready[value],) = builder.emit(lambda x: x.astype(jnp.bfloat16), value)
        if (value, narrow, axes) not in ready:
            (ready[value, narrow, axes],) = builder.emit(pad, ready[value] if narrow else value)
        return ready[value, narrow, axes]

    def rule(builder: Builder, operation: Operation) -> list[Value] | None:
        if operation.name != "dot_general":
            return None
        options, shape = operation.options, operation.outputs[0].shape
        narrow = options["precision"] is BFLOAT16
        narrow &= all(v.dtype == jnp.float32 for v in (*operation.inputs, *operation.outputs))
        axes: list[tuple[int, ...]] = [(), ()]
        found = awaited.get(step.makers[operation.outputs[0]])
        if found and tuning.padded(1) > 1:
            axes = [found.operand.summed, found.weight.summed + found.weight.free]
            axes = axes[:: -1 if found.weight_first else 1]
        if not narrow and not any(axes):
            return None
        if narrow:
            default = (lax.Precision.DEFAULT,) * 2
            options |= {"precision": default, "preferred_element_type": jnp.dtype(jnp.float32)}

        def product(first: Any, second: Any) -> Any:
            return lax.slice(
                lax.dot_general_p.bind(first, second, **options), [0] * len(shape), shape
            )

        pairs = zip(operation.inputs, axes, strict=True)
        return builder.emit(product, *(fitted(builder, value, narrow, own) for value, own in pairs))

    return step.rewritten(rule)


def _constants_first(step: Step, level: Dependences) -> Step:
    def varies(operation: Operation) -> bool:
        return operation.has_effects or bool(level.of(operation.outputs))

    return _sorted(step, varies)


def _sorted(step: Step, key: Callable[[Operation], Any]) -> Step:
    operations = sorted(step.operations, key=key)
    return Step(operations, *step.by_argument(step.arguments), *step.by_result(step.results))
