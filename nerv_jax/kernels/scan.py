"""`lax.scan` for recurrences: input terms hoisted, one weight-gradient product a chunk."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from nerv_jax.kernels.hoisting import INPUT_PRODUCT, Product, hoist
from nerv_jax.kernels.step_program import Operation, Program, Stage, Value, run
from nerv_jax.kernels.tuning import Tuning

Step = Callable[[Any, Any], tuple[Any, Any]]

# The backward pass keeps only the products' results and recomputes the cheap rest.
_KEPT = "nerv_jax.product"


def scan(step: Step, carry: Any, xs: Any, tuning: Tuning, *, reverse: bool = False) -> Any:
    """The result of `lax.scan(step, carry, xs)`, which is also its reference twin."""
    carry_leaves, x_leaves = jax.tree.leaves(carry), jax.tree.leaves(xs)
    steps = len(x_leaves[0])
    if tuning.reference or steps == 1:
        return lax.scan(step, carry, xs, reverse=reverse)

    one_x = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
    closed, result_shapes = jax.make_jaxpr(step, return_shape=True)(carry, one_x)
    states = [Value(Stage.LOOP, leaf.shape, leaf.dtype) for leaf in carry_leaves]
    inputs = [Value(Stage.INPUT, leaf.shape[1:], leaf.dtype) for leaf in x_leaves]
    program = Program()
    results, body = hoist(program, closed, states + inputs)
    loop = _Loop(body, states, results, tuning, steps, reverse)
    constants = run(program.at(Stage.CONSTANT), program.constants)

    known = constants | dict(zip(inputs, x_leaves, strict=True))
    for operation in program.at(Stage.INPUT):
        known |= _for_all_steps(operation, known, steps, tuning)
    addends = [known[product.addend] for product in loop.products]
    frames = [known[value] for value in loop.inputs]
    weights = [constants[product.weight] for product in loop.products]
    final, ys = _run(
        loop, weights, addends, [constants[v] for v in loop.constants], carry_leaves, frames
    )
    return jax.tree.unflatten(jax.tree.structure(result_shapes), final + ys)


def _for_all_steps(
    operation: Operation, known: dict[Value, Array], steps: int, tuning: Tuning
) -> dict[Value, Array]:
    arrays = [known[value] for value in operation.inputs]
    if operation.name == INPUT_PRODUCT:
        results = [_multiply(tuning, *arrays).astype(operation.outputs[0].dtype)]
    else:
        axes = [0 if value.stage == Stage.INPUT else None for value in operation.inputs]
        function = operation.function
        results = jax.vmap(lambda xs: list(function(*xs)), (axes,), axis_size=steps)(arrays)
    return dict(zip(operation.outputs, results, strict=True))


class _Loop:
    """The part of a step that depends on the state."""

    def __init__(
        self,
        body: list[Operation | Product],
        states: list[Value],
        results: list[Value],
        tuning: Tuning,
        steps: int,
        reverse: bool,
    ) -> None:
        self.body, self.states, self.results = body, states, results
        self.tuning, self.steps, self.reverse = tuning, steps, reverse
        self.products = [step for step in body if isinstance(step, Product)]
        made: set[Value] = set()
        read: dict[Value, None] = {}
        for operation in (step for step in body if isinstance(step, Operation)):
            read |= {value: None for value in operation.inputs if value not in made}
            made.update(operation.outputs)
        read |= {value: None for value in results if value not in made}
        self.constants = [value for value in read if value.stage == Stage.CONSTANT]
        self.inputs = [value for value in read if value.stage == Stage.INPUT]

    def __call__(
        self,
        weights: list[Array],
        addends: list[Array],
        constants: list[Array],
        carry: list[Array],
        frames: list[Array],
    ) -> tuple[tuple[list[Array], list[Array]], list[Array]]:
        """The final carry and the outputs, and each product's operands at every step."""
        tuning = self.tuning
        ready = [_pad(tuning.operand(w), [tuning.padded(n) for n in w.shape]) for w in weights]

        def step(state: list[Array], xs: tuple[list[Array], list[Array]]) -> Any:
            terms = dict(zip(self.products, zip(ready, xs[0], strict=True), strict=True))
            names = self.constants + self.states + self.inputs
            known = dict(zip(names, constants + state + xs[1], strict=True))
            for part in self.body:
                if isinstance(part, Product):
                    weight, addend = terms[part]
                    product = _multiply(tuning, known[part.operand], weight)
                    result = product[..., : addend.shape[-1]].astype(addend.dtype) + addend
                    known[part.result] = checkpoint_name(result, _KEPT)
                else:
                    results = part.function(*(known[value] for value in part.inputs))
                    known.update(zip(part.outputs, results, strict=True))
            outputs = [known[value] for value in self.results]
            operands = [tuning.operand(known[product.operand]) for product in self.products]
            return outputs[: len(state)], (outputs[len(state) :], operands)

        policy = jax.checkpoint_policies.save_only_these_names(_KEPT)
        final, (ys, operands) = lax.scan(
            jax.checkpoint(step, policy=policy, prevent_cse=False),
            carry,
            (addends, frames),
            length=self.steps,
            reverse=self.reverse,
            unroll=tuning.unroll_for(self.steps),
        )
        return (final, ys), operands


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(loop: _Loop, weights: list[Array], *rest: Any) -> Any:
    return loop(weights, *rest)[0]


def _run_forward(loop: _Loop, weights: list[Array], *rest: Any) -> Any:
    results, pull_back, operands = jax.vjp(functools.partial(loop, weights), *rest, has_aux=True)
    return results, (pull_back, operands)


def _run_backward(loop: _Loop, saved: Any, errors: Any) -> Any:
    pull_back, operands = saved
    addend_errors, *others = pull_back(errors)
    weight_errors = [
        _weight_error(loop.tuning, operand, error)
        for operand, error in zip(operands, addend_errors, strict=True)
    ]
    return weight_errors, addend_errors, *others


_run.defvjp(_run_forward, _run_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _multiply(tuning: Tuning, operand: Array, weight: Array) -> Array:
    """`operand @ weight`, where the weight may be padded.

    Autodiff's own rule would transpose the errors, and multiply them in float32.
    """
    return tuning.contract("...k,kn->...n", _pad(operand, weight.shape[:1]), weight)


def _multiply_backward(tuning: Tuning, saved: tuple[Array, Array], error: Array) -> Any:
    operand, weight = saved
    back = tuning.contract("...n,kn->...k", error, weight)[..., : operand.shape[-1]]
    # Inside a loop the weight's error is dead code, except in a gradient of gradients.
    weight_error = _weight_error(tuning, _pad(operand, weight.shape[:1]), error)
    return back.astype(operand.dtype), weight_error.astype(weight.dtype)


_multiply.defvjp(lambda tuning, *args: (_multiply(tuning, *args), args), _multiply_backward)


def _weight_error(tuning: Tuning, operand: Array, error: Array) -> Array:
    rows = operand.reshape(-1, operand.shape[-1]), error.reshape(-1, error.shape[-1])
    return tuning.contract("rk,rn->kn", *rows).astype(error.dtype)


def _pad(array: Array, sizes: Any) -> Array:
    """`array` with its last axes grown to `sizes`."""
    shape = (*array.shape[: -len(sizes)], *sizes)
    if shape == array.shape:
        return array
    return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
