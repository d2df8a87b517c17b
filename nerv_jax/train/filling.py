"""An optimiser's first state, which is mostly zeros and then needs no program."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from nerv_jax.compiler.cached import CachedJit


def filled_or_compiled(function: Callable[[Any], Any], params: Any) -> Any:
    """`function(params)`: on the host if it only fills arrays with numbers, or as one program."""
    if any(isinstance(x, jax.core.Tracer) or x.committed for x in jax.tree.leaves(params)):
        return CachedJit(function)(params)
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(params)
    jaxpr = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))[0]
    fills = (e for e in jaxpr.eqns if e.primitive.name == "broadcast_in_dim")
    sources = {fill.outvars[0]: fill.invars[0] for fill in fills}
    numbers: list[Any] = [
        x if isinstance(x, core.Literal) else sources.get(x) for x in jaxpr.outvars
    ]
    if not all(isinstance(x, core.Literal) and not np.ndim(x.val) for x in numbers):
        return CachedJit(function)(params)
    pairs = zip(closed.out_avals, numbers, strict=True)
    leaves = [jax.device_put(np.full(kind.shape, x.val, kind.dtype)) for kind, x in pairs]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)
