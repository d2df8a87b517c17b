"""What Paddle v1 does to one parameter in one step."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

Slots = dict[str, Array]

# The statistics that each method keeps, beside the velocity.
STATISTICS = {
    "momentum": (),
    "sparse_momentum": (),
    "torch_momentum": (),
    "adagrad": ("squares",),
    "decayed_adagrad": ("squares",),
    "rmsprop": ("squares", "mean"),
    "adadelta": ("squares", "steps"),
    "adam": ("squares", "mean"),
    "adamax": ("largest", "mean"),
}
ADAMS = ("adam", "adamax")
UNSCHEDULED = ("adagrad", "adamax")
_ADAPTIVE = ("adagrad", "decayed_adagrad", "rmsprop", "adadelta")


class Method(NamedTuple):
    """A `learning_method` with the constants of the OptimizationConfig."""

    name: str
    base_rate: float
    rho: float
    epsilon: float
    beta1: float
    beta2: float
    adam_epsilon: float


@dataclass(frozen=True)
class Own:
    """A parameter's own settings.

    Attributes:
        rate: multiplies the learning rate.
        period: regularise every so many batches.
        sparsity: the share of weights that pruning holds at zero.
        by_rows: step only the rows that have a gradient.
    """

    rate: float = 1.0
    momentum: float = 0.0
    l2: float = 0.0
    l1: float = 0.0
    period: int = 1
    clip: float = 0.0
    sparsity: float | None = None
    is_static: bool = False
    by_rows: bool = False

    @property
    def shrinks(self) -> bool:
        """Whether decay acts on the weights after the step, and not through the gradient."""
        return self.l1 > 0 or (self.l2 > 0 and (self.period > 1 or self.by_rows))

    @property
    def defers(self) -> bool:
        """Whether shrinkage can be owed."""
        return self.shrinks and (self.period > 1 or self.by_rows)


class Clock(NamedTuple):
    """The step from 1, the same within its pass, and the scheduled learning rate."""

    step: Array
    step_in_pass: Array
    rate: Array


def init_slots(method: Method, own: Own, weight: Array) -> Slots:
    """The state of one parameter."""
    if own.is_static:
        return {}
    names = list(STATISTICS[method.name])
    names += ["velocity"] * bool(own.momentum and method.name not in ADAMS)
    names += ["factor"] * (own.defers and method.name in _ADAPTIVE)
    slots = {name: jnp.zeros_like(weight) for name in names}
    rows = weight.shape[:1] + (1,) * (weight.ndim - 1) if own.by_rows else ()
    for name in ["stepped_at"] * own.by_rows + ["shrunk_at"] * own.defers:
        slots[name] = jnp.zeros(rows, jnp.int32)
    if own.sparsity is not None:
        ranks = jnp.argsort(jnp.argsort(-jnp.abs(weight).ravel())).reshape(weight.shape)
        slots["kept"] = ranks < int(weight.size * (1 - own.sparsity))
    return slots


def step(
    method: Method, own: Own, clock: Clock, weight: Array, gradient: Array, slots: Slots
) -> tuple[Array, Slots]:
    """The change of the weight, and the next state: pruning, clipping, the method, shrinkage."""
    if own.is_static:
        return jnp.zeros_like(weight), slots
    pruned = weight
    if "kept" in slots:
        pruned, gradient = (jnp.where(slots["kept"], x, 0) for x in (weight, gradient))
    if own.clip > 0:
        gradient = jnp.clip(gradient, -own.clip, own.clip)
    new = dict(slots)
    rate = own.rate * (method.base_rate if method.name in UNSCHEDULED else clock.rate)
    factor: Array | float = 1.0
    if method.name in ADAMS:
        change = -rate * _adam_direction(method, clock.step, gradient, new)
    else:
        factor = _factor(method, own, clock.step, gradient, new)
        decayed = gradient + own.l2 * pruned if own.l2 and not own.shrinks else gradient
        change = -rate * factor * decayed
        if "velocity" in new:
            change = new["velocity"] = own.momentum * slots["velocity"] + change
    if "factor" in new:
        new["factor"] = jnp.asarray(factor)
    if own.shrinks:
        batches: Array | int = 1
        if own.defers:
            due = own.by_rows or clock.step_in_pass % own.period == 0
            batches = jnp.where(due, clock.step - slots["shrunk_at"], 0)
            new["shrunk_at"] = slots["shrunk_at"] + batches
        change = _shrunk(method, own, clock, pruned + change, factor * batches) - pruned
    if own.by_rows:
        used = jnp.any(gradient != 0, axis=tuple(range(1, gradient.ndim)), keepdims=True)
        new["stepped_at"] = clock.step
        new = {name: jnp.where(used, new[name], old) for name, old in slots.items()}
        change = jnp.where(used, change, 0)
    if "kept" in slots:
        change = jnp.where(slots["kept"], change, -weight)
    return change.astype(weight.dtype), {name: new[name].astype(slots[name].dtype) for name in new}


def catch_up(
    method: Method, own: Own, clock: Clock, weight: Array, slots: Slots
) -> tuple[Array, Slots]:
    """The weight with the shrinkage that it is owed, and the next state."""
    if "shrunk_at" not in slots:
        return weight, slots
    batches = clock.step - slots["shrunk_at"]
    shrunk = _shrunk(method, own, clock, weight, slots.get("factor", 1.0) * batches)
    return shrunk, slots | {"shrunk_at": slots["shrunk_at"] + batches}


def _shrunk(method: Method, own: Own, clock: Clock, weight: Array, amount: Array | float) -> Array:
    scheduled = method.name not in (*UNSCHEDULED, *ADAMS)
    amount = amount * own.rate * (clock.rate if scheduled else method.base_rate)
    weight = jnp.sign(weight) * jnp.maximum(jnp.abs(weight) - amount * own.l1, 0)
    return weight / (1 + amount * own.l2)


def _factor(method: Method, own: Own, step: Array, g: Array, slots: Slots) -> Array | float:
    """The per-element factor on the learning rate. Updates the statistics in `slots`."""
    name, rho, epsilon = method.name, method.rho, method.epsilon
    if name == "torch_momentum":
        return jnp.where(step == 1, 1, 1 - own.momentum)
    if name not in _ADAPTIVE:
        return 1.0
    if name == "adagrad":
        slots["squares"] += g * g
        return 1 / jnp.sqrt(slots["squares"] + epsilon)
    if name == "adadelta":
        slots["squares"] = rho * slots["squares"] + (1 - rho) * g * g
        factor = jnp.sqrt((slots["steps"] + epsilon) / (slots["squares"] + epsilon))
        slots["steps"] = rho * slots["steps"] + (1 - rho) * jnp.square(g * factor)
        return factor
    last = slots.get("stepped_at", step - 1)
    kept = rho ** (step - last).astype(g.dtype) if own.by_rows else rho
    variance = slots["squares"] = kept * slots["squares"] + jnp.where(last == 0, 1, 1 - rho) * g * g
    if name == "rmsprop":
        slots["mean"] = kept * slots["mean"] + (1 - rho) * g
        variance = jnp.maximum(variance - jnp.square(slots["mean"]), 0)  # but for rounding, it is
    return 1 / jnp.sqrt(variance + epsilon)


def _adam_direction(method: Method, step: Array, g: Array, slots: Slots) -> Array:
    def correction(beta: float) -> Array:
        """`1 - beta**step`, which float32 would lose digits of if it were written so."""
        return -jnp.expm1(step * jnp.log1p(beta - 1))

    mean = slots["mean"] = method.beta1 * slots["mean"] + (1 - method.beta1) * g
    if method.name == "adamax":
        largest = slots["largest"] = jnp.maximum(method.beta2 * slots["largest"], jnp.abs(g))
        # Paddle divides 0 by 0 where there has been no gradient yet.
        return mean / jnp.where(largest == 0, 1, largest) / correction(method.beta1)
    slots["squares"] = method.beta2 * slots["squares"] + (1 - method.beta2) * g * g
    scale = jnp.sqrt(correction(method.beta2)) / correction(method.beta1)
    return scale * mean / (jnp.sqrt(slots["squares"]) + method.adam_epsilon)
