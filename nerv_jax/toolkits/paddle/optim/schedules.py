"""Paddle v1's learning-rate schedules, and its model averaging."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nerv_jax.errors import ConfigError, nearest

# From the samples seen so far (uint32) and the pass, from 0, to the rate.
Schedule = Callable[[Array, Array], Array]

_MOST = 2**31 - 1
_FORMULAS: dict[str, Callable[[float, float, float, Array], Any]] = {
    "constant": lambda rate, a, b, n: jnp.full_like(n, rate),
    "poly": lambda rate, a, b, n: rate * (1 + a * n) ** -b,
    "caffe_poly": lambda rate, a, b, n: jnp.where(n > a, 0, rate * jnp.maximum(1 - n / a, 0) ** b),
    "exp": lambda rate, a, b, n: rate * a ** (n / b),
    "discexp": lambda rate, a, b, n: rate * a ** (n // b),
    "linear": lambda rate, a, b, n: jnp.maximum(rate - a * n, b),
}


def schedule(name: str, rate: float, a: float, b: float, steps: str) -> Schedule:
    """The schedule `name`; `steps` is the `"n1:r1,n2:r2"` of the two manual ones."""
    if name in ("manual", "pass_manual"):
        limits, factors = _parsed_steps(steps)

        def manual(samples: Array, epoch: Array) -> Array:
            count = samples if name == "manual" else epoch.astype(jnp.uint32)
            return rate * jnp.asarray(factors)[(count > limits[:-1]).sum()]

        return manual
    if name not in _FORMULAS:
        hint = nearest(name, [*_FORMULAS, "manual", "pass_manual"])
        raise ConfigError(f"Unknown learning_rate_schedule {name!r}.{hint}")
    divisor = {"caffe_poly": ("a", a), "exp": ("b", b), "discexp": ("b", b)}.get(name)
    if divisor and divisor[1] <= 0:
        raise ConfigError(f"The schedule {name!r} needs learning_rate_decay_{divisor[0]} above 0.")
    return lambda samples, epoch: _FORMULAS[name](rate, a, b, samples.astype(jnp.float32))


def _parsed_steps(text: str) -> tuple[np.ndarray, np.ndarray]:
    try:
        pairs = [piece.split(":") for piece in text.split(",") if piece.strip()]
        limits, factors = zip(
            *((int(limit), float(factor)) for limit, factor in pairs), strict=True
        )
    except ValueError:
        raise ConfigError(
            f"learning_rate_args is {text!r}, but a manual schedule needs pairs of a count and a "
            "factor, such as '1000:1.0,2000:0.5'."
        ) from None
    # The first limit that is not passed counts, so a lower one after it never does.
    rising = np.maximum.accumulate([min(max(limit, 0), 2**32 - 1) for limit in limits])
    return rising.astype(np.uint32), np.array(factors, np.float32)


class Average(NamedTuple):
    """Sums of the weights over this window and the one before, their counts, and the limits."""

    recent: Any
    earlier: Any
    recent_count: Array
    earlier_count: Array
    shortest: Array
    longest: Array


class Averaging(NamedTuple):
    """A window of about `fraction` of all steps, and at most `longest` (None: one pass)."""

    fraction: float
    longest: int | None

    def init(self, params: Any) -> Average:
        """Empty sums."""
        recent, earlier = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))
        longest = _MOST if self.longest is None else min(self.longest, _MOST)
        counts = (0, 0, min(10_000, longest), longest)
        return Average(recent, earlier, *(jnp.array(count, jnp.int32) for count in counts))

    def add(self, state: Average, params: Any, step: Array) -> Average:
        """The sums after step number `step`, from 1, has given `params`."""
        recent, count = jax.tree.map(jnp.add, state.recent, params), state.recent_count + 1
        # In whole numbers, since a float32 product can fall on the wrong side of the floor.
        top, bottom = Fraction(min(self.fraction, 1)).limit_denominator(40_000).as_integer_ratio()
        share = step // bottom * top + step % bottom * top // bottom
        if self.fraction > 1:
            share = jnp.minimum(step * jnp.float32(self.fraction), 2.0**30).astype(jnp.int32)
        full = (count >= state.shortest) & (count >= jnp.minimum(state.longest, share))
        return state._replace(
            recent=jax.tree.map(lambda total: jnp.where(full, 0, total), recent),
            earlier=jax.tree.map(lambda a, b: jnp.where(full, a, b), recent, state.earlier),
            recent_count=jnp.where(full, 0, count),
            earlier_count=jnp.where(full, count, state.earlier_count),
        )

    def end_pass(self, state: Average, step: Array, steps_in_pass: Array) -> Average:
        """The limits after a pass."""
        longest = jnp.copy(steps_in_pass) if self.longest is None else state.longest
        return state._replace(shortest=jnp.minimum(state.shortest, step), longest=longest)

    def mean(self, state: Average, params: Any) -> Any:
        """The averaged weights; before the first step, `params`."""
        count = state.recent_count + state.earlier_count
        return jax.tree.map(
            lambda a, b, w: jnp.where(count > 0, (a + b) / jnp.maximum(count, 1), w),
            *(state.recent, state.earlier, params),
        )
