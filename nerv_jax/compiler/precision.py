"""Keeps a default of bfloat16 products away from the products that it would break.

JAX applies `default_matmul_precision` to every product: it would drop the imaginary parts of
complex operands and round integers, and XLA fails to compile it for some products with a vector.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

BFLOAT16 = lax.DotAlgorithmPreset.BF16_BF16_F32


def with_exact_products(equation: Any) -> Any:
    """`equation` with full precision for its complex, integer and vector products, at any depth."""
    options = {name: _mended(option) for name, option in equation.params.items()}
    if options.get("precision") is BFLOAT16 and not _suits_bfloat16(equation):
        options["precision"] = (lax.Precision.HIGHEST,) * 2
    if all(options[name] is option for name, option in equation.params.items()):
        return equation
    return equation.replace(params=options)


def call_with_exact_products(function: Callable[[], Any]) -> Any:
    """The result of `function()`, a pytree of arrays, with its products treated so."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), core.jaxpr_as_fun(_mended(closed))())


def _suits_bfloat16(equation: Any) -> bool:
    kinds = [atom.aval for atom in equation.invars]
    if not all(jnp.issubdtype(kind.dtype, jnp.floating) for kind in kinds):
        return False
    if equation.primitive.name != "dot_general":
        return True
    summed, heads = equation.params["dimension_numbers"]
    sizes = [[kinds[0].shape[axis] for axis in summed[0]]]
    for kind, own, shared in zip(kinds, summed, heads, strict=True):
        sizes.append([size for axis, size in enumerate(kind.shape) if axis not in (*own, *shared)])
    return all(math.prod(group) != 1 for group in sizes)


def _mended(option: Any) -> Any:
    """The very same object where nothing changes, since JAX caches by identity."""
    if isinstance(option, core.Jaxpr):
        equations = list(map(with_exact_products, option.eqns))
        return option if _same(equations, option.eqns) else option.replace(eqns=equations)
    if isinstance(option, core.ClosedJaxpr):
        jaxpr = _mended(option.jaxpr)
        return option if jaxpr is option.jaxpr else core.ClosedJaxpr(jaxpr, option.consts)
    if type(option) is tuple:  # the branches of a `cond`
        items = tuple(map(_mended, option))
        return option if _same(items, option) else items
    return option


def _same(first: Any, second: Any) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))
